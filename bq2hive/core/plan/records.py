"""What the steps hand to each other."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import pyarrow as pa

from bq2hive.core.config.manifest import Entry
from bq2hive.core.config.site import Site
from bq2hive.core.model.drift import Difference
from bq2hive.core.model.names import Target
from bq2hive.core.model.schema import Partitioning, SourceTable, TableName
from bq2hive.core.plan.changes import (
    Change,
    CombinePartitions,
    CreateTable,
    ForgetPartitions,
    ReplaceTable,
    Write,
    find,
)
from bq2hive.core.plan.hive_table import HiveTable
from bq2hive.core.plan.layout import Layout
from bq2hive.core.plan.modes import Append, LoadMode, Merge
from bq2hive.core.plan.reasons import Reason, Why
from bq2hive.core.plan.units import Read, SourceUnit
from bq2hive.core.sql.digest import Digest
from bq2hive.core.sql.readback import Sample
from bq2hive.core.stored.ledger import Ledger, Load
from bq2hive.core.values.encodings import HiveProfile
from bq2hive.core.values.hazards import Findings
from bq2hive.core.values.partitions import Values, sort_key
from bq2hive.core.values.readers import Readers


@dataclass(frozen=True)
class TableRequest:
    """One line of the expanded manifest. `tables` has several names only for folded shards."""

    source: TableName
    target: Target
    options: Entry
    mode: LoadMode
    tables: tuple[TableName, ...]
    notes: tuple[str, ...] = ()

    @property
    def sharded(self) -> bool:
        return self.source.table.endswith("*")

    def partitioning_of(self, table: SourceTable) -> Partitioning | None:
        """None also where its column is masked, since the partitions' names would show the values."""
        by = table.partitioning
        return None if by and by.column.lower() in self.options.mask else by

    @property
    def label(self) -> str:
        """The source as the manifest would spell it."""
        with_project = self.options.source.count(".") > 1 or ":" in self.options.source
        return str(self.source) if with_project else f"{self.source.dataset}.{self.source.table}"


@dataclass(frozen=True)
class TableFacts:
    """Everything that is known before a table is planned.

    `tables` are the shards, oldest first, or the one table. `profile` is what is known of this Hive, if anything. With
    no snapshot time this is a preview. `must_reload` is a reason, found while reading, why the changed units alone will
    not do.
    """

    request: TableRequest
    tables: Sequence[SourceTable]
    units: Mapping[str, SourceUnit]
    hive: HiveTable
    site: Site
    root: str
    profile: HiveProfile | None = None
    fingerprint: str | None = None
    snapshot_ms: int | None = None
    force: bool = False
    must_reload: Why | None = None
    readers: Readers = field(default_factory=Readers)
    mask_key: str = ""
    """The fingerprint of the key at hand, if there is one."""

    @property
    def published(self) -> Load | None:
        return self.hive.ledger.current if self.hive.ledger else None

    @property
    def partitioning(self) -> Partitioning | None:
        return self.request.partitioning_of(self.tables[-1])


