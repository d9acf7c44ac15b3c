"""Writes staged Parquet files again in another encoding, which spares reading BigQuery a second time."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import pyarrow.parquet as pq

from bq2hive.core.plan.records import StagedFile, Written
from bq2hive.core.values.encodings import Encoding
from bq2hive.core.values.hazards import Hazard
from bq2hive.steps.extract.filesink import FileSink, FileSpec
from bq2hive.steps.extract.write import chunks
from bq2hive.systems.storage import Store


def can_convert(encoding: Encoding, met: Collection[Hazard]) -> bool:
    """Arrow reads ORC's timestamps as nanoseconds, which end in 2262, and Julian days would have to be counted back."""
    recounted = encoding.julian and any(hazard.kind.endswith(("julian", "calendar_gap")) for hazard in met)
    return encoding.format == "parquet" and not recounted


def convert_file(store: Store, staged: StagedFile, spec: FileSpec) -> Written:
    sink = FileSink(spec, store)
    with store.open(f"{spec.wave}/{staged.path}") as file:
        for rows in chunks(
            pq.ParquetFile(file, coerce_int96_timestamp_unit="us").iter_batches(8192, use_threads=False)
        ):
            sink.add([(staged.partition, rows)], rows.get_total_buffer_size())
    return sink.finish()


def with_files_of(original: Written, converted: Written) -> Written:
    return replace(original, files=converted.files, samples=converted.samples)
