"""Dates and times. Hive's own functions mind the server's zone and an older calendar, so these count days and micros.

A TIMESTAMP is held as its time in UTC.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, timedelta
from functools import partial

from bq2hive.core.views import typed
from bq2hive.core.views.refusal import Untranslatable
from bq2hive.core.views.rows import Rows
from bq2hive.core.views.rules.coercion import coerce, literal_as, zone_named
from bq2hive.core.views.rules.rule import Rule
from bq2hive.core.views.typed import DATE, DATETIME, INT64, TIMESTAMP, Type, Value

DAY = 86_400_000_000
_MICROS = {"MICROSECOND": 1, "MILLISECOND": 1000, "SECOND": 10**6, "MINUTE": 60 * 10**6, "HOUR": 3600 * 10**6}
_MONTHS = {"MONTH": 1, "QUARTER": 3, "YEAR": 12}
_WEEKDAYS = ("SUNDAY", "MONDAY", "TUESDAY", "WEDNESDAY", "THURSDAY", "FRIDAY", "SATURDAY")
_FIRST_WEEKDAY = {"WEEK": 0, "ISOWEEK": 1} | {f"WEEK({name})": number for number, name in enumerate(_WEEKDAYS)}
_PLACES = {"YEAR": "1, 4", "MONTH": "6, 2", "DAY": "9, 2", "HOUR": "12, 2", "MINUTE": "15, 2", "SECOND": "18, 2"}
_EPOCH = "CAST('1970-01-01' AS date)"


def days(date: object) -> str:
    return f"CAST(datediff({date}, {_EPOCH}) AS bigint)"


def from_days(count: str) -> Value:
    return Value(f"date_add({_EPOCH}, CAST({count} AS int))", DATE)


def field(rows: Rows, moment: object, name: str) -> str:
    return f"CAST(substr({rows.short(f'CAST({moment} AS string)')}, {_PLACES[name]}) AS bigint)"


def micros(rows: Rows, moment: Value) -> str:
    if moment.micros:
        return moment.micros
    text = rows.short(f"CAST({moment} AS string)")
    clock = (f"{field(rows, moment, name)} * {_MICROS[name]}L" for name in ("HOUR", "MINUTE", "SECOND"))
    fraction = f"CAST(rpad(substr({text}, 21, 6), 6, '0') AS bigint)"
    return rows.short(f"({days(date_of(rows, moment))} * {DAY}L + {' + '.join(clock)} + {fraction})")


def from_micros(rows: Rows, count: object, kind: Type) -> Value:
    count = rows.short(count)
    clock = f"#0 DIV {_MICROS['HOUR']}L, #0 DIV 60000000L % 60, #0 DIV 1000000L % 60, #0 % 1000000L"
    time = rows.fill(f"printf(' %02d:%02d:%02d.%06d', {clock})", f"pmod({count}, {DAY}L)")
    return Value(
        f"CAST(concat(CAST({from_days(_floor(count, DAY))} AS string), {time}) AS timestamp)", kind, micros=count
    )


def date_of(rows: Rows, moment: Value) -> Value:
    if moment.micros:
        return from_days(_floor(moment.micros, DAY))
    return Value(f"CAST(substr({rows.short(f'CAST({moment} AS string)')}, 1, 10) AS date)", DATE)


def make_date(rows: Rows, year: object, month: object, day: object) -> Value:
    """NULL for a day that does not exist, which some Hives would carry into the next month."""
    last = "if(#1 = 2, if(#0 % 4 = 0 AND (#0 % 100 <> 0 OR #0 % 400 = 0), 29, 28), 30 + (#1 + #1 DIV 8) % 2)"
    exists = f"#0 BETWEEN 1 AND 9999 AND #1 BETWEEN 1 AND 12 AND #2 BETWEEN 1 AND {last}"
    return Value(
        rows.fill(f"CAST(if({exists}, printf('%04d-%02d-%02d', #0, #1, #2), NULL) AS date)", year, month, day), DATE
    )


def make_datetime(rows: Rows, date: Value, hour: object, minute: object, second: object, fraction: object = 0) -> Value:
    clock = "if(#0 BETWEEN 0 AND 23 AND #1 BETWEEN 0 AND 59 AND #2 BETWEEN 0 AND 60, (#0 * 60 + #1) * 60 + #2, NULL)"
    seconds = rows.fill(clock, hour, minute, second)
    return from_micros(rows, f"({days(date)} * {DAY}L + {seconds} * 1000000L + {fraction})", DATETIME)


def civil(rows: Rows, moment: Value, zone: Value | None = None) -> Value:
    """What a clock in the zone shows. Without one, in the project's."""
    where = zone_named(name := zone.constant if zone else rows.zone)
    if where is UTC:
        return replace(moment, type=DATETIME)
    if (offset := where.utcoffset(None)) is not None:
        return from_micros(rows, f"({micros(rows, moment)} + {offset // timedelta(microseconds=1)}L)", DATETIME)
    return Value(f"from_utc_timestamp({moment}, '{name}')", DATETIME)


