"""Turns rows as BigQuery sends them into rows with Hive's names and types. No value may change on the way."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from bq2hive.core.errors import Refused
from bq2hive.core.model.schema import ELEMENT
from bq2hive.core.model.types import Column
from bq2hive.core.values.arrays import elements_of, is_collection, keys_by_row, with_elements, with_fields
from bq2hive.core.values.textforms import decimal_text, shown, to_json, to_text

# A timestamp has no zone from here on: it is the UTC wall-clock time that Hive must show.
ARROW_TYPES = {
    "boolean": pa.bool_(),
    "tinyint": pa.int8(),
    "smallint": pa.int16(),
    "int": pa.int32(),
    "bigint": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "binary": pa.binary(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
}
_HIVE_TYPES = {arrow: hive for hive, arrow in ARROW_TYPES.items()}


@lru_cache
def scalar_type(hive_type: str) -> pa.DataType:
    return ARROW_TYPES.get(hive_type) or pa.decimal128(*map(int, hive_type[len("decimal(") : -1].split(",")))


def arrow_type(column: Column) -> pa.DataType:
    if column.type in ("map", "array"):
        return (pa.map_ if column.type == "map" else pa.list_)(*map(arrow_type, column.fields))
    element = pa.struct([(f.name, arrow_type(f)) for f in column.fields]) if column.fields else scalar_type(column.type)
    return pa.list_(element) if column.repeated else element


def arrow_schema(columns: Sequence[Column]) -> pa.Schema:
    return pa.schema([(column.name, arrow_type(column)) for column in columns])


def hive_type_of(kind: pa.DataType) -> str:
    """The Hive type that a file's footer stands for."""
    if pa.types.is_list(kind):
        return f"array<{hive_type_of(kind.value_type)}>"
    if pa.types.is_map(kind):
        return f"map<{hive_type_of(kind.key_type)},{hive_type_of(kind.item_type)}>"
    if pa.types.is_struct(kind):
        return f"struct<{','.join(f'{field.name}:{hive_type_of(field.type)}' for field in kind)}>"
    if pa.types.is_decimal(kind):
        return f"decimal({kind.precision},{kind.scale})"
    return "timestamp" if pa.types.is_timestamp(kind) else _HIVE_TYPES.get(kind, str(kind))


def single_array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def shape(rows: pa.Table, columns: Sequence[Column]) -> pa.Table:
    """Fields are matched by name at every depth, and one that the rows lack is NULL."""
    arrays = _shape_fields(rows.column_names, list(map(single_array, rows.columns)), columns, len(rows), "")
    return pa.Table.from_arrays(arrays, [column.name for column in columns])


def _shape_fields(
    names: Sequence[str], arrays: Sequence[pa.Array], columns: Sequence[Column], length: int, parent: str
) -> list[pa.Array]:
    by_name = dict(zip(map(str.lower, names), arrays, strict=True))
    return [
        _shape(by_name[column.source.name.lower()], column, parent + column.source.name)
        if column.source.name.lower() in by_name
        else pa.nulls(length, arrow_type(column))
        for column in columns
    ]


def _shape(values: pa.Array, column: Column, path: str) -> pa.Array:
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    if column.as_json and pa.types.is_nested(values.type):
        return to_json(values, column.source)
    if column.type == "array":
        return with_elements(values, _shape(values.flatten(), column.fields[0], f"{path}.{ELEMENT}"))
    if pa.types.is_map(values.type):
        _require_distinct_keys(values, path)
    if is_collection(values.type):
        return with_elements(values, _shape(elements_of(values), column, path))
    if column.fields:
        children = _shape_fields(values.type.names, values.flatten(), column.fields, len(values), f"{path}.")
        return with_fields(values, children, [field.name for field in column.fields])
    if column.type == "string":
        return to_text(values, column.source)
    if pa.types.is_timestamp(values.type):
        values = values.view(pa.timestamp(values.type.unit))
    wanted = scalar_type(column.type)
    return values if values.type == wanted else _convert(values, wanted, column, path)


def _require_distinct_keys(maps: pa.Array, path: str) -> None:
    keys = keys_by_row(maps)
    if len(keys.group_by(keys.column_names, use_threads=False).aggregate([])) < len(keys):
        cause = f"A map in column {path} has the same key twice, and Hive would keep only one of its values."
        raise Refused(cause, f"Set `types: {{{path}: string}}`.", "lossy_type").unless_as_text([path])


def _convert(values: pa.Array, wanted: pa.DataType, column: Column, path: str) -> pa.Array:
    converted = _exactly(values, wanted)
    if converted is not None:
        return converted
    while len(values) > 1:
        half = values.slice(0, len(values) // 2)
        values = half if _exactly(half, wanted) is None else values.slice(len(half))
    what = f"a value that {column.type} cannot hold exactly"
    if values.type == pa.timestamp("ns"):
        what = "a time with nanoseconds, and bq2hive writes timestamps to the microsecond"
    raise Refused(
        f"Column {path} holds {what}.",
        f"Choose a wider type, or `types: {{{path}: string}}`.",
        "lossy_type",
        examples=f"{path} = {shown(to_text(values, column.source)[0])}",
    ).unless_as_text([path])


def _exactly(values: pa.Array, wanted: pa.DataType) -> pa.Array | None:
    """The cast, if casting back gives the same values."""
    try:
        if pa.types.is_string(values.type) and pa.types.is_timestamp(wanted):
            return _cast(pc.replace_substring_regex(values, r"\+00$", ""), wanted)
        converted = _cast(values, wanted)
        back = _cast(converted, values.type)
    except pa.ArrowInvalid:
        return None
    same = pc.equal(back, values)
    if pa.types.is_floating(values.type):
        same = pc.or_(same, pc.and_(pc.is_nan(back), pc.is_nan(values)))
    return converted if pc.all(same, min_count=0).as_py() else None


def _cast(values: pa.Array, wanted: pa.DataType) -> pa.Array:
    """Decimals and floats meet through their shortest text, so that 0.1 stays 0.1."""
    if pa.types.is_decimal(values.type) and not pa.types.is_decimal(wanted):
        return decimal_text(values).cast(wanted)
    if pa.types.is_decimal(wanted) and not pa.types.is_decimal(values.type):
        return values.cast(pa.string()).cast(wanted)
    return values.cast(wanted)
