"""BigQuery's types as the Read API sends them, and values as BigQuery loads them from JSON."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime, time
from decimal import Context, Decimal
from typing import Any

import pyarrow as pa

from bq2hive.core.model.schema import Field

_EXACT = Context(prec=100)
_ARROW = {
    "BOOL": pa.bool_(),
    "INT64": pa.int64(),
    "FLOAT64": pa.float64(),
    "BYTES": pa.binary(),
    "DATE": pa.date32(),
    "TIME": pa.time64("us"),
    "DATETIME": pa.timestamp("us"),
    "TIMESTAMP": pa.timestamp("us", "UTC"),
}
_ISO_DURATION = re.compile(r"P(?:(-?\d+)Y)?(?:(-?\d+)M)?(?:(-?\d+)D)?(?:T(?:(-?\d+)H)?(?:(-?\d+)M)?(?:(-?[\d.]+)S)?)?")
_EXTENSIONS = ("DATETIME", "JSON", "GEOGRAPHY", "INTERVAL")


def arrow_field(field: Field) -> pa.Field:
    """How the stand-in stores a field. INTERVAL and picosecond TIMESTAMP are kept as the text that SQL prints."""
    metadata = {"ARROW:extension:name": f"google:sqlType:{field.type.lower()}"} if field.type in _EXTENSIONS else None
    if field.type == "RANGE":
        metadata = {"google:sqlType": "range"}
    if field.fields:
        kind = pa.struct(map(arrow_field, field.fields))
    elif field.type in ("NUMERIC", "BIGNUMERIC"):
        kind = (pa.decimal128 if field.type == "NUMERIC" else pa.decimal256)(field.precision, field.scale)
    else:
        kind = pa.string() if field.picoseconds else _ARROW.get(field.type, pa.string())
    return pa.field(field.name, pa.list_(kind) if field.repeated else kind, metadata=metadata)


def arrow_schema(fields: Sequence[Field]) -> pa.Schema:
    return pa.schema(map(arrow_field, fields))


def api_field(field: Field) -> dict[str, Any]:
    resource: dict[str, Any] = {"name": field.name, "type": field.type}
    resource["mode"] = "REPEATED" if field.repeated else "NULLABLE"
    if field.type == "RANGE":
        resource["rangeElementType"] = {"type": field.fields[0].type}
    elif field.fields:
        resource["fields"] = [api_field(child) for child in field.fields]
    elif field.picoseconds:
        resource["timestampPrecision"] = "12"
    return resource


def table_from_json(fields: Sequence[Field], rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    return pa.Table.from_arrays(_children(fields, rows), schema=arrow_schema(fields))


def plain_decimal(value: Decimal) -> str:
    return f"{value.normalize(_EXACT):f}"


def _children(fields: Sequence[Field], rows: Sequence[Any]) -> list[pa.Array]:
    lowered = [{name.lower(): value for name, value in (row or {}).items()} for row in rows]
    if unknown := {name for row in lowered for name in row} - {field.name.lower() for field in fields}:
        raise ValueError(f"no such field: {min(unknown)}")
    return [_column(field, [row.get(field.name.lower()) for row in lowered]) for field in fields]


def _column(field: Field, values: Sequence[Any]) -> pa.Array:
    kind = arrow_field(field).type
    if not field.repeated:
        return _values(field, kind, values)
    # A stored NULL array comes back empty.
    offsets, elements = [0], list[Any]()
    for value in values:
        elements += value or []
        offsets.append(len(elements))
    if any(element is None for element in elements):
        raise ValueError(f"the array {field.name} cannot hold a NULL")
    return pa.ListArray.from_arrays(offsets, _values(field, kind.value_type, elements), type=kind)


def _values(field: Field, kind: pa.DataType, values: Sequence[Any]) -> pa.Array:
    if field.fields:
        rows = [_bounds(value) if isinstance(value, str) else value for value in values]
        nulls = pa.array([row is None for row in rows], pa.bool_())
        return pa.StructArray.from_arrays(_children(field.fields, rows), fields=list(kind), mask=nulls)
    if pa.types.is_decimal(kind):
        # Built from bytes, because BIGNUMERIC's extremes have one digit more than Arrow accepts.
        scaled = (round(Decimal(str(value or 0)).scaleb(field.scale, _EXACT)) for value in values)
        data = b"".join(number.to_bytes(kind.byte_width, "little", signed=True) for number in scaled)
        valid = pa.array([value is not None for value in values], pa.bool_())
        return pa.Array.from_buffers(kind, len(values), [valid.buffers()[1], pa.py_buffer(data)])
    parse = _picosecond_text if field.picoseconds else _PARSERS.get(field.type, str)
    return pa.array([None if value is None else parse(value) for value in values], kind)


def _bounds(text: str) -> dict[str, str | None]:
    start, end = (
        None if part.strip().upper() in ("UNBOUNDED", "NULL") else part.strip() for part in text[1:-1].split(",")
    )
    return {"start": start, "end": end}


def _timestamp(value: Any) -> datetime:
    if not isinstance(value, str):
        return datetime.fromtimestamp(float(value), UTC)
    moment = datetime.fromisoformat(value.removesuffix("UTC").strip())
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _fraction(digits: str) -> str:
    """SQL prints a fraction of a second in groups of three digits."""
    return re.sub(r"(000)+$", "", "." + digits.ljust(12, "0")).rstrip(".")


def _picosecond_text(value: str) -> str:
    digits = re.search(r"\.(\d+)", value)
    seconds = _timestamp(value).astimezone(UTC).replace(tzinfo=None).isoformat(" ", "seconds")
    return f"{seconds}{_fraction(digits[1] if digits else '')}+00"


def _interval(value: str) -> str:
    if found := _ISO_DURATION.fullmatch(value):
        years, months, days, hours, minutes, seconds = (Decimal(part or 0) for part in found.groups())
        months, seconds = years * 12 + months, hours * 3600 + minutes * 60 + seconds
        year_month = "{}{}-{}".format("-" if months < 0 else "", *divmod(abs(months), 12))
        clock = f"{abs(seconds) // 3600}:{abs(seconds) % 3600 // 60}:{abs(seconds) % 60:f}"
        value = f"{year_month} {days} {'-' if seconds < 0 else ''}{clock}"
    if not re.fullmatch(r"-?\d+-\d+ -?\d+ -?\d+:\d+:\d+(\.\d{1,6})?", value):
        raise ValueError(f"{value!r} is not an INTERVAL of the form Y-M D H:M:S[.F]")
    whole, _, digits = value.partition(".")
    return whole + _fraction(digits)


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=float)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "BOOL": lambda value: str(value).lower() in ("true", "1"),
    "INT64": int,
    "FLOAT64": float,
    "BYTES": base64.b64decode,
    "DATE": date.fromisoformat,
    "TIME": time.fromisoformat,
    "DATETIME": datetime.fromisoformat,
    "TIMESTAMP": _timestamp,
    "INTERVAL": _interval,
    "JSON": _json,
}