def instant(rows: Rows, clock: Value, zone: Value | None = None) -> Value:
    """A time that the zone skips or repeats counts by the earlier offset. Hive's own function errs near either."""
    where = zone_named(name := zone.constant if zone else rows.zone)
    if clock.constant:
        return literal_as(clock.constant, TIMESTAMP, name)
    if where is UTC:
        return replace(clock, type=TIMESTAMP)
    local = micros(rows, clock)
    if (offset := where.utcoffset(None)) is not None:
        return from_micros(rows, f"({local} - {offset // timedelta(microseconds=1)}L)", TIMESTAMP)
    before, after = (offset_at(rows, f"({local} {sign} {DAY}L)", zone) for sign in "-+")
    fits = [f"{offset_at(rows, f'({local} - {one})', zone)} = {one}" for one in (before, after)]
    return from_micros(rows, f"({local} - if({fits[1]} AND NOT {fits[0]}, {after}, {before}))", TIMESTAMP)


def offset_at(rows: Rows, count: str, zone: Value | None) -> str:
    moment = from_micros(rows, count, TIMESTAMP)
    return rows.short(f"({micros(rows, civil(rows, moment, zone))} - {moment.micros})")


def _floor(count: str, size: int) -> str:
    return f"(({count} - pmod({count}, {size}L)) DIV {size}L)"


def _months(rows: Rows, date: object) -> str:
    return rows.short(f"({field(rows, date, 'YEAR')} * 12 + {field(rows, date, 'MONTH')} - 1)")


def _first_of(rows: Rows, months: str) -> Value:
    sql = "CAST(if(#0 BETWEEN 12 AND 119999, printf('%04d-%02d-01', #0 DIV 12, #0 % 12 + 1), NULL) AS date)"
    return Value(rows.fill(sql, months), DATE)


def _unknown(part: Value) -> Untranslatable:
    return Untranslatable(f"the part {part.constant} here")


def add_to_date(rows: Rows, date: Value, count: Value, part: Value) -> Value:
    if part.constant in ("DAY", "WEEK"):
        return Value(f"date_add({date}, CAST({count}{' * 7' if part.constant == 'WEEK' else ''} AS int))", DATE)
    if part.constant not in _MONTHS:
        raise _unknown(part)
    # Hive's add_months would take the 28th of February to the 31st of March.
    months = rows.short(f"({_months(rows, date)} + {count} * {_MONTHS[part.constant]})")
    length = rows.fill(
        "coalesce(datediff(#1, #0), 31)",
        first := rows.short(_first_of(rows, months)),
        _first_of(rows, f"({months} + 1)"),
    )
    return Value(
        f"date_add({first}, CAST(least({field(rows, date, 'DAY')}, CAST({length} AS bigint)) - 1 AS int))", DATE
    )


