"""Keeps two runs off one table, across machines, with nothing but the metastore.

A run writes a marker that lists its tables, then looks at other runs' markers, and yields every table that a live one
lists too. Writing before looking means that of two rivals at least one sees the other.
"""

from __future__ import annotations

import getpass
import os
import re
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from bq2hive.core import hiveql
from bq2hive.core.errors import Failed, Refused
from bq2hive.core.ledger import in_chunks
from bq2hive.core.names import Target, short_hash
from bq2hive.core.sizes import time_text
from bq2hive.systems.hive import Hive
from bq2hive.systems.retries import retried

_RUNS_TABLE = re.compile(r"bq2hive_run_([0-9a-f]{8})(_\w+)?")


class Lease:
    def __init__(self, hive: Hive, run_id: str, seconds: int) -> None:
        self._hive, self._seconds, self.name = hive, seconds, f"bq2hive_run_{run_id[-8:]}"
        self._databases: list[str] = []
        self._renewed = time.time()
        self._released = threading.Event()

    def take(self, targets: Collection[Target]) -> dict[Target, Refused]:
        """Returns the targets that another run holds."""
        by_database = defaultdict(set)
        for target in targets:
            by_database[target.database].add(target)
        self._renewed, now = time.time(), self._now()
        holder = {
            "holder": f"{getpass.getuser()}@{socket.gethostname()}",
            "machine": _machine(),
            "pid": str(os.getpid()),
        }
        holder |= {"since": time_text(now * 1000), "expires": str(now + self._seconds)}
        yielded: dict[Target, Refused] = {}
        for database, wanted in by_database.items():
            marker = Target(database, self.name)
            self._databases.append(database)
            self._write(hiveql.create_marker(marker, holder | _listing(wanted)))
            if held := self._held_by_others(database, wanted, now):
                self._write(hiveql.set_properties(marker, _listing(wanted - set(held))))
                yielded |= held
        threading.Thread(target=self._keep_renewing, daemon=True).start()
        return yielded

    def require(self) -> None:
        """The second look, before publishing. Nobody may take a lease that was renewed in time."""
        if time.time() - self._renewed > self._seconds * 0.8:
            raise Failed("The hold on this table ran out, so another run may have it.", "Run again.", "lease_lost")

    def release(self) -> None:
        self._released.set()
        for database in self._databases:
            with suppress(Failed):
                self._hive.execute(hiveql.drop_table(Target(database, self.name)))

    def _held_by_others(self, database: str, wanted: set[Target], now: int) -> dict[Target, Refused]:
        runs: dict[str, list[str]] = defaultdict(list)
        for name in self._hive.tables(database):
            if (found := _RUNS_TABLE.fullmatch(name)) and not name.startswith(self.name):
                runs[f"bq2hive_run_{found[1]}"].append(name)
        held: dict[Target, Refused] = {}
        for marker, tables in runs.items():
            other = self._properties(Target(database, marker)) if marker in tables else {}
            if not _alive(other, now):
                for table in sorted(tables, reverse=True):
                    with suppress(Failed):
                        self._hive.execute(hiveql.drop_table(Target(database, table)))
                continue
            theirs = "".join(other[f"tables.{number}"] for number in range(int(other["tables"]))).split(",")
            cause = (
                f"Another run holds this table: process {other['pid']} of {other['holder']}, since {other['since']}."
            )
            remedy = f"Wait for it. If it has died, its hold ends within {int(other['expires']) - now + 1} s."
            held |= {target: Refused(cause, remedy, "locked") for target in wanted if _code(target) in theirs}
        return held

    def _properties(self, marker: Target) -> dict[str, str]:
        try:
            return self._hive.properties(marker)
        except Failed:
            if marker.table in self._hive.tables(marker.database):
                raise
            return {}

    def _keep_renewing(self) -> None:
        while not self._released.wait(self._seconds / 6):
            with suppress(Failed):
                started, expires = time.time(), str(self._now() + self._seconds)
                for database in self._databases:
                    self._hive.execute(hiveql.set_properties(Target(database, self.name), {"expires": expires}))
                self.require()
                self._renewed = started

    def _write(self, statement: str) -> None:
        retried(self._hive.tuning, lambda: self._hive.execute(statement))

    def _now(self) -> int:
        return int(self._hive.query("SELECT unix_timestamp(current_timestamp())")[0][0])


def _code(target: Target) -> str:
    return short_hash(target.table, 10)


def _listing(targets: Collection[Target]) -> dict[str, str]:
    chunks = in_chunks("tables", ",".join(sorted(map(_code, targets))))
    return {"tables": str(len(chunks))} | chunks


def _alive(lease: Mapping[str, str], now: int) -> bool:
    if int(lease.get("expires", 0)) < now:
        return False
    if lease["machine"] != _machine():
        return True
    try:
        os.kill(int(lease["pid"]), 0)  # sends nothing; it only asks whether the process exists
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def _machine() -> str:
    """The same only where a process id means the same: containers may share a host name."""
    try:
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        kernel = ""
    return short_hash(socket.gethostname() + kernel, 16)
