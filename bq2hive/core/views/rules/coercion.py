"""The conversions that GoogleSQL makes unasked. Hive has others, so each is written out."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from zoneinfo import ZoneInfo, available_timezones

from bq2hive.core.views import typed
from bq2hive.core.views.refusal import Untranslatable
from bq2hive.core.views.rows import Rows
from bq2hive.core.views.typed import DATE, DATETIME, FLOAT64, INT64, NULL, NUMERIC, STRING, TIMESTAMP, Type, Value

DECIMAL_TEXT = "regexp_replace(regexp_replace(format_number(#0, 9), '[^0-9-]', ''), '(\\\\d{9})$', '.$1')"
"""With all nine places. On some Hives a cast of a long decimal is NULL."""
_WIDER = {
    (INT64, NUMERIC): f"CAST(#0 AS {NUMERIC.hive})",
    (INT64, FLOAT64): "CAST(#0 AS double)",
    (NUMERIC, FLOAT64): f"CAST({DECIMAL_TEXT} AS double)",
    (DATE, DATETIME): "CAST(concat(CAST(#0 AS string), ' 00:00:00') AS timestamp)",
}
_TIME = re.compile(r"(\d{4})-(\d\d?)-(\d\d?)(?:[ Tt](\d\d?):(\d\d?):(\d\d?)(?:\.(\d{1,6}))?)? *(\S*)")


def may_become(value: Value, wanted: Type) -> bool:
    given = value.type
    if given in (wanted, NULL) or (given, wanted) in _WIDER:
        return True
    if value.constant is not None:
        return (given, wanted) == (FLOAT64, NUMERIC) or (given == STRING and wanted in (DATE, DATETIME, TIMESTAMP))
    if given.members and len(given.members) == len(wanted.members):
        return all(map(may_become, (inner for _, inner in typed.members_of(value)), (m.type for m in wanted.members)))
    if given.element and wanted.element and value.items is not None:
        return all(may_become(item, wanted.element) for item in value.items)
    return bool(given.element) and _without_names(given) == _without_names(wanted)


def common_type(values: Sequence[Value]) -> Type | None:
    """A literal gives way to a column, as far as it can."""
    known = [value for value in values if value.type != NULL]
    if not known:
        return INT64
    if all(len(value.type.members) == len(known[0].type.members) > 0 for value in known):
        columns = zip(*([inner for _, inner in typed.members_of(value)] for value in known), strict=True)
        members = [
            m._replace(type=t) for m, c in zip(known[0].type.members, columns, strict=True) if (t := common_type(c))
        ]
        return Type("STRUCT", tuple(members)) if len(members) == len(known[0].type.members) else None
    candidates = sorted(known, key=lambda value: value.constant is not None or value.items is not None)
    return next((one.type for one in candidates if all(may_become(value, one.type) for value in known)), None)


def coerce(rows: Rows, value: Value, wanted: Type) -> Value:
    if not may_become(value, wanted):
        raise Untranslatable(f"a change from {value.type} to {wanted}")
    if value.type == wanted:
        return value
    if value.type == NULL:
        return Value(typed.fail(wanted), wanted) if value.fails else typed.null(wanted)
    if value.constant is not None:
        return literal_as(value.constant, wanted, rows.zone)
    if (value.type, wanted) in _WIDER:
        return Value(rows.fill(_WIDER[value.type, wanted], value), wanted)
    if wanted.element and value.items is not None:
        return typed.make_array(wanted.element, [coerce(rows, item, wanted.element) for item in value.items])
    if _without_names(value.type) == _without_names(wanted) and not value.items:
        return Value(value.sql, wanted)
    value = value if value.items else Value(rows.short(value), value.type)
    pairs = zip(typed.members_of(value), wanted.members, strict=True)
    made = typed.make_struct(wanted, [coerce(rows, inner, member.type) for (_, inner), member in pairs])
    return made if value.items else Value(f"if({is_null(rows, value)}, NULL, {made})", wanted)


def is_null(rows: Rows, value: Value) -> str:
    """Before 4.0, Hive's optimiser takes every array and struct for not NULL."""
    if value.items is not None:
        return "FALSE"
    if value.type.element:
        return f"(coalesce(size({value}), -1) < 0)"
    if value.type.members and rows.hive_version < 4:
        raise Untranslatable("a test of whether a struct is NULL, which Hive gets wrong before 4.0")
    return f"({value} IS NULL)"


def literal_as(given: object, wanted: Type, zone: str) -> Value:
    if wanted in (NUMERIC, FLOAT64):
        number = Decimal(str(given))
        if wanted == NUMERIC and -int(number.normalize().as_tuple().exponent) > 9:
            raise Untranslatable(f"the literal {given} as a NUMERIC")
        return typed.constant(number if wanted == NUMERIC else float(number))
    found = _TIME.fullmatch(str(given).strip())
    try:
        if not found or (found[8] and wanted != TIMESTAMP) or (found[4] and wanted == DATE):
            raise ValueError
        year, month, day, hour, minute, second = (int(number or 0) for number in found.groups()[:6])
        moment = datetime(year, month, day, hour, minute, second, int((found[7] or "").ljust(6, "0")))
        if wanted == TIMESTAMP:
            moment = moment.replace(tzinfo=zone_named(found[8] or zone)).astimezone(UTC).replace(tzinfo=None)
    except (ValueError, OverflowError):
        raise Untranslatable(f"the literal '{given}' as a {wanted}") from None
    return typed.constant(date(year, month, day) if wanted == DATE else moment, wanted)


def zone_named(name: str) -> tzinfo:
    """Hive would take a name that it does not know for UTC."""
    if name.upper() in ("Z", "UTC", "ETC/UTC", "GMT"):
        return UTC
    if found := re.fullmatch(r"(?:UTC)?([+-])(\d\d?)(?::?(\d\d))?", name):
        return timezone(int(f"{found[1]}1") * timedelta(hours=int(found[2]), minutes=int(found[3] or 0)))
    if "/" not in name or name not in _ZONES:
        raise Untranslatable(f"the time zone {name}")
    return ZoneInfo(name)


_ZONES = available_timezones()


def _without_names(kind: Type) -> Type:
    members = tuple(member._replace(name="", type=_without_names(member.type)) for member in kind.members)
    return replace(kind, members=members, element=kind.element and _without_names(kind.element))