def _add_to_time(rows: Rows, moment: Value, count: Value, part: Value) -> Value:
    start = micros(rows, moment)
    if size := (_MICROS | {"DAY": DAY, "WEEK": 7 * DAY}).get(part.constant):
        return from_micros(rows, f"({start} + {count} * {size}L)", moment.type)
    date = add_to_date(rows, date_of(rows, moment), count, part)
    return from_micros(rows, f"({days(date)} * {DAY}L + pmod({start}, {DAY}L))", moment.type)


def _backwards(add: Callable[..., Value]) -> Callable[..., Value]:
    return lambda rows, start, count, part: add(rows, start, Value(f"(- {count})", INT64), part)


def truncate_date(rows: Rows, date: Value, part: Value) -> Value:
    name = part.constant
    if name in _FIRST_WEEKDAY:
        return from_days(rows.fill(f"#0 - pmod(#0 + {4 - _FIRST_WEEKDAY[name]}, 7)", days(date)))
    if name in _MONTHS:
        return _first_of(rows, rows.fill(f"(#0 - #0 % {_MONTHS[name]})", _months(rows, date)))
    if name != "DAY":
        raise _unknown(part)
    return date


def _truncate_clock(rows: Rows, clock: Value, part: Value) -> Value:
    if part.constant in _MICROS:
        return from_micros(
            rows, f"({_floor(micros(rows, clock), _MICROS[part.constant])} * {_MICROS[part.constant]}L)", clock.type
        )
    return coerce(rows, truncate_date(rows, date_of(rows, clock), part), DATETIME)


def _truncate_instant(rows: Rows, moment: Value, part: Value, zone: Value | None = None) -> Value:
    clock = civil(rows, moment, zone)
    if part.constant in _MICROS:
        return from_micros(
            rows, f"({micros(rows, moment)} - pmod({micros(rows, clock)}, {_MICROS[part.constant]}L))", TIMESTAMP
        )
    return instant(rows, _truncate_clock(rows, clock, part), zone)


def _last_day(rows: Rows, date: Value, part: Value | None = None) -> str:
    if not (size := _MONTHS.get(part.constant if part else "MONTH")):
        raise Untranslatable("LAST_DAY of a week")
    following = _first_of(rows, rows.fill(f"(#0 - #0 % {size} + {size})", _months(rows, date)))
    return f"if({date} IS NULL, NULL, coalesce(date_add({following}, -1), CAST('9999-12-31' AS date)))"


def _dates_apart(rows: Rows, end: Value, start: Value, part: Value) -> str:
    """How many of the part's boundaries lie between them."""
    if part.constant in _MONTHS:
        return "({} - {})".format(*(f"{_months(rows, one)} DIV {_MONTHS[part.constant]}" for one in (end, start)))
    if part.constant in _FIRST_WEEKDAY:
        weeks = (_floor(rows.short(f"({days(one)} + {4 - _FIRST_WEEKDAY[part.constant]})"), 7) for one in (end, start))
        return "({} - {})".format(*weeks)
    if part.constant != "DAY":
        raise _unknown(part)
    return f"CAST(datediff({end}, {start}) AS bigint)"


def _clocks_apart(rows: Rows, end: Value, start: Value, part: Value) -> str:
    if part.constant in _MICROS:
        return "({} - {})".format(*(_floor(micros(rows, one), _MICROS[part.constant]) for one in (end, start)))
    return _dates_apart(rows, date_of(rows, end), date_of(rows, start), part)


def _instants_apart(rows: Rows, end: Value, start: Value, part: Value) -> str:
    """How many whole parts."""
    if not (size := (_MICROS | {"DAY": DAY}).get(part.constant)):
        raise _unknown(part)
    return f"(({micros(rows, end)} - {micros(rows, start)}) DIV {size}L)"


