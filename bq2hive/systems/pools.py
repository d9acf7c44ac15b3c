"""Shares work out over a pool of threads."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, Executor, wait
from typing import Any, TypeVar

Result = TypeVar("Result")


def map_all(pool: Executor, action: Callable[[Any], Result], items: Iterable[Any]) -> list[Result]:
    """Like the pool's map, but after a failure nothing is left running."""
    futures = [pool.submit(action, item) for item in items]
    _, unfinished = wait(futures, return_when=FIRST_EXCEPTION)
    wait([future for future in unfinished if not future.cancel()])
    return [future.result() for future in sorted(futures, key=lambda future: future.cancelled())]
