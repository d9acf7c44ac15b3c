"""Bulk runs, reruns and previews."""

import json
import os
import random
import re
import shlex
import shutil
from base64 import b64encode
from datetime import datetime

import pytest

import bq2hive
from bq2hive.core.stored.ledger import ID_PATTERN
from bq2hive.systems.bigquery import BigQuery

from rig import by_day, command, ids


def test_a_shrunken_table_holds_only_the_new_rows(rig):
    rig.load("t", "id INT64", ids(*range(900)))
    rig.publish(site={"tuning": {"large_table_bytes": 1}})
    assert len(rig.published_files("t")) > 1
    rig.load("t", "id INT64", ids(5))
    assert rig.publish().rows == 1
    assert rig.rows("t") == [(5,)]


@pytest.mark.hives("spark", "3.1")
def test_a_changed_value_of_the_same_length_arrives(rig):
    for value in ("aaa", "bbb"):
        rig.load("t", "id INT64, s STRING", ids(1, s=value))
        rig.publish()
        assert rig.rows("t") == [(1, value)]


def test_running_again_reads_nothing_and_force_doubles_nothing(rig):
    rig.load("flat", "id INT64", ids(1, 2))
    rig.load("parts", "id INT64, d DATE", ids(1, d="2024-01-01"), **by_day("d"))
    rig.publish()
    sessions = rig.calls("create_read_session")
    assert {(o.status, o.bytes_copied) for o in rig.run().values()} == {("unchanged", 0)}
    assert rig.calls("create_read_session") == sessions
    rig.publish(force=True)
    assert (rig.rows("flat"), rig.rows("parts"), rig.tables()) == ([(1,), (2,)], [(1, "2024-01-01")], ["flat", "parts"])


@pytest.mark.hives("spark", "3.1")
@pytest.mark.parametrize("file_format", ["parquet", "orc"])
def test_empty_tables_are_created_empty(rig, file_format):
    rig.load("flat", "id INT64, tags ARRAY<STRING>", [])
    rig.load("parts", "id INT64, d DATE", [], **by_day("d"))
    rig.load("filtered", "id INT64", ids(1))
    rig.publish("*", {"source": "filtered", "where": "id > 5"}, format=file_format, verify=True)
    assert [rig.sql(f"SELECT count(*) FROM {name}") for name in ("flat", "parts", "filtered")] == [[(0,)]] * 3
    assert {outcome.status for outcome in rig.run("*", {"source": "filtered", "where": "id > 5"}).values()} == {
        "unchanged"
    }


@pytest.mark.parametrize("transfer", ["gsutil", "sftp", *["gcloud"] * bool(shutil.which("gcloud"))])
def test_each_route_through_the_masters_disk_keeps_to_its_cap(rig, transfer):
    # Each day holds 25,600 bytes that no codec can shrink, so one day fits the cap and two do not.
    noise = random.Random(0)
    rows = [{"d": f"2024-01-0{n % 4 + 1}", "b": b64encode(noise.randbytes(256)).decode()} for n in range(400)]
    rig.load("t", "d DATE, b BYTES", rows, **by_day("d"))
    rig.load("warm", "id INT64", ids(1))
    rig.publish("warm")
    log = rig.folder / "sizes"
    site = rig.replace_program(
        "hadoop", f'case "$*" in *-put*) cat $(find tree -type f) | wc -c >>{log};; esac; exec $REAL "$@"'
    )
    outcome = rig.publish("t", site={"transfer": transfer, "master": site["master"] | {"wave_bytes": 40_000}})
    sizes = list(map(int, log.read_text().split()))
    assert len(sizes) > 1 and max(sizes) <= 40_000 and sum(sizes) == outcome.bytes_copied + 1
    assert rig.sql("SELECT count(*) FROM t") == [(400,)]
    assert rig.staged() == []


def test_one_failure_stops_no_other_and_the_summary_says_how_to_rerun_it(rig):
    rig.load("good", "id INT64", ids(1))
    manifest = rig.manifest("good", "late one")
    done = rig.cli("run", manifest)
    assert done.returncode == 1 and "Traceback" not in done.stderr and "\x1b" not in done.stderr
    assert "Not found" in done.stdout and rig.rows("good") == [(1,)]
    code, tables = rig.cli_json("status", manifest)
    assert (code, tables["good"]["status"], tables["late_one"]["reason"]) == (1, "unchanged", "not_found")
    rig.load("late one", "id INT64", ids(2))
    rig.load("good", "id INT64", ids(3))
    rerun = command(*shlex.split(done.stdout.splitlines()[-1])[1:])
    assert rerun.returncode == 0, rerun.stdout
    assert (rig.rows("late_one"), rig.rows("good")) == ([(2,)], [(1,)])
    assert "behind: the source changed" in rig.cli("status", manifest).stdout


