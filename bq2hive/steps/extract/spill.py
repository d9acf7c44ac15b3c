"""Holds small pieces of many partitions, in memory and then on disk, until each can be written as a whole."""

from __future__ import annotations

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import IO

import pyarrow as pa

from bq2hive.core.values.partitions import Values

_MEMORY_BYTES = 96 << 20


class Spill:
    def __init__(self) -> None:
        self._in_memory: dict[Values, list[pa.Table]] = defaultdict(list)
        self._on_disk: dict[Values, list[tuple[int, int]]] = defaultdict(list)
        self._file: IO[bytes] | None = None
        self._schema: pa.Schema | None = None
        self._held = 0
        self.disk_bytes = 0

    def add(self, pieces: Sequence[tuple[Values, pa.Table]], held: int) -> None:
        """`held` is the size of the table that the pieces are slices of, all of which they keep alive."""
        for values, rows in pieces:
            self._in_memory[values].append(rows)
        self._held += held
        if self._held > _MEMORY_BYTES:
            self._write_out()

    @property
    def partitions(self) -> list[Values]:
        return list(dict.fromkeys([*self._on_disk, *self._in_memory]))

    def take(self, values: Values, at_most: int) -> Iterator[pa.Table]:
        """A partition's rows, in tables of about `at_most` bytes. Different partitions may be taken at once."""
        pending, size = [], 0
        for rows in self._pieces(values):
            pending.append(rows)
            size += rows.nbytes
            if size >= at_most:
                yield pa.concat_tables(pending).combine_chunks()
                pending, size = [], 0
        if pending:
            yield pa.concat_tables(pending).combine_chunks()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _pieces(self, values: Values) -> Iterator[pa.Table]:
        for offset, length in self._on_disk.pop(values, ()):
            assert self._file
            # Read, not mapped: mapped pages would count as this process's memory.
            message = pa.py_buffer(os.pread(self._file.fileno(), length, offset))
            yield pa.Table.from_batches([pa.ipc.read_record_batch(message, self._schema)])
        yield from self._in_memory.pop(values, ())

    def _write_out(self) -> None:
        self._file = self._file or tempfile.TemporaryFile(prefix="bq2hive-")  # noqa: SIM115
        for values, tables in self._in_memory.items():
            self._schema = tables[0].schema
            for batch in pa.concat_tables(tables).combine_chunks().to_batches():
                length = self._file.write(batch.serialize())
                self._on_disk[values].append((self.disk_bytes, length))
                self.disk_bytes += length
        self._file.flush()
        self._in_memory.clear()
        self._held = 0
