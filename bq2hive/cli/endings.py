"""How a command ends when it is signalled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bq2hive.core.stored.outcome import Outcome


class Interrupted(SystemExit):
    """`outcomes` are those of the tables that had work to do, as far as each came."""

    outcomes: Sequence[Outcome] = ()
