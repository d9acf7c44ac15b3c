"""Every filter and query that is sent to BigQuery.

A project may have a default time zone, so every TIMESTAMP that is written or converted here names UTC.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np

from bq2hive.core.model.schema import PARTITION_TIME, SHARD_DATE, Field, Partitioning, SourceTable, TableName, walk
from bq2hive.core.model.types import Column
from bq2hive.core.sql.hiveql import any_of
from bq2hive.core.values.hazards import (
    CLOCK_GAP,
    DAY_MICROS,
    EPOCH,
    TIME_SPANS,
    Hazard,
    in_table,
    inner_place,
    is_nested,
)
from bq2hive.core.values.partitions import TIME_UNITS, Key
from bq2hive.core.values.shaping import arrow_type

REST = "rest"
"""The unit of BigQuery's __NULL__ and __UNPARTITIONED__ rows."""
PARTITION_TIME_ALIAS = "bq2hive_partition_time"
NOW = "SELECT UNIX_MILLIS(CURRENT_TIMESTAMP()) AS now"
DEFAULT_ZONE = "SELECT @@time_zone AS zone"
_PARTITIONED_YEARS = (np.datetime64("1960", "s"), np.datetime64("2160", "s"))
_ID_FORMATS = {"hour": "%Y%m%d%H", "day": "%Y%m%d", "month": "%Y%m", "year": "%Y"}


def quote(name: str) -> str:
    return name if name == PARTITION_TIME else "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"


