"""However a command ends, the user learns what it did."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time

import pyarrow as pa
import pytest

from bq2hive.core.errors import Refused
from bq2hive.core.values import partitions
from bq2hive.systems.state import State

from rig import command, ids


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_gives_one_document_and_lets_go_of_the_tables(rig, number):
    rig.load("t", "id INT64", ids(1))
    rig.publish()
    rig.load("t", "id INT64", ids(2))
    reached = rig.folder / "reached"
    site = rig.site(
        **rig.replace_program("hadoop", f'case "$*" in *-put*) touch {reached}; sleep 5;; esac; exec $REAL "$@"')
    )
    arguments = [sys.executable, "-m", "bq2hive", "run", rig.manifest(), "--site", site, "--json"]
    child = subprocess.Popen(
        arguments, stdout=subprocess.PIPE, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    )
    while not reached.exists():
        assert child.poll() is None
        time.sleep(0.05)
    child.send_signal(number)
    document = json.loads(child.communicate()[0])
    assert (child.returncode, document["reason"]) == (128 + number, "interrupted")
    assert [table["reason"] for table in document["tables"]] == ["interrupted"]
    assert (rig.rows("t"), rig.tables()) == ([(1,)], ["t"])


def test_a_wrong_option_gives_one_document():
    done = command("run", "--no-such-option", "--json")
    assert (done.returncode, json.loads(done.stdout)["reason"]) == (2, "bad_usage")


def test_a_state_folder_that_fills_up_hides_no_outcome(rig, monkeypatch):
    start = State.__init__

    def with_no_room_to_grow(self, *arguments):
        start(self, *arguments)
        self._database.execute("PRAGMA max_page_count = 1")

    rig.load("t", "id INT64", ids(1), description="x" * 10_000)
    rig.publish()
    (rig.folder / "state").mkdir()
    with sqlite3.connect(rig.root / ".bq2hive/state.db") as shared:
        shared.execute("VACUUM INTO ?", [str(rig.folder / "state/state.db")])
    monkeypatch.setattr(State, "__init__", with_no_room_to_grow)
    site = {"state_dir": str(rig.folder / "state")}
    assert rig.publish(force=True, site=site).rows == 1 and rig.verify(site=site)["t"].status == "verified"
    with sqlite3.connect(rig.folder / "state/state.db") as full:
        assert full.execute("SELECT count(*) FROM outcomes WHERE target = ?", [f"{rig.db}.t"]).fetchone() == (1,)


def test_too_many_partitions_are_refused_before_any_is_made():
    values = pa.array(range(partitions.MAX_PARTITIONS + 1))
    with pytest.raises(Refused, match="more than 100,000"):
        next(partitions.split(pa.table({"n": values}), [None], [values]))


def test_a_description_cannot_steer_whoever_prints_the_report(rig):
    rig.load("t", "id INT64", ids(1), description="a\x1b[2Jb")
    assert rig.cli("report", rig.manifest(), "--out", rig.folder).returncode in (0, 1)
    for kind in ("html", "csv"):
        assert "a\N{REPLACEMENT CHARACTER}[2Jb" in (rig.folder / f"report.{kind}").read_text("utf-8")


def test_ddl_is_utf_8_in_any_locale(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps([{"name": "id", "type": "INT64", "description": "Boë"}]))
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "Boë" in command("ddl", tmp_path / "t.json", env=ascii_locale).stdout
