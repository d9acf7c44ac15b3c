"""Avro container files as Arrow. fastavro splits the blocks, Polars decodes them, and logical types follow."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator, Sequence
from typing import IO, Any

import fastavro
import numpy as np
import polars
import pyarrow as pa
import pyarrow.compute as pc

from bq2hive.core.values.arrays import null_mask, with_elements, with_fields
from bq2hive.core.values.textforms import raw_bytes

_BATCH_BYTES = 16 << 20
_SYNC = bytes(16)
_HEADER = {
    "type": "record",
    "name": "header",
    "fields": [
        {"name": "magic", "type": {"type": "fixed", "name": "magic", "size": 4}},
        {"name": "meta", "type": {"type": "map", "values": "bytes"}},
    ],
}
_PRIMITIVES = {
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "enum": pa.string(),
    "bytes": pa.binary(),
    "fixed": pa.binary(),
}
_LOGICAL = {
    "date": pa.date32(),
    "datetime": pa.timestamp("us"),
    "time-millis": pa.time32("ms"),
    "time-micros": pa.time64("us"),
    **{
        f"timestamp-{name}": pa.timestamp(unit, "UTC")
        for name, unit in (("millis", "ms"), ("micros", "us"), ("nanos", "ns"))
    },
    **{
        f"local-timestamp-{name}": pa.timestamp(unit)
        for name, unit in (("millis", "ms"), ("micros", "us"), ("nanos", "ns"))
    },
}


class AvroFile:
    def __init__(self, file: IO[bytes]) -> None:
        self._blocks: Any = fastavro.block_reader(file)
        self.metadata: dict[str, str] = self._blocks.metadata
        declared = fastavro.schema.expand_schema(json.loads(self._blocks.metadata["avro.schema"]))
        self._plain = json.dumps(_without_logical_types(json.loads(self._blocks.metadata["avro.schema"]))).encode()
        self.schema = pa.schema(list(_arrow_type(declared)))

    def batches(self) -> Iterator[pa.RecordBatch]:
        pending: list[Any] = []
        size = 0
        for block in self._blocks:
            pending.append(block)
            size += block.bytes_.getbuffer().nbytes
            if size >= _BATCH_BYTES:
                yield self._decode(pending)
                pending, size = [], 0
        if pending:
            yield self._decode(pending)

    def _decode(self, blocks: Sequence[Any]) -> pa.RecordBatch:
        """Polars takes whole files, so the blocks become one. It has no 256-bit decimal, so it sees no logical type."""
        container, count = io.BytesIO(), sum(block.num_records for block in blocks)
        fastavro.schemaless_writer(container, _HEADER, {"magic": b"Obj\x01", "meta": {"avro.schema": self._plain}})
        container.write(_SYNC)
        fastavro.schemaless_writer(container, "long", count)
        fastavro.schemaless_writer(container, "bytes", b"".join(block.bytes_.getbuffer() for block in blocks))
        container.write(_SYNC)
        try:
            rows = polars.read_avro(io.BytesIO(container.getvalue())).to_arrow()
        except (polars.exceptions.PolarsError, polars.exceptions.PanicException) as error:
            raise ValueError("its blocks do not match its schema") from error
        if len(rows) != count:
            raise ValueError(f"its blocks declare {count:,} rows and hold {len(rows):,}")
        columns = [
            _typed(column.combine_chunks(), kind) for column, kind in zip(rows.columns, self.schema.types, strict=True)
        ]
        return pa.record_batch(columns, schema=self.schema)


def _arrow_type(schema: Any) -> pa.DataType:
    if isinstance(schema, list):
        branches = [branch for branch in schema if branch != "null"]
        if len(branches) != 1:
            raise ValueError("it has a union of several types")
        return _arrow_type(branches[0])
    schema = {"type": schema} if isinstance(schema, str) else schema
    if schema["type"] == "record":
        return pa.struct([(field["name"], _arrow_type(field["type"])) for field in schema["fields"]])
    if schema["type"] == "array":
        return pa.list_(_arrow_type(schema["items"]))
    if schema.get("logicalType") == "decimal":
        precision = schema["precision"]
        return (pa.decimal128 if precision <= 38 else pa.decimal256)(min(precision, 76), schema.get("scale", 0))
    if schema["type"] not in _PRIMITIVES:
        raise ValueError(f"it has the type {schema['type']}, which BigQuery does not export")
    return _LOGICAL.get(schema.get("logicalType")) or _PRIMITIVES[schema["type"]]


def _without_logical_types(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_without_logical_types, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {
        key: _without_logical_types(schema[key])
        for key in ("type", "name", "namespace", "fields", "items", "size", "symbols")
        if key in schema
    }
    return kept["type"] if len(kept) == 1 else kept


def _typed(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_list(kind):
        return with_elements(values, _typed(values.flatten(), kind.value_type))
    if pa.types.is_struct(kind):
        return with_fields(
            values, [_typed(child, f.type) for child, f in zip(values.flatten(), kind, strict=True)], kind.names
        )
    return _decimals(values.cast(pa.binary()), kind) if pa.types.is_decimal(kind) else values.cast(kind)


def _decimals(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """From big-endian two's complement of any length to Arrow's little-endian of a fixed one."""
    width, values, mask = kind.byte_width, values.fill_null(b"\0"), null_mask(values)
    if len(values) and pc.max(pc.binary_length(values)).as_py() > width:
        raise ValueError("a decimal is longer than its type allows")
    sign = pc.if_else(pc.greater_equal(pc.binary_slice(values, 0, 1), b"\x80"), b"\xff" * width, b"\0" * width)
    padded = pc.binary_slice(pc.binary_join_element_wise(pc.binary_reverse(values), sign, b""), 0, width)
    valid = None if mask is None else pc.invert(mask).buffers()[1]
    return pa.Array.from_buffers(kind, len(values), [valid, pa.py_buffer(np.array(raw_bytes(padded)[1]))])
