"""How a run tells whoever started it what is going on."""

from __future__ import annotations

from collections.abc import Sequence

from bq2hive.core.stored.outcome import Outcome


class Progress:
    """Does nothing; subclass it to watch. Its methods are called from many threads."""

    def planned(self, outcomes: Sequence[Outcome]) -> None:
        """The tables that have work to do, with their sizes."""

    def stage(self, outcome: Outcome, name: str) -> None: ...

    def advanced(self, outcome: Outcome, rows: int, size: int) -> None: ...

    def finished(self, outcome: Outcome) -> None: ...
