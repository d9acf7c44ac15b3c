"""Opens someone else's Parquet, ORC or Avro file as Arrow batches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import orc

from bq2hive.core.errors import Failed
from bq2hive.core.values import calendars
from bq2hive.core.values.arrays import leaf_arrays, numbers
from bq2hive.core.values.arrow_fields import plain_schema, plain_values

_BATCH_ROWS = 16_384


@dataclass(frozen=True)
class OpenFile:
    schema: pa.Schema
    batches: Iterator[pa.RecordBatch]
    may_be_julian: bool

    def plain_batches(self) -> Iterator[pa.RecordBatch]:
        is_plain = plain_schema(self.schema).types == self.schema.types
        for batch in self.batches:
            yield batch if is_plain else pa.record_batch(list(map(plain_values, batch.columns)), batch.schema.names)


def open_file(file: IO[bytes]) -> OpenFile:
    """Raises ValueError, or one of Arrow's errors, for a file that cannot be read."""
    magic = file.read(4)
    file.seek(0)
    if magic == b"PAR1":
        return _parquet(file)
    if magic.startswith(b"ORC"):
        stripes = orc.ORCFile(file)
        # Java's writer counts in the Julian calendar unless told otherwise, and Arrow does not show what it was told.
        return OpenFile(stripes.schema, _stripes(stripes), stripes.writer == "ORC_JAVA")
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
    return OpenFile(avro.schema, avro.batches(), calendars.may_be_julian(keys, by_java=False))


def may_be_julian(metadata: pq.FileMetaData) -> bool:
    keys = {key.decode(errors="replace"): value for key, value in (metadata.metadata or {}).items()}
    return calendars.may_be_julian(keys, by_java=metadata.created_by.startswith("parquet-mr"))


def _stripes(file: orc.ORCFile) -> Iterator[pa.RecordBatch]:
    try:
        yield from map(file.read_stripe, range(file.nstripes))
    except pa.ArrowInvalid as error:
        if "out of range for nanosecond" not in str(error):
            raise
        raise ValueError(
            "Arrow reads ORC's timestamps only from 1677 to 2262, while Parquet's may be of any year"
        ) from None


def _parquet(file: IO[bytes]) -> OpenFile:
    """INT96 holds any year to the nanosecond, and no Arrow type holds both, so such columns are read in two units."""
    micros = pq.ParquetFile(file, coerce_int96_timestamp_unit="us", arrow_extensions_enabled=False)
    nanos = pq.ParquetFile(file, metadata=micros.metadata, arrow_extensions_enabled=False)
    int96 = [one.name for one, other in zip(micros.schema_arrow, nanos.schema_arrow, strict=True) if one != other]

    def batches() -> Iterator[pa.RecordBatch]:
        for group in range(micros.num_row_groups):
            # One file object serves both readers, so neither may read in the background.
            finer, start = nanos.read_row_group(group, int96, use_threads=False), 0
            for batch in micros.iter_batches(_BATCH_ROWS, [group]):
                for name in int96:
                    exact = _most_exact(name, batch[name], finer[name].slice(start, len(batch)).combine_chunks())
                    batch = batch.set_column(batch.schema.get_field_index(name), name, exact)
                start += len(batch)
                yield batch

    return OpenFile(micros.schema_arrow, batches(), may_be_julian(micros.metadata))


def _most_exact(name: str, micros: pa.Array, nanos: pa.Array) -> pa.Array:
    """Outside the years 1677 to 2262 nanoseconds overflow, and they do so alike on both sides of the comparison."""
    leaves = zip(leaf_arrays(micros), leaf_arrays(nanos), strict=True)
    times = [(numbers(coarse), numbers(fine)) for coarse, fine in leaves if coarse.type != fine.type]
    if all((coarse * 1000 == fine).all() for coarse, fine in times):
        return micros
    if all((fine // 1000 == coarse).all() for coarse, fine in times):
        return nanos
    raise ValueError(f"its column {name} holds both nanoseconds and years outside 1677 to 2262")
