"""The JDBC route's way into Hive: many rows in each INSERT, on several connections."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from bq2hive.core.errors import Refused
from bq2hive.core.model.names import Target
from bq2hive.core.plan.records import StagedFile, Written
from bq2hive.core.sizes import size_text
from bq2hive.core.sql import textrows
from bq2hive.core.values.partitions import Values
from bq2hive.core.values.textforms import concat, raw_bytes
from bq2hive.steps.extract.filesink import Map
from bq2hive.systems.hive import Hive
from bq2hive.systems.retries import retried

_STATEMENT_OVERHEAD = 500


@dataclass(frozen=True)
class TextSpec:
    """`table` is named for its run."""

    table: Target
    statement_bytes: int


class TextSink:
    def __init__(self, spec: TextSpec, hive: Hive, map_in_parallel: Map = map) -> None:
        self._spec, self._hive, self._map = spec, hive, map_in_parallel
        self._lock = threading.Lock()
        self._written = Written()

    def add(self, pieces: Sequence[tuple[Values, pa.Table]], size: int) -> None:
        rows = pa.concat_tables(rows for _, rows in pieces)
        owners = np.repeat(np.arange(len(pieces)), [len(rows) for _, rows in pieces])
        for number, texts in enumerate(zip(*(values for values, _ in pieces), strict=True)):
            rows = rows.append_column(f"bq2hive_key_{number}", pa.array(texts, pa.string()).take(owners))
        ends, data = raw_bytes(concat(textrows.to_lines(rows), "\n"))
        room = (self._spec.statement_bytes - _STATEMENT_OVERHEAD) * 3 // 4
        if (longest := int(np.diff(ends).max())) > room:
            cause = f"A row of {size_text(longest)} does not fit in one statement."
            raise Refused(cause, "Raise `hive.jdbc.statement_bytes`, or use the files route.", "row_too_large")
        cuts = [0]
        while cuts[-1] < len(rows):
            cuts.append(int(np.searchsorted(ends, ends[cuts[-1]] + room, side="right")) - 1)

        def insert(span: tuple[int, int]) -> None:
            # Hive adds the last line's end by itself.
            chunk, lines = secrets.token_hex(8), data[ends[span[0]] : ends[span[1]] - 1]
            statement = textrows.insert_lines(self._spec.table, chunk, lines)
            retried(self._hive.tuning, lambda: self._hive.scratch(statement, job=True, holds_rows=True))
            with self._lock:
                self._written.files.append(StagedFile(chunk, (), span[1] - span[0], len(statement), "", "", ()))

        list(self._map(insert, list(pairwise(cuts))))

    def finish(self) -> Written:
        return self._written
