"""Evaluates GoogleSQL over the stand-in's tables: SQLGlot translates it and DuckDB runs it.

Beside an Apache Hive, where Maven is at hand, ZetaSQL evaluates the views.
"""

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

from bq2hive.core.model.schema import PARTITION_TIME, Field, SourceTable, TableName, walk
from bq2hive.core.values.arrays import map_leaves, map_table_leaves
from bq2hive.core.values.arrow_fields import field_from_arrow
from bq2hive.sandbox.bigquery import duckdb_gaps, zetasql
from bq2hive.sandbox.bigquery.access import masked, open_table
from bq2hive.sandbox.bigquery.routines import Function, with_calls_spelt_out
from bq2hive.sandbox.bigquery.store import Store, Version
from bq2hive.sandbox.bigquery.wire import arrow_field, arrow_schema, plain_decimal, table_from_json
from bq2hive.sandbox.processes import started_with
from bq2hive.sandbox.rules import Rules
from bq2hive.sandbox.webserver import ApiError

_database = duckdb.connect(config={"enable_external_access": False, "autoinstall_known_extensions": False})
_database.execute(";".join(f"CREATE MACRO {macro}" for macro in duckdb_gaps.MACROS))
_SUFFIX = "_TABLE_SUFFIX"


@dataclass
class Query:
    """One query, with every table that it names resolved and registered. A `dry` one is checked, and reads no row.

    `bytes_processed` counts the columns that it names, in every partition.
    """

    store: Store
    rules: Rules
    project: str
    dry: bool = False
    bytes_processed: int = 0
    referenced: list[TableName] = field(default_factory=list)
    datasets: set[tuple[str, str]] = field(default_factory=set)
    under_row_policies: bool = False
    _inputs: dict[str, pa.Table] = field(default_factory=dict)
    _known_fields: dict[str, Field] = field(default_factory=dict)

    def run(self, tree: exp.Expr) -> tuple[list[Field], pa.Table]:
        tree = tree.copy()
        common = {cte.alias for cte in tree.find_all(exp.CTE)}
        for table in [table for table in tree.find_all(exp.Table) if table.db or table.name not in common]:
            alias, rows = f"input_{len(self._inputs)}", self._rows(table, tree)
            self._inputs[alias] = _for_duckdb(rows.slice(0, 0) if self.dry else rows)
            _let_the_name_hide_a_column(table, rows.column_names)
            table.replace(exp.to_table(alias).as_(table.alias or table.name, quoted=True))
        self._spell_texts(tree)
        for hashed in tree.find_all(exp.MD5) if "digests" in self.rules.broken else ():
            hashed.set("this", exp.Upper(this=hashed.this))
        for variable in [one for one in tree.find_all(exp.Parameter) if one.sql("bigquery") == "@@time_zone"]:
            variable.replace(exp.Literal.string(self.rules.time_zone))
        computed = {item.alias_or_name for item in tree.find_all(exp.Alias) if not isinstance(item.this, exp.Column)}
        result = _evaluate(tree, self._inputs, self.rules.time_zone)
        selected = {item.alias_or_name for item in getattr(tree, "selects", ())}
        result = result.select([n for n in result.column_names if n in selected or n not in (PARTITION_TIME, _SUFFIX)])
        fields = [
            (None if column.name in computed else self._known_fields.get(column.name)) or _infer(column)
            for column in result.schema
        ]
        columns = [_from_duckdb(column, values) for column, values in zip(fields, result.columns, strict=True)]
        return fields, pa.Table.from_arrays(columns, schema=pa.schema(map(arrow_field, fields)))

    def _rows(self, table: exp.Table, tree: exp.Expr) -> pa.Table:
        parts = ".".join(part.name for part in table.parts).split(".")
        if parts[-2:] == ["INFORMATION_SCHEMA", "PARTITIONS"]:
            return self._partitions(*[self.project, *parts[:-2]][-2:])
        if len(parts) < 2:
            raise ApiError(400, f'Table "{table.name}" must be qualified with a dataset.', "invalidQuery")
        name, as_of = TableName(*[self.project, *parts][-3:]), table.args.get("version")
        self.datasets.add(name[:2])
        if name.table.endswith("*"):
            return self._of_wildcard(name, tree)
        version = open_table(self.store, self.rules, name, _milliseconds(as_of.expression) if as_of else None)
        select = table.parent_select
        require_partition_filter(version.table, select.args.get("where") if select else None)
        if version.has_rows:
            self.referenced.append(name)
            return self._scanned(version, tree)
        fields, rows = self.of_view(version)
        self._known_fields |= {column.name: column for column in fields}
        return rows

    def of_view(self, view: Version) -> tuple[Sequence[Field], pa.Table]:
        # The shared containers collect what the view's own tables are.
        inner = replace(self, project=view.name.project, bytes_processed=0, _inputs={}, _known_fields={})
        sql, declared = view.table.view_sql, view.table.fields
        if started_with(self.store.sandbox)[0] == "spark":
            fields, rows = inner.run(parse(sql))
        else:
            fields, rows = inner._by_zetasql(sql)
        self.bytes_processed += inner.bytes_processed
        self.under_row_policies |= inner.under_row_policies
        if len(declared) == len(fields) and (wanted := arrow_schema(declared)).types == rows.schema.types:
            return declared, pa.Table.from_arrays(rows.columns, schema=wanted)
        return fields, rows

    def _by_zetasql(self, sql: str) -> tuple[list[Field], pa.Table]:
        def function(name: TableName) -> Function | None:
            statement = self.store.statement(name)
            return Function.created_by(statement) if statement else None

        def table(dotted: str) -> zetasql.Rows:
            spelt = (one for one in tree.find_all(exp.Table) if ".".join(part.name for part in one.parts) == dotted)
            self._known_fields = {}
            rows = self._rows(next(spelt, None) or exp.table_(dotted), tree)
            if PARTITION_TIME in rows.column_names:
                rows = rows.append_column("_PARTITIONDATE", rows[PARTITION_TIME].cast(pa.date32()))
            fields = [self._known_fields.get(column.name) or _infer(column) for column in rows.schema]
            needed = [
                name for name in rows.column_names if "*" in text or name.lower() in text.lower() or has_whole_rows
            ]
            return fields, rows.select(needed).slice(0, 0 if self.dry else None)

        tree, text = parse(sql), with_calls_spelt_out(sql, self.project, function)
        ranges = {one.alias_or_name.lower() for one in tree.find_all(exp.Table)}
        has_whole_rows = any(column.name.lower() in ranges for column in tree.find_all(exp.Column))
        fields, rows = zetasql.evaluate(text, table, self.rules.time_zone, self.dry)
        return list(fields), rows

    def _scanned(self, version: Version, tree: exp.Expr) -> pa.Table:
        if version.resource.get("externalDataConfiguration", {}).get("sourceFormat") == "GOOGLE_SHEETS":
            raise ApiError(403, "Access Denied: BigQuery BigQuery: Permission denied while getting Drive credentials.")
        rows = masked(version, version.rows())
        every_column = any(not isinstance(star.parent, exp.Count) for star in tree.find_all(exp.Star))
        named = {part.name.lower() for part in tree.find_all(exp.Identifier)}
        if not (self.dry and version.table.kind == "EXTERNAL"):
            self.bytes_processed += sum(rows[n].nbytes for n in rows.column_names if every_column or n.lower() in named)
        self.under_row_policies |= bool(version.row_policies)
        self._known_fields |= {column.name: column for column in version.table.fields}
        return visible(version, rows, self.rules.time_zone)

    def _of_wildcard(self, name: TableName, tree: exp.Expr) -> pa.Table:
        self.rules.require_on_table("bigquery.tables.getData", name)
        prefix = name.table[:-1]
        shards = [one for one in self.store.tables(*name[:2]) if one.name.table.startswith(prefix) and one.has_rows]
        if not shards:
            raise ApiError(400, f"{name.project}:{name.dataset}.{name.table} does not match any table.")
        self.referenced.append(name)
        parts = [(self._scanned(one, tree), one.name.table.removeprefix(prefix)) for one in shards]
        suffixed = [rows.append_column(_SUFFIX, pa.repeat(suffix, len(rows))) for rows, suffix in parts]
        return pa.concat_tables(suffixed, promote_options="default")

    def _partitions(self, project: str, dataset: str) -> pa.Table:
        for permission in ("bigquery.tables.list", "bigquery.tables.get"):
            self.rules.require_on_dataset(permission, project, dataset)
        self.datasets.add((project, dataset))
        rows = _partitions_view(self.store.tables(project, dataset))
        self.bytes_processed += rows.nbytes
        return rows.slice(0, 0) if "partition_list" in self.rules.broken else rows

    def _spell_texts(self, tree: exp.Expr) -> None:
        """STRING(t, 'UTC'), for a time that the stand-in keeps as that very text and for any other."""
        picoseconds = {inner.name for _, inner in walk(list(self._known_fields.values())) if inner.picoseconds}
        for call in list(tree.find_all(exp.String)):
            if call.args.get("zone") and call.args["zone"].name == "UTC":
                value = call.this.sql("bigquery")
                text = f"CAST({value} AS STRING)"
                if not picoseconds:
                    text = f"CONCAT(CAST(DATETIME({value}, 'UTC') AS STRING), '+00')"
                call.replace(parse(text))