def test_the_json_document(rig):
    rig.load("t", "id INT64", ids(1, 2))
    code, tables = rig.cli_json("run", rig.manifest({"source": "t", "target": f"{rig.db}.renamed"}))
    table = tables["renamed"]
    assert (code, table["source"], table["status"], table["rows"], table["error"]) == (
        0,
        f"{rig.db}.t",
        "published",
        2,
        None,
    )
    assert table["bytes_copied"] == os.path.getsize(rig.files("renamed")[0].partition(":")[2])


def test_the_preview_writes_nothing_and_is_what_the_run_executes(rig):
    rig.load("warm", "ts TIMESTAMP, s STRUCT<a ARRAY<STRING>>", 1)  # so that the formats are not provisional
    rig.publish("warm")
    rig.load("flat", "id INT64, s STRUCT<a ARRAY<STRING>>", 5)
    rig.load("parts", "id INT64, ts TIMESTAMP", 20, **by_day("ts"))
    state = (rig.root / ".bq2hive/state.db").read_bytes()
    before = (rig.tables(), rig.files(), rig.calls("create_read_session"), rig.calls("insert_object", "storage"))
    manifest = rig.manifest("flat", "parts")
    (_, planned), (_, dry_run) = rig.cli_json("plan", manifest), rig.cli_json("run", manifest, "--dry-run")
    assert before == (
        rig.tables(),
        rig.files(),
        rig.calls("create_read_session"),
        rig.calls("insert_object", "storage"),
    )
    assert state == (rig.root / ".bq2hive/state.db").read_bytes()
    for name, outcome in rig.run("flat", "parts").items():
        executed = [re.sub(ID_PATTERN, "LOAD_ID", statement) for statement in outcome.ddl]
        assert executed == planned[name]["ddl"] == dry_run[name]["ddl"]


def test_only_our_own_copy_of_the_same_source_is_replaced(rig):
    for name in ("a", "b", "theirs", "clone"):
        rig.load(name, "id INT64", ids(1))
    rig.publish("a")
    rig.sql("CREATE TABLE theirs STORED AS ORC AS SELECT 7 AS id")
    outcomes = rig.run({"source": "b", "target": "a"}, "theirs")
    assert (outcomes["b"].reason, outcomes["theirs"].reason) == ("other_source", "not_ours")
    assert rig.rows("theirs") == [(7,)]
    rig.publish("theirs", take_over=True)
    assert (rig.rows("theirs"), rig.rows("theirs__bq2hive_before")) == ([(1,)], [(7,)])


@pytest.mark.hives("spark", "2.3", "3.1", "4.0")
def test_awkward_names_and_descriptions(rig):
    text = "it's 50% ${env:HOME} a;b \\ é"
    names = ["timestamp", "_id", "a b", "a_b", "a-b", "9lives", "größe", "日本", "ROW__ID", "x" * 300, "_col1"]
    fields = [{"name": name, "type": "INT64"} for name in names]
    fields[0]["description"], fields[1]["description"] = text, "y" * 300
    inner = [{"name": name, "type": "INT64"} for name in ("from", "2nd", "With Space")]
    row = {name: number for number, name in enumerate(names)} | {"s": {"from": 20, "2nd": 21, "With Space": 22}}
    for table in ("my-table", "my_table"):
        rig.load(table, [*fields, {"name": "s", "type": "RECORD", "fields": inner}], [row], description=text)
    outcomes = rig.run("*", {"source": "my_table", "format": "orc"})
    assert {outcome.status for outcome in outcomes.values()} == {"published"}
    assert outcomes["my_table"].target == f"{rig.db}.my_table" != outcomes["my-table"].target
    for outcome in outcomes.values():
        renames = outcome.renames
        assert set(renames) == {"a b", "a-b", "größe", "日本", "ROW__ID", "x" * 300, "_col1", "s.2nd", "s.With Space"}
        items = [*(f"`{renames.get(name, name)}`" for name in names), "s.`from`", "s.`_2nd`", "s.with_space"]
        assert rig.rows(outcome.target, ", ".join(items)) == [(*range(len(names)), 20, 21, 22)]
        comments = {row[0]: row[2] for row in rig.sql(f"DESCRIBE {outcome.target}")}
        assert comments["timestamp"].replace("\\\\", "\\") == text and len(comments["_id"]) <= 256
        assert "a b" in comments[renames["a b"]]


