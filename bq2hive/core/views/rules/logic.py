"""Comparisons, conditions and arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from bq2hive.core.sql.hiveql import any_of
from bq2hive.core.values.masking import HASH
from bq2hive.core.views import typed
from bq2hive.core.views.refusal import Untranslatable
from bq2hive.core.views.rows import Rows
from bq2hive.core.views.rules.coercion import is_null
from bq2hive.core.views.rules.rule import Rule
from bq2hive.core.views.typed import FLOAT64, Type, Value

_ORDERED = ("BOOL", "INT64", "FLOAT64", "NUMERIC", "STRING", "DATE", "DATETIME", "TIMESTAMP", "TIME")


def is_nan(value: object) -> str:
    return f"(CAST({value} AS string) = 'NaN')"


def require_ordered(kind: Type) -> None:
    if kind.kind not in _ORDERED or kind.held_as or kind.withheld:
        raise Untranslatable(f"the order of {kind}")


def as_key(value: Value) -> str:
    """For GROUP BY and its like. Equal values have equal hashes and equal texts, but -0.0 is not 0.0 in Hive."""
    for kind in value.type.parts:
        if kind.withheld not in ("", HASH) or kind.kind in ("JSON", "GEOGRAPHY", "INTERVAL"):
            raise Untranslatable(f"the equality of {kind}")
    return f"({value} + 0.0D)" if value.type == FLOAT64 else str(value)


def sort_keys(rows: Rows, value: Value, descending: bool, nulls_first: bool) -> list[str]:
    """NaN is the least number in BigQuery, and the greatest in Hive."""
    require_ordered(value.type)
    keys = [rows.named(as_key(value))]
    if value.type == FLOAT64:
        keys.insert(0, rows.named(f"(NOT {is_nan(keys[0])})"))
    return [f"{key} {'DESC' if descending else 'ASC'} NULLS {'FIRST' if nulls_first else 'LAST'}" for key in keys]


def compare(operator: str, rows: Rows, left: Value, right: Value) -> str:
    if operator == "<>":
        return f"(NOT {compare('=', rows, left, right)})"
    if left.type.members and operator == "=":
        pairs = zip(typed.members_of(left), typed.members_of(right), strict=True)
        return f"({' AND '.join(compare('=', rows, one, other) for (_, one), (_, other) in pairs)})"
    if left.type == typed.BYTES and operator == "=":
        return f"(hex({left}) = hex({right}))"
    require_ordered(
        replace(left.type, held_as="", withheld="") if (operator, left.type.withheld) == ("=", HASH) else left.type
    )
    if left.type != FLOAT64:
        return f"({left} {operator} {right})"
    # Any comparison with NaN is false.
    unsure = [f"#{n}" for n, one in enumerate((left, right)) if one.constant is None or one.constant != one.constant]
    guard = " AND ".join(f"NOT {is_nan(one)}" for one in unsure) or "TRUE"
    guard = f"({guard} OR #0 IS NULL OR #1 IS NULL)" if len(unsure) == 2 else guard
    return rows.fill(f"(#0 {operator} #1 AND {guard})", left, right)


def _is_among(rows: Rows, value: Value, *listed: Value) -> str:
    if value.type in (typed.INT64, typed.STRING) and all(one.constant is not None for one in listed):
        return f"({value} IN ({', '.join(map(str, listed))}))"
    value = value if value.items else Value(rows.short(value), value.type)
    return any_of([compare("=", rows, value, one) for one in listed])


def _between(rows: Rows, value: Value, low: Value, high: Value) -> str:
    value = Value(rows.short(value), value.type)
    return f"({compare('>=', rows, value, low)} AND {compare('<=', rows, value, high)})"


def _is_same(rows: Rows, left: Value, right: Value) -> str:
    require_ordered(left.type)
    if left.type == FLOAT64:
        left, right = (Value(f"CAST({as_key(one)} AS string)", typed.STRING) for one in (left, right))
    return rows.fill("coalesce(#0 = #1, #0 IS NULL AND #1 IS NULL)", left, right)


def _is_null(rows: Rows, value: Value) -> str:
    if value.type.withheld not in ("", HASH):
        raise Untranslatable(f"a test of {value.type}")
    return is_null(rows, value)


def _coalesce(rows: Rows, first: Value, *others: Value) -> str:
    if not (others and (first.type.members or first.type.element)):
        return f"coalesce({', '.join(map(str, (first, *others)))})" if others else str(first)
    first = Value(rows.short(first), first.type)
    return f"if({is_null(rows, first)}, {_coalesce(rows, *others)}, {first})"


def _null_if(rows: Rows, value: Value, other: Value) -> str:
    value = Value(rows.short(value), value.type)
    return f"if({compare('=', rows, value, other)}, {typed.null(value.type)}, {value})"


def _extreme(function: str, rows: Rows, *values: Value) -> str:
    require_ordered(values[0].type)
    texts = [rows.short(value) for value in values]
    found = f"{function}({', '.join(texts)})" if len(texts) > 1 else texts[0]
    if values[0].type == FLOAT64:
        found = f"if({' OR '.join(map(is_nan, texts))}, {found} + {typed.constant(float('nan'))}, {found})"
    return f"if({' OR '.join(f'{text} IS NULL' for text in texts)}, {typed.null(values[0].type)}, {found})"


def _element(first: int) -> Callable[[Rows, Value, Value], Value]:
    def element(rows: Rows, array: Value, place: Value) -> Value:
        assert array.type.element
        index = f"#1 - {first}" if first else "#1"
        sql = rows.fill(f"#0[CAST(if({index} BETWEEN 0 AND size(#0) - 1, {index}, NULL) AS int)]", array, place)
        return typed.held(sql, array.type.element)

    return element


def _length(rows: Rows, array: Value) -> str:
    if array.type.withheld:
        raise Untranslatable(f"the length of {array.type}")
    return rows.fill("if(size(#0) < 0, NULL, CAST(size(#0) AS bigint))", array)


RULES = (
    *(Rule(f"{operator} T T -> BOOL", partial(compare, operator)) for operator in ("=", "<>", "<", "<=", ">", ">=")),
    Rule("IN T T... -> BOOL", _is_among),
    Rule("BETWEEN T T T -> BOOL", _between),
    Rule("IS_NOT_DISTINCT_FROM T T -> BOOL", _is_same),
    Rule("IS_NULL ANY -> BOOL", _is_null),
    Rule("IS BOOL BOOL -> BOOL", "coalesce(#0 = #1, FALSE)"),
    Rule("AND BOOL BOOL -> BOOL", "(#0 AND #1)"),
    Rule("OR BOOL BOOL -> BOOL", "(#0 OR #1)"),
    Rule("NOT BOOL -> BOOL", "(NOT #0)"),
    Rule("IF BOOL T T -> T", "if(#0, #1, #2)"),
    Rule("COALESCE|IFNULL T... -> T", _coalesce),
    Rule("NULLIF T T -> T", _null_if),
    Rule("GREATEST T... -> T", partial(_extreme, "greatest")),
    Rule("LEAST T... -> T", partial(_extreme, "least")),
    Rule("OFFSET ANY INT64 -> ANY", _element(0)),
    Rule("ORDINAL ANY INT64 -> ANY", _element(1)),
    Rule("ARRAY_LENGTH ANY -> INT64", _length),
)
