"""Loads tables from files into the BigQuery stand-in."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ValidationError

from bq2hive.core.config.manifest import Entry
from bq2hive.core.config.userfiles import read_text
from bq2hive.core.errors import UsageError
from bq2hive.core.model.schema import PARTITION_TIME, Field, SourceTable, TableName
from bq2hive.sandbox import for_views
from bq2hive.sandbox.bigquery.store import Store
from bq2hive.sandbox.bigquery.wire import arrow_schema, table_from_json
from bq2hive.sandbox.lifecycle import PROJECT
from bq2hive.sandbox.made_up import make_rows
from bq2hive.sandbox.webserver import ApiError

Rows: TypeAlias = pa.Table | Sequence[Mapping[str, Any]] | int
"""Arrow, rows as BigQuery loads them from JSON, or how many rows to make up."""
_MAX_FILE_BYTES = 8 << 30


def load_folder(root: Path, source: Path, made_up_rows: int, project: str = PROJECT) -> int:
    if not re.fullmatch(r"\w[\w-]*", project, re.ASCII):
        raise UsageError(f"`{project}` is not a project's name.", "Use letters, digits and dashes.")
    definitions, statements = sorted(source.glob("*/*.json")), sorted(source.glob("*/*.sql"))
    for path in statements:
        Store(root).put_statement(TableName(project, path.parent.name.replace("-", "_"), path.stem), read_text(path))
    if not definitions and not statements:
        raise UsageError(
            f"{source} holds no DATASET/TABLE.json.", "Put each table's definition in its dataset's folder."
        )
    for path in definitions:
        as_json, as_parquet = path.with_suffix(".jsonl"), path.with_suffix(".parquet")
        try:
            rows: Rows = made_up_rows
            if as_json.exists():
                lines = read_text(as_json, _MAX_FILE_BYTES).split("\n")
                rows = [json.loads(line, parse_float=Decimal) for line in lines if line.strip()]
            elif as_parquet.exists():
                rows = pq.read_table(as_parquet)
            # BigQuery allows no dash in a dataset's name.
            dataset = path.parent.name.replace("-", "_")
            load_table(root, f"{dataset}.{path.stem}", json.loads(read_text(path, _MAX_FILE_BYTES)), rows, project)
        except (ValueError, KeyError, TypeError, AttributeError, ArithmeticError, pa.ArrowException) as error:
            raise UsageError(
                f"Cannot load {path.with_suffix('')}: {error!r}.", "Check its definition and its rows."
            ) from None
    _shape_for_views(Store(root))
    return len(definitions)


def _shape_for_views(store: Store) -> None:
    """Of every project, since a view may be loaded before its tables or after them."""
    wishes = for_views.wishes_by_pattern(store)
    for version in store.all_tables() if wishes else ():
        if count := version.resource["sandbox"].get("made_up"):
            plain = _made_up(version.table, version.resource, count)
            if (rows := for_views.shaped(version.table, plain, wishes)) is not plain and not rows.equals(
                version.rows()
            ):
                store.put(version.name, version.resource, rows)


def _made_up(table: SourceTable, resource: Mapping[str, Any], count: int) -> pa.Table:
    options = {k: v for k, v in resource.get("sandbox", {}).items() if k in ("partitions_to_fill", "seed")}
    return make_rows(table, resource["schema"]["fields"], count, **options)


def load_table(
    root: Path, source: str, resource: Mapping[str, Any] | Sequence[Any], rows: Rows, project: str = PROJECT
) -> None:
    """A view with no rows of its own runs its query. A table's `sandbox` holds the options of `make_rows`."""
    resource = dict(resource) if isinstance(resource, Mapping) else {"schema": {"fields": resource}}
    listed = resource.get("schema", {}).get("fields", ())
    # Some tools list the pseudo-columns, which BigQuery's own schema never has.
    if len(own := [field for field in listed if not field["name"].upper().startswith("_PARTITION")]) < len(listed):
        resource = {"timePartitioning": {"type": "DAY"}} | resource | {"schema": {"fields": own}}
    name = TableName(project, *source.split(".", 1))
    table = SourceTable.from_api(name, resource)
    fields = [*table.fields, *filter(None, [table.field(PARTITION_TIME)])]
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    if isinstance(rows, int):
        stored = None if table.view_sql else _made_up(table, resource, rows)
        resource["sandbox"] = resource.get("sandbox", {}) | ({} if table.view_sql else {"made_up": rows})
    elif isinstance(rows, pa.Table):
        stored = _conformed(rows, fields, today)
    else:
        arrived = {PARTITION_TIME: today.isoformat()} if len(fields) > len(table.fields) else {}
        stored = table_from_json(fields, [arrived | dict(row) for row in rows])
    Store(root).put(name, resource, stored)


def drop_table(root: Path, source: str) -> None:
    try:
        Store(root).delete(Entry(source=source).name(PROJECT))
    except ValidationError:
        raise UsageError(f"`{source}` is not of the form [PROJECT.]DATASET.TABLE.") from None
    except ApiError as error:
        raise UsageError(f"{error}.", "Check the name and its letter case.") from None


def _conformed(rows: pa.Table, fields: Sequence[Field], today: datetime) -> pa.Table:
    schema, by_name = arrow_schema(fields), {name.lower(): rows[name] for name in rows.column_names}
    by_name.setdefault(PARTITION_TIME.lower(), pa.repeat(today, len(rows)))
    columns = [by_name.get(field.name.lower(), pa.nulls(len(rows))).cast(field.type) for field in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def parse_fields(text: str) -> list[dict[str, Any]]:
    """Fields from the column list of a GoogleSQL CREATE TABLE, such as `id INT64, tags ARRAY<STRING>`."""
    from sqlglot import exp

    def field(name: str, kind: exp.DataType) -> dict[str, Any]:
        if kind.is_type("array"):
            return field(name, kind.expressions[0]) | {"mode": "REPEATED"}
        if kind.is_type("struct"):
            return {"name": name, "type": "RECORD", "fields": [field(c.name, c.args["kind"]) for c in kind.expressions]}
        base, _, inner = kind.sql("bigquery").rstrip(")>").replace("<", "(").partition("(")
        keys = {"RANGE": [], "TIMESTAMP": ["timestampPrecision"]}.get(base, ["precision", "scale"])
        details: dict[str, Any] = dict(zip(keys, filter(None, inner.split(", ")), strict=False))
        return {"name": name, "type": base} | ({"rangeElementType": {"type": inner}} if base == "RANGE" else details)

    return list(field("", exp.DataType.build(f"STRUCT<{text}>", dialect="bigquery"))["fields"])
