"""The BigQuery field that an Arrow column stands for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import pyarrow as pa

from bq2hive.core.model.schema import Field

_BIGQUERY_TYPES = (
    (pa.types.is_boolean, "BOOL"),
    (pa.types.is_integer, "INT64"),
    (pa.types.is_floating, "FLOAT64"),
    (pa.types.is_string, "STRING"),
    (pa.types.is_binary, "BYTES"),
    (pa.types.is_date, "DATE"),
    (pa.types.is_time, "TIME"),
)


def field_from_arrow(column: pa.Field) -> Field:
    repeated = pa.types.is_list(column.type)
    kind = column.type.value_type if repeated else column.type
    if pa.types.is_struct(kind):
        return Field(column.name, "STRUCT", repeated, tuple(map(field_from_arrow, kind)))
    if pa.types.is_decimal(kind):
        name = "NUMERIC" if kind.scale <= 9 and kind.precision - kind.scale <= 29 else "BIGNUMERIC"
        return Field(column.name, name, repeated, precision=kind.precision, scale=kind.scale)
    if pa.types.is_timestamp(kind):
        return Field(column.name, "TIMESTAMP" if kind.tz else "DATETIME", repeated)
    for is_of_type, name in _BIGQUERY_TYPES:
        if is_of_type(kind):
            return Field(column.name, name, repeated)
    raise ValueError(f"its column {column.name} is {column.type}, which BigQuery does not have")


def arrow_paths(fields: Iterable[pa.Field], parent: str = "") -> Iterator[str]:
    """As `schema.paths_of` spells them."""
    for field in fields:
        yield (path := parent + field.name.lower())
        kind = field.type.value_type if pa.types.is_list(field.type) else field.type
        if pa.types.is_struct(kind):
            yield from arrow_paths(kind, f"{path}.")
