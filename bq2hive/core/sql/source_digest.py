"""Has BigQuery compute the digests of `digest`, so that no row need be downloaded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from bq2hive.core.model.schema import Field
from bq2hive.core.model.types import Column, walk_columns
from bq2hive.core.sql.digest import element_of
from bq2hive.core.sql.digest_query import Value, summed_digests
from bq2hive.core.sql.googlesql import quote, wall_clock
from bq2hive.core.values.partitions import TIME_UNITS, Key

_ABSENT = ""
"""The name of a field that a shard lacks."""
_FRACTION_STEPS = 2**52


def _cast(field: Field, value: str) -> str:
    return f"CAST({value} AS STRING)"


def _string(field: Field, value: str) -> str:
    text = value if field.type == "STRING" else _cast(field, value)
    return f"CONCAT(CAST(LENGTH({text}) AS STRING), ':', {text})"


def _timestamp(field: Field, value: str) -> str:
    return f"RTRIM(RTRIM(FORMAT_DATETIME('%E4Y-%m-%d %H:%M:%E6S', {wall_clock(field, value)}), '0'), '.')"


def _decimal(field: Field, value: str) -> str:
    return f"REPLACE(FORMAT('%.{field.scale}f', {value}), '.', '')"


def _double(field: Field, value: str) -> str:
    """BigQuery prints no double exactly, but scaling by a power of two is exact, and gives the bits as an integer."""
    size = f"ABS({value})"
    nearest = f"LEAST(CAST(LOG(GREATEST({size}, 1e-308), 2) AS INT64), 1023)"
    power = f"GREATEST({nearest} - IF({size} < POW(2, {nearest}), 1, 0), -1022)"
    bits = f"FORMAT('%014x', CAST({size} / POW(2, {power}) * {_FRACTION_STEPS} AS INT64))"
    digits = rf"REGEXP_REPLACE({bits}, r'^(.)(.+?)0*$', r'0x\1.\2p')"
    return (
        f"CASE WHEN {value} IS NULL THEN 'null' WHEN IS_NAN({value}) THEN 'NaN' "
        f"WHEN IS_INF({value}) THEN IF({value} < 0, '-Infinity', 'Infinity') "
        f"WHEN {value} = 0 THEN IF(IEEE_DIVIDE(1, {value}) < 0, '-0x0.0p0', '0x0.0p0') "
        f"ELSE CONCAT(IF({value} < 0, '-', ''), {digits}, CAST({power} AS STRING)) END"
    )


# BigQuery's type and Hive's. Of JSON and GEOGRAPHY it is not known that SQL's text is the Read API's.
_FORMS: dict[tuple[str, str], Callable[[Field, str], str]] = {
    ("BOOL", "boolean"): _cast,
    ("INT64", "bigint"): _cast,
    ("FLOAT64", "double"): _double,
    ("NUMERIC", "decimal"): _decimal,
    ("BIGNUMERIC", "decimal"): _decimal,
    ("BIGNUMERIC", "string"): _string,
    ("STRING", "string"): _string,
    ("BYTES", "binary"): lambda field, value: f"TO_HEX({value})",
    ("DATE", "date"): _cast,
    ("DATETIME", "timestamp"): _timestamp,
    ("TIMESTAMP", "timestamp"): _timestamp,
    ("TIME", "string"): _string,
}


class _GoogleSql:
    row_id = "GENERATE_UUID()"

    def member(self, struct: str, column: Column) -> str:
        if column.source.name == _ABSENT:
            return f"CAST(NULL AS {'ARRAY<INT64>' if column.repeated else 'INT64'})"
        return f"{struct}.{quote(column.source.name)}" if struct else quote(column.source.name)

    def text(self, column: Column, value: str) -> str:
        if column.source.name == _ABSENT:
            return "'null'" if column.family == "double" else "'-'"
        return f"IFNULL({_FORMS[column.source.type, column.family](column.source, value)}, '-')"

    def size(self, array: str) -> str:
        return f"ARRAY_LENGTH({array})"

    def places(self, count: str, name: str) -> str:
        return f"CROSS JOIN UNNEST(GENERATE_ARRAY(0, {count} - 1)) AS {name}"

    def elements(self, column: Column, array: str, place: str) -> list[Value]:
        return [(element_of(column), f"{array}[SAFE_OFFSET({place})]")]

    def md5(self, texts: Sequence[str]) -> str:
        return f"TO_HEX(MD5(ARRAY_TO_STRING([{', '.join(texts)}], ',')))"

    def number(self, hex_digits: str) -> str:
        return f"CAST(CONCAT('0x', {hex_digits}) AS INT64)"


def can_digest(columns: Sequence[Column]) -> bool:
    return all(_has_a_form(column) for _, column in walk_columns(columns))


def source_digests(source: str, fields: Sequence[Field], columns: Sequence[Column], keys: Sequence[str]) -> str:
    """`source` is what follows FROM, and has the `fields`. Any other field of the `columns` counts as NULL."""
    return summed_digests(_GoogleSql(), source, keys, [_as_present(columns, fields)]).grouped()


def stands_for_partition(key: Key, field: Field) -> str:
    """A value of the key's column that has the same key as the row's own, and is the same for many rows."""
    value = quote(field.name)
    if key.rule == "range":
        inside = f"{value} >= {key.start} AND {value} < {key.end}"
        return f"IF({inside}, {value} - MOD({value} - ({key.start}), {key.interval}), NULL)"
    if key.rule in TIME_UNITS and field.type != "DATE":
        return f"DATETIME_TRUNC({wall_clock(field, value)}, {key.rule.upper()})"
    return value


def _has_a_form(column: Column) -> bool:
    source = column.source
    if column.as_json or source.picoseconds:
        return False
    if column.family == "decimal" and column.type != f"decimal({source.precision},{source.scale})":
        return False  # printing would round away what the narrower type cannot hold
    return (source.type, column.family) in _FORMS or source.type == "STRUCT"


def _as_present(columns: Sequence[Column], fields: Sequence[Field]) -> tuple[Column, ...]:
    by_name, marked = {field.name.lower(): field for field in fields}, []
    for column in columns:
        field = by_name.get(column.source.name.lower()) or replace(column.source, name=_ABSENT, fields=())
        marked.append(replace(column, source=field, fields=_as_present(column.fields, field.fields)))
    return tuple(marked)
