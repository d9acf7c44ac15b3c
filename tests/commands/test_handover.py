"""`erase` and `finish`, alone, killed, and in the life of a whole migration."""

import json
import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from bq2hive.core.errors import Failed
from bq2hive.sandbox import loading, readers

from personal_data import KEY, erase, hashed, stored_bytes
from rig import by_day, ids

POINTS = int(os.environ.get("BQ2HIVE_CRASH_POINTS", 3))
DAYS = ("2024-01-01", "2024-01-02", "2024-01-03")


def order(number, who, day):
    return {"id": number, "d": day, "email": f"{who}@clear.example", "address": f"{who}-street"}


@pytest.mark.hives("3.1", "production-4.0")
@pytest.mark.long("production-4.0")
@pytest.mark.timeout(2400)
def test_a_whole_migration(rig):
    columns, output = "id INT64, d DATE, email STRING, address STRING", []
    entries = [{"source": "orders", "missing": "keep"}, {"source": "people", "mode": "merge", "keys": ["id"]}]
    manifest = rig.manifest(*entries, mask={"email": "hash"})

    def command(*arguments, site=None):
        done = rig.cli(*arguments, "--json", "--verbose", site=site)
        output.append(done.stdout + done.stderr)
        return {table["target"].partition(".")[2]: table for table in json.loads(done.stdout)["tables"]}

    def resync(orders, people, more=""):
        rig.load("orders", columns + more, orders, **by_day("d"))
        rig.load("people", columns, people)
        assert {table["status"] for table in command("run", manifest).values()} <= {"published", "unchanged"}, output[
            -1
        ]

    orders = [order(1, "zq7x", DAYS[0]), order(2, "bob", DAYS[0]), order(3, "zq7x", DAYS[1]), order(4, "cy", DAYS[2])]
    people = [order(1, "zq7x", DAYS[0]), order(2, "bob", DAYS[0]), order(3, "cy", DAYS[0])]
    resync(orders, people)
    resync(orders := [*orders, order(5, "bob", DAYS[1]) | {"note": "drift"}], people, ", note STRING")
    resync(orders[2:], people[:2], ", note STRING")
    assert {table["reason"] for table in erase(rig, manifest, "email", "zq7x@clear.example").values()} == {
        "still_in_source"
    }
    resync(orders[3:], people[1:2], ", note STRING")
    assert b"zq7x-street" in stored_bytes(rig)

    untouched = [path for path in rig.files("orders") if DAYS[2] in path]
    erased = erase(rig, manifest, "email", "zq7x@clear.example", "nobody@clear.example")
    output.append(json.dumps(erased))
    assert [(t["status"], t["erasures"][0]["rows"]) for t in erased.values()] == [("erased", 1)] * 2, erased
    assert untouched[-1:] == [path for path in rig.files("orders") if DAYS[2] in path]
    assert command("rollback", manifest, "--all")["orders"]["reason"] == "no_previous_load"
    assert {table["status"] for table in command("verify", manifest).values()} == {"verified"}, output[-1]
    assert b"zq7x" not in stored_bytes(rig)

    assert {table["status"] for table in command("finish", manifest, "--yes").values()} == {"finished"}, output[-1]
    assert rig.rows("orders", "id, email") == [
        (n, hashed(f"{who}@clear.example")) for n, who in ((2, "bob"), (4, "cy"), (5, "bob"))
    ]
    assert (rig.rows("people", "id"), rig.tables()) == ([(2,), (3,)], ["orders", "people"])
    assert {path.split(f"{rig.db}/orders/")[1].rpartition("/")[0] for path in rig.files("orders")} == {
        f"data/d={d}" for d in DAYS
    }
    here = command("report", manifest, "--out", rig.folder / "here")
    (rig.folder / "revoked").write_text("revoked")
    elsewhere = {"state_dir": str(rig.folder / "empty"), "google": {"access_token_file": str(rig.folder / "revoked")}}
    assert command("report", manifest, "--out", rig.folder / "there", site=elsewhere) == here
    assert (
        here["orders"]["status"] == "finished" and {"counts", "verify_except_kept"} <= here["orders"]["checks"].keys()
    )
    assert {t["status"] for t in command("run", manifest, "--force", "--all", site=elsewhere).values()} == {"skipped"}
    everything = stored_bytes(rig) + "".join(output).encode()
    assert b"bob-street" in everything
    assert not [
        word for word in ("zq7x", "clear.example", KEY, hashed("zq7x@clear.example")) if word.encode() in everything
    ]


