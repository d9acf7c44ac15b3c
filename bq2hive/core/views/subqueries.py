"""A subquery in an expression: scalar, ARRAY, EXISTS or IN.

One that stands alone is joined to the rows. Hive has no way to run one for each row, so for any other the row is
spread out into the subquery's lines, windows compute the answer over those, and one line is kept.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sqlglot import exp

from bq2hive.core.views import grouping, joins, queries, rules, syntax, typed
from bq2hive.core.views.expressions import condition, evaluate
from bq2hive.core.views.refusal import Untranslatable
from bq2hive.core.views.rows import Relation, Rows, over
from bq2hive.core.views.rules.aggregates import Group
from bq2hive.core.views.rules.coercion import coerce, common_type
from bq2hive.core.views.rules.logic import as_key
from bq2hive.core.views.scope import Correlated, Scope, as_struct
from bq2hive.core.views.syntax import only
from bq2hive.core.views.typed import BOOL, Named, Value

_FOR_EACH_ROW = ("expressions", "kind", "from_", "joins", "where", "order", "limit", "distinct")


def subquery(node: exp.Expr, scope: Scope) -> Value:
    tested = evaluate(node.this, scope) if isinstance(node, exp.In) else None
    if tested and (array := node.args.get("unnest")):
        return _is_in_an_array(node, tested, evaluate(array.expressions[0], scope), scope.rows)
    query = node.args["query"] if tested else node.expressions[0] if isinstance(node, exp.Array) else node.this
    while isinstance(query, exp.Subquery) and not query.args.get("limit"):
        query = query.this
    if isinstance(node, exp.Subquery) and _is_one_row(query):
        return _value_of(query, queries.values_of(list(queries.items_of(query, scope)), scope))
    try:
        relation = queries.query(query, Scope(scope.context, scope.rows, scope))
    except Correlated as correlated:
        if not _is_about(correlated, scope):
            raise
        return _for_each_row(node, query, tested, scope)
    return _joined(node, relation, tested, scope.rows)


def _is_about(correlated: Correlated, scope: Scope) -> bool:
    """Whether it was raised by the subquery's own fence, and not by one further out."""
    fence = correlated.fence.outer
    while fence and fence is not scope:
        fence = fence.outer
    return fence is scope


def _is_one_row(query: exp.Expr) -> bool:
    clauses = {name for name, clause in query.args.items() if clause}
    has_no_rows_to_read = isinstance(query, exp.Select) and clauses <= {"expressions", "kind"}
    return has_no_rows_to_read and not (
        grouping.aggregates_in(query.expressions) or grouping.windows_in(query.expressions)
    )


def _value_of(query: exp.Expr, columns: list[Named]) -> Value:
    return as_struct(columns) if query.args.get("kind") == "STRUCT" else columns[0][1]


def _answer(node: exp.Expr, group: Group, value: Value, tested: Value | None) -> Value:
    """`value` is that of each line."""
    if isinstance(node, exp.Exists):
        return Value(f"({group.of('count', 1)} > 0)", BOOL)
    if tested:
        equal = group.before.short(rules.apply(group.before, "=", [tested, value]))
        best = group.of("max", f"CASE WHEN {equal} THEN 2 WHEN {equal} IS NULL THEN 1 ELSE 0 END")
        return Value(f"if({best} = 1, NULL, coalesce({best} = 2, FALSE))", BOOL)
    value = coerce(group.before, value, common_type([value]) or value.type)
    if isinstance(node, exp.Array):
        return Value(group.collect(value), typed.array_of(value.type))
    return Value(f"if({group.of('count', 1)} = 1, {group.of('max', value)}, NULL)", value.type)


def _joined(node: exp.Expr, relation: Relation, tested: Value | None, rows: Rows) -> Value:
    def lines() -> tuple[Rows, Value, list[Named]]:
        inner = rows.related()
        item, columns, hidden = joins.as_item(relation, inner)
        inner.start_from(item)
        return inner, columns[0][1], hidden

    def summary(answer: exp.Expr | None) -> list[Value]:
        (inner, value, hidden), found = lines(), list[Value]()

        def compute_all(group: Group) -> None:
            if answer:
                found.append(_answer(answer, replace(group, order=[place.sql for _, place in hidden]), value, None))
            else:
                found.extend(Value(group.of("count", one), typed.INT64) for one in (1, value))

        rows.join("CROSS", grouping.summarised(inner, (), compute_all).as_one_item())
        return found

    rows.require_room()
    if not tested:
        return summary(node)[0]
    inner, value, _ = lines()
    if not (kind := common_type([tested, value])):
        raise Untranslatable(f"a mix of {tested.type} and {value.type}")
    key, mark = inner.named(as_key(coerce(inner, value, kind))), inner.add("1", "found")
    tested = Value(rows.short(coerce(rows, tested, kind)), kind)
    with joins.frozen(rows):
        equal = rules.apply(rows, "=", [tested, Value(key, kind)])
    marks: list[str] = []
    distinct = grouping.summarised(inner, [key], lambda group: marks.append(group.of("max", mark)))
    rows.join("LEFT OUTER", distinct.as_one_item(), equal)
    if _may_be_false_for_null(node):
        return Value(f"({marks[0]} IS NOT NULL)", BOOL)
    count, not_null = summary(None)
    unknown = f"{count} > 0 AND ({tested} IS NULL OR {not_null} < {count})"
    return Value(f"(CASE WHEN {marks[0]} IS NOT NULL THEN TRUE WHEN {unknown} THEN NULL ELSE FALSE END)", BOOL)