def _let_the_name_hide_a_column(table: exp.Table, columns: Sequence[str]) -> None:
    """In GoogleSQL a table's own name means its whole row, even if it has a column of that name."""
    select = table.parent_select
    if table.alias or not select or table.name.lower() not in map(str.lower, columns):
        return
    for column in list(select.find_all(exp.Column)):
        if not column.table and column.name.lower() == table.name.lower():
            fields = [exp.PropertyEQ(this=exp.to_identifier(n), expression=exp.column(n, table.name)) for n in columns]
            row = exp.Struct(expressions=fields)
            column.replace(row.as_(column.name) if column.parent is select else row)


def parse(sql: str) -> exp.Expr:
    with _as_invalid_query():
        return sqlglot.parse_one(sql, dialect="bigquery")


def visible(version: Version, rows: pa.Table, zone: str) -> pa.Table:
    """The rows that any of its row policies lets the login see."""
    return _passing(rows, exp.or_(*map(parse, version.row_policies)), zone) if version.row_policies else rows


def restrict(table: SourceTable, rows: pa.Table, restriction: str, zone: str) -> pa.Table:
    """The rows that pass a read session's row_restriction."""
    condition = parse(restriction) if restriction else None
    require_partition_filter(table, condition)
    if condition is None:
        return rows
    if condition.find(exp.AggFunc, exp.Select):
        raise ApiError(400, "A row restriction cannot hold an aggregate or a subquery.")
    return _passing(rows, condition, zone)


