"""Between text and other types: CAST, FORMAT_DATE, PARSE_DATE and their kin. Hive reads more texts than BigQuery."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import UTC
from functools import partial

from bq2hive.core.sql.hiveql import literal
from bq2hive.core.views import typed
from bq2hive.core.views.refusal import Untranslatable
from bq2hive.core.views.rows import Rows
from bq2hive.core.views.rules import patterns, times
from bq2hive.core.views.rules.coercion import DECIMAL_TEXT, coerce, literal_as, may_become, zone_named
from bq2hive.core.views.rules.numbers import round_half_away
from bq2hive.core.views.rules.rule import Rule, apply_one_of
from bq2hive.core.views.typed import DATE, DATETIME, INT64, NUMERIC, STRING, TIMESTAMP, Type, Value

_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_DAYS = "Sunday Monday Tuesday Wednesday Thursday Friday Saturday".split()  # noqa: SIM905
_SHORT_FOR = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%X": "%H:%M:%S", "%R": "%H:%M", "%D": "%m/%d/%y", "%h": "%b"}
_ELEMENT = re.compile(r"(?s)%E[\d*]?.|%.|[^%]+")
_NUMBERS = {
    # The part, and the least number of digits.
    "%Y": ("YEAR", 1), "%E4Y": ("YEAR", 4), "%m": ("MONTH", 2), "%d": ("DAY", 2), "%j": ("DAYOFYEAR", 3),
    "%Q": ("QUARTER", 1), "%U": ("WEEK", 2), "%W": ("WEEK(MONDAY)", 2), "%V": ("ISOWEEK", 2), "%G": ("ISOYEAR", 1),
    "%H": ("HOUR", 2), "%M": ("MINUTE", 2), "%S": ("SECOND", 2),
}  # fmt: skip
_NAMES = {"%B": _MONTHS, "%b": [name[:3] for name in _MONTHS], "%A": _DAYS, "%a": [name[:3] for name in _DAYS]}
_READ = {"%Y": r"(\d{1,4}+)", "%E4Y": r"(\d{4})", "%E*S": r"(\d\d?+)(?:\.(\d{1,6})\d*)?"}
_READ |= dict.fromkeys(("%m", "%d", "%y", "%H", "%M", "%S"), r"(\d\d?+)")
_READ |= dict.fromkeys(("%b", "%B"), f"(?i:({'|'.join([*_MONTHS, *_NAMES['%b']])}))")
_DATE_TEXT = r"(\d{4})-(\d\d?)-(\d\d?)"
_TIME_TEXT = _DATE_TEXT + r"(?:[ Tt](\d\d?):(\d\d?):(\d\d?)(?:\.(\d{1,6}))?)?"
_DECIMAL = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"


def cast(rows: Rows, value: Value, wanted: Type) -> Value:
    if (
        value.type == STRING
        and value.constant is not None
        and wanted == NUMERIC
        and re.fullmatch(_DECIMAL, value.constant)
    ):
        return literal_as(value.constant, wanted, rows.zone)
    if may_become(value, wanted) and not (value.type == STRING and value.constant is not None):
        return coerce(rows, value, wanted)
    if (
        value.constant is not None
        and value.type == STRING
        and re.match(_DATE_TEXT, value.constant)
        and may_become(value, wanted)
    ):
        return coerce(rows, value, wanted)
    given, name = Value(value.sql, value.type, micros=value.micros), f"CAST to {wanted}"
    rules = [rule for rule in _CASTS if rule.signature.split()[1:] == [str(value.type), "->", str(wanted)]]
    if value.type != wanted and not rules:
        raise Untranslatable(f"a CAST from {value.type} to {wanted}")
    return value if value.type == wanted else apply_one_of(rules, rows, name, [given])


def _elements(format_: Value) -> list[str]:
    return _ELEMENT.findall(re.sub(r"%.", lambda found: _SHORT_FOR.get(found[0], found[0]), format_.constant))


def _format(rows: Rows, format_: Value, clock: Value) -> str:
    clock = Value(rows.short(clock), clock.type)
    date = clock if clock.type == DATE else times.date_of(rows, clock)

    def number(part: str) -> str:
        if part in ("HOUR", "MINUTE", "SECOND") and clock.type == DATE:
            raise Untranslatable("a time of day in FORMAT_DATE")
        return (
            times.field(rows, clock, part)
            if part in ("HOUR", "MINUTE", "SECOND")
            else times.of_a_date(rows, part, date)
        )

    def piece(element: str) -> str:
        if element in _NUMBERS:
            part, digits = _NUMBERS[element]
            return f"printf('%0{digits}d', {number(part)})"
        if element in _NAMES:
            names = ", ".join(map(literal, _NAMES[element]))
            return f"array({names})[CAST({number('MONTH' if element in ('%b', '%B') else 'DAYOFWEEK')} - 1 AS int)]"
        if element in ("%y", "%w", "%u"):
            made = {"%y": "'%02d', #0 % 100", "%w": "'%d', #1 - 1", "%u": "'%d', (#1 + 5) % 7 + 1"}[element]
            return rows.fill(f"printf({made})", number("YEAR"), number("DAYOFWEEK"))
        if element.startswith("%") and element != "%%":
            raise Untranslatable(f"{element} in a format")
        return literal(element.replace("%%", "%"))

    return f"if({clock} IS NULL, NULL, concat({', '.join(map(piece, _elements(format_)))}, ''))"


def _groups(rows: Rows, text: object, pattern: str) -> tuple[str, Callable[[int], str]]:
    """Whether it matches, and a function that gives a group's text or NULL."""
    whole, java = rows.short(text), rows.short(literal(rf"\A{pattern}\z"))
    return f"({whole} RLIKE {java})", lambda group: rows.fill(
        "if(#0 = '', NULL, #0)", f"regexp_extract({whole}, {java}, {group})"
    )