def test_a_rename_is_stable_when_its_plain_name_appears_later(rig):
    rig.load("t", "`a b` INT64", [{"a b": 1}])
    assert rig.publish().renames == {"a b": "a_b"}
    rig.load("t", "a_b INT64, `a b` INT64", [{"a b": 1, "a_b": 2}])
    newcomer = rig.publish().renames["a_b"]
    assert rig.rows("t", f"a_b, {newcomer}") == [(1, 2)]


def test_columns_exclude_where_and_types(rig):
    rows = [
        {"id": n, "card": "secret", "s": {"keep": n, "pin": 1234}, "n": "1.50", "ts": "2024-01-02 00:00:00"}
        for n in range(5)
    ]
    for name in ("a", "b"):
        rig.load(name, "id INT64, card STRING, s STRUCT<keep INT64, pin INT64>, n NUMERIC, ts TIMESTAMP", rows)
    narrowed = {"source": "a", "exclude": ["CARD", "s.pin"], "where": "id >= 3 AND card != 'x' -- a remark"}
    retyped = {
        "source": "b",
        "columns": ["id", "s", "n", "ts"],
        "types": {"id": "int", "s": "string", "n": "double", "ts": "date"},
    }
    rig.publish(narrowed, retyped, verify=True)
    assert rig.rows("a", "id, s, ts") == [(n, f'{{"keep":{n}}}', datetime(2024, 1, 2)) for n in (3, 4)]
    assert rig.rows("b")[4] == (4, '{"keep":4,"pin":1234}', 1.5, "2024-01-02")


def test_a_lossy_override_fails_with_the_value_on_the_terminal_only(rig):
    rig.load("t", "id INT64, n NUMERIC", [{"id": 1, "n": "1.5"}, {"id": 2, "n": "98765.4321"}])
    done = rig.cli("run", rig.manifest({"source": "t", "types": {"n": "decimal(9,2)"}}), "--json")
    assert (done.returncode, json.loads(done.stdout)["tables"][0]["reason"]) == (1, "lossy_type")
    assert "98765.4321" in done.stderr and "98765" not in done.stdout
    assert rig.tables() == []


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"exclude": ["idd"]}, "Did you mean `id`"),
        ({"where": "nope = 1"}, "nope"),
        ({"partition_by": ["f"]}, "which is double"),
        ({"types": {"id": "date"}}, "cannot become date"),
    ],
)
def test_options_that_do_not_suit_the_table_are_found_by_the_plan(rig, entry, words):
    rig.load("t", "id INT64, f FLOAT64", 1)
    outcome = rig.plan({"source": "t"} | entry)["t"]
    assert outcome.unhappy and words in outcome.error


@pytest.mark.parametrize("kind", ["VIEW", "MATERIALIZED_VIEW", "EXTERNAL", "SNAPSHOT"])
def test_each_kind_of_table_arrives_with_its_rows(rig, kind):
    rig.load("base", "id INT64", ids(1, 2, 3))
    query = {"query": f"SELECT id\nFROM {rig.db}.base WHERE id < 3"}
    definitions = {"VIEW": {"view": query}, "MATERIALIZED_VIEW": {"materializedView": query}}
    rig.load("t", "id INT64", 0 if kind in definitions else ids(1, 2), type=kind, **definitions.get(kind, {}))
    outcome = rig.publish("t")
    assert rig.rows("t") == [(1,), (2,)]
    assert (outcome.snapshot is None) == (kind != "SNAPSHOT")
    if kind in definitions:
        assert rig.properties("t")["bq2hive.view_sql.0"] == query["query"]
        assert "A copy of the BigQuery" in str(rig.sql("DESCRIBE FORMATTED t"))
        rig.load("base", "id INT64", ids(0))
        assert rig.verify("t")["t"].status == "source_changed"
        rig.publish("t")
        assert rig.rows("t") == [(0,)]