def _passing(rows: pa.Table, condition: exp.Expr, zone: str) -> pa.Table:
    named = {part.name.lower() for part in condition.find_all(exp.Identifier)}
    needed = {name: rows[name] for name in rows.column_names if name.lower() in named}
    numbered = _for_duckdb(pa.table(needed | {"stand_in_row": np.arange(len(rows))}))
    query = exp.select("stand_in_row").from_("input").where(condition).order_by("stand_in_row")
    return rows.take(_evaluate(query, {"input": numbered}, zone)[0])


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


def _evaluate(tree: exp.Expr, inputs: dict[str, pa.Table], zone: str = "UTC") -> pa.Table:
    with _as_invalid_query(), _database.cursor() as cursor:
        cursor.execute("SET SESSION TimeZone = ?", [zone])  # a cursor starts in the machine's
        for name, rows in inputs.items():
            cursor.register(name, rows)
        return pa.table(cursor.sql(tree.transform(duckdb_gaps.mended).sql(dialect="duckdb")))


def _milliseconds(moment: exp.Expr) -> int:
    value: datetime = _evaluate(exp.select(moment), {})[0][0].as_py()
    return round(value.timestamp() * 1000)


def _partitions_view(versions: Sequence[Version]) -> pa.Table:
    kinds = {"table_name": pa.string(), "partition_id": pa.string(), "total_rows": pa.int64()}
    kinds |= {"total_logical_bytes": pa.int64(), "last_modified_time": pa.timestamp("ms", "UTC")}
    rows = [
        dict(zip(kinds, (version.name.table, key or None, part["rows"], part["bytes"], part["modified"]), strict=True))
        for version in versions
        for key, part in version.partitions_as_listed().items()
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