def _parse(kind: Type, rows: Rows, format_: Value, text: Value, *zone: Value) -> Value:
    pattern, places, elements = r"\s*", dict[str, int](), _elements(format_)
    for element in elements:
        if element in _READ:
            places[{"%E4Y": "%Y", "%B": "%b"}.get(element, element)] = re.compile(pattern).groups + 1
        elif element.startswith("%"):
            raise Untranslatable(f"{element} in a format to parse")
        pattern += _READ.get(element) or re.sub(r"(\\x20)+", r"\\s*", patterns.exactly(element))
    matches, group = _groups(rows, text, pattern + r"\s*")

    def number(element: str, default: int) -> str:
        return f"CAST({group(places[element])} AS bigint)" if element in places else f"{default}L"

    year = rows.fill("(#0 + if(#0 < 69, 2000, 1900))", number("%y", 0)) if "%y" in places else number("%Y", 1970)
    month = number("%m", 1)
    if "%b" in places:
        names = ",".join(_NAMES["%b"]).lower()
        month = f"CAST(find_in_set(lower(substr({group(places['%b'])}, 1, 3)), '{names}') AS bigint)"
    date = times.make_date(rows, f"if({matches}, {year}, NULL)", month, number("%d", 1))
    if kind == DATE:
        return date
    second, fraction = number("%S", 0), "0"
    if "%E*S" in places:
        second, fraction = number("%E*S", 0), _fraction(group(places["%E*S"] + 1))
    clock = times.make_datetime(rows, date, number("%H", 0), number("%M", 0), second, fraction)
    return clock if kind == DATETIME else times.instant(rows, clock, *zone)


def _fraction(digits: str) -> str:
    return f"CAST(rpad(coalesce({digits}, ''), 6, '0') AS bigint)"


def _read_date(rows: Rows, text: Value) -> Value:
    group = _groups(rows, text, _DATE_TEXT)[1]
    return times.make_date(rows, *(f"CAST({group(number)} AS bigint)" for number in (1, 2, 3)))


def _clock_in(rows: Rows, group: Callable[[int], str]) -> Value:
    date = times.make_date(rows, *(f"CAST({group(number)} AS bigint)" for number in (1, 2, 3)))
    hour, minute, second = (f"CAST(coalesce({group(number)}, '0') AS bigint)" for number in (4, 5, 6))
    return times.make_datetime(rows, date, hour, minute, second, _fraction(group(7)))


