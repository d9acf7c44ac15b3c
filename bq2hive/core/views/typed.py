"""A piece of HiveQL together with the GoogleSQL type that it stands for."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from bq2hive.core.model.names import column_names
from bq2hive.core.model.types import POLICY
from bq2hive.core.sql import hiveql
from bq2hive.core.views.refusal import Untranslatable

EPOCH = datetime(1970, 1, 1)
EXCLUDED = "exclude"


class Member(NamedTuple):
    name: str
    in_hive: str
    type: Type


@dataclass(frozen=True)
class Type:
    """`held_as` is the Hive type where a table has another than the usual one. `withheld` is a mask, or EXCLUDED.

    No rule takes a value of either kind, so it can only be passed along.
    """

    kind: str
    members: tuple[Member, ...] = ()
    element: Type | None = None
    held_as: str = ""
    withheld: str = ""

    def __str__(self) -> str:
        if self.withheld:
            return "a column that is excluded" if self.withheld == EXCLUDED else f"a masked {self.kind}"
        return f"{self.kind} kept as {self.held_as}" if self.held_as else self.kind

    @property
    def hive(self) -> str:
        if self.element:
            return f"array<{self.element.hive}>"
        if self.members:
            return f"struct<{','.join(f'{one.in_hive}:{one.type.hive}' for one in self.members)}>"
        return self.held_as or _UNUSUAL.get(self.kind) or POLICY[self.kind][0]

    @property
    def parts(self) -> list[Type]:
        """Itself, and every type inside it."""
        inner = [self.element] if self.element else [member.type for member in self.members]
        return [self, *(part for one in inner for part in one.parts)]


_UNUSUAL = {"NUMERIC": "decimal(38,9)", "BIGNUMERIC": "string", "NULL": "bigint"}
BOOL, INT64, FLOAT64, NUMERIC, STRING, BYTES = map(Type, ("BOOL", "INT64", "FLOAT64", "NUMERIC", "STRING", "BYTES"))
DATE, DATETIME, TIMESTAMP = map(Type, ("DATE", "DATETIME", "TIMESTAMP"))
NULL, PART = Type("NULL"), Type("PART")
"""The type of the literal NULL, and that of a word such as DAY."""


@dataclass(frozen=True)
class Value:
    """`sql` needs no brackets around it. The other fields say more, where that is known.

    `items` are those of a struct or an array that was just made, and `micros` a time's count since 1970. A `series`
    is an array that Hive cannot build, given as its length and a function from a position to an element.
    A call of ERROR is a NULL that `fails`.
    """

    sql: str
    type: Type
    constant: Any = None
    items: tuple[Value, ...] | None = None
    micros: str = ""
    fails: bool = False
    series: tuple[str, Callable[[str], Value]] | None = field(default=None, compare=False)

    def __str__(self) -> str:
        if self.series:
            raise Untranslatable("a generated array anywhere but directly in UNNEST")
        return self.sql


Named = tuple[str, Value]


def array_of(element: Type) -> Type:
    return Type("ARRAY", element=element)


def struct_of(names: Sequence[str], types: Sequence[Type]) -> Type:
    distinct = [name if name and name not in names[:n] else f"_field_{n + 1}" for n, name in enumerate(names)]
    return Type("STRUCT", tuple(map(Member, names, column_names(distinct, {}, in_struct=True), types)))


def make_struct(kind: Type, items: Sequence[Value]) -> Value:
    pairs = (f"'{member.in_hive}', {item}" for member, item in zip(kind.members, items, strict=True))
    return Value(f"named_struct({', '.join(pairs)})", kind, items=tuple(items))


def make_array(element: Type, items: Sequence[Value]) -> Value:
    if not items:  # Hive's own empty array holds strings
        return Value("", array_of(element), items=(), series=("0", lambda place: null(element)))
    return Value(f"array({', '.join(map(str, items))})", array_of(element), items=tuple(items))


def null(kind: Type) -> Value:
    """Hive cannot cast a NULL to an array or a struct."""
    if kind.element or kind.members:
        inside = [null(member.type) for member in kind.members]
        example = make_array(kind.element, [null(kind.element)]) if kind.element else make_struct(kind, inside)
        return Value(f"array({example})[CAST(NULL AS INT)]", kind)
    return Value(f"CAST(NULL AS {kind.hive})", kind)


def fail(kind: Type) -> str:
    """Stops the query, where Hive cannot compute the value and NULL would be wrong."""
    return f"if(assert_true(FALSE) IS NULL, {null(kind)}, NULL)"


def constant(value: Any, kind: Type | None = None) -> Value:
    """A datetime is a DATETIME, unless `kind` says otherwise."""
    match value:
        case bool():
            return Value(str(value).upper(), BOOL, value)
        case int():
            sql = f"{value}L" if value >= 0 else f"CAST('{value}' AS bigint)" if value == -(2**63) else f"({value}L)"
            return Value(sql, INT64, value)
        case float():
            text = "NaN" if math.isnan(value) else repr(value).replace("inf", "Infinity")
            return Value(f"{text}D" if text.replace(".", "").isdigit() else f"CAST('{text}' AS double)", FLOAT64, value)
        case Decimal():
            return Value(f"CAST('{value:f}' AS {NUMERIC.hive})", NUMERIC, value)
        case bytes():
            return Value(f"unhex('{value.hex()}')", BYTES, value)
        case datetime():
            micros = constant((value - EPOCH) // timedelta(microseconds=1)).sql
            return Value(f"CAST('{value.isoformat(' ')}' AS timestamp)", kind or DATETIME, value, micros=micros)
        case date():
            return Value(f"CAST('{value}' AS date)", DATE, value)
    return Value(hiveql.literal(value), STRING, value)


def held(sql: str, kind: Type) -> Value:
    """A stored value in the usual Hive type, where a cast restores that exactly."""
    usual = replace(kind, held_as="")
    if not kind.held_as or kind.withheld or kind.held_as == "string" or usual.hive == "string":
        return Value(sql, kind)
    is_direct = kind.held_as != "float" and (kind.held_as.endswith("int") or usual == NUMERIC)
    return Value(f"CAST({sql if is_direct else f'CAST({sql} AS string)'} AS {usual.hive})", usual)


def member_of(struct: Value, name: str) -> Value | None:
    for place, member in enumerate(struct.type.members):
        if member.name.lower() == name.lower():
            return (
                struct.items[place] if struct.items else held(f"{struct}.{hiveql.quote(member.in_hive)}", member.type)
            )
    return None


def members_of(struct: Value) -> list[tuple[str, Value]]:
    values = struct.items or [held(f"{struct}.{hiveql.quote(one.in_hive)}", one.type) for one in struct.type.members]
    return [(member.name, value) for member, value in zip(struct.type.members, values, strict=True)]
