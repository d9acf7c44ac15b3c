"""Finds out what Hive holds under a target's name."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

from bq2hive.core.ledger import Ledger
from bq2hive.core.names import Target
from bq2hive.core.partitions import Values
from bq2hive.steps.check import listed_partitions
from bq2hive.systems.hive import Hive

# Properties that describe one table's files or history, and would be wrong on its successor.
_NOT_CARRIED = (
    "bq2hive.", "spark.sql.", "option.", "impala.", "last_modified_", "transient_", "transactional", "external",
    "comment", "bucketing_version", "discover.partitions", "column_stats_accurate", "numfiles", "numrows",
    "numpartitions", "rawdatasize", "totalsize", "translated_to_external", "objcapabilities", "orc.", "parquet.",
)  # fmt: skip


@dataclass(frozen=True)
class Existing:
    """`partitions` are those that Hive lists for a table of ours. Others may have added or dropped some."""

    exists: bool = False
    ledger: Ledger | None = None
    properties: dict[str, str] = field(default_factory=dict)
    partitions: frozenset[Values] = frozenset()

    @property
    def unlisted(self) -> frozenset[Values]:
        """A switch that is half done may have dropped some itself."""
        settled = self.ledger.current.locations if self.ledger and not self.ledger.pending else ()
        return frozenset(settled) - self.partitions

    @property
    def carried(self) -> dict[str, str]:
        """The properties that others put on our table."""
        theirs = self.properties.items() if self.ledger else ()
        return {key: value for key, value in theirs if not key.lower().startswith(_NOT_CARRIED)}


class Catalog:
    """Lists each database once, however many of its tables are asked about."""

    def __init__(self, hive: Hive) -> None:
        self._hive, self._lock = hive, threading.Lock()
        self.databases = hive.databases()
        self._tables: dict[str, set[str]] = {}
        self._locations: dict[str, str] = {}

    def tables(self, database: str) -> set[str]:
        with self._lock:
            if database not in self._tables:
                self._tables[database] = self._hive.tables(database) if database in self.databases else set()
            return self._tables[database]

    def location(self, database: str) -> str:
        with self._lock:
            if database not in self._locations and database in self.databases:
                self._locations[database] = self._hive.database_location(database)
            return self._locations.get(database, "DATABASE_FOLDER")

    def look_up(self, target: Target) -> Existing:
        """Between the two renames of a swap, the checked shadow stands for the table."""
        tables = self.tables(target.database)
        if target.table in tables:
            return describe(self._hive, target, target)
        if {target.working("old").table, target.working("new").table} <= tables:
            return describe(self._hive, target, target.working("new"))
        return Existing()


def describe(hive: Hive, target: Target, under_name: Target) -> Existing:
    properties = hive.properties(under_name)
    ledger = Ledger.from_properties(target, properties)
    return Existing(True, ledger, properties, partitions_of(hive, under_name, ledger))


def partitions_of(hive: Hive, table: Target, ledger: Ledger | None) -> frozenset[Values]:
    """A table with no keys is its own one partition."""
    return frozenset(listed_partitions(hive, table) if ledger and ledger.current.definition.keys else [()])
