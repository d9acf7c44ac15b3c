"""The one writer, for both engines, both routes, `import` and `verify`: source batches in, a record of them out."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Literal, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bq2hive.core.errors import NeedsNewPlan
from bq2hive.core.model.schema import PARTITION_TIME, Field, paths_of
from bq2hive.core.model.types import Column
from bq2hive.core.plan.records import Written
from bq2hive.core.sql.digest import ROW_HASH, Digest, as_one_number, row_hashes
from bq2hive.core.sql.googlesql import PARTITION_TIME_ALIAS
from bq2hive.core.values import partitions
from bq2hive.core.values.arrow_fields import arrow_paths
from bq2hive.core.values.hazards import Findings, find_hazards
from bq2hive.core.values.masking import Masking
from bq2hive.core.values.partitions import MAX_PARTITIONS, Key, Values, too_many_partitions
from bq2hive.core.values.shaping import shape, single_array
from bq2hive.steps.extract.filesink import CHUNK_BYTES

_HASHES = "bq2hive_hashes"


class Sink(Protocol):
    def add(self, pieces: Sequence[tuple[Values, pa.Table]], size: int) -> None:
        """Takes each partition's share of one chunk of `size` bytes."""

    def finish(self) -> Written: ...


SinkFor = Callable[[Findings], Sink]
"""It is asked once, and is shown what the first rows hold."""


@dataclass(frozen=True)
class WriteSpec:
    """Picklable. `constants` are columns that the rows lack. A field that they lack is NULL, unless it was read.

    Digests of `columns` are keyed by a partition's values followed by the column's name. With `each`, every row's
    hash is kept, beside its `labels`.
    """

    columns: tuple[Column, ...]
    inputs: tuple[Column, ...] = ()
    keys: tuple[Key, ...] = ()
    zone: str | None = None
    digests: Literal["", "rows", "columns", "each"] = ""
    watermark: str | None = None
    constants: dict[str, date] = field(default_factory=dict)
    fields_read: tuple[Field, ...] = ()
    masking: Masking | None = None
    labels: tuple[str, ...] = ()


class Writer:
    def __init__(
        self,
        spec: WriteSpec,
        sink_for: SinkFor | None,
        on_rows: Callable[[int, int], None] | None = None,
    ) -> None:
        self._spec, self._sink_for, self._on_rows = spec, sink_for, on_rows
        self._sink: Sink | None = None
        self._lock = threading.Lock()
        self._written = Written()
        self._partitions: set[Values] = set()

    def consume(self, batches: Iterable[pa.RecordBatch]) -> None:
        """May be called from several threads at once."""
        for rows in chunks(batches):
            size = rows.get_total_buffer_size()
            self._add(rows)
            if self._on_rows:
                self._on_rows(len(rows), size)

    def finish(self) -> Written:
        if self._sink:
            self._written.add(self._sink.finish())
        return self._written

    def _add(self, source: pa.Table) -> None:
        spec = self._spec
        source = source.rename_columns(
            [PARTITION_TIME if n == PARTITION_TIME_ALIAS else n for n in source.column_names]
        )
        if lacking := set(paths_of(spec.fields_read)).difference(arrow_paths(source.schema)):
            cause = f"BigQuery was asked for the column {min(lacking)} and did not send it."
            raise NeedsNewPlan(cause, "Run again, or `exclude` it.", "schema_mismatch")
        if spec.masking:
            source = spec.masking.apply(source, spec.fields_read)
        for name, value in spec.constants.items():
            source = source.append_column(name, pa.repeat(value, len(source)))
        with_inputs = shape(source, (*spec.columns, *spec.inputs))
        rows = with_inputs.select(range(len(spec.columns)))
        derived = [partitions.derive(key, single_array(with_inputs[key.source])) for key in spec.keys]
        seen = Written(rows=len(rows), findings=find_hazards(rows, spec.zone) if self._sink_for else {})
        seen.lossy_keys = {key.name for key, (_, exact) in zip(spec.keys, derived, strict=True) if not exact}
        if spec.watermark:
            marks = single_array(rows[spec.watermark])
            seen.highest = pc.max(
                marks.view(pa.int32()) if pa.types.is_date(marks.type) else marks.cast(pa.int64())
            ).as_py()
        if spec.digests:
            groups = [[column] for column in spec.columns] if spec.digests == "columns" else [list(spec.columns)]
            hashes = np.hstack([row_hashes(rows, group) for group in groups])
            if spec.digests == "each":
                seen.each_row = [rows.select(spec.labels).append_column(ROW_HASH, pa.array(as_one_number(hashes)))]
            rows = rows.append_column(_HASHES, pa.FixedSizeListArray.from_arrays(hashes.reshape(-1), hashes.shape[1]))
        pieces = list(partitions.split(rows, spec.keys, [values for values, _ in derived]))
        if spec.digests:
            for values, piece in pieces:
                sums = single_array(piece[_HASHES]).flatten().to_numpy().reshape(len(piece), -1, 2).sum(axis=0).tolist()
                for group, pair in zip(groups, sums, strict=True):
                    seen.digests[(*values, group[0].name) if spec.digests == "columns" else values] = Digest(
                        len(piece), *pair
                    )
            pieces = [(values, piece.drop_columns(_HASHES)) for values, piece in pieces]
        with self._lock:
            self._written.add(seen)
            self._partitions.update(values for values, _ in pieces)
            if len(self._partitions) > MAX_PARTITIONS:
                raise too_many_partitions()
            if self._sink_for and not self._sink:
                self._sink = self._sink_for(seen.findings)
        if self._sink:
            self._sink.add(pieces, rows.get_total_buffer_size())


def chunks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Tables large enough that the work on each, not the Python around it, takes the time."""
    pending: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        if pending and batch.schema != pending[0].schema:  # imported files may differ in their unit of time
            yield from chunks(pending)
            pending, size = [], 0
        pending.append(batch)
        size += batch.nbytes
        if size >= CHUNK_BYTES:
            rows, pending, size = pa.Table.from_batches(pending).combine_chunks(), [], 0
            yield rows
    if sum(map(len, pending)):
        yield pa.Table.from_batches(pending).combine_chunks()
