"""Tries again after a transient failure, with back-off."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TypeVar

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    wait_exponential,
    wait_random,
)

from bq2hive.core.config.site import Tuning
from bq2hive.core.errors import Failed, Transient

log = logging.getLogger(__name__)
Result = TypeVar("Result")


def retried(tuning: Tuning, action: Callable[[], Result]) -> Result:
    """The last failure comes out as a plain Failed, so that an enclosing retry does not multiply the attempts."""
    first = tuning.first_retry_seconds
    retrying = Retrying(
        retry=retry_if_exception_type(Transient),
        stop=stop_after_attempt(tuning.attempts),
        wait=wait_exponential(first, max=60) + wait_random(0, first),
        before_sleep=_log_retry,
        reraise=True,
    )
    try:
        return retrying(action)
    except Transient as error:
        raise Failed(f"{error.cause} (tried {tuning.attempts} times)", error.remedy, error.reason) from error


def _log_retry(state: RetryCallState) -> None:
    error = state.outcome.exception() if state.outcome else None
    log.info("Trying again in %.1f s: %s", state.upcoming_sleep, getattr(error, "cause", error))
