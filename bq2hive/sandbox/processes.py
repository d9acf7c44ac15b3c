"""Starts the sandbox's servers in the background and stops exactly those again."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import socket
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from bq2hive.core.errors import Failed

LOOPBACK = "127.0.0.1"
MARKER = "sandbox.json"
_START_SECONDS = 240
_handed_out: set[int] = set()


def started_with(root: Path) -> tuple[str, str]:
    """Which Hive, and its time zone."""
    marker = json.loads((root / MARKER).read_text())
    return marker["hive"], marker["timezone"]


def free_port() -> int:
    while True:
        with socket.socket() as listener:
            listener.bind((LOOPBACK, 0))
            port: int = listener.getsockname()[1]
        if port not in _handed_out:
            _handed_out.add(port)
            return port


@dataclass(frozen=True)
class Server:
    name: str
    port: int
    process: subprocess.Popen[bytes]
    log: Path

    def wait_until_listening(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection((LOOPBACK, self.port), timeout=1):
                return
            time.sleep(0.1)
        raise self._did_not_start()

    def wait_until_logged(self, words: str) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while words not in self.log.read_text(errors="replace"):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self._did_not_start()
            time.sleep(0.1)

    def _did_not_start(self) -> Failed:
        return Failed(f"The sandbox's {self.name} did not start.", f"Its log is {self.log}.")


def start(root: Path, name: str, port: int, command: Sequence[str | Path], **env: str) -> Server:
    log = root / "logs" / f"{name}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=log.parent,
            env=os.environ | env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    (root / "pids" / name).write_text(f"{process.pid} {_started(psutil.Process(process.pid))}")
    return Server(name, port, process, log)


def running(root: Path, name: str = "*") -> list[psutil.Process]:
    """The sandbox's live servers and their children. The start time guards against a reused process id."""
    found = []
    for record in root.glob(f"pids/{name}"):
        pid, started = record.read_text().split()
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(pid))
            if abs(_started(process) - float(started)) < 0.5 and process.status() != psutil.STATUS_ZOMBIE:
                found += [process, *process.children(recursive=True)]
    return found


def require_up(root: Path) -> None:
    if not running(root):
        raise Failed(f"The sandbox in {root} is down.", f"Start it with: bq2hive sandbox up {root}")


def stop_all(root: Path) -> None:
    processes = running(root)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=5)
    for record in root.glob("pids/*"):
        record.unlink()


def write_launcher(path: Path, command: Sequence[str | Path], **env: str) -> None:
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items())
    path.write_text(f'#!/bin/sh\n{exports}exec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)


def _started(process: psutil.Process) -> float:
    """Seconds since boot, which a change of the clock does not move."""
    return float(process.create_time() - psutil.boot_time())
