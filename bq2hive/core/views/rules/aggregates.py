"""Aggregates and window functions. One rule serves GROUP BY, OVER and a subquery over an array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from bq2hive.core.views import typed
from bq2hive.core.views.refusal import Untranslatable
from bq2hive.core.views.rows import Rows, over
from bq2hive.core.views.rules.logic import as_key, is_nan, require_ordered
from bq2hive.core.views.rules.numbers import divide_numerics
from bq2hive.core.views.rules.rule import Rule
from bq2hive.core.views.typed import FLOAT64, NUMERIC, Value


@dataclass(frozen=True)
class Group:
    """The lines of `before` that share a `partition` and pass the `condition`.

    `compute` has one of Hive's own aggregates run over them, and returns a column of `after`. `order` is that in
    which an array is collected. A window with a frame `is_moving`.
    """

    before: Rows
    after: Rows
    partition: Sequence[str]
    compute: Callable[[str], str]
    condition: str = ""
    order: Sequence[str] = ()
    is_moving: bool = False

    def of(self, function: str, *arguments: object) -> str:
        texts = [f"if({self.condition}, {one}, NULL)" if self.condition else str(one) for one in arguments]
        return self.compute(f"{function}({', '.join(texts)})")

    def where(self, condition: str) -> Group:
        return replace(self, condition=f"({self.condition} AND {condition})" if self.condition else condition)

    def numbered(self, also_by: Sequence[str] = ()) -> str:
        if self.is_moving:
            raise Untranslatable("DISTINCT or an order in a window that has a frame")
        passes = [self.before.named(f"coalesce({self.condition}, FALSE)")] if self.condition else []
        return self.before.add(f"row_number() {over([*self.partition, *passes, *also_by], self.order)}", "number")

    def distinct(self, value: Value) -> Group:
        return self.where(f"({self.numbered([self.before.named(as_key(value))])} = 1)")

    def first(self, count: int) -> Group:
        return self.where(f"({self.numbered()} <= {count})")

    def collect(self, value: Value) -> str:
        """In order, NULLs too. It is empty where no line passes."""
        place = self.numbered() if self.order else "0"
        collected = self.of("collect_list", f"named_struct('place', {place}, 'item', {value})")
        return f"{f'sort_array({collected})' if self.order else collected}.item"


def _count(group: Group, value: Value | None = None) -> str:
    if value and (value.type.members or value.type.element or value.type.withheld not in ("", "hash")):
        raise Untranslatable(f"COUNT of {value.type}")
    return group.of("count", value or 1)


def _extreme(function: str, group: Group, value: Value) -> str:
    require_ordered(value.type)
    if value.type != FLOAT64:
        return group.of(function, value)
    number = group.before.short(value)
    nans = group.of("count", f"if({is_nan(number)}, 1, NULL)")
    return f"if({nans} > 0, CAST('NaN' AS double), {group.of(function, number)})"


def _by_extreme(function: str, group: Group, value: Value, key: Value) -> str:
    require_ordered(key.type)
    return group.where(f"({key} IS NOT NULL)").of(function, f"named_struct('key', {key}, 'item', {value})") + ".item"


def _mean_of_integers(group: Group, value: Value) -> str:
    total = group.of("sum", f"CAST({value} AS decimal(19,0))")
    return f"(CAST(CAST({total} AS string) AS double) / CAST({group.of('count', value)} AS double))"


def _mean_of_numerics(group: Group, value: Value) -> str:
    return divide_numerics(group.after, group.of("sum", value), f"CAST({group.of('count', value)} AS {NUMERIC.hive})")


def _of_at_least(least: int, function: str, group: Group, *values: Value) -> str:
    complete = group.of("count", " + ".join(map(str, values)))
    return f"if({complete} < {least}, NULL, {group.of(function, *values)})"


def _array(group: Group, value: Value) -> Value:
    return Value(group.after.fill("if(size(#0) > 0, #0, NULL)", group.collect(value)), typed.array_of(value.type))


def _joined(group: Group, text: Value, delimiter: Value | None = None) -> str:
    return group.after.fill("if(size(#0) > 0, concat_ws(#1, #0), NULL)", group.collect(text), delimiter or "','")


def _percentile(group: Group, value: Value, fraction: Value) -> str:
    ordered = group.after.named(f"sort_array({group.of('collect_list', value)})")
    place = f"((size({ordered}) - 1) * {fraction})"
    low, high = (f"{ordered}[CAST(if(size({ordered}) > 0, {side}(#0), NULL) AS int)]" for side in ("floor", "ceil"))
    return group.after.fill(f"({low} * (1D - (#0 - floor(#0))) + {high} * (#0 - floor(#0)))", place)


def _neighbour(
    function: str, group: Group, value: Value, steps: Value | None = None, default: Value | None = None
) -> str:
    """Hive wants a default of the very same primitive type, so the edge is found by itself."""
    count = steps.constant if steps else 1
    found = group.compute(f"{function}({group.before.named(value)}, {count})")
    return (
        f"if({group.compute(f'{function}({group.before.named(1)}, {count})')} IS NULL, {default}, {found})"
        if default
        else found
    )


def _at_an_end(function: str, skips_nulls: bool, group: Group, value: Value) -> str:
    return group.compute(f"{function}({group.before.named(value)}{', TRUE' if skips_nulls else ''})")


def _ranking(function: str, kind: str, group: Group, *count: Value) -> str:
    return f"CAST({group.compute(f'{function}({count[0].constant if count else str()})')} AS {kind})"


def _plainly(function: str) -> Callable[..., str]:
    return lambda group, value: group.of(function, value)


AGGREGATES = (
    Rule("COUNT -> INT64", _count),
    Rule("COUNT ANY -> INT64", _count),
    Rule("COUNTIF BOOL -> INT64", lambda group, condition: group.of("count", f"if({condition}, 1, NULL)")),
    *(Rule(f"SUM {kind} -> {kind}", _plainly("sum")) for kind in ("INT64", "NUMERIC", "FLOAT64")),
    Rule("AVG INT64 -> FLOAT64", _mean_of_integers),
    Rule("AVG NUMERIC -> NUMERIC", _mean_of_numerics),
    Rule("AVG FLOAT64 -> FLOAT64", _plainly("avg")),
    Rule("MIN T -> T", partial(_extreme, "min")),
    Rule("MAX T -> T", partial(_extreme, "max")),
    Rule("MIN_BY T ANY -> T", partial(_by_extreme, "min")),
    Rule("MAX_BY T ANY -> T", partial(_by_extreme, "max")),
    Rule("ANY_VALUE T -> T", _plainly("max")),
    Rule("LOGICAL_AND BOOL -> BOOL", _plainly("min")),
    Rule("LOGICAL_OR BOOL -> BOOL", _plainly("max")),
    Rule("STDDEV|STDDEV_SAMP FLOAT64 -> FLOAT64", partial(_of_at_least, 2, "stddev_samp")),
    Rule("STDDEV_POP FLOAT64 -> FLOAT64", partial(_of_at_least, 1, "stddev_pop")),
    Rule("VARIANCE|VAR_SAMP FLOAT64 -> FLOAT64", partial(_of_at_least, 2, "var_samp")),
    Rule("VAR_POP FLOAT64 -> FLOAT64", partial(_of_at_least, 1, "var_pop")),
    Rule("ARRAY_AGG T -> ANY", _array),
    Rule("STRING_AGG STRING -> STRING", _joined),
    Rule("STRING_AGG STRING 'STRING' -> STRING", _joined),
)
WINDOW_FUNCTIONS = (
    *(
        Rule(f"{name} -> INT64", partial(_ranking, name.lower(), "bigint"))
        for name in ("ROW_NUMBER", "RANK", "DENSE_RANK")
    ),
    *(Rule(f"{name} -> FLOAT64", partial(_ranking, name.lower(), "double")) for name in ("PERCENT_RANK", "CUME_DIST")),
    Rule("NTILE 'INT64' -> INT64", partial(_ranking, "ntile", "bigint")),
    *(
        Rule(f"{name} {arguments} -> T", partial(_neighbour, name.lower()))
        for name in ("LAG", "LEAD")
        for arguments in ("T", "T 'INT64'", "T 'INT64' T")
    ),
    *(Rule(f"{name} T -> T", partial(_at_an_end, name.lower(), False)) for name in ("FIRST_VALUE", "LAST_VALUE")),
    *(
        Rule(f"{name}_IGNORE_NULLS T -> T", partial(_at_an_end, name.lower(), True))
        for name in ("FIRST_VALUE", "LAST_VALUE")
    ),
    Rule("PERCENTILE_CONT FLOAT64 'FLOAT64' -> FLOAT64", _percentile),
)
