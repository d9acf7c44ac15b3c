"""Arithmetic. Hive rounds a decimal whose type would pass 38 digits, so NUMERIC is worked in whole numbers."""

from __future__ import annotations

from functools import partial

from bq2hive.core.views import typed
from bq2hive.core.views.refusal import Untranslatable
from bq2hive.core.views.rows import Rows
from bq2hive.core.views.rules.logic import is_nan
from bq2hive.core.views.rules.rule import Rule
from bq2hive.core.views.typed import INT64, NUMERIC, Value

_WHOLE = "CAST(#0 AS decimal(38,0))"
_BILLIONTHS = "CAST(#0 * 1000000000BD AS decimal(38,0))"
_FROM_BILLIONTHS = f"CAST(CAST(#0 AS decimal(28,0)) * 0.000000001BD AS {NUMERIC.hive})"
_HAS_NO_FRACTION = f"(abs(#0) >= 4503599627370496D OR {is_nan('#0')})"
"""From 2^52 on."""
_LOW_BITS = "(#0 - (#0 * 134217729D - (#0 * 134217729D - #0)))"
"""Veltkamp's split of a double. Each half times a small power of ten is exact."""
_POWER = f"if(({is_nan('#0')} OR {is_nan('#1')}) AND #1 <> 0D, #0 + #1, pow(#0, #1))"
_BIT_COUNT = "CAST(length(regexp_replace(bin(#0), '0', '')) AS bigint)"


def round_half_away(rows: Rows, value: object, places: int = 0) -> str:
    """By the double's exact value. Hive's own `round` goes by its shortest text, so 2.675 would become 2.68."""
    if not 0 <= places <= 11:
        raise Untranslatable("ROUND of a FLOAT64 to fewer than 0 or more than 11 places")
    value, scale = rows.short(value), f"{10**places}D"
    size = rows.short(f"abs({value})")
    scaled = rows.short(f"({size} * {scale})") if places else size
    error = rows.fill(f"((#1 - #0) * {scale} - #2 + #0 * {scale})", rows.fill(_LOW_BITS, size), size, scaled)
    goes_up = (
        f"#0 - floor(#0) > 0.5D OR (#0 - floor(#0) = 0.5D AND {error} >= 0D)" if places else "#0 - floor(#0) >= 0.5D"
    )
    rounded = f"CAST(floor(#0) + if({goes_up}, 1L, 0L) AS double) / {scale}"
    return rows.fill(f"if({_HAS_NO_FRACTION}, #1, if(#1 < 0D, -1D, 1D) * {rounded})", scaled, value)


def divide_numerics(rows: Rows, dividend: object, divisor: object) -> str:
    dividend, divisor = rows.short(dividend), rows.short(divisor)
    scaled = f"({rows.fill(_BILLIONTHS, dividend)} * 1000000000BD)"
    quotient = _rounded_quotient(rows, scaled, rows.fill(_BILLIONTHS, divisor))
    return f"if({divisor} = 0, NULL, {_or_fail(rows, rows.fill(_FROM_BILLIONTHS, quotient), dividend, divisor)})"


def _multiply_numerics(rows: Rows, left: Value, right: Value) -> str:
    one, other = rows.short(left), rows.short(right)
    product = f"({rows.fill(_BILLIONTHS, one)} * {rows.fill(_BILLIONTHS, other)})"
    return _or_fail(rows, rows.fill(_FROM_BILLIONTHS, _rounded_quotient(rows, product, "1000000000BD")), one, other)


def _add_numerics(operator: str, rows: Rows, left: Value, right: Value) -> str:
    one, other = rows.short(left), rows.short(right)
    return _or_fail(rows, f"(CAST({one} AS decimal(37,9)) {operator} CAST({other} AS decimal(37,9)))", one, other)


def _rounded_quotient(rows: Rows, dividend: str, divisor: str) -> str:
    """Of two whole numbers, with halves rounded away from zero."""
    dividend, divisor = rows.short(dividend), rows.short(divisor)
    safe = rows.short(f"if({divisor} = 0, NULL, abs({divisor}))")
    size = rows.fill(
        f"({_WHOLE.replace('#0', '(#0 - #0 % #1) / #1')} + if((#0 % #1) * 2 >= #1, 1, 0))", f"abs({dividend})", safe
    )
    return f"(if(({dividend} < 0) = ({divisor} < 0), 1, -1) * {size})"


