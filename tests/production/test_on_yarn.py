"""Whole migrations on YARN and Tez, under strict Hive, with only the documented rights. The queue holds two masters."""

import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import requests

from bq2hive.sandbox import processes

import hard_values
from expected import assert_hive_holds
from rig import by_day, ids

pytestmark = [pytest.mark.hives("production-4.0"), pytest.mark.timeout(900)]


def applications(rig, states="ACCEPTED,RUNNING"):
    address = re.search(
        r"resourcemanager.webapp.address</name><value>(.*?)<", (rig.root / "hadoop/yarn-site.xml").read_text()
    )
    found = requests.get(f"http://{address[1]}/ws/v1/cluster/apps", {"states": states}).json()["apps"]
    return (found or {}).get("app", [])


@contextmanager
def watched(rig):
    """Collects each address that a server or a container listens on, and how many Tez sessions there are."""
    addresses, sessions, done = set(), [0], threading.Event()

    def look():
        while not done.wait(1):
            mine = {process.pid for process in processes.running(rig.root)}
            addresses.update(c.laddr.ip for c in psutil.net_connections() if c.pid in mine and c.status == "LISTEN")
            sessions.append(sum(one["applicationType"] == "TEZ" for one in applications(rig)))

    wait_for(lambda: not applications(rig))
    (looking := threading.Thread(target=look)).start()
    try:
        yield addresses, sessions
    finally:
        done.set()
        looking.join()


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


def test_five_tables_publish_in_a_queue_with_room_for_two_masters(rig):
    for number in range(5):
        rig.load(f"t{number}", "id INT64, d DATE", ids(number, 9, d="2024-01-01"), **by_day("d"))
    bucketed = {"source": "t0", "buckets": {"by": ["id"], "count": 2}}
    with watched(rig) as (addresses, sessions):
        rig.publish(
            "*",
            bucketed,
            {"source": "t1", "mode": "append"},
            verify=True,
            site={"transfer": "distcp", "hive": {"parallel_jobs": 2}},
        )
    # A closed session's master takes a moment to go.
    assert max(min(sessions[n : n + 4]) for n in range(len(sessions))) in (1, 2)
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}
    finished = wait_for(lambda: [one for one in applications(rig, "FINISHED") if one["name"] == "distcp"])
    assert {one["user"] for one in finished} == {"etl"}
    for number in range(5):
        assert sorted(rig.sql(f"SELECT id FROM t{number}", user="analyst")) == [(number,), (9,)]
    wait_for(lambda: not applications(rig))


LONG = pytest.mark.long


@pytest.mark.parametrize(
    ("way", "file_format"),
    [
        ("auto", "parquet"),
        pytest.param("distcp", "parquet", marks=LONG),
        pytest.param("distcp", "orc", marks=LONG),
        pytest.param("gsutil", "parquet", marks=LONG),
        pytest.param("gsutil", "orc", marks=LONG),
        pytest.param("jdbc", "parquet", marks=LONG),
        pytest.param("jdbc", "orc", marks=LONG),
    ],
)
def test_the_hard_values(rig, way, file_format):
    fields, rows = hard_values.table()
    rig.load("hard", fields, rows)
    # What Hive 4.0 cannot hold as ORC, or in Parquet that it writes itself.
    as_text = (
        {"lost_day", "eve"} if file_format == "orc" else {"lost_day", "skipped", "moment"} if way == "jdbc" else set()
    )
    site = {"route": "jdbc"} if way == "jdbc" else {"transfer": way}
    rig.publish(format=file_format, types=dict.fromkeys(as_text, "string"), site=site)
    assert_hive_holds(rig, "hard", fields, rows, as_text=as_text)
    assert rig.tables() == ["hard"] and rig.working_tables() == []


@LONG
def test_append_merge_and_import(rig):
    entries = [{"source": "appended", "mode": "append"}, {"source": "merged", "mode": "merge", "keys": ["id"]}]
    for numbers, note in (((1, 2), "old"), ((2, 3), "new")):
        for name in ("appended", "merged"):
            rig.load(name, "id INT64, note STRING, d DATE", ids(*numbers, note=note, d="2024-01-01"), **by_day("d"))
        rig.publish(*entries)
    assert rig.rows("appended", "id, note") == [(1, "old"), (2, "new"), (2, "old"), (3, "new")]
    assert rig.rows("merged", "id, note") == [(1, "old"), (2, "new"), (3, "new")]
    for number in (1, 2):
        pq.write_table(pa.table({"id": [number]}), rig.folder / "file")
        rig.upload(f"2024-01-01/{number}.parquet", (rig.folder / "file").read_bytes())
        assert rig.imported()["status"] == "published"
    assert rig.rows("t", "id") == [(1,), (2,)]
    assert not any("HIVE_UNION_SUBDIR" in path for path in rig.files("t"))


@pytest.mark.hives("production-4.0", "production-3.1")
@pytest.mark.long("production-3.1")
def test_resync_rollback_and_cleanup_of_files_that_hive_wrote(rig):
    bucketed = {"source": "t", "buckets": {"by": ["id"], "count": 1}}
    for number, entry in ((1, bucketed), (2, "t"), (3, "t")):
        rig.load("t", "id INT64, d DATE", ids(number, d="2024-01-01"), **by_day("d"))
        rig.publish(entry)
    assert rig.cli_json("rollback", rig.manifest(), "--all", "--yes")[0] == 0 and rig.rows("t", "id") == [(2,)]
    without_ssh = {"route": "jdbc", "ssh": None, "hive": {"executor": "pyhive"}}
    assert "Add `ssh`" in rig.cli_json("cleanup", rig.manifest(), "--yes", site=without_ssh)[1]["t"]["error"]
    assert len(rig.files()) == 3 and rig.cli_json("cleanup", rig.manifest(), "--yes")[0] == 0
    assert len(rig.files()) == 2 and rig.rows("t", "id") == [(2,)]


@pytest.mark.parametrize("kind", ["MAPREDUCE", "TEZ"])
def test_ctrl_c_ends_our_jobs(rig, kind):
    rig.load("t", "id INT64", ids(1))
    rig.publish()
    many = "explode(split(space(CAST(100000 * id AS int)), ' '))"
    endless = f"SELECT count(*) FROM {{table}} LATERAL VIEW {many} a AS x LATERAL VIEW {many} b AS y"
    # A map that wants the whole node waits for ever, since its own master is there.
    stuck = {"mapreduce.job.ubertask.enable": False, "mapreduce.map.memory.mb": 8192}
    sites = {
        "TEZ": {"hive": {"after_publish": endless}},
        "MAPREDUCE": {"transfer": "distcp", "distcp": {"settings": stuck}},
    }
    wait_for(lambda: not applications(rig))
    arguments = ["run", rig.manifest(), "--force", "--all", "--site", rig.site(**sites[kind])]
    with subprocess.Popen([sys.executable, "-m", "bq2hive", *arguments], stderr=subprocess.PIPE, text=True) as run:
        try:
            wait_for(
                lambda: run.poll() or kind in [one["applicationType"] for one in applications(rig, "RUNNING")], 120
            )
            time.sleep(3)
            assert run.poll() is None, run.stderr.read()
            run.send_signal(signal.SIGINT)
            errors = run.communicate(timeout=60)[1]
        finally:
            run.kill()
    assert run.returncode == 130 and "Traceback" not in errors, errors
    wait_for(lambda: not applications(rig), 20)
    assert rig.rows("t") == [(1,)]
