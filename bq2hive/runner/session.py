"""What the tables of one command share: connections, local state, the lease, the waves and the readers."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Self, TypeVar

from bq2hive.core import hiveql, planning
from bq2hive.core.choice import ProfileOf
from bq2hive.core.errors import Bq2HiveError, Failed, Refused, UsageError, explained
from bq2hive.core.ledger import new_id
from bq2hive.core.manifest import Manifest
from bq2hive.core.names import Target
from bq2hive.core.outcome import Outcome
from bq2hive.core.records import Job, TablePlan
from bq2hive.core.site import Site
from bq2hive.core.sizes import time_text
from bq2hive.runner.progress import Progress
from bq2hive.steps.catalog import Catalog, Existing
from bq2hive.steps.extract import ArrowEngine, Engine, Extractor
from bq2hive.steps.lease import Lease
from bq2hive.steps.plan import Planned, Planner
from bq2hive.steps.profiles import Profiles
from bq2hive.steps.publish import Publisher
from bq2hive.steps.select import Selection, outcome_for, select
from bq2hive.steps.transfer import Waves
from bq2hive.systems.connections import Connections, once
from bq2hive.systems.retries import retried
from bq2hive.systems.state import State

Item = TypeVar("Item")
# Each table has a thread, in which it mostly waits for its turn at a reader, a wave or Hive.
_TABLES_AT_ONCE = 500


class Session:
    """Unless `writes`, nothing is changed anywhere, not even the local state."""

    def __init__(self, site: Site, writes: bool, progress: Progress | None = None) -> None:
        self.site, self.id, self.progress = site, new_id(), progress or Progress()
        self.systems = Connections(site)
        self.state = State(site.state_dir, site.hive.address, writes)
        self.profiles = Profiles(self.systems, self.state)
        self.lease = Lease(self.systems.hive, self.id, site.tuning.lease_seconds)
        self._writes, self._interrupted = writes, threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for name in ("extractor", "engine", "waves"):
            if name in vars(self):
                getattr(self, name).close()
        self.lease.release()
        self.systems.close()
        self.state.close()

    @once
    def waves(self) -> Waves:
        return Waves(self.systems)

    @once
    def engine(self) -> Engine:
        if self.site.engine == "spark":
            from bq2hive.steps.spark_engine import SparkEngine

            return SparkEngine(self.systems)
        return ArrowEngine(self.systems)

    @once
    def extractor(self) -> Extractor:
        return Extractor(self.systems, self.engine)

    def select(self, manifest: Manifest, tables: Sequence[str]) -> Selection:
        return select(
            manifest, self.site.bigquery.project, lambda *dataset: self.systems.bigquery.list_tables(*dataset), tables
        )

    def hold(self, targets: Sequence[Target]) -> dict[Target, Refused]:
        """Creates the targets' databases and takes the lease. Returns the targets that another run holds."""
        hive = self.systems.hive
        for database in sorted({target.database for target in targets} - hive.databases()):
            retried(self.site.tuning, lambda: hive.execute(hiveql.create_database(database)))  # noqa: B023
        return self.lease.take(targets)

    def publisher(self, target: Target) -> Publisher:
        def still_ours() -> None:
            self.stop_if_interrupted()
            self.lease.require()

        return Publisher(self.systems.hive, target, still_ours)

    def planner(self, snapshot_ms: int | None, settling: bool = False) -> Planner:
        """With `settling`, whatever an earlier run left half done is finished first."""
        catalog = Catalog(self.systems.hive)

        def settle(target: Target) -> Existing:
            tables = [catalog.tables(target.database)]
            fresh_tables = lambda: tables.pop() if tables else self.systems.hive.tables(target.database)  # noqa: E731
            return retried(self.site.tuning, lambda: self.publisher(target).settle(fresh_tables()))

        return Planner(self.systems, catalog, settle if settling else catalog.look_up, self.profiles.known, snapshot_ms)

    def profile_of(self, plan: TablePlan) -> ProfileOf:
        if not self._writes:
            return self.profiles.known_or_assumed(plan.route)
        return self.profiles.probing(plan.route, Target(plan.job.target.database, self.lease.name), lambda: self.waves)

    @contextmanager
    def stage(self, outcome: Outcome, name: str) -> Iterator[None]:
        self.stop_if_interrupted()
        self.progress.stage(outcome, name)
        started = outcome.stages.get(name, (time.time(),))[0]
        try:
            yield
        finally:
            outcome.stages[name] = (started, time.time())

    def advance(self, outcome: Outcome, rows: int, size: int) -> None:
        self.stop_if_interrupted()
        self.progress.advanced(outcome, rows, size)

    def stop_if_interrupted(self) -> None:
        if self._interrupted.is_set():
            raise Failed("The run was interrupted.", "Run again to finish.", "interrupted")

    def for_each(
        self, work: Sequence[tuple[Outcome, Item]], action: Callable[[Outcome, Item], None], command: str
    ) -> None:
        """One table's failure never stops the others."""

        def guarded(outcome: Outcome, item: Item) -> None:
            try:
                action(outcome, item)
            except Exception as error:
                outcome.fail(explained(error))
            if self._writes:
                self.state.record(self.id, command, [outcome])
            self.progress.finished(outcome)

        with ThreadPoolExecutor(min(_TABLES_AT_ONCE, len(work) or 1), "table") as pool:
            try:
                list(pool.map(lambda pair: guarded(*pair), work))
            except BaseException:
                self._interrupted.set()
                self.systems.interrupt()
                raise


def described(job: Job, planned: Planned | Bq2HiveError) -> Outcome:
    """What the plan alone says of a table."""
    outcome = outcome_for(job)
    if isinstance(planned, UsageError):
        raise planned
    if isinstance(planned, Bq2HiveError):
        return outcome.fail(planned)
    plan, old = planned.plan, planned.plan.published
    outcome.action, outcome.why, outcome.notes = plan.action, plan.why, list(plan.notes)
    outcome.rows_read, outcome.bytes_to_read, outcome.query_bytes = plan.rows, plan.bytes, planned.query_bytes
    outcome.rows, outcome.where = plan.rows if plan.full else None, job.options.where or ""
    outcome.source_bytes = max(plan.table.bytes, sum(unit.bytes for unit in plan.units.values()))
    outcome.description = plan.table.description
    outcome.renames, outcome.kept_as_text = planning.renames(plan), planning.kept_as_text(plan)
    if old:
        outcome.load, outcome.encoding, outcome.snapshot = (
            old.id,
            old.encoding,
            (old.snapshot_ms and time_text(old.snapshot_ms)) or None,
        )
    if plan.ledger and plan.ledger.held:
        outcome.status, outcome.why = "skipped", "held by a rollback; `rollback --release` ends that"
        outcome.action, outcome.rows = "none", plan.ledger.current.rows
    elif old and plan.action == "none":
        outcome.status, outcome.rows = "unchanged", old.rows
    if outcome.action == "none":
        outcome.rows_read = outcome.bytes_to_read = outcome.query_bytes = 0
    return outcome
