"""Each kind of refusal is provoked and its remedy followed, and the table must then publish."""

import ast
import io
import os
import re
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ruamel.yaml import YAML

import bq2hive
from bq2hive.commands import importing
from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import load_yaml
from bq2hive.core.model.names import Target
from bq2hive.core.model.types import POLICY
from bq2hive.core.stored.ledger import HEADER

from rig import by_day, ids

CASES = {}
# These need another server or process, so the named test follows the remedy.
ELSEWHERE = {
    "still_in_source": "test_a_whole_migration",
    "view_differs": "test_a_wrong_view_sql_is_refused",
    "masked_in_hive": "test_a_mask_or_filter_on_our_user_stops_an_append_and_a_merge",
    "permission_denied": "test_a_null_partition_needs_a_setting",
    "unsupported_value": "test_a_value_that_this_hive_would_misread",
    "type_too_long": "test_a_narrow_postgresql_metastore_and_both_remedies",
    "locked": "test_a_second_run_says_who_holds_the_table_and_ctrl_c_lets_go",
    "read_back_mismatch": "test_the_read_back_stops_a_misreading_that_the_probe_did_not_foresee",
    "digest_mismatch": "test_a_corrupted_row_that_hive_wrote_is_never_published",
}
# Their remedy is a newer bq2hive or another Hive, or they refuse a rollback, which has nothing to publish.
OUT_OF_REACH = {"newer_ledger", "no_usable_format", "no_previous_load", "not_published"}
TWO_DAYS = ids(1, d="2024-01-01") + ids(2, d="2024-01-02")


def case(function):
    CASES[function.__name__] = function
    return function


def refused(rig, reason, words, *entries, **options):
    outcome = next(iter(rig.run(*entries, **options).values()))
    assert (outcome.status, outcome.reason) == ("refused", reason) and words in outcome.error, outcome.error
    return outcome.error


def as_told(rig, reason, *entries, **options):
    """Pastes the first `key: value` of the message into the manifest."""
    setting = re.search(r"`(\w+: [^`]+)`", refused(rig, reason, "", *entries, **options))[1]
    rig.publish(*entries, **options | YAML(typ="safe").load(setting))


def a_day_expires(rig):
    rig.load("t", "id INT64, d DATE", TWO_DAYS, **by_day("d"))
    rig.publish()
    rig.load("t", "id INT64, d DATE", TWO_DAYS[1:], **by_day("d"))


@case
def source_rows_missing(rig):
    a_day_expires(rig)
    as_told(rig, "source_rows_missing")


@case
def kept_rows(rig):
    a_day_expires(rig)
    rig.publish(missing="keep")
    as_told(rig, "kept_rows", missing="keep", format="orc")


@case
def dropped_in_hive(rig):
    a_day_expires(rig)
    rig.publish(missing="keep")
    rig.sql("ALTER TABLE t DROP PARTITION (d='2024-01-01')")
    rig.load("t", "id INT64, d DATE", ids(3, d="2024-01-02"), **by_day("d"))
    command = re.search("`bq2hive (.*?)`", refused(rig, "dropped_in_hive", "", missing="keep"))[1]
    assert rig.cli(*command.split()).returncode == 0 and rig.publish(missing="keep").rows == 2


@case
def needs_force(rig):
    rig.load("t", "id INT64", ids(1))
    rig.publish()
    small = {"tuning": {"force_above_bytes": 1}}
    refused(rig, "needs_force", "--force", format="orc", site=small)
    rig.publish(format="orc", site=small, force=True)


@case
def changed_in_hive(rig):
    rig.load("t", "id INT64", ids(1))
    rig.publish()
    rig.sql("INSERT INTO t VALUES (9)")
    rig.load("t", "id INT64", ids(2))
    refused(rig, "changed_in_hive", "--force")
    rig.publish(force=True)


@case
def damaged_ledger(rig):
    rig.load("t", "id INT64", ids(1))
    rig.publish()
    rig.sql(f"ALTER TABLE t SET TBLPROPERTIES ('{HEADER}.0'='lost')")
    refused(rig, "damaged_ledger", "drop the table")
    rig.sql("DROP TABLE t")
    rig.publish()


@case
def not_ours(rig):
    rig.load("t", "id INT64", ids(1))
    rig.publish({"source": "t", "target": f"{rig.db}.first"})
    rig.sql("CREATE TABLE t (id int) STORED AS PARQUET")
    as_told(rig, "not_ours")


