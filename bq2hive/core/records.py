"""What the steps hand to each other."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from bq2hive.core.digest import Digest
from bq2hive.core.hazards import Findings
from bq2hive.core.layout import Layout
from bq2hive.core.ledger import Ledger, Load
from bq2hive.core.manifest import Entry
from bq2hive.core.names import Target
from bq2hive.core.partitions import Values, sort_key
from bq2hive.core.readback import Sample
from bq2hive.core.schema import SourceTable, TableName
from bq2hive.core.units import Read, SourceUnit


@dataclass(frozen=True)
class Job:
    """One line of the expanded manifest. `tables` has several names only for folded shards."""

    source: TableName
    target: Target
    options: Entry
    tables: tuple[TableName, ...]
    notes: tuple[str, ...] = ()

    @property
    def sharded(self) -> bool:
        return self.source.table.endswith("*")

    @property
    def label(self) -> str:
        """The source as the manifest would spell it."""
        with_project = self.options.source.count(".") > 1 or ":" in self.options.source
        return str(self.source) if with_project else f"{self.source.dataset}.{self.source.table}"


@dataclass(frozen=True)
class TablePlan:
    """What a run will do to one table.

    `table` has the merged schema. `changed` units are read, `dropped` ones leave Hive, and `kept` ones have gone from
    BigQuery but stay. With `full`, nothing of the published load is used again but the kept units.
    `joins_old_rows` says that imported rows may fall in partitions that exist.
    """

    job: Job
    table: SourceTable
    layout: Layout
    root: str
    route: str
    action: Literal["create", "reload", "update", "none"]
    why: str
    units: dict[str, SourceUnit]
    changed: frozenset[str] = frozenset()
    dropped: frozenset[str] = frozenset()
    kept: frozenset[str] = frozenset()
    reads: tuple[Read, ...] = ()
    ledger: Ledger | None = None
    foreign: bool = False
    fingerprint: str | None = None
    snapshot_ms: int | None = None
    notes: tuple[str, ...] = ()
    joins_old_rows: bool = False

    @property
    def published(self) -> Load | None:
        return self.ledger.current if self.ledger else None

    @property
    def full(self) -> bool:
        return self.action in ("create", "reload")

    @property
    def builds_on(self) -> Load | None:
        """The published load, if any of its files stay in the table."""
        return self.published if self.kept or not self.full else None

    @property
    def bytes(self) -> int:
        return sum(read.bytes for read in self.reads)

    @property
    def rows(self) -> int | None:
        counts = [self.units[unit].rows for unit in self.changed]
        filtered = self.job.options.where or (self.job.options.watermark and not self.full)
        return None if None in counts or (filtered and counts) else sum(count or 0 for count in counts)

    @property
    def needs_hive_to_write(self) -> bool:
        options = self.job.options
        special = options.mode in ("append", "merge") or options.buckets is not None or options.table_type != "external"
        return special or self.joins_old_rows or self.route == "jdbc"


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

    def add(self, other: Written) -> None:
        self.rows += other.rows
        self.files += other.files
        self.lossy_keys |= other.lossy_keys
        self.readers |= other.readers
        self.restarted |= other.restarted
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
