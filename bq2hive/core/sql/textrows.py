"""Rows as lines of text for the JDBC route, and the HiveQL that gives them their types back.

The lines are in the layout of Hive's own text tables, with a control character between the parts at each depth. Hive
cannot cast inside an array, so arrays and structs are parsed by that layout, and scalar columns by CAST.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from bq2hive.core.errors import Refused
from bq2hive.core.model.definition import Definition, HiveColumn
from bq2hive.core.model.names import Target
from bq2hive.core.model.types import Column
from bq2hive.core.sql import hiveql
from bq2hive.core.values.arrays import with_elements
from bq2hive.core.values.hazards import lone_empty_strings
from bq2hive.core.values.shaping import single_array
from bq2hive.core.values.textforms import base64_text, concat, decimal_text, null_where, replace_characters

_SEPARATORS = [chr(code) for code in (*range(1, 9), 11, *range(14, 27), *range(28, 32))][:24]
_NULL = "\\N"
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r"} | {separator: f"\\{separator}" for separator in _SEPARATORS}
# Hive's quick parser drops the sign of zero, but hands a number this long to Java's.
_NEGATIVE_ZERO = "-0." + "0" * 30 + "1e-999"
_CASTS = {"string": "{}", "boolean": "({} = 'true')", "binary": "unbase64({})"}


def to_lines(rows: pa.Table) -> pa.Array:
    fields = [_text(single_array(column), 1).fill_null(_NULL) for column in rows.columns]
    return pc.binary_join_element_wise(*fields, _SEPARATORS[0])


def require_shallow(columns: Sequence[Column]) -> None:
    def depth(column: Column) -> int:
        return column.repeated + (1 + max(map(depth, column.fields)) if column.fields else 0)

    for column in columns:
        if depth(column) >= len(_SEPARATORS):
            cause = f"Column {column.source.name} is nested deeper than a Hive text table can be."
            raise Refused(cause, f"Set `types: {{{column.source.name}: string}}`, or use the files route.", "too_deep")


def create_lines_table(table: Target) -> str:
    """Managed, so that dropping it removes its files. A statement fills one partition, so it may be repeated."""
    return (
        f"CREATE TABLE {hiveql.table_name(table)} (line string) PARTITIONED BY (chunk string) "
        "STORED AS TEXTFILE TBLPROPERTIES ('transactional'='false')"
    )


def insert_lines(table: Target, chunk: str, lines: bytes | memoryview) -> str:
    """One value that holds many lines. As base64 it needs no quoting, whatever the driver."""
    value = f"decode(unbase64('{base64.b64encode(lines).decode()}'), 'UTF-8')"
    return f"INSERT OVERWRITE TABLE {hiveql.table_name(table)} PARTITION (chunk='{chunk}') SELECT {value} AS line"


def fields_table(lines: Target) -> Target:
    return lines.with_suffix("f")


def typed_rows(
    lines: Target, location: str, columns: Sequence[Column], definition: Definition, chunks: Sequence[str]
) -> tuple[list[str], str]:
    """The statements that lay fields over those chunks of the lines, and the SELECT that casts them."""
    table = fields_table(lines)
    set_up = create_fields_table(table, columns, len(definition.keys), location, chunks)
    return set_up, select_typed(table, columns, definition.columns, definition.keys)


def create_fields_table(
    table: Target, columns: Sequence[Column], key_count: int, location: str, chunks: Sequence[str]
) -> list[str]:
    """A second table over the same files, which splits each line into its fields."""
    types = [hiveql.quoted_type(c.hive_type()) if c.repeated or c.fields else "string" for c in columns]
    fields = ", ".join(f"field_{number} {kind}" for number, kind in enumerate([*types, *["string"] * key_count]))
    create = (
        f"CREATE EXTERNAL TABLE {hiveql.table_name(table)} ({fields}) PARTITIONED BY (chunk string)\n"
        "ROW FORMAT SERDE 'org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe' WITH SERDEPROPERTIES (\n"
        "  'escape.delim'='\\\\', 'serialization.escape.crlf'='true',\n"
        "  'hive.serialization.extend.nesting.levels'='true')\n"
        f"STORED AS TEXTFILE LOCATION {hiveql.literal(location)} TBLPROPERTIES ('discover.partitions'='false')"
    )
    return [
        create,
        *hiveql.add_partitions(table, ["chunk"], {(chunk,): f"{location}/chunk={chunk}" for chunk in chunks}),
    ]


def select_typed(
    table: Target, columns: Sequence[Column], wanted: Sequence[HiveColumn], keys: Sequence[HiveColumn]
) -> str:
    by_name = {column.name: _typed(f"field_{number}", column) for number, column in enumerate(columns)}
    items = [f"{by_name[column.name]} AS {hiveql.quote(column.name)}" for column in wanted]
    items += [f"CAST(field_{n} AS {key.type}) AS {hiveql.quote(key.name)}" for n, key in enumerate(keys, len(columns))]
    return f"SELECT {', '.join(items)} FROM {hiveql.table_name(table)}"


def _typed(field: str, column: Column) -> str:
    if column.repeated and column.type in ("string", "binary"):
        return f"if(size({field}) = 2 AND {field}[0] IS NULL, array(CAST('' AS {column.type})), {field})"
    if column.repeated or column.fields:
        return field
    return _CASTS.get(column.type, f"CAST({{}} AS {column.type})").format(field)


def _text(values: pa.Array, depth: int) -> pa.Array:
    kind = values.type
    if pa.types.is_list(kind):
        separator = _SEPARATORS[depth]
        text = pc.binary_join(with_elements(values, _text(values.flatten(), depth + 1).fill_null(_NULL)), separator)
        # [''] would be written like []. It goes as two NULLs, which no BigQuery array holds; `_typed` restores it.
        return pc.if_else(lone_empty_strings(values), _NULL + separator + _NULL, text)
    if pa.types.is_struct(kind):
        fields = [_text(child, depth + 1).fill_null(_NULL) for child in values.flatten()]
        # Alone, a NULL field would be written like a NULL struct. Hive ignores the extra field.
        padding = [""] if len(fields) == 1 else []
        return null_where(values, pc.binary_join_element_wise(*fields, *padding, _SEPARATORS[depth]))
    if pa.types.is_string(kind):
        return replace_characters(values, _ESCAPES)
    if pa.types.is_binary(kind):
        return base64_text(values)
    if pa.types.is_decimal(kind):
        return decimal_text(values)
    if not pa.types.is_floating(kind):
        return values.cast(pa.string())
    text = values.cast(pa.float64()).cast(pa.string())
    special = pc.if_else(pc.is_nan(values), "NaN", concat(pc.if_else(pc.less(values, 0), "-", ""), "Infinity"))
    return pc.if_else(
        pc.less(pc.abs(values), math.inf), pc.if_else(pc.equal(text, "-0"), _NEGATIVE_ZERO, text), special
    )
