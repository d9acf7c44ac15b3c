"""The changes that a plan is made of.

`units` are the source's, and `partitions` are Hive's. Until the rows have been read, the partitions of a write are only
those that can be foreseen.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from bq2hive.core.model.definition import Definition, HiveColumn
from bq2hive.core.plan.reasons import Reason
from bq2hive.core.values.partitions import Values


@dataclass(frozen=True)
class Change:
    pass


@dataclass(frozen=True, kw_only=True)
class Write(Change):
    """Reads `units` and gives `partitions` new files."""

    units: frozenset[str] = frozenset()
    partitions: frozenset[Values] = frozenset()


@dataclass(frozen=True, kw_only=True)
class CreateTable(Write):
    pass


@dataclass(frozen=True, kw_only=True)
class ReplaceTable(Write):
    """Nothing that is published stays but the partitions of the units in `staying`."""

    reason: Reason
    staying: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class ReplacePartitions(Write):
    """What the units and the partitions held before goes."""


@dataclass(frozen=True, kw_only=True)
class CombinePartitions(Write):
    """The new rows join those that the partitions hold."""


@dataclass(frozen=True)
class DropPartitions(Change):
    units: frozenset[str] = frozenset()
    partitions: frozenset[Values] = frozenset()


@dataclass(frozen=True)
class ForgetPartitions(Change):
    """Someone dropped these in Hive, and the ledger stops referring to their files."""

    partitions: frozenset[Values]


@dataclass(frozen=True)
class AddColumns(Change):
    """To a table that stays in place."""

    columns: tuple[HiveColumn, ...]


@dataclass(frozen=True)
class RebuildTable(Change):
    """A new table takes the name. It has only what the ledger lists and what is carried over to it."""

    definition: Definition


@dataclass(frozen=True)
class UpdateLedger(Change):
    pass


@dataclass(frozen=True)
class MaskInHive(Change):
    """For rows that cannot be read from BigQuery again. The table is planned once more afterwards."""

    masks: dict[str, str]


@dataclass(frozen=True)
class RemoveEarlierLoads(Change):
    pass


@dataclass(frozen=True)
class ComputeStatistics(Change):
    pass


@dataclass(frozen=True)
class RunAfterPublish(Change):
    """The site's `hive.after_publish`, with `{table}` still in them."""

    statements: tuple[str, ...]


Kind = TypeVar("Kind", bound=Change)


def find(changes: Iterable[Change], kind: type[Kind]) -> Kind | None:
    """A plan has at most one change of each kind."""
    return next((change for change in changes if isinstance(change, kind)), None)
