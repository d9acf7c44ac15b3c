"""Avro container files as Arrow. fastavro splits the blocks, Polars decodes them, and logical types follow.

Polars is quick, but knows only the shapes that BigQuery exports. fastavro decodes files with any other, row by row.
"""

from __future__ import annotations

import io
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import fastavro
import numpy as np
import polars
import pyarrow as pa
import pyarrow.compute as pc

from bq2hive.core.values.arrays import is_collection, null_mask, with_elements, with_fields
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
    "null": pa.null(),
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
        shapes = _Shapes()
        shape = shapes.of(json.loads(self.metadata["avro.schema"]), "")
        if not pa.types.is_struct(shape.final):
            raise ValueError("its rows are not records")
        self._shape, self._like_bigquerys, self.schema = shape, shapes.like_bigquerys, pa.schema(list(shape.final))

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
        """The blocks become one file, with a schema that has no logical type: Polars has no 256-bit decimal."""
        container, count = io.BytesIO(), sum(block.num_records for block in blocks)
        meta = {"avro.schema": json.dumps(self._shape.avro).encode()}
        fastavro.schemaless_writer(container, _HEADER, {"magic": b"Obj\x01", "meta": meta})
        container.write(_SYNC)
        fastavro.schemaless_writer(container, "long", count)
        fastavro.schemaless_writer(container, "bytes", b"".join(block.bytes_.getbuffer() for block in blocks))
        container.write(_SYNC)
        container.seek(0)
        try:
            if self._like_bigquerys:
                rows = polars.read_avro(container).to_arrow()
            else:
                rows = pa.table(pa.array(list(fastavro.reader(container)), self._shape.decoded))
        except (polars.exceptions.PolarsError, polars.exceptions.PanicException, IndexError) as error:
            raise ValueError("its blocks do not match its schema") from error
        if len(rows) != count:
            raise ValueError(f"its blocks declare {count:,} rows and hold {len(rows):,}")
        columns = [
            _typed(column.combine_chunks(), kind) for column, kind in zip(rows.columns, self.schema.types, strict=True)
        ]
        return pa.record_batch(columns, schema=self.schema)


class _Shape(NamedTuple):
    """An Avro type as the decoder is told it, as the decoder gives it, and as it ends up."""

    avro: Any
    decoded: pa.DataType
    final: pa.DataType


class _Shapes:
    """Restates a schema with no maps, named references or logical types, such that the same bytes still fit it."""

    def __init__(self) -> None:
        self.like_bigquerys = True
        self._named: dict[str, tuple[Any, str]] = {}
        self._open: set[str] = set()
        self._numbers = itertools.count()

    def of(self, schema: Any, namespace: str) -> _Shape:
        if isinstance(schema, list):
            return self._union(schema, namespace)
        if isinstance(schema, str) and schema not in _PRIMITIVES:
            return self.of(*self._named.get(f"{namespace}.{schema}") or self._named[schema])
        schema = {"type": schema} if isinstance(schema, str) else schema
        kind = schema["type"]
        if kind in ("record", "enum", "fixed"):
            return self._of_named(schema, namespace)
        if kind == "array":
            items = self.of(schema["items"], namespace)
            self.like_bigquerys &= not isinstance(items.avro, list) and not is_collection(items.final)
            return _Shape({"type": "array", "items": items.avro}, pa.list_(items.decoded), pa.list_(items.final))
        if kind == "map":
            self.like_bigquerys, values = False, self.of(schema["values"], namespace)
            entry = self._record({"key": self.of("string", ""), "value": values})
            final = pa.map_(pa.string(), values.final)
            return _Shape({"type": "array", "items": entry.avro}, pa.list_(entry.decoded), final)
        if not isinstance(kind, str) or kind not in _PRIMITIVES:
            return self.of(kind, namespace)
        self.like_bigquerys &= kind != "null"
        return _Shape(kind, _PRIMITIVES[kind], _logical_type(schema))

    def _of_named(self, schema: Any, outer: str) -> _Shape:
        namespace, _, name = schema["name"].rpartition(".")
        namespace = namespace or schema.get("namespace", outer) or ""
        full_name = f"{namespace}.{name}".lstrip(".")
        if full_name in self._open:
            raise ValueError(f"its record {name} contains itself, which no Hive type can")
        self._named[full_name] = schema, outer
        if schema["type"] != "record":
            self.like_bigquerys = False
            own = {key: schema[key] for key in ("type", "size", "symbols") if key in schema}
            return _Shape(own | {"name": self._new_name()}, _PRIMITIVES[schema["type"]], _logical_type(schema))
        self._open.add(full_name)
        fields = {field["name"]: self.of(field["type"], namespace) for field in schema["fields"]}
        self._open.remove(full_name)
        self.like_bigquerys &= bool(fields)
        return self._record(fields)

    def _union(self, branches: Sequence[Any], namespace: str) -> _Shape:
        """Several types become a struct with one field for each, as in Spark, unless the widest holds them all."""
        shapes = [None if branch in ("null", {"type": "null"}) else self.of(branch, namespace) for branch in branches]
        members = [shape for shape in shapes if shape] or [self.of("null", "")]
        finals = {member.final for member in members}
        self.like_bigquerys &= len(members) == 1 and len(branches) == 2
        if len(members) == 1 or finals in ({pa.int32(), pa.int64()}, {pa.float32(), pa.float64()}):
            widest = max(members, key=lambda member: member.avro in ("long", "double"))
            return widest._replace(avro=[shape.avro if shape else "null" for shape in shapes])
        # A record around a branch takes no bytes, and tells which branch a value is of.
        named = {f"member{number}": member for number, member in enumerate(members)}
        wrapped = (self._record({name: member}).avro for name, member in named.items())
        return self._record(named)._replace(avro=[next(wrapped) if shape else "null" for shape in shapes])

    def _record(self, fields: Mapping[str, _Shape]) -> _Shape:
        listed = [{"name": name, "type": shape.avro} for name, shape in fields.items()]
        decoded = pa.struct([(name, shape.decoded) for name, shape in fields.items()])
        final = pa.struct([(name, shape.final) for name, shape in fields.items()])
        return _Shape({"type": "record", "name": self._new_name(), "fields": listed}, decoded, final)

    def _new_name(self) -> str:
        return f"type{next(self._numbers)}"


def _logical_type(schema: Any) -> pa.DataType:
    if schema.get("logicalType") == "decimal":
        precision = schema["precision"]
        return (pa.decimal128 if precision <= 38 else pa.decimal256)(min(precision, 76), schema.get("scale", 0))
    return _LOGICAL.get(schema.get("logicalType")) or _PRIMITIVES[schema["type"]]


def _typed(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_list(kind):
        return with_elements(values, _typed(values.flatten(), kind.value_type))
    if pa.types.is_map(kind):
        entries = with_elements(values, _typed(values.flatten(), kind.field(0).type))
        return pa.MapArray.from_arrays(entries.offsets, *entries.values.flatten(), mask=null_mask(values))
    if pa.types.is_struct(kind) and len(kind):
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
