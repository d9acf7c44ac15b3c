"""Compares a table with its source row by row, by their hashes, where the digests have said that they differ."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from bq2hive.core.model.types import Column
from bq2hive.core.sql.digest import ROW_HASH
from bq2hive.core.sql.digest_query import row_hash_query
from bq2hive.core.values.textforms import shown
from bq2hive.systems.hive import Hive, QuerySettings

MOST_ROWS = 50_000_000
ROWS_AT_ONCE = 2_000_000
_ROWS_NAMED = 3


@dataclass
class RowDifference:
    """The names are row values, for the terminal alone."""

    only_in_source: int = 0
    only_in_hive: int = 0
    named_in_source: list[str] = field(default_factory=list)
    named_in_hive: list[str] = field(default_factory=list)

    @property
    def examples(self) -> str:
        sides = (("only in BigQuery", self.named_in_source), ("only in Hive", self.named_in_hive))
        return "; ".join(f"{side}: {', '.join(names[:_ROWS_NAMED])}" for side, names in sides if names)


def compare_rows(hive: Hive, rows: str, columns: Sequence[Column], source: pa.Table, count: int) -> RowDifference:
    """`rows` is what follows FROM, and has `count` of them. `source` has hashes, and the columns that name a row."""
    labels, ours = [name for name in source.column_names if name != ROW_HASH], source[ROW_HASH].to_numpy()
    found, parts = RowDifference(), max(1, math.ceil(count / ROWS_AT_ONCE))

    def named(values: Sequence[object]) -> str:
        return " and ".join(f"{label} = {shown(value)}" for label, value in zip(labels, values, strict=True))

    for part in range(parts):
        in_hive = hive.query(row_hash_query(rows, labels, columns, part, parts), QuerySettings.ROW_BY_ROW, job=True)
        places, theirs = np.flatnonzero(ours % parts == part), np.array([row[0] for row in in_hive], np.int64)
        lacking, extra = places[_unmatched(ours[places], theirs)], _unmatched(theirs, ours[places])
        found.only_in_source += len(lacking)
        found.only_in_hive += len(extra)
        if labels:
            examples = source.select(labels).take(lacking[:_ROWS_NAMED]).to_pylist()
            found.named_in_source += [named(list(row.values())) for row in examples]
            found.named_in_hive += [named(in_hive[place][1:]) for place in extra[:_ROWS_NAMED]]
    return found


def latest_of_each_key(source: pa.Table, keys: Sequence[str], latest_by: str) -> pa.Table:
    ordered = source.sort_by([(latest_by, "descending")])
    numbered = ordered.select(keys).append_column("bq2hive_place", pa.array(np.arange(len(ordered))))
    return ordered.take(numbered.group_by(keys).aggregate([("bq2hive_place", "min")])["bq2hive_place_min"])


def _unmatched(these: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The places of those left over once each of the others has been paired with an equal one."""
    order, others = np.argsort(these, kind="stable"), np.sort(others)
    ordered = these[order]
    earlier_twins = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    return np.sort(order[earlier_twins >= np.searchsorted(others, ordered, "right") - np.searchsorted(others, ordered)])
