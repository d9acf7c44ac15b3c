"""Views through every command."""

import json

import pytest

from bq2hive.sandbox import loading

from personal_data import hashed
from rig import by_day, ids

ORDERS = "id INT64, email STRING, amount INT64, d DATE"
ROWS = [{"id": n, "email": f"{n % 2}@clear.example", "amount": n * 10, "d": f"2024-01-0{n}"} for n in (1, 2, 3)]


def add_view(rig, name, sql, **resource):
    """`d.` stands for the test's dataset. The stand-in works out the schema."""
    definition = {"type": "VIEW", "view": {"query": sql.replace("d.", f"{rig.db}.")}} | resource
    loading.load_table(rig.root, f"{rig.db}.{name}", definition, 0)


def states(outcomes):
    return {name: (one.reason or one.status, one.kind, one.proved) for name, one in outcomes.items()}


@pytest.mark.hives("4.0", "3.1", "2.3", "spark", "production-4.0")
@pytest.mark.long("3.1", "2.3", "production-4.0")
@pytest.mark.timeout(900)
def test_the_life_of_a_view(rig):
    rig.load("orders", ORDERS, ROWS, **by_day("d"))
    add_view(rig, "a_top", "SELECT id FROM d.large WHERE id > 2")
    add_view(rig, "large", "SELECT id, amount / 4 AS Quarter FROM d.orders WHERE amount > 10", description="It's ${x}")
    planned, manifest = rig.plan(views="translate"), rig.manifest(views="translate")
    assert "CREATE OR REPLACE VIEW" in planned["a_top"].ddl[0]
    done = rig.run(views="translate")
    assert states(done) == {"orders": ("published", "table", None)} | dict.fromkeys(
        ("large", "a_top"), ("published", "view", True)
    )
    assert [sql.replace(done["large"].load, "LOAD_ID") for sql in done["large"].ddl] == planned["large"].ddl
    assert rig.rows("large", "id, `quarter`") == [(2, 5.0), (3, 7.5)] and rig.tables() == ["a_top", "large", "orders"]

    rig.load("orders", f"{ORDERS}, note STRING", [*ROWS, {"id": 4, "amount": 40}], **by_day("d"))
    assert rig.verify("*", views="translate")["a_top"].why.startswith("not proved")
    assert rig.cli("run", manifest, "--force", "--table", "orders").returncode == 0
    assert rig.rows("a_top") == [(3,), (4,)]

    add_view(rig, "a_top", "SELECT id FROM d.large WHERE id > 3")
    assert rig.cli_json("status", manifest)[1]["a_top"]["status"] == "planned"
    assert rig.run(views="translate")["a_top"].proved and rig.rows("a_top") == [(4,)]
    assert rig.cli("rollback", manifest, "--table", "a_top").returncode == 0 and rig.rows("a_top") == [(3,), (4,)]
    assert rig.run(views="translate")["a_top"].status == "skipped"
    assert rig.cli("rollback", manifest, "--table", "a_top", "--release").returncode == 0
    assert rig.run("orders", "large")["large"].reason == "bad_option"
    for arguments in (["run"], ["cleanup", "--yes"], ["finish", "--yes"]):
        status, tables = rig.cli_json(arguments[0], manifest, *arguments[1:])
        assert status == 0, tables
    assert {table["status"] for table in tables.values()} == {"finished"} and rig.rows("a_top") == [(4,)]
    assert {one.status for one in rig.run(views="translate").values()} == {"skipped"}


def test_a_wrong_view_sql_is_refused(rig):
    rig.load("orders", ORDERS, ROWS)
    add_view(rig, "v", "SELECT id, amount * 2 AS twice FROM d.orders")
    right, file = f"SELECT id, amount * 2 AS twice FROM {rig.db}.orders", rig.folder / "v.sql"
    wrong = {
        right.replace("* 2", "* 2 + id DIV 3"): ("values differ in twice", "id = 3 and twice = 61"),
        f"{right} WHERE id > 1": ("Hive gives 2 rows and BigQuery 3", "only in BigQuery: id = 1"),
        f"{right} UNION ALL {right} WHERE id = 2": ("Hive gives 4 rows", "only in Hive: id = 2"),
        right.replace("id,", "CAST(id AS string) AS id,"): ("id is string in Hive", ""),
    }
    for sql, (cause, example) in wrong.items():
        file.write_text(sql)
        found = rig.run("orders", {"source": "v", "view_sql": "v.sql"}, views="auto")["v"]
        assert (found.reason, rig.tables()) == ("view_differs", ["orders"])
        assert cause in found.error and example in found.examples
    file.write_text(f"\ufeff-- mine\r\n{right};\r\n")
    assert rig.run("orders", {"source": "v", "view_sql": "v.sql"})["v"].proved