def _read_timestamp(rows: Rows, text: Value, *zone: Value) -> Value:
    """A text that names a zone other than UTC stops the query."""
    group = _groups(rows, text, _TIME_TEXT + r"(?: ?([+-])(\d\d?)(?::?(\d\d))?|([Zz]| UTC)| ([A-Za-z]\S*))?")[1]
    clock = _clock_in(rows, group)
    minutes = f"CAST({group(9)} AS bigint) * 60 + CAST(coalesce({group(10)}, '0') AS bigint)"
    count = rows.fill(
        f"CASE WHEN #0 IS NOT NULL THEN #1 - if(#0 = '-', -1, 1) * ({minutes}) * 60000000L"
        f" WHEN {group(11)} IS NOT NULL THEN #1"
        f" WHEN {group(12)} IS NOT NULL THEN {typed.fail(INT64)} ELSE #2 END",
        group(8),
        clock.micros,
        times.micros(rows, times.instant(rows, clock, *zone)),
    )
    return times.from_micros(rows, count, TIMESTAMP)


def _clock_text(rows: Rows, clock: Value) -> str:
    fraction = r"regexp_replace(printf('.%06d', pmod(#1, 1000000L)), '\\.?(000)+$', '')"
    return rows.fill(f"concat(substr(CAST(#0 AS string), 1, 19), {fraction})", clock, times.micros(rows, clock))


def _timestamp_text(rows: Rows, moment: Value, zone: Value | None = None) -> str:
    text = _clock_text(rows, times.civil(rows, moment, zone))
    if zone_named(zone.constant if zone else rows.zone) is UTC:
        return f"concat({text}, '+00')"
    minutes = f"({times.offset_at(rows, times.micros(rows, moment), zone)} DIV 60000000L)"
    offset = "if(#0 < 0, '-', '+'), printf('%02d', abs(#0) DIV 60), if(#0 % 60 = 0, '', printf(':%02d', abs(#0) % 60))"
    return f"concat({text}, {rows.fill(offset, minutes)})"


def _trimmed(template: str) -> Callable[[Rows, Value], str]:
    return lambda rows, text: rows.fill(template, rf"regexp_replace({text}, '\\A\\s+|\\s+\\z', '')")


def _if_like(pattern: str) -> str:
    return f"if(#0 RLIKE {literal(_whole(pattern))}, #0, NULL)"


def _whole(pattern: str) -> str:
    return rf"\A(?:{pattern})\z"


