"""Types and values between Arrow and the JSON form of ZetaSQL's protocol buffers.

A type that the stand-in keeps as text is a STRING to ZetaSQL, so it can only be passed along.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Context, Decimal
from typing import Any

import pyarrow as pa

from bq2hive.core.model.schema import Field
from bq2hive.sandbox.bigquery.wire import arrow_schema

_EXACT, _FIRST_DAY = Context(prec=100), date(1970, 1, 1)
_KINDS = {"FLOAT64": "DOUBLE", "GEOGRAPHY": "STRING", "INTERVAL": "STRING", "RANGE": "STRUCT"}
# Each part of a civil time with its number of bits, from the lowest.
_CLOCK_BITS = (("second", 6), ("minute", 6), ("hour", 5))
_DATE_BITS = (("day", 5), ("month", 4), ("year", 14))


def _packed(moment: datetime | time, parts: Sequence[tuple[str, int]]) -> int:
    number = 0
    for name, bits in reversed(parts):
        number = number << bits | getattr(moment, name)
    return number


def _unpacked(number: int, parts: Sequence[tuple[str, int]]) -> dict[str, Any]:
    found = {}
    for name, bits in parts:
        number, found[name] = divmod(number, 1 << bits)
    return found


def _decimals(scale: int) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    def encode(value: Decimal) -> str:
        number = int(value.scaleb(scale, _EXACT))
        return base64.b64encode(
            number.to_bytes(max(number, ~number).bit_length() // 8 + 1, "little", signed=True)
        ).decode()

    return encode, lambda text: Decimal(int.from_bytes(base64.b64decode(text), "little", signed=True)).scaleb(
        -scale, _EXACT
    )


_CODECS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "BOOL": (bool, bool),
    "INT64": (str, int),
    "DOUBLE": (lambda value: "NaN" if math.isnan(value) else repr(value).replace("inf", "Infinity"), float),
    "STRING": (str, str),
    "JSON": (str, str),
    "BYTES": (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "DATE": (lambda value: (value - _FIRST_DAY).days, lambda days: _FIRST_DAY + timedelta(days)),
    "TIMESTAMP": (lambda value: value.astimezone(UTC).replace(tzinfo=None).isoformat() + "Z", datetime.fromisoformat),
    "DATETIME": (
        lambda value: {
            "bitFieldDatetimeSeconds": _packed(value, _CLOCK_BITS + _DATE_BITS),
            "nanos": value.microsecond * 1000,
        },
        lambda value: datetime(
            **_unpacked(int(value["bitFieldDatetimeSeconds"]), _CLOCK_BITS + _DATE_BITS),
            microsecond=value.get("nanos", 0) // 1000,
        ),
    ),
    "TIME": (
        lambda value: str(_packed(value, _CLOCK_BITS) << 30 | value.microsecond * 1000),
        lambda text: time(**_unpacked(int(text) >> 30, _CLOCK_BITS), microsecond=int(text) % (1 << 30) // 1000),
    ),
    "NUMERIC": _decimals(9),
    "BIGNUMERIC": _decimals(38),
}


def type_of(field: Field) -> dict[str, Any]:
    if field.repeated:
        return {"typeKind": "TYPE_ARRAY", "arrayType": {"elementType": type_of(replace(field, repeated=False))}}
    members = [{"fieldName": inner.name, "fieldType": type_of(inner)} for inner in field.fields]
    return {"typeKind": f"TYPE_{_kind(field)}"} | ({"structType": {"field": members}} if members else {})


def field_of(name: str, kind: Mapping[str, Any], place: int, unnamed: str = "f{}_") -> Field:
    name = name if name and not name.startswith("$") else unnamed.format(place)
    if "arrayType" in kind:
        return replace(field_of(name, kind["arrayType"]["elementType"], place), repeated=True)
    members = enumerate(kind.get("structType", {}).get("field", ()), 1)
    fields = tuple(field_of(one.get("fieldName", ""), one["fieldType"], n, "_field_{}") for n, one in members)
    plain = Field.from_api({"name": name, "type": kind["typeKind"].removeprefix("TYPE_").replace("DOUBLE", "FLOAT64")})
    return replace(plain, fields=fields)


def rows_of(fields: Sequence[Field], rows: pa.Table) -> list[dict[str, Any]]:
    """A column that the rows lack is NULL."""
    present = [rows[f.name].to_pylist() if f.name in rows.column_names else [None] * len(rows) for f in fields]
    return [{"cell": list(map(_encoded, fields, row))} for row in zip(*present, strict=True)]


def table_of(fields: Sequence[Field], rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    schema = arrow_schema(fields)
    columns = [pa.array([_decoded(f, row["cell"][n]) for row in rows], schema.types[n]) for n, f in enumerate(fields)]
    return pa.Table.from_arrays(columns, schema=schema)


def _kind(field: Field) -> str:
    return "STRING" if field.picoseconds else _KINDS.get(field.type, field.type)


def _encoded(field: Field, value: Any, is_an_element: bool = False) -> dict[str, Any]:
    if value is None:
        return {}
    if field.repeated and not is_an_element:
        return {"arrayValue": {"element": [_encoded(field, element, True) for element in value]}}
    if field.fields:
        return {"structValue": {"field": [_encoded(inner, value.get(inner.name)) for inner in field.fields]}}
    return {f"{_kind(field).lower()}Value": _CODECS[_kind(field)][0](value)}


def _decoded(field: Field, cell: Mapping[str, Any]) -> Any:
    if not cell:
        return None
    if "arrayValue" in cell:
        return [_decoded(field, element) for element in cell["arrayValue"].get("element", ())]
    if field.fields:
        return {
            inner.name: _decoded(inner, one)
            for inner, one in zip(field.fields, cell["structValue"]["field"], strict=True)
        }
    return _CODECS[_kind(field)][1](*cell.values())
