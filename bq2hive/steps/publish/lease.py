"""Keeps two runs off one table, across machines, with nothing but the metastore.

A run writes a marker that lists its tables, then looks at other runs' markers, and yields every table that a live one
lists too. Writing before looking means that of two rivals at least one sees the other.
"""

from __future__ import annotations

import os
import re
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from bq2hive.core.errors import Bq2HiveError, Failed, Refused, Transient
from bq2hive.core.model.names import Target, short_hash
from bq2hive.core.sizes import time_text
from bq2hive.core.sql import hiveql
from bq2hive.core.stored.ledger import in_chunks, this_user
from bq2hive.systems.hive import Hive
from bq2hive.systems.retries import retried

_RUNS_TABLE = re.compile(r"bq2hive_run_([0-9a-f]{8})(_\w+)?")
# A marker that has expired but is in nobody's way is left for this long, since its run may only be late.
_ABANDONED_AFTER_SECONDS = 24 * 3600
_RENEWALS_IN_A_ROW = 10


class Lease:
    """A late run has not lost its lease. It has if a rival came meanwhile, and a rival first drops the late marker."""

    def __init__(self, hive: Hive, run_id: str, seconds: int) -> None:
        self._hive, self._seconds, self.name = hive, seconds, f"bq2hive_run_{run_id[-8:]}"
        self._leased: dict[str, set[Target]] = {}
        self._lost: set[str] = set()
        self._renewed = time.time()
        self._renewing, self._released = threading.Lock(), threading.Event()

    def take(self, targets: Collection[Target]) -> dict[Target, Bq2HiveError]:
        """Returns the targets that are leased elsewhere, or in a database where this user may not take a lease."""
        by_database = defaultdict(set)
        for target in targets:
            by_database[target.database].add(target)
        self._renewed, now = time.time(), self._now()
        holder = {
            "holder": this_user(),
            "machine": _machine(),
            "pid": str(os.getpid()),
        }
        holder |= {"since": time_text(now * 1000), "expires": str(now + self._seconds)}
        yielded: dict[Target, Bq2HiveError] = {}
        for database, wanted in by_database.items():
            try:
                yielded |= self._take_in(database, wanted, holder, now)
            except Failed as error:
                if error.reason != "permission_denied":
                    raise
                yielded |= dict.fromkeys(wanted, error)
                del self._leased[database]
                self._drop_marker(database)
        threading.Thread(target=self._keep_renewing, daemon=True).start()
        return yielded

    def covers(self, target: Target) -> bool:
        return target in self._leased.get(target.database, ())

    def require(self, target: Target | None = None) -> None:
        """Raises unless the table, or else every table, is still this run's."""
        if self._is_late():
            with self._renewing:
                self._catch_up()
        if self._lost if target is None else target.database in self._lost:
            raise Failed("Another run took this table while this one was held up.", "Run again.", "lease_lost")

    def release(self) -> None:
        self._released.set()
        with self._renewing:
            for database in self._leased:
                self._drop_marker(database)

    def _take_in(self, database: str, wanted: set[Target], holder: dict[str, str], now: int) -> dict[Target, Refused]:
        marker, self._leased[database] = Target(database, self.name), wanted
        self._write(hiveql.create_marker(marker, holder | _listing(wanted)))
        if elsewhere := self._leased_elsewhere(database, now):
            self._leased[database] = wanted - set(elsewhere)
            self._write(hiveql.set_properties(marker, _listing(self._leased[database])))
        return elsewhere

    def _drop_marker(self, database: str) -> None:
        """One that this user may not drop is emptied, so that it stands in no run's way."""
        marker = Target(database, self.name)
        try:
            self._write(hiveql.drop_table(marker))
        except Failed as error:
            with suppress(Failed):
                if error.reason == "permission_denied":
                    self._write(hiveql.set_properties(marker, _listing(())))

    def _is_late(self) -> bool:
        return bool(self._leased) and time.time() - self._renewed > self._seconds * 0.8

    def _catch_up(self) -> None:
        for _ in range(_RENEWALS_IN_A_ROW):
            if not self._is_late():
                return
            self._renew()
        remedy = "Raise `tuning.lease_seconds`."
        raise Transient("Hive answers too slowly to keep a lease renewed.", remedy, "hive_unavailable")

    def _keep_renewing(self) -> None:
        while not self._released.wait(self._seconds / 6):
            with self._renewing, suppress(Failed):
                if not self._released.is_set():
                    self._renew()

    def _renew(self) -> None:
        """Writes first and looks afterwards, like `take`, if it was late."""
        started, now = time.time(), self._now()
        for database in self._leased.keys() - self._lost:
            try:
                self._write(hiveql.set_properties(Target(database, self.name), {"expires": str(now + self._seconds)}))
            except Failed:
                if self.name in self._hive.tables(database):
                    raise
                self._lost.add(database)
        for database in self._leased.keys() - self._lost if self._is_late() else ():
            if self._leased_elsewhere(database, now) or self.name not in self._hive.tables(database):
                self._lost.add(database)
                self._write(hiveql.drop_table(Target(database, self.name)))
        self._renewed = started

    def _leased_elsewhere(self, database: str, now: int) -> dict[Target, Refused]:
        runs: dict[str, list[str]] = defaultdict(list)
        for name in self._hive.tables(database):
            if (found := _RUNS_TABLE.fullmatch(name)) and not name.startswith(self.name):
                runs[f"bq2hive_run_{found[1]}"].append(name)
        elsewhere: dict[Target, Refused] = {}
        for marker, tables in runs.items():
            try:
                other = self._properties(Target(database, marker)) if marker in tables else {}
            except Failed as error:
                if error.reason != "permission_denied":
                    raise
                cause = f"Another run has or had tables in {database}, and this user may not read which."
                remedy = f"Ask for SELECT on bq2hive_run_*. If that run has ended, have {database}.{marker} dropped."
                return dict.fromkeys(self._leased[database], Refused(cause, remedy, "locked"))
            listed = "".join(other[f"tables.{number}"] for number in range(int(other.get("tables", 0))))
            codes = set(listed.split(","))
            contested = [target for target in self._leased[database] if _code(target) in codes]
            overdue = now - int(other.get("expires", 0))
            if _has_died(other) or overdue > (0 if contested else _ABANDONED_AFTER_SECONDS):
                if self._dropped(database, tables):
                    continue
                remedy = f"Its lease has ended. Have {database}.{marker} dropped, which this user may not do."
            else:
                remedy = f"Wait for it. If it has died, its lease ends within {1 - overdue} s."
            for target in contested:
                cause = (
                    f"Another run has this table: process {other['pid']} of {other['holder']}, since {other['since']}."
                )
                elsewhere[target] = Refused(cause, remedy, "locked")
        return elsewhere

    def _dropped(self, database: str, tables: Collection[str]) -> bool:
        """Whether the marker, which has the shortest name and goes last, could be dropped."""
        *scratch, marker = sorted(tables, reverse=True)
        for table in scratch:
            with suppress(Failed):
                self._hive.scratch(hiveql.drop_table(Target(database, table)))
        try:
            self._write(hiveql.drop_table(Target(database, marker)))
        except Failed:
            return marker not in self._hive.tables(database)
        return True

    def _properties(self, marker: Target) -> dict[str, str]:
        try:
            return self._hive.properties(marker)
        except Failed:
            if marker.table in self._hive.tables(marker.database):
                raise
            return {}

    def _write(self, statement: str) -> None:
        retried(self._hive.tuning, lambda: self._hive.scratch(statement))

    def _now(self) -> int:
        return int(self._hive.query("SELECT unix_timestamp(current_timestamp())")[0][0])


def _code(target: Target) -> str:
    return short_hash(target.table, 10)


def _listing(targets: Collection[Target]) -> dict[str, str]:
    chunks = in_chunks("tables", ",".join(sorted(map(_code, targets))))
    return {"tables": str(len(chunks))} | chunks


def _has_died(lease: Mapping[str, str]) -> bool:
    """Only a process on this machine can be known to have."""
    if lease.get("machine") != _machine():
        return False
    try:
        os.kill(int(lease["pid"]), 0)  # sends nothing; it only asks whether the process exists
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False


def _machine() -> str:
    """The same only where a process id means the same: containers may share a host name."""
    try:
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        kernel = ""
    return short_hash(socket.gethostname() + kernel, 16)
