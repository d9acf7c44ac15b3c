"""Lends out Hive sessions. On Tez each that has run a job holds an application master, so those are few and brief."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from bq2hive.core.errors import interrupted

Rows = list[tuple[Any, ...]]
# Tez itself would keep an idle master for five minutes. A new one takes ten seconds, so it is not given up lightly.
IDLE_JOB_SECONDS = 5
_IDLE_PERIODS_IF_NONE_WAITS = 12


class StatementError(Exception):
    """The server rejected a statement. The session is still good."""


class Session(Protocol):
    def run(self, sql: str, fetch: bool, long: bool) -> Rows:
        """Raises StatementError, or Transient when the session is lost."""

    def cancel(self) -> None:
        """From another thread, ends the long statement that is running."""

    def close(self) -> None: ...


@dataclass(eq=False)
class Loan:
    """A session of one `kind`, or the right to open one. It goes back to the pool only if it is `reusable`."""

    kind: Hashable
    session: Session | None = None
    settings: dict[str, str] = field(default_factory=dict)
    reusable: bool = False
    timer: threading.Timer | None = None

    def set(self, wanted: Mapping[str, str]) -> None:
        assert self.session
        for name, value in wanted.items():
            if self.settings.get(name) != value:
                # A site may forbid a setting. What depends on it then fails its own check.
                with suppress(StatementError):
                    self.session.run(f"SET {name}={value}", False, False)
                self.settings[name] = value

    def close(self) -> None:
        if self.session:
            self.session.close()


class SessionPool:
    """At most `size` sessions are lent at once.

    With `idle_seconds` no more than that are open. One that has been idle for so long is closed if it may be in the
    way of another session's job, or of a copy, which `is_copying` tells.
    """

    def __init__(self, size: int, idle_seconds: float | None = None, is_copying: Callable[[], bool] = bool) -> None:
        self._is_copying = is_copying
        self._size, self._idle_seconds, self._turns = size, idle_seconds, threading.Semaphore(size)
        self._lock, self._idle, self._lent = threading.Lock(), list[Loan](), set[Loan]()
        self._single_turn, self.cancelled = threading.Lock(), False

    @contextmanager
    def lend(self, kind: Hashable, alone: bool = False) -> Iterator[Loan]:
        """Those that are lent `alone` take turns."""
        with self._single_turn if alone else nullcontext(), self._turns:
            loan, surplus = self._take(kind)
            try:
                for other in surplus:
                    other.close()
                self.stop_if_cancelled()
                yield loan
            finally:
                self._give_back(loan)

    def cancel(self) -> None:
        with self._lock:
            self.cancelled, running = True, [loan.session for loan in self._lent if loan.session]
        for session in running:
            session.cancel()

    def stop_if_cancelled(self) -> None:
        if self.cancelled:
            raise interrupted()

    def close_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for loan in idle:
            loan.close()

    def _take(self, kind: Hashable) -> tuple[Loan, list[Loan]]:
        """With the idle sessions of other kinds that must make room for it."""
        with self._lock:
            # The most recently used, so that the others grow old and are closed.
            loan = next((loan for loan in reversed(self._idle) if loan.kind == kind), Loan(kind))
            self._idle = [other for other in self._idle if other is not loan]
            self._lent.add(loan)
            if loan.timer:
                loan.timer.cancel()
            loan.reusable, loan.timer = False, None
            too_many = max(0, len(self._idle) + len(self._lent) - self._size) if self._idle_seconds else 0
            surplus, self._idle = self._idle[:too_many], self._idle[too_many:]
            return loan, surplus

    def _give_back(self, loan: Loan) -> None:
        if not loan.reusable:
            loan.close()
        with self._lock:
            self._lent.remove(loan)
            if loan.reusable:
                self._idle.append(loan)
                self._look_again(loan, _IDLE_PERIODS_IF_NONE_WAITS)

    def _look_again(self, loan: Loan, periods_left: int) -> None:
        if self._idle_seconds:
            loan.timer = threading.Timer(self._idle_seconds, self._expire, [loan, periods_left - 1])
            loan.timer.daemon = True
            loan.timer.start()

    def _expire(self, loan: Loan, periods_left: int) -> None:
        # Under the lock, so that the process cannot end, or another session open, before the master is gone.
        with self._lock:
            if loan not in self._idle or loan.timer is not threading.current_thread():
                return
            if periods_left and not (self._lent or self._is_copying()):
                self._look_again(loan, periods_left)
            else:
                self._idle.remove(loan)
                loan.close()