@pytest.mark.hives("3.1", "4.0", "2.3", "spark")
@pytest.mark.long("3.1", "2.3", "spark")
def test_a_finished_table_is_an_ordinary_one(rig):
    rows = [*ids(1, region="a b:c'd"), *ids(2, region="plain"), *ids(3, region=None)]
    rig.load("parts", "id INT64, region STRING", rows)
    rig.load("flat_20240101", "id INT64", ids(1))
    rig.load("flat", "id INT64", ids(1))
    manifest = rig.manifest(
        "*", {"source": "parts", "partition_by": ["region"], "statistics": True}, {"source": "flat_*", "target": "days"}
    )
    assert rig.cli("run", manifest).returncode == 0
    assert rig.cli("finish", manifest, stdin=subprocess.DEVNULL).returncode == 2
    rig.load("flat", "id INT64", ids(1, 2))
    statuses = {
        name: table["error"] and table["status"] for name, table in rig.cli_json("finish", manifest, "--yes")[1].items()
    }
    assert statuses == {"parts": None, "days": None, "flat": "source_changed"}
    assert rig.cli("run", manifest).returncode == rig.cli("finish", manifest, "--yes").returncode == 0
    assert (
        "/loads" not in (listing := rig.hadoop("fs", "-ls", "-R", f"{rig.settings['warehouse']}/{rig.db}"))
        and "anchor" not in listing
    )
    rig.sql("ALTER TABLE parts DROP PARTITION (region_key='plain')", "MSCK REPAIR TABLE parts")
    rig.sql("INSERT INTO parts PARTITION (region_key='new') VALUES (4, 'new')", "INSERT INTO flat VALUES (3)")
    assert rig.rows("parts", "id, region") == [(1, "a b:c'd"), (2, "plain"), (3, None), (4, "new")]
    assert rig.sql("SELECT count(*) FROM flat") == [(3,)]
    if rig.hive == "3.1":
        readers.query(rig.root, "spark", f"INSERT INTO {rig.db}.flat VALUES (9)")
        assert rig.rows("flat") == [(1,), (2,), (3,), (9,)]
    for name in ("parts", "flat", "flat_20240101"):
        loading.drop_table(rig.root, f"{rig.db}.{name}")
    files = rig.files()
    for arguments in (["run", "--force", "--all"], ["cleanup", "--yes"], ["verify"]):
        status, tables = rig.cli_json(arguments[0], manifest, *arguments[1:])
        assert (status, {table["status"] for table in tables.values()}) == (0, {"skipped"}), tables
    assert erase(rig, manifest, "id", 1)["flat"]["reason"] == "finished" and rig.files() == files


@pytest.mark.hives("3.1")
@pytest.mark.parametrize("table_type", ["acid", pytest.param("managed", marks=pytest.mark.long)])
def test_a_table_that_hive_manages_is_erased_and_finished(rig, table_type):
    options = {"table_type": table_type, "mode": "append"}
    for rows in (ids(1, who="zq7x") + ids(2, who="bob"), ids(3, who="cy")):
        rig.load("t", "id INT64, who STRING", rows)
        rig.publish(**options)
    assert erase(rig, rig.manifest(**options), "who", "zq7x")["t"]["status"] == "erased"
    assert rig.cli_json("finish", rig.manifest(**options), "--yes")[1]["t"]["status"] == "finished"
    assert rig.rows("t", "id") == [(2,), (3,)] and b"zq7x" not in stored_bytes(rig)


