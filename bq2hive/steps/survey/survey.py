"""Finds out what BigQuery holds: each request's tables, and the units that they are made of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from bq2hive.core.errors import Failed, Refused
from bq2hive.core.model.schema import SHARD_DATE, Partitioning, SourceTable, TableName, walk
from bq2hive.core.plan.records import TablePlan, TableRequest
from bq2hive.core.plan.units import WHOLE, SourceUnit, fingerprint, whole_unit
from bq2hive.core.sql import googlesql
from bq2hive.core.sql.googlesql import REST
from bq2hive.core.stored.ledger import Load
from bq2hive.systems.bigquery import BigQuery

PartitionRow = tuple[str | None, int, int, int]
"""A partition's id, rows, bytes and modification time."""
_TABLES_PER_QUERY = 1000


def look_up(bigquery: BigQuery, request: TableRequest, name: TableName) -> SourceTable:
    table = bigquery.table(name)
    if request.sharded:
        return replace(table, partitioning=Partitioning(SHARD_DATE, "day"))
    return table if table.stored else replace(table, partitioning=None)


def units_without_a_query(
    request: TableRequest, tables: Sequence[SourceTable], snapshot_ms: int | None
) -> dict[str, SourceUnit] | None:
    if request.sharded:
        return {table.name.table[-8:]: whole_unit(table, snapshot_ms, table.name.table[-8:]) for table in tables}
    (table,) = tables
    whole = whole_unit(table, snapshot_ms)
    return {WHOLE: whole} if not table.partitioning else {} if whole.rows == 0 else None


def units_as_published(table: SourceTable, load: Load) -> dict[str, SourceUnit]:
    return {
        key: SourceUnit(key, table, None, 0, unit.fingerprint) for key, unit in load.units.items() if not unit.retained
    }


def dataset_batches(tables: Sequence[SourceTable]) -> list[list[SourceTable]]:
    datasets = defaultdict(list)
    for table in tables:
        datasets[table.name[:2]].append(table)
    step = _TABLES_PER_QUERY
    return [group[start : start + step] for group in datasets.values() for start in range(0, len(group), step)]


def list_partitions(bigquery: BigQuery, tables: Sequence[SourceTable]) -> dict[str, list[PartitionRow]]:
    """One query for a batch of one dataset's tables."""
    project, dataset, _ = tables[0].name
    sql = googlesql.list_partitions(project, dataset, [table.name.table for table in tables])
    found = defaultdict(list)
    for name, *row in bigquery.query(sql, tables[0].location, f"Listing the partitions in {project}.{dataset}"):
        found[name].append((row[0], row[1] or 0, row[2] or 0, row[3] or 0))
    return found


def units_of_partitions(
    bigquery: BigQuery, table: SourceTable, listed: Sequence[PartitionRow], snapshot_ms: int | None
) -> dict[str, SourceUnit]:
    merged: dict[str, tuple[int, int, int]] = {}
    for partition, rows, size, modified in listed:
        key = REST if not partition or partition.startswith("__") else partition
        rows_before, size_before, modified_before = merged.get(key, (0, 0, 0))
        merged[key] = (rows_before + rows, size_before + size, max(modified_before, modified))
    units = {
        key: SourceUnit(key, table, rows, size, fingerprint(table, modified, rows, snapshot_ms))
        for key, (rows, size, modified) in merged.items()
        if rows
    }
    adds_up = sum(unit.rows or 0 for unit in units.values()) == table.rows
    if snapshot_ms is None:
        return units | ({REST: SourceUnit(REST, table, None, 0, None)} if table.streaming else {})
    if adds_up and whole_unit(table, snapshot_ms).fingerprint and all(unit.fingerprint for unit in units.values()):
        return units
    # The table has moved on since the snapshot or has a streaming buffer, so only a query knows what it held.
    sql, doing = googlesql.count_by_unit(table, snapshot_ms), f"Counting the rows of {table.name}"
    bigquery.require_affordable(sql, table.location, doing)
    counted = {}
    for key, rows in bigquery.query(sql, table.location, doing):
        unit = units.get(key, SourceUnit(key, table, None, 0, None))
        counted[key] = unit if unit.rows == rows else replace(unit, rows=rows, fingerprint=None)
    return counted


def require_unguarded(
    bigquery: BigQuery, plan: TablePlan, behind_views: Mapping[TableName, Sequence[TableName]]
) -> None:
    """A copy of a guarded table would be either partial or unprotected."""
    if plan.request.options.accept_policies:
        return
    tagged = [path for path, field in walk([column.source for column in plan.layout.columns]) if field.policy_tags]
    filtered = []
    for table in {read.table.name: read.table for read in plan.reads}.values():
        filtered += [table.name] if table.stored and bigquery.has_row_policies(table.name) else []
        for name in behind_views.get(table.name, ()):
            try:
                filtered += [name] if bigquery.has_row_policies(name) else []
                tagged += [
                    f"{name.table}.{path}" for path, field in walk(bigquery.table(name).fields) if field.policy_tags
                ]
            except Failed as error:
                # An authorised view hides the tables behind it on purpose.
                if error.reason != "permission_denied":
                    raise
    if filtered:
        cause = f"{filtered[0]} has row access policies, so the copy would be partial or unprotected."
        raise Refused(cause, "Set `accept_policies: true` to copy what this login can see.", "access_policies")
    if tagged:
        cause = f"Policy tags guard {', '.join(tagged)}, so the copy would be masked or unprotected."
        raise Refused(cause, "`exclude` them, or set `accept_policies: true`.", "access_policies")
    if behind_keys := [column.source.name for column in plan.layout.inputs if column.source.policy_tags]:
        cause = f"Policy tags guard {', '.join(behind_keys)}, and the partitions' names would show its values."
        raise Refused(cause, "Set `partition_by: []`, or `accept_policies: true`.", "access_policies")
