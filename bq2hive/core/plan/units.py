"""Units of work: a table's partitions or shards, and the reads that fetch them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from bq2hive.core.config.site import Tuning
from bq2hive.core.model.names import short_hash
from bq2hive.core.model.schema import PARTITION_TIME, SHARD_DATE, Field, SourceTable, walk
from bq2hive.core.plan.layout import Layout
from bq2hive.core.sql import googlesql
from bq2hive.core.sql.googlesql import REST
from bq2hive.core.values.partitions import Values

WHOLE = "all"
# Keeps a read's filter well under the Read API's megabyte.
_UNITS_PER_READ = 1000


@dataclass(frozen=True)
class SourceUnit:
    """`rows` is None where only a query can tell. `fingerprint` is None where a change cannot be ruled out."""

    id: str
    table: SourceTable
    rows: int | None
    bytes: int
    fingerprint: str | None


@dataclass(frozen=True)
class Read:
    """Rows that are read together. `rows` is their count where the metadata settles it."""

    table: SourceTable
    fields: tuple[Field, ...]
    condition: str
    units: tuple[SourceUnit, ...]
    rows: int | None
    bytes: int
    by_query: bool

    @property
    def shard_date(self) -> datetime | None:
        by = self.table.partitioning
        return datetime.strptime(self.table.name.table[-8:], "%Y%m%d") if by and by.column == SHARD_DATE else None

    @property
    def identity(self) -> str | None:
        """Equal for two reads only if they provably give the same rows."""
        fingerprints = [unit.fingerprint for unit in self.units]
        return short_hash(repr((self.table.name, self.condition, fingerprints)), 24) if all(fingerprints) else None

    @property
    def count_is_doubtful(self) -> bool:
        """Whether the Read API may rightly send other rows than were counted. A query then settles it."""
        return not self.by_query and (_buffered(self.units[0]) or self.table.row_policies == "unknown")


def fingerprint(table: SourceTable, modified_ms: int, rows: int, snapshot_ms: int | None) -> str | None:
    """Modification times can miss a deletion, so the row count is part of it."""
    settled = not table.only_by_query and (snapshot_ms is None or modified_ms <= snapshot_ms)
    return short_hash(f"{table.created_ms}:{modified_ms}:{rows}", 12) if settled else None


def whole_unit(table: SourceTable, snapshot_ms: int | None, unit_id: str = WHOLE) -> SourceUnit:
    mark = None if table.streaming else fingerprint(table, table.modified_ms, table.rows, snapshot_ms)
    return SourceUnit(unit_id, table, table.rows if mark else None, table.bytes, mark)


def unit_of(table: SourceTable, values: Values) -> str:
    """The unit that feeds a partition of an aligned layout."""
    assert table.partitioning
    value = values[0]
    if value is None or table.partitioning.unit == "range":
        return value or REST
    inside = table.partitioning.column == SHARD_DATE or 1960 <= int(value.split("-")[0]) < 2160
    return value.replace("-", "") if inside else REST


def foreseen_partitions(units: Sequence[SourceUnit], layout: Layout) -> list[Values]:
    """The partitions that these units will fill. Only the rows can tell of custom keys and of the NULL partition."""
    if not layout.keys:
        return [()] if units else []
    if not layout.aligned or len(layout.keys) > 1:
        return []
    return sorted({(_key_value(unit),) for unit in units if unit.id != REST})


def _key_value(unit: SourceUnit) -> str:
    """The inverse of `unit_of`."""
    by = unit.table.partitioning
    assert by
    if by.unit == "range":
        return unit.id
    digits = unit.table.name.table[-8:] if by.column == SHARD_DATE else unit.id
    return "-".join(filter(None, (digits[:4], digits[4:6], digits[6:8], digits[8:10])))


def plan_reads(
    units: Sequence[SourceUnit], everything: bool, fields: Sequence[Field], where: str, tuning: Tuning
) -> list[Read]:
    """`fields` are the wanted ones, of which a shard may lack some. `everything` says that no unit is left out."""
    wanted = {field.name.lower() for field in fields}
    groups = list(_groups(units, tuning.read_bytes))
    reads = []
    for group in groups:
        table = group[0].table
        chosen = tuple(field for field in table.fields if field.name.lower() in wanted) or table.fields[:1]
        if PARTITION_TIME.lower() in wanted:
            chosen += (Field(PARTITION_TIME, "TIMESTAMP"),)
        whole = everything and len(groups) == 1
        whole = whole or table.partitioning is None or table.partitioning.column == SHARD_DATE
        condition = googlesql.any_partition(table) if whole else googlesql.in_units(table, [u.id for u in group])
        counted = not where and all(unit.rows is not None for unit in group)
        # A query is sure to see the streaming buffer. It is billed, so a whole table is first tried without one.
        buffered = _buffered(group[0]) and table.partitioning is not None and table.partitioning.column != SHARD_DATE
        by_query = table.only_by_query or buffered or any(googlesql.needs_cast(f) for _, f in walk(chosen))
        size = sum(unit.bytes for unit in group)
        rows = sum(unit.rows or 0 for unit in group) if counted else None
        reads.append(Read(table, chosen, googlesql.all_of(condition, where), tuple(group), rows, size, by_query))
    return reads


def _buffered(unit: SourceUnit) -> bool:
    return unit.table.streaming and unit.fingerprint is None


def _groups(units: Sequence[SourceUnit], read_bytes: int) -> Iterator[list[SourceUnit]]:
    group: list[SourceUnit] = []
    size = 0
    for unit in sorted(units, key=lambda unit: (_buffered(unit), len(unit.id), unit.id)):
        fits = size + unit.bytes <= read_bytes and len(group) < _UNITS_PER_READ
        if group and not (fits and unit.table is group[0].table and _buffered(unit) == _buffered(group[0])):
            yield group
            group, size = [], 0
        group.append(unit)
        size += unit.bytes
    if group:
        yield group