def _or_fail(rows: Rows, result: str, left: str, right: str) -> str:
    return rows.fill(
        f"if(#0 IS NULL AND #1 IS NOT NULL AND #2 IS NOT NULL, {typed.fail(NUMERIC)}, #0)", result, left, right
    )


def _round_numeric(function: str, rows: Rows, value: Value, places: Value | None = None) -> str:
    return f"CAST({function}({value}, {places.constant if places else 0}) AS {NUMERIC.hive})"


def _of_a_number(function: str) -> str:
    """Hive's vectorised logarithms, roots and powers would turn NaN and infinity into NULL."""
    return f"if(CAST(#0 AS string) IN ('NaN', 'Infinity'), #0, {function}(#0))"


def _checked(operator: str) -> str:
    exact = f"CAST(#0 AS decimal(19,0)) {operator} CAST(#1 AS decimal(19,0))"
    return f"if({exact} BETWEEN -9223372036854775808BD AND 9223372036854775807BD, #0 {operator} #1, NULL)"


def _negative(rows: Rows, value: Value) -> Value:
    return Value(f"(- {value})", value.type) if value.constant is None else typed.constant(-value.constant)


def _count_up(rows: Rows, first: Value, last: Value, step: Value | None = None) -> Value:
    by = step.constant if step else 1
    length = rows.fill(f"if((#1 - #0) * {by} < 0, 0L, (#1 - #0) DIV {by} + 1)", first, last)
    start = rows.short(first)
    return Value("", typed.array_of(INT64), series=(length, lambda place: Value(f"({start} + {place} * {by}L)", INT64)))


