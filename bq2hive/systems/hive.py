"""Runs HiveQL on pooled sessions, whichever client is behind them."""

from __future__ import annotations

import logging
import re
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from enum import Enum
from typing import Any, Protocol

from bq2hive.core import hiveql
from bq2hive.core.errors import Failed, Transient
from bq2hive.core.names import Target
from bq2hive.core.partitions import MAX_PARTITIONS
from bq2hive.core.site import Site, as_text
from bq2hive.systems.retries import retried

log = logging.getLogger(__name__)
Rows = list[tuple[Any, ...]]

_ALWAYS = {
    "hive.variable.substitute": "false",
    "spark.sql.variable.substitute": "false",
    # Before 4.0 the optimiser takes every struct for not NULL. Statements also compile sooner without it.
    "hive.cbo.enable": "false",
    "hive.compute.query.using.stats": "false",
    "hive.fetch.task.conversion": "more",
    "hive.fetch.task.conversion.threshold": "-1",
    "hive.mapred.mode": "nonstrict",
}
_PASSING = re.compile(
    r"(?i)Invalid (Session|Operation)Handle|deadlock|lock could not be obtained|TTransportException|Connection refused"
    r"|Name node is in safe mode|Error in acquiring locks|Cannot get a connection|already exists in Schema"
)


class Mode(Enum):
    """A session's settings."""

    ORDINARY = ()
    NULL_PARTITION = (("hive.exec.default.partition.name", "bq2hive_none"), ("hive.typecheck.on.insert", "false"))
    # The vectorised readers and casts are where most misreadings are.
    ROW_BY_ROW = (
        ("hive.vectorized.execution.enabled", "false"),
        ("hive.exec.dynamic.partition", "true"),
        ("hive.exec.dynamic.partition.mode", "nonstrict"),
        ("hive.exec.max.dynamic.partitions", str(MAX_PARTITIONS)),
        ("hive.exec.max.dynamic.partitions.pernode", str(MAX_PARTITIONS)),
        ("hive.exec.max.created.files", str(10 * MAX_PARTITIONS)),
        ("hive.stats.autogather", "false"),
        ("hive.stats.column.autogather", "false"),
        ("hive.optimize.sort.dynamic.partition", "true"),
        ("hive.merge.mapfiles", "false"),
        ("hive.optimize.index.filter", "false"),
    )


class StatementError(Exception):
    """The server rejected a statement. The session is still good."""


class Session(Protocol):
    def run(self, sql: str, fetch: bool, long: bool) -> Rows:
        """Raises StatementError, or Transient when the session is lost."""

    def close(self) -> None: ...


