"""The ways to write a table's files, and what one Hive was seen to make of each."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from bq2hive.core.values.arrays import map_table_leaves, numbers
from bq2hive.core.values.hazards import (
    ADDED_FIELD,
    CALENDAR_GAP_DAYS,
    CLOCK_GAP,
    DAY_MICROS,
    EVERY_PLACE,
    Hazard,
)


@dataclass(frozen=True)
class Encoding:
    """`julian` stores days before 1582 as the older Hives count them. `by_hive` means that Hive writes the files."""

    name: str
    format: str
    int96: bool = False
    julian: bool = False
    by_hive: bool = False


ENCODINGS = {
    encoding.name: encoding
    for encoding in (
        Encoding("parquet-int64", "parquet"),
        Encoding("parquet-int96", "parquet", int96=True),
        Encoding("parquet-int96-julian", "parquet", int96=True, julian=True),
        Encoding("orc", "orc"),
        Encoding("orc-julian", "orc", julian=True),
        Encoding("parquet-by-hive", "parquet", by_hive=True),
        Encoding("orc-by-hive", "orc", by_hive=True),
    )
}


@dataclass(frozen=True)
class EncodingSupport:
    """What the probe saw of one encoding.

    `misread` is wrong in `SELECT *` or in a job on default settings. `misread_by_rows` is wrong even with Hive's
    row-by-row reader, which is the one that bq2hive has Hive use when it rewrites files.
    """

    encoding: Encoding
    misread: frozenset[Hazard] = frozenset()
    misread_by_rows: frozenset[Hazard] = frozenset()


@dataclass(frozen=True)
class HiveProfile:
    """`readings` holds the usable encodings, best first. `codecs` holds, for each format, those that Hive reads.

    With a `scope`, it says nothing of other hazards than those, and those of scalar columns.
    """

    readings: tuple[EncodingSupport, ...]
    codecs: dict[str, tuple[str, ...]]
    zone: str | None = None
    scope: frozenset[Hazard] | None = None

    def covers(self, hazards: Collection[Hazard] | None) -> bool:
        """None stands for every hazard."""
        if self.scope is None or hazards is None:
            return self.scope is None
        return all(hazard.place == "column" or hazard in self.scope for hazard in hazards)

    def reading(self, name: str) -> EncodingSupport | None:
        return next((reading for reading in self.readings if reading.encoding.name == name), None)

    def candidates(self, wanted_format: str) -> list[EncodingSupport]:
        return [reading for reading in self.readings if wanted_format in ("auto", reading.encoding.format)]

    def codec(self, file_format: str, wanted: str) -> str:
        return next(
            (codec for codec in (wanted, *_BEST_CODECS[file_format]) if codec in self.codecs[file_format]), "none"
        )

    @property
    def zone_to_search(self) -> str | None:
        """Looking for skipped clock times takes a moment, so it is done only where they matter."""
        matters = any(hazard.kind == CLOCK_GAP for reading in self.readings for hazard in reading.misread)
        return self.zone if matters else None


CODECS = ("zstd", "snappy", "gzip")
# zstd is both small and quick to write. gzip is slow, but with Snappy ORC is a quarter larger than Parquet.
_BEST_CODECS = {"parquet": CODECS, "orc": ("zstd", "gzip", "snappy")}
FLAWLESS = HiveProfile(
    tuple(EncodingSupport(ENCODINGS[name]) for name in ("parquet-int64", "parquet-int96", "orc")),
    {"parquet": CODECS, "orc": CODECS},
)


def for_any_hive(profile: HiveProfile) -> HiveProfile:
    """For a probe that saw only Spark's readers: takes as misread whatever Hive 2.3, 3.1 or 4.0 was seen to misread."""
    calendars = ("date_julian", "date_calendar_gap", "time_julian", "time_calendar_gap")
    kinds = {"parquet": calendars, "orc": (*calendars, "fraction_before_1970", "end_of_1969")}
    vectorised = {Hazard(kind, "array") for kind in ("empty_array", "null_array", "odd_map", "timestamp", ADDED_FIELD)}
    vectorised |= {Hazard("struct_of_nulls", "struct"), Hazard(ADDED_FIELD, "struct")}

    def doubted(reading: EncodingSupport) -> EncodingSupport:
        file_format = reading.encoding.format
        more = {Hazard(kind, place) for kind in kinds[file_format] for place in EVERY_PLACE}
        return replace(reading, misread=reading.misread | more | (vectorised if file_format == "parquet" else set()))

    codecs = {file_format: tuple(c for c in found if c != "zstd") for file_format, found in profile.codecs.items()}
    return replace(profile, readings=tuple(map(doubted, profile.readings)), codecs=codecs)


def to_julian(rows: pa.Table) -> pa.Table:
    """Moves old dates and timestamps so that a reader of the Julian calendar shows the same year, month and day."""

    def recount(values: pa.Array) -> pa.Array:
        if not pa.types.is_temporal(values.type) or not len(values):
            return values
        times, per_day = numbers(values), 1 if pa.types.is_date(values.type) else DAY_MICROS
        days = times // per_day
        if days.min() >= CALENDAR_GAP_DAYS.stop:
            return values
        shift = np.where(days < CALENDAR_GAP_DAYS.stop, np.searchsorted(_JULIAN_LEAPS, days, "right") - 2, 0)
        moved = (times + shift * per_day).astype(times.dtype)
        return pa.array(moved, mask=np.asarray(values.is_null())).view(values.type)

    return map_table_leaves(rows, recount, "date32", "timestamp")


# The calendars start two days apart, and drift by a day after each leap day that only the Julian one has.
_JULIAN_LEAPS = np.array([f"{year:04}-03-01" for year in range(100, 1600, 100) if year % 400], "M8[D]").view(np.int64)