RULES = (
    Rule("+ INT64 INT64 -> INT64", "(#0 + #1)"),
    Rule("- INT64 INT64 -> INT64", "(#0 - #1)"),
    Rule("* INT64 INT64 -> INT64", "(#0 * #1)"),
    Rule("SAFE_ADD INT64 INT64 -> INT64", _checked("+")),
    Rule("SAFE_SUBTRACT INT64 INT64 -> INT64", _checked("-")),
    Rule("SAFE_MULTIPLY INT64 INT64 -> INT64", _checked("*")),
    Rule("/|SAFE_DIVIDE INT64 INT64 -> FLOAT64", "if(#1 = 0L, NULL, CAST(#0 AS double) / CAST(#1 AS double))"),
    Rule("+ NUMERIC NUMERIC -> NUMERIC", partial(_add_numerics, "+")),
    Rule("- NUMERIC NUMERIC -> NUMERIC", partial(_add_numerics, "-")),
    Rule("* NUMERIC NUMERIC -> NUMERIC", _multiply_numerics),
    Rule("/|SAFE_DIVIDE NUMERIC NUMERIC -> NUMERIC", divide_numerics),
    Rule("+ FLOAT64 FLOAT64 -> FLOAT64", "(#0 + #1)"),
    Rule("- FLOAT64 FLOAT64 -> FLOAT64", "(#0 - #1)"),
    Rule("* FLOAT64 FLOAT64 -> FLOAT64", "(#0 * #1)"),
    Rule("/|SAFE_DIVIDE FLOAT64 FLOAT64 -> FLOAT64", "if(#1 = 0D, NULL, #0 / #1)"),
    *(Rule(f"- {kind} -> {kind}", _negative) for kind in ("INT64", "NUMERIC", "FLOAT64")),
    *(Rule(f"ABS {kind} -> {kind}", "abs(#0)") for kind in ("INT64", "NUMERIC", "FLOAT64")),
    Rule("SIGN INT64 -> INT64", "CAST(sign(#0) AS bigint)"),
    Rule("DIV INT64 INT64 -> INT64", "if(#1 = 0L, NULL, #0 DIV #1)"),
    Rule("MOD INT64 INT64 -> INT64", "if(#1 = 0L, NULL, #0 % #1)"),
    Rule("ROUND|TRUNC|FLOOR|CEIL|CEILING INT64 -> FLOAT64", "CAST(#0 AS double)"),
    Rule(
        "ROUND INT64 'INT64' -> FLOAT64",
        lambda rows, n, places: round_half_away(rows, f"CAST({n} AS double)", places.constant),
    ),
    Rule("ROUND NUMERIC -> NUMERIC", partial(_round_numeric, "round")),
    Rule("ROUND NUMERIC 'INT64' -> NUMERIC", partial(_round_numeric, "round")),
    Rule("FLOOR NUMERIC -> NUMERIC", f"CAST(floor(#0) AS {NUMERIC.hive})"),
    Rule("CEIL|CEILING NUMERIC -> NUMERIC", f"CAST(ceil(#0) AS {NUMERIC.hive})"),
    Rule("TRUNC NUMERIC -> NUMERIC", f"CAST(if(#0 < 0, ceil(#0), floor(#0)) AS {NUMERIC.hive})"),
    Rule("ROUND FLOAT64 -> FLOAT64", round_half_away),
    Rule("ROUND FLOAT64 'INT64' -> FLOAT64", lambda rows, value, places: round_half_away(rows, value, places.constant)),
    Rule("FLOOR FLOAT64 -> FLOAT64", f"if({_HAS_NO_FRACTION}, #0, CAST(floor(#0) AS double))"),
    Rule("CEIL|CEILING FLOAT64 -> FLOAT64", f"if({_HAS_NO_FRACTION}, #0, CAST(ceil(#0) AS double))"),
    Rule("TRUNC FLOAT64 -> FLOAT64", f"if({_HAS_NO_FRACTION}, #0, CAST(if(#0 < 0D, ceil(#0), floor(#0)) AS double))"),
    Rule("IS_NAN FLOAT64 -> BOOL", is_nan("#0")),
    Rule("IS_INF FLOAT64 -> BOOL", "(CAST(abs(#0) AS string) = 'Infinity')"),
    Rule("SQRT FLOAT64 -> FLOAT64", f"if(#0 < 0D, NULL, {_of_a_number('sqrt')})"),
    Rule(
        "POW|POWER FLOAT64 FLOAT64 -> FLOAT64",
        f"if(#0 = 1D AND NOT {is_nan('#0')} AND #1 IS NOT NULL, 1D, {_POWER})",
    ),
    Rule("EXP FLOAT64 -> FLOAT64", "exp(#0)"),
    Rule("LN|LOG FLOAT64 -> FLOAT64", f"if(#0 <= 0D, NULL, {_of_a_number('ln')})"),
    Rule(
        "LOG FLOAT64 FLOAT64 -> FLOAT64",
        f"if(#0 <= 0D OR #1 <= 0D OR #1 = 1D, NULL, {_of_a_number('ln')} / ln(#1))",
    ),
    Rule("LOG10 FLOAT64 -> FLOAT64", f"if(#0 <= 0D, NULL, {_of_a_number('log10')})"),
    *(Rule(f"{name} FLOAT64 -> FLOAT64", f"{name.lower()}(#0)") for name in ("SIN", "COS", "TAN", "ATAN")),
    Rule("& INT64 INT64 -> INT64", "(#0 & #1)"),
    Rule("| INT64 INT64 -> INT64", "(#0 | #1)"),
    Rule("^ INT64 INT64 -> INT64", "(#0 ^ #1)"),
    Rule("~ INT64 -> INT64", "(~ #0)"),
    Rule("<< INT64 INT64 -> INT64", "if(#1 > 63L, #0 * 0L, shiftleft(#0, CAST(#1 AS int)))"),
    Rule(">> INT64 INT64 -> INT64", "if(#1 > 63L, #0 * 0L, shiftrightunsigned(#0, CAST(#1 AS int)))"),
    Rule("BIT_COUNT INT64 -> INT64", _BIT_COUNT),
    Rule("GENERATE_ARRAY INT64 INT64 -> [INT64]", _count_up),
    Rule("GENERATE_ARRAY INT64 INT64 'INT64' -> [INT64]", _count_up),
)
