"""The rows that the probe has Hive read: every kind of value, in every place where Hive has a separate reader."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cache
from itertools import cycle, islice
from typing import Any

import pyarrow as pa

from bq2hive.core.model.schema import Field
from bq2hive.core.model.types import Column
from bq2hive.core.values.hazards import ADDED_FIELD, CLOCK_GAP, EPOCH, MAP_KINDS, PLACES, Hazard, clock_gaps, in_table
from bq2hive.core.values.shaping import arrow_type

ROWS = 8
ID = Column("id", Field("id", "INT64"), "bigint")
_ZONES_TO_TRY = ("America/New_York", "Europe/Berlin", "Europe/London", "Australia/Sydney", "America/Sao_Paulo")


def _dates(*texts: str) -> list[date]:
    return list(map(date.fromisoformat, texts))


def _times(*texts: str) -> list[datetime]:
    return list(map(datetime.fromisoformat, texts))


_SAMPLES: list[tuple[str, str, list[Any]]] = [
    ("boolean", "boolean", [True, False]),
    ("tinyint", "tinyint", [-128, 127]),
    ("smallint", "smallint", [-32768, 32767]),
    ("int", "int", [-(2**31), 2**31 - 1]),
    ("bigint", "bigint", [-(2**63), 2**63 - 1, 0]),
    ("float", "float", [1.5, -2.25]),
    ("double", "double", [0.1, 5e-324, 1.7976931348623157e308]),
    ("special_float", "double", [math.nan, math.inf, -math.inf, 1.0]),
    ("negative_zero", "double", [-0.0, 1.0]),
    ("decimal", "decimal(9,2)", [Decimal("-1234567.89"), Decimal("0.01"), Decimal(0)]),
    ("decimal", "decimal(18,0)", [Decimal(10**18 - 1), Decimal(-1)]),
    ("decimal", "decimal(38,9)", [Decimal("99999999999999999999999999999.999999999"), Decimal("-0.000000001")]),
    ("string", "string", ["it's 50%", "é日本😀", "a\nb\r\x01\t", "\\N"]),
    ("binary", "binary", [b"\x00\xff\n", b"QUJD"]),
    ("date", "date", _dates("2024-02-29", "1969-12-31", "1582-10-15", "1899-12-31", "9999-12-31")),
    ("date_julian", "date", _dates("0001-01-01", "0100-03-01", "1000-02-28", "1500-03-01", "1582-10-04")),
    ("date_calendar_gap", "date", _dates("1582-10-05", "1582-10-14")),
    (
        "timestamp",
        "timestamp",
        _times("2024-01-15 12:00", "2024-07-01 08:00:00.123456", "1970-01-01", "1960-06-01 12:00"),
    ),
    ("time_julian", "timestamp", _times("0001-01-01", "1000-03-01 12:00", "1500-03-01", "1582-10-04 23:59:59")),
    ("time_calendar_gap", "timestamp", _times("1582-10-05", "1582-10-10 12:00", "1582-10-14 23:59:59")),
    (
        "time_before_1900",
        "timestamp",
        _times("1582-10-15", "1600-01-01", "1753-01-01", "1883-11-18 12:00", "1899-12-30"),
    ),
    ("time_turn_of_1900", "timestamp", _times("1899-12-31", "1899-12-31 23:59:59", "1900-01-01", "1900-01-01 12:00")),
    ("time_after_2262", "timestamp", _times("2262-04-12", "9999-12-31", "9999-12-31 23:59:59.999999", "3000-07-01")),
    (
        "fraction_before_1970",
        "timestamp",
        _times("1960-01-01 00:00:00.25", "1969-12-31 23:59:58.999999", "1920-06-01 12:00:00.000001"),
    ),
    ("end_of_1969", "timestamp", _times("1969-12-31 23:59:59.5", "1969-12-31 23:59:59.000001")),
]


@dataclass(frozen=True)
class Trial:
    """One column. `declared` is how the table declares it, and `stored` how the file holds it, if at all."""

    hazard: Hazard
    declared: Column
    stored: Column | None
    values: list[Any]

    @property
    def builds_on(self) -> Hazard | None:
        """If ordinary values of its type are misread in its place, there is no need to try it."""
        leaf = self.declared.fields[0] if self.declared.fields else self.declared
        ordinary = self.hazard.kind in (leaf.family, ADDED_FIELD, *MAP_KINDS.values())
        return None if ordinary or leaf.family != "timestamp" else Hazard(leaf.family, self.hazard.place)


def trials(
    zone: str | None, only_bigquerys: bool = False, scope: Collection[Hazard] | None = None
) -> dict[str, list[Trial]]:
    """By the table that they are tried in, one for each place. Scalar columns are tried whatever the `scope`."""
    designs = [*_designs(zone), *(() if only_bigquerys else _designs_of_other_writers())]
    tables: dict[str, list[Trial]] = {place: [] for place in PLACES}
    for number, (hazard, declared, stored, samples) in enumerate(designs):
        values = list(islice(cycle(samples), ROWS))
        for table in {hazard.place, "nested"} if hazard.place != "column" else {"column"}:
            name = f"{table}_{number}"
            named = [replace(column, name=name) if column else None for column in (declared, stored)]
            placed = Hazard(hazard.kind, in_table(hazard.place, table == "nested"))
            if scope is None or table == "column" or placed in scope:
                tables[table].append(Trial(placed, named[0] or declared, named[1], values))
    # Added columns come last, as they do in a table that has drifted. Hive 4 matches ORC columns by position.
    return {place: sorted(found, key=lambda trial: trial.stored is None) for place, found in tables.items() if found}


@cache
def every_hazard() -> frozenset[Hazard]:
    return frozenset(trial.hazard for tried in trials("UTC").values() for trial in tried)


def stored_rows(chosen: Sequence[Trial]) -> pa.Table:
    columns = {t.stored.name: pa.array(t.values, arrow_type(t.stored)) for t in chosen if t.stored}
    return pa.table({ID.name: pa.array(range(ROWS), pa.int64())} | columns)


def expected_rows(trial: Trial) -> pa.Table:
    return pa.table({trial.declared.name: pa.array(trial.values, arrow_type(trial.declared))})


def _scalar(name: str, kind: str, repeated: bool = False) -> Column:
    return Column(name, Field(name, "", repeated), kind, repeated)


def _struct(name: str, *fields: Column, repeated: bool = False) -> Column:
    return Column(name, Field(name, "", repeated), "struct", repeated, fields)


def _designs(zone: str | None) -> Iterator[tuple[Hazard, Column, Column | None, list[Any]]]:
    def plain(kind: str, place: str, column: Column, values: list[Any]) -> tuple[Hazard, Column, Column, list[Any]]:
        return Hazard(kind, place), column, column, values

    for kind, hive_type, samples in [*_SAMPLES, (CLOCK_GAP, "timestamp", _skipped_times(zone))]:
        one, many, with_null = _scalar("v", hive_type), _scalar("w", hive_type, True), [*samples, None]
        yield plain(kind, "column", one, with_null)
        yield plain(kind, "array", many, [[value, samples[0]] for value in samples])
        yield plain(kind, "struct", _struct("s", one, _scalar("n", "int")), [{"v": v, "n": 1} for v in with_null])
        yield plain(kind, "nested", _struct("s", one, many, repeated=True), [[{"v": v, "w": [v]}] for v in samples])
    number, text = _scalar("v", "bigint"), _scalar("t", "string")
    for element, value in (("bigint", 7), ("string", "x")):
        array = _scalar("w", element, True)
        shapes: list[tuple[str, Any]] = [("empty_array", []), ("null_array", None), ("long_array", [value] * 2500)]
        # A reader may take a NULL at the start of an array for the end of it.
        shapes += [("null_element", [value, None]), ("null_element", [None, value])]
        if element == "string":
            shapes.append(("lone_empty_string", [""]))
        for kind, odd in shapes:
            lists = [[value], odd, [value, value], odd, odd]
            yield plain(kind, "array", array, lists)
            yield plain(kind, "nested", _struct("s", number, array), [{"v": 1, "w": item} for item in lists])
            yield plain(kind, "nested", _struct("s", number, array, repeated=True), [[{"v": 1, "w": w}] for w in lists])
    for kind, odd_array in (("empty_array", []), ("null_array", None)):
        yield plain(kind, "nested", _struct("s", number, repeated=True), [[{"v": 1}], odd_array, [{"v": 2}]])
    structs = [{"v": 1, "t": "x"}, {"v": None, "t": "y"}]
    inner = _struct("i", number, text)
    for kind, odd in (("null_struct", None), ("struct_of_nulls", {"v": None, "t": None})):
        yield plain(kind, "struct", _struct("s", number, text), [*structs, odd])
        for repeated in (False, True):
            outer = [{"n": 1, "i": struct} for struct in (*structs, odd)]
            column = _struct("s", _scalar("n", "int"), inner, repeated=repeated)
            yield plain(kind, "nested", column, [[struct] for struct in outer] if repeated else outer)
    yield plain("struct_of_nulls", "nested", _struct("s", number, repeated=True), [[{"v": 1}], [{"v": None}]])
    added = (_scalar("a", "string"), _scalar("b", "bigint", True), _struct("c", number))
    for place, extra, wrap in (("struct", added[:1], False), ("nested", added, False), ("nested", added, True)):
        declared, stored = (_struct("s", number, text, *more, repeated=wrap) for more in (extra, ()))
        yield Hazard(ADDED_FIELD, place), declared, stored, [[structs[0]] if wrap else structs[0]]
    for place, column in zip(PLACES, (*added, _struct("d", number, repeated=True)), strict=True):
        yield Hazard(ADDED_FIELD, place), column, None, [None]


def _designs_of_other_writers() -> Iterator[tuple[Hazard, Column, Column, list[Any]]]:
    def collection(kind: str, *fields: Column) -> Column:
        return Column("c", Field("c", "", True), kind, True, fields)

    number, key = _scalar("v", "bigint"), _scalar("key", "string")
    numbers, maps = _scalar("w", "bigint", True), collection("map", key, number)
    ordinary = [[("a", 1)], [("b", 2), ("c", 3)]]
    odd = [[("a", None), ("b", 1)], [], [("c", 2)], None, [("d", 3)]]
    for hazard, column, values in (
        (Hazard("odd_map", "array"), maps, odd),
        (Hazard("odd_map", "nested"), _struct("s", number, maps), [{"v": 1, "c": one} for one in odd]),
        (Hazard("array_of_collections", "nested"), collection("array", numbers), [[[1, 2], [3]], [None], [[]], []]),
        (Hazard("array_of_collections", "nested"), collection("array", maps), [[one] for one in ordinary]),
    ):
        yield hazard, column, column, values
    for family, (hive_type, keys) in {s[0]: (s[1], s[2]) for s in _SAMPLES if s[0] in MAP_KINDS}.items():
        for place, item, value in (("array", number, 1), ("nested", numbers, [1, 2])):
            column = collection("map", _scalar("key", hive_type), item)
            entries = [(one, value) for one in keys[:2]]
            yield Hazard(MAP_KINDS[family], place), column, column, [entries, entries[:1], entries[1:]]


def _skipped_times(zone: str | None) -> list[datetime]:
    """The zone's first, last and some recent gaps. For an unknown zone, a gap of each of several."""
    starts: list[int] = []
    for name in [zone] if zone else _ZONES_TO_TRY:
        gaps = clock_gaps(name)[::2]
        recent = gaps[gaps < 1_500_000_000 * 10**6][-1:]
        starts += [*gaps[:1], *recent, *gaps[len(gaps) // 2 :][:1], *gaps[-1:]] if zone else [*recent]
    return [EPOCH + timedelta(microseconds=int(start), seconds=1) for start in starts] or _times("2024-01-15")
