"""Finds out what Hive holds under a target's name."""

from __future__ import annotations

import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from bq2hive.core.errors import Failed, Refused
from bq2hive.core.model.names import Target
from bq2hive.core.plan.finishing import MOVING
from bq2hive.core.plan.hive_table import HiveTable
from bq2hive.core.stored.ledger import Ledger
from bq2hive.systems.hive import Hive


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

    def ledgers(self, database: str, apart_from: Collection[str]) -> list[Ledger]:
        """Those that can be read. A table with another is reported by whichever command names it."""

        def ledger_of(table: str) -> Ledger | None:
            with suppress(Failed, Refused):
                return Ledger.from_properties(Target(database, table), self._hive.properties(Target(database, table)))
            return None

        with ThreadPoolExecutor(8) as pool:
            return [ledger for ledger in pool.map(ledger_of, self.tables(database).difference(apart_from)) if ledger]

    def look_up(self, target: Target) -> HiveTable:
        """Between the two renames of a swap, the checked shadow stands for the table."""
        exists = target.table in self.tables(target.database)
        for placed in (self.place(target), replace(target, work_database="")):
            aside, moving, old, new = map(placed.working, ("aside", MOVING, "old", "new"))
            tables = self.tables(aside.database)
            for other_name in (name for name in (aside, moving) if name.table in tables):
                return look_at(self._hive, target, other_name)
            if not exists and {old.table, new.table} <= tables:
                return look_at(self._hive, target, new)
        return look_at(self._hive, target, target) if exists else HiveTable()

    def place(self, target: Target) -> Target:
        return self._hive.authoriser.place(target)


def look_at(hive: Hive, target: Target, under_name: Target) -> HiveTable:
    properties = hive.properties(under_name)
    ledger = Ledger.from_properties(target, properties)
    is_listed = ledger and ledger.current.definition.keys and not (ledger.finished and ledger.finished.complete)
    partitions = hive.listed_partitions(under_name) if is_listed else [()]
    return HiveTable(True, ledger, properties, frozenset(partitions))
