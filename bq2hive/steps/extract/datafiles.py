"""One Parquet or ORC file, streamed into the staging area."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import orc

from bq2hive.core.plan.records import StagedFile
from bq2hive.core.values.arrays import map_table_leaves
from bq2hive.core.values.encodings import Encoding, to_julian
from bq2hive.core.values.partitions import Values
from bq2hive.core.values.shaping import hive_type_of
from bq2hive.systems.storage import Store

_ORC_CODECS = {"gzip": "zlib", "none": "uncompressed"}
_ROWS_PER_GROUP = 4 << 20
_SAMPLED_VALUES = 8192


class DataFile:
    def __init__(
        self, store: Store, wave: str, path: str, partition: Values, like: pa.Table, encoding: Encoding, codec: str
    ) -> None:
        """`like` are rows of the kind that will be written."""
        self._path, self.partition, self._encoding = path, partition, encoding
        self._upload = store.create(f"{wave}/{path}")
        # Arrow makes many small writes, and each one that reaches Python takes the interpreter's lock.
        self._sink = pa.BufferedOutputStream(pa.PythonFile(self._upload, mode="w"), 1 << 20)
        self._writer = (
            _parquet(self._sink, like, encoding, codec) if encoding.format == "parquet" else _orc(self._sink, codec)
        )

    @property
    def size(self) -> int:
        return self._upload.size

    def write(self, rows: pa.Table) -> None:
        rows = to_julian(rows) if self._encoding.julian else rows
        if self._encoding.format == "parquet":
            self._writer.write_table(rows, _ROWS_PER_GROUP)
        else:
            # Arrow's ORC writer shifts the values of a nested struct unless its fields are NULL wherever it is.
            self._writer.write(map_table_leaves(rows, lambda leaf: leaf, "struct"))

    def close(self) -> StagedFile:
        self._upload.hold_tail()
        self._writer.close()
        self._sink.close()
        tail, crc32c, sha256 = self._upload.finish()
        rows, schema = read_footer(pa.BufferReader(tail), self._encoding.format)
        return StagedFile(self._path, self.partition, rows, self.size, crc32c, sha256, hive_columns(schema))


def read_footer(file: IO[bytes], file_format: str) -> tuple[int, pa.Schema]:
    """The file's row count and schema. Its end is enough."""
    if file_format == "parquet":
        footer = pq.read_metadata(file)
        return footer.num_rows, footer.schema.to_arrow_schema()
    opened = orc.ORCFile(file)
    return opened.nrows, opened.schema


@lru_cache(maxsize=64)
def hive_columns(schema: pa.Schema) -> tuple[tuple[str, str], ...]:
    return tuple((field.name, hive_type_of(field.type)) for field in schema)


def _parquet(sink: Any, like: pa.Table, encoding: Encoding, codec: str) -> pq.ParquetWriter:
    footer = {
        "writer.time.zone": "UTC",
        "writer.date.proleptic": str(not encoding.julian).lower(),
        "writer.zone.conversion.legacy": "false",
        # With these, Spark too reads the old dates in the calendar that they were written in.
        "org.apache.spark.version": "3.5.0",
    }
    if encoding.julian:
        footer |= {
            "org.apache.spark.legacyDateTime": "",
            "org.apache.spark.legacyINT96": "",
            "org.apache.spark.timeZone": "UTC",
        }
    writer = pq.ParquetWriter(
        sink,
        like.schema,
        use_dictionary=[path for name in like.column_names for path in _repetitive(like[name], name)],
        compression=codec,
        compression_level=1 if codec in ("gzip", "zstd") else None,
        use_deprecated_int96_timestamps=encoding.int96,
        data_page_version="1.0",
        store_schema=False,
        write_batch_size=8192,
    )
    writer.add_key_value_metadata(footer)
    return writer


def _repetitive(values: pa.Array | pa.ChunkedArray, path: str) -> Iterator[str]:
    """The leaves that a dictionary will shrink. On the others it costs time and bytes, and Arrow does not notice."""
    values = values.slice(0, _SAMPLED_VALUES)
    if pa.types.is_list(values.type):
        yield from _repetitive(pc.list_flatten(values), f"{path}.list.element")
    elif pa.types.is_struct(values.type):
        for name, child in zip(values.type.names, values.flatten(), strict=True):
            yield from _repetitive(child, f"{path}.{name}")
    elif len(values.unique()) <= 0.85 * (len(values) - values.null_count):
        yield path


def _orc(sink: Any, codec: str) -> orc.ORCWriter:
    return orc.ORCWriter(sink, compression=_ORC_CODECS.get(codec, codec), stripe_size=32 << 20, batch_size=8192)
