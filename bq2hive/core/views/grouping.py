"""GROUP BY, aggregates and windows. Each is computed in a step of its own, before the expressions that use it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from sqlglot import exp

from bq2hive.core.views import syntax, typed
from bq2hive.core.views.expressions import evaluate, is_aggregate
from bq2hive.core.views.refusal import Untranslatable, line_of
from bq2hive.core.views.rows import Rows, over, select
from bq2hive.core.views.rules.aggregates import AGGREGATES, WINDOW_FUNCTIONS, Group
from bq2hive.core.views.rules.coercion import is_null
from bq2hive.core.views.rules.logic import as_key, sort_keys
from bq2hive.core.views.rules.rule import apply_one_of
from bq2hive.core.views.scope import Scope
from bq2hive.core.views.syntax import only
from bq2hive.core.views.typed import Value

_MODIFIERS = (exp.Limit, exp.Order, exp.IgnoreNulls, exp.RespectNulls, exp.HavingMax)


def aggregates_in(nodes: Iterable[exp.Expr]) -> list[exp.Expr]:
    """Those of this query, and not of its windows or subqueries."""
    return _outermost(
        nodes, lambda node: is_aggregate(node) and not (isinstance(node.parent, exp.Window) and node.arg_key == "this")
    )


def windows_in(nodes: Iterable[exp.Expr]) -> list[exp.Expr]:
    return _outermost(nodes, lambda node: isinstance(node, exp.Window) and bool(node.args.get("over")))


def order_of(order: exp.Expr | None, scope: Scope) -> list[str]:
    terms = order.expressions if order else ()
    return [key for term in terms for key in keys_for(term, evaluate(term.this, scope), scope.rows)]


def keys_for(term: exp.Expr, value: Value, rows: Rows) -> list[str]:
    return sort_keys(rows, value, bool(term.args.get("desc")), bool(term.args.get("nulls_first")))


def summarised(rows: Rows, keys: Sequence[str], compute_all: Callable[[Group], None]) -> Rows:
    """One row for each of the `keys`, which are columns, with whatever `compute_all` has its group compute."""
    after, computed = rows.related(), dict[str, str]()

    def compute(call: str) -> str:
        return computed.get(call) or computed.setdefault(call, rows.new_name(call.partition("(")[0]))

    compute_all(Group(rows, after, keys, compute))
    items = [*((key, key) for key in keys), *((name, call) for call, name in computed.items())]
    after.start_from(rows.bracketed(select(items, rows.tail() + (f"\nGROUP BY {', '.join(keys)}" if keys else ""))))
    return after


def grouped(scope: Scope, by: Sequence[exp.Expr | Value], calls: Sequence[exp.Expr]) -> Scope:
    keys, known = dict[str | exp.Expr, Value](), dict[int, Value]()
    for one in by:
        value = one if isinstance(one, Value) else evaluate(one, scope)
        keys[value.sql] = Value(scope.rows.named(as_key(value)), value.type, value.constant)
        keys |= {} if isinstance(one, Value) else {one.unalias(): keys[value.sql]}

    def compute_all(group: Group) -> None:
        known.update({id(call): aggregate(call, scope, group) for call in calls})

    after = summarised(scope.rows, list(dict.fromkeys(key.sql for key in keys.values())), compute_all)
    return Scope(scope.context, after, scope.outer, known=known, ungrouped=scope, keys=keys)


def in_windows(rows: Rows, partition: Sequence[str], clause: str, is_moving: bool = False) -> Group:
    computed = dict[str, str]()

    def compute(call: str) -> str:
        return computed.get(call) or computed.setdefault(call, rows.add(f"{call} {clause}", call.partition("(")[0]))

    return Group(rows, rows, partition, compute, is_moving=is_moving)


def window(node: exp.Expr, scope: Scope, named: Mapping[str, exp.Expr]) -> Value:
    clauses, base = dict(node.args), node
    while base.args.get("alias"):
        base = named[base.args["alias"].name.lower()]
        clauses = base.args | {name: clause for name, clause in clauses.items() if clause}
    partition = [scope.rows.named(as_key(evaluate(key, scope))) for key in clauses.get("partition_by") or ()]
    order, frame = order_of(clauses.get("order"), scope), _frame(clauses.get("spec"))
    if frame.startswith("RANGE") and any(character.isdigit() for character in frame) and len(order) > 1:
        raise Untranslatable("a RANGE of FLOAT64 values", node)
    return aggregate(
        node.this, scope, in_windows(scope.rows, partition, over(partition, order, frame), bool(order or frame))
    )


def aggregate(node: exp.Expr, scope: Scope, group: Group) -> Value:
    try:
        return _aggregate(node, scope, group)
    except Untranslatable as refusal:
        refusal.line = refusal.line or line_of(node)
        raise


def _aggregate(node: exp.Expr, scope: Scope, group: Group) -> Value:
    if not (call := syntax.call_in(node)):
        raise Untranslatable(syntax.spelt(node))
    name, nodes, modifiers = call[0].upper().removeprefix("SAFE."), list(call[1]), dict[type, exp.Expr]()
    while nodes and isinstance(nodes[-1], _MODIFIERS):
        modifiers[type(nodes[-1])], nodes[-1] = nodes[-1], nodes[-1].this
    if is_distinct := bool(nodes and isinstance(nodes[0], exp.Distinct)):
        nodes = [*nodes[0].expressions, *nodes[1:]]
    if having := modifiers.get(exp.HavingMax):
        name, nodes = (
            f"{name} HAVING".replace("ANY_VALUE HAVING", "MAX_BY" if having.args["max"] else "MIN_BY"),
            [*nodes, having.expression],
        )
    values = [evaluate(one, scope) for one in nodes if not isinstance(one, exp.Star)]
    if name == "COUNT" and is_distinct and group.before is not group.after and not values[0].type.members:
        return Value(group.compute(f"count(DISTINCT {as_key(values[0])})"), typed.INT64)
    if name.endswith("_VALUE") and exp.IgnoreNulls in modifiers:
        name += "_IGNORE_NULLS"
    elif name == "STRING_AGG" or (exp.IgnoreNulls in modifiers and name == "ARRAY_AGG"):
        group = group.where(f"(NOT {is_null(scope.rows, values[0])})")
    elif exp.RespectNulls in modifiers and name.startswith("PERCENTILE"):
        raise Untranslatable(f"{name} with RESPECT NULLS")
    if is_distinct:
        group = group.distinct(values[0])
    if exp.Order in modifiers:
        group = replace(group, order=order_of(modifiers[exp.Order], scope))
    if exp.Limit in modifiers:
        group = group.first(whole_number(modifiers[exp.Limit].expression))
    return apply_one_of(
        [rule for rule in (*AGGREGATES, *WINDOW_FUNCTIONS) if name in rule.names], scope.rows, name, values, group
    )


def whole_number(node: exp.Expr) -> int:
    if not node.is_int:
        raise Untranslatable(f"{syntax.spelt(node)} in place of a number", node)
    return int(node.to_py())


def _frame(spec: exp.Expr | None) -> str:
    if not spec:
        return ""
    only(spec, "kind", "start", "start_side", "end", "end_side")

    def bound(name: str) -> str:
        where = spec.args.get(name) or "CURRENT ROW"
        where = where if isinstance(where, str) else whole_number(where)
        return f"{where} {spec.args.get(f'{name}_side') or ''}".strip().upper() if where else "CURRENT ROW"

    return f"{spec.args['kind'].upper()} BETWEEN {bound('start')} AND {bound('end')}"


def _outermost(nodes: Iterable[exp.Expr], is_wanted: Callable[[exp.Expr], bool]) -> list[exp.Expr]:
    def search(node: exp.Expr) -> Iterator[exp.Expr]:
        if is_wanted(node):
            yield node
        elif not isinstance(node, exp.Query):
            for child in node.iter_expressions():
                yield from search(child)

    return [found for node in nodes for found in search(node)]
