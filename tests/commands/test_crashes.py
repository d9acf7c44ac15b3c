"""kill -9 at seeded points, while an analyst queries and runs MSCK. BQ2HIVE_CRASH_POINTS sets how many."""

import os
import random
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from bq2hive.core.errors import Failed, Transient

from rig import by_day

POINTS = int(os.environ.get("BQ2HIVE_CRASH_POINTS", 5))
ROWS = 20
# One table switches its location, one switches partitions, and one gains a column and so is swapped.
TABLES = ("flat", "parts", "swapped")
CALLS_IN_A_RUN = 72


def load(rig, version):
    def rows(day, of_version):
        return [{"id": n, "v": of_version, "d": f"2024-01-0{day}"} for n in range(ROWS)]

    rig.load("flat", "id INT64, v INT64, d DATE", rows(1, version))
    rig.load("parts", "id INT64, v INT64, d DATE", rows(1, 0) + rows(2, version) + rows(3, version), **by_day("d"))
    extra = "".join(f", extra{n} INT64" for n in range(version))
    rig.load("swapped", f"id INT64, v INT64, d DATE{extra}", rows(1, version) + rows(2, version), **by_day("d"))
    return {"flat": [version], "parts": [0, version, version], "swapped": [version, version]}


def versions_seen(rig, table):
    """Fails unless each partition is all of one load, with every row once."""
    days = defaultdict(list)
    for day, version, number in rig.sql(f"SELECT d, v, id FROM {table}"):
        days[day].append((version, number))
    for rows in days.values():
        assert sorted(rows) == [(rows[0][0], number) for number in range(ROWS)]
    return [days[day][0][0] for day in sorted(days)]


@pytest.mark.hives("2.3")
@pytest.mark.timeout(60 + 40 * POINTS)
def test_a_run_may_be_killed_anywhere(rig):
    rig.site_changes = {"transfer": "sftp"}
    expected = load(rig, 0)
    rig.publish()
    stop, trouble, readings = threading.Event(), [], Counter()

    def analyst():
        while not stop.wait(0.5):
            for table in TABLES:
                try:
                    rig.sql(f"MSCK REPAIR TABLE {table}")
                    assert len(versions_seen(rig, table)) == len(expected[table])
                    readings["whole"] += 1
                except Transient:
                    readings["no connection"] += 1  # it says nothing about the rows
                except Failed as error:
                    readings["between the renames"] += 1
                    trouble.extend([error] * (table != "swapped"))
                except AssertionError as error:
                    trouble.append(error)

    reader = threading.Thread(target=analyst)
    reader.start()
    chance, kills, version = random.Random(7), Counter(), 0
    points = []
    try:
        while kills.total() < POINTS:
            points = points or chance.sample(range(1, CALLS_IN_A_RUN), CALLS_IN_A_RUN - 1)
            version += 1
            before, expected = expected, load(rig, version)
            command = [
                sys.executable,
                Path(__file__).parents[1] / "killed_run.py",
                str(points.pop()),
                "run",
                rig.manifest(),
            ]
            done = subprocess.run([*command, "--site", rig.site()], capture_output=True, text=True)
            assert done.returncode in (0, -9), done.stdout
            kills.update(line for line in done.stderr.splitlines() if line.startswith("KILLED"))
            for table in set(TABLES) & set(rig.tables()):
                pairs = zip(versions_seen(rig, table), before[table], expected[table], strict=True)
                assert all(seen in (old, new) for seen, old, new in pairs)
            assert not [outcome.error for outcome in rig.run().values() if outcome.unhappy]
            assert ({table: versions_seen(rig, table) for table in TABLES}, rig.tables()) == (expected, list(TABLES))
    finally:
        stop.set()
        reader.join()
    print("CRASHES", dict(kills), dict(readings))
    assert trouble == [] and readings["whole"] > 0
