"""FROM: tables, subqueries, UNNEST and the joins between them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sqlglot import exp

from bq2hive.core.views import rules, syntax, typed
from bq2hive.core.views.expressions import condition, evaluate
from bq2hive.core.views.refusal import Untranslatable
from bq2hive.core.views.rows import Relation, Rows, over, select
from bq2hive.core.views.scope import Scope, as_struct
from bq2hive.core.views.syntax import only
from bq2hive.core.views.typed import INT64, Named, Value


def read_from(first: exp.Expr, joins: Sequence[exp.Join], scope: Scope) -> None:
    """Fills the scope and its rows."""
    if is_an_array(first):
        unnest(first, scope, outer=False)
    else:
        scope.rows.start_from(_attach(first, scope))
    for join in (*(first.args.get("joins") or ()), *joins):
        only(join, "this", "on", "using", "side", "kind")
        (_join_an_array if is_an_array(join.this) else _join)(join, scope)


def is_an_array(item: exp.Expr) -> bool:
    return isinstance(item, exp.Unnest) or (isinstance(item, exp.Table) and syntax.starts_at_a_row(item))


def unnest(item: exp.Expr, scope: Scope, outer: bool) -> str:
    """Returns the column with each element's position, which is NULL on the line that stands for none."""
    only(item, "expressions", "alias", "offset", "offset_base", "this", "db", "catalog", "explode_array")
    is_a_path = isinstance(item, exp.Table)
    array = scope.resolve(syntax.path_of(item) or ()) if is_a_path else evaluate(item.expressions[0], scope)
    alias = syntax.alias_of(item)
    place, element = spread(array, scope.rows, outer, alias)
    _add_value_table(scope, alias, element)
    if offset := item.args.get("offset"):
        scope.columns.append(("offset" if offset is True else offset.name, Value(f"CAST({place} AS bigint)", INT64)))
    return place


def spread(array: Value, rows: Rows, outer: bool, name: str = "element") -> tuple[str, Value]:
    if not array.type.element or array.type.withheld:
        raise Untranslatable(f"UNNEST of {array.type}")
    if array.series:
        length, element_at = array.series
        blanks = rows.fill("if(#0 > 0, split(space(CAST(#0 AS int) - 1), ' '), NULL)", length)
        place = rows.spread(rows.named(blanks), outer, "blank")[0]
        return place, element_at(place)
    place, element = rows.spread(rows.named(array), outer, name or "element")
    return place, typed.held(element, array.type.element)


def as_item(relation: Relation, rows: Rows) -> tuple[str, list[Named], list[Named]]:
    """What can stand in a FROM of these rows, with its columns and its hidden ones."""
    given = [*relation.columns, *relation.hidden]
    named = [(name, Value(rows.new_name(name), value.type)) for name, value in given]
    items = [
        (new.sql, old if old.type != typed.NULL else typed.null(INT64))
        for (_, new), (_, old) in zip(named, given, strict=True)
    ]
    return rows.bracketed(select(items, relation.tail)), named[: len(relation.columns)], named[len(relation.columns) :]


@contextmanager
def frozen(rows: Rows) -> Iterator[None]:
    before, rows.is_frozen = rows.is_frozen, True
    try:
        yield
    finally:
        rows.is_frozen = before


def _attach(item: exp.Expr, scope: Scope) -> str:
    if isinstance(item, exp.Subquery) and not isinstance(item.unnest(), exp.Query):
        inner = Scope(scope.context, scope.rows.related(), scope.outer)
        read_from(item.unnest(), (), inner)
        adopt(scope, inner)
        return inner.rows.as_one_item()
    relation, alias = _relation(item, scope), syntax.alias_of(item)
    sql, columns, hidden = as_item(relation, scope.rows)
    scope.hidden += [*hidden, *((f"{alias}.{name}", value) for name, value in hidden)]
    if relation.is_of_values:
        _add_value_table(scope, alias, columns[0][1])
    else:
        scope.columns += columns
        # A path that is quoted as a whole gives the table no name that could hide a column.
        is_hidden = (
            item.meta.get("quoted_table") and not item.alias and alias.lower() in (n.lower() for n, _ in columns)
        )
        scope.ranges |= {alias.lower(): as_struct(columns)} if alias and not is_hidden else {}
    return sql


