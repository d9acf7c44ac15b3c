"""One Parquet or ORC file, streamed into the staging area."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import orc

from bq2hive.core.plan.records import StagedFile
from bq2hive.core.values.arrays import elements_of, is_collection, map_table_leaves
from bq2hive.core.values.encodings import Encoding, to_julian
from bq2hive.core.values.hazards import is_nested
from bq2hive.core.values.partitions import Values
from bq2hive.core.values.shaping import hive_type_of, single_array
from bq2hive.systems.storage import Store

_ORC_CODECS = {"gzip": "zlib", "none": "uncompressed"}
_SAMPLED_VALUES = 8192
_STRIPE_BYTES, _SORTED_STRIPE_BYTES = 32 << 20, 4 << 20


class DataFile:
    def __init__(
        self,
        store: Store,
        wave: str,
        path: str,
        partition: Values,
        like: pa.Table,
        encoding: Encoding,
        codec: str,
        is_sorted: bool = False,
    ) -> None:
        """`like` are rows of the kind that will be written."""
        self._path, self.partition, self._encoding = path, partition, encoding
        self._upload = store.create(f"{wave}/{path}")
        # Arrow makes many small writes, and each one that reaches Python takes the interpreter's lock.
        self._sink = pa.BufferedOutputStream(pa.PythonFile(self._upload, mode="w"), 1 << 20)
        self._in_dictionaries: set[str] = set()
        if encoding.format == "parquet":
            self._in_dictionaries = {path for path, leaf in _leaves(like, _SAMPLED_VALUES) if _repetitive(leaf)}
            self._writer = _parquet(self._sink, like.schema, self._in_dictionaries, encoding, codec)
        else:
            self._writer = _orc(self._sink, codec, _SORTED_STRIPE_BYTES if is_sorted else _STRIPE_BYTES)

    def takes(self, rows: pa.Table) -> bool:
        """Hive's vectorised reader fails on a row group whose dictionary is empty."""
        if any(map(is_nested, rows.schema.types)):
            return True  # it is not used for such a table
        return all(leaf.null_count < len(leaf) for path, leaf in _leaves(rows) if path in self._in_dictionaries)

    @property
    def size(self) -> int:
        return self._upload.size

    def write(self, rows: pa.Table) -> None:
        rows = to_julian(rows) if self._encoding.julian else rows
        if self._encoding.format == "parquet":
            self._writer.write_table(rows, max(1, len(rows)))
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


def _parquet(
    sink: Any, schema: pa.Schema, in_dictionaries: set[str], encoding: Encoding, codec: str
) -> pq.ParquetWriter:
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
        schema,
        use_dictionary=list(in_dictionaries),
        compression=codec,
        compression_level=1 if codec in ("gzip", "zstd") else None,
        use_deprecated_int96_timestamps=encoding.int96,
        version="1.0",  # older Impalas refuse a footer of version 2
        data_page_version="1.0",
        store_schema=False,
        write_batch_size=8192,
    )
    writer.add_key_value_metadata(footer)
    return writer


def _leaves(rows: pa.Table, most: int | None = None) -> Iterator[tuple[str, pa.Array]]:
    """Each leaf by its path in a Parquet file, with its values or the first of them."""

    def inside(values: pa.Array, path: str) -> Iterator[tuple[str, pa.Array]]:
        values = values.slice(0, most)
        if is_collection(values.type):
            step = "key_value" if pa.types.is_map(values.type) else "list.element"
            yield from inside(elements_of(values), f"{path}.{step}")
        elif pa.types.is_struct(values.type):
            for name, child in zip(values.type.names, values.flatten(), strict=True):
                yield from inside(child, f"{path}.{name}")
        else:
            yield path, values

    for name in rows.column_names:
        yield from inside(single_array(rows[name]), name)


def _repetitive(values: pa.Array) -> bool:
    """Whether a dictionary will shrink them. If not, it costs time and bytes, and Arrow does not notice."""
    return 0 < len(values.unique()) <= 0.85 * (len(values) - values.null_count)


def _orc(sink: Any, codec: str, stripe_bytes: int) -> orc.ORCWriter:
    return orc.ORCWriter(
        sink,
        compression=_ORC_CODECS.get(codec, codec),
        compression_block_size=256 << 10,
        dictionary_key_size_threshold=0.8,  # as Hive's own writer has it; Arrow's default is no dictionary
        stripe_size=stripe_bytes,
        batch_size=8192,
    )
