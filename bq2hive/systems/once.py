"""Things that are made on first use, once, however many threads ask."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from bq2hive.core.errors import Bq2HiveError, Failed

Value = TypeVar("Value")


class Once(Generic[Value]):
    """A lasting failure is kept, or each of 200 waiting tables would try to start Spark in turn.

    One that may pass goes only to those who were waiting for that attempt. Whoever asks later tries again.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._made: list[Value] = []
        self._failure: tuple[Bq2HiveError, float] | None = None

    def get(self, make: Callable[[], Value]) -> Value:
        asked = time.monotonic()
        with self._lock:
            if self._made:
                return self._made[0]
            if self._failure and asked < self._failure[1]:
                raise self._failure[0]
            try:
                self._made.append(make())
            except Bq2HiveError as error:
                passes = isinstance(error, Failed) and not error.lasting
                self._failure = (error, time.monotonic() if passes else float("inf"))
                raise
            return self._made[0]


class once(Generic[Value]):
    """Like functools.cached_property, by way of a `Once`."""

    def __init__(self, make: Callable[[Any], Value]) -> None:
        self._make = make

    def __get__(self, owner: Any, kind: type | None = None) -> Value:
        name = self._make.__name__
        attempts: Once[Value] = vars(owner).setdefault(f"_once_{name}", Once())
        vars(owner)[name] = value = attempts.get(lambda: self._make(owner))
        return value