class Hive:
    def __init__(self, site: Site, connect: Callable[[], Session], sharing_jobs_with: Hive | None = None) -> None:
        self._site, self._connect, self.tuning = site, connect, site.tuning
        self._idle: dict[Mode, list[Session]] = defaultdict(list)
        self._sessions = threading.Semaphore(site.hive.connections)
        self._jobs: threading.Semaphore = (
            sharing_jobs_with._jobs if sharing_jobs_with else threading.Semaphore(site.hive.parallel_jobs)
        )

    def execute(self, sql: str) -> None:
        """One attempt: only the caller knows what to do if a statement's fate is unknown."""
        self._run(sql, Mode.NULL_PARTITION if hiveql.names_null_partition(sql) else Mode.ORDINARY)

    def execute_job(self, sql: str, holds_rows: bool = False) -> None:
        """With `holds_rows`, the statement stays out of logs, and the server's words out of errors."""
        self._run(sql, Mode.ROW_BY_ROW, job=True, holds_rows=holds_rows)

    def query(self, sql: str, mode: Mode = Mode.ORDINARY, job: bool = False) -> Rows:
        return retried(self.tuning, lambda: self._run(sql, mode, fetch=True, job=job))

    def databases(self) -> set[str]:
        return {row[0].lower() for row in self.query("SHOW DATABASES")}

    def database_location(self, database: str) -> str:
        cells = (str(cell) for row in self.query(f"DESCRIBE DATABASE {hiveql.quote(database)}") for cell in row[1:])
        return [cell for cell in cells if re.fullmatch(r"\w+:/\S+", cell)][0].rstrip("/")

    def tables(self, database: str) -> set[str]:
        # Spark puts the database before the name.
        return {row[len(row) // 2].lower() for row in self.query(f"SHOW TABLES IN {hiveql.quote(database)}")}

    def properties(self, target: Target) -> dict[str, str]:
        found: dict[str, str] = {}
        key = ""
        for name, value in self.query(f"SHOW TBLPROPERTIES {hiveql.table_name(target)}"):
            # Hive prints a value with line breaks as further rows.
            if value is None and key:
                found[key] += f"\n{name}"
            else:
                key = name
                found.setdefault(key, value or "")
        return found

    def table_location(self, target: Target) -> str:
        rows = self.query(f"DESCRIBE FORMATTED {hiveql.table_name(target)}")
        return [str(row[1]).strip() for row in rows if str(row[0]).strip() in ("Location:", "Location")][-1]

    def partition_names(self, target: Target) -> list[str]:
        return [row[0] for row in self.query(f"SHOW PARTITIONS {hiveql.table_name(target)}")]

    def setting(self, name: str) -> str | None:
        with suppress(Failed):
            (row,) = self.query(f"SET {name}")
            value = row[1] if len(row) > 1 else row[0].partition("=")[2]
            return None if value in ("", "<undefined>") else str(value)
        return None

    def close(self) -> None:
        for sessions in self._idle.values():
            while sessions:
                sessions.pop().close()

    def _run(self, sql: str, mode: Mode, fetch: bool = False, job: bool = False, holds_rows: bool = False) -> Rows:
        log.debug("Hive: %s", "(a statement that holds rows)" if holds_rows else sql[:2000])
        with self._jobs if job else nullcontext(), self._sessions:
            try:
                session = self._idle[mode].pop()
            except IndexError:
                session = self._open(mode)
            try:
                rows = session.run(sql, fetch, job)
            except StatementError as error:
                if not _PASSING.search(str(error)):
                    self._idle[mode].append(session)
                raise _explain(str(error), sql, holds_rows) from None
            except Transient:
                self.close()  # the idle sessions have most likely gone the same way
                raise
            self._idle[mode].append(session)
            return rows

    def _open(self, mode: Mode) -> Session:
        session = self._connect()
        for name, value in (_ALWAYS | dict(mode.value)).items():
            # A site may forbid a setting. What depends on it then fails its own check.
            with suppress(StatementError):
                session.run(f"SET {name}={value}", False, False)
        for name, value in as_text(self._site.hive.settings).items():
            try:
                session.run(f"SET {name}={value}", False, False)
            except StatementError:
                raise Failed(f"Hive does not accept {name}.", "Check `hive.settings`.", "hive_rejected") from None
        return session


def _explain(message: str, sql: str, holds_rows: bool) -> Failed:
    if holds_rows:
        shown = ", ".join(
            dict.fromkeys(re.findall(r"\b[A-Z]\w*(?:Exception|OutOfMemoryError)\b|return code \d+", message))
        )
    else:
        shown = (message.strip().splitlines() or [""])[0].removeprefix(
            "org.apache.hive.service.cli.HiveSQLException: "
        )[:500]
    statement = " ".join(sql[:400].split("'")[0].split("(")[0].split())[:120]
    cause = f"Hive rejected `{statement} ...`: {shown.rstrip('.')}."
    if _PASSING.search(message):
        return Transient(cause, "Run again.", "hive_unavailable")
    if re.search(r"(?i)permission denied|AccessControlException|privilege", message):
        return Failed(
            cause, "The Hive user needs to create and alter tables there and use the warehouse.", "permission_denied"
        )
    if "reserved substring" in message:
        return Failed(cause, "A NULL partition needs leave to set hive.exec.default.partition.name.", "hive_rejected")
    return Failed(cause, "HiveServer2's log has the detail.", "hive_rejected")
