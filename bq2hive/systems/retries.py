"""Tries again after a transient failure, with back-off."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential, wait_random

from bq2hive.core.config.site import Tuning
from bq2hive.core.errors import Failed, NeedsNewPlan, Throttled, Transient

log = logging.getLogger(__name__)
Result = TypeVar("Result")
# With the default tuning the waits then outlast a quota's minute.
_SLOWER_WHEN_THROTTLED = 5
_SECONDS_OF_ASKED_WAITS = 3600


def retried(tuning: Tuning, action: Callable[[], Result], replans: bool = False) -> Result:
    """The last failure comes out as a plain Failed, so that an enclosing retry does not multiply the attempts.

    NeedsNewPlan passes straight through, unless the action `replans`.
    """
    first, attempts = tuning.first_retry_seconds, 0
    backing_off = wait_exponential(first, max=60) + wait_random(0, first)

    def may_pass(error: BaseException) -> bool:
        return isinstance(error, Transient) and (replans or not isinstance(error, NeedsNewPlan))

    def wait(state: RetryCallState) -> float:
        error = _error(state)
        if isinstance(error, Throttled):
            return error.delay if error.delay is not None else backing_off(state) * _SLOWER_WHEN_THROTTLED
        return backing_off(state)

    def give_up(state: RetryCallState) -> bool:
        nonlocal attempts
        attempts, error = state.attempt_number, _error(state)
        if isinstance(error, Throttled) and error.delay and tuning.attempts > 1:
            return state.idle_for + error.delay > _SECONDS_OF_ASKED_WAITS
        return attempts >= tuning.attempts

    retrying = Retrying(
        retry=retry_if_exception(may_pass), stop=give_up, wait=wait, before_sleep=_log_retry, reraise=True
    )
    try:
        return retrying(action)
    except Transient as error:
        if not may_pass(error):
            raise
        tried = f" (tried {attempts} times)" if attempts > 1 else ""
        raise Failed(error.cause + tried, error.remedy, error.reason) from error


def _error(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _log_retry(state: RetryCallState) -> None:
    error = _error(state)
    log.info("Trying again in %.1f s: %s", state.upcoming_sleep, getattr(error, "cause", error))
