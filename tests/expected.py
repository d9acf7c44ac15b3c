"""Compares a Hive table with the rows that were loaded into BigQuery, leaf by leaf, with SQL of its own."""

import base64
import json
from datetime import datetime
from decimal import Decimal

from bq2hive.sandbox import analyst

_IN_HIVE = {
    "INT64": int,
    "FLOAT64": float,
    "BYTES": base64.b64decode,
    "NUMERIC": Decimal,
    "TIMESTAMP": datetime.fromisoformat,
    "DATETIME": datetime.fromisoformat,
    "JSON": lambda value: json.dumps(value, separators=(",", ":"), ensure_ascii=False),
}


def leaves(field, value, expression, as_text=()):
    """Each HiveQL expression and the value that it must have. Text forms are spelt in the input as BigQuery prints."""
    if field.get("mode") == "REPEATED":
        yield f"size({expression})", len(value or [])
        for index, element in enumerate(value or []):
            yield from leaves(field | {"mode": "NULLABLE"}, element, f"{expression}[{index}]")
    elif field["type"] == "RANGE":
        bounds = [{"name": name, "type": field["rangeElementType"]["type"]} for name in ("start", "end")]
        yield from leaves({"type": "RECORD", "fields": bounds}, value, expression)
    elif field["type"] == "RECORD":
        yield f"({expression} IS NULL)", value is None
        for child in field["fields"] if value is not None else ():
            yield from leaves(child, value.get(child["name"]), f"{expression}.`{child['name'].lower()}`")
    elif value is None or "timestampPrecision" in field:
        yield expression, value
    elif field["name"] in as_text:
        yield expression, value + "+00" * (field["type"] == "TIMESTAMP")
    else:
        exact_decimal = field["type"] == "BIGNUMERIC" and int(field.get("precision", 76)) <= 38
        yield expression, (Decimal if exact_decimal else _IN_HIVE.get(field["type"], lambda same: same))(value)


def same(value):
    return value.hex() if isinstance(value, float) else value


def assert_hive_holds(rig, table, fields, rows, as_text=()):
    """Every row has an `id`. Reads by the path of `SELECT *`, and again by a job, one kind of column at a time."""
    wanted = {
        int(row["id"]): {
            (field["type"] == "RECORD", field.get("mode"), expression): value
            for field in fields
            for expression, value in leaves(field, row.get(field["name"]), f"`{field['name'].lower()}`", as_text)
        }
        for row in rows
    }
    keys = list(dict.fromkeys(key for row in wanted.values() for key in row))
    by_kind = [[key for key in keys if key[:2] == kind] for kind in dict.fromkeys(key[:2] for key in keys)]
    readings = [(keys, ""), *((group, " ORDER BY row_id") for group in by_kind)]
    queries = [
        f"SELECT id AS row_id{''.join(f', {key[2]} AS leaf_{n}' for n, key in enumerate(group))} FROM {table}{ending}"
        for group, ending in readings
    ]
    # Before 4.0 the optimiser answers `struct IS NULL` with false, whatever the files hold.
    # Rows differ in the lengths of their arrays, and in ANSI mode Spark fails on an index past the end.
    setting = "spark.sql.ansi.enabled" if rig.hive == "spark" else "hive.cbo.enable"
    answers = analyst.query_each(rig.root, f"USE {rig.db}", f"SET {setting}=false", *queries)[2:]
    for (group, ending), found in zip(readings, answers, strict=True):
        assert sorted(row[0] for row in found) == sorted(wanted)
        for row_id, *values in found:
            cells = {key: same(value) for key, value in zip(group, values, strict=True) if key in wanted[row_id]}
            assert cells == {key: same(wanted[row_id][key]) for key in cells}, f"row {row_id}{ending}"