def adopt(scope: Scope, inner: Scope) -> None:
    scope.columns += inner.columns
    scope.hidden += inner.hidden
    scope.ranges |= inner.ranges


def _relation(item: exp.Expr, scope: Scope) -> Relation:
    context = scope.context
    if isinstance(item, exp.Subquery):
        only(item, "this", "alias", "joins")
        return context.query(item.this, Scope(context, scope.rows, scope.outer))
    if not isinstance(item, exp.Table) or not (path := syntax.path_of(item)):
        raise Untranslatable(syntax.spelt(item), item)
    only(item, "this", "db", "catalog", "alias", "joins")
    if name := syntax.full_name(".".join(path), context.project):
        try:
            return context.table(name)
        except Untranslatable as refusal:
            raise Untranslatable(refusal.construct, item) from None
    if path[0].lower() not in context.common_tables:
        raise Untranslatable(f"the name {path[0]} in FROM", item)
    return context.common_tables[path[0].lower()]()


def _add_value_table(scope: Scope, alias: str, value: Value) -> None:
    scope.columns += typed.members_of(value) if value.type.members else [(alias, value)]
    scope.ranges |= {alias.lower(): value} if alias else {}


def _join(join: exp.Join, scope: Scope) -> None:
    rows, side, before = scope.rows, join.side, len(scope.columns)
    right = _attach(join.this, scope)
    on, tests = join.args.get("on"), list[Value]()
    is_filter = bool(on and not side and (on.find(exp.Query) or on.find(exp.Unnest)))
    with frozen(rows):
        tests += _using(join, scope, before)
        if on and not is_filter:
            tests.append(condition(on, scope))
    rows.join(f"{side} OUTER" if side else "INNER" if tests else "CROSS", right, " AND ".join(map(str, tests)))
    if on and is_filter:
        rows.filter(condition(on, scope))


def _using(join: exp.Join, scope: Scope, before: int) -> list[Value]:
    """Its columns come first, once."""
    left, right, merged, tests = scope.columns[:before], scope.columns[before:], [], []
    for name in (one.name for one in join.args.get("using") or ()):
        pair = [next((one for one in side if one[0].lower() == name.lower()), None) for side in (left, right)]
        if not (pair[0] and pair[1]):
            raise Untranslatable(f"USING ({name}), which is not in Hive", join)
        left, right = ([one for one in side if one not in pair] for side in (left, right))
        values = [pair[0][1], pair[1][1]]
        tests.append(rules.apply(scope.rows, "=", values))
        kept = rules.apply(scope.rows, "COALESCE", values) if join.side == "FULL" else values[join.side == "RIGHT"]
        merged.append((name, kept))
    scope.columns[:] = [*merged, *left, *right]
    return tests


def _join_an_array(join: exp.Join, scope: Scope) -> None:
    rows, on, before = scope.rows, join.args.get("on"), len(scope.columns)
    if join.side not in ("", "LEFT"):
        raise Untranslatable(f"a {join.side} JOIN with an array", join)
    if not join.side or not (join.args.get("using") or (on and on != exp.true())):
        unnest(join.this, scope, outer=bool(join.side))
        for test in [*_using(join, scope, before), *([condition(on, scope)] if on and not join.side else [])]:
            rows.filter(test)
        return
    only(join, "this", "on", "side", "kind")
    row, inner = row_id(rows), Scope(scope.context, rows, scope)
    place = unnest(join.this, inner, outer=True)
    matches = rows.named(f"coalesce({place} IS NOT NULL AND {condition(join.args['on'], inner)}, FALSE)")
    rows.filter(f"({matches} OR (coalesce({place}, 0) = 0 AND NOT {rows.add(f'max({matches}) {over([row])}')}))")
    scope.columns += [(name, _only_if(matches, value)) for name, value in inner.columns]
    scope.ranges |= {name: _only_if(matches, value) for name, value in inner.ranges.items()}


def row_id(rows: Rows) -> str:
    """Tells a row's lines from those of any other, once it has been spread out."""
    return rows.add("uuid()", "row_id")


def _only_if(test: str, value: Value) -> Value:
    return Value(f"if({test}, {value}, NULL)", value.type)
