"""Writes staged files again in another encoding, which spares reading BigQuery a second time."""

from __future__ import annotations

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow.parquet as pq

from bq2hive.core.plan.records import StagedFile, Written
from bq2hive.core.values.arrays import in_microseconds
from bq2hive.core.values.encodings import Encoding
from bq2hive.core.values.hazards import CLOCK_GAP, Hazard
from bq2hive.core.values.readers import EVERY_TIMESTAMP
from bq2hive.steps.extract.filesink import FileSink, FileSpec
from bq2hive.steps.extract.opening import open_file
from bq2hive.steps.extract.write import chunks
from bq2hive.systems.pools import map_all
from bq2hive.systems.storage import Store

_SMALL_FILE_BYTES, _SMALL_FILES_AT_ONCE = 1 << 20, 16


def can_convert(encoding: Encoding, met: Collection[Hazard]) -> bool:
    """Julian days would have to be counted back, and Arrow reads ORC's timestamps as nanoseconds."""
    kinds = {hazard.kind for hazard in met}
    if encoding.julian and any(kind.endswith(("julian", "calendar_gap")) for kind in kinds):
        return False
    return encoding.format == "parquet" or not kinds & (EVERY_TIMESTAMP - {"timestamp", CLOCK_GAP})


def convert_files(store: Store, written: Written, spec: FileSpec, workers: int) -> Written:
    """Small files mostly wait on the bucket, so more of them go at once."""
    are_small = all(file.bytes < _SMALL_FILE_BYTES for file in written.files)
    with ThreadPoolExecutor(max(workers, _SMALL_FILES_AT_ONCE) if are_small else workers) as pool:
        converted = Written.total(map_all(pool, lambda file: _convert_file(store, file, spec), written.files))
    return replace(written, files=converted.files, samples=converted.samples)


def _convert_file(store: Store, staged: StagedFile, spec: FileSpec) -> Written:
    sink = FileSink(spec, store)
    with store.open(f"{spec.wave}/{staged.path}") as file:
        if staged.path.endswith(".orc"):
            batches = open_file(file).batches
        else:
            batches = pq.ParquetFile(file, coerce_int96_timestamp_unit="us").iter_batches(8192, use_threads=False)
        for rows in map(in_microseconds, chunks(batches)):
            sink.add([(staged.partition, rows)], rows.get_total_buffer_size())
    return sink.finish()
