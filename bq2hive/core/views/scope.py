"""What names mean at one place in a query."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from sqlglot import exp

from bq2hive.core.model.schema import Routine, TableName
from bq2hive.core.views import typed
from bq2hive.core.views.refusal import Untranslatable
from bq2hive.core.views.rows import Relation, Rows
from bq2hive.core.views.typed import Named, Value


class Correlated(Exception):
    """A subquery that was tried by itself reads the row around it."""

    def __init__(self, fence: Scope) -> None:
        self.fence = fence


@dataclass(frozen=True)
class Context:
    """What lies outside the query. Queries and expressions hold each other, so two of their functions are here too."""

    project: str
    table: Callable[[TableName], Relation]
    function: Callable[[TableName], Routine]
    query: Callable[[exp.Expr, Scope], Relation]
    subquery: Callable[[exp.Expr, Scope], Value]
    common_tables: Mapping[str, Callable[[], Relation]] = field(default_factory=dict)


@dataclass
class Scope:
    """`columns` are those of a star. `ranges` are the items of FROM, and `known` the values of nodes, by their id.

    After GROUP BY, `ungrouped` is the scope before it, and `keys` has its values by their SQL there. No name may be
    looked up beyond a scope that `is_a_fence`.
    """

    context: Context
    rows: Rows
    outer: Scope | None = None
    columns: list[Named] = field(default_factory=list)
    hidden: list[Named] = field(default_factory=list)
    ranges: dict[str, Value] = field(default_factory=dict)
    known: dict[int, Value] = field(default_factory=dict)
    ungrouped: Scope | None = None
    keys: dict[str | exp.Expr, Value] = field(default_factory=dict)
    is_a_fence: bool = False

    def resolve(self, path: Sequence[str]) -> Value:
        if (found := self._start_of(path)) is None:
            raise Untranslatable(f"the name {'.'.join(path)}, which is not in Hive")
        value, rest = found
        for name in rest:
            value = field_of(value, name)
        return value

    def grouped(self, value: Value) -> Value:
        """A value from before GROUP BY, as it is afterwards."""
        if not self.ungrouped:
            return value
        if value.sql not in self.keys:
            raise Untranslatable("a column that GROUP BY does not name in the same words")
        return self.keys[value.sql]

    def _start_of(self, path: Sequence[str]) -> tuple[Value, Sequence[str]] | None:
        if found := (self.ungrouped or self)._own(path):
            value, rest = found
            while self.ungrouped and rest and value.sql not in self.keys:
                value, rest = field_of(value, rest[0]), rest[1:]
            return self.grouped(value), rest
        found = self.outer._start_of(path) if self.outer else None
        if found and self.is_a_fence:
            raise Correlated(self)
        return found

    def _own(self, path: Sequence[str]) -> tuple[Value, Sequence[str]] | None:
        first, two = path[0].lower(), ".".join(path[:2]).lower()
        if pseudo := next((value for name, value in self.hidden if name.lower() == two and len(path) > 1), None):
            return pseudo, path[2:]
        named = (value for name, value in (*self.columns, *self.hidden) if name.lower() == first)
        value = self.ranges.get(first) or next(named, None)
        return (value, path[1:]) if value else None


def field_of(value: Value, name: str) -> Value:
    if found := typed.member_of(value, name):
        return found
    raise Untranslatable(f"the field {name} of {value.type}" + (", which is not in Hive" if value.type.members else ""))


def as_struct(columns: Sequence[Named]) -> Value:
    kind = typed.struct_of([name for name, _ in columns], [value.type for _, value in columns])
    return typed.make_struct(kind, [value for _, value in columns])
