"""SELECT and the set operations, clause by clause in the order in which GoogleSQL evaluates them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from sqlglot import exp

from bq2hive.core.views import grouping, joins, syntax, typed
from bq2hive.core.views.expressions import condition, evaluate, is_aggregate, name_of
from bq2hive.core.views.refusal import Untranslatable, line_of
from bq2hive.core.views.rows import Relation, Rows, over, select
from bq2hive.core.views.rules.coercion import coerce, common_type
from bq2hive.core.views.rules.logic import as_key
from bq2hive.core.views.scope import Context, Scope, as_struct
from bq2hive.core.views.syntax import only
from bq2hive.core.views.typed import INT64, Named, Value

Item = tuple[str, exp.Expr | Value]
PLACE = "bq2hive_place"
"""The hidden column with each row's place, in a query of which an array is made."""
_AT_THE_END = ("with_", "order", "limit", "offset")
_OF_A_SELECT = ("expressions", "kind", "from_", "joins", "where", "group", "having", "qualify", "windows", "distinct")


def query(node: exp.Expr, around: Scope) -> Relation:
    """It gets rows of its own, so it may not read those `around` it."""
    try:
        if isinstance(node, exp.Paren):
            return query(node.this, around)
        rows = Rows(around.rows.zone, around.rows.hive_version)
        fence = Scope(_with_common_tables(node, around), rows, around, is_a_fence=True)
        scope = Scope(fence.context, rows, fence)
        if isinstance(node, exp.Select):
            return _select(node, scope)
        return _of_a_relation(
            node, _set_operation(node, fence) if isinstance(node, exp.SetOperation) else _inner(node, fence), scope
        )
    except Untranslatable as refusal:
        refusal.line = refusal.line or line_of(node)
        raise


def items_of(node: exp.Expr, scope: Scope) -> Iterator[Item]:
    """With each star spelt out."""
    for item in node.expressions:
        star = item if isinstance(item, exp.Star) else item.this if isinstance(item, exp.Column) else item.expression
        if not (isinstance(item, exp.Star | exp.Column | exp.Dot) and isinstance(star, exp.Star)):
            yield name_of(item), item.unalias()
            continue
        only(star, "except_", "replace")
        columns = scope.columns if item is star else typed.members_of(_before_the_star(item, scope))
        left_out = {column.name.lower() for column in star.args.get("except_") or ()}
        replaced = {one.alias.lower(): one.this for one in star.args.get("replace") or ()}
        yield from (
            (name, replaced.get(name.lower(), value)) for name, value in columns if name.lower() not in left_out
        )


def values_of(items: Sequence[Item], scope: Scope) -> list[Named]:
    return [(name, scope.grouped(one) if isinstance(one, Value) else evaluate(one, scope)) for name, one in items]


def with_aliases(clause: exp.Expr | None, items: Sequence[Item], scope: Scope) -> exp.Expr | None:
    """A copy in which the names and numbers of the SELECT's items are those items."""

    def item_for(node: exp.Expr) -> exp.Expr | Value | None:
        if (
            node.is_int
            and isinstance(node.parent, exp.Group | exp.Ordered)
            and not node.find_ancestor(exp.Window, exp.Anonymous)
        ):
            return items[int(node.name) - 1][1]
        if not isinstance(node, exp.Column) or node.table:
            return None
        is_a_column = any(name.lower() == node.name.lower() for name, _ in scope.columns)
        if is_a_column and any(map(is_aggregate, _ancestors(node))):
            return None
        return next((item for name, item in items if name.lower() == node.name.lower()), None)

    def replaced(node: exp.Expr) -> exp.Expr:
        if node.find_ancestor(exp.Query) or (item := item_for(node)) is None:
            return node
        if isinstance(item, exp.Expr):
            return item.copy() if item != node else node
        scope.hidden.append((name := f"bq2hive_item_{len(scope.hidden)}", item))
        return exp.column(name)

    return clause.transform(replaced) if clause else None