def of_a_date(rows: Rows, name: str, date: Value) -> str:
    if name in ("YEAR", "MONTH", "DAY"):
        return field(rows, date, name)
    if name == "QUARTER":
        return f"(({field(rows, date, 'MONTH')} + 2) DIV 3)"
    if name == "DAYOFWEEK":
        return f"(pmod({days(date)} + 4, 7) + 1)"
    if name == "DAYOFYEAR":
        return rows.fill(
            "CAST(datediff(#0, CAST(concat(substr(CAST(#0 AS string), 1, 4), '-01-01') AS date)) + 1 AS bigint)", date
        )
    if name in ("ISOWEEK", "ISOYEAR"):
        thursday = from_days(rows.fill("#0 - pmod(#0 + 3, 7) + 3", days(date)))
        return (
            field(rows, thursday, "YEAR")
            if name == "ISOYEAR"
            else f"(({of_a_date(rows, 'DAYOFYEAR', thursday)} + 6) DIV 7)"
        )
    if name in _FIRST_WEEKDAY:
        weekday = f"pmod({days(date)} + {4 - _FIRST_WEEKDAY[name]}, 7)"
        return f"(({of_a_date(rows, 'DAYOFYEAR', date)} + 6 - {weekday}) DIV 7)"
    raise Untranslatable(f"EXTRACT of {name}")


def _extract(rows: Rows, part: Value, clock: Value) -> Value:
    name = part.constant
    if clock.type == DATETIME and name in ("DATE", "DATETIME"):
        return date_of(rows, clock) if name == "DATE" else clock
    if clock.type == DATETIME and name in _PLACES:
        return Value(field(rows, clock, name), INT64)
    if name in _MICROS:
        return Value(f"(pmod({micros(rows, clock)}, 1000000L) DIV {_MICROS[name]}L)", INT64)
    return Value(of_a_date(rows, name, clock if clock.type == DATE else date_of(rows, clock)), INT64)


def now(rows: Rows) -> Value:
    """`current_timestamp` is the time in the server's zone."""
    return from_micros(rows, "(unix_timestamp() * 1000000L)", TIMESTAMP)


def _count_days(rows: Rows, first: Value, last: Value, count: Value | None = None, part: Value | None = None) -> Value:
    if count and part and (part.constant not in ("DAY", "WEEK") or count.constant <= 0):
        raise Untranslatable("GENERATE_DATE_ARRAY in other steps than days or weeks forward")
    step = count.constant * (7 if part.constant == "WEEK" else 1) if count and part else 1
    start = rows.short(first)
    length = rows.fill(f"if(#0 < 0, 0L, #0 DIV {step} + 1)", f"CAST(datediff({last}, {start}) AS bigint)")
    return Value(
        "", typed.array_of(DATE), series=(length, lambda place: Value(f"date_add({start}, {place} * {step})", DATE))
    )


def _in_any_zone(signature: str, hive: Callable[..., str | Value]) -> tuple[Rule, Rule]:
    return Rule(signature, hive), Rule(signature.replace(" ->", " 'STRING' ->"), hive)


def _since_1970(size: int, rows: Rows, moment: Value) -> str:
    return _floor(micros(rows, moment), size) if size > 1 else micros(rows, moment)


def _from_1970(size: int, rows: Rows, count: Value) -> Value:
    return from_micros(rows, f"({count} * {size}L)" if size > 1 else count, TIMESTAMP)


_ADD, _SUB, _TRUNC, _DIFF = (
    f"DATE_{verb}|DATETIME_{verb}|TIMESTAMP_{verb}" for verb in ("ADD", "SUB", "TRUNC", "DIFF")
)
_UNIX = {"SECONDS": 10**6, "MILLIS": 1000, "MICROS": 1}

