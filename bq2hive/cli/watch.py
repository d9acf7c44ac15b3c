"""Progress on standard error: a live display on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from bq2hive.cli.endings import Interrupted
from bq2hive.cli.summary import one_line, printable
from bq2hive.commands.progress import Progress
from bq2hive.core.sizes import counted, duration_text, size_text
from bq2hive.core.stored.outcome import Outcome

_PLAIN_EVERY_SECONDS = 15
_STAGES = {
    "prepare": "preparing",
    "extract": "reading",
    "transfer": "copying",
    "publish": "publishing",
    "verify": "verifying",
}


def _tell(line: str) -> None:
    # A terminal that has gone must not stop a table half way.
    with suppress(OSError):
        print(line, file=sys.stderr, flush=True)


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _tell(printable(self.format(record), keep_lines=True))


def set_up_logging(verbose: bool) -> None:
    logger = logging.getLogger("bq2hive")
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    logger.handlers, logger.propagate = [_StandardError()], False
    # Libraries log tracebacks for failures that bq2hive reports in its own words, and PyHive logs every statement.
    logging.getLogger().addHandler(logging.NullHandler())


class Watcher(Progress):
    def __init__(self) -> None:
        self._lock, self._started = threading.Lock(), time.monotonic()
        self.work: Sequence[Outcome] = ()
        self._stages: dict[str, str] = {}
        self._read: Counter[str] = Counter()
        self._done: set[str] = set()
        self._rows, self._share, self._due = 0, 0.0, 0.0

    def planned(self, outcomes: Sequence[Outcome]) -> None:
        self._started = self._started if self.work else time.monotonic()
        self.work = [*self.work, *outcomes]

    def stage(self, outcome: Outcome, name: str) -> None:
        with self._lock:
            self._stages[outcome.target] = name

    def advanced(self, outcome: Outcome, rows: int, size: int) -> None:
        with self._lock:
            self._rows += rows
            self._read[outcome.target] += size

    def finished(self, outcome: Outcome) -> None:
        with self._lock:
            self._stages.pop(outcome.target, None)
            self._done.add(outcome.target)
            _tell(f"[{len(self._done)}/{len(self.work)}] {one_line(outcome)}")

    def status(self) -> tuple[float, str]:
        """The share of the work that is done, and a line about it. Reading counts as half of a table's work."""
        with self._lock:
            done = total = 0.0
            for outcome in self.work:
                weight = outcome.bytes_to_read + (1 << 20)
                read = min(1, self._read[outcome.target] / max(outcome.bytes_to_read, 1))
                shares = {"transfer": 0.5, "publish": 0.9}.get(self._stages.get(outcome.target, ""), read / 2)
                done, total = done + weight * (1 if outcome.target in self._done else shares), total + weight
            stages = ", ".join(f"{count} {_STAGES[name]}" for name, count in Counter(self._stages.values()).items())
            size = size_text(self._read.total())
        if not self.work:
            return 0, "Planning"
        # A copy reports nothing until it ends, so the estimate counts down from the last news instead of growing.
        now = time.monotonic()
        if done and done / total != self._share:
            self._share, self._due = done / total, self._started + (now - self._started) * total / done
        left = f", about {duration_text(self._due - now)} left" if self._due > now else ""
        counts = f"{len(self._done)}/{counted(len(self.work), 'table')}, {counted(self._rows, 'row')}, {size} read"
        return done / total, f"{counts}{left} ({stages})" if stages else f"{counts}{left}"

    def __rich__(self) -> Any:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        share, line = self.status()
        return Group(ProgressBar(1, share, width=60), Text(), Text(line))


@contextmanager
def watching() -> Iterator[Progress]:
    watcher = Watcher()
    try:
        with _showing(watcher):
            yield watcher
    except Interrupted as ending:
        ending.outcomes = watcher.work
        raise


@contextmanager
def _showing(watcher: Watcher) -> Iterator[None]:
    stop = threading.Event()
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.live import Live

        with Live(watcher, console=Console(stderr=True), transient=True, redirect_stdout=False):
            yield
        return

    def report() -> None:
        while not stop.wait(_PLAIN_EVERY_SECONDS):
            _tell(watcher.status()[1])

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        stop.set()
