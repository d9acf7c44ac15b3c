"""Builds a FROM clause in steps. Every column in it has a name of its own, so wrapping it changes no reference."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count

from bq2hive.core.model.names import column_names
from bq2hive.core.sql.hiveql import quote
from bq2hive.core.views.refusal import Untranslatable
from bq2hive.core.views.typed import Value

LONGEST_SQL = 1_000_000
_NAME = re.compile(r"`(\w+)`")
_WORTH_A_NAME = 60
_ONE_ROW = "(SELECT 1 AS `bq2hive_one`) `bq2hive_start`"


@dataclass(frozen=True)
class Relation:
    """Named values over `tail`, which starts with FROM. Only a name finds the `hidden` ones."""

    columns: tuple[tuple[str, Value], ...]
    tail: str
    hidden: tuple[tuple[str, Value], ...] = ()
    is_of_values: bool = False
    """SELECT AS STRUCT or AS VALUE: each row is its one column."""


def select(items: Iterable[tuple[str, object]], tail: str, word: str = "SELECT") -> str:
    """`items` are quoted names, each with its expression."""
    lines = [name if str(value) == name else f"{value} AS {name}" for name, value in items]
    if len(sql := word + "\n  " + ",\n  ".join(lines) + f"\n{tail}") > LONGEST_SQL:
        raise Untranslatable(f"a query so large that its HiveQL passes {LONGEST_SQL:,} characters")
    return sql


@dataclass
class Rows:
    """The rows of `source` that pass `where`, with the columns of `layers` added. Related rows share `taken`."""

    zone: str
    hive_version: int
    taken: set[str] = field(default_factory=set)
    source: str = _ONE_ROW
    where: str = ""
    layers: list[dict[str, str]] = field(default_factory=list)
    is_one_item: bool = True
    is_frozen: bool = False
    """Inside an ON, where no column can be added."""
    _names: dict[str, str] = field(default_factory=dict)

    def related(self) -> Rows:
        return Rows(self.zone, self.hive_version, self.taken)

    def new_name(self, wanted: str) -> str:
        stem = column_names([wanted or "value"], {}, in_struct=False)[0][:100]
        name = next(one for one in chain([stem], (f"{stem}_{number}" for number in count(2))) if one not in self.taken)
        self.taken.add(name)
        return quote(name)

    def add(self, sql: str, wanted: str = "step") -> str:
        """A new column, in the first layer that has all that it needs."""
        self.require_room()
        needs = {quote(name) for name in _NAME.findall(sql)}
        depth = max((n + 1 for n, layer in enumerate(self.layers) if not needs.isdisjoint(layer)), default=0)
        self.layers += [{}] * (depth == len(self.layers))
        self.layers[depth][name := self.new_name(wanted)] = sql
        return name

    def require_room(self) -> None:
        if self.is_frozen:
            raise Untranslatable("a subquery in the ON of an outer join, or in the WHERE of a correlated subquery")

    def named(self, value: object) -> str:
        """A column that holds it."""
        if _NAME.fullmatch(sql := str(value)):
            return sql
        if sql not in self._names:
            self._names[sql] = self.add(sql)
        return self._names[sql]

    def short(self, value: object) -> str:
        """For a value that is needed several times."""
        return str(value) if self.is_frozen or len(str(value)) <= _WORTH_A_NAME else self.named(value)

    def fill(self, template: str, *values: object) -> str:
        """Puts the values in place of #0, #1 and so on."""
        used = [int(number) for number in re.findall(r"#(\d)", template)]
        texts = {n: self.short(values[n]) if used.count(n) > 1 else str(values[n]) for n in dict.fromkeys(used)}
        return re.sub(r"#(\d)", lambda found: texts[int(found[1])], template)

    def filter(self, condition: object) -> None:
        self._add_layers()
        self.where = f"{self.where} AND {condition}" if self.where else str(condition)

    def tail(self) -> str:
        self._add_layers()
        return f"FROM {self.source}" + (f"\nWHERE {self.where}" if self.where else "")

    def bracketed(self, query: str) -> str:
        query = "  " + query.replace("\n", "\n  ")
        return f"(\n{query}\n) {self.new_name('q')}"

    def start_from(self, item: str) -> None:
        self.source, self.where, self.is_one_item = item, "", True

    def regroup(self, query: str) -> None:
        """Goes on from a query over these rows that has only some of their columns."""
        self.start_from(self.bracketed(query))
        self._names.clear()

    def as_one_item(self) -> str:
        if (tail := self.tail()) and (self.where or not self.is_one_item):
            self.start_from(self.bracketed(f"SELECT *\n{tail}"))
        return self.source

    def join(self, kind: str, other: str, condition: object = "") -> None:
        self._add_layers()
        left = self.as_one_item() if self.where or "LATERAL VIEW" in self.source.rpartition("\n")[2] else self.source
        self.source, self.is_one_item = f"{left}\n{kind} JOIN {other}{f' ON {condition}' if condition else ''}", False
        self._names.clear()  # an outer join may have made them NULL

    def spread(self, array: str, outer: bool, wanted: str) -> tuple[str, str]:
        """A line for each element. Returns the columns with its position and itself."""
        names = self.new_name("place"), self.new_name(wanted)
        # Always OUTER, which Hive's optimiser leaves alone. In 4.0 it loses a filter that spans a plain lateral view.
        view = f"LATERAL VIEW OUTER posexplode({array}) {self.new_name('q')}"
        self.source, self.is_one_item = f"{self.as_one_item()}\n{view} AS {', '.join(names)}", False
        if not outer:
            self.filter(f"{names[0]} IS NOT NULL")
        return names

    def _add_layers(self) -> None:
        layers, self.layers = self.layers, []
        if len(layers) > 1 and self.hive_version < 4:
            # Its optimiser would spell every step out until HiveServer2 has no memory left, and its vectorised code
            # mixes up the results of nested conditions. Both leave a query with a lateral view alone.
            self.spread("array(0)", outer=True, wanted="once")
        for layer in layers:
            self.start_from(self.bracketed(select(layer.items(), self.tail(), "SELECT *,")))


def over(partition: Sequence[str], order: Sequence[str] = (), frame: str = "") -> str:
    clauses: Mapping[str, Sequence[str]] = {
        "PARTITION BY ": partition,
        "ORDER BY ": order,
        "": [frame] if frame else [],
    }
    return f"OVER ({' '.join(word + ', '.join(items) for word, items in clauses.items() if items)})"
