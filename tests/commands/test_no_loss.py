"""Rows and duties that a run must not lose or double, on real servers."""

import io
import json
import sqlite3
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import bq2hive
from bq2hive.core.errors import Failed, Transient
from bq2hive.systems.hive import Hive

from rig import by_day, ids


def failing(monkeypatch, matches, error=None, times=1):
    real_run, left = Hive._run, [times]

    def run(self, sql, *arguments, **options):
        if left[0] and matches(sql):
            left[0] -= 1
            raise error or Failed("An injected failure.")
        return real_run(self, sql, *arguments, **options)

    monkeypatch.setattr(Hive, "_run", run)


@pytest.mark.hives("spark", "3.1")
def test_an_append_after_columns_were_dropped_adds_each_row_once(rig):
    before = "id INT64, gone STRING, s STRUCT<a INT64, gone INT64>, l ARRAY<STRUCT<a INT64, gone INT64>>"
    rig.load("t", before, ids(1, 2, gone="x", s={"a": 1, "gone": 5}, l=[{"a": 1, "gone": 6}]))
    rig.publish(mode="append")
    rows = ids(1, 3, s={"a": 1}, l=[{"a": 1}]) + ids(2, s={"a": 1}, l=[{"a": 9}])
    rig.load("t", "id INT64, s STRUCT<a INT64>, l ARRAY<STRUCT<a INT64>>", rows)
    rig.publish(mode="append")
    assert rig.rows("t", "id, l[0].a, gone, s.gone, l[0].gone") == [
        (1, 1, "x", 5, 6),
        (2, 1, "x", 5, 6),
        (2, 9, None, None, None),
        (3, 1, None, None, None),
    ]


def test_a_buffered_row_is_appended_once_it_has_its_day(rig):
    def load(last_day, **resource):
        rows = [{"id": 1, "_PARTITIONTIME": "2024-01-01"}, {"id": 2, "_PARTITIONTIME": last_day}]
        rig.load("t", "id INT64", rows, timePartitioning={"type": "DAY"}, **resource)

    load(None, streamingBuffer={"estimatedRows": "1"})
    assert "no ingestion day yet" in " ".join(rig.publish(mode="append").notes)
    load("2024-01-02")
    rig.publish(mode="append")
    assert rig.rows("t") == [(1, "2024-01-01"), (2, "2024-01-02")]


def test_a_renamed_column_is_read_again_and_a_dropped_one_is_no_difference(rig):
    for column in ("v", "w"):
        rig.load("t", f"id INT64, {column} INT64, d DATE", ids(1, d="2024-01-01", **{column: 7}), **by_day("d"))
        rig.publish()
    assert (rig.rows("t", "id, w"), rig.verify()["t"].status) == ([(1, 7)], "verified")


@pytest.mark.hives("spark", "3.1")
@pytest.mark.long("3.1")
def test_a_managed_table_that_gained_a_column_goes_on_after_a_failure(rig, monkeypatch):
    rig.load("t", "id INT64, d DATE", ids(1, d="2024-01-01"), **by_day("d"))
    rig.publish(table_type="managed")
    rig.load("t", "id INT64, d DATE, s STRING", ids(1, d="2024-01-01", s="new"), **by_day("d"), description="newer")
    failing(monkeypatch, lambda sql: sql.startswith(f"INSERT OVERWRITE TABLE `{rig.db}`.`t` "))
    assert rig.run(table_type="managed")["t"].status == "failed"
    rig.publish(table_type="managed")
    assert rig.rows("t", "id, s") == [(1, "new")] and "newer" in str(rig.sql("DESCRIBE FORMATTED t"))


def test_after_publish_stays_due_until_it_has_run_and_follows_a_rollback(rig, monkeypatch):
    site = {"hive": {"after_publish": ["ALTER TABLE {table} SET TBLPROPERTIES ('seen'='yes')"]}}
    rig.load("t", "id INT64", ids(1))
    assert "'seen'='yes'" in " ".join(rig.plan(site=site)["t"].ddl)
    failing(monkeypatch, lambda sql: "'seen'='yes')" in sql)
    assert rig.run(site=site)["t"].reason == "after_publish"
    assert (rig.publish(site=site).rows_read, rig.properties("t")["seen"]) == (0, "yes")
    assert rig.run(site=site)["t"].status == "unchanged"
    rig.load("t", "id INT64", ids(2))
    rig.publish()
    rig.sql("ALTER TABLE t UNSET TBLPROPERTIES ('seen')")
    assert rig.cli("rollback", rig.manifest(), "--all", site=site).returncode == 0 and "seen" in rig.properties("t")


@pytest.mark.hives("3.1")
def test_a_replan_that_must_read_everything_passes_the_budget_too(rig):
    def load(*more):
        rows = [{"id": n, "k": "a", "d": "2024-01-01"} for n in range(2000)] + list(more)
        rig.load("t", "id INT64, k STRING, d DATE", rows, **by_day("d"))

    options = {"partition_by": ["d", "k"], "buckets": {"by": ["id"], "count": 1}}
    load()
    rig.publish(**options)
    load({"id": 1, "k": None, "d": "2024-01-02"})
    (outcome,) = bq2hive.run(rig.manifest(**options), rig.site(), max_bytes=1000).tables
    assert (outcome.reason, outcome.rows_read) == ("over_budget", 1)


