"""Rollback, cleanup, approved plans, budgets, discovery and the report."""

import csv
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import bq2hive
from bq2hive.sandbox.loading import load_table, parse_fields

from rig import by_day, command, ids, write_yaml


def load(rig, version, extra=""):
    rig.load("flat", f"id INT64{extra}", ids(version))
    rig.load("parts", f"id INT64, d DATE{extra}", ids(0, d="2024-01-01") + ids(version, d="2024-01-02"), **by_day("d"))


@pytest.mark.hives("spark", "3.1")
@pytest.mark.long("3.1")
def test_rollback_restores_rows_and_schema_and_holds_until_released(rig):
    manifest = rig.manifest()
    load(rig, 1)
    rig.publish()
    assert rig.cli("rollback", manifest).returncode == 2
    assert rig.cli_json("rollback", manifest, "--table", "flat")[1]["flat"]["reason"] == "no_previous_load"
    load(rig, 2, ", added STRING")
    rig.publish()
    for _ in range(2):
        assert rig.cli("rollback", manifest, "--all", "--yes").returncode == 0
        assert (rig.rows("flat"), rig.rows("parts")) == ([(1,)], [(0, "2024-01-01"), (1, "2024-01-02")])
    assert {outcome.status for outcome in rig.run(force=True).values()} == {"skipped"}
    assert rig.cli("rollback", manifest, "--table", "flat", "--release").returncode == 0
    assert [outcome.status for outcome in rig.run().values()] == ["published", "skipped"]
    assert rig.rows("flat") == [(2, None)]


def test_cleanup_lists_first_and_spares_what_is_referred_to(rig):
    for version in (1, 2, 3):
        load(rig, version)
        rig.publish(site={"keep_staging": True})
    foreign = rig.root / "warehouse" / rig.db / "flat/loads/by-hand/data"
    foreign.parent.mkdir()
    foreign.write_text("not ours")
    before, manifest = rig.files(), rig.manifest()
    listed = rig.cli("cleanup", manifest)
    assert "Nothing was removed" in listed.stdout and rig.files() == before
    assert rig.cli("cleanup", manifest, "--yes").returncode == 0
    removed = sorted(set(before) - set(rig.files()))
    assert [re.sub(r".*/(\w+)/loads/[\w-]+|/part-.*", r"\1", path) for path in removed] == [
        "flat",
        "parts/d=2024-01-02",
    ]
    assert all(path.partition(":")[2].rpartition("/")[0].lstrip("/") in listed.stdout for path in removed)
    assert rig.staged() == []
    assert rig.cli("rollback", manifest, "--all").returncode == 0
    assert (rig.rows("flat"), rig.rows("parts", "id")) == ([(2,)], [(0,), (2,)])


def test_cleanup_spares_the_files_of_a_copy_that_someone_renamed(rig):
    rig.load("t", "id INT64", ids(1))
    rig.publish()
    rig.sql("ALTER TABLE t RENAME TO archive")
    rig.load("t", "id INT64", ids(2))
    rig.publish()
    assert rig.cli("cleanup", rig.manifest(), "--yes").returncode == 0
    assert (rig.rows("archive"), rig.rows("t")) == ([(1,)], [(2,)])


@pytest.mark.hives("3.1")
def test_cleanup_with_nothing_but_a_jdbc_url(rig):
    rig.site_changes = {
        "route": "jdbc",
        "staging": None,
        "ssh": None,
        "warehouse": None,
        "hive": {"executor": "pyhive"},
    }
    for version in (1, 2, 3):
        rig.load("t", "id INT64", ids(version))
        rig.publish()
    assert len(rig.cli_json("cleanup", rig.manifest(), "--yes")[1]["t"]["removed"]) == 1
    assert rig.cli_json("cleanup", rig.manifest(), "--yes")[1]["t"]["removed"] == {} and rig.rows("t") == [(3,)]


def test_a_run_keeps_to_its_approved_plan(rig):
    load(rig, 1)
    folder, manifest = rig.folder / "plan", rig.manifest()
    assert rig.cli("plan", manifest, "--out", folder).returncode == 0
    assert "CREATE EXTERNAL TABLE" in (folder / "hive.sql").read_text() and "-put" in (folder / "copy.sh").read_text()
    rig.load("flat", "id INT64, surprise STRING", ids(1))
    rig.load("unplanned", "id INT64", ids(1))
    code, tables = rig.cli_json("run", manifest, "--plan", folder)
    assert {name: table["reason"] for name, table in tables.items()} == {
        "flat": "plan_changed",
        "parts": None,
        "unplanned": "plan_changed",
    }
    assert code == 1 and rig.tables() == ["parts"]
    (folder / "hive.sql").write_text("DROP DATABASE x;")
    assert rig.cli("run", manifest, "--plan", folder).returncode == 2


