"""Holds pieces of many partitions, in memory and then on disk, until each can be written as a whole, and in order."""

from __future__ import annotations

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bq2hive.core.values.partitions import Values

_MEMORY_BYTES = 96 << 20
# A merge holds up to one block of each run, and there are about a hundred runs at most.
_BLOCK_BYTES = 512 << 10


class _Block(NamedTuple):
    offset: int
    length: int


class Spill:
    """With `sort_by`, whatever goes to disk at once is a sorted run, which is cut into blocks."""

    def __init__(self, sort_by: Sequence[str] = ()) -> None:
        self._sort_by, self._order = list(sort_by), [(name, "ascending") for name in sort_by]
        self._in_memory: dict[Values, list[pa.Table]] = defaultdict(list)
        self._on_disk: dict[Values, list[_Block]] = defaultdict(list)
        self._first_keys: dict[Values, list[pa.Table]] = defaultdict(list)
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

    def close_for_adding(self) -> list[Values]:
        """Returns the partitions."""
        if self._order and self._on_disk:
            self._write_out()
        return list(dict.fromkeys([*self._on_disk, *self._in_memory]))

    def take(self, values: Values, at_most: int) -> Iterator[pa.Table]:
        """A partition's rows, in tables of about `at_most` bytes. Different partitions may be taken at once."""
        blocks, tables = self._on_disk.pop(values, []), self._in_memory.pop(values, [])
        if self._order and blocks:
            return self._merged(blocks, pa.concat_tables(self._first_keys.pop(values)), at_most)
        if self._order:
            return _cut(self._sorted(tables), at_most)
        return _joined((rows for part in (map(self._read, blocks), tables) for rows in part), at_most)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _merged(self, blocks: Sequence[_Block], first_keys: pa.Table, at_most: int) -> Iterator[pa.Table]:
        """Blocks are read in the order of their first keys. No later one can hold a row below the next's first."""
        waiting, size = list[pa.Table](), 0
        for number in pc.sort_indices(first_keys, self._order).to_pylist():
            if size >= at_most:
                rows = pa.concat_tables(waiting).combine_chunks()
                keys = pa.concat_tables([rows.select(self._sort_by), first_keys.slice(number, 1)]).combine_chunks()
                order = np.asarray(pc.sort_indices(keys, self._order))
                place = int(order.argmax())  # of the next block's first key
                waiting, size = [rows.take(order[place + 1 :])], 0
                if place:
                    yield rows.take(order[:place])
            waiting.append(self._read(blocks[number]))
            size += blocks[number].length
        yield from _cut(self._sorted(waiting), at_most)

    def _sorted(self, tables: Sequence[pa.Table]) -> pa.Table:
        rows = pa.concat_tables(tables).combine_chunks()
        return rows.sort_by(self._order) if self._order else rows

    def _read(self, block: _Block) -> pa.Table:
        assert self._file
        # Read, not mapped: mapped pages would count as this process's memory.
        message = pa.py_buffer(os.pread(self._file.fileno(), block.length, block.offset))
        return pa.Table.from_batches([pa.ipc.read_record_batch(message, self._schema)])

    def _write_out(self) -> None:
        self._file = self._file or tempfile.TemporaryFile(prefix="bq2hive-")  # noqa: SIM115
        while self._in_memory:
            values, tables = self._in_memory.popitem()
            rows, self._schema = self._sorted(tables), tables[0].schema
            batches = rows.to_batches(_rows_in(rows, _BLOCK_BYTES) if self._order else None)
            for batch in batches:
                length = self._file.write(batch.serialize())
                self._on_disk[values].append(_Block(self.disk_bytes, length))
                self.disk_bytes += length
            if self._order:
                starts = np.cumsum([0, *map(len, batches[:-1])])
                self._first_keys[values].append(rows.select(self._sort_by).take(starts))
        self._file.flush()
        self._held = 0


def _rows_in(rows: pa.Table, size: int) -> int:
    return max(1, size * len(rows) // max(1, rows.nbytes))


def _cut(rows: pa.Table, size: int) -> Iterator[pa.Table]:
    step = _rows_in(rows, size)
    return (rows.slice(start, step) for start in range(0, len(rows), step))


def _joined(pieces: Iterable[pa.Table], at_most: int) -> Iterator[pa.Table]:
    pending, size = [], 0
    for rows in pieces:
        pending.append(rows)
        size += rows.nbytes
        if size >= at_most:
            yield pa.concat_tables(pending).combine_chunks()
            pending, size = [], 0
    if pending:
        yield pa.concat_tables(pending).combine_chunks()
