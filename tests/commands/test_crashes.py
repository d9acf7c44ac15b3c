"""A run is killed, or paused past its lease, at seeded points. A rival run and a `cleanup` follow each.

Meanwhile an analyst queries and runs MSCK. BQ2HIVE_CRASH_POINTS sets how many kills; a fifth as many pauses follow.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from bq2hive.commands import api
from bq2hive.commands.cleanup import cleanup
from bq2hive.core.errors import Failed, Transient
from bq2hive.steps.publish.lease import Lease
from bq2hive.systems.hive_thrift import ThriftSession

from rig import by_day

POINTS = int(os.environ.get("BQ2HIVE_CRASH_POINTS", 5))
ROWS = 20
# One table switches its location, one switches partitions, and one has a new description and so is swapped.
TABLES = ("flat", "parts", "swapped")
CALLS_IN_A_RUN, LEASE_SECONDS = 80, 4
# Each query opens a session, and more of them would starve the runs on a small machine.
ANALYST_PAUSE_SECONDS = 20


def load(rig, version):
    """Each partitioned table has a first day that only Hive has, from the second version on."""

    def rows(day, of_version):
        return [{"id": n, "v": of_version, "d": f"2024-01-0{day}"} for n in range(ROWS)]

    first_day = [] if version else rows(1, 0)
    rig.load("flat", "id INT64, v INT64, d DATE", rows(1, version))
    rig.load("parts", "id INT64, v INT64, d DATE", first_day + rows(2, version) + rows(3, version), **by_day("d"))
    rig.load(
        "swapped", "id INT64, v INT64, d DATE", first_day + rows(2, version), **by_day("d"), description=str(version)
    )
    return {"flat": [version], "parts": [0, version, version], "swapped": [0, version]}


def versions_seen(rig, table):
    """Fails unless each partition is all of one load, with every row once."""
    days = defaultdict(list)
    for day, version, number in rig.sql(f"SELECT d, v, id FROM {table}"):
        days[day].append((version, number))
    for rows in days.values():
        assert sorted(rows) == [(rows[0][0], number) for number in range(ROWS)]
    return [days[day][0][0] for day in sorted(days)]


def signalled_run(rig, name, point):
    """Returns once the run has signalled itself or ended, with what it said of the signal."""
    arguments = [name, str(point), "run", rig.manifest(missing="keep"), "--site", rig.site(), "--json"]
    script = Path(__file__).parents[1] / "killed_run.py"
    child = subprocess.Popen(
        [sys.executable, script, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    return child, next((line[line.index("SIGNALLED") :].strip() for line in child.stderr if "SIGNALLED" in line), None)


def rival_and_cleanup(rig, elsewhere):
    deadline = time.monotonic() + 10 * LEASE_SECONDS
    while any((outcomes := rig.run(missing="keep", site=elsewhere))[name].reason == "locked" for name in TABLES):
        assert time.monotonic() < deadline
        time.sleep(1)
    assert not [outcome.error for outcome in outcomes.values() if outcome.unhappy]
    clean_up(rig)


def settle(rig, elsewhere, readings):
    """A write of the ledger that was on its way during the pause makes the next run ask for --force."""
    for name, outcome in rig.run(missing="keep", site=elsewhere).items():
        assert outcome.reason in (None, "changed_in_hive"), outcome.error
        if outcome.unhappy:
            readings["a ledger landed late"] += 1
            rig.publish(name, missing="keep", force=True, site=elsewhere)
    clean_up(rig)


def clean_up(rig):
    cleanup(*api.load(rig.manifest(), rig.site()), [], dry_run=False).raise_for_failures()


@pytest.mark.hives("2.3")
@pytest.mark.timeout(120 + 60 * POINTS)
def test_a_run_may_be_killed_or_paused_anywhere(rig):
    rig.site_changes = {"tuning": {"lease_seconds": LEASE_SECONDS}}
    expected = load(rig, 0)
    rig.publish()
    elsewhere = {"state_dir": str(shutil.copytree(rig.root / ".bq2hive", rig.folder / "elsewhere"))}
    stop, trouble, readings = threading.Event(), [], Counter()

    def analyst():
        while not stop.wait(ANALYST_PAUSE_SECONDS):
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
    chance, signals, version, points = random.Random(7), Counter(), 0, []
    try:
        for name, wanted in (("SIGKILL", POINTS), ("SIGSTOP", max(1, POINTS // 5))):
            while sum(count for (kind, _), count in signals.items() if kind == name) < wanted:
                points = points or chance.sample(range(1, CALLS_IN_A_RUN), CALLS_IN_A_RUN - 1)
                before, expected = expected, load(rig, version := version + 1)
                child, where = signalled_run(rig, name, points.pop())
                try:
                    if where:
                        signals[name, where] += 1
                    if name == "SIGKILL" or not where:
                        assert child.wait() == (-9 if where else 0), child.stdout.read()
                        for table in set(TABLES) & set(rig.tables()):
                            pairs = zip(versions_seen(rig, table), before[table], expected[table], strict=True)
                            assert all(seen in (old, new) for seen, old, new in pairs)
                    else:
                        time.sleep(LEASE_SECONDS + 1)
                        expected = load(rig, version := version + 1)
                    rival_and_cleanup(rig, elsewhere)
                    if name == "SIGSTOP" and where:
                        child.send_signal(signal.SIGCONT)
                        ended = json.loads(child.communicate()[0])["tables"]
                        readings.update(f"woke to {table['reason'] or table['status']}" for table in ended)
                        settle(rig, elsewhere, readings)
                finally:
                    child.kill()
                    child.communicate()
                assert {table: versions_seen(rig, table) for table in TABLES} == expected
                assert [table for table in rig.tables() if not table.startswith("bq2hive_run_")] == list(TABLES)
    finally:
        stop.set()
        reader.join()
    print("CRASHES", dict(signals), dict(readings))
    assert trouble == [] and readings["whole"] > 0


@pytest.mark.parametrize(
    ("statement", "late_ledgers"),
    [
        ("`flat` SET LOCATION", 0),
        (") SET LOCATION", 0),
        ("`flat` SET TBLPROPERTIES", 1),
        ("`parts` SET TBLPROPERTIES", 1),
    ],
)
@pytest.mark.hives("2.3")
def test_a_statement_that_lands_after_a_rivals_load(rig, monkeypatch, statement, late_ledgers):
    """The lease is lost between its last check and the statement, and a rival publishes and cleans up meanwhile."""
    load(rig, 0)
    rig.publish()
    elsewhere = {"state_dir": str(shutil.copytree(rig.root / ".bq2hive", rig.folder / "elsewhere"))}
    load(rig, 1)
    real_run, expected, readings = ThriftSession.run, {}, Counter()

    def held_up(session, sql, *options):
        if statement in sql and not expected:
            expected.update(load(rig, 2))
            for marker in (name for name in rig.tables() if name.startswith("bq2hive_run_")):
                rig.sql(f"DROP TABLE {marker}")
            rival_and_cleanup(rig, elsewhere)
            late = iter([True, True])  # so that it renews, and finds its marker gone
            monkeypatch.setattr(Lease, "_is_late", lambda lease: next(late, False))
        return real_run(session, sql, *options)

    monkeypatch.setattr(ThriftSession, "run", held_up)
    name = "flat" if "flat" in statement else "parts"
    assert rig.run(name, missing="keep")[name].reason == "lease_lost"
    settle(rig, elsewhere, readings)
    assert {table: versions_seen(rig, table) for table in TABLES} == expected and rig.tables() == list(TABLES)
    assert readings["a ledger landed late"] == late_ledgers