def _may_be_false_for_null(node: exp.Expr) -> bool:
    while isinstance(node.parent, exp.And | exp.Or | exp.Paren):
        node = node.parent
    return isinstance(node.parent, exp.Where | exp.Having | exp.Qualify)


def _is_in_an_array(node: exp.Expr, tested: Value, array: Value, rows: Rows) -> Value:
    if array.items is not None:
        return rules.apply(rows, "IN", [tested, *array.items]) if array.items else typed.constant(False)
    if (
        _may_be_false_for_null(node)
        and array.type.element == tested.type
        and tested.type in (typed.STRING, typed.INT64)
        and not array.series
    ):
        return Value(f"array_contains({array}, {tested})", BOOL)
    row = joins.row_id(rows)
    place, element = joins.spread(array, rows, outer=True)
    answer = _answer(node, _lines_of(row, rows).where(f"({place} IS NOT NULL)"), element, tested)
    return _on_one_line(answer, row, rows)


def _for_each_row(node: exp.Expr, query: exp.Expr, tested: Value | None, around: Scope) -> Value:
    if not isinstance(query, exp.Select) or grouping.windows_in(query.expressions):
        raise Untranslatable("a set operation or a window in a correlated subquery")
    for clause in (clause for name, clause in query.args.items() if clause and name not in _FOR_EACH_ROW):
        raise Untranslatable(
            f"{syntax.spelt(clause[0] if isinstance(clause, list) else clause)} in a correlated subquery"
        )
    rows, scope = around.rows, Scope(around.context, around.rows, around)
    row = joins.row_id(rows)
    group = _spread_out(query, scope, _lines_of(row, rows))
    items = list(queries.items_of(query, scope))
    order = queries.with_aliases(query.args.get("order"), items, scope)
    if calls := grouping.aggregates_in(item for _, item in items if isinstance(item, exp.Expr)):
        scope.known |= {id(call): grouping.aggregate(call, scope, group) for call in calls}
        value = _value_of(query, queries.values_of(items, scope))
        if isinstance(node, exp.Array | exp.Exists):
            value = typed.make_array(value.type, [value]) if isinstance(node, exp.Array) else typed.constant(True)
        return _on_one_line(rules.apply(rows, "=", [tested, value]) if tested else value, row, rows)
    value = _value_of(query, queries.values_of(items, scope))
    if query.args.get("distinct"):
        group = group.distinct(value)
    group = replace(group, order=[*grouping.order_of(order, scope), *group.order])
    if limit := query.args.get("limit"):
        group = group.first(grouping.whole_number(limit.expression))
    return _on_one_line(_answer(node, group, value, tested), row, rows)


def _spread_out(query: exp.Select, scope: Scope, group: Group) -> Group:
    """Gives each row the lines of the subquery's FROM, and returns those that pass its WHERE."""
    source, others, where = query.args.get("from_"), query.args.get("joins") or (), query.args.get("where")
    if source and isinstance(source.this, exp.Subquery) and _is_one_row(source.this.this) and not others:
        scope.columns += queries.values_of(list(queries.items_of(source.this.this, scope)), scope)
        scope.ranges[source.this.alias.lower()] = as_struct(scope.columns)
    elif source and joins.is_an_array(source.this):
        for item in (source, *others):
            only(item, "this", "kind")
            if not joins.is_an_array(item.this):
                raise Untranslatable("a join of an array with a table in a correlated subquery")
            place = joins.unnest(item.this, scope, outer=True)
            group = replace(group.where(f"({place} IS NOT NULL)"), order=[*group.order, place])
    elif source:
        return group.where(_join_a_table(source.this, others, where, scope))
    return group.where(str(condition(where.this, scope))) if where else group


def _join_a_table(first: exp.Expr, others: Sequence[exp.Join], where: exp.Expr | None, scope: Scope) -> str:
    inner_rows = scope.rows.related()
    inner = Scope(scope.context, inner_rows, fence := Scope(scope.context, inner_rows, scope, is_a_fence=True))
    try:
        joins.read_from(first, others, inner)
    except Correlated:
        raise Untranslatable("a correlated subquery whose FROM reads the outer row") from None
    mark = fence.rows.add("1", "found")
    joins.adopt(scope, inner)
    with joins.frozen(scope.rows):
        on = condition(where.this, scope) if where else "TRUE"
    scope.rows.join("LEFT OUTER", inner_rows.as_one_item(), on)
    return f"({mark} IS NOT NULL)"


def _lines_of(row: str, rows: Rows) -> Group:
    return grouping.in_windows(rows, [row], over([row]))


def _on_one_line(answer: Value, row: str, rows: Rows) -> Value:
    rows.filter(f"{rows.add(f'row_number() {over([row])}', 'line')} = 1")
    return Value(answer.sql, answer.type)
