"""Evaluates GoogleSQL over the stand-in's tables: SQLGlot translates it and DuckDB runs it."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import sqlglot
from sqlglot import exp

from bq2hive.core.model.schema import PARTITION_TIME, Field, SourceTable, TableName
from bq2hive.core.values.arrays import map_leaves, map_table_leaves
from bq2hive.core.values.arrow_fields import field_from_arrow
from bq2hive.sandbox.bigquery.store import Store, Version
from bq2hive.sandbox.bigquery.wire import arrow_field, plain_decimal, table_from_json
from bq2hive.sandbox.webserver import ApiError

_database = duckdb.connect(config={"enable_external_access": False, "autoinstall_known_extensions": False})
_database.execute("SET GLOBAL TimeZone = 'UTC'; CREATE MACRO farm_fingerprint(text) AS (hash(text) >> 1)::BIGINT")


@dataclass
class Query:
    """One query, with every table that it names resolved and registered."""

    store: Store
    project: str
    bytes_processed: int = 0
    referenced: list[dict[str, str]] = field(default_factory=list)
    _inputs: dict[str, pa.Table] = field(default_factory=dict)
    _known_fields: dict[str, Field] = field(default_factory=dict)

    def run(self, tree: exp.Expr) -> tuple[list[Field], pa.Table]:
        tree = tree.copy()
        common = {cte.alias for cte in tree.find_all(exp.CTE)}
        for table in [table for table in tree.find_all(exp.Table) if table.db or table.name not in common]:
            alias = f"input_{len(self._inputs)}"
            self._inputs[alias] = _for_duckdb(self._rows(table))
            table.replace(exp.to_table(alias).as_(table.alias or table.name, quoted=True))
        computed = {item.alias_or_name for item in tree.find_all(exp.Alias) if not isinstance(item.this, exp.Column)}
        result = _evaluate(tree, self._inputs)
        if not any(item.alias_or_name == PARTITION_TIME for item in tree.find_all(exp.Alias)):
            result = result.select([name for name in result.column_names if name != PARTITION_TIME])
        fields = [
            (None if column.name in computed else self._known_fields.get(column.name)) or _infer(column)
            for column in result.schema
        ]
        columns = [_from_duckdb(column, values) for column, values in zip(fields, result.columns, strict=True)]
        return fields, pa.Table.from_arrays(columns, schema=pa.schema(map(arrow_field, fields)))

    def _rows(self, table: exp.Table) -> pa.Table:
        parts = ".".join(part.name for part in table.parts).split(".")
        if parts[-2:] == ["INFORMATION_SCHEMA", "PARTITIONS"]:
            return _partitions_view(self.store.tables(*[self.project, *parts[:-2]][-2:]))
        if len(parts) < 2:
            raise ApiError(400, f'Table "{table.name}" must be qualified with a dataset.', "invalidQuery")
        as_of = table.args.get("version")
        at_ms = _milliseconds(as_of.expression) if as_of else None
        version = self.store.get(TableName(*[self.project, *parts][-3:]), at_ms)
        if as_of and version.table.kind != "TABLE":
            raise ApiError(400, f"FOR SYSTEM_TIME AS OF is not supported for {version.name}.", "invalidQuery")
        select = table.parent_select
        require_partition_filter(version.table, select.args.get("where") if select else None)
        if not version.has_rows:
            inner = Query(self.store, version.name.project)
            fields, rows = inner.run(parse(version.table.view_sql))
            self.bytes_processed += inner.bytes_processed
            self.referenced += inner.referenced
        else:
            fields, rows = list(version.table.fields), version.rows()
            self.bytes_processed += rows.nbytes
            self.referenced.append(version.resource["tableReference"])
        self._known_fields |= {column.name: column for column in fields}
        return rows


def parse(sql: str) -> exp.Expr:
    with _as_invalid_query():
        return sqlglot.parse_one(sql, dialect="bigquery")


def restrict(table: SourceTable, rows: pa.Table, restriction: str) -> pa.Table:
    """The rows that pass a read session's row_restriction."""
    condition = parse(restriction) if restriction else None
    require_partition_filter(table, condition)
    if condition is None:
        return rows
    if condition.find(exp.AggFunc, exp.Select):
        raise ApiError(400, "A row restriction cannot hold an aggregate or a subquery.")
    named = {part.name.lower() for part in condition.find_all(exp.Identifier)}
    needed = _for_duckdb(rows.select([name for name in rows.column_names if name.lower() in named]))
    needed = needed.append_column("stand_in_row", pa.array(np.arange(len(rows))))
    query = exp.select("stand_in_row").from_("input").where(condition).order_by("stand_in_row")
    return rows.take(_evaluate(query, {"input": needed})[0])


