"""Rows for any schema. They are seeded, and made a column at a time so that millions are quick."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bq2hive.core.model.schema import PARTITION_TIME, Field, SourceTable
from bq2hive.core.values.hazards import DAY_MICROS
from bq2hive.sandbox.bigquery.wire import arrow_field

FIRST_DAY = 19_723  # 2024-01-01
_STEP_MICROS = {"hour": DAY_MICROS // 24, "day": DAY_MICROS, "month": 31 * DAY_MICROS, "year": 366 * DAY_MICROS}
_WORDS = pa.array(
    "amber birch cedar delta ember fjord grove harbour island juniper kestrel lagoon meadow north orchard prairie "  # noqa: SIM905
    "quarry river summit tundra upland valley willow zephyr Zürich São-Paulo 東京 l'île".split()
)
_TEXTS = {
    "JSON": ('{"n":', "}"),
    "GEOGRAPHY": ("POINT(", " 45.5)"),
    "INTERVAL": ("1-2 ", " 4:5:6.789"),
}


def make_rows(
    table: SourceTable, api_fields: Sequence[Mapping[str, Any]], count: int, partitions_to_fill: int = 5, seed: str = ""
) -> pa.Table:
    """The seed is the table's full name, unless one is given."""
    random = np.random.default_rng(zlib.crc32((seed or str(table.name)).encode()))
    columns = {
        field.name: _column(field, api, count, random) for field, api in zip(table.fields, api_fields, strict=True)
    }
    if by := table.partitioning:
        field = table.field(by.column)
        assert field
        steps = np.arange(count) * partitions_to_fill // max(count, 1)
        if by.unit == "range":
            columns[field.name] = pa.array(np.minimum(by.start + steps * by.interval, by.end - 1))
        else:
            within = 0 if by.column == PARTITION_TIME else random.integers(0, DAY_MICROS // 24, count)
            moments = pa.array(FIRST_DAY * DAY_MICROS + steps * _STEP_MICROS[by.unit] + within, pa.timestamp("us"))
            columns[field.name] = moments.cast(
                pa.timestamp("us") if field.picoseconds else arrow_field(field).type, safe=False
            )
    fields = [*table.fields, Field(PARTITION_TIME, "TIMESTAMP")] if PARTITION_TIME in columns else list(table.fields)
    return pa.table(columns).cast(pa.schema(map(arrow_field, fields)))


def _column(field: Field, api: Mapping[str, Any], count: int, random: np.random.Generator) -> pa.Array:
    if field.repeated:
        offsets = np.concatenate([[0], np.cumsum(random.choice([0, 1, 1, 2, 3], count))]).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, _values(field, api, int(offsets[-1]), None, random))
    nulls = None if api.get("mode") == "REQUIRED" else random.random(count) < 0.1
    return _values(field, api, count, nulls, random)


def _values(field: Field, api: Mapping[str, Any], count: int, nulls: Any, random: np.random.Generator) -> pa.Array:
    def integers(low: int, high: int) -> pa.Array:
        return pa.array(random.integers(low, high, count), mask=nulls)

    kind = arrow_field(field).type
    kind = kind.value_type if field.repeated else kind
    if field.fields:
        apis = api.get("fields") or [{}, {}]
        children = [_column(child, inner, count, random) for child, inner in zip(field.fields, apis, strict=True)]
        if field.type == "RANGE":
            children[1] = pa.nulls(count, children[1].type)
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=None if nulls is None else pa.array(nulls))
    if pa.types.is_decimal(kind):
        unscaled = (pa.decimal128 if field.type == "NUMERIC" else pa.decimal256)(38, 0)
        return integers(0, 10 ** min(field.precision, 15)).cast(unscaled).view(kind)
    if field.type in ("DATE", "DATETIME", "TIMESTAMP"):
        moments = integers(FIRST_DAY * DAY_MICROS, (FIRST_DAY + 60) * DAY_MICROS).view(pa.timestamp("us"))
        if field.picoseconds:
            return pc.binary_join_element_wise(moments.cast(pa.string()), "000001+00", "")
        return moments.cast(kind, safe=False)
    if field.type in _TEXTS:
        return pc.binary_join_element_wise(
            _TEXTS[field.type][0], integers(0, 90).cast(pa.string()), _TEXTS[field.type][1], ""
        )
    if field.type in ("STRING", "BYTES"):
        # Real tables have both columns of a few labels and columns of identifiers.
        words, variety = _WORDS.take(integers(0, len(_WORDS))), random.choice([1, 1, 100, 10**9])
        text = (
            pc.binary_join_element_wise(words, integers(0, int(variety)).cast(pa.string()), "-")
            if variety > 1
            else words
        )
        return text.cast(kind)
    if field.type == "FLOAT64":
        return pc.divide(integers(-100_000, 1_000_000).cast(pa.float64()), 100)
    highest = {"BOOL": 2, "TIME": DAY_MICROS}.get(field.type) or int(random.choice([10, 10_000, 10**12]))
    return integers(0, highest).cast(kind)
