"""Runs shell scripts on the master: over SSH, or directly when bq2hive runs there."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import IO, TYPE_CHECKING, Protocol

from bq2hive.core.config.site import Master
from bq2hive.core.errors import interrupted

if TYPE_CHECKING:
    from bq2hive.systems.ssh import SshConnection

_BLOCK = 1 << 18
_TELLING = re.compile(r"(?i)exception|error|denied|not found|no such|no space|quota|failed|illegal|invalid|cannot")
_CHATTER = re.compile(r"^\s*at |^INFO: periodic connector metrics| WARN (\w+\.)?MetricsConfig")
_ERROR_LINES_KEPT = 200
# Login scripts may print before a command runs, and none of that may be taken for its output.
_OUTPUT_STARTS = "bq2hive-output-starts"
Watch = Callable[[str], None]


@dataclass(frozen=True)
class Finished:
    """`errors` holds the last lines of standard error that seem to tell a cause, or else just its last lines."""

    status: int
    output: str
    errors: tuple[str, ...]

    def telling_lines(self) -> str:
        lines = self.errors or tuple(self.output[-2000:].splitlines()[-4:])
        shown = list(dict.fromkeys(line.strip()[:400] for line in lines))
        return "\n".join(f"  {line}" for line in (shown if len(shown) <= 6 else [*shown[:3], *shown[-3:]]))


@dataclass(frozen=True)
class Running:
    """`lines` are those of both outputs. `end` closes its input."""

    lines: Iterator[bytes]
    end: Callable[[], None]


class Link(Protocol):
    def sendall(self, data: bytes, /) -> None: ...
    def recv(self, most: int, /) -> bytes: ...
    def close(self) -> None: ...


class Shell:
    def __init__(self, master: Master, ssh: SshConnection | None) -> None:
        self._ssh, self._interrupted = ssh, False
        self._preamble = f"{{ {master.setup}\n}} >&2 </dev/null\n" if master.setup else ""
        if master.kinit:
            # A ticket cache of its own for each command leaves the user's tickets alone and never grows stale.
            keytab, principal = shlex.quote(master.kinit.keytab), shlex.quote(master.kinit.principal)
            self._preamble += (
                'tickets=$(mktemp) || exit\ntrap \'rm -f "$tickets"\' EXIT\nexport KRB5CCNAME="FILE:$tickets"\n'
                f"kinit -kt {keytab} {principal} >&2 </dev/null || exit\n"
            )

    def command(self, script: str) -> str:
        """The login shell reads this first, and tcsh takes no line break or `!` inside quotes, so they are escaped."""
        whole = f"{self._preamble}echo {_OUTPUT_STARTS}; ({script}\n)"
        escaped = re.sub(r"[\\\n!]", lambda found: f"\\0{ord(found[0]):03o}", whole)
        return shlex.join(["sh", "-c", 'eval "shift; $(printf %b "$1")"', "sh", escaped])

    def run(
        self, script: str, given: Iterable[bytes] = (), into: IO[bytes] | None = None, watch: Watch | None = None
    ) -> Finished:
        """Both outputs are drained while the input is sent: they share one window, and a full one stalls all three.

        `into` takes the script's output as bytes, however long it is. `watch` sees each line of its errors as it comes.
        """
        self.stop_if_interrupted()
        if self._ssh is None:
            return self._run_here(script, given, into, watch)
        channel = self._ssh.start(self.command(script))
        with contextlib.closing(channel):
            output, errors = _exchange(
                given, into, watch, channel.sendall, channel.shutdown_write, channel.recv, channel.recv_stderr
            )
            status = channel.recv_exit_status()
            if status == -1 and not channel.get_transport().is_active():
                self.stop_if_interrupted()
                raise self._ssh.lost()
        return Finished(status, output, errors)

    def start(self, script: str, given: bytes) -> Running:
        """For a script that goes on until its input ends."""
        self.stop_if_interrupted()
        if self._ssh is None:
            near, far = socket.socketpair()
            with far:
                child = subprocess.Popen(
                    shlex.split(self.command(script)), stdin=far.fileno(), stdout=far.fileno(), stderr=far.fileno()
                )
            threading.Thread(target=child.wait, daemon=True).start()
        else:
            near = self._ssh.start(self.command(script))
            near.set_combine_stderr(True)

        def end() -> None:
            with contextlib.suppress(OSError, EOFError):
                near.shutdown(socket.SHUT_WR)

        with contextlib.suppress(OSError, EOFError):  # the script has ended, and its output tells why
            near.sendall(given)
        return Running(_lines_of(near), end)

    def connect(self, port: int) -> Link:
        """To the master's loopback."""
        self.stop_if_interrupted()
        if self._ssh:
            return self._ssh.channel_to("127.0.0.1", port)
        return socket.create_connection(("127.0.0.1", port))

    def interrupt(self) -> None:
        self._interrupted = True
        if self._ssh:
            self._ssh.close()

    def stop_if_interrupted(self) -> None:
        if self._interrupted:
            raise interrupted()

    def _run_here(self, script: str, given: Iterable[bytes], into: IO[bytes] | None, watch: Watch | None) -> Finished:
        pipe = subprocess.PIPE
        with subprocess.Popen(shlex.split(self.command(script)), stdin=pipe, stdout=pipe, stderr=pipe) as child:
            assert child.stdin and child.stdout and child.stderr
            output, errors = _exchange(
                given,
                into,
                watch,
                child.stdin.write,
                child.stdin.close,
                child.stdout.read,
                partial(os.read, child.stderr.fileno()),
            )
        return Finished(child.returncode, output, errors)


def _lines_of(link: socket.socket) -> Iterator[bytes]:
    with contextlib.suppress(OSError, EOFError), link, link.makefile("rb") as lines:
        yield from lines


def _exchange(
    given: Iterable[bytes],
    into: IO[bytes] | None,
    watch: Watch | None,
    send: Callable[[bytes], object],
    end_input: Callable[[], object],
    receive: Callable[[int], bytes],
    receive_errors: Callable[[int], bytes],
) -> tuple[str, tuple[str, ...]]:
    def feed() -> None:
        try:
            for block in given:
                try:
                    send(block)
                except (OSError, EOFError):
                    return  # the command has ended, and its exit status tells why
        finally:
            with contextlib.suppress(OSError, EOFError):
                end_input()

    with ThreadPoolExecutor(2, f"{threading.current_thread().name}-shell") as pool:
        fed, errors = pool.submit(feed), pool.submit(_telling_lines, receive_errors, watch)
        output, marker, started = bytearray(), f"{_OUTPUT_STARTS}\n".encode(), False
        for block in iter(lambda: receive(_BLOCK), b""):
            output += block
            if not started and marker in output:
                output, started = output.partition(marker)[2], True
            if started and into:
                into.write(output)
                output.clear()
        fed.result()
        return output.decode(errors="replace"), errors.result()


def _telling_lines(receive: Callable[[int], bytes], watch: Watch | None) -> tuple[str, ...]:
    telling: deque[str] = deque(maxlen=_ERROR_LINES_KEPT)
    last: deque[str] = deque(maxlen=4)
    rest = b""
    while True:
        block = receive(_BLOCK)
        *lines, rest = (rest[-1000:] + (block or b"\n")).split(b"\n")
        for line in (line[-1000:].decode(errors="replace") for line in lines if line.strip()):
            last.append(line)
            if watch:
                watch(line)
            if _TELLING.search(line) and not _CHATTER.search(line):
                telling.append(line)
        if not block:
            return tuple(telling or last)
