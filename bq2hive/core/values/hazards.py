"""Kinds of value that some Hive misreads in some kind of file, and how to find them in rows."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache, reduce
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bq2hive.core.model.schema import ELEMENT
from bq2hive.core.model.types import Column
from bq2hive.core.values.arrays import elements_of, is_collection, list_lengths, numbers
from bq2hive.core.values.shaping import arrow_type, hive_type_of

SECOND_MICROS = 1_000_000
DAY_MICROS = 86_400 * SECOND_MICROS
EPOCH = datetime(1970, 1, 1)


def _day(year: int, month: int, day: int) -> int:
    return (date(year, month, day) - EPOCH.date()).days


CALENDAR_GAP_DAYS = range(_day(1582, 10, 5), _day(1582, 10, 15))
_FIRST_DAY, _DAY_1900, _DAY_2262 = _day(1, 1, 1), _day(1900, 1, 1), _day(2262, 1, 1)


@dataclass(frozen=True)
class TimeSpan:
    """Dates or timestamps from `first` up to `end`, in days or microseconds since 1970."""

    family: str
    first: int
    end: int
    description: str
    only_fractions: bool = False


def _timestamps(first_day: int, end_day: int, description: str) -> TimeSpan:
    return TimeSpan("timestamp", first_day * DAY_MICROS, end_day * DAY_MICROS, description)


_GAP = CALENDAR_GAP_DAYS
TIME_SPANS = {
    "date_julian": TimeSpan("date", _FIRST_DAY, _GAP.start, "a date before 1582-10-05"),
    "date_calendar_gap": TimeSpan("date", _GAP.start, _GAP.stop, "a date from 1582-10-05 to 1582-10-14"),
    "time_julian": _timestamps(_FIRST_DAY, _GAP.start, "a timestamp before 1582-10-05"),
    "time_calendar_gap": _timestamps(_GAP.start, _GAP.stop, "a timestamp from 1582-10-05 to 1582-10-14"),
    "time_before_1900": _timestamps(_GAP.stop, _DAY_1900 - 1, "a timestamp between 1582 and 1900"),
    "time_turn_of_1900": _timestamps(_DAY_1900 - 1, _DAY_1900 + 1, "a timestamp within a day of 1900-01-01"),
    "time_after_2262": _timestamps(_DAY_2262, _day(9999, 12, 31) + 1, "a timestamp after 2261"),
    "fraction_before_1970": TimeSpan(
        "timestamp",
        _FIRST_DAY * DAY_MICROS,
        -SECOND_MICROS,
        "a timestamp before 1970 with a fraction of a second",
        True,
    ),
    "end_of_1969": TimeSpan("timestamp", 1 - SECOND_MICROS, 0, "a timestamp within the last second of 1969"),
}
CLOCK_GAP = "clock_gap"
ADDED_FIELD = "added_field"
KEY_FAMILIES = ("boolean", "bigint", "double", "decimal", "string", "binary", "date", "timestamp")
MAP_KINDS = {family: f"map_by_{family}" for family in KEY_FAMILIES}
PLACES = ("column", "array", "struct", "nested")
BESIDE_NESTED = " beside nested"
EVERY_PLACE = (*PLACES, *(place + BESIDE_NESTED for place in PLACES))
DESCRIPTIONS = {
    **{name: span.description for name, span in TIME_SPANS.items()},
    **{kind: f"a map's key of type {family}" for family, kind in MAP_KINDS.items()},
    CLOCK_GAP: "a timestamp that HiveServer2's zone skips when its clocks go forward",
    ADDED_FIELD: "a field that older files lack",
    "empty_array": "an empty array",
    "null_array": "a NULL array",
    "null_element": "a NULL inside an array",
    "long_array": "an array of more than 1,000 elements",
    "array_of_collections": "an array of arrays or of maps",
    "odd_map": "a map that is NULL or empty, or has a NULL value",
    "null_struct": "a NULL struct",
    "struct_of_nulls": "a struct whose fields are all NULL",
    "lone_empty_string": "an array whose only element is empty",
    "special_float": "NaN or an infinity",
    "negative_zero": "a negative zero",
}

_ARRAY_KINDS = ("empty_array", "null_array", "null_element", "long_array", "lone_empty_string", "array_of_collections")
_FAMILIES = (
    {name: span.family for name, span in TIME_SPANS.items()}
    | dict.fromkeys(_ARRAY_KINDS, "array")
    | dict.fromkeys(MAP_KINDS.values(), "map")
    | {CLOCK_GAP: "timestamp", "special_float": "double", "negative_zero": "double", "odd_map": "map"}
    | {"null_struct": "struct", "struct_of_nulls": "struct"}
)


class Hazard(NamedTuple):
    """A kind of value in a place, since Hive has separate readers for each place.

    The places are `column`, `array` (a column that is an array or a map of scalars), `struct` (a scalar field of a
    column) and `nested` (anything else). A `kind` is in DESCRIPTIONS, or is a Hive type and means any value of it.
    """

    kind: str
    place: str

    def __str__(self) -> str:
        return DESCRIPTIONS.get(self.kind, f"a value of type {self.kind}")


Findings = dict[Hazard, dict[str, str]]
"""For each hazard, the dotted Hive paths that hold it, each with an example."""


def find_hazards(rows: pa.Table, zone: str | None) -> Findings:
    found: Findings = {}
    has_nested = any(map(is_nested, rows.schema.types))
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        for chunk in column.chunks:
            for path, place, values in _places(chunk, name, "column"):
                for kind, example in _kinds(values, zone):
                    holder = f"{path}.key" if kind in MAP_KINDS.values() else path
                    found.setdefault(Hazard(kind, in_table(place, has_nested)), {}).setdefault(holder, example)
    return found


def possible_hazards(schema: pa.Schema, among: Collection[Hazard]) -> set[Hazard]:
    """Those that rows of this schema could hold."""
    has_nested = any(map(is_nested, schema.types))
    present = {
        (re.split(r"[<(]", hive_type_of(values.type))[0], in_table(place, has_nested))
        for field in schema
        for _, place, values in _places(pa.nulls(0, field.type), field.name, "column")
    }
    return {hazard for hazard in among if (_FAMILIES.get(hazard.kind, hazard.kind), hazard.place) in present}


def added_hazards(columns: Sequence[Column], added_paths: Collection[str]) -> set[Hazard]:
    kinds = {column.source.name.lower(): arrow_type(column) for column in columns}
    has_nested = any(map(is_nested, kinds.values()))

    def place(kind: pa.DataType) -> str:
        flat = "array" if is_collection(kind) else "struct" if pa.types.is_struct(kind) else "column"
        return "nested" if is_nested(kind) else in_table(flat, has_nested)

    changed = (kind for name, kind in kinds.items() if any(f"{path}.".startswith(f"{name}.") for path in added_paths))
    return {Hazard(ADDED_FIELD, place(kind)) for kind in changed}


def is_nested(kind: pa.DataType) -> bool:
    kind = kind.field(0).type if pa.types.is_map(kind) else kind
    return any(pa.types.is_nested(kind.field(number).type) for number in range(kind.num_fields))


def in_table(place: str, has_nested: bool) -> str:
    """One nested column keeps Hive from vectorising any of a Parquet table, which changes how the others are read."""
    return place + BESIDE_NESTED if has_nested and place in ("array", "struct") else place


def inner_place(place: str, is_array: bool, holds_nested: bool = False) -> str:
    if place != "column" or holds_nested:
        return "nested"
    return "array" if is_array else "struct"


def _places(values: pa.Array, path: str, place: str) -> Iterator[tuple[str, str, pa.Array]]:
    if is_collection(values.type):
        place, elements = inner_place(place, True, is_nested(values.type)), elements_of(values)
        yield path, place, values
        if pa.types.is_map(values.type):
            for name, child in zip(("key", "value"), elements.flatten(), strict=True):
                yield from _places(child, f"{path}.{name}", place)
        else:
            yield from _places(elements, f"{path}.{ELEMENT}" if is_collection(elements.type) else path, place)
    elif pa.types.is_struct(values.type):
        place = inner_place(place, False)
        yield path, place, values
        for name, child in zip(values.type.names, values.flatten(), strict=True):
            yield from _places(child, f"{path}.{name}", place)
    else:
        yield path, place, values


def _kinds(values: pa.Array, zone: str | None) -> Iterator[tuple[str, str]]:
    kind = values.type
    if pa.types.is_list(kind):
        lengths = pc.min_max(pc.list_value_length(values)).as_py()
        checks = {
            "empty_array": lengths["min"] == 0,
            "long_array": (lengths["max"] or 0) > 1000,
            "null_array": values.null_count,
            "null_element": values.flatten().null_count,
            "lone_empty_string": lone_empty_strings(values).any(),
            "array_of_collections": is_collection(kind.value_type),
        }
        yield from ((name, "") for name, holds in checks.items() if holds)
    elif pa.types.is_map(kind):
        sizes = list_lengths(values)
        odd = not sizes.all() or elements_of(values).field(1).null_count
        by_key = MAP_KINDS[hive_type_of(kind.key_type).partition("(")[0]]
        checks = {by_key: sizes.any(), "odd_map": odd, "long_array": (sizes > 1000).any()}
        yield from ((name, "") for name, holds in checks.items() if holds)
    elif pa.types.is_struct(kind):
        if values.null_count:
            yield "null_struct", ""
        fields = values.flatten()
        if all(field.null_count > values.null_count for field in fields):
            blank = reduce(pc.and_, (field.is_null() for field in fields))
            if blank.true_count > values.null_count:
                yield "struct_of_nulls", ""
    elif values.null_count < len(values):
        family = hive_type_of(kind).partition("(")[0]
        yield family, ""
        if family == "double":
            bits = numbers(values)
            if bits.min() == -(2**63):
                yield "negative_zero", ""
            if not np.isfinite(bits.view(np.float64)).all():
                yield "special_float", ""
        if family in ("date", "timestamp"):
            for name, hits in time_hazards(numbers(values), family, zone):
                yield name, str(values[int(hits.argmax())])


def lone_empty_strings(lists: pa.Array) -> np.ndarray:
    lengths = list_lengths(lists)
    lone = (lengths == 1) & (lists.type.value_type in (pa.string(), pa.binary()))
    if lone.any():
        lone[lone] = np.asarray(pc.binary_length(lists.flatten()).fill_null(1))[(np.cumsum(lengths) - 1)[lone]] == 0
    return lone


def time_hazards(times: np.ndarray, family: str, zone: str | None) -> Iterator[tuple[str, np.ndarray]]:
    lowest, highest = times.min(), times.max()
    for name, span in TIME_SPANS.items():
        if span.family == family and lowest < span.end and highest >= span.first:
            hits = (times >= span.first) & (times < span.end)
            if span.only_fractions:
                hits &= times % SECOND_MICROS != 0
            if hits.any():
                yield name, hits
    if family == "timestamp" and zone and len(clock_gaps(zone)):
        # Clock rules repeat with the calendar, every 400 years.
        cycle, last = 146_097 * DAY_MICROS, _day(2500, 1, 1) * DAY_MICROS
        folded = times if highest < last else np.where(times < last, times, (times - last) % cycle + last - cycle)
        hits = (np.searchsorted(clock_gaps(zone), folded, side="right") % 2 == 1) & (times != 0)
        if hits.any():
            yield CLOCK_GAP, hits


def is_utc(zone: str | None) -> bool:
    return zone is not None and ZoneInfo(zone).utcoffset(None) == timedelta()


@lru_cache
def clock_gaps(zone: str) -> np.ndarray:
    """The starts and ends, alternating, of the wall-clock times from 1900 to 2500 that a zone skips."""
    rules, step = ZoneInfo(zone), 4 * 86_400
    if rules.utcoffset(None) is not None:  # a fixed offset skips nothing
        return np.array([], np.int64)

    def offset(second: int) -> int:
        moment = EPOCH.replace(tzinfo=UTC) + timedelta(seconds=second)
        return int((moment.astimezone(rules).utcoffset() or timedelta()).total_seconds())

    bounds, before = [], offset(_DAY_1900 * 86_400)
    for second in range(_DAY_1900 * 86_400, _day(2500, 1, 1) * 86_400, step):
        after = offset(second + step)
        if after > before:
            low, high = second, second + step
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if offset(middle) == before else (low, middle)
            bounds += [high + before, high + after]
        before = after
    return np.array(bounds, np.int64) * SECOND_MICROS
