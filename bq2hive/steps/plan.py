"""Plans many tables at once, with the look-ups in BigQuery and Hive overlapped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

from bq2hive.core import googlesql
from bq2hive.core.encodings import HiveProfile
from bq2hive.core.errors import Bq2HiveError, explained
from bq2hive.core.names import Target
from bq2hive.core.planning import Situation, decide
from bq2hive.core.records import Job, TablePlan
from bq2hive.core.schema import TableName
from bq2hive.core.units import whole_unit
from bq2hive.steps import survey
from bq2hive.steps.catalog import Catalog, Existing
from bq2hive.systems.connections import Connections

_LOOKUPS_AT_ONCE = 24
Result = TypeVar("Result")


@dataclass(frozen=True)
class Planned:
    plan: TablePlan
    existing: Existing
    query_bytes: int = 0


@dataclass(frozen=True)
class Planner:
    """`profile` gives what is already known about this Hive, if anything. With no snapshot time this is a preview.

    With `for_verify`, every unit is listed, and only a change in BigQuery counts as one.
    """

    systems: Connections
    catalog: Catalog
    look_up: Callable[[Target], Existing]
    profile: Callable[[], HiveProfile | None]
    snapshot_ms: int | None
    force: bool = False
    reload_for: str = ""
    for_verify: bool = False

    def plan_all(self, jobs: Sequence[Job]) -> list[Planned | Bq2HiveError]:
        bigquery = self.systems.bigquery
        with (
            ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as google,
            ThreadPoolExecutor(self.systems.site.hive.connections) as hive,
        ):
            published = [hive.submit(self.look_up, job.target) for job in jobs]
            sources = [[google.submit(survey.look_up, bigquery, job, name) for name in job.tables] for job in jobs]
            first = [_caught(self._first_look, *given) for given in zip(jobs, sources, published, strict=True)]
            waiting = [found.tables[0] for found in first if isinstance(found, _AwaitingPartitions)]
            listings: dict[TableName, Future] = {}
            for batch in survey.dataset_batches(waiting):
                listings |= dict.fromkeys(
                    (table.name for table in batch), google.submit(survey.list_partitions, bigquery, batch)
                )

            def finish(found: Situation | Bq2HiveError, existing: Future[Existing]) -> Planned:
                if isinstance(found, Bq2HiveError):
                    raise found
                if isinstance(found, _AwaitingPartitions):
                    table = found.tables[0]
                    listed = listings[table.name].result()[table.name.table]
                    found = replace(found, units=survey.units_of_partitions(bigquery, table, listed, self.snapshot_ms))
                return self._with_queries_checked(self._decide(found), existing.result())

            # The listings were submitted first, so no finishing task can wait on one that has no thread.
            return list(google.map(lambda found, existing: _caught(finish, found, existing), first, published))

    def root_of(self, target: Target) -> str:
        if warehouse := self.systems.site.warehouse:
            return f"{warehouse}/{target.database}/{target.table}"
        return f"{self.catalog.location(target.database)}/{target.table}__bq2hive"

    def _first_look(self, job: Job, sources: Sequence[Future], published: Future[Existing]) -> Situation:
        tables, existing = [source.result() for source in sources], published.result()
        root = self.root_of(job.target)
        mark = None if job.sharded else whole_unit(tables[0], self.snapshot_ms).fingerprint
        units = survey.units_without_a_query(job, tables, self.snapshot_ms)
        situation = Situation(job, tables, units or {}, existing.ledger, existing.exists, root, mark, self.snapshot_ms)
        situation = situation if self.for_verify else replace(situation, unlisted=existing.unlisted)
        if units is not None:
            return situation
        may_skip_listing = mark and not (self.force or self.for_verify)
        if existing.ledger and may_skip_listing and mark == existing.ledger.current.fingerprint:
            as_published = replace(situation, units=survey.units_as_published(tables[0], existing.ledger.current))
            if self._decide(as_published).action == "none":
                return as_published
        return _AwaitingPartitions(**vars(situation))

    def _decide(self, situation: Situation) -> TablePlan:
        profile = self.profile() if situation.ledger else None
        return decide(situation, self.systems.site, profile, self.force, self.reload_for)

    def _with_queries_checked(self, plan: TablePlan, existing: Existing) -> Planned:
        """Dry-runs the queries that the plan needs, for their cost and for mistakes in `where`."""
        bigquery, cost, behind_views = self.systems.bigquery, 0, {}
        queried = [read for read in plan.reads if read.by_query or read.rows is None]
        for read in queried[:_LOOKUPS_AT_ONCE]:
            sql = googlesql.count(read.table, read.condition, None)
            sql = googlesql.select(read.table, read.fields, read.condition, None) if read.by_query else sql
            estimate = bigquery.require_affordable(sql, read.table.location, f"The query over {read.table.name}")
            behind_views[read.table.name] = [name for name in estimate.tables if not read.table.stored]
            cost += estimate.bytes * max(len(queried), _LOOKUPS_AT_ONCE) // _LOOKUPS_AT_ONCE
        if not plan.table.stored:
            # BigQuery gives no size for a view, and what its query scans is the best guess.
            plan = replace(plan, reads=tuple(replace(read, bytes=cost // len(plan.reads)) for read in plan.reads))
        if plan.reads:
            survey.require_unguarded(bigquery, plan, behind_views)
        return Planned(plan, existing, cost)


class _AwaitingPartitions(Situation):
    """A partitioned table whose partitions still have to be listed."""


def _caught(step: Callable[..., Result], *arguments: object) -> Result | Bq2HiveError:
    try:
        return step(*arguments)
    except Exception as error:
        return explained(error)