def _ancestors(node: exp.Expr) -> Iterator[exp.Expr]:
    while node.parent:
        yield (node := node.parent)


def _before_the_star(item: exp.Expr, scope: Scope) -> Value:
    value = (
        scope.resolve([part.name for part in item.parts[:-1]])
        if isinstance(item, exp.Column)
        else evaluate(item.this, scope)
    )
    if not value.type.members:
        raise Untranslatable(f"the star of {value.type}", item)
    return value if value.items else Value(scope.rows.short(value), value.type)


def _with_common_tables(node: exp.Expr, around: Scope) -> Context:
    context, clause = around.context, node.args.get("with_")
    if clause and clause.args.get("recursive"):
        raise Untranslatable("WITH RECURSIVE", clause)
    for table in clause.expressions if clause else ():
        made: Callable[[], Relation] = cache(partial(query, table.this, Scope(context, around.rows, around)))
        context = replace(context, common_tables={**context.common_tables, table.alias.lower(): made})
    return context


def _select(node: exp.Select, scope: Scope) -> Relation:
    only(node, *_OF_A_SELECT, *_AT_THE_END)
    if source := node.args.get("from_"):
        joins.read_from(source.this, node.args.get("joins") or (), scope)
    if where := node.args.get("where"):
        scope.rows.filter(condition(where.this, scope))
    items = list(items_of(node, scope))
    group, having, qualify, order = (
        with_aliases(node.args.get(n), items, scope) for n in ("group", "having", "qualify", "order")
    )
    named = {one.name.lower(): one for one in node.args.get("windows") or ()}
    later = [
        one for one in (*(item for _, item in items), qualify, order, *named.values()) if isinstance(one, exp.Expr)
    ]
    if (calls := grouping.aggregates_in([*later, *filter(None, [having])])) or group:
        scope = grouping.grouped(scope, _keys(group, items), calls)
    if having:
        scope.rows.filter(condition(having.this, scope))
    scope.known |= {id(one): grouping.window(one, scope, named) for one in grouping.windows_in(later)}
    if qualify:
        scope.rows.filter(condition(qualify.this, scope))
    columns = values_of(items, scope)
    terms = (
        [(term, evaluate(term.this, scope)) for term in order.expressions] if order and _needs_its_order(node) else []
    )
    if node.args.get("distinct"):
        only(node.args["distinct"])
        columns, terms = _distinct(scope.rows, columns, terms)
    if node.args.get("kind") == "STRUCT":
        columns = [("", as_struct(columns))]
    return _limited(node, scope.rows, columns, terms, is_of_values=bool(node.args.get("kind")))


def _keys(group: exp.Expr | None, items: Sequence[Item]) -> list[exp.Expr | Value]:
    if not group:
        return []
    only(group, "expressions", "all")
    if not group.args.get("all"):
        return list(group.expressions)
    plain = (
        item
        for _, item in items
        if isinstance(item, Value) or not (grouping.aggregates_in([item]) or grouping.windows_in([item]))
    )
    return [item for item in plain if isinstance(item, Value) or item.find(exp.Column)]


Terms = Sequence[tuple[exp.Expr, Value]]


def _distinct(rows: Rows, columns: Sequence[Named], terms: Terms) -> tuple[list[Named], list[tuple[exp.Expr, Value]]]:
    values = [value for _, value in (*columns, *terms)]
    kept = {
        value.sql: Value(rows.named(as_key(coerce(rows, value, value.type))), value.type)
        for value in values
        if value.type != typed.NULL
    }
    rows.regroup(
        select({one.sql: one for one in kept.values()}.items() or [("`one`", 1)], rows.tail(), "SELECT DISTINCT")
    )
    return [(name, kept.get(value.sql, value)) for name, value in columns], [
        (term, kept[value.sql]) for term, value in terms
    ]


def _needs_its_order(node: exp.Expr) -> bool:
    """A view's rows have none, in BigQuery as in Hive."""
    return bool(node.args.get("limit")) or isinstance(node.parent, exp.Array)