@case
def other_source(rig):
    for name in "tu":
        rig.load(name, "id INT64", ids(1))
    rig.publish("t")
    refused(rig, "other_source", "drop that table", entry := {"source": "u", "target": f"{rig.db}.t"})
    rig.sql("DROP TABLE t")
    rig.publish(entry)


@case
def target_clash(rig):
    for name in "tu":
        rig.load(name, "id INT64", ids(1))
    refused(rig, "target_clash", "`target`", "t", {"source": "u", "target": f"{rig.db}.t"})
    rig.publish("t", {"source": "u", "target": f"{rig.db}.other"})


@case
def type_changed(rig):
    rig.load("t", "id INT64", ids(1))
    rig.publish()
    rig.load("t", "id STRING", ids("one"))
    as_told(rig, "type_changed")


@case
def lossy_type(rig):
    rig.load("t", "id INT64", ids(300))
    as_told(rig, "lossy_type", types={"id": "tinyint"})


@case
def too_deep(rig):
    rig.load("t", f"a {'ARRAY<STRUCT<a ' * 14}INT64{'>>' * 14}", [{}])
    as_told(rig, "too_deep", route="jdbc")


@case
def access_policies(rig):
    rig.load("t", [{"name": "ssn", "type": "STRING", "policyTags": {"names": ["tag"]}}], [{"ssn": "1"}])
    as_told(rig, "access_policies")


@case
def bad_option(rig):
    rig.load("t", "id INT64, amount INT64", ids(1))
    refused(rig, "bad_option", "amount", {"source": "t", "exclude": ["amuont"]})
    rig.publish(exclude=["amount"])


@case
def no_columns(rig):
    rig.load("t", "id INT64", ids(1))
    refused(rig, "no_columns", "`exclude`", exclude=["id"])
    rig.publish()


@case
def too_many_partitions(rig):
    rig.load("t", "id INT64, v INT64", pa.table({"id": range(100_001), "v": [1] * 100_001}))
    refused(rig, "too_many_partitions", "coarser `partition_by`", partition_by=["id"])
    rig.publish(partition_by=["v"])


@case
def duplicate_keys(rig):
    rig.load("t", "id INT64, v INT64", ids(1, v=1) + ids(1, v=2))
    refused(rig, "duplicate_keys", "`latest_by`", mode="merge", keys=["id"])
    rig.publish(mode="merge", keys=["id"], latest_by="v")


@case
def row_too_large(rig):
    rig.load("t", "s STRING", [{"s": "x" * 200_000}])
    small = {"hive": {"jdbc": {"statement_bytes": 100_000}}}
    refused(rig, "row_too_large", "Raise `hive.jdbc.statement_bytes`", route="jdbc", site=small)
    rig.publish(route="jdbc", site={"hive": {"jdbc": {"statement_bytes": 400_000}}})


@case
def query_too_costly(rig):
    rig.load("base", "id INT64", 1000)
    rig.load("v", "id INT64", 0, type="VIEW", view={"query": f"SELECT id FROM {rig.db}.base"})
    refused(rig, "query_too_costly", "`bigquery.max_bytes_billed`", "v", site={"bigquery": {"max_bytes_billed": 100}})
    rig.publish("v", site={"bigquery": {"max_bytes_billed": 10**8}})


@case
def over_budget(rig):
    rig.load("t", "id INT64", 1000)
    table = rig.cli_json("run", rig.manifest(), "--max-bytes", "100")[1]["t"]
    assert table["reason"] == "over_budget" and "raise --max-bytes" in table["error"]
    assert rig.cli_json("run", rig.manifest(), "--max-bytes", "1MB")[1]["t"]["status"] == "published"


@case
def plan_changed(rig):
    for columns, folder, reason in (("id INT64", "first", "plan_changed"), ("id INT64, v INT64", "again", None)):
        rig.load("t", columns, ids(1))
        assert rig.cli("plan", rig.manifest(), "--out", rig.folder / folder).returncode == 0
        rig.load("t", "id INT64, v INT64", ids(1))
        assert rig.cli_json("run", rig.manifest(), "--plan", rig.folder / folder)[1]["t"]["reason"] == reason


def upload(rig, name, **columns):
    pq.write_table(pa.table(columns), data := io.BytesIO())
    rig.upload(name, data.getvalue())