def require_partition_filter(table: SourceTable, condition: exp.Expr | None) -> None:
    if table.requires_filter and table.partitioning:
        column = table.partitioning.column
        if not condition or all(found.name.lower() != column.lower() for found in condition.find_all(exp.Column)):
            message = f"Cannot query over table '{table.name}' without a filter over column(s) '{column}'"
            raise ApiError(400, f"{message} that can be used for partition elimination", "invalidQuery")


@contextmanager
def _as_invalid_query() -> Iterator[None]:
    try:
        yield
    except (sqlglot.errors.SqlglotError, duckdb.Error) as error:
        raise ApiError(400, str(error).splitlines()[0], "invalidQuery") from error


def _evaluate(tree: exp.Expr, inputs: dict[str, pa.Table]) -> pa.Table:
    with _as_invalid_query(), _database.cursor() as cursor:
        for name, rows in inputs.items():
            cursor.register(name, rows)
        return pa.table(cursor.sql(tree.sql(dialect="duckdb")))


def _milliseconds(moment: exp.Expr) -> int:
    value: datetime = _evaluate(exp.select(moment), {})[0][0].as_py()
    return round(value.timestamp() * 1000)


def _partitions_view(versions: Sequence[Version]) -> pa.Table:
    kinds = {"table_name": pa.string(), "partition_id": pa.string(), "total_rows": pa.int64()}
    kinds |= {"total_logical_bytes": pa.int64(), "last_modified_time": pa.timestamp("ms", "UTC")}
    rows = [
        dict(zip(kinds, (version.name.table, key or None, part["rows"], part["bytes"], part["modified"]), strict=True))
        for version in versions
        for key, part in version.resource["sandbox"]["partitions"].items()
    ]
    return pa.Table.from_pylist(rows, pa.schema(kinds))


def _for_duckdb(rows: pa.Table) -> pa.Table:
    """DuckDB has no 256-bit decimal, so BIGNUMERIC goes through it as text."""

    def narrow(values: pa.Array) -> pa.Array:
        if not pa.types.is_decimal256(values.type):
            return values
        if values.type.precision <= 38:
            return values.cast(pa.decimal128(values.type.precision, values.type.scale))
        return pa.array([None if value is None else plain_decimal(value) for value in values.to_pylist()], pa.string())

    return map_table_leaves(rows, narrow, "decimal256")


def _from_duckdb(column: Field, values: pa.ChunkedArray) -> Any:
    wanted = arrow_field(column).type
    if "decimal256(76" not in str(wanted):
        return values.cast(wanted)

    def unparsed(item: Field) -> Field:
        return replace(
            item, type="STRING" if item.type == "JSON" else item.type, fields=tuple(map(unparsed, item.fields))
        )

    as_json = map_leaves(values.combine_chunks(), _as_json_value).to_pylist()
    return table_from_json([unparsed(column)], [{column.name: value} for value in as_json])[0].cast(wanted)


def _as_json_value(values: pa.Array) -> pa.Array:
    if pa.types.is_binary(values.type):
        return pa.array([None if v is None else base64.b64encode(v).decode() for v in values.to_pylist()], pa.string())
    return values.cast(pa.string()) if pa.types.is_temporal(values.type) else values


def _infer(column: pa.Field) -> Field:
    if column.type == pa.decimal128(38, 0):
        return Field(column.name, "INT64")  # DuckDB's sum of integers
    inferred = field_from_arrow(column)
    # A query's result has no precision of its own.
    plain = {"name": column.name, "type": inferred.type}
    return Field.from_api(plain) if pa.types.is_decimal(column.type) else inferred
