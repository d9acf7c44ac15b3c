"""Arrow columns from any writer, in the few types that bq2hive works with, and the fields that they stand for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import pyarrow as pa

from bq2hive.core.model.schema import ELEMENT, Field
from bq2hive.core.values.arrays import as_lists, elements_of, is_collection, with_elements, with_fields

# Arrow has several types for what a file stores in one way.
_STORED_AS = (
    (pa.types.is_date, pa.date32()),
    (pa.types.is_large_string, pa.string()),
    (pa.types.is_string_view, pa.string()),
    (pa.types.is_large_binary, pa.binary()),
    (pa.types.is_binary_view, pa.binary()),
)
# The first that fits. Each holds every value of the types that it stands for.
_WIDENED = (
    (pa.types.is_uint64, pa.decimal128(20, 0)),
    (pa.types.is_integer, pa.int64()),
    (pa.types.is_floating, pa.float64()),
    (pa.types.is_null, pa.string()),
    (pa.types.is_fixed_size_binary, pa.binary()),
)
_PLACES_OF_A_SECOND = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_BIGQUERY_TYPES = (
    (pa.types.is_boolean, "BOOL"),
    (pa.types.is_integer, "INT64"),
    (pa.types.is_floating, "FLOAT64"),
    (pa.types.is_string, "STRING"),
    (pa.types.is_binary, "BYTES"),
    (pa.types.is_date, "DATE"),
    (pa.types.is_time, "TIME"),
)


def plain_schema(schema: pa.Schema, widen: bool = True) -> pa.Schema:
    return pa.schema([(field.name, plain_values(pa.nulls(0, field.type), widen).type) for field in schema])


def plain_values(values: pa.Array, widen: bool = True) -> pa.Array:
    """With `widen`, in the types in which the Read API would send them. Maps, lists of lists and nanoseconds stay."""
    kind = values.type
    if isinstance(values, pa.ExtensionArray):
        return plain_values(values.storage, widen)
    if pa.types.is_dictionary(kind):
        return plain_values(values.dictionary_decode(), widen)
    if pa.types.is_struct(kind):
        fields = [plain_values(field, widen) for field in values.flatten()]
        return with_fields(values, fields, kind.names) if fields else values
    if widen and pa.types.is_map(kind) and pa.types.is_nested(kind.key_type):
        return plain_values(as_lists(values))  # Hive's maps have only scalar keys
    if pa.types.is_nested(kind):
        return with_elements(values, plain_values(elements_of(values), widen))
    if widen and pa.types.is_duration(kind):
        ticks = values.view(pa.int64()).cast(pa.decimal128(19, 0))
        return ticks.view(pa.decimal128(19, _PLACES_OF_A_SECOND[kind.unit])).cast(pa.decimal128(28, 9))
    return values.cast(_widened(_as_stored(kind)) if widen else _as_stored(kind))


def _as_stored(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_decimal(kind) and kind.precision <= 38:
        return pa.decimal128(kind.precision, kind.scale)
    return next((stored for is_of_kind, stored in _STORED_AS if is_of_kind(kind)), kind)


def _widened(kind: pa.DataType) -> pa.DataType:
    unit = "ns" if getattr(kind, "unit", None) == "ns" else "us"
    if pa.types.is_timestamp(kind):
        return pa.timestamp(unit, kind.tz and "UTC")
    if pa.types.is_time(kind):
        return pa.time64(unit)
    return next((wider for is_of_kind, wider in _WIDENED if is_of_kind(kind)), kind)


def fields_from_arrow(columns: Iterable[pa.Field]) -> tuple[Field, ...]:
    fields, seen = tuple(map(field_from_arrow, columns)), set[str]()
    for field in fields:
        if field.name.lower() in seen:
            raise ValueError(f"it has two columns named {field.name}, in the same letter case or another")
        seen.add(field.name.lower())
    return fields


def field_from_arrow(column: pa.Field) -> Field:
    if pa.types.is_map(column.type):
        entry = [pa.field("key", column.type.key_type), pa.field("value", column.type.item_type)]
        return Field(column.name, "MAP", True, fields_from_arrow(entry))
    repeated = pa.types.is_list(column.type)
    kind = column.type.value_type if repeated else column.type
    if is_collection(kind):
        return Field(column.name, "ARRAY", True, fields_from_arrow([pa.field(ELEMENT, kind)]))
    if pa.types.is_struct(kind):
        return Field(column.name, "STRUCT", repeated, fields_from_arrow(kind))
    if pa.types.is_decimal(kind):
        name = "NUMERIC" if kind.scale <= 9 and kind.precision - kind.scale <= 29 else "BIGNUMERIC"
        return Field(column.name, name, repeated, precision=kind.precision, scale=kind.scale)
    if pa.types.is_timestamp(kind):
        return Field(column.name, "TIMESTAMP" if kind.tz else "DATETIME", repeated)
    for is_of_type, name in _BIGQUERY_TYPES:
        if is_of_type(kind):
            return Field(column.name, name, repeated)
    raise ValueError(f"its column {column.name} is {column.type}, which Hive does not have")


def arrow_paths(fields: Iterable[pa.Field], parent: str = "") -> Iterator[str]:
    """As `schema.paths_of` spells those of a BigQuery table."""
    for field in fields:
        yield (path := parent + field.name.lower())
        kind = field.type.value_type if pa.types.is_list(field.type) else field.type
        if pa.types.is_struct(kind):
            yield from arrow_paths(kind, f"{path}.")
