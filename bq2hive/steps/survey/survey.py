"""Finds out what BigQuery holds: each request's tables, and the units that they are made of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from bq2hive.core.model.schema import SHARD_DATE, Partitioning, SourceTable, TableName
from bq2hive.core.plan.records import TableRequest
from bq2hive.core.plan.units import WHOLE, SourceUnit, fingerprint, whole_unit
from bq2hive.core.sql import googlesql
from bq2hive.core.sql.googlesql import REST
from bq2hive.core.stored.ledger import Load
from bq2hive.steps.survey import policies
from bq2hive.systems.bigquery import BigQuery

PartitionRow = tuple[str | None, int, int, int]
"""A partition's id, rows, bytes and modification time."""
_TABLES_PER_QUERY = 1000


def look_up(bigquery: BigQuery, request: TableRequest, name: TableName) -> SourceTable:
    table = bigquery.table(name)
    if request.options.accept_policies is True and table.stored:
        table = replace(table, row_policies=policies.row_policies(bigquery, name))
    if table.rows == 0 and not (table.only_by_query or table.streaming):
        table = replace(table, streaming=_has_rows(bigquery, table, googlesql.any_partition(table)))
    if request.sharded:
        return replace(table, partitioning=Partitioning(SHARD_DATE, "day"))
    return table if table.stored else replace(table, partitioning=None)


def _has_rows(bigquery: BigQuery, table: SourceTable, condition: str) -> bool:
    """Google's counts can lag, so a count of zero is not believed until a query agrees."""
    return bool(
        bigquery.query(googlesql.count(table, condition, None), table, f"Counting the rows of {table.name}")[0][0]
    )


def units_without_a_query(
    request: TableRequest, tables: Sequence[SourceTable], snapshot_ms: int | None
) -> dict[str, SourceUnit] | None:
    if request.sharded:
        return {table.name.table[-8:]: whole_unit(table, snapshot_ms, table.name.table[-8:]) for table in tables}
    (table,) = tables
    whole = whole_unit(table, snapshot_ms)
    return {WHOLE: whole} if not request.partitioning_of(table) else {} if whole.rows == 0 else None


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
    for name, *row in bigquery.query(sql, tables[0], f"Listing the partitions in {project}.{dataset}"):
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
    if snapshot_ms is None:
        uncounted = table.streaming or (table.only_by_query and not units)
        return units | ({REST: SourceUnit(REST, table, None, 0, None)} if uncounted else {})
    settled = whole_unit(table, snapshot_ms).fingerprint and all(unit.fingerprint for unit in units.values())
    if settled and sum(unit.rows or 0 for unit in units.values()) == table.rows:
        said_to_be_empty = merged.keys() - units.keys()
        if not (said_to_be_empty and _has_rows(bigquery, table, googlesql.in_units(table, said_to_be_empty))):
            return units
        table = replace(table, streaming=True)

    def count(pinned_ms: int | None) -> list[tuple[str, int]]:
        sql, doing = googlesql.count_by_unit(table, pinned_ms), f"Counting the rows of {table.name}"
        bigquery.require_affordable(sql, table, doing)
        return bigquery.query(sql, table, doing)

    # The table has moved on since the snapshot, or has rows that its metadata does not count.
    counted = {}
    for key, rows in bigquery.at_snapshot(table, snapshot_ms, count):
        unit = units.get(key, SourceUnit(key, table, None, 0, None))
        counted[key] = unit if unit.rows == rows else replace(unit, rows=rows, fingerprint=None)
    return counted