def test_a_query_is_priced_first_and_its_table_removed(rig):
    rig.load("base", "id INT64", 1000)
    rig.load("v", "id INT64", 0, type="VIEW", view={"query": f"SELECT id FROM {rig.db}.base"})
    assert rig.run("v", site={"bigquery": {"max_bytes_billed": 100}})["v"].reason == "query_too_costly"
    deletions = rig.calls("delete_table")
    assert rig.publish("v", site={"bigquery": {"temp_dataset": rig.db}}).rows == 1000
    assert rig.calls("delete_table") == deletions + 1 and set(rig.plan()) == {"base", "v"}


@pytest.mark.parametrize("partitioned", [False, True])
def test_rows_in_the_streaming_buffer_arrive(rig, partitioned):
    rows = ids(*range(10), d="2024-01-01") + ids(*range(10, 15), d="2024-01-02")
    rig.load(
        "t", "id INT64, d DATE", rows, streamingBuffer={"estimatedRows": "5"}, **by_day("d") if partitioned else {}
    )
    assert rig.publish(verify=True).rows == 15
    assert rig.sql("SELECT count(DISTINCT id) FROM t") == [(15,)]
    assert rig.publish().rows_read == (5 if partitioned else 15)


def test_guarded_tables_are_refused_until_accepted(rig):
    rig.load("filtered", "id INT64", ids(1), sandbox={"rowAccessPolicies": ["id > 0"]})
    rig.load("over", "id INT64", 0, type="VIEW", view={"query": f"SELECT id FROM {rig.db}.filtered"})
    tagged = [{"name": "id", "type": "INT64"}, {"name": "ssn", "type": "STRING", "policyTags": {"names": ["tag"]}}]
    rig.load("tagged", tagged, ids(1))
    assert {name: outcome.reason for name, outcome in rig.run().items() if name != "over"} == dict.fromkeys(
        ("filtered", "tagged"), "access_policies"
    )
    assert rig.run("over")["over"].reason == "access_policies"
    rig.publish({"source": "filtered", "accept_policies": True}, {"source": "tagged", "exclude": ["ssn"]})


def test_every_table_is_read_as_of_one_time(rig):
    """The table changes after the run has fixed its time, and before it is looked up."""
    columns, before = "id INT64, d DATE", ids(1, d="2024-01-01") + ids(2, d="2024-01-02")
    for name, resource in (("flat", {}), ("parts", by_day("d"))):
        rig.load(name, columns, before, **resource)
    real_now = BigQuery.now_ms

    def now_then_change(self, location):
        now = real_now(self, location)
        for name, resource in (("flat", {}), ("parts", by_day("d"))):
            rig.load(name, columns, ids(1, 2, 3, d="2024-01-01"), **resource)
        return now

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BigQuery, "now_ms", now_then_change)
        result = bq2hive.run(rig.manifest(), rig.site())
    assert len({outcome.snapshot for outcome in result.tables}) == 1
    assert rig.rows("flat") == rig.rows("parts") == [(1, "2024-01-01"), (2, "2024-01-02")]
    rig.publish(missing="drop")
    assert rig.rows("flat") == rig.rows("parts") == [(n, "2024-01-01") for n in (1, 2, 3)]


@pytest.mark.hives("3.1")
def test_one_distcp_serves_many_tables_and_starts_no_hive_job(rig):
    rig.load("warm", "id INT64", ids(1))
    rig.publish("warm")
    for number in range(30):
        rig.load(f"t{number}", "id INT64, s STRING", ids(number, s=str(number)))
    log, hive_log = rig.folder / "calls", rig.root / "logs/hive.log"
    jobs = hive_log.read_text().count("Launching Job")
    site = rig.replace_program("hadoop", f'echo "$1" >>{log}; exec $REAL "$@"') | {"transfer": "distcp"}
    rig.publish("t*", {"source": "t1*", "format": "orc"}, site=site)
    assert log.read_text().split() == ["fs", "distcp", "fs"]
    assert 0 < jobs == hive_log.read_text().count("Launching Job")
    assert [rig.rows(f"t{number}") for number in range(30)] == [[(number, str(number))] for number in range(30)]
    assert rig.staged() == [] and re.search(r"\.orc$", rig.published_files("t12")[0])
