"""What the two Google stand-ins share: a threaded HTTPS server, a call log and faults on request."""

from __future__ import annotations

import json
import re
import ssl
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from bq2hive.sandbox.processes import LOOPBACK

_REASONS = {400: "invalid", 403: "accessDenied", 404: "notFound", 429: "rateLimitExceeded", 503: "backendError"}


class ApiError(Exception):
    """`info` is the reason of an ErrorInfo, and `retry_delay` the seconds of a RetryInfo."""

    def __init__(self, status: int, message: str, reason: str = "", info: str = "", retry_delay: float = 0) -> None:
        super().__init__(message)
        self.status, self.info, self.retry_delay = status, info, retry_delay
        self.reason = reason or _REASONS.get(status, "error")

    def detail(self) -> dict[str, str]:
        return {"message": str(self), "reason": self.reason}

    def body(self) -> dict[str, Any]:
        info = [{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": self.info}] if self.info else []
        return {"error": {"code": self.status, "message": str(self), "errors": [self.detail()], "details": info}}


@dataclass(frozen=True)
class Request:
    query: dict[str, str]
    headers: Message
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body or "{}")

    def upload(self) -> tuple[Any, bytes]:
        """The description and the content of a multipart upload."""
        boundary = b"--" + str(self.headers.get_boundary()).encode()
        description, content = (part.split(b"\r\n\r\n", 1)[1][:-2] for part in self.body.split(boundary)[1:3])
        return json.loads(description), content


@dataclass(frozen=True)
class Response:
    body: bytes = b""
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


Route = tuple[str, str, Callable[..., Any]]


class Faults:
    """Counts calls by name, and fails those that a test asked for.

    A fault is `{"call": NAME, "status": 503, "times": 1, "matching": TEXT, "after": 0, "message": TEXT}`.
    `after` lets that many matching calls through first. A fault may also have the `reason`, `info` and `retry_delay` of
    an ApiError, and `stall`: seconds to wait before failing.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[dict[str, Any]] = []
        self._calls: Counter[str] = Counter()

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._calls[name] += amount

    def check(self, call: str, subject: str) -> None:
        self.count(call)
        if fault := self._next_fault(call, subject):
            time.sleep(fault.get("stall", 0))
            more = {key: fault[key] for key in ("reason", "info", "retry_delay") if key in fault}
            raise ApiError(fault["status"], fault["message"], **more)

    def _next_fault(self, call: str, subject: str) -> dict[str, Any] | None:
        with self._lock:
            for fault in self._waiting:
                if fault["call"] == call and fault["matching"] in subject and fault["times"] > 0:
                    fault["after"] -= 1
                    if fault["after"] < 0:
                        fault["times"] -= 1
                        return fault
        return None

    def routes(self) -> list[Route]:
        return [("PUT", "/sandbox/faults", self._set_faults), ("GET", "/sandbox/calls", self._get_calls)]

    def _set_faults(self, request: Request) -> dict[str, Any]:
        defaults = {"status": 503, "times": 1, "matching": "", "after": 0, "message": "A requested fault"}
        with self._lock:
            self._waiting = [defaults | fault for fault in request.json()]
        return {}

    def _get_calls(self, request: Request) -> dict[str, int]:
        with self._lock:
            return {name: count for name, count in self._calls.items() if not name.startswith("_")}


def serve(root: Path, port: int, routes: Sequence[Route], faults: Faults, token: str | None = None) -> None:
    """Serves for ever. A route's name, for faults and counts, is its function's name."""
    compiled = [(method, re.compile(pattern), action) for method, pattern, action in (*routes, *faults.routes())]
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(root / "tls" / "server.pem")

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def answer(self) -> None:
            try:
                result = self.dispatch()
            except ApiError as error:
                result = Response(json.dumps(error.body()).encode(), error.status)
            response = result if isinstance(result, Response) else Response(json.dumps(result).encode())
            self.send_response(response.status)
            headers = {"Content-Type": "application/json", "Content-Length": str(len(response.body))}
            for name, value in (headers | response.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.body)

        def dispatch(self) -> Any:
            url = urlsplit(self.path)
            request = Request(dict(parse_qsl(url.query)), self.headers, self.read_body())
            if token and self.headers.get("Authorization") != f"Bearer {token}":
                raise ApiError(401, "Request had invalid authentication credentials.", "authError")
            for method, pattern, action in compiled:
                if method == self.command and (match := pattern.fullmatch(url.path)):
                    faults.check(action.__name__, unquote(self.path) + request.body[:2000].decode("latin-1"))
                    return action(request, *map(unquote, match.groups()))
            raise ApiError(404, f"The stand-in does not serve {self.command} {url.path}")

        def read_body(self) -> bytes:
            if self.headers.get("Transfer-Encoding") != "chunked":
                return self.rfile.read(int(self.headers.get("Content-Length", 0)))
            chunks = []
            while size := int(self.rfile.readline(), 16):
                chunks.append(self.rfile.read(size + 2)[:-2])
            self.rfile.readline()
            return b"".join(chunks)

        def log_message(self, format: str, *args: Any) -> None:
            print(f"{time.time():.3f}", format % args, flush=True)

        do_GET = do_POST = do_PUT = do_DELETE = answer

    ThreadingHTTPServer.request_queue_size = 256
    server = ThreadingHTTPServer((LOOPBACK, port), Handler)
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    server.serve_forever()


def page(request: Request, items: Sequence[Any], key: str, size: int) -> dict[str, Any]:
    first = int(request.query.get("pageToken", 0))
    end = first + min(size, int(request.query.get("maxResults", size)))
    return {key: items[first:end]} | ({"nextPageToken": str(end)} if end < len(items) else {})