def literal(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n").replace("\r", "\\r") + "'"


def table_name(name: TableName) -> str:
    return ".".join(map(quote, name))


def all_of(*conditions: str) -> str:
    # The line break ends any comment in the user's filter.
    given = [condition for condition in conditions if condition]
    return given[0] if len(given) == 1 else " AND ".join(f"({condition}\n)" for condition in given)


def any_partition(table: SourceTable) -> str:
    """A filter that passes every row, for a table that insists on one."""
    by = table.partitioning
    if not (by and table.requires_filter) or by.column == SHARD_DATE:
        return ""
    lowest = str(-(2**63)) if by.unit == "range" else _bound(table, np.datetime64("0001", "s"))
    return f"{quote(by.column)} IS NULL OR {quote(by.column)} >= {lowest}"


def in_units(table: SourceTable, unit_ids: Collection[str]) -> str:
    by = table.partitioning
    assert by
    spans: list[list[int | np.datetime64]] = []
    for start, end in sorted(_span(by, unit_id) for unit_id in unit_ids if unit_id != REST):
        if spans and spans[-1][1] == start:
            spans[-1][1] = end
        else:
            spans.append([start, end])
    column = quote(by.column)
    parts = [f"({column} >= {_bound(table, start)} AND {column} < {_bound(table, end)})" for start, end in spans]
    if REST in unit_ids:
        parts.append(_outside_partitions(table))
    return any_of(parts)


def slices(fields: Sequence[Field], count: int) -> list[str]:
    """Conditions that share out the rows by a hash of some columns. None if no column can be hashed."""
    types = ("INT64", "STRING", "TIMESTAMP", "DATETIME", "DATE")
    usable = [field for field in fields if field.type in types and not (field.repeated or field.picoseconds)]
    values = (f"UNIX_MICROS({quote(f.name)})" if f.type == "TIMESTAMP" else quote(f.name) for f in usable[:4])
    text = ", ".join(f"IFNULL(CAST({value} AS STRING), '')" for value in values)
    return [f"ABS(MOD(FARM_FINGERPRINT(CONCAT({text})), {count})) = {part}" for part in range(count) if usable]


def since(field: Field, value: str) -> str:
    typed = value if field.type == "INT64" else _time_literal(field.type, value)
    return f"{quote(field.name)} >= {typed} OR {quote(field.name)} IS NULL"


def needs_cast(field: Field) -> bool:
    """The Read API overflows on a long INTERVAL and cuts a picosecond TIMESTAMP, so a query turns them into text."""
    return field.type == "INTERVAL" or field.picoseconds


def select(table: SourceTable, fields: Sequence[Field], condition: str, snapshot_ms: int | None) -> str:
    items = []
    for field in fields:
        value = _with_casts(field, quote(field.name), 0)
        alias = PARTITION_TIME_ALIAS if field.name == PARTITION_TIME else field.name
        items.append(value if value == quote(alias) else f"{value} AS {quote(alias)}")
    return f"SELECT {', '.join(items)} {_source(table, condition, snapshot_ms)}"


def count(table: SourceTable, condition: str, snapshot_ms: int | None) -> str:
    return f"SELECT COUNT(*) AS row_count {_source(table, condition, snapshot_ms)}"


def key_is_null(key: Key, column: str) -> str:
    outside = f" OR {quote(column)} < {key.start} OR {quote(column)} >= {key.end}" if key.rule == "range" else ""
    return f"{quote(column)} IS NULL{outside}"


def count_by_unit(table: SourceTable, snapshot_ms: int | None) -> str:
    by = table.partitioning
    assert by
    column = quote(by.column)
    if by.unit == "range":
        unit = f"CAST({column} - MOD({column} - ({by.start}), {by.interval}) AS STRING)"
    else:
        field = table.field(by.column)
        assert field
        unit = f"FORMAT_DATETIME('{_ID_FORMATS[by.unit]}', {wall_clock(field, column)})"
    source = _source(table, any_partition(table), snapshot_ms)
    return (
        f"SELECT IF({_outside_partitions(table)}, '{REST}', {unit}) AS unit, COUNT(*) AS row_count {source} GROUP BY 1"
    )


def duplicate_key(table: SourceTable, keys: Sequence[Field], condition: str, snapshot_ms: int | None) -> str:
    names = ", ".join(quote(key.name) for key in keys)
    return f"SELECT {names} {_source(table, condition, snapshot_ms)} GROUP BY {names} HAVING COUNT(*) > 1 LIMIT 1"


def list_partitions(project: str, dataset: str, tables: Iterable[str]) -> str:
    return (
        "SELECT table_name, partition_id, total_rows, total_logical_bytes, UNIX_MILLIS(last_modified_time) AS modified "
        f"FROM {quote(project)}.{quote(dataset)}.INFORMATION_SCHEMA.PARTITIONS "
        f"WHERE table_name IN ({', '.join(map(literal, tables))})"
    )


def create_expiring(name: TableName, query: str) -> str:
    expiry = "TIMESTAMP_ADD(CURRENT_TIMESTAMP(), INTERVAL 1 DAY)"
    return f"CREATE TABLE {table_name(name)} OPTIONS (expiration_timestamp = {expiry}) AS {query}"


def search_hazards(
    table: SourceTable,
    columns: Sequence[Column],
    hazards: Collection[Hazard],
    zone: str | None,
    condition: str,
    snapshot_ms: int | None,
) -> tuple[str, list[tuple[Hazard, str]]]:
    """A query with one column for each hazard and Hive path in the list, holding an example or NULL."""
    items, searched = list[str](), []
    has_nested = any(is_nested(arrow_type(column)) for column in columns)

    def visit(column: Column, fields: Sequence[Field], value: str, path: str, place: str, unnests: list[str]) -> None:
        field = next((field for field in fields if field.name.lower() == column.source.name.lower()), None)
        if field is None:
            return
        value, path = value + quote(field.name), path + column.name
        if column.repeated:
            element = f"element_{len(unnests)}"
            place, unnests = inner_place(place, True, bool(column.fields)), [*unnests, f"UNNEST({value}) AS {element}"]
            value = element
        for child in column.fields if field.type == "STRUCT" else ():
            visit(child, field.fields, f"{value}.", f"{path}.", inner_place(place, False), unnests)
        for hazard in sorted(hazards):
            test = _holds(hazard.kind, column.family, wall_clock(field, value), zone)
            if test and hazard.place == in_table(place, has_nested):
                example = f"IF({test}, {_as_text(field, value)}, NULL)"
                for unnest in reversed(unnests):
                    example = f"(SELECT MIN({example}) FROM {unnest})"
                items.append(f"MIN({example}) AS found_{len(items)}")
                searched.append((hazard, path))

    for column in columns:
        visit(column, table.fields, "", "", "column", [])
    return f"SELECT {', '.join(items)} {_source(table, condition, snapshot_ms)}", searched


def wall_clock(field: Field, value: str) -> str:
    return {"TIMESTAMP": f"DATETIME({value}, 'UTC')", "DATE": f"DATETIME({value})"}.get(field.type, value)


def _as_text(field: Field, value: str) -> str:
    return f"STRING({value}, 'UTC')" if field.type == "TIMESTAMP" else f"CAST({value} AS STRING)"


def _time_literal(kind: str, text: str) -> str:
    return f"{kind} {literal(f'{text}+00' if kind == 'TIMESTAMP' else text)}"


def _holds(kind: str, family: str, clock: str, zone: str | None) -> str | None:
    if kind == CLOCK_GAP and family == "timestamp" and zone:
        near = f"IF(EXTRACT(YEAR FROM {clock}) BETWEEN 1900 AND 9998, {clock}, NULL)"
        return f"DATETIME(TIMESTAMP({near}, {literal(zone)}), {literal(zone)}) != {clock}"
    span = TIME_SPANS.get(kind)
    if span is None or span.family != family:
        return None
    scale = DAY_MICROS if family == "date" else 1
    first, last = (EPOCH + timedelta(microseconds=time) for time in (span.first * scale, span.end * scale - 1))
    test = f"{clock} BETWEEN DATETIME '{first.isoformat(' ')}' AND DATETIME '{last.isoformat(' ')}'"
    return f"{test} AND DATETIME_TRUNC({clock}, SECOND) != {clock}" if span.only_fractions else test


def _with_casts(field: Field, value: str, depth: int) -> str:
    if not any(needs_cast(inner) for _, inner in walk([field])):
        return value
    element = f"element_{depth}" if field.repeated else value
    if field.fields:
        parts = (f"{_with_casts(f, f'{element}.{quote(f.name)}', depth + 1)} AS {quote(f.name)}" for f in field.fields)
        cast = f"IF({element} IS NULL, NULL, STRUCT({', '.join(parts)}))"
    else:
        cast = _as_text(field, element)
    if not field.repeated:
        return cast
    return f"ARRAY(SELECT {cast} FROM UNNEST({value}) AS {element} WITH OFFSET AS place_{depth} ORDER BY place_{depth})"


def rows_of(table: SourceTable, condition: str, snapshot_ms: int | None) -> str:
    """What follows FROM."""
    pinned = f" FOR SYSTEM_TIME AS OF TIMESTAMP_MILLIS({snapshot_ms})" if snapshot_ms and table.kind == "TABLE" else ""
    # A table's name stands for its whole row, and hides a column of that name.
    alias = " AS bq2hive_source" if table.field(table.name.table) else ""
    return f"{table_name(table.name)}{alias}{pinned}" + (f" WHERE {condition}\n" if condition else "")


def _source(table: SourceTable, condition: str, snapshot_ms: int | None) -> str:
    return f"FROM {rows_of(table, condition, snapshot_ms)}"


def _outside_partitions(table: SourceTable) -> str:
    by = table.partitioning
    assert by
    first, end = (_bound(table, bound) for bound in ((by.start, by.end) if by.unit == "range" else _PARTITIONED_YEARS))
    return f"({quote(by.column)} IS NULL OR {quote(by.column)} < {first} OR {quote(by.column)} >= {end})"


def _span(by: Partitioning, unit_id: str) -> tuple[Any, Any]:
    if by.unit == "range":
        return int(unit_id), min(int(unit_id) + by.interval, by.end)
    padded, unit = unit_id + "010100"[len(unit_id) - 4 :], TIME_UNITS[by.unit]
    start = np.array(f"{padded[:4]}-{padded[4:6]}-{padded[6:8]}T{padded[8:]}", "M8[h]").astype(f"M8[{unit}]")
    return start.astype("M8[s]")[()], (start + np.array(1, f"m8[{unit}]")).astype("M8[s]")[()]


def _bound(table: SourceTable, value: int | np.datetime64) -> str:
    assert table.partitioning
    field = table.field(table.partitioning.column)
    if isinstance(value, int) or field is None:
        return str(value)
    return _time_literal(field.type, str(value)[:10] if field.type == "DATE" else str(value).replace("T", " "))