@pytest.mark.hives("4.0")
@pytest.mark.timeout(400 + 120 * POINTS)
@pytest.mark.parametrize(("command", "calls"), [("erase", 34), ("finish", 44)])
def test_no_kill_loses_a_row_or_gives_a_partial_answer(rig, command, calls):
    everyone, killed = (
        [order(n, who, day) for n, (who, day) in enumerate(zip(("zq7x", "bob") * 3, DAYS * 2, strict=True))],
        0,
    )
    others = [(row["id"],) for row in everyone if row["address"] == "bob-street"]
    points = random.Random(0).sample(range(1, calls), POINTS)
    for number, point in enumerate(points):
        own = replace(rig, db=f"{rig.db}_{number}")
        for rows in (everyone, [everyone[5]]):
            own.load("t", "id INT64, d DATE, email STRING, address STRING", rows, **by_day("d"))
            own.publish(missing="keep")
        before, manifest = own.rows("t", "id"), own.manifest(missing="keep")
        (values := rig.folder.with_name(f"{own.db}.txt")).write_text("zq7x-street")
        arguments = [
            command,
            manifest,
            "--yes",
            *(["--column", "address", "--values", values] if command == "erase" else []),
        ]
        program = [sys.executable, Path(__file__).parents[1] / "killed_run.py", "SIGKILL", str(point)]
        killed += subprocess.run([*program, *arguments, "--site", own.site()], capture_output=True).returncode == -9
        try:
            seen = own.rows("t", "id")
            assert set(others) <= set(seen) <= set(before) and (command == "erase" or seen == before), point
        except Failed as error:
            assert "Table not found" in error.cause
        if number % 2:
            own.cli("cleanup", manifest, "--yes")
        done = own.cli(*arguments)
        assert done.returncode == 0, (point, done.stdout)
        assert (own.rows("t", "id"), own.tables()) == (others if command == "erase" else before, ["t"]), point
        assert (b"zq7x" in stored_bytes(own)) == (command == "finish"), point
        own.drop_databases()
    print("KILLS", command, killed, "of", POINTS)
    assert killed >= POINTS * 0.9


@pytest.mark.cluster
def test_the_report_says_what_is_left_and_the_same_on_another_machine(rig):
    project, source = rig.db, rig.folder / "source"
    for dataset, name in (("shop", "orders"), ("shop", "stock"), ("old", "logs_20240101"), ("old", "logs_20240102")):
        loading.load_table(rig.root, f"{dataset}.{name}", loading.parse_fields("id INT64"), ids(1), project)
    (source / "shop").mkdir(parents=True)
    (source / "shop/twice.sql").write_text("CREATE FUNCTION shop.twice(n INT64) AS (n * 2)")
    loading.load_folder(rig.root, source, 0, project)
    rig.site_changes = {"bigquery": {"project": project, "billing_project": "sandbox"}}
    assert all(name in rig.cli("discover", "--all").stdout for name in ("shop.orders", "old.logs_*"))
    (manifest := rig.folder / "shop.yaml").write_text(f"{{defaults: {{database: {rig.db}}}, tables: [shop.*]}}")
    assert rig.cli("run", manifest).returncode == 0
    loading.load_table(rig.root, "shop.stock", loading.parse_fields("id INT64"), ids(2), project)
    rig.faults({"call": "create_read_session", "status": 403, "message": "Access Denied", "times": 99})
    assert rig.cli("run", manifest).returncode == 1
    here = rig.cli_json("status", manifest)
    assert here[1]["stock"]["status"] == "failed" and here[1]["orders"]["checks"]
    assert rig.cli_json("status", manifest, site={"state_dir": str(rig.folder / "empty")}) == here
    assert "switched off? Not yet" in rig.cli("report", manifest, "--out", rig.folder / "report").stdout
    report = json.loads((rig.folder / "report/report.json").read_text())
    assert {item["name"].removeprefix(f"{project}."): item["state"] for item in report["inventory"]} == {
        "shop.orders": "migrated",
        "shop.stock": "behind",
        "shop.twice": "left behind",
        "old.logs_*": "left behind",
    }
    assert "scheduled queries" in (rig.folder / "report/report.html").read_text()
    shutil.rmtree(rig.root / "bigquery" / project)
