"""A JVM on the master with Hadoop's classes, which Py4J calls into through the SSH connection.

It listens on the master's loopback alone, asks for a token that only this process is told, and ends with its input.
"""

from __future__ import annotations

import re
import shlex
import threading
import time
from collections import deque
from contextlib import suppress
from functools import cache
from importlib.metadata import files
from typing import Any

from py4j import protocol
from py4j.java_gateway import GatewayClient, GatewayProperty, JavaClass, PythonProxyPool

from bq2hive.core.errors import Transient
from bq2hive.systems.shell import Link, Shell

COMMAND = "hadoop py4j.GatewayServer --die-on-broken-pipe --enable-auth 0"


class NoGateway(Exception):
    """This master cannot have one, for instance since its SSH server forwards no ports."""


class Gateway(GatewayClient):
    """Py4J's own client knows only local sockets, repeats calls unasked, and logs tracebacks."""

    def __init__(self, shell: Shell, temp_dir: str) -> None:
        super().__init__(gateway_property=GatewayProperty(False, PythonProxyPool(), enable_memory_management=False))
        self.converters = None
        self.started, self.is_lost = time.monotonic(), False
        self._shell, self._idle = shell, deque[Link]()
        self._process = shell.start(_script(temp_dir), _jar())
        try:
            self._port, self._token = self._announcement()
            threading.Thread(target=deque, args=(self._process.lines, 0), daemon=True).start()
            self._idle.append(self._connect())
        except BaseException as error:
            self.close()
            raise NoGateway(str(error)) if isinstance(error, OSError) else error from None

    def java_class(self, name: str) -> Any:
        return JavaClass(name, self)

    def send_command(self, command: str, retry: bool = True, binary: bool = False) -> str:
        try:
            try:
                link = self._idle.pop()
            except IndexError:
                link = self._connect()
            answer = _exchange(link, command)
        except (OSError, EOFError) as error:
            self.is_lost = True
            self._shell.stop_if_interrupted()
            raise Transient(
                f"Hadoop's client on the master stopped answering ({error}).", "Run again.", "cluster_command"
            ) from None
        self._idle.append(link)
        return answer

    def close(self) -> None:
        self.is_lost = True
        self._process.end()
        while self._idle:
            with suppress(OSError, EOFError, IndexError):
                self._idle.pop().close()

    def _announcement(self) -> tuple[int, str]:
        """Its port and then its token, each on a line, among whatever else the login and Hadoop print."""
        earlier = deque([""], maxlen=3)
        for line in (line.decode(errors="replace").strip() for line in self._process.lines):
            if earlier[-1].isdigit() and re.fullmatch(r"[A-Za-z0-9+/]{43}=", line):
                return int(earlier[-1]), line
            earlier.append(line)
        raise NoGateway(" ".join(earlier))

    def _connect(self) -> Link:
        link = self._shell.connect(self._port)
        _exchange(link, f"{protocol.AUTH_COMMAND_NAME}\n{self._token}\n")
        return link


def _exchange(link: Link, command: str) -> str:
    link.sendall(command.encode())
    answer = bytearray()
    while not answer.endswith(b"\n"):
        if not (block := link.recv(1 << 18)):
            raise ConnectionError("it closed the connection")
        answer += block
    return answer[:-1].decode().removeprefix(protocol.RETURN_MESSAGE)


def _script(temp_dir: str) -> str:
    return (
        f"folder=$(mktemp -d {shlex.quote(temp_dir)}/bq2hive-XXXXXXXX) || exit; trap 'rm -rf \"$folder\"' EXIT\n"
        f'head -c {len(_jar())} >"$folder/py4j.jar"\n'
        'HADOOP_CLASSPATH="${HADOOP_CLASSPATH:+$HADOOP_CLASSPATH:}$folder/py4j.jar" ' + COMMAND
    )


@cache
def _jar() -> bytes:
    for file in files("py4j") or ():
        if file.suffix == ".jar":
            return file.read_binary()
    raise NoGateway("Py4J is installed without its jar")
