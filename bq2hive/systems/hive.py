"""Runs HiveQL on pooled sessions, whichever client is behind them."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection, Sequence
from enum import Enum
from functools import cached_property

from bq2hive.core.config.site import Site, as_text
from bq2hive.core.errors import Failed, Transient
from bq2hive.core.model.definition import HiveColumn
from bq2hive.core.model.names import Target
from bq2hive.core.model.rights import Authoriser, Grant
from bq2hive.core.sql import hiveql
from bq2hive.core.sql.readback import with_safe_indexes
from bq2hive.core.values.partitions import MAX_PARTITIONS, Values, parse_name
from bq2hive.systems.hive_output import Description, locations_in_plan, parse_description
from bq2hive.systems.hive_sessions import Loan, Rows, Session, SessionPool, StatementError
from bq2hive.systems.retries import retried

log = logging.getLogger(__name__)

_NO_SUBSTITUTION = {"hive.variable.substitute": "false", "spark.sql.variable.substitute": "false"}
_ALWAYS = {
    # Before 4.0 the optimiser takes every struct for not NULL. Statements also compile sooner without it.
    "hive.cbo.enable": "false",
    "hive.compute.query.using.stats": "false",
    "hive.fetch.task.conversion": "more",
    "hive.fetch.task.conversion.threshold": "-1",
    "hive.mapred.mode": "nonstrict",
    # Or a closed session's master would keep its place in the queue for five seconds more.
    "tez.am.sleep.time.before.exit.millis": "0",
}
# Or a small job would run inside HiveServer2, where another could cut it short: see `_runs_jobs_itself`.
_FOR_JOBS = {"hive.exec.mode.local.auto": "false"}
_MOST_NAMED_IN_A_FILTER = 200
_PASSING = re.compile(
    r"(?i)Invalid (Session|Operation)Handle|deadlock|lock could not be obtained|TTransportException|Connection refused"
    r"|Name node is in safe mode|Error in acquiring locks|Cannot get a connection|already exists in Schema"
)
_SCRATCH_TABLE = re.compile(r"bq2hive_run_\w+|\w+__bq2hive_(trial|late|text_\w+)")
_MANAGED_SCRATCH_TABLE = re.compile(
    rf"CREATE TABLE (IF NOT EXISTS )?`\w+`\.`({_SCRATCH_TABLE.pattern}|\w+__bq2hive_out)`"
)
# Hive 2.3 looks for such a table in the session's database, whichever one the statement names.
_MOVES_A_PARTITION = re.compile(r"ALTER TABLE (`\w+`)\.`\w+` PARTITION ")


class QuerySettings(Enum):
    """A session's settings."""

    ORDINARY = dict[str, str]()
    NULL_PARTITION = {"hive.exec.default.partition.name": "bq2hive_none", "hive.typecheck.on.insert": "false"}
    # A job that may well fail, and would then be tried four times, each in a new container.
    TRIAL = {"tez.am.task.max.failed.attempts": "1", "mapreduce.map.maxattempts": "1"}
    # The vectorised readers and casts are where most misreadings are.
    ROW_BY_ROW = {
        "hive.vectorized.execution.enabled": "false",
        "hive.exec.dynamic.partition": "true",
        "hive.exec.dynamic.partition.mode": "nonstrict",
        "hive.exec.max.dynamic.partitions": str(MAX_PARTITIONS),
        "hive.exec.max.dynamic.partitions.pernode": str(MAX_PARTITIONS),
        "hive.exec.max.created.files": str(10 * MAX_PARTITIONS),
        "hive.stats.autogather": "false",
        "hive.stats.column.autogather": "false",
        "hive.optimize.sort.dynamic.partition": "true",
        "hive.merge.mapfiles": "false",
        "hive.optimize.index.filter": "false",
    }
    # The server's own settings, on which a view must be right.
    AS_AN_ANALYST = {"tez.am.sleep.time.before.exit.millis": "0"}
    # Sorting by partition keeps few files open, but fails on the deletes of an ACID table with no buckets.
    MERGE = ROW_BY_ROW | {"hive.optimize.sort.dynamic.partition": "false"}