RULES = (
    Rule("CURRENT_TIMESTAMP -> TIMESTAMP", now),
    *_in_any_zone("CURRENT_DATETIME -> DATETIME", lambda rows, *zone: civil(rows, now(rows), *zone)),
    *_in_any_zone("CURRENT_DATE -> DATE", lambda rows, *zone: date_of(rows, civil(rows, now(rows), *zone))),
    Rule("DATE DATE -> DATE", lambda rows, date: date),
    Rule("DATE DATETIME -> DATE", date_of),
    *_in_any_zone("DATE TIMESTAMP -> DATE", lambda rows, *given: date_of(rows, civil(rows, *given))),
    Rule("DATE INT64 INT64 INT64 -> DATE", make_date),
    Rule("DATETIME DATETIME -> DATETIME", lambda rows, clock: clock),
    *_in_any_zone("DATETIME TIMESTAMP -> DATETIME", civil),
    Rule(
        "DATETIME INT64 INT64 INT64 INT64 INT64 INT64 -> DATETIME",
        lambda rows, *numbers: make_datetime(rows, make_date(rows, *numbers[:3]), *numbers[3:]),
    ),
    Rule("TIMESTAMP TIMESTAMP -> TIMESTAMP", lambda rows, moment: moment),
    *_in_any_zone("TIMESTAMP DATETIME -> TIMESTAMP", instant),
    Rule("+ DATE INT64 -> DATE", "date_add(#0, CAST(#1 AS int))"),
    Rule("- DATE INT64 -> DATE", "date_add(#0, CAST(- #1 AS int))"),
    Rule("DATE_ADD DATE INT64 PART -> DATE", add_to_date),
    Rule("DATE_SUB DATE INT64 PART -> DATE", _backwards(add_to_date)),
    Rule("TIMESTAMP_ADD TIMESTAMP INT64 PART -> TIMESTAMP", _add_to_time),
    Rule("TIMESTAMP_SUB TIMESTAMP INT64 PART -> TIMESTAMP", _backwards(_add_to_time)),
    *(Rule(f"+|{_ADD} {kind} INT64 PART -> {kind}", _add_to_time) for kind in ("DATETIME", "TIMESTAMP")),
    *(Rule(f"-|{_SUB} {kind} INT64 PART -> {kind}", _backwards(_add_to_time)) for kind in ("DATETIME", "TIMESTAMP")),
    Rule("DATE_TRUNC DATE PART -> DATE", truncate_date),
    *_in_any_zone("TIMESTAMP_TRUNC TIMESTAMP PART -> TIMESTAMP", _truncate_instant),
    Rule(f"{_TRUNC} DATETIME PART -> DATETIME", _truncate_clock),
    *_in_any_zone(f"{_TRUNC} TIMESTAMP PART -> TIMESTAMP", _truncate_instant),
    Rule("DATE_DIFF DATE DATE PART -> INT64", _dates_apart),
    Rule("TIMESTAMP_DIFF TIMESTAMP TIMESTAMP PART -> INT64", _instants_apart),
    Rule(f"{_DIFF} DATETIME DATETIME PART -> INT64", _clocks_apart),
    Rule(f"{_DIFF} TIMESTAMP TIMESTAMP PART -> INT64", _instants_apart),
    Rule("LAST_DAY DATE -> DATE", _last_day),
    Rule("LAST_DAY DATE PART -> DATE", _last_day),
    *(Rule(f"EXTRACT PART {kind} -> ANY", _extract) for kind in ("DATE", "DATETIME")),
    *_in_any_zone(
        "EXTRACT PART TIMESTAMP -> ANY", lambda rows, part, *given: _extract(rows, part, civil(rows, *given))
    ),
    Rule("UNIX_DATE DATE -> INT64", days("#0")),
    Rule("DATE_FROM_UNIX_DATE INT64 -> DATE", from_days("#0").sql),
    *(Rule(f"UNIX_{unit} TIMESTAMP -> INT64", partial(_since_1970, size)) for unit, size in _UNIX.items()),
    *(Rule(f"TIMESTAMP_{unit} INT64 -> TIMESTAMP", partial(_from_1970, size)) for unit, size in _UNIX.items()),
    Rule("GENERATE_DATE_ARRAY DATE DATE -> [DATE]", _count_days),
    Rule("GENERATE_DATE_ARRAY DATE DATE 'INT64' PART -> [DATE]", _count_days),
)
