"""What the last release published and stored, under this code. It needs a clone with that commit."""

import io
import json
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rig import by_day, ids

RELEASE = "ec470cf"
ENTRIES = (
    "plain",
    {"source": "retained", "missing": "keep"},
    {"source": "appended", "mode": "append"},
    {"source": "merged", "mode": "merge", "keys": ["id"]},
)


@pytest.mark.hives("3.1")
@pytest.mark.long
def test_tables_state_and_plans_of_the_last_release(rig):
    repository = Path(__file__).parents[2]
    archive = subprocess.run(["git", "archive", RELEASE, "bq2hive"], cwd=repository, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", rig.folder], input=archive.stdout, check=True)
    released, manifest = {"cwd": rig.folder}, rig.manifest(*ENTRIES)
    importing = ("import", f"gs://staging/exports/{rig.db}", "--target", f"{rig.db}.t")
    names = ("plain", "retained", "appended", "merged", "t")

    def load(version):
        """Day `version` arrives, and every earlier day expires."""
        rig.load("plain", "id INT64", ids(version))
        for name in names[1:4]:
            rig.load(name, "id INT64, d DATE", ids(version, d=f"2024-01-0{version}"), **by_day("d"))

    def in_hive():
        return {name: [row[0] for row in rig.rows(name, "id")] for name in names}

    for version in (1, 2, 3):
        load(version)
        pq.write_table(pa.table({"id": [version]}), data := io.BytesIO())
        rig.upload(f"2024010{version}/a.parquet", data.getvalue())
        assert [rig.cli(*arguments, **released).returncode for arguments in (("run", manifest), importing)] == [0, 0]
    assert rig.properties("merged")["bq2hive.ledger"].startswith("1:")

    assert {outcome.status for outcome in rig.run(*ENTRIES).values()} == {rig.imported()["status"]} == {"unchanged"}
    assert "read_back" in rig.cli_json("status", manifest)[1]["plain"]["checks"]
    everything = rig.manifest(*ENTRIES, "t")
    assert len(rig.cli_json("cleanup", everything, "--yes")[1]["plain"]["removed"]) == 1
    assert in_hive() == {key: [1, 2, 3] for key in names} | {"plain": [3]}
    forced = rig.run(*ENTRIES[2:], force=True, missing="keep")
    assert {outcome.reason for outcome in forced.values()} == {"kept_rows"}

    load(4)
    assert rig.cli("plan", manifest, "--out", rig.folder / "plan", **released).returncode == 0
    assert json.loads((rig.folder / "plan/plan.json").read_text())["version"] == 1
    assert rig.cli("rollback", everything, "--table", "t").returncode == 0
    done = rig.cli("run", manifest, "--plan", rig.folder / "plan")
    assert done.returncode == 0, done.stdout
    assert in_hive() == {key: [1, 2, 3, 4] for key in names} | {"plain": [4], "t": [1, 2]}
    assert rig.cli("rollback", manifest, "--all").returncode == 0
    assert in_hive() == {key: [1, 2, 3] for key in names} | {"plain": [3], "t": [1, 2]}