class Hive:
    def __init__(self, site: Site, connect: Callable[[], Session], jobs: SessionPool | None = None) -> None:
        """`jobs` are the sessions for jobs, which several clients may share."""
        self._site, self._connect, self.tuning = site, connect, site.tuning
        # For the scratch tables of a strict Hive, since Apache's 3.1 does not purge them.
        self.new_scratch_folder: Callable[[], str | None] = lambda: None
        self._forbidden: dict[str, bool] = {}
        self._sessions = SessionPool(site.hive.connections)
        self._jobs = jobs or SessionPool(site.hive.parallel_jobs)

    def execute(self, sql: str, job: bool = False, just_before: Callable[[], None] | None = None) -> None:
        """One attempt: only the caller knows what to do if a statement's fate is unknown.

        `just_before` is called once a session is free, and may raise to hold the statement back.
        """
        if sql.endswith(hiveql.FORGET_STATISTICS) and self.is_spark:
            return  # Spark lacks the statement, and answers no query from statistics
        if sql.endswith(") CASCADE") and self.is_spark:
            sql = sql.removesuffix(" CASCADE")  # Spark's partitions have no columns of their own, and it lacks the word
        self._run(sql, _settings_for(sql, job), job=job, just_before=just_before)

    def scratch(self, sql: str, job: bool = False, holds_rows: bool = False) -> None:
        """Like `execute`, for a table that only this run knows of. It takes no statement about any other.

        With `holds_rows`, the statement stays out of logs, and the server's words out of errors.
        """
        written = re.findall(r"\bTABLE (?:IF (?:NOT )?EXISTS )?`\w+`\.`(\w+)`", sql[:300] if holds_rows else sql)
        if not written or not all(map(_SCRATCH_TABLE.fullmatch, written)):
            raise ValueError(f"{written} are not scratch tables")
        self._run(sql, _settings_for(sql, job), job=job, holds_rows=holds_rows)

    def query(self, sql: str, mode: QuerySettings = QuerySettings.ORDINARY, job: bool = False) -> Rows:
        return retried(self.tuning, lambda: self._run(sql, mode, fetch=True, job=job))

    def as_sent(self, sql: str, new_folder: Callable[[], str | None]) -> str:
        """A strict Hive takes a scratch table only as an external one."""
        if not ((managed := _MANAGED_SCRATCH_TABLE.match(sql)) and self.is_strict):
            return sql
        is_marker = bool(managed[1])
        return hiveql.as_purged_external(sql, None if is_marker else new_folder())

    def databases(self) -> set[str]:
        return {row[0].lower() for row in self.query("SHOW DATABASES")}

    def database_location(self, database: str) -> str:
        cells = (str(cell) for row in self.query(f"DESCRIBE DATABASE {hiveql.quote(database)}") for cell in row[1:])
        return next(cell for cell in cells if re.fullmatch(r"\w+:/\S+", cell)).rstrip("/")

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

    def describe(self, target: Target, partition: str = "") -> Description:
        """`partition` is a PARTITION clause."""
        rows = self.query(f"DESCRIBE FORMATTED {hiveql.table_name(target)} {partition}")
        return parse_description(rows, escaped=not self.is_spark)

    def partition_locations(self, target: Target, keys: Sequence[HiveColumn], wanted: Collection[Values]) -> set[str]:
        """Apache Hive names them all in a query's plan, which is far quicker than asking for each."""
        names = [key.name for key in keys]
        if len(wanted) > 1 and not self.is_spark:
            condition = hiveql.in_partitions(keys, wanted) if len(wanted) <= _MOST_NAMED_IN_A_FILTER else "TRUE"
            plan = self._query_if_allowed(
                f"EXPLAIN EXTENDED SELECT 1 FROM {hiveql.table_name(target)} WHERE {condition}"
            )
            if len(found := locations_in_plan(plan or ())) >= len(wanted):
                return set(found)
        return {self.describe(target, hiveql.partition_spec(names, values)).location for values in wanted}

    def listed_partitions(self, target: Target) -> dict[Values, str]:
        """Each partition's name, which is also the folder that Hive gives it."""
        names = (row[0] for row in self.query(f"SHOW PARTITIONS {hiveql.table_name(target)}"))
        return {tuple(parse_name(name).values()): name for name in names}

    def grants(self, target: Target) -> set[Grant]:
        """Those that this user is shown."""
        on_table = f"ON TABLE {hiveql.table_name(target)}"
        rows = self._query_if_allowed(f"SHOW GRANT {on_table}")
        if rows is None:
            # Sentry lists them only by role. Whoever is not an administrator sees only their own roles'.
            listed = self._query_if_allowed("SHOW ROLES") or self._query_if_allowed("SHOW CURRENT ROLES")
            roles = (hiveql.quote(row[0]) for row in listed or ())
            rows = [row for role in roles for row in self._query_if_allowed(f"SHOW GRANT ROLE {role} {on_table}") or ()]
        return {_grant_in(row) for row in rows if len(row) > 7}

    @cached_property
    def shows_every_grant(self) -> bool:
        return self.authoriser in (Authoriser.NONE, Authoriser.RANGER) or bool(self._query_if_allowed("SHOW ROLES"))

    @cached_property
    def authoriser(self) -> Authoriser:
        if not self.is_on("hive.security.authorization.enabled"):
            by_sentry = "sentry" in (self.setting("hive.security.authorization.task.factory") or "")
            return Authoriser.OTHER if by_sentry else Authoriser.NONE
        manager = (self.setting("hive.security.authorization.manager") or "").lower()
        known = {"ranger": Authoriser.RANGER, "sqlstd": Authoriser.SQL_STANDARD}
        return next((kind for word, kind in known.items() if word in manager), Authoriser.OTHER)

    @cached_property
    def user(self) -> str:
        return str(self.query("SELECT current_user()")[0][0])

    @cached_property
    def is_strict(self) -> bool:
        """Whether every managed table must be transactional."""
        return self.is_on("hive.strict.managed.tables")

    @cached_property
    def has_atlas(self) -> bool:
        return "atlas" in (self.setting("hive.exec.post.hooks") or "")

    @cached_property
    def is_on_tez(self) -> bool:
        return self.setting("hive.execution.engine") == "tez"

    def _takes_turns(self, mode: QuerySettings) -> bool:
        """On Tez a further session starts a master of its own, which takes longer than all of the probe's jobs."""
        return self._runs_jobs_itself or (mode is QuerySettings.TRIAL and self.is_on_tez)

    @cached_property
    def _runs_jobs_itself(self) -> bool:
        """Such jobs share one flag for "no more rows are needed", so one that ends early cuts the others short."""
        is_local = not self.is_spark and self.setting("mapreduce.framework.name") == "local"
        return is_local and self.setting("hive.execution.engine") == "mr"

    def masks_or_filters(self, target: Target) -> bool:
        """To apply an authoriser's mask or row filter, Hive puts a subquery under the table's alias."""
        if self.is_spark:
            return False
        plan = self.query(f"EXPLAIN FORMATTED SELECT * FROM {hiveql.table_name(target)} bq2hive_as_stored")
        return not any(re.search(r'"alias:"\s*:\s*"bq2hive_as_stored"', str(row[0])) for row in plan)

    def is_on(self, name: str) -> bool:
        return (self.setting(name) or "").lower() == "true"

    def forbids(self, name: str, mode: QuerySettings) -> bool:
        """Whether the site keeps that setting from the value that those sessions want."""
        if name not in self._forbidden:
            self._forbidden[name] = self.setting(name, mode) not in (None, mode.value[name])
        return self._forbidden[name]

    def setting(self, name: str, mode: QuerySettings = QuerySettings.ORDINARY) -> str | None:
        row = (self._query_if_allowed(f"SET {name}", mode) or [("",)])[0]
        value = row[1] if len(row) > 1 else row[0].partition("=")[2]
        return None if value in ("", "<undefined>") else str(value)

    def leaf(self, expression: str) -> str:
        """An expression of `readback.leaves`, spelt so that this server gives NULL past the end of an array."""
        return with_safe_indexes(expression) if self.is_spark else expression

    @cached_property
    def is_spark(self) -> bool:
        return self.setting("spark.sql.ansi.enabled") is not None

    def close(self) -> None:
        self._sessions.close_idle()
        self._jobs.close_idle()

    def _query_if_allowed(self, sql: str, mode: QuerySettings = QuerySettings.ORDINARY) -> Rows | None:
        try:
            return self.query(sql, mode)
        except Failed as error:
            if error.reason not in ("hive_rejected", "permission_denied"):
                raise
            return None

    def _run(
        self,
        sql: str,
        mode: QuerySettings,
        fetch: bool = False,
        job: bool = False,
        holds_rows: bool = False,
        just_before: Callable[[], None] | None = None,
    ) -> Rows:
        sql = self.as_sent(sql, self.new_scratch_folder)
        log.debug("Hive: %s", "(a statement that holds rows)" if holds_rows else sql[:2000])
        # Each session that runs jobs holds a master, so the settings that replace each other share one.
        shared = mode in (QuerySettings.ROW_BY_ROW, QuerySettings.MERGE)
        pool, kind = (self._jobs, (self._connect, shared or mode)) if job else (self._sessions, mode)
        settings = mode.value if mode is QuerySettings.AS_AN_ANALYST else _ALWAYS | mode.value
        settings = settings | _FOR_JOBS if job else settings
        with pool.lend(kind, alone=job and self._takes_turns(mode)) as loan:
            session = loan.session or self._open(loan)
            try:
                loan.set({name: value for name, value in settings.items() if name not in self._site.hive.settings})
                if moving := _MOVES_A_PARTITION.match(sql):
                    session.run(f"USE {moving[1]}", False, False)
                if just_before:
                    just_before()
                pool.stop_if_cancelled()
                rows = session.run(sql, fetch, job)
            except StatementError as error:
                pool.stop_if_cancelled()
                loan.reusable = not _PASSING.search(str(error))
                raise _explain(str(error), sql, holds_rows) from None
            except Transient:
                self.close()  # the idle sessions have most likely gone the same way
                raise
            except Failed:
                loan.reusable = True
                raise
            loan.reusable = True
            return rows

    def _open(self, loan: Loan) -> Session:
        session = loan.session = self._connect()
        loan.set(_NO_SUBSTITUTION)  # first, or Hive would expand a ${...} in the site's settings
        wanted = [f"SET {name}={value}" for name, value in as_text(self._site.hive.settings).items()]
        if self._site.hive.role:
            wanted.append(f"SET ROLE {self._site.hive.role}")
        for statement in wanted:
            try:
                session.run(statement, False, False)
            except StatementError:
                cause = f"Hive does not accept `{statement.partition('=')[0]}`."
                raise Failed(cause, "Check `hive.settings` and `hive.role`.", "bad_option") from None
        return session


def _grant_in(row: Sequence[object]) -> Grant:
    column, holder, kind, privilege, passes_on = (str(cell or "") for cell in row[3:8])
    privilege = "ALL" if privilege == "*" else privilege.upper()
    return Grant(privilege, column.strip("[]"), kind, holder, passes_on.lower() == "true")


def _settings_for(sql: str, job: bool) -> QuerySettings:
    if job:
        return QuerySettings.MERGE if sql.startswith("MERGE") else QuerySettings.ROW_BY_ROW
    return QuerySettings.NULL_PARTITION if hiveql.names_null_partition(sql) else QuerySettings.ORDINARY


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
    if re.search(r"(?i)permission denied|AccessControlException|\bprivileges?\b", message):
        return Failed(cause, "`bq2hive doctor MANIFEST` says what to ask for.", "permission_denied")
    if "reserved substring" in message:
        return Failed(cause, "A NULL partition needs leave to set hive.exec.default.partition.name.", "hive_rejected")
    return Failed(cause, "HiveServer2's log has the detail.", "hive_rejected")