_IS_HEX = f"#0 RLIKE {literal(_whole('[+-]?0[xX][0-9a-fA-F]{1,15}'))}"
_FROM_HEX = "if(#0 LIKE '-%', -1, 1) * CAST(conv(regexp_replace(#0, '.*[xX]', ''), 16, 10) AS bigint)"
_TO_INT64 = f"if({_IS_HEX}, {_FROM_HEX}, CAST({_if_like('[+-]?[0-9]+')} AS bigint))"
_TO_FLOAT64 = (
    rf"CAST(CASE WHEN {_IS_HEX} THEN CAST({_FROM_HEX} AS string) WHEN lower(#0) RLIKE '\\A[+-]?nan\\z' THEN 'NaN'"
    r" WHEN lower(#0) RLIKE '\\A[+-]?inf(inity)?\\z' THEN if(#0 LIKE '-%', '-Infinity', 'Infinity')"
    f" ELSE {_if_like(_DECIMAL)} END AS double)"
)
_FITS_INT64 = "CAST(if(#0 >= -9223372036854775808{0} AND #0 < 9223372036854775808{0}, #0, NULL) AS bigint)"
_CASTS = (
    Rule("CAST BOOL -> INT64", "CAST(#0 AS bigint)"),
    Rule("CAST BOOL -> STRING", "CASE WHEN #0 THEN 'true' WHEN NOT #0 THEN 'false' END"),
    Rule("CAST INT64 -> BOOL", "(#0 <> 0L)"),
    Rule("CAST INT64 -> STRING", "CAST(#0 AS string)"),
    Rule("CAST FLOAT64 -> INT64", lambda rows, value: rows.fill(_FITS_INT64.format("D"), round_half_away(rows, value))),
    Rule("CAST NUMERIC -> INT64", lambda rows, value: rows.fill(_FITS_INT64.format("BD"), f"round({value}, 0)")),
    Rule("CAST NUMERIC -> STRING", rf"regexp_replace({DECIMAL_TEXT}, '\\.0*$|(?<=[1-9])0+$', '')"),
    Rule("CAST STRING -> BOOL", "CASE lower(#0) WHEN 'true' THEN TRUE WHEN 'false' THEN FALSE END"),
    Rule("CAST STRING -> INT64", _trimmed(_TO_INT64)),
    Rule("CAST STRING -> FLOAT64", _trimmed(_TO_FLOAT64)),
    Rule("CAST STRING -> NUMERIC", _trimmed(f"CAST({_if_like(_DECIMAL)} AS {NUMERIC.hive})")),
    Rule("CAST STRING -> BYTES", "CAST(#0 AS binary)"),
    Rule("CAST STRING -> DATE", _read_date),
    Rule("CAST STRING -> DATETIME", lambda rows, text: _clock_in(rows, _groups(rows, text, _TIME_TEXT)[1])),
    Rule("CAST STRING -> TIMESTAMP", _read_timestamp),
    Rule("CAST DATE -> STRING", "CAST(#0 AS string)"),
    Rule("CAST DATE -> TIMESTAMP", lambda rows, date: times.instant(rows, coerce(rows, date, DATETIME))),
    Rule("CAST DATETIME -> STRING", _clock_text),
    Rule("CAST DATETIME -> DATE", times.date_of),
    Rule("CAST DATETIME -> TIMESTAMP", times.instant),
    Rule("CAST TIMESTAMP -> STRING", _timestamp_text),
    Rule("CAST TIMESTAMP -> DATE", lambda rows, moment: times.date_of(rows, times.civil(rows, moment))),
    Rule("CAST TIMESTAMP -> DATETIME", times.civil),
)


def _format_instant(rows: Rows, format_: Value, *given: Value) -> str:
    return _format(rows, format_, times.civil(rows, *given))


def _concat(rows: Rows, *values: Value) -> str:
    if all(value.type.element or value.type == typed.BYTES for value in values):
        raise Untranslatable("the concatenation of arrays or of BYTES")
    return f"concat({', '.join(str(cast(rows, value, STRING)) for value in values)})"


RULES = (
    Rule("CONCAT ANY... -> STRING", _concat),
    Rule("DATE STRING -> DATE", lambda rows, text: times.date_of(rows, times.civil(rows, _read_timestamp(rows, text)))),
    Rule("DATETIME STRING -> DATETIME", lambda rows, text: cast(rows, text, DATETIME)),
    Rule("TIMESTAMP STRING -> TIMESTAMP", _read_timestamp),
    Rule("TIMESTAMP STRING 'STRING' -> TIMESTAMP", _read_timestamp),
    Rule("STRING TIMESTAMP -> STRING", _timestamp_text),
    Rule("STRING TIMESTAMP 'STRING' -> STRING", _timestamp_text),
    Rule("FORMAT_DATE 'STRING' DATE -> STRING", _format),
    Rule("FORMAT_TIMESTAMP 'STRING' TIMESTAMP -> STRING", _format_instant),
    Rule("FORMAT_DATE|FORMAT_DATETIME|FORMAT_TIMESTAMP 'STRING' DATETIME -> STRING", _format),
    Rule("FORMAT_DATE|FORMAT_DATETIME 'STRING' TIMESTAMP -> STRING", _format_instant),
    Rule("FORMAT_TIMESTAMP 'STRING' TIMESTAMP 'STRING' -> STRING", _format_instant),
    *(Rule(f"PARSE_{kind} 'STRING' STRING -> {kind}", partial(_parse, kind)) for kind in (DATE, DATETIME, TIMESTAMP)),
    Rule("PARSE_TIMESTAMP 'STRING' STRING 'STRING' -> TIMESTAMP", partial(_parse, TIMESTAMP)),
)
