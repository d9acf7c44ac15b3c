"""What the footers of someone else's Parquet or ORC say: their schema, and whether this Hive would misread them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from bq2hive.core.errors import Refused
from bq2hive.core.model.definition import HiveColumn
from bq2hive.core.values.encodings import HiveProfile
from bq2hive.core.values.hazards import CALENDAR_GAP_DAYS, Hazard, in_table, is_nested
from bq2hive.core.values.shaping import ARROW_TYPES, hive_type_of
from bq2hive.steps.extract.datafiles import read_footer
from bq2hive.steps.probe.probe import CODECS

_IMPORT = "Copy the files to GCS and use `bq2hive import`, which rewrites them."


@dataclass(frozen=True)
class Footer:
    format: str
    rows: int
    schema: pa.Schema
    parquet: pq.FileMetaData | None

    @property
    def columns(self) -> tuple[HiveColumn, ...]:
        return tuple(HiveColumn(field.name.lower(), hive_type_of(field.type).lower()) for field in self.schema)


@dataclass(frozen=True)
class Server:
    """`profile` is None when this Hive has not been probed. `shifts_int96` is about files that name no zone."""

    profile: HiveProfile | None
    zone: str | None
    shifts_int96: bool


def parse_footer(path: str, tail: bytes) -> Footer:
    file_format = "parquet" if tail.endswith(b"PAR1") else "orc"
    try:
        rows, schema = read_footer(pa.BufferReader(tail), file_format)
    except (pa.ArrowException, OSError):
        raise Refused(f"{path} is not a whole Parquet or ORC file.", "Move it out of the folder.", "bad_file") from None
    return Footer(
        file_format, rows, schema, pq.read_metadata(pa.BufferReader(tail)) if file_format == "parquet" else None
    )


def require_readable(footers: Mapping[str, Footer], server: Server) -> None:
    first_path, first = next(iter(footers.items()))
    for path, footer in footers.items():
        if (footer.format, footer.columns) != (first.format, first.columns):
            raise Refused(f"{path} and {first_path} differ in format or schema.", _IMPORT, "schema_mismatch")
        found = [*_bad_fields(footer.schema, footer.format, ""), *_bad_values(footer, server)]
        if problems := list(dict.fromkeys([*found, *_bad_codecs(footer, server.profile)])):
            raise Refused(f"This Hive would misread {path}: {'; '.join(problems)}.", _IMPORT, "unsupported_value")


def _bad_fields(fields: pa.Schema | pa.StructType, file_format: str, parent: str) -> Iterator[str]:
    for field in fields:
        kind, path = field.type, parent + field.name
        if not re.fullmatch(r"\w+", field.name, re.ASCII):
            yield f"the name `{path}` has characters that Hive cannot take"
        elif file_format == "orc" and field.name != field.name.lower():
            yield f"ORC matches names by case, and {path} is not in lower case"
        while pa.types.is_list(kind):
            kind = kind.value_type
        if pa.types.is_struct(kind):
            yield from _bad_fields(kind, file_format, f"{path}.")
        elif hive_type_of(kind) not in ARROW_TYPES and not (pa.types.is_decimal(kind) and kind.precision <= 38):
            yield f"{path} is of the type {kind}, which bq2hive cannot vouch for"


def _bad_values(footer: Footer, server: Server) -> Iterator[str]:
    metadata, profile = footer.parquet, server.profile
    if metadata is None:
        return
    keys = metadata.metadata or {}
    own = profile.candidates("parquet") if profile else []
    misread = own[0].misread if own else frozenset()
    # A Hive that needs Julian days in some format converts any file that does not say it is proleptic.
    converts = bool(profile and any(reading.encoding.julian for reading in profile.readings))
    proleptic = keys.get(b"writer.date.proleptic") == b"true" and bool(own) and not own[0].encoding.julian
    by_java = metadata.created_by.startswith("parquet-mr")
    vectorised = not any(map(is_nested, footer.schema.types))

    def misread_in_arrays(kind: str) -> bool:
        places = ["array"] if vectorised else ["nested", in_table("array", has_nested=True)]
        return any(Hazard(kind, place) in misread for place in places)

    for number in range(metadata.num_columns):
        column = metadata.schema.column(number)
        chunks = [metadata.row_group(group).column(number).statistics for group in range(metadata.num_row_groups)]
        name, logical = column.path.replace(".list.element", ""), str(column.logical_type)
        is_time = column.physical_type == "INT96" or logical.startswith("Timestamp")
        shifted = "isAdjustedToUTC=true" in logical
        if column.physical_type == "INT96":
            shifted = b"writer.time.zone" not in keys and (by_java or server.shifts_int96)
        if shifted and server.zone not in ("UTC", "Etc/UTC", None):
            yield f"the timestamps in {name} would move to the zone {server.zone}"
        if logical.startswith("Timestamp") and profile and not profile.reading("parquet-int64"):
            yield f"{name} holds INT64 timestamps"
        lowest = (
            min((chunk.min_raw for chunk in chunks if chunk and chunk.has_min_max), default=0)
            if logical == "Date"
            else 0
        )
        if lowest < CALENDAR_GAP_DAYS.stop and converts != by_java and not proleptic:
            yield f"{name} holds dates before 1582 in the other calendar"
        if column.max_repetition_level:
            # A footer counts empty arrays, NULL arrays and NULL elements together.
            gaps = (
                ("empty_array", "null_array", "null_element") if column.max_definition_level > 1 else ("empty_array",)
            )
            if any(not chunk or chunk.null_count for chunk in chunks) and any(misread_in_arrays(gap) for gap in gaps):
                yield f"{name} is an array that may be empty or hold NULLs"
            if is_time and vectorised and misread_in_arrays("timestamp"):
                yield f"{name} is an array of timestamps"


def _bad_codecs(footer: Footer, profile: HiveProfile | None) -> Iterator[str]:
    """Of those that the probe tries. Any other is tried by reading the table before it is published."""
    if footer.parquet and profile and profile.codecs:
        groups = map(footer.parquet.row_group, range(footer.parquet.num_row_groups))
        used = {group.column(number).compression.lower() for group in groups for number in range(group.num_columns)}
        for codec in sorted(used.intersection(CODECS).difference(profile.codecs["parquet"])):
            yield f"it is compressed with {codec}"