def test_the_plans_figures_and_a_budget(rig):
    for name in ("a", "b"):
        rig.load(name, "id INT64", ids(*range(1 << 14)))
    size, site = 2 * 8 << 14, {"transfer": "gsutil", "prices": {"egress_per_gib": 1 << 30, "read_per_tib": 0}}
    totals = bq2hive.plan(rig.manifest(), rig.site(**site)).totals
    assert (totals["bytes_to_read"], totals["google_usd"], totals["hdfs_bytes_needed"]) == (size, 2 * size, 3 * size)
    assert 0 < totals["hdfs_bytes_left"] <= shutil.disk_usage(rig.root).total
    assert bq2hive.plan(rig.manifest(), rig.site(bandwidth=size)).totals["hours"] == pytest.approx(1 / 3600)
    assert "counted twice" in rig.cli("plan", rig.manifest(), site=site).stdout
    _, tables = rig.cli_json("run", rig.manifest(), "--max-bytes", "200KiB")
    assert (tables["a"]["status"], tables["b"]["reason"]) == ("published", "over_budget")


def test_what_discover_writes_can_be_run(rig):
    for name in ("plain", "odd name", "events_20240101", "events_20240102", "events_intraday_20240103"):
        rig.load(name, "id INT64", ids(1))
    rig.load("v", "id INT64", 0, type="VIEW", view={"query": f"SELECT id FROM {rig.db}.plain"})
    manifest = rig.folder / "found.yaml"
    assert rig.cli("discover", rig.db, "--out", manifest).returncode == 0
    assert "2 shards from 20240101 to 20240102" in manifest.read_text() and "# VIEW" in manifest.read_text()
    assert rig.cli("run", manifest).returncode == 0
    assert rig.tables() == ["events", "odd_name", "plain", "v"] and len(rig.rows("events")) == 2
    assert rig.cli("discover", rig.db, "--out", manifest).returncode == 2


def reported(rig):
    hostile = '=1+1<script>document.title="run"</script><img src=x onerror="document.title=1">'
    for name in ("counted", "proved"):
        rig.load(name, "id INT64, `a b` STRING, t TIME", ids(1, **{"a b": "a-private-value"}), description=hostile)
    rig.load("bad", "n NUMERIC", [{"n": "123456.789"}])
    entries = ("*", {"source": "bad", "types": {"n": "int"}})
    rig.run(*entries)
    rig.verify("proved")
    assert rig.cli("report", rig.manifest(*entries), "--out", rig.folder / "r.html").returncode == 1
    return hostile, [(rig.folder / f"r.{kind}").read_text("utf-8-sig") for kind in ("html", "json", "csv")]


def test_the_report_claims_only_what_was_proved_and_holds_no_values(rig):
    hostile, (page, as_json, as_csv) = reported(rig)
    tables = {table["target"].partition(".")[2]: table for table in json.loads(as_json)["tables"]}
    assert {name: table["proof"] for name, table in tables.items()} == {
        "bad": "not in Hive",
        "counted": "counted only",
        "proved": "verified",
    }
    assert tables["bad"]["reason"] == "lossy_type" and tables["counted"]["kept_as_text"] == {"t": "TIME"}
    assert set(tables["counted"]["checks"]) == {"counts", "checksums", "read_back"}
    assert [row["description"] for row in csv.DictReader(as_csv.splitlines())][1] == f"'{hostile}"
    assert not re.search(r"a-private-value|123456", page + as_json + as_csv) and not re.search(r'(src|href)="', page)


@pytest.mark.cluster
def test_the_report_in_a_browser(rig):
    page = reported(rig)[1][0]
    typing = "<script>search.value = 'PROVED'; search.dispatchEvent(new Event('input'))</script>"
    (rig.folder / "typed.html").write_text(page.replace("</body>", f"{typing}</body>"))
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    flags += ["--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={rig.folder}/profile"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    shown = subprocess.run(
        ["chromium", *flags, "--dump-dom", rig.folder / "typed.html"], capture_output=True, text=True
    ).stdout
    assert "<title>Migration report" in shown and "1 of 3" in shown and "<img" not in shown
    assert len(re.findall(r"<tr [^>]*hidden", shown)) == 2


def test_the_manuals_commands_and_python_example_run(rig, monkeypatch):
    docs = Path(__file__).parents[2] / "docs"
    manifest = {"tables": [{"source": "shop.orders", "database": rig.db}]}
    write_yaml(rig.folder / "manifest.yaml", manifest)
    rig.site().rename(rig.folder / "site.yaml")
    monkeypatch.chdir(rig.folder)
    load_table(rig.root, "shop.orders", parse_fields("id INT64"), ids(1))
    exec(re.search(r"(?s)```python\n(.*?)```", (docs / "python.md").read_text())[1], {})
    load_table(rig.root, "shop.orders", parse_fields("id INT64"), ids(2))
    pages = (docs / "first-migration.md").read_text() + (docs / "resync.md").read_text()
    lines = re.findall(r"(?m)^bq2hive (.*?)(?: +#.*)?$", pages)
    assert {line: command(*line.split(), stdin=subprocess.DEVNULL).returncode for line in lines} == dict.fromkeys(
        lines, 0
    )
    assert len(lines) == 5 and rig.rows("orders") == [(1,)]


def test_init_writes_a_site_and_never_over_one(tmp_path):
    assert [command("init", cwd=tmp_path).returncode for _ in range(2)] == [0, 2]
    assert "GOOGLE_PROJECT" in (tmp_path / "site.yaml").read_text()
