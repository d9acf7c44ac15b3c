"""The largest and deepest values that BigQuery allows, and input past a limit."""

import hashlib
import io
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.cluster


@pytest.mark.hives("3.1")
def test_a_cell_of_100_megabytes(rig):
    text = "0123456789" * 9_999_000
    rig.load("t", "id INT64, s STRING", pa.table({"id": [1, 2], "s": [text, "short"]}))
    rig.publish()
    assert rig.sql("SELECT md5(s) FROM t WHERE id = 1") == [(hashlib.md5(text.encode()).hexdigest(),)]


@pytest.mark.hives("3.1")
def test_an_array_of_a_million_structs(rig):
    structs = pa.StructArray.from_arrays([np.arange(10**6), pa.repeat("some words", 10**6)], ["n", "s"])
    rig.load("t", "a ARRAY<STRUCT<n INT64, s STRING>>", pa.table({"a": pa.ListArray.from_arrays([0, 10**6], structs)}))
    rig.publish()
    assert rig.sql("SELECT size(a), a[999999].n FROM t") == [(10**6, 999_999)]


@pytest.mark.hives("spark", "3.1")
def test_arrays_of_structs_15_deep(rig):
    kind, value = "INT64", 7
    for _ in range(15):
        kind, value = f"ARRAY<STRUCT<n INT64, a {kind}>>", [{"n": 1, "a": value}]
    rig.load("t", f"a {kind}", [{"a": value}])
    rig.publish()
    assert json.loads(rig.sql("SELECT * FROM t")[0][0]) == value


def test_20_million_partition_values_are_refused_in_bounded_memory(rig):
    pq.write_table(pa.table({"n": np.arange(20_000_000), "v": pa.repeat(1, 20_000_000)}), data := io.BytesIO())
    rig.upload("x.parquet", data.getvalue())
    options = ["--target", f"{rig.db}.t", "--day-column", "n", "--site", rig.site(), "--json"]
    arguments = [sys.executable, "-m", "bq2hive", "import", f"gs://staging/exports/{rig.db}", *options]
    # A child inherits its parent's peak, so a small process stands between the tests and the command.
    peak = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"
    done = subprocess.run([sys.executable, "-c", peak, *arguments], capture_output=True, text=True)
    document, _, kibibytes = done.stdout.rstrip().rpartition("\n")
    assert json.loads(document)["tables"][0]["reason"] == "too_many_partitions" and int(kibibytes) << 10 < 10**9
