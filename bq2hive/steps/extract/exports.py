"""Files that BigQuery or Google Analytics exported to GCS, as a source of Arrow batches."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from posixpath import basename
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import orc

from bq2hive.core.config.manifest import matches
from bq2hive.core.errors import Failed, Refused
from bq2hive.core.model.schema import Field
from bq2hive.core.values import calendars
from bq2hive.core.values.arrow_fields import field_from_arrow
from bq2hive.systems.storage import Bucket

_DAY = re.compile(r"(?<!\d)((?:19|20|21)\d\d)(?:[-_/](?:\w+=)?)?(\d\d)(?:[-_/](?:\w+=)?)?(\d\d)(?!\d)")
# Followed by an hour, or by the twelve digits with which BigQuery numbers an export's files.
_DAY_AND_MORE = re.compile(r"(?<!\d)((?:19|20|21)\d\d)(\d\d)(\d\d)(?:[01]\d|2[0-3]|\d{12})(?!\d)")
_WIDENED = (
    (pa.types.is_time, pa.time64("us")),
    (pa.types.is_date, pa.date32()),
    (pa.types.is_integer, pa.int64()),
    (pa.types.is_floating, pa.float64()),
    (pa.types.is_null, pa.string()),
    (pa.types.is_large_string, pa.string()),
    (pa.types.is_large_binary, pa.binary()),
    (pa.types.is_fixed_size_binary, pa.binary()),
)


@dataclass(frozen=True)
class Export:
    path: str
    bytes: int
    checksum: str

    def fingerprint(self, with_day: bool) -> str:
        """Equal for a copy under another name. It is stored in the ledger."""
        return f"{self.checksum} {self.bytes}" + (f" {self.day}" if with_day else "")

    @property
    def day(self) -> date | None:
        for parts in (*reversed(_DAY.findall(self.path)), *reversed(_DAY_AND_MORE.findall(self.path))):
            with suppress(ValueError):
                return date(*map(int, parts))
        return None


def list_exports(bucket: Bucket, pattern: str) -> list[Export]:
    """Everything in a folder, or what a pattern matches. Markers such as _SUCCESS are left out."""
    prefix = re.split(r"[*?]", pattern)[0]
    wanted = [pattern] if prefix != pattern else [pattern, f"{pattern}/*".lstrip("/")]
    return [
        Export(path, size, checksum)
        for path, (size, checksum) in sorted(bucket.listing(prefix).items())
        if size and not basename(path).startswith(("_", ".")) and any(matches(one, path) for one in wanted)
    ]


def fields_of(bucket: Bucket, export: Export) -> tuple[Field, ...]:
    with _named(export), bucket.open_in_place(export.path) as file:
        return tuple(field_from_arrow(column.with_type(_plain(column.type))) for column in _opened(file).schema)


def batches_of(bucket: Bucket, export: Export) -> Iterator[pa.RecordBatch]:
    with _named(export), bucket.open(export.path) as file:
        opened = _opened(file)
        plain = pa.schema([(field.name, _plain(field.type)) for field in opened.schema])
        for batch in opened.batches:
            batch = batch if batch.schema.types == plain.types else batch.cast(plain)
            calendars.require_true_times(export.path, batch, opened.may_be_julian)
            yield batch


class _Opened(NamedTuple):
    schema: pa.Schema
    batches: Iterator[pa.RecordBatch]
    may_be_julian: bool


def _opened(file: IO[bytes]) -> _Opened:
    magic = file.read(4)
    file.seek(0)
    if magic == b"PAR1":
        parquet = pq.ParquetFile(file, coerce_int96_timestamp_unit="us", arrow_extensions_enabled=False)
        keys = {key.decode(errors="replace"): value for key, value in (parquet.metadata.metadata or {}).items()}
        julian = calendars.may_be_julian(keys, by_java=parquet.metadata.created_by.startswith("parquet-mr"))
        return _Opened(parquet.schema_arrow, parquet.iter_batches(16_384), julian)
    if magic.startswith(b"ORC"):
        stripes = orc.ORCFile(file)
        # Java's writer counts in the Julian calendar unless told otherwise, and Arrow does not show what it was told.
        return _Opened(stripes.schema, map(stripes.read_stripe, range(stripes.nstripes)), stripes.writer == "ORC_JAVA")
    if magic != b"Obj\x01":
        raise ValueError("it is not Avro, Parquet or ORC")
    try:
        from bq2hive.systems.avro import AvroFile
    except ImportError as error:
        raise Failed(
            f"Avro needs {error.name}.", 'Install the extra: pip install "bq2hive[avro]"', "missing_extra"
        ) from None
    avro = AvroFile(file)
    keys = {key: value.encode() for key, value in avro.metadata.items()}
    return _Opened(avro.schema, avro.batches(), calendars.may_be_julian(keys, by_java=False))


@contextmanager
def _named(export: Export) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, OSError, zlib.error, pa.ArrowException) as error:
        # Arrow's messages can quote a value.
        told = (
            str(error).splitlines()[0]
            if type(error) is ValueError
            else "it is damaged, or holds what no BigQuery type can"
        )
        remedy = "Export it again, or leave it out with a narrower pattern."
        raise Refused(
            f"Cannot import {export.path}: {told}.",
            remedy,
            "bad_file",
            examples="" if type(error) is ValueError else str(error)[:200],
        ) from None


def _plain(kind: pa.DataType) -> pa.DataType:
    """The type in which the Read API would send such values. The cast to it fails rather than lose a digit."""
    if pa.types.is_map(kind):
        raise ValueError("it has a map, which BigQuery does not export")
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.list_(_plain(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _plain(field.type)) for field in kind])
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    return next((wider for is_of_kind, wider in _WIDENED if is_of_kind(kind)), kind)
