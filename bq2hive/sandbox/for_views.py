"""Made-up rows that the loaded views find something in: they hold the views' own literals, and their keys join."""

from __future__ import annotations

import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa
from sqlglot import exp

from bq2hive.core.config.manifest import matches
from bq2hive.core.model.schema import Field, SourceTable, TableName
from bq2hive.core.views import syntax
from bq2hive.core.views.refusal import Untranslatable
from bq2hive.sandbox.bigquery.store import Store

_ROWS_SHAPED = 5000
_SOME_DAY = datetime(2024, 1, 15, tzinfo=UTC)
_STEP: dict[type, int] = {exp.EQ: 0, exp.GTE: 1, exp.GT: 1, exp.LTE: -1, exp.LT: -1}


@dataclass
class Wishes:
    """By a column's lower-case name. A wanted value has the side of it on which to be, as -1, 0 or 1."""

    values: dict[str, list[tuple[str, int]]] = field(default_factory=lambda: defaultdict(list))
    keys: set[str] = field(default_factory=set)
    spellings: dict[str, str] = field(default_factory=dict)
    """The format of a text that is read as a date, or `%j` for one that is read as a number."""


def wishes_by_pattern(store: Store) -> list[tuple[TableName, Wishes]]:
    """For each table or wildcard that a view reads, also through other views."""
    tables = store.all_tables()
    trees = {}
    for version in tables:
        with suppress(Untranslatable):
            trees[version.name] = syntax.parse(version.table.view_sql) if version.table.view_sql else None

    def behind(name: TableName, depth: int = 0) -> Iterator[TableName]:
        yield name
        if (tree := trees.get(name)) and depth < 16:
            for _, inner in syntax.tables_in(tree, name.project):
                yield from behind(inner, depth + 1)

    found = []
    for view in (name for name, tree in trees.items() if tree):
        names = list(dict.fromkeys(behind(view)))
        wishes = _wishes_of([tree for name in names if (tree := trees.get(name))])
        found += [(name, wishes) for name in names]
    return found


def shaped(table: SourceTable, rows: pa.Table, all_wishes: Sequence[tuple[TableName, Wishes]]) -> pa.Table:
    """The views take turns, a row each."""
    name = table.name
    wishes = [one for pattern, one in all_wishes if pattern[:2] == name[:2] and matches(pattern.table, name.table)]
    if not wishes:
        return rows
    chance, records = random.Random(str(name)), rows.slice(0, _ROWS_SHAPED).to_pylist()
    spellings = {column: spelling for one in wishes for column, spelling in one.spellings.items()}
    for number, record in enumerate(records):
        own = wishes[number % len(wishes)]
        _grant(record, table.fields, Wishes(own.values, own.keys, spellings), chance)
    return pa.concat_tables([pa.Table.from_pylist(records, rows.schema), rows.slice(_ROWS_SHAPED)])


def _wishes_of(trees: Sequence[exp.Expr]) -> Wishes:
    wishes, origins = Wishes(), defaultdict[str, set[str]](set)
    nodes = [node for tree in trees for node in tree.walk()]
    for alias in (node for node in nodes if isinstance(node, exp.Alias)):
        origins[alias.alias.lower()] |= set(_names_in(alias.this)[:1])

    def columns(node: exp.Expr) -> set[str]:
        names = set(_names_in(node)[:1])
        return names.union(*(origins[name] for name in names))

    for node in nodes:
        for literal, side in _wanted_by(node):
            for name in columns(node.this):
                wishes.values[name].append((literal, side))
        if (
            isinstance(node, exp.EQ | exp.In)
            and (other := node.expression or node.args.get("query"))
            and _names_in(other)
        ):
            wishes.keys |= columns(node.this) | columns(other)
        elif isinstance(node, exp.Join):
            wishes.keys |= {one for key in node.args.get("using") or () for one in columns(exp.column(key.name))}
        elif isinstance(node, exp.Cast) and node.to.is_type(*exp.DataType.NUMERIC_TYPES):
            wishes.spellings |= dict.fromkeys(columns(node.this), "%j")
        elif (call := syntax.call_in(node)) and re.search(r"(?i)PARSE_(DATE|TIME)", call[0]):
            wishes.spellings |= dict.fromkeys(columns(call[1][1]), call[1][0].name)
    return wishes


def _names_in(node: exp.Expr) -> list[str]:
    return [column.name.lower() for column in node.find_all(exp.Column)]


def _wanted_by(node: exp.Expr) -> Iterator[tuple[str, int]]:
    def text(of: exp.Expr) -> str | None:
        literal = None if of.find(exp.Column) else of.find(exp.Literal, exp.Boolean)
        return ("-" if isinstance(of, exp.Neg) else "") + str(literal.this) if literal else None

    wanted: list[tuple[str | None, int]] = []
    if type(node) in _STEP:
        wanted = [(text(node.expression), _STEP[type(node)])]
    elif isinstance(node, exp.In):
        wanted = [(text(one), 0) for one in node.expressions]
    elif isinstance(node, exp.Between):
        wanted = [(text(node.args["low"]), 1), (text(node.args["high"]), -1)]
    elif isinstance(node, exp.Like) and not node.args.get("negate"):
        wanted = [((text(node.expression) or "").replace("%", "") or None, 0)]
    if not isinstance(node.parent, exp.Not):
        yield from ((literal, side) for literal, side in wanted if literal is not None)


def _grant(record: dict[str, Any], fields: Sequence[Field], wishes: Wishes, chance: random.Random) -> None:
    for one in fields:
        held, name = record[one.name], one.name.lower()
        if one.fields:
            for inner in filter(None, held or () if one.repeated else [held]):
                _grant(inner, one.fields, wishes, chance)
        elif not one.repeated and not one.picoseconds:
            spelling = wishes.spellings.get(name) if one.type == "STRING" else None
            if spelling:
                record[one.name] = (_SOME_DAY + timedelta(chance.randrange(90))).strftime(spelling)
            with suppress(ValueError, ArithmeticError, KeyError):
                if wishes.values.get(name) and chance.random() < 0.9:
                    record[one.name] = _near(one, *chance.choice(wishes.values[name]), chance)
                elif name in wishes.keys and not spelling:
                    is_a_time = one.type.startswith(("DATE", "TIMESTAMP"))
                    record[one.name] = _near(
                        one, f"{'2024-01-0' if is_a_time else ''}{chance.randint(1, 9)}", 0, chance
                    )


def _near(column: Field, literal: str, side: int, chance: random.Random) -> Any:
    step = side * chance.randint(1, 3)
    if column.type in ("DATE", "DATETIME", "TIMESTAMP"):
        is_a_year = re.fullmatch(r"\d{4}", literal)
        moment = (
            datetime(int(literal), chance.randint(1, 12), 15) if is_a_year else datetime.fromisoformat(literal[:19])
        )
        moment += timedelta(days=step, hours=0 if column.type == "DATE" else 12)
        return date(*moment.timetuple()[:3]) if column.type == "DATE" else moment
    if column.type == "NUMERIC" and column.scale == 9:
        return round(Decimal(literal), 9) + step
    kinds: dict[str, Any] = {
        "INT64": lambda: int(Decimal(literal)) + step,
        "FLOAT64": lambda: float(literal) + step * 0.37,
    }
    kinds |= {"STRING": lambda: literal or "some", "BOOL": lambda: literal == "True"}
    return kinds[column.type]()
