"""Errors that are shown to the user as a cause and a remedy, never as a traceback."""

from __future__ import annotations

import errno
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Bq2HiveError(Exception):
    """`reason` is the stable code in JSON output.

    `examples` holds row values. It is printed on the terminal and never stored.
    """

    def __init__(self, cause: str, remedy: str = "", reason: str = "error", examples: str = "") -> None:
        super().__init__(cause, remedy, reason, examples)
        self.cause = cause
        self.remedy = remedy
        self.reason = reason
        self.examples = examples

    def __str__(self) -> str:
        separator = "\n" if "\n" in self.cause else " "
        return f"{self.cause}{separator}{self.remedy}".strip()


class UsageError(Bq2HiveError):
    """A bad command line or a bad file: exit status 2."""


class Refused(Bq2HiveError):
    """Going on would change a value, lose a row or replace something that is not ours."""

    columns_as_text: tuple[str, ...] = ()

    def unless_as_text(self, columns: Iterable[str]) -> Refused:
        """Says which columns must become text, for a command that has no manifest to word its own remedy."""
        self.columns_as_text = tuple(columns)
        return self


class Failed(Bq2HiveError):
    """An outside system said no, and trying again now would not help."""

    @property
    def lasting(self) -> bool:
        """False if the trouble is of a kind that passes, even though it outlasted every retry."""
        return not isinstance(self, Transient) and not isinstance(self.__cause__, Transient)


class Transient(Failed):
    """A failure that may pass by itself."""


class Throttled(Transient):
    """A quota that counts by the minute. `delay` is how many seconds the server asked for, if it said."""

    delay: float | None = None


class NeedsNewPlan(Transient):
    """Repeating the call cannot help, but planning the table again can."""


def interrupted() -> Failed:
    return Failed("The run was interrupted.", "Run again to finish.", "interrupted")


@contextmanager
def collecting(errors: list[Bq2HiveError], kind: type[Bq2HiveError] = Bq2HiveError) -> Iterator[None]:
    try:
        yield
    except kind as error:
        errors.append(error)


def explained(error: Exception) -> Bq2HiveError:
    if isinstance(error, Bq2HiveError):
        return error
    logging.getLogger(__name__).debug("Unexpected failure", exc_info=error)
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return Failed(
            "This machine's disk is full.", "Free some space, or point TMPDIR and `state_dir` elsewhere.", "disk_full"
        )
    # A library's message may quote a value, so it goes to the terminal alone.
    cause = f"bq2hive failed unexpectedly with {type(error).__name__}."
    return Failed(cause, "--verbose shows where.", "internal_error", examples=str(error)[:300])
