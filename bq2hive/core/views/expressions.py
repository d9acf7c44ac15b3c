"""Reads an expression, and hands each operator and call to its rule."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from sqlglot import exp

from bq2hive.core.model.schema import Routine
from bq2hive.core.views import rules, syntax, typed
from bq2hive.core.views.refusal import Untranslatable, line_of
from bq2hive.core.views.rules import formats
from bq2hive.core.views.rules.aggregates import AGGREGATES
from bq2hive.core.views.rules.coercion import coerce, common_type
from bq2hive.core.views.scope import Scope, as_struct, field_of
from bq2hive.core.views.syntax import only
from bq2hive.core.views.typed import BOOL, NULL, PART, Type, Value

_OPERATORS: dict[type[exp.Expr], str] = {
    exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/", exp.Neg: "-", exp.DPipe: "CONCAT",
    exp.EQ: "=", exp.NEQ: "<>", exp.LT: "<", exp.LTE: "<=", exp.GT: ">", exp.GTE: ">=",
    exp.NullSafeEQ: "IS_NOT_DISTINCT_FROM", exp.And: "AND", exp.Or: "OR", exp.Not: "NOT",
    exp.BitwiseAnd: "&", exp.BitwiseOr: "|", exp.BitwiseXor: "^", exp.BitwiseNot: "~",
    exp.BitwiseLeftShift: "<<", exp.BitwiseRightShift: ">>",
    exp.CurrentDate: "CURRENT_DATE", exp.CurrentDatetime: "CURRENT_DATETIME", exp.CurrentTimestamp: "CURRENT_TIMESTAMP",
}  # fmt: skip
# SQLGlot reads these from left to right. GoogleSQL gives them this order, the tightest first.
_BIT_OPERATORS = ((exp.BitwiseLeftShift, exp.BitwiseRightShift), (exp.BitwiseAnd,), (exp.BitwiseXor,), (exp.BitwiseOr,))
_TYPES = {
    "BOOLEAN": "BOOL", "DOUBLE": "FLOAT64", "DECIMAL": "NUMERIC", "BIGDECIMAL": "BIGNUMERIC", "TEXT": "STRING",
    "BINARY": "BYTES", "DATE": "DATE", "TIMESTAMP": "DATETIME", "TIMESTAMPTZ": "TIMESTAMP",
    "TIME": "TIME", "JSON": "JSON",
} | dict.fromkeys(("BIGINT", "INT", "SMALLINT", "TINYINT"), "INT64")  # fmt: skip
_PLACE_OF_THE_PART = {"TRUNC": 1, "DIFF": 2, "DAY": 1}
AGGREGATE_NAMES = frozenset(name for rule in AGGREGATES for name in rule.names)


def evaluate(node: exp.Expr, scope: Scope) -> Value:
    try:
        return scope.known.get(id(node)) or _as_a_key(node, scope) or _evaluate(node, scope)
    except Untranslatable as refusal:
        refusal.line = refusal.line or line_of(node)
        raise


def condition(node: exp.Expr, scope: Scope) -> Value:
    return coerce(scope.rows, evaluate(node, scope), BOOL)


def is_aggregate(node: exp.Expr) -> bool:
    call = syntax.call_in(node)
    return bool(call and call[0].upper().removeprefix("SAFE.") in AGGREGATE_NAMES)


def name_of(node: exp.Expr) -> str:
    """The name that an item of a SELECT or a STRUCT gets."""
    if isinstance(node, exp.Alias | exp.PropertyEQ):
        return node.alias or node.name
    node = node.unnest() if isinstance(node, exp.Paren) else node
    is_named = isinstance(node, exp.Column) or (
        isinstance(node, exp.Dot) and isinstance(node.expression, exp.Identifier)
    )
    return node.name if is_named else ""


def type_of(node: exp.DataType) -> Type:
    if node.is_type("array") and node.expressions:
        return typed.array_of(type_of(node.expressions[0]))
    if node.is_type("struct") and node.expressions:
        members = [(m.name, m.args["kind"]) if isinstance(m, exp.ColumnDef) else ("", m) for m in node.expressions]
        return typed.struct_of([name for name, _ in members], [type_of(kind) for _, kind in members])
    if node.expressions or node.this.name not in _TYPES:
        raise Untranslatable(f"the type {syntax.spelt(node)}")
    return Type(_TYPES[node.this.name])


def _as_a_key(node: exp.Expr, scope: Scope) -> Value | None:
    if not scope.ungrouped or isinstance(node, exp.Column | exp.Literal):
        return None
    if node in scope.keys:
        return scope.keys[node]
    if not any(isinstance(part, exp.Query | exp.Window) or is_aggregate(part) for part in node.walk()):
        with suppress(Untranslatable):
            return scope.keys.get(evaluate(node, scope.ungrouped).sql)
    return None


def _evaluate(node: exp.Expr, scope: Scope) -> Value:
    def apply(name: str, *operands: exp.Expr | None) -> Value:
        return rules.apply(scope.rows, name, _arguments(name, [one for one in operands if one], scope))

    if (literal := _literal(node)) is not None:
        return literal
    if call := syntax.call_in(node):
        return _call(*call, scope)
    if path := syntax.path_of(node):
        return scope.resolve(path)
    if type(node) in _OPERATORS:
        _require_plain_precedence(node)
        return apply(_OPERATORS[type(node)], node.this, node.expression)
    match node:
        case exp.Paren() | exp.Alias():
            return evaluate(node.this, scope)
        case exp.Dot() if isinstance(node.expression, exp.Identifier):
            return field_of(evaluate(node.this, scope), node.name)
        case exp.NullSafeNEQ():
            return rules.apply(scope.rows, "NOT", [apply("IS_NOT_DISTINCT_FROM", node.this, node.expression)])
        case exp.Is() | exp.Like():
            only(node, "this", "expression", "negate")
            if isinstance(node, exp.Like):
                tested = _like(node, scope)
            else:
                is_null = isinstance(node.expression, exp.Null)
                tested = apply("IS_NULL", node.this) if is_null else apply("IS", node.this, node.expression)
            return rules.apply(scope.rows, "NOT", [tested]) if node.args.get("negate") else tested
        case exp.Between():
            only(node, "this", "low", "high")
            return apply("BETWEEN", node.this, node.args["low"], node.args["high"])
        case exp.In() if node.expressions:
            return apply("IN", node.this, *node.expressions)
        case exp.In() | exp.Exists() | exp.Subquery() | exp.Array(expressions=[exp.Query()]):
            return scope.context.subquery(node, scope)
        case exp.Select():  # in a star's REPLACE, SQLGlot drops the brackets
            return scope.context.subquery(exp.Subquery(this=node.copy()), scope)
        case exp.If():
            return apply("IF", node.this, node.args["true"], node.args.get("false"))
        case exp.Case():
            return _case(node, scope)
        case exp.Cast():
            only(node, "this", "to", "safe")
            return _cast(node.this, type_of(node.to), scope)
        case exp.Extract() | exp.DayOfWeek():
            part, source = (node.this, node.expression) if node.expression else (exp.var("DAYOFWEEK"), node.this)
            zoned = isinstance(source, exp.AtTimeZone)
            given = [source.this, source.args["zone"]] if zoned else [source]
            return rules.apply(scope.rows, "EXTRACT", [_part(part), *(evaluate(one, scope) for one in given)])
        case exp.Bracket() if (array := evaluate(node.this, scope)).type.element:
            place = evaluate(node.expressions[0], scope)
            return rules.apply(scope.rows, "ORDINAL" if node.args.get("offset") else "OFFSET", [array, place])
        case exp.Struct() | exp.Tuple():
            items = (one.expression if isinstance(one, exp.PropertyEQ) else one for one in node.expressions)
            return as_struct(
                list(zip(map(name_of, node.expressions), (evaluate(i, scope) for i in items), strict=True))
            )
        case exp.Array():
            elements = _unified([evaluate(one, scope) for one in node.expressions], scope)
            return typed.make_array(elements[0].type if elements else typed.INT64, elements)
    raise Untranslatable(syntax.spelt(node))


def _literal(node: exp.Expr) -> Value | None:
    match node:
        case exp.Null():
            return Value("NULL", NULL)
        case exp.Boolean():
            return typed.constant(bool(node.this))
        case exp.RawString() | exp.Literal(is_string=True):
            return typed.constant(str(node.this))
        case exp.Literal():
            return typed.constant(int(node.this) if node.this.isdigit() else float(node.this))
        case exp.HexString():
            return typed.constant(int(node.this, 16))
        case exp.ByteString() if node.this.isascii():
            return typed.constant(node.this.encode())
    return None


def _require_plain_precedence(node: exp.Expr) -> None:
    def rank(one: exp.Expr) -> int:
        return next((place for place, kinds in enumerate(_BIT_OPERATORS) if isinstance(one, kinds)), -1)

    if 0 <= rank(node) < rank(node.this):
        raise Untranslatable(f"{syntax.spelt(node)}, which needs brackets")


def _part(node: exp.Expr) -> Value:
    call = syntax.call_in(node)
    return Value("", PART, (f"{call[0]}({call[1][0].name})" if call else node.name).upper())


def _arguments(name: str, nodes: Sequence[exp.Expr], scope: Scope) -> list[Value]:
    """An interval is two: its number and its part."""
    values, of_a_time = [], name.upper().removeprefix("SAFE.").startswith(("DATE", "TIME", "LAST_"))
    for place, node in enumerate(nodes):
        if isinstance(node, exp.Interval) and isinstance(node.unit, exp.Var):
            is_number = node.this.is_string and node.this.name.lstrip("-").isdigit()
            values += [
                typed.constant(int(node.this.name)) if is_number else evaluate(node.this, scope),
                _part(node.unit),
            ]
        elif of_a_time and place == _PLACE_OF_THE_PART.get(name.upper().rpartition("_")[2]):
            values.append(_part(node))
        else:
            values.append(evaluate(node, scope))
    return values


def _call(name: str, nodes: Sequence[exp.Expr], scope: Scope) -> Value:
    if own := syntax.own_function(name, scope.context.project):
        return _inlined(scope.context.function(own), [evaluate(node, scope) for node in nodes], scope)
    if name.upper() == "ERROR":
        return Value("NULL", NULL, fails=True)
    if not rules.is_known(name):
        raise Untranslatable(f"the function {name.upper()}")
    return rules.apply(scope.rows, name, _arguments(name, nodes, scope))


def _inlined(routine: Routine, arguments: Sequence[Value], scope: Scope) -> Value:
    if not routine.is_sql:
        raise Untranslatable(f"the function {routine.name}, which is not a scalar function in SQL")
    inside = Scope(replace(scope.context, project=routine.name.project, common_tables={}), scope.rows)
    try:
        for (name, kind), argument in zip(routine.parameters, arguments, strict=True):
            value = coerce(scope.rows, argument, _type_spelt(kind)) if kind else argument
            is_plain = value.constant is None and value.items is None and not value.series and value.type != NULL
            inside.columns.append((name, replace(value, sql=scope.rows.short(value)) if is_plain else value))
        result = evaluate(syntax.parse(f"({routine.body}\n)"), inside)
        return coerce(scope.rows, result, _type_spelt(routine.returns)) if routine.returns else result
    except Untranslatable as refusal:
        refusal.line, refusal.inside = None, refusal.inside or str(routine.name)
        raise


def _type_spelt(text: str) -> Type:
    return type_of(exp.DataType.build(text, dialect="bigquery"))


def _like(node: exp.Like, scope: Scope) -> Value:
    text, several = evaluate(node.this, scope), isinstance(node.expression, exp.Any | exp.All)
    if several and (node.args.get("negate") or not isinstance(node.expression.this, exp.Tuple | exp.Paren)):
        raise Untranslatable(syntax.spelt(node))
    patterns = (node.expression.this.expressions or [node.expression.this]) if several else [node.expression]
    tests = (rules.apply(scope.rows, "LIKE", [text, evaluate(pattern, scope)]).sql for pattern in patterns)
    return Value(f"({(' AND ' if isinstance(node.expression, exp.All) else ' OR ').join(tests)})", BOOL)


def _case(node: exp.Case, scope: Scope) -> Value:
    branches = node.args["ifs"]
    if node.this:
        subject = evaluate(node.this, scope)
        subject = (
            subject
            if subject.items or subject.constant is not None
            else replace(subject, sql=scope.rows.short(subject))
        )
        tests = [rules.apply(scope.rows, "=", [subject, evaluate(branch.this, scope)]) for branch in branches]
    else:
        tests = [condition(branch.this, scope) for branch in branches]
    nodes = [*(branch.args["true"] for branch in branches), node.args.get("default") or exp.Null()]
    *results, otherwise = _unified([evaluate(one, scope) for one in nodes], scope)
    whens = " ".join(f"WHEN {test} THEN {result}" for test, result in zip(tests, results, strict=True))
    return Value(f"(CASE {whens} ELSE {otherwise} END)", otherwise.type)


def _cast(node: exp.Expr, wanted: Type, scope: Scope) -> Value:
    if isinstance(node, exp.Array) and wanted.element and not node.find(exp.Query):
        return typed.make_array(wanted.element, [_cast(one, wanted.element, scope) for one in node.expressions])
    return formats.cast(scope.rows, evaluate(node, scope), wanted)


def _unified(values: Sequence[Value], scope: Scope) -> list[Value]:
    if not (kind := common_type(values)):
        raise Untranslatable(f"a mix of {' and '.join(dict.fromkeys(str(value.type) for value in values))}")
    return [coerce(scope.rows, value, kind) for value in values]
