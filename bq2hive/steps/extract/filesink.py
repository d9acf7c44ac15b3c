"""Shares rows out over files: few and large, in bounded memory, from any number of threads."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from posixpath import join
from typing import Any

import pyarrow as pa

from bq2hive.core.plan.records import Written
from bq2hive.core.sql.readback import take_sample, telling_rows_first
from bq2hive.core.values.encodings import Encoding
from bq2hive.core.values.partitions import Values, folder_name, sort_key
from bq2hive.steps.extract.datafiles import DataFile
from bq2hive.steps.extract.spill import Spill
from bq2hive.systems.storage import Store

CHUNK_BYTES = 32 << 20
# A piece this large is worth a row group of its own. Smaller ones wait for more of their partition.
_DIRECT_BYTES = 8 << 20
# A reader skips whole row groups, so those of sorted files are smaller.
_SORTED_GROUP_BYTES = 16 << 20
_MOST_IDLE_FILES = 8
_MOST_SPILLED_BYTES = 8 << 30

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


@dataclass(frozen=True)
class FileSpec:
    """`folder` is the load's, relative to the warehouse. Hive reads `key_columns` from no file."""

    wave: str
    folder: str
    key_names: tuple[str, ...]
    file_columns: tuple[str, ...]
    key_columns: frozenset[str]
    encoding: Encoding
    codec: str
    file_bytes: int
    sort_by: tuple[str, ...] = ()


class FileSink:
    def __init__(self, spec: FileSpec, store: Store, map_in_parallel: Map = map) -> None:
        self._spec, self._store, self._map = spec, store, map_in_parallel
        self._lock = threading.Lock()
        self._idle: list[DataFile] = []
        self._spill = Spill(spec.sort_by)
        self._written = Written()

    def add(self, pieces: Sequence[tuple[Values, pa.Table]], size: int) -> None:
        bytes_per_row = size / max(1, sum(len(rows) for _, rows in pieces))
        small = []
        for values, rows in pieces:
            if self._spec.sort_by or len(rows) * bytes_per_row < _DIRECT_BYTES:
                small.append((values, rows))
            elif file := self._write(self._idle_file(values), values, rows):
                self._rest(file)
        full = None
        with self._lock:
            self._spill.add(small, size if small else 0)
            if self._spill.disk_bytes > _MOST_SPILLED_BYTES:
                full, self._spill = self._spill, Spill(self._spec.sort_by)
        if full:
            self._drain(full)

    def finish(self) -> Written:
        self._drain(self._spill)
        list(self._map(self._close, self._idle))
        return self._written

    def _drain(self, spill: Spill) -> None:
        def write_partition(values: Values) -> None:
            file = self._idle_file(values)
            for rows in spill.take(values, _SORTED_GROUP_BYTES if self._spec.sort_by else CHUNK_BYTES):
                file = self._write(file, values, rows)
            if file:
                self._close(file)

        try:
            partitions = sorted(spill.close_for_adding(), key=sort_key)
            list((self._map if len(partitions) > 1 else map)(write_partition, partitions))
        finally:
            spill.close()

    def _write(self, file: DataFile | None, values: Values, rows: pa.Table) -> DataFile | None:
        """Returns the file if it has room for more."""
        spec = self._spec
        rows = rows.select(spec.file_columns) if rows.num_columns > len(spec.file_columns) else rows
        if file and not file.takes(rows):
            self._close(file)
            file = None
        if file is None:
            name = f"part-{secrets.token_hex(8)}.{spec.encoding.format}"
            path = join(spec.folder, folder_name(spec.key_names, values), name)
            file = DataFile(self._store, spec.wave, path, values, rows, spec.encoding, spec.codec, bool(spec.sort_by))
            rows = self._sampled(values, rows)
        file.write(rows)
        if file.size < spec.file_bytes:
            return file
        self._close(file)
        return None

    def _sampled(self, values: Values, rows: pa.Table) -> pa.Table:
        samples = self._written.samples
        if not len(rows) or (samples and sort_key(samples[0].partition) < sort_key(values)):
            return rows
        rows, count = telling_rows_first(rows)
        sample = take_sample(
            values, rows.slice(0, count).drop_columns(list(self._spec.key_columns & {*rows.column_names}))
        )
        with self._lock:
            self._written.add(Written(samples=[sample]))
        return rows

    def _idle_file(self, values: Values) -> DataFile | None:
        with self._lock:
            file = next((file for file in self._idle if file.partition == values), None)
            if file:
                self._idle.remove(file)
            return file

    def _rest(self, file: DataFile) -> None:
        with self._lock:
            self._idle.append(file)
            oldest = self._idle.pop(0) if len(self._idle) > _MOST_IDLE_FILES and self._spec.key_names else None
        if oldest:
            self._close(oldest)

    def _close(self, file: DataFile) -> None:
        staged = file.close()
        with self._lock:
            self._written.files.append(staged)
