"""Thrift over HTTP, as HiveServer2 and Knox speak it: any path, cookies and fresh Kerberos tokens."""

from __future__ import annotations

import base64
import http.client
import io
import select
import socket
from collections.abc import Callable

from thrift.transport import TTransport

from bq2hive.core.errors import Failed
from bq2hive.systems import kerberos


class HttpTransport(TTransport.TTransportBase):
    def __init__(
        self,
        host: str,
        port: int,
        path: str,
        connect: Callable[[], socket.socket],
        login: tuple[str, str],
        kerberos_service: str | None,
    ) -> None:
        self._connection, self._path = http.client.HTTPConnection(host, port), "/" + path.lstrip("/")
        self._connect, self._login, self._kerberos_service = connect, login, kerberos_service
        self._cookies: dict[str, str] = {}
        self._request, self._response = io.BytesIO(), io.BytesIO()

    def isOpen(self) -> bool:
        return True

    def open(self) -> None:
        pass

    def close(self) -> None:
        self._connection.close()

    def read(self, size: int) -> bytes:
        return self._response.read(size)

    def write(self, data: bytes) -> None:
        self._request.write(data)

    def flush(self) -> None:
        body, self._request = self._request.getvalue(), io.BytesIO()
        status = self._post(body, {}) if self._cookies else 401
        if status == 401:
            self._cookies = {}
            status = self._post(body, {"Authorization": self._authorization()})
        address = f"{self._connection.host}:{self._connection.port}"
        if status in (401, 403):
            raise Failed(f"Hive at {address} refused the login.", "Check `hive.auth` and the password.", "hive_login")
        if status in (302, 404, 405):
            raise Failed(f"Hive is not at {address}{self._path}.", "Check `hive.http_path`.", "hive_protocol")
        if status != 200:
            raise ConnectionError(f"HTTP status {status}")

    def _post(self, body: bytes, headers: dict[str, str]) -> int:
        # An idle connection that has something to read has been closed by the server.
        if self._connection.sock is None or select.select([self._connection.sock], [], [], 0)[0]:
            self._connection.close()
            self._connection.sock = self._connect()
        headers |= {"Content-Type": "application/x-thrift", "X-XSRF-HEADER": "true", "X-CSRF-TOKEN": "true"}
        if self._cookies:
            headers["Cookie"] = "; ".join(self._cookies.values())
        self._connection.request("POST", self._path, body, headers)
        response = self._connection.getresponse()
        self._response = io.BytesIO(response.read())
        for cookie in response.headers.get_all("Set-Cookie", []):
            self._cookies[cookie.partition("=")[0]] = cookie.partition(";")[0]
        return response.status

    def _authorization(self) -> str:
        if self._kerberos_service:
            return f"Negotiate {kerberos.negotiate_token(self._kerberos_service)}"
        return "Basic " + base64.b64encode(":".join(self._login).encode()).decode()
