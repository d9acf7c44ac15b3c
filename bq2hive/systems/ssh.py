"""The SSH connection to the cluster's master, through any bastions."""

from __future__ import annotations

import contextlib
import getpass
import socket
import threading
import time
from pathlib import Path
from typing import Any

import paramiko

from bq2hive.core.config.site import Login, Ssh, secret
from bq2hive.core.errors import Failed, Transient

_WINDOW = 32 << 20


class SshConnection:
    """Connects on first use, and again after the link has dropped."""

    def __init__(self, settings: Ssh) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._hops: list[paramiko.SSHClient] = []
        config_file = settings.config_file or Path("~/.ssh/config").expanduser()
        try:
            self._config = paramiko.SSHConfig.from_text(config_file.read_text() if config_file.exists() else "")
        except paramiko.SSHException as error:
            raise Failed(
                f"Cannot use {config_file}: {error}", "Name another in `ssh.config_file`.", "ssh_config"
            ) from None

    def start(self, command: str) -> paramiko.Channel:
        try:
            channel = self._transport().open_session(window_size=_WINDOW, timeout=self._settings.timeout)
            channel.exec_command(command)
        except (paramiko.SSHException, OSError, EOFError) as error:
            raise self.lost(error) from error
        return channel

    def channel_to(self, host: str, port: int) -> paramiko.Channel:
        try:
            return self._tunnel(self._transport(), host, port)
        except (paramiko.SSHException, EOFError) as error:
            raise ConnectionError(f"the master cannot reach it ({error})") from error

    def connect_to(self, host: str, port: int) -> socket.socket:
        """A real socket, as TLS needs one, whose other end is relayed to a host that the master can reach."""
        channel = self.channel_to(host, port)
        near, far = socket.socketpair()
        for source, sink in ((far, channel), (channel, far)):
            threading.Thread(target=_relay, args=(source, sink), daemon=True).start()
        return near

    def lost(self, cause: object = "") -> Transient:
        detail = f" ({cause})" if str(cause) else ""
        return Transient(
            f"The SSH connection to {self._settings.host} was lost{detail}.", "Run again.", "ssh_unreachable"
        )

    def close(self) -> None:
        for client in reversed(self._hops):
            client.close()

    def _transport(self) -> paramiko.Transport:
        with self._lock:
            transport = self._hops[-1].get_transport() if self._hops else None
            if transport is None or not transport.is_active():
                self.close()
                hops: list[paramiko.SSHClient] = []
                for login in self._route(self._settings, self._settings.jump):
                    hops.append(self._log_in(login, hops[-1].get_transport() if hops else None))
                self._hops, transport = hops, hops[-1].get_transport()
                threading.Thread(target=_watch, args=(transport, hops[0], self._settings.timeout), daemon=True).start()
            return transport

    def _route(self, login: Login, jumps: list[Login], depth: int = 0) -> list[Login]:
        named = self._config.lookup(login.host).get("proxyjump", "none")
        if not jumps and named != "none" and depth < 8:
            jumps = [Login.model_validate(hop) for hop in named.split(",") if hop != login.host]
        return [*self._route(jumps[0], [], depth + 1), *jumps[1:], login] if jumps else [login]

    def _tunnel(self, transport: paramiko.Transport, host: str, port: int) -> paramiko.Channel:
        timeout = self._settings.timeout
        return transport.open_channel("direct-tcpip", (host, port), ("127.0.0.1", 0), _WINDOW, timeout=timeout)

    def _log_in(self, login: Login, through: paramiko.Transport | None) -> paramiko.SSHClient:
        config, timeout = self._config.lookup(login.host), self._settings.timeout
        host, port = config["hostname"], login.port or int(config.get("port", 22))
        user = login.user or config.get("user") or self._settings.user or getpass.getuser()
        named = [login.key_file] if login.key_file else config.get("identityfile", [self._settings.key_file])
        key_files = [path for path in named if path and Path(path).exists()]
        client = self._client_that_knows_hosts(config)
        try:
            if through:
                link = self._tunnel(through, host, port)
            elif config.get("proxycommand"):
                link = paramiko.ProxyCommand(config["proxycommand"])
            else:
                link = socket.create_connection((host, port), timeout)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            passphrase_env = login.passphrase_env or self._settings.passphrase_env
            client.connect(
                config.get("hostkeyalias", host),
                22 if "hostkeyalias" in config else port,
                user,
                password=secret(login.password_env) if login.password_env else None,
                key_filename=[str(path) for path in key_files],
                passphrase=secret(passphrase_env) if passphrase_env else None,
                allow_agent=not (login.key_file or login.password_env),
                look_for_keys=not (key_files or login.password_env),
                sock=link,
                banner_timeout=timeout,
                auth_timeout=timeout,
            )
        except (paramiko.SSHException, OSError, EOFError, ValueError) as error:
            transport = client.get_transport()
            reached = bool(transport and transport.is_active())
            offered = _logins_offered(transport, user) if reached and not _is_about_the_host_key(error) else []
            client.close()
            if offered and all(method.startswith("gssapi") for method in offered):
                remedy = "Run bq2hive on the master with `master.local: true`, or have a key allowed for this user."
                cause = f"{host} allows only GSSAPI (Kerberos) logins, which bq2hive's SSH library lacks."
                raise Failed(cause, remedy, "ssh_login") from error
            raise _login_error(error, user, host, port, reached) from error
        return client

    def _client_that_knows_hosts(self, config: Any) -> paramiko.SSHClient:
        client = paramiko.SSHClient()
        named = config.get("userknownhostsfile", "~/.ssh/known_hosts").split()
        files = [Path(name).expanduser() for name in (*named, "/etc/ssh/ssh_known_hosts")]
        for file in [self._settings.known_hosts] if self._settings.known_hosts else files:
            lines = [line.split() for line in file.read_text(errors="replace").splitlines()] if file.is_file() else []
            revoked = {line[3] for line in lines if len(line) > 3 and line[0] == "@revoked"}
            # Paramiko's own loader gives up on a file with a marker line.
            for line in lines:
                if len(line) > 2 and line[0][0] not in "#@" and line[2] not in revoked:
                    with contextlib.suppress(paramiko.SSHException, paramiko.hostkeys.InvalidHostKey):
                        if entry := paramiko.hostkeys.HostKeyEntry.from_line(" ".join(line[:3])):
                            for name in entry.hostnames:
                                client.get_host_keys().add(name, entry.key.get_name(), entry.key)
        return client


