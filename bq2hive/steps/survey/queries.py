"""Dry-runs the queries that a plan needs: for mistakes in `where`, for the tables behind a view, and for their cost."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bq2hive.core.model.schema import SourceTable, walk
from bq2hive.core.plan.modes import Merge
from bq2hive.core.plan.records import TablePlan
from bq2hive.core.plan.units import Read
from bq2hive.core.sql import googlesql
from bq2hive.steps.survey import policies, preflight
from bq2hive.systems.bigquery import BigQuery, Estimate

# Of a table with more reads, these stand for the rest.
_READS_PRICED = 24


def checked_and_priced(bigquery: BigQuery, plan: TablePlan) -> TablePlan:
    if not plan.reads:
        return plan
    queried = [read for read in plan.reads if read.by_query or read.rows is None or read.count_is_doubtful]
    largest = sorted(queried, key=lambda read: -read.bytes)[:_READS_PRICED]
    estimates = [estimate for read in largest for estimate in _of_read(bigquery, read)]
    billed = sum(estimate.billed for estimate in estimates) * len(queried) // max(1, len(largest))
    behind_view = {name for estimate in estimates for name in estimate.tables if not plan.table.stored}
    behind = policies.require_accepted(bigquery, plan, behind_view - {plan.table.name})
    if not plan.table.stored:
        # BigQuery gives no size for a view, and what its query scans is the best guess.
        scanned = sum(estimate.bytes or 0 for estimate in estimates) // len(plan.reads)
        plan = replace(plan, reads=tuple(replace(read, bytes=scanned) for read in plan.reads))
    if plan.facts.snapshot_ms is None:
        billed += sum(estimate.billed for estimate in _of_the_checks(bigquery, plan))
    unknown = any(estimate.bytes is None for estimate in estimates) or _hides_its_size([plan.table, *behind])
    return replace(plan, query_bytes=billed, cost_unknown=unknown)


def _of_read(bigquery: BigQuery, read: Read) -> Iterator[Estimate]:
    table, doing = read.table, f"The query over {read.table.name}"
    select = googlesql.select(table, read.fields, read.condition, None)
    if read.by_query:
        bigquery.require_room_for_results(table)
        yield bigquery.require_affordable(select, table, doing)
        return
    if read.rows is None:
        yield bigquery.require_affordable(googlesql.count(table, read.condition, None), table, doing)
    if read.count_is_doubtful:
        yield bigquery.estimate(select, table, doing)


def _of_the_checks(bigquery: BigQuery, plan: TablePlan) -> Iterator[Estimate]:
    """The queries around the reads. Only a preview prices them, since a run dry-runs each just before it."""
    table, doing = plan.table, f"Pricing the checks of {plan.table.name}"
    if table.partitioning and not plan.request.sharded:
        yield Estimate(0)  # the list of its partitions
        if table.streaming or table.only_by_query:
            yield bigquery.estimate(googlesql.count_by_unit(table, None), table, doing)
    if table.stored and table.rows == 0:
        yield Estimate(0)  # the count that settles whether it is empty
    if isinstance(plan.mode, Merge) and (sql := preflight.duplicate_key_query(plan, None)):
        yield bigquery.estimate(sql, table, doing)
    if plan.bytes >= plan.facts.site.tuning.large_table_bytes:
        for searched, condition in preflight.rows_to_search(plan):
            times = [f for f in searched.fields if any(i.type.startswith(("DATE", "TIMESTAMP")) for _, i in walk([f]))]
            if times:
                yield bigquery.estimate(googlesql.select(searched, times, condition, None), searched, doing)


def _hides_its_size(tables: Sequence[SourceTable]) -> bool:
    """A dry run may give 0 for external data, and gives nothing to go by under row policies."""
    return any(table.kind == "EXTERNAL" or table.row_policies == "some" for table in tables)