def imported(rig, pattern, *options):
    uri = f"gs://staging/exports/{rig.db}/{pattern}"
    return rig.cli_json("import", uri, "--target", f"{rig.db}.t", *options)[1]["t"]


@case
def bad_file(rig):
    upload(rig, "a.parquet", id=[1])
    rig.upload("notes.txt", b"about the export")
    table = rig.imported()
    assert table["reason"] == "bad_file" and "narrower pattern" in table["error"]
    assert imported(rig, "*.parquet")["status"] == "published"


@case
def unknown_type(rig):
    """INTERVAL plays a type that BigQuery has gained since this release."""
    rig.load("t", "id INT64, span INTERVAL", ids(1))
    with mock.patch.dict(POLICY):
        del POLICY["INTERVAL"]
        refused(rig, "unknown_type", "`exclude`")
        rig.publish(exclude=["span"])


@case
def too_many_files(rig):
    for year in (2023, 2024):
        upload(rig, f"{year}0101/a.parquet", id=[year])

    def import_from(pattern):
        request = importing.Import(f"gs://staging/exports/{rig.db}/{pattern}", Target(rig.db, "t"))
        return importing.import_files(request, load_yaml(rig.site(), Site), False).tables[0]

    with mock.patch.object(importing, "MAX_FILES", 1):
        assert "one table for each year" in import_from("*").error and import_from("2024*").status == "published"


@case
def schema_mismatch(rig):
    """`register` sends the user to `import`."""
    folder = f"{rig.settings['warehouse']}/{rig.db}_theirs"
    rig.hadoop("fs", "-mkdir", "-p", folder)
    for name in "ab":
        pq.write_table(pa.table({name: [1]}), rig.folder / name)
        rig.hadoop("fs", "-put", rig.folder / name, folder)
        upload(rig, name, **{name: [1]})
    table = rig.cli_json("register", folder, "--target", f"{rig.db}.t")[1]["t"]
    assert table["reason"] == "schema_mismatch" and "`bq2hive import`" in table["error"]
    assert rig.imported()["rows"] == 2


@case
def would_expose(rig):
    rig.load("t", "id INT64, ssn STRING", ids(1, ssn="1"))
    rig.publish(exclude=["ssn"])
    refused(rig, "would_expose", "--force")
    rig.publish(force=True)


@case
def new_columns(rig):
    for columns in ("id INT64", "id INT64, ssn STRING"):
        rig.load("t", columns, ids(1))
        rig.run(new_columns="refuse")
    as_told(rig, "new_columns", new_columns="refuse")


@case
def mask_key_changed(rig):
    rig.load("t", "id INT64", ids(1))
    rig.publish(mask={"id": "hash"})
    rig.load("u", "id INT64", ids(1))
    with mock.patch.dict(os.environ, BQ2HIVE_MASK_KEY="another key of 16 bytes"):
        assert {outcome.reason for outcome in rig.run(mask={"id": "hash"}).values()} == {"mask_key_changed"}
        rig.publish(mask={"id": "hash"}, force=True)


@pytest.mark.cluster
@pytest.mark.parametrize("reason", CASES)
def test_following_the_remedy_publishes_the_table(rig, reason):
    CASES[reason](rig)


@pytest.mark.hives("2.3")
def test_a_value_that_this_hive_would_misread(rig):
    rig.load("t", "d DATE", [{"d": "1582-10-10"}])
    as_told(rig, "unsupported_value")


def test_import_names_no_key_of_a_manifest(rig):
    rig.load("t", "id INT64", ids(1))
    rig.publish()
    upload(rig, "a.parquet", id=[1])
    assert "Choose another --target" in rig.imported()["error"]


def test_every_kind_of_refusal_has_a_case():
    trees = [ast.parse(path.read_text()) for path in Path(bq2hive.__file__).parent.rglob("*.py")]
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    given = [[*call.args[2:3], *(k.value for k in call.keywords if k.arg == "reason")] for call in calls]
    refusals = [values for call, values in zip(calls, given, strict=True) if getattr(call.func, "id", "") == "Refused"]
    reasons = {value.value for values in refusals for value in values if isinstance(value, ast.Constant)}
    assert reasons == {*CASES, *ELSEWHERE, *OUT_OF_REACH}
    tests = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("test_*.py"))
    assert all(f"def {name}(" in tests for name in ELSEWHERE.values())
