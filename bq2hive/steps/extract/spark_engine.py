"""The Spark engine: executors read with Google's connector and hand Arrow batches to the one writer."""

from __future__ import annotations

import math
import pickle
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed
from bq2hive.core.model.schema import Field, walk
from bq2hive.core.model.types import HIVE_DECIMAL_DIGITS
from bq2hive.core.plan.records import Written
from bq2hive.steps.extract.extract import Extraction, Source
from bq2hive.steps.extract.filesink import CHUNK_BYTES
from bq2hive.steps.extract.spark_tasks import ExecutorSite, Task
from bq2hive.systems import spark
from bq2hive.systems.read_api import ReadApi
from bq2hive.systems.spark import CodeGeneration, SparkApplication

_EXECUTORS_NEED = (
    *("pyarrow", "numpy", "pydantic", "ruamel.yaml", "tenacity", "duckdb"),
    *("grpc", "google.cloud.storage", "google.cloud.bigquery_storage_v1"),
)
# The connector takes longer to set itself up than to read a small table. Beyond this many reads, that adds up.
_MANY_READS = 50
_SMALL_BYTES, _TASK_BYTES = 2 << 20, 1 << 30


class SparkEngine:
    """`run_reads` is how many reads the run has planned."""

    def __init__(self, site: Site, application: SparkApplication, read_api: ReadApi, run_reads: int) -> None:
        self._has_many_reads = run_reads > _MANY_READS
        self._application, self._read_api, self._site = application, read_api, ExecutorSite.of(site)
        self._context = application.session.sparkContext
        with spark.errors("Checking the executors"):
            missing = self._context.parallelize([_EXECUTORS_NEED], 1).flatMap(_missing_packages()).collect()
        if missing:
            remedy = "Install bq2hive on every worker, or ship an environment with spark.archives."
            raise Failed(f"Spark's executors lack {', '.join(missing)}.", remedy, "spark_failed")
        application.ship_package()

    def read(self, source: Source, extraction: Extraction) -> tuple[Written, str]:
        task = Task(self._site, extraction.spec, extraction.output, source.fields)
        with spark.errors(f"Reading {source.table}"):
            self._context.setJobDescription(f"bq2hive {source.table}")
            if self._suits_the_connector(source):
                try:
                    return self._total(self._by_connector(source, task), extraction), "connector"
                except spark.BeyondTheConnector:
                    pass
            return self._total(self._by_arrow(source, task), extraction), "arrow"

    def close(self) -> None:
        pass

    def _suits_the_connector(self, source: Source) -> bool:
        if self._has_many_reads and source.bytes < CHUNK_BYTES:
            return False
        # It takes no space in a table's name, and converts every column, wanted or not.
        has_a_plain_name = bool(re.fullmatch(r"[\w-]+", source.table.table, re.ASCII))
        return has_a_plain_name and not any(connector_lacks(field) for _, field in walk(source.table_fields))

    def _by_connector(self, source: Source, task: Task) -> list[bytes]:
        code = CodeGeneration.FOR_STRUCTS if any(field.fields for field in source.fields) else CodeGeneration.FULL
        code = CodeGeneration.NONE if source.bytes < _SMALL_BYTES else code
        frame = self._application.table(
            source.table, source.columns, source.condition, source.snapshot_ms, self._tasks(source, task), code
        )
        return [row[0] for row in frame.mapInArrow(task.write_connector_batches, "report binary").collect()]

    def _by_arrow(self, source: Source, task: Task) -> list[bytes]:
        wanted = self._tasks(source, task)
        session = self._read_api.open(source.table, source.columns, source.condition, source.snapshot_ms, wanted)
        streams = self._context.parallelize(session.streams, max(1, len(session.streams)))
        return list(streams.map(replace(task, session=session).write_stream).collect())

    def _tasks(self, source: Source, task: Task) -> int:
        """Each task writes its own file for each partition that it meets, so a partitioned read has fewer."""
        slots = self._context.defaultParallelism
        smallest = CHUNK_BYTES * (max(1, source.partitions) if task.spec.keys else 1)
        by_size = 0 if task.spec.keys else math.ceil(source.bytes / _TASK_BYTES)
        return min(1000, max(1, min(slots, source.bytes // smallest), by_size))

    def _total(self, reports: Sequence[bytes], extraction: Extraction) -> Written:
        """Spark returns one report for each task that it counts as done, so no repeated task's files are among them."""
        parts = [pickle.loads(report) for report in reports]
        for part in sorted(parts, key=lambda part: not isinstance(part, spark.BeyondTheConnector)):
            if isinstance(part, Exception):
                raise part
        written = Written.total(part for part, _ in parts)
        extraction.on_rows(written.rows, sum(size for _, size in parts))
        return written


def connector_lacks(field: Field) -> bool:
    return (
        field.type in ("INTERVAL", "RANGE")
        or field.picoseconds
        or (field.type == "BIGNUMERIC" and field.precision > HIVE_DECIMAL_DIGITS)
    )


def _missing_packages() -> Callable[[Iterable[str]], list[str]]:
    # A closure is sent whole, so it runs even where bq2hive cannot be imported.
    def missing(names: Iterable[str]) -> list[str]:
        absent = []
        for name in names:
            try:
                if find_spec(name) is None:
                    absent.append(name)
            except ImportError:
                absent.append(name)
        return absent

    return missing