def _is_about_the_host_key(error: Exception) -> bool:
    return isinstance(error, paramiko.BadHostKeyException) or "not found in known_hosts" in str(error)


def _logins_offered(transport: paramiko.Transport, user: str) -> list[str]:
    """A server lists its methods when it is asked for none."""
    try:
        transport.auth_none(user)
    except (paramiko.SSHException, OSError, EOFError) as error:
        return list(getattr(error, "allowed_types", ()))
    return []


def _login_error(error: Exception, user: str, host: str, port: int, reached: bool) -> Failed:
    if isinstance(error, paramiko.BadHostKeyException):
        remedy = "Ask its administrator whether it changed; only then replace its line in known_hosts."
        return Failed(f"The host key of {host} is not the one in known_hosts.", remedy, "ssh_host_key")
    if _is_about_the_host_key(error):
        remedy = f"Log in once with `ssh -p {port} {user}@{host}`, compare the fingerprint, and accept it."
        return Failed(f"The host key of {host} is not in known_hosts.", remedy, "ssh_host_key")
    if reached or isinstance(error, paramiko.AuthenticationException):
        remedy = "Check `ssh.user`, and give a key (`key_file` or the agent, with `passphrase_env`) or `password_env`."
        return Failed(f"{host} refused the SSH login of {user}.", remedy, "ssh_login")
    remedy = "Check `ssh.host` and `ssh.port`, and `ssh.jump` if a bastion is in the way."
    return Transient(f"Cannot reach {host}:{port} by SSH: {error or type(error).__name__}.", remedy, "ssh_unreachable")


def _relay(source: Any, sink: Any) -> None:
    with contextlib.suppress(OSError, EOFError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with contextlib.suppress(OSError, EOFError):
        sink.shutdown(socket.SHUT_RDWR)
        sink.close()


def _watch(transport: paramiko.Transport, first_hop: paramiko.SSHClient, timeout: float) -> None:
    """Paramiko's own keepalive awaits no reply, so it would never notice a link that has gone silent."""
    while transport.is_active():
        time.sleep(timeout / 3)
        deadline = threading.Timer(timeout, first_hop.close)
        deadline.daemon = True
        deadline.start()
        with contextlib.suppress(paramiko.SSHException, OSError, EOFError):
            transport.global_request("keepalive@openssh.com")
        deadline.cancel()
