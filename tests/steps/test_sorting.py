"""Rows leave the spill whole and in order, however they came and however little memory there is."""

import numpy as np
import pyarrow as pa
import pytest

from bq2hive.steps.extract import spill
from bq2hive.steps.extract.spill import Spill


@pytest.mark.parametrize("memory", [20_000, 1 << 30])
@pytest.mark.parametrize("distinct", [1, 7, 10**9])
def test_each_partition_comes_back_sorted(monkeypatch, memory, distinct):
    monkeypatch.setattr(spill, "_MEMORY_BYTES", memory)
    monkeypatch.setattr(spill, "_BLOCK_BYTES", 1000)
    chance, held, given = np.random.default_rng(distinct), Spill(["key", "name"]), {("a",): [], ("b",): []}
    for start in range(0, 12_000, 400):
        keys = pa.array(chance.integers(0, distinct, 400), mask=chance.random(400) < 0.1)
        rows = pa.table({"id": range(start, start + 400), "key": keys, "name": chance.choice(["x", "y", "é"], 400)})
        pieces = [(("a",), rows.slice(0, 390)), (("b",), rows.slice(390))]
        held.add(pieces, rows.nbytes)
        for values, piece in pieces:
            given[values] += piece.to_pylist()
    assert sorted(held.close_for_adding()) == sorted(given)
    for values, rows in given.items():
        tables = list(held.take(values, 5000))
        taken = [row for table in tables for row in table.to_pylist()]
        keys = [(row["key"] is None, row["key"] or 0, row["name"]) for row in taken]
        assert keys == sorted(keys) and sorted(taken, key=lambda row: row["id"]) == rows
        assert max(table.nbytes for table in tables) < 30_000
