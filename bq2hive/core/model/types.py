"""The type policy: which Hive type holds each BigQuery type. A type that Hive lacks becomes exact text."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from bq2hive.core.errors import Refused
from bq2hive.core.model.names import column_names
from bq2hive.core.model.schema import Field, walk

HIVE_DECIMAL_DIGITS = 38
INTEGERS = ("tinyint", "smallint", "int", "bigint")
_NUMBERS = (*INTEGERS, "float", "double", "decimal")

# BigQuery type: its Hive type, and what `types` may ask for besides string.
POLICY: dict[str, tuple[str, tuple[str, ...]]] = {
    "BOOL": ("boolean", ()),
    "INT64": ("bigint", _NUMBERS),
    "FLOAT64": ("double", _NUMBERS),
    "NUMERIC": ("decimal", _NUMBERS),
    "BIGNUMERIC": ("decimal", _NUMBERS),
    "STRING": ("string", ("binary",)),
    "BYTES": ("binary", ()),
    "DATE": ("date", ("timestamp",)),
    "DATETIME": ("timestamp", ("date",)),
    "TIMESTAMP": ("timestamp", ("date", "timestamp")),
    "TIME": ("string", ()),
    "JSON": ("string", ()),
    "GEOGRAPHY": ("string", ()),
    "INTERVAL": ("string", ()),
    "RANGE": ("struct", ()),
    "STRUCT": ("struct", ()),
    "MAP": ("map", ()),
    "ARRAY": ("array", ()),
}
_WITH_FIELDS = ("struct", "map", "array")


@dataclass(frozen=True, slots=True)
class Column:
    """A column or struct field in Hive. `type` is the element's type when it is `repeated`."""

    name: str
    source: Field
    type: str
    repeated: bool = False
    fields: tuple[Column, ...] = ()

    @property
    def family(self) -> str:
        return self.type.partition("(")[0]

    @property
    def as_json(self) -> bool:
        """Whether a whole array or struct is kept as one JSON text."""
        return self.source.repeated != self.repeated or (self.source.type == "STRUCT" and not self.fields)

    @property
    def as_text(self) -> bool:
        return self.type == "string" and (self.source.type != "STRING" or self.as_json)

    @property
    def renamed(self) -> bool:
        return self.name != self.source.name.lower()

    def hive_type(self, quote: str = "") -> str:
        element = self.type
        if self.type in ("map", "array"):
            return f"{self.type}<{','.join(field.hive_type(quote) for field in self.fields)}>"
        if self.fields:
            element = f"struct<{','.join(f'{quote}{f.name}{quote}:{f.hive_type(quote)}' for f in self.fields)}>"
        return f"array<{element}>" if self.repeated else element


def check_override(text: str) -> str:
    wanted = text.lower().replace(" ", "")
    if digits := re.fullmatch(r"decimal\((\d+)(?:,(\d+))?\)", wanted):
        precision, scale = int(digits[1]), int(digits[2] or 0)
        if 1 <= precision <= HIVE_DECIMAL_DIGITS and scale <= precision:
            return f"decimal({precision},{scale})"
    elif wanted in ("string", "boolean", "binary", "date", "timestamp", "float", "double", *INTEGERS):
        return wanted
    raise ValueError(
        f"`{text}` is not a Hive type such as string, int, double, date or decimal(18,2) (38 digits at most)"
    )


def to_columns(
    fields: Sequence[Field], overrides: Mapping[str, str], names: Mapping[str, Mapping[str, str]], parent: str = ""
) -> tuple[Column, ...]:
    """`overrides` is keyed by lower-case dotted path, and `names` by the lower-case path of the parent."""
    hive_names = column_names([field.name for field in fields], names.get(parent, {}), in_struct=bool(parent))
    columns = []
    for name, field in zip(hive_names, fields, strict=True):
        path = parent + field.name.lower()
        kind = _hive_type(field, path, overrides.get(path))
        children = to_columns(field.fields, overrides, names, f"{path}.") if kind in _WITH_FIELDS else ()
        columns.append(Column(name, field, kind, field.repeated and overrides.get(path) != "string", children))
    return tuple(columns)


