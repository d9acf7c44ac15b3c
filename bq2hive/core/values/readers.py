"""Which dates and times Spark, Trino and Impala show wrong on their default settings, in each encoding.

A test holds Spark's and Trino's lines against the real engines. Impala's come from its source and its manual.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from bq2hive.core.values.encodings import Encoding
from bq2hive.core.values.hazards import CLOCK_GAP, TIME_SPANS, Hazard, is_utc

EVERY_TIMESTAMP = frozenset({"timestamp", CLOCK_GAP, *(k for k, s in TIME_SPANS.items() if s.family == "timestamp")})
_BEFORE_THE_REFORM = frozenset({"date_julian", "date_calendar_gap", "time_julian", "time_calendar_gap"})


@dataclass(frozen=True)
class Files:
    """What a reader's mistakes depend on. `zoned` says that the cluster is not in UTC."""

    format: str
    int96: bool
    julian: bool
    by_hive: bool
    zoned: bool

    @property
    def our_parquet(self) -> bool:
        return self.format == "parquet" and not self.by_hive

    @property
    def hives_parquet(self) -> bool:
        return self.format == "parquet" and self.by_hive


class Misreading(NamedTuple):
    """`setting` mends it, if any does."""

    reader: str
    applies: Callable[[Files], bool]
    kinds: frozenset[str]
    setting: str = ""


MISREADINGS = (
    Misreading("spark", lambda f: f.our_parquet and f.zoned, EVERY_TIMESTAMP, "spark.sql.session.timeZone=UTC"),
    Misreading("spark", lambda f: f.format == "orc" and f.zoned, frozenset({CLOCK_GAP}), "-Duser.timezone=UTC"),
    Misreading("spark", lambda f: f.format == "orc" and not f.julian, _BEFORE_THE_REFORM),
    Misreading(
        "spark",
        lambda f: f.hives_parquet and f.julian,
        _BEFORE_THE_REFORM,
        "spark.sql.parquet.datetimeRebaseModeInRead=LEGACY and spark.sql.parquet.int96RebaseModeInRead=LEGACY",
    ),
    Misreading("trino", lambda f: f.our_parquet and f.int96 and f.zoned, EVERY_TIMESTAMP, "hive.parquet.time-zone=UTC"),
    Misreading("trino", lambda f: f.julian, _BEFORE_THE_REFORM),
    Misreading("trino", lambda f: f.format == "orc" and f.by_hive, frozenset({"fraction_before_1970"})),
    Misreading(
        "impala",
        lambda f: f.hives_parquet and f.zoned,
        EVERY_TIMESTAMP,
        "CONVERT_LEGACY_HIVE_PARQUET_UTC_TIMESTAMPS=true",
    ),
    Misreading("impala", lambda f: f.julian, _BEFORE_THE_REFORM),
    # Its timestamps start in 1400.
    Misreading("impala", lambda f: True, frozenset({"time_julian"})),
)


@dataclass(frozen=True)
class Readers:
    """The site's `readers`, which are taken to run in HiveServer2's `zone`. A zone that is unknown may be any."""

    names: tuple[str, ...] = ()
    zone: str | None = "UTC"
    hive_version: int = 3

    def misreadings(self, encoding: Encoding, hazards: Collection[Hazard] | None = None) -> list[Misreading]:
        """Each with only the kinds that are among the `hazards`, if those are given."""
        julian = encoding.julian or (encoding.by_hive and self.hive_version != 3)
        files = Files(encoding.format, encoding.int96, julian, encoding.by_hive, not is_utc(self.zone))
        found = [one for one in MISREADINGS if one.reader in self.names and one.applies(files)]
        if hazards is None:
            return found
        kinds = {hazard.kind for hazard in hazards}
        return [one._replace(kinds=one.kinds & kinds) for one in found if one.kinds & kinds]

    def read_alike(self, one: Encoding, other: Encoding, hazards: Collection[Hazard]) -> bool:
        """Whether files in the two may share a table that holds these."""
        return one.format == other.format and self.misreadings(one, hazards) == self.misreadings(other, hazards)


def mistakes(readers: Readers, encoding: Encoding, hazards: Collection[Hazard]) -> tuple[int, bool, int]:
    """Fewer is better. Only to mend every timestamp is it worth having Hive write, which is slow."""
    found = readers.misreadings(encoding, hazards)
    return sum("timestamp" in one.kinds for one in found), encoding.by_hive, len(found)