@dataclass(frozen=True)
class TablePlan:
    """What a run will do to one table, and why.

    `table` has the merged schema. `units` are those that may be read, and `retained` ones have gone from BigQuery but
    stay in Hive. With `cost_unknown`, BigQuery does not tell all that its queries will scan.
    """

    facts: TableFacts
    table: SourceTable
    layout: Layout
    units: Mapping[str, SourceUnit]
    retained: frozenset[str] = frozenset()
    drift: tuple[Difference, ...] = ()
    changes: tuple[Change, ...] = ()
    reasons: tuple[Reason, ...] = ()
    reads: tuple[Read, ...] = ()
    query_bytes: int = 0
    cost_unknown: bool = False

    @property
    def request(self) -> TableRequest:
        return self.facts.request

    @property
    def mode(self) -> LoadMode:
        return self.request.mode

    @property
    def route(self) -> str:
        return self.request.options.route or self.facts.site.route

    @property
    def ledger(self) -> Ledger | None:
        return self.facts.hive.ledger

    @property
    def published(self) -> Load | None:
        return self.facts.published

    @property
    def action(self) -> Literal["create", "reload", "update", "none"]:
        if find(self.changes, CreateTable):
            return "create"
        if find(self.changes, ReplaceTable):
            return "reload"
        return "update" if self.changes else "none"

    @property
    def full(self) -> bool:
        return self.action in ("create", "reload")

    @property
    def changed(self) -> frozenset[str]:
        """The units to read."""
        write = find(self.changes, Write)
        return write.units if write else frozenset()

    @property
    def dropped(self) -> frozenset[str]:
        """The published units that leave Hive."""
        return frozenset(self.published.units if self.published else ()).difference(self.units, self.retained)

    @cached_property
    def builds_on(self) -> Load | None:
        """The published load, if any of its files stay in the table."""
        old, replacing = self.published, find(self.changes, ReplaceTable)
        if old is None or (replacing and not replacing.staying):
            return None
        if forgotten := find(self.changes, ForgetPartitions):
            return replace(old, partitions=tuple(p for p in old.partitions if p.values not in forgotten.partitions))
        return old

    def has_reason(self, *kinds: Why) -> bool:
        return any(reason.why in kinds for reason in self.reasons)

    @property
    def reads_from_watermark(self) -> bool:
        return bool(self.mode.watermark) and not self.full and not self.has_reason(Why.MODE_CHANGED, Why.RENAMED)

    @property
    def bytes(self) -> int:
        return sum(read.bytes for read in self.reads)

    @property
    def rows(self) -> int | None:
        counts = [self.units[unit].rows for unit in self.changed]
        filtered = self.request.options.where or self.reads_from_watermark
        return None if None in counts or (filtered and counts) else sum(count or 0 for count in counts)

    @property
    def needs_hive_to_write(self) -> bool:
        return hive_always_writes(self.request, self.facts.site) or bool(find(self.changes, CombinePartitions))


def hive_always_writes(request: TableRequest, site: Site) -> bool:
    options = request.options
    special = isinstance(request.mode, Append | Merge) or options.buckets or options.table_type != "external"
    return bool(special or (options.route or site.route) == "jdbc")


@dataclass(frozen=True)
class StagedFile:
    """`path` is relative to the warehouse. `rows` and `columns` are what the file's own footer says."""

    path: str
    partition: Values
    rows: int
    bytes: int
    crc32c: str
    sha256: str
    columns: tuple[tuple[str, str], ...]


@dataclass
class Written:
    """What a writer did with its rows. `lossy_keys` could not tell all values of their column apart.

    `restarted` says that a read was begun again, so that files of its first attempt may be left in staging.
    `unit_rows` counts the rows of each unit that had a read to itself. `unpinned` rows are not as of the snapshot time.
    """

    rows: int = 0
    files: list[StagedFile] = field(default_factory=list)
    findings: Findings = field(default_factory=dict)
    lossy_keys: set[str] = field(default_factory=set)
    samples: list[Sample] = field(default_factory=list)
    digests: dict[Values, Digest] = field(default_factory=dict)
    highest: int | None = None
    readers: dict[str, str] = field(default_factory=dict)
    restarted: bool = False
    unit_rows: dict[str, int] = field(default_factory=dict)
    unpinned: bool = False
    each_row: list[pa.Table] = field(default_factory=list)

    def add(self, other: Written) -> None:
        self.rows += other.rows
        self.files += other.files
        self.each_row += other.each_row
        self.lossy_keys |= other.lossy_keys
        self.readers |= other.readers
        self.restarted |= other.restarted
        self.unpinned |= other.unpinned
        for unit, rows in other.unit_rows.items():
            self.unit_rows[unit] = self.unit_rows.get(unit, 0) + rows
        for hazard, paths in other.findings.items():
            self.findings[hazard] = paths | self.findings.get(hazard, {})
        for values, digest in other.digests.items():
            self.digests[values] = self.digests.get(values, Digest()).plus(digest)
        if other.highest is not None:
            self.highest = other.highest if self.highest is None else max(self.highest, other.highest)
        # Only one partition is read back, and the first in order is one that every writer can agree on.
        if other.samples:
            samples = self.samples + other.samples
            first = min((sample.partition for sample in samples), key=sort_key)
            self.samples = [sample for sample in samples if sample.partition == first]

    @classmethod
    def total(cls, parts: Iterable[Written]) -> Written:
        total = cls()
        for part in parts:
            total.add(part)
        return total
