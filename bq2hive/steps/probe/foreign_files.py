"""Whether this Hive would misread someone else's Parquet or ORC: by its footer, or else by its values."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import orc

from bq2hive.core.errors import Refused
from bq2hive.core.model.definition import HiveColumn
from bq2hive.core.values.arrays import in_microseconds, is_collection
from bq2hive.core.values.arrow_fields import plain_schema
from bq2hive.core.values.encodings import HiveProfile
from bq2hive.core.values.hazards import (
    CALENDAR_GAP_DAYS,
    EVERY_PLACE,
    Hazard,
    find_hazards,
    is_nested,
    is_utc,
    possible_hazards,
)
from bq2hive.core.values.shaping import ARROW_TYPES, hive_type_of
from bq2hive.steps.extract.opening import may_be_julian, open_file

USE_IMPORT = "Copy the files to GCS and use `bq2hive import`, which rewrites them."
_TRIED_ENCODINGS = {"PLAIN", "PLAIN_DICTIONARY", "RLE", "RLE_DICTIONARY", "BIT_PACKED"}
_CODEC_NAMES = {"zlib": "gzip"}
_OLD_DATES = ("date_julian", "date_calendar_gap")
_OLD_TIMES = ("time_julian", "time_calendar_gap", "time_before_1900", "time_turn_of_1900")


@dataclass(frozen=True)
class Footer:
    format: str
    rows: int
    schema: pa.Schema
    codecs: frozenset[str]
    may_be_julian: bool
    parquet: pq.FileMetaData | None = None

    @property
    def columns(self) -> tuple[HiveColumn, ...]:
        return tuple(HiveColumn(field.name.lower(), hive_type_of(field.type).lower()) for field in self.schema)


@dataclass(frozen=True)
class Server:
    """`shifts_int96` is about files that name no zone."""

    profile: HiveProfile
    zone: str | None
    shifts_int96: bool


def parse_footer(path: str, tail: bytes) -> Footer:
    try:
        if tail.endswith(b"PAR1"):
            metadata = pq.read_metadata(pa.BufferReader(tail))
            schema = plain_schema(metadata.schema.to_arrow_schema(), widen=False)
            codecs = frozenset(chunk.compression.lower() for chunk in _chunks(metadata, range(metadata.num_columns)))
            return Footer("parquet", metadata.num_rows, schema, codecs, may_be_julian(metadata), metadata)
        file = orc.ORCFile(pa.BufferReader(tail))
        return Footer("orc", file.nrows, file.schema, frozenset([file.compression.lower()]), file.writer == "ORC_JAVA")
    except (pa.ArrowException, OSError):
        remedy = f"Move it out of the folder. If it is Avro: {USE_IMPORT}"
        raise Refused(f"{path} is not a whole Parquet or ORC file.", remedy, "bad_file") from None


def require_readable_footers(footers: Mapping[str, Footer], server: Server) -> None:
    first_path, first = next(iter(footers.items()))
    for path, footer in footers.items():
        if (footer.format, footer.columns) != (first.format, first.columns):
            raise Refused(f"{path} and {first_path} differ in format or schema.", USE_IMPORT, "schema_mismatch")
        readable = {"uncompressed", *server.profile.codecs.get(footer.format, ())}
        codecs = (f"it is compressed with {one}" for one in footer.codecs if _CODEC_NAMES.get(one, one) not in readable)
        _refuse(path, [*_bad_fields(footer.schema, footer.format, ""), *_bad_columns(footer, server), *codecs])


def doubts(footer: Footer, server: Server) -> set[Hazard]:
    """What this Hive would misread, and the file may hold for all that its footer says."""
    possible = possible_hazards(plain_schema(footer.schema), _misread(footer, server.profile))
    if footer.parquet and _has_no_old_date(footer.parquet):
        return {hazard for hazard in possible if hazard.kind not in _OLD_DATES}
    return possible


def require_readable_values(path: str, file: IO[bytes], doubted: set[Hazard], zone: str | None) -> None:
    try:
        for batch in open_file(file).plain_batches():
            found = find_hazards(in_microseconds(pa.table(batch)), zone)
            _refuse(path, [f"{name} holds {hazard}" for hazard in sorted(doubted & {*found}) for name in found[hazard]])
    except (ValueError, pa.ArrowException, OSError):
        raise Refused(f"bq2hive cannot read the values of {path} to check them.", USE_IMPORT, "bad_file") from None


def _refuse(path: str, problems: Iterable[str]) -> None:
    if told := "; ".join(dict.fromkeys(problems)):
        raise Refused(f"This Hive would misread {path}: {told}.", USE_IMPORT, "unsupported_value")


def _misread(footer: Footer, profile: HiveProfile) -> set[Hazard]:
    """The probe's files say which calendar they count in. In others' files, Hive takes the one that it is used to."""
    names = ["orc"]
    if footer.parquet:
        int96 = any(column.physical_type == "INT96" for column in footer.parquet.schema)
        names = ["parquet-int96", "parquet-int64"] if int96 else ["parquet-int64", "parquet-int96"]
    misread = next((set(reading.misread) for reading in map(profile.reading, names) if reading), set())
    if footer.parquet and b"writer.date.proleptic" in (footer.parquet.metadata or {}) and not footer.may_be_julian:
        return misread
    reads_julian = Hazard("date_julian", "column") in misread
    if footer.parquet:
        reads_julian = any(reading.encoding.julian for reading in profile.readings)
    if reads_julian and footer.may_be_julian:
        return {hazard for hazard in misread if hazard.kind not in (*_OLD_DATES, "time_julian")}
    kinds = _OLD_TIMES + (_OLD_DATES if reads_julian != footer.may_be_julian else ())
    return misread | {Hazard(kind, place) for kind in kinds for place in EVERY_PLACE}


def _bad_fields(fields: Iterable[pa.Field], file_format: str, parent: str) -> Iterator[str]:
    seen = set()
    for field in fields:
        kind, path = field.type, parent + field.name
        if not re.fullmatch(r"\w+", field.name, re.ASCII):
            yield f"the name `{path}` has characters that Hive cannot take"
        elif file_format == "orc" and field.name != field.name.lower():
            yield f"ORC matches names by case, and {path} is not in lower case"
        elif field.name.lower() in seen:
            yield f"it has two columns named {path}"
        seen.add(field.name.lower())
        while is_collection(kind):
            if pa.types.is_map(kind) and pa.types.is_nested(kind.key_type):
                yield f"{path} is a map whose keys are not scalars"
            kind = kind.field(0).type
        if pa.types.is_struct(kind):
            yield from _bad_fields(kind, file_format, f"{path}.")
        elif hive_type_of(kind) not in ARROW_TYPES and not (pa.types.is_decimal(kind) and kind.precision <= 38):
            yield f"{path} is of the type {kind}, which bq2hive cannot vouch for"


def _bad_columns(footer: Footer, server: Server) -> Iterator[str]:
    metadata = footer.parquet
    if metadata is None:
        return
    reads_new_types = bool(server.profile.reading("parquet-int64"))
    vectorised = not any(map(is_nested, footer.schema.types))
    for number, column in enumerate(metadata.schema):
        name, logical = column.path.replace(".list.element", ""), str(column.logical_type)
        shifted = "isAdjustedToUTC=true" in logical
        if column.physical_type == "INT96":
            by_java = metadata.created_by.startswith("parquet-mr")
            shifted = b"writer.time.zone" not in (metadata.metadata or {}) and (by_java or server.shifts_int96)
        if shifted and server.zone and not is_utc(server.zone):
            yield f"the timestamps in {name} would move to the zone {server.zone}"
        if logical.startswith("Timestamp") and not reads_new_types:
            yield f"{name} holds INT64 timestamps"
        if logical.startswith("Decimal") and column.physical_type.startswith("INT") and not reads_new_types:
            yield f"{name} holds decimals as integers"
        for chunk in _chunks(metadata, [number]):
            for encoding in sorted(set(chunk.encodings) - _TRIED_ENCODINGS):
                yield f"{name} has the encoding {encoding}, which bq2hive cannot vouch for"
            if vectorised and chunk.has_dictionary_page and chunk.statistics and not chunk.statistics.num_values:
                yield f"{name} has a dictionary with no value in it"


def _has_no_old_date(metadata: pq.FileMetaData) -> bool:
    dates = [number for number, column in enumerate(metadata.schema) if str(column.logical_type) == "Date"]
    found = (chunk.statistics for chunk in _chunks(metadata, dates))
    return all(one and one.has_min_max and one.min_raw >= CALENDAR_GAP_DAYS.stop for one in found)


def _chunks(metadata: pq.FileMetaData, columns: Iterable[int]) -> list[pq.ColumnChunkMetaData]:
    return [metadata.row_group(group).column(number) for number in columns for group in range(metadata.num_row_groups)]