@pytest.mark.cluster
def test_what_cannot_be_proved_says_so_and_auto_makes_a_copy(rig):
    rig.load("orders", ORDERS, ROWS)
    rig.load("outside", "id INT64", ids(1))
    add_view(rig, "empty", "SELECT id FROM d.orders WHERE id < 0")
    add_view(rig, "today", "SELECT id FROM d.orders WHERE d < CURRENT_DATE()")
    add_view(rig, "odd", "SELECT id,\nASCII(email) AS code FROM d.orders")
    add_view(rig, "beyond", "SELECT id FROM d.outside")
    entries = ("*", {"source": "outside", "skip": True})
    refused = rig.cli("plan", rig.manifest(*entries, views="translate"), "--out", rig.folder / "plan").stdout
    assert (
        "Line 2: bq2hive has no sure translation of the function ASCII" in refused and f"{rig.db}.outside," in refused
    )
    assert f"`{rig.db}`.`orders`" in (rig.folder / f"plan/views/{rig.db}.odd.draft.sql").read_text()
    done = rig.run(*entries, views="auto")
    kinds = {name: state[1:] for name, state in states(done).items() if done[name].status == "published"}
    assert kinds == dict.fromkeys(("orders", "odd", "beyond"), ("table", None)) | dict.fromkeys(
        ("empty", "today"), ("view", False)
    )
    assert "ASCII" in done["odd"].notes[0] and "CURRENT_DATE" in done["today"].notes[0] and len(rig.rows("today")) == 3
    manifest = rig.manifest(*entries, views="auto")
    assert (
        f"frozen copies: {rig.db}.beyond, {rig.db}.odd" in rig.cli("report", manifest, "--out", rig.folder / "r").stdout
    )
    proofs = {
        one["source"].partition(".")[2]: one["proof"]
        for one in json.loads((rig.folder / "r/report.json").read_text())["tables"]
    }
    assert proofs["empty"] == "not proved"


@pytest.mark.cluster
def test_a_copy_becomes_a_view_only_if_nothing_is_lost(rig):
    rig.load("orders", ORDERS, ROWS)
    add_view(rig, "v", "SELECT id FROM d.orders")
    rig.publish()
    rig.sql("INSERT INTO v VALUES (9)")
    assert rig.run(views="auto")["v"].reason == "changed_in_hive" and len(rig.rows("v")) == 4
    assert rig.run(views="auto", force=True)["v"].kind == "view" and len(rig.rows("v")) == 3
    assert rig.cli("cleanup", rig.manifest(views="auto"), "--yes").returncode == 0 and rig.files("v") == []


@pytest.mark.cluster
def test_a_view_follows_what_its_table_withholds_and_is_not_broken_by_it(rig):
    rig.load("orders", ORDERS, ROWS)
    add_view(rig, "everything", "SELECT * FROM d.orders")
    add_view(rig, "loud", "SELECT UPPER(email) AS shout FROM d.orders")
    rig.publish(views="auto")
    entries = ("*", {"source": "orders", "mask": {"email": "hash"}, "exclude": ["amount"]})
    refused = rig.run(*entries, views="auto")["orders"]
    assert refused.reason == "needs_force" and f"{rig.db}.loud" in refused.error
    rig.sql("DROP VIEW loud")
    done = rig.run(*entries, views="auto")
    assert (done["loud"].reason, done["everything"].status, done["everything"].proved) == (
        "untranslatable",
        "published",
        False,
    )
    assert [row[:2] for row in rig.rows("everything")] == [(row["id"], hashed(row["email"])) for row in ROWS]


@pytest.mark.hives("4.0")
def test_shards_ingestion_time_functions_and_a_large_result(rig):
    for day in ("20231231", "20240101", "20240102"):
        rig.load(f"events_{day}", "id INT64", ids(int(day)))
    rig.load("arrivals", "id INT64", ids(1, _PARTITIONTIME="2024-01-05 07:00:00"), timePartitioning={"type": "HOUR"})
    (folder := rig.folder / "source" / rig.db).mkdir(parents=True)
    (folder / "last.sql").write_text("CREATE FUNCTION x.last(n INT64, id ANY TYPE) RETURNS FLOAT64 AS (MOD(n, id))")
    loading.load_folder(rig.root, folder.parent, 0)
    add_view(rig, "days", "SELECT _TABLE_SUFFIX AS s, d.last(7, 4) + d.last(id, 100) AS n FROM `d.events_2024*`")
    add_view(
        rig,
        "one_day",
        "SELECT id, _PARTITIONTIME AS t FROM d.events_20231231 LEFT JOIN d.arrivals USING (id) "
        "UNION ALL SELECT id, _PARTITIONTIME FROM d.arrivals",
    )
    add_view(
        rig,
        "many",
        "SELECT id * n AS n FROM d.arrivals, UNNEST(GENERATE_ARRAY(1, 400)) a, UNNEST(GENERATE_ARRAY(1, 251)) n",
    )
    done = rig.run(views="translate")
    assert [done[name].proved for name in ("days", "one_day", "many")] == [True] * 3, [
        one.error for one in done.values()
    ]
    assert rig.rows("days") == [("0101", 4.0), ("0102", 5.0)] and done["many"].rows == 100_400
