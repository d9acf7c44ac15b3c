"""A PyHive session over any transport that HiveServer2 offers: SASL or none, TLS, HTTP, a tunnel, ZooKeeper."""

from __future__ import annotations

import getpass
import http.client
import logging
import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from puresasl import SASLError, SASLProtocolException
from puresasl.client import SASLClient
from pyhive import exc, hive
from TCLIService.ttypes import TOperationState
from thrift.Thrift import TException
from thrift.transport import TSocket, TTransport
from thrift_sasl import TSaslClientTransport

from bq2hive.core.config.site import Hive, secret
from bq2hive.core.errors import Failed, Transient
from bq2hive.systems import kerberos
from bq2hive.systems.hive_http import HttpTransport
from bq2hive.systems.hive_sessions import Rows, StatementError

OpenSocket = Callable[[str, int], socket.socket]
_CONNECT_SECONDS = 30
# PyHive logs every statement and every reply, and those can hold rows.
logging.getLogger("pyhive").setLevel(logging.WARNING)
_BROKEN = (TException, OSError, EOFError, http.client.HTTPException, struct.error)
_RUNNING = (TOperationState.INITIALIZED_STATE, TOperationState.PENDING_STATE, TOperationState.RUNNING_STATE)


def direct_socket(host: str, port: int) -> socket.socket:
    link = socket.create_connection((host, port), _CONNECT_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return link


class ThriftSession:
    def __init__(self, settings: Hive, open_socket: OpenSocket) -> None:
        host, port = str(settings.host), settings.port
        self._address, self._timeout = f"{host}:{port}", min(settings.timeout, _CONNECT_SECONDS)
        self._links: list[socket.socket] = []
        self._cancelled = False

        def connect() -> socket.socket:
            link = open_socket(host, port)
            link.settimeout(self._timeout)
            if settings.tls:
                link = ssl.create_default_context(cafile=settings.ca_file).wrap_socket(link, server_hostname=host)
            self._links = [link]
            return link

        try:
            user = settings.user or getpass.getuser()
            transport = _transport(settings, user, host, port, connect)
            self._connection = _Connection(username=user, thrift_transport=transport)
        except (*_BROKEN, exc.Error) as error:
            raise _connect_error(settings, self._address, error, bool(self._links)) from None
        # Thrift stops at a cell of 16 MB, and BigQuery allows 100.
        self._connection.client._iprot.string_length_limit = None
        self._timeout = settings.timeout
        self._links[0].settimeout(self._timeout)
        self._cursor = hive.Cursor(self._connection, arraysize=10_000)

    def run(self, sql: str, fetch: bool, long: bool) -> Rows:
        try:
            # A long statement is polled, so that no gateway or firewall sees an idle connection.
            self._cursor.execute(sql, async_=long)
            while long and (status := self._cursor.poll(get_progress_update=False)).operationState in _RUNNING:
                if self._cancelled:
                    self._cursor.cancel()
            if long and status.operationState != TOperationState.FINISHED_STATE:
                raise StatementError(status.errorMessage or "the statement was cancelled")
            rows = self._fetch() if fetch else []
            self._cursor.close()
            return rows
        except exc.OperationalError as error:
            raise StatementError(getattr(getattr(error.args[0], "status", None), "errorMessage", None) or "") from None
        except _BROKEN as error:
            timed_out = isinstance(getattr(error, "inner", None) or error, TimeoutError)
            cause = f"did not answer within {self._timeout:g} s" if timed_out else "closed the connection"
            raise Transient(
                f"Hive at {self._address} {cause}.", "Run again; see `hive.timeout`.", "hive_unreachable"
            ) from None

    def _fetch(self) -> Rows:
        try:
            return list(self._cursor.fetchall())
        except Exception as error:
            # PyHive raises a bare Exception or a ValueError, with the value, for a year outside 1 to 9999.
            if type(error) in (Exception, ValueError):
                raise StatementError("it returned a timestamp that is out of range") from None
            raise

    def cancel(self) -> None:
        """The connection serves one call at a time, so the thread that polls does it."""
        self._cancelled = True

    def close(self) -> None:
        with suppress(*_BROKEN, exc.Error):
            self._links[0].settimeout(5)
            self._connection.close()


class _Connection(hive.Connection):
    """PyHive starts with `USE default`, which Ranger refuses a user who has no right there. This cursor drops it."""

    def cursor(self) -> SimpleNamespace:
        return SimpleNamespace(execute=lambda sql: None, close=lambda: None)


class _OpenSocket(TSocket.TSocket):
    """Thrift's socket around a connection that is already made."""

    def __init__(self, link: socket.socket) -> None:
        super().__init__()
        self.setHandle(link)

    def isOpen(self) -> bool:
        return self.handle is not None

    def open(self) -> None:
        pass


class _Sasl:
    """pure-sasl as thrift-sasl calls it. PyHive's own adapter swaps wrap and unwrap, which breaks auth-conf."""

    def __init__(self, client: SASLClient) -> None:
        self._client = client

    def start(self, mechanism: str) -> tuple[bool, str, bytes]:
        return True, mechanism, self.step(None)[1]

    def step(self, challenge: bytes | None) -> tuple[bool, bytes]:
        with kerberos.errors(SASLError, SASLProtocolException):
            return True, self._client.process(challenge) or b""

    def encode(self, message: bytes) -> tuple[bool, bytes]:
        wrapped = self._client.wrap(message)
        return True, message if wrapped == message else struct.pack(">I", len(wrapped)) + wrapped

    def decode(self, frame: bytes) -> tuple[bool, bytes]:
        return True, self._client.unwrap(frame[4:])


def _transport(settings: Hive, user: str, host: str, port: int, connect: Callable[[], socket.socket]) -> Any:
    password = secret(settings.password_env) if settings.password_env else "none"
    service, _, principal_host = settings.service_principal.partition("@")[0].partition("/")
    principal_host = host if principal_host in ("", "_HOST") else principal_host
    if settings.auth == "kerberos":
        kerberos.require_package()
        kerberos.log_in(settings.kinit)
    if settings.transport == "http":
        negotiate = f"HTTP@{host}" if settings.auth == "kerberos" else None
        return HttpTransport(host, port, settings.http_path, connect, (user, password), negotiate)
    link = _OpenSocket(connect())
    if settings.auth == "nosasl":
        return TTransport.TBufferedTransport(link)
    if settings.auth == "kerberos":
        client = SASLClient(principal_host, service, "GSSAPI", max_buffer=0xFFFFFF)
    else:
        client = SASLClient(host, mechanism="PLAIN", username=user, password=password)
    return TSaslClientTransport(lambda: _Sasl(client), client.mechanism, link)


def _connect_error(settings: Hive, address: str, error: Exception, reached: bool) -> Failed:
    text = str(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        cause = f"The certificate of Hive at {address} was not accepted: {error.verify_message}."
        return Failed(cause, "Name its CA in `hive.ca_file`, and use the host name in the certificate.", "hive_tls")
    if isinstance(error, ssl.SSLError):
        return Failed(f"Hive at {address} did not answer in TLS.", "Check `hive.tls` and `hive.port`.", "hive_tls")
    if not reached:
        remedy = "Check `hive.host` and `hive.port`; behind a bastion, set `hive.via_ssh: true`."
        return Transient(f"Cannot reach Hive at {address}: {text or type(error).__name__}.", remedy, "hive_unreachable")
    if isinstance(error, exc.Error):
        message = getattr(getattr(error.args[0], "status", None), "errorMessage", "") or text
        return Transient(f"Hive at {address} did not open a session: {message[:300]}", reason="hive_unavailable")
    if "validating the login" in text or "Unsupported mechanism" in text or "GSS initiate" in text:
        cause = f"Hive at {address} refused the login with `auth: {settings.auth}`."
        return Failed(cause, "Check `hive.auth`, `hive.user`, the password and `hive.service_principal`.", "hive_login")
    other = "http" if settings.transport == "binary" else "binary"
    remedy = f"The port may need `hive.transport: {other}`, another `hive.tls` or another `hive.auth`."
    return Transient(f"{address} accepted the connection but did not answer as Hive.", remedy, "hive_protocol")