def _hive_type(field: Field, path: str, override: str | None) -> str:
    if field.type not in POLICY or (field.type == "STRUCT" and not field.fields):
        raise Refused(
            f"Column {path} has the unknown type {field.type}.", "Leave it out with `exclude`.", "unknown_type"
        )
    default, allowed = POLICY[field.type]
    if override and override.partition("(")[0] not in (default, "string", *allowed):
        cause = f"Column {path} is {field.type} and cannot become {override}."
        raise Refused(cause, f"Choose from: {', '.join(dict.fromkeys(('string', *allowed)))}.", "bad_option")
    if override:
        return override
    if field.picoseconds or (default == "decimal" and field.precision > HIVE_DECIMAL_DIGITS):
        return "string"
    return f"decimal({field.precision},{field.scale})" if default == "decimal" else default


def walk_columns(columns: Sequence[Column], parent: str = "") -> Iterator[tuple[str, Column]]:
    """Every column at every depth, with its dotted path in BigQuery."""
    for column in columns:
        yield parent + column.source.name, column
        yield from walk_columns(column.fields, f"{parent}{column.source.name}.")


def hive_columns_of(columns: Sequence[Column]) -> dict[str, tuple[str, str]]:
    """The Hive name and type of each lower-case path that reaches Hive. Fields inside JSON text have no name."""
    moved = {}
    for path, column in walk_columns(columns):
        moved[path.lower()] = (column.name, f"array<{column.type}>" if column.repeated else column.type)
        if column.as_json:
            moved |= {inner.lower(): ("", "json") for inner, _ in walk(column.source.fields, f"{path}.")}
    return moved


def columns_from(
    hive_columns: Mapping[str, tuple[str, str]], fields: Sequence[Field], parent: str = ""
) -> tuple[Column, ...]:
    """The inverse of `hive_columns_of`."""
    by_path, columns = {parent + field.name.lower(): field for field in fields}, []
    for path, (name, kind) in hive_columns.items():
        if path in by_path:
            repeated = kind.startswith("array<")
            element = kind.removeprefix("array<").removesuffix(">")
            children = columns_from(hive_columns, by_path[path].fields, f"{path}.") if element in _WITH_FIELDS else ()
            columns.append(Column(name, by_path[path], element, repeated, children))
    return tuple(columns)


def only_paths(columns: Sequence[Column], paths: Collection[str], parent: str = "") -> tuple[Column, ...]:
    """The columns and fields whose lower-case path in BigQuery is among `paths`."""
    remaining = []
    for column in columns:
        path = parent + column.source.name.lower()
        fields = only_paths(column.fields, paths, f"{path}.")
        if path in paths and (fields or not column.fields):
            remaining.append(replace(column, fields=fields))
    return tuple(remaining)


def source_paths(columns: Sequence[Column], hive_parent: str = "", parent: str = "") -> dict[str, str]:
    """The dotted path in BigQuery for each dotted path in Hive."""
    paths: dict[str, str] = {}
    for column in columns:
        hive_path, path = hive_parent + column.name, parent + column.source.name
        paths |= {hive_path: path} | source_paths(column.fields, f"{hive_path}.", f"{path}.")
    return paths


def shorten(column: Column, limit: int) -> Column:
    """Keeps the largest subtrees as JSON text until the Hive type is within `limit` characters."""
    while len(column.hive_type()) > limit:
        nested = [child for child in column.fields if child.fields]
        if not nested:
            return Column(column.name, column.source, "string")
        largest = max(nested, key=lambda child: len(child.hive_type()))
        as_json = Column(largest.name, largest.source, "string")
        column = replace(column, fields=tuple(as_json if child is largest else child for child in column.fields))
    return column