def test_a_corrupted_row_that_hive_wrote_is_never_published(rig, monkeypatch):
    rig.load("t", "id INT64", ids(1))
    rig.publish(mode="append")
    rig.load("t", "id INT64", ids(2))
    real_run = Hive._run

    def run(self, sql, *arguments, **options):
        if sql.startswith("INSERT OVERWRITE"):
            sql = sql.replace("\nSELECT `id` FROM", "\nSELECT `id` + 1 FROM", 1)
        return real_run(self, sql, *arguments, **options)

    monkeypatch.setattr(Hive, "_run", run)
    assert (rig.run(mode="append")["t"].reason, rig.rows("t"), rig.tables()) == ("digest_mismatch", [(1,)], ["t"])
    monkeypatch.undo()
    assert rig.publish(mode="append", types={"id": "string"}, force=True).rows == 1


def test_a_verdict_is_the_same_on_every_machine(rig):
    rig.load("t", "id INT64", ids(1, 2))
    rig.publish()
    elsewhere, (file,) = {"state_dir": str(rig.folder / "elsewhere")}, rig.files()
    rig.hadoop("fs", "-mv", file, rig.folder / "aside")
    assert rig.verify()["t"].status == "differs"
    assert rig.cli_json("status", rig.manifest(), site=elsewhere)[1]["t"]["status"] == "differs"
    assert rig.run(site=elsewhere)["t"].status == "differs"
    rig.hadoop("fs", "-mv", rig.folder / "aside", file)
    rig.sql("REFRESH TABLE t")
    assert (rig.verify(site=elsewhere)["t"].status, rig.run()["t"].status) == ("verified", "unchanged")


def test_a_guarded_column_is_not_published_as_a_partitions_name(rig):
    fields = [{"name": "id", "type": "INT64"}, {"name": "d", "type": "DATE", "policyTags": {"names": ["tag"]}}]
    rig.load("t", fields, ids(1, d="2024-01-01"), **by_day("d"))
    refused = rig.run(exclude=["d"])["t"]
    assert refused.reason == "access_policies" and "`partition_by: []`" in refused.error
    rig.publish(exclude=["d"], partition_by=[])
    assert rig.rows("t") == [(1,)]


def test_a_secret_in_a_jdbc_url_reaches_no_output_and_leaves_old_files(rig):
    url = "jdbc:hive2://127.0.0.1:1/default;ssl=true;trustStorePassword=planted-secret"
    state = rig.folder / "state"
    site = {"state_dir": str(state), "hive": {"executor": "pyhive"}}
    rig.load("t", "id INT64", ids(1))
    state.mkdir()
    with sqlite3.connect(state / "state.db") as database:
        database.executescript((Path(__file__).parents[1] / "stored/state_1.sql").read_text())
        database.execute("UPDATE outcomes SET site = ?, outcome = replace(outcome, 'null', ?)", (url, f'"at {url}"'))
        database.execute("UPDATE outcomes SET outcome = json_set(outcome, '$.reason', 'hive_unreachable')")
    database.close()
    assert rig.cli("plan", rig.manifest(), "--out", rig.folder / "plan", site=site).returncode == 0
    plan = json.loads((rig.folder / "plan/plan.json").read_text())
    (rig.folder / "plan/plan.json").write_text(json.dumps(plan | {"site": plan["site"] | {"hive": url}}))
    site["hive"] = {"host": None, "executor": None, "jdbc": {"url": url}}
    done = rig.cli(
        "run", rig.manifest(), "--plan", rig.folder / "plan", "--verbose", site=site | {"tuning": {"attempts": 1}}
    )
    assert done.returncode == 1 and "Hive at 127.0.0.1:1:" in done.stdout, done.stdout + done.stderr
    stored = b"".join(path.read_bytes() for path in (state / "state.db", *(rig.folder / "plan").iterdir()))
    assert b"planted-secret" not in stored + (done.stdout + done.stderr).encode() and b"shop.orders" in stored


def parquet(rows, **footer):
    pq.write_table(pa.table(rows).replace_schema_metadata(footer), data := io.BytesIO())
    return data.getvalue()


def test_a_file_and_its_copy_are_not_imported_together(rig):
    for name in ("20240101/a.parquet", "20240101/copy of a.parquet"):
        rig.upload(name, parquet({"id": [1]}))
    refused = rig.imported()
    assert (refused["reason"], rig.tables()) == ("bad_file", []) and "would be doubled" in refused["error"]


@pytest.mark.parametrize("footer", [{"org.apache.spark.legacyDateTime": ""}, {"writer.date.proleptic": "false"}])
def test_old_dates_in_the_julian_calendar_are_not_imported(rig, footer):
    rig.upload("20240101/a.parquet", parquet({"s": [{"d": date(1500, 1, 10)}]}, **footer))
    refused = rig.imported()
    assert refused["reason"] == "bad_file" and "Julian" in refused["error"]


@pytest.mark.hives("3.1")
def test_a_lost_connection_during_the_probe_fails_no_table(rig, monkeypatch):
    rig.site_changes = {"state_dir": str(rig.folder / "unprobed")}
    for name in ("a", "b"):
        rig.load(name, "id INT64", ids(1))
    failing(
        monkeypatch, lambda sql: sql.startswith("CREATE") and "_probe" in sql, Transient("The connection was lost.")
    )
    rig.publish()