def _limited(node: exp.Expr, rows: Rows, columns: Sequence[Named], terms: Terms, is_of_values: bool) -> Relation:
    keys, hidden = [key for term, value in terms for key in grouping.keys_for(term, value, rows)], list[Named]()
    if limit := node.args.get("limit"):
        counts = [grouping.whole_number(one.expression) for one in (node.args.get("offset"), limit) if one]
        order = f"\nORDER BY {', '.join(keys)}" if keys else ""
        rows.start_from(rows.bracketed(f"SELECT *\n{rows.tail()}{order}\nLIMIT {', '.join(map(str, counts))}"))
    if keys and isinstance(node.parent, exp.Array):
        hidden.append((PLACE, Value(rows.add(f"row_number() {over((), keys)}"), INT64)))
    return Relation(tuple(columns), rows.tail(), tuple(hidden), is_of_values=is_of_values)


def _inner(node: exp.Expr, scope: Scope) -> Relation:
    if not isinstance(node, exp.Subquery):
        raise Untranslatable(syntax.spelt(node))
    only(node, "this", *_AT_THE_END)
    return query(node.this, scope)


def _of_a_relation(node: exp.Expr, relation: Relation, scope: Scope) -> Relation:
    """Applies an ORDER BY and a LIMIT that stand outside it."""
    if not _needs_its_order(node):
        return relation
    item, scope.columns, _ = joins.as_item(relation, scope.rows)
    scope.rows.start_from(item)
    columns = list(scope.columns)
    order = with_aliases(node.args.get("order"), columns, scope)
    terms = [(term, evaluate(term.this, scope)) for term in order.expressions] if order else []
    return _limited(node, scope.rows, columns, terms, relation.is_of_values)


def _set_operation(node: exp.SetOperation, scope: Scope) -> Relation:
    branches, rows = [query(branch, scope) for branch in _branches(node)], scope.rows.related()
    rows.taken = set()
    if len({len(branch.columns) for branch in branches}) > 1:
        raise Untranslatable("a set operation over tables that have other columns in Hive")
    columns = []
    for column in zip(*(branch.columns for branch in branches), strict=True):
        if not (kind := common_type([value for _, value in column])):
            raise Untranslatable(f"a mix of {' and '.join(dict.fromkeys(str(value.type) for _, value in column))}")
        columns.append((column[0][0], Value(rows.new_name(column[0][0]), kind)))
    side, selects = rows.new_name("side"), []
    for number, branch in enumerate(branches):
        with joins.frozen(rows):
            items = [
                (new.sql, str(coerce(rows, old, new.type)))
                for (_, new), (_, old) in zip(columns, branch.columns, strict=True)
            ]
        selects.append(select(items if isinstance(node, exp.Union) else [*items, (side, str(number))], branch.tail))
    rows.start_from(rows.bracketed("\nUNION ALL\n".join(selects)))
    if not isinstance(node, exp.Union):
        keys, counts = [rows.named(as_key(value)) for _, value in columns], list[str]()
        # Hive 3.1 loses a column of count(DISTINCT) beside a constant key, so each side is looked for by itself.
        calls = [f"max(if({side} = {number}, 1, 0))" for number in range(len(branches))]
        rows = grouping.summarised(rows, keys, lambda group: counts.extend(map(group.compute, calls)))
        in_the_others = int(isinstance(node, exp.Intersect))
        rows.filter(" AND ".join([f"{counts[0]} = 1", *(f"{count} = {in_the_others}" for count in counts[1:])]))
        columns = [(name, Value(key, value.type)) for (name, value), key in zip(columns, keys, strict=True)]
    elif node.args.get("distinct"):
        columns = _distinct(rows, columns, ())[0]
    return Relation(tuple(columns), rows.tail(), is_of_values=branches[0].is_of_values)


def _branches(node: exp.SetOperation) -> list[exp.Expr]:
    """GoogleSQL allows no chain of different operations."""
    only(node, "this", "expression", "distinct", *_AT_THE_END)
    return [*(_branches(node.this) if type(node.this) is type(node) else [node.this]), node.expression]
