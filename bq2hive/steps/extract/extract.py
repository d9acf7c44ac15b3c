"""Reads a plan's units with an engine, and checks each read against the source's own count."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from bq2hive.core.config.site import Site, Tuning
from bq2hive.core.errors import Transient
from bq2hive.core.model import drift
from bq2hive.core.model.names import short_hash
from bq2hive.core.model.schema import SHARD_DATE, Field, TableName
from bq2hive.core.plan.records import Written
from bq2hive.core.plan.units import Read
from bq2hive.core.sql import googlesql
from bq2hive.core.values.hazards import Findings
from bq2hive.core.values.masking import masked_fields
from bq2hive.steps.extract.checkpoints import Checkpoints
from bq2hive.steps.extract.filesink import CHUNK_BYTES, FileSink, FileSpec, Map
from bq2hive.steps.extract.textsink import TextSink, TextSpec
from bq2hive.steps.extract.write import SinkFor, Writer, WriteSpec
from bq2hive.systems.bigquery import BigQuery
from bq2hive.systems.hive import Hive
from bq2hive.systems.pools import map_all
from bq2hive.systems.read_api import ReadApi, ReadSession, SessionExpired
from bq2hive.systems.storage import Store

_SMALL_READS_AT_ONCE = 16
_STREAMS_FOR_INSERTS, _MOST_STREAMS = 2, 1000
_SESSION_MARGIN_SECONDS = 600


@dataclass(frozen=True)
class Source:
    """What one read session is opened on."""

    table: TableName
    fields: tuple[Field, ...]
    condition: str
    snapshot_ms: int | None
    bytes: int
    identity: str | None
    table_fields: tuple[Field, ...]
    partitions: int
    is_a_slice: bool = False

    @property
    def columns(self) -> list[str]:
        return [field.name for field in self.fields]

    def sliced(self, count: int) -> list[Source]:
        """The same rows in so many parts, or in one if no column can share them out."""
        return [
            replace(
                self,
                condition=googlesql.all_of(self.condition, part),
                bytes=self.bytes // count,
                identity=self.identity and short_hash(self.identity + part, 24),
                is_a_slice=True,
            )
            for part in (googlesql.slices(self.table_fields, count) if count > 1 else ())
        ] or [self]


@dataclass(frozen=True)
class Extraction:
    """Where one table's rows go: to files, into a text table, or nowhere.

    An engine may show `output_for` what its first rows hold, and then writes those files instead.
    """

    spec: WriteSpec
    output: FileSpec | TextSpec | None
    snapshot_ms: int | None
    on_rows: Callable[[int, int], None]
    checkpoints: Checkpoints | None = None
    output_for: Callable[[Findings], FileSpec] | None = None


class Clients(Protocol):
    """Those that reading needs. Each connects on first use, since a read goes to the bucket or to Hive but not both."""

    @property
    def site(self) -> Site: ...
    @property
    def read_api(self) -> ReadApi: ...
    @property
    def store(self) -> Store: ...
    @property
    def hive_for_rows(self) -> Hive: ...


class Engine(Protocol):
    def read(self, source: Source, extraction: Extraction) -> tuple[Written, str]:
        """Returns what was written, and the name of the reader that served it."""

    def close(self) -> None: ...


def sinks_to(
    clients: Clients,
    output: FileSpec | TextSpec | None,
    map_in_parallel: Map = map,
    output_for: Callable[[Findings], FileSpec] | None = None,
) -> SinkFor | None:
    if isinstance(output, FileSpec):
        return lambda found: FileSink(output_for(found) if output_for else output, clients.store, map_in_parallel)
    return (lambda found: TextSink(output, clients.hive_for_rows, map_in_parallel)) if output else None


class ArrowEngine:
    """Reads the streams in this process. Small reads mostly wait on the network, so they have threads of their own."""

    def __init__(self, clients: Clients) -> None:
        self._clients, self._workers = clients, clients.site.tuning.workers
        self._streams = ThreadPoolExecutor(2 * self._workers, "stream")
        self._uploads = ThreadPoolExecutor(max(8, 2 * self._workers), "upload")

    def read(self, source: Source, extraction: Extraction) -> tuple[Written, str]:
        checkpoints = extraction.checkpoints if source.identity and not extraction.spec.keys else None
        if checkpoints:
            return self._read_resumably(source, extraction, checkpoints), "arrow"
        # Hive takes INSERTs far more slowly than one stream gives rows, so more streams would only hold more memory.
        most = _STREAMS_FOR_INSERTS if isinstance(extraction.output, TextSpec) else 2 * self._workers
        session = self._open(source, min(most, math.ceil(source.bytes / CHUNK_BYTES)))
        return self._write(session, session.streams, extraction), "arrow"

    def close(self) -> None:
        for pool in (self._streams, self._uploads):
            pool.shutdown(cancel_futures=True)

    def _read_resumably(self, source: Source, extraction: Extraction, checkpoints: Checkpoints) -> Written:
        """With no partitions to resume by, each stream is a piece, for as long as its session lives."""
        identity, large = str(source.identity), self._clients.site.tuning.large_table_bytes
        session = checkpoints.session(identity)
        if session is None or session.expires < time.time() + _SESSION_MARGIN_SECONDS:
            piece_bytes = min(max(source.bytes // 20, large // 4), 2 * large)
            session = self._open(source, max(2 * self._workers, math.ceil(source.bytes / piece_bytes)))
            checkpoints.save_session(identity, session)

        def read_stream(stream: str) -> Written:
            if done := checkpoints.piece(stream):
                extraction.on_rows(done.rows, 0)
                return done
            written = self._write(session, [stream], extraction)
            checkpoints.save_piece(stream, written)
            return written

        try:
            return Written.total(map_all(self._streams, read_stream, session.streams))
        except SessionExpired:
            checkpoints.save_session(identity, None)
            raise

    def _open(self, source: Source, streams: int) -> ReadSession:
        count = min(max(streams, 1), _MOST_STREAMS)
        return self._clients.read_api.open(source.table, source.columns, source.condition, source.snapshot_ms, count)

    def _write(self, session: ReadSession, streams: Sequence[str], extraction: Extraction) -> Written:
        sink_for = sinks_to(self._clients, extraction.output, partial(map_all, self._uploads), extraction.output_for)
        writer = Writer(extraction.spec, sink_for, extraction.on_rows)

        def consume(stream: str) -> None:
            writer.consume(self._clients.read_api.batches(session, stream))

        if len(streams) == 1:
            consume(streams[0])
        else:
            map_all(self._streams, consume, streams)
        return writer.finish()


class Extractor:
    def __init__(self, bigquery: BigQuery, engine: Engine, tuning: Tuning) -> None:
        self._bigquery, self._engine, self._slice_bytes = bigquery, engine, tuning.slice_bytes
        self._small = ThreadPoolExecutor(max(_SMALL_READS_AT_ONCE, 2 * tuning.workers), "read")
        self._large = ThreadPoolExecutor(max(2, tuning.workers // 4), "large-read")
        self._counts: dict[str, int] = {}

    def extract(self, reads: Sequence[Read], extraction: Extraction) -> Written:
        pool = self._large if any(read.bytes > CHUNK_BYTES // 2 for read in reads) else self._small
        return Written.total(map_all(pool, lambda read: self._read(read, extraction), reads))

    def close(self) -> None:
        for pool in (self._small, self._large):
            pool.shutdown(cancel_futures=True)

    def _read(self, read: Read, extraction: Extraction) -> Written:
        checkpoints = extraction.checkpoints if read.identity else None
        if checkpoints and (done := checkpoints.piece(f"read/{read.identity}")):
            extraction.on_rows(done.rows, read.bytes)
            return done
        spec = replace(extraction.spec, fields_read=read.fields)
        if read.shard_date:
            fields = masked_fields(read.table.fields, spec.masking.rules if spec.masking else {})
            columns = drift.as_in_shard(spec.columns, fields)
            spec = replace(spec, columns=columns, constants={SHARD_DATE: read.shard_date.date()})
        written = self._bigquery.at_snapshot(
            read.table, extraction.snapshot_ms, lambda at: self._checked(read, replace(extraction, spec=spec), at)
        )
        written.readers = dict.fromkeys((unit.id for unit in read.units), min(written.readers.values()))
        written.unit_rows = {read.units[0].id: written.rows} if len(read.units) == 1 else {}
        if checkpoints:
            checkpoints.save_piece(f"read/{read.identity}", written)
        return written

    def _checked(self, read: Read, extraction: Extraction, pinned_ms: int | None) -> Written:
        unpinned = read.table.kind == "TABLE" and pinned_ms is None
        doubtful = read.count_is_doubtful or (unpinned and not read.by_query)
        source, expected = self._source(read, pinned_ms)
        # Pieces that a query may yet replace must not be kept for the next run.
        source = replace(source, identity=None) if doubtful else source
        parts = [self._of(part, extraction) for part in source.sliced(math.ceil(source.bytes / self._slice_bytes))]
        written = Written.total([Written(unpinned=unpinned), *parts])
        if written.rows == expected:
            return written
        if doubtful:
            return replace(self._checked(replace(read, by_query=True), extraction, pinned_ms), restarted=True)
        cause = f"{written.rows:,} rows were read from {read.table.name}, which has {expected:,}."
        raise Transient(cause, "Run again.", "count_mismatch")

    def _of(self, source: Source, extraction: Extraction, restarts: int = 3) -> Written:
        checkpoints = extraction.checkpoints if source.identity and source.is_a_slice else None
        if checkpoints and (done := checkpoints.piece(f"slice/{source.identity}")):
            extraction.on_rows(done.rows, source.bytes)
            return done
        started = time.monotonic()
        try:
            written, reader = self._engine.read(source, extraction)
        except SessionExpired:
            if not restarts:
                raise
            # A read that used up a whole session would do so again, so it is halved. The snapshot stays the same.
            parts = source.sliced(2 if time.monotonic() - started > 3600 else 1)
            return Written.total([Written(restarted=True), *(self._of(p, extraction, restarts - 1) for p in parts)])
        written.readers = {str(source.table): reader}  # until `_read` says which units it served
        if checkpoints:
            checkpoints.save_piece(f"slice/{source.identity}", written)
        return written

    def _source(self, read: Read, pinned_ms: int | None) -> tuple[Source, int]:
        """What to read, and how many rows that must give."""
        table, units = read.table, len(read.units)
        if read.by_query:
            sql = googlesql.select(table, read.fields, read.condition, pinned_ms)
            result = self._bigquery.result_of(sql, table, f"The query over {table.name}")
            return Source(result.name, result.fields, "", None, result.bytes, None, result.fields, units), result.rows
        source = Source(
            table.name, read.fields, read.condition, pinned_ms, read.bytes, read.identity, table.fields, units
        )
        if read.rows is not None:
            return source, read.rows
        sql = googlesql.count(table, read.condition, pinned_ms)
        if sql not in self._counts:
            self._counts[sql] = self._bigquery.query(sql, table, f"Counting the rows of {table.name}")[0][0]
        return source, self._counts[sql]
