"""Google's rules: wrong values and leaks that they could cause, and first runs that they could stop."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bq2hive.sandbox import loading
from bq2hive.systems import storage
from bq2hive.systems.bigquery import BigQuery

from rig import by_day, command, ids

LIST_POLICIES = "bigquery.rowAccessPolicies.list"
GUARDS = {
    "policyTags": {"names": ["projects/p/locations/us/taxonomies/1/policyTags/2"]},
    "dataPolicies": [{"name": "projects/p/locations/us/dataPolicies/hide"}],
    "dataPolicyList": {"dataPolicies": [{"name": "projects/p/locations/us/dataPolicies/hide"}]},
    "dataGovernanceTagsInfo": {"dataGovernanceTags": {"p/class": "secret"}},
}


def view(rig, name, columns, query, **resource):
    rig.load(name, columns, 0, type="VIEW", view={"query": query.format(db=rig.db)}, **resource)


def guarded(*names, by="policyTags"):
    return [{"name": "id", "type": "INT64"}, *({"name": name, "type": "STRING", by: GUARDS[by]} for name in names)]


def reasons(outcomes):
    return {name: outcome.reason for name, outcome in outcomes.items()}


def test_a_column_with_its_tables_name_keeps_its_values(rig):
    rig.load("base", "id INT64, s STRUCT<code INT64>", ids(1, s={"code": 7}))
    view(rig, "status", "id INT64, status STRUCT<code INT64>", "SELECT id, s AS status FROM {db}.base")
    view(rig, "number", "number INT64", "SELECT id AS number FROM {db}.base")
    rig.publish("status", "number")
    assert (rig.rows("status", "status.code"), rig.rows("number")) == ([(7,)], [(1,)])


def test_every_kind_of_guarded_column_is_refused_also_behind_a_view(rig):
    for key in GUARDS:
        rig.load(key, guarded("ssn", by=key), ids(1, ssn="secret"))
        view(rig, f"over_{key}", "id INT64, ssn STRING", f"SELECT * FROM {{db}}.{key}")
    outcomes = rig.plan()
    assert len(outcomes) == 8 and {outcome.reason for outcome in outcomes.values()} == {"access_policies"}


def test_accepting_one_column_does_not_accept_the_next(rig):
    rig.load("t", guarded("ssn"), ids(1, ssn="a"))
    view(rig, "v", "id INT64", "SELECT id FROM (SELECT * FROM {db}.t)")
    view(rig, "harmless", "id INT64", "SELECT id FROM {db}.t")
    refused = rig.plan()
    assert refused["harmless"].status == "planned"
    assert "`accept_policies: [ssn]`" in refused["t"].error and "`accept_policies: [t.ssn]`" in refused["v"].error
    accepting = {"source": "t", "accept_policies": ["SSN"]}, {"source": "v", "accept_policies": "t.ssn"}
    rig.publish(*accepting)
    rig.load("t", guarded("ssn", "iban"), ids(1, ssn="a", iban="b"))
    assert reasons(rig.run(*accepting)) == {"t": "access_policies", "v": "access_policies"}
    assert rig.rows("t") == [(1, "a")]


@pytest.mark.parametrize("without", [[LIST_POLICIES], ["bigquery.tables.get on {db}_hidden"]])
def test_a_view_is_refused_if_the_policies_behind_it_cannot_be_seen(rig, without):
    loading.load_table(rig.root, f"{rig.db}_hidden.t", loading.parse_fields("id INT64"), ids(1))
    view(rig, "v", "id INT64", "SELECT id FROM {db}_hidden.t")
    rig.google_rules(without=[permission.format(db=rig.db) for permission in without])
    outcome = rig.plan()["v"]
    assert outcome.reason == "access_policies" and without[0].split()[0] in outcome.error
    assert rig.plan(accept_policies=True)["v"].status == "planned"


def test_a_count_of_zero_is_not_believed(rig):
    rig.load("flat", "id INT64", ids(1, 2, 3), sandbox={"uncounted": [""]})
    rig.load("e_20240101", "id INT64", ids(1, 2, 3), sandbox={"uncounted": [""]})
    days = ids(1, d="2024-01-01") + ids(2, 3, d="2024-01-02")
    for name, lagging in (("some", ["20240102"]), ("every", ["20240101", "20240102"])):
        rig.load(name, "id INT64, d DATE", days, sandbox={"uncounted": lagging}, **by_day("d"))
    rig.publish()
    assert [rig.rows(name, "id") for name in ("flat", "e", "some", "every")] == [[(1,), (2,), (3,)]] * 4


def test_a_projects_time_zone_moves_no_row(rig):
    """Every test's project is in Los Angeles."""

    def load(*hours):
        rows = [{"id": hour, "ts": f"2024-01-02 {hour:02}:00:00"} for hour in hours]
        rig.load("merged", "id INT64, ts TIMESTAMP", rows)
        rig.load("streaming", "id INT64, ts TIMESTAMP", rows, streamingBuffer={"estimatedRows": "1"}, **by_day("ts"))
        rig.load("days", "id INT64, ts TIMESTAMP", [*rows, {"id": 0, "ts": "2024-01-01 23:00:00"}], **by_day("ts"))

    entries = {"source": "merged", "mode": "merge", "keys": ["id"], "watermark": "ts"}, "streaming", "days"
    for hours in ((1, 10), (1, 10, 11)):
        load(*hours)
        rig.publish(*entries)
    assert rig.rows("merged", "id") == [(1,), (10,), (11,)]
    assert rig.rows("streaming", "id, ts_day") == [(n, "2024-01-02") for n in (1, 10, 11)]
    assert rig.rows("days", "id, ts_day") == [(0, "2024-01-01"), *((n, "2024-01-02") for n in (1, 10, 11))]


def test_a_column_that_is_asked_for_and_not_sent_fails_the_table(rig):
    rig.load("t", "id INT64, `name-列` STRING", [{"id": 1, "name-列": "x"}])
    rig.google_rules(broken=["column_names"])
    outcome = rig.run(site={"tuning": {"attempts": 1}})["t"]
    assert outcome.reason == "schema_mismatch" and "name-列" in outcome.error and rig.tables() == []


def test_a_table_that_may_answer_with_old_rows_is_never_unchanged_and_claims_no_time(rig):
    rig.load("flat", "id INT64", ids(1), maxStaleness="0-0 0 1:0:0")
    rig.load("days", "id INT64, d DATE", ids(1, d="2024-01-01"), maxStaleness="0-0 0 1:0:0", **by_day("d"))
    rig.publish()
    for outcome in rig.run().values():
        assert (outcome.status, outcome.rows, outcome.snapshot) == ("published", 1, None)
        assert any("0-0 0 1:0:0" in note for note in outcome.notes)


@pytest.mark.parametrize("why", ["it had a policy", "it is linked"])
def test_a_table_without_time_travel_is_read_as_it_is_now(rig, why):
    extra = {"hadRowAccessPolicies": why == "it had a policy"}
    rig.google_rules(datasets={rig.db: {"linked": why == "it is linked"}})
    rig.load("flat", "id INT64", ids(1, 2), sandbox=extra)
    buffer = {"streamingBuffer": {"estimatedRows": "1"}}
    rig.load("days", "id INT64, d DATE", ids(1, 2, d="2024-01-01"), sandbox=extra, **buffer, **by_day("d"))
    for name, outcome in rig.run().items():
        assert (outcome.status, outcome.snapshot, rig.rows(name, "id")) == ("published", None, [(1,), (2,)])
        assert any("no time travel" in note for note in outcome.notes)
    assert rig.verify("flat")["flat"].status == "verified"


@pytest.mark.parametrize("without", [[], [LIST_POLICIES]])
def test_an_accepted_row_policy_gives_the_rows_that_the_login_sees(rig, without):
    policy = {"rowAccessPolicies": ["id < 4"]}
    rig.load("flat", "id INT64", ids(*range(10)), sandbox=policy)
    rig.load("days", "id INT64, d DATE", ids(*range(10), d="2024-01-01"), sandbox=policy, **by_day("d"))
    rig.google_rules(without=without)
    rig.publish(accept_policies=True)
    assert rig.rows("flat") == rig.rows("days", "id") == [(0,), (1,), (2,), (3,)]
    assert len(rig.files("flat")) == 1


def test_a_snapshot_time_that_every_call_refuses_is_replaced(rig, monkeypatch):
    rig.load("t", "id INT64", ids(1))
    rig.load("days", "id INT64, d DATE", ids(1, d="2024-01-01"), **by_day("d"))
    now_ms, days_back = BigQuery.now_ms, [8]
    monkeypatch.setattr(BigQuery, "now_ms", lambda *given: now_ms(*given) - 86_400_000 * (days_back or [0]).pop())
    rig.publish()
    assert rig.rows("t") == rig.rows("days", "id") == [(1,)] and not days_back


def test_data_in_the_eu_starts_no_job_elsewhere_and_needs_a_temp_dataset_there(rig):
    rig.load("t", "id INT64, d DATE", ids(1, d="2024-01-01"), location="EU", **by_day("d"))
    view(rig, "v", "id INT64", "SELECT id FROM {db}.t")
    jobs, refused = rig.calls("jobs in US"), rig.plan()["v"]
    assert refused.status == "refused" and "in EU" in refused.error and "is in US" in refused.error
    rig.publish(site={"bigquery": {"temp_dataset": None}})
    assert rig.calls("jobs in US") == jobs and rig.rows("v") == [(1,)]


def test_views_over_wildcards_and_external_tables_are_copied_and_biglake_is_still_checked(rig):
    rig.load("events_20240101", "id INT64", ids(1))
    rig.load("csv", "id INT64", ids(2), type="EXTERNAL", externalDataConfiguration={"sourceFormat": "CSV"})
    lake = {"type": "EXTERNAL", "externalDataConfiguration": {"connectionId": "sandbox.us.lake"}}
    rig.load("lake", "id INT64", ids(3), sandbox={"rowAccessPolicies": ["id > 0"]}, **lake)
    view(rig, "both", "id INT64", "SELECT id FROM (SELECT * FROM `{db}.events_*`) UNION ALL SELECT id FROM {db}.csv")
    view(rig, "over_lake", "id INT64", "SELECT id FROM {db}.lake")
    outcomes = rig.run("both", "lake", "over_lake")
    assert reasons(outcomes) == {"both": None, "lake": "access_policies", "over_lake": "access_policies"}
    assert rig.rows("both") == [(1,), (2,)]
    rig.load("events_20231231", guarded("ssn"), ids(0))
    assert rig.plan("both")["both"].reason == "access_policies"


def test_a_sheet_that_the_login_cannot_open_names_the_scope(rig):
    rig.load("t", "id INT64", ids(1), type="EXTERNAL", externalDataConfiguration={"sourceFormat": "GOOGLE_SHEETS"})
    assert "auth/drive.readonly" in rig.plan()["t"].error


def export(rig):
    pq.write_table(pa.table({"id": [1, 2]}), file := io.BytesIO())
    rig.upload("20240101/a.parquet", file.getvalue())


def test_exports_under_a_customer_managed_key_are_imported_once(rig):
    export(rig)
    rig.google_rules(customer_managed_key=True)
    assert [rig.imported()["status"] for _ in range(2)] == ["published", "unchanged"]


def test_a_bucket_whose_requester_pays_needs_a_project_that_agrees_to(rig):
    export(rig)
    rig.google_rules(requester_pays=True)
    assert "`google.paying_project`" in rig.imported()["error"]
    rig.site_changes = {"google": {"paying_project": "sandbox"}}
    assert rig.imported()["rows"] == 2


def test_an_upload_outlives_a_request_that_stalls(rig, monkeypatch):
    monkeypatch.setattr(storage, "_REQUEST_SECONDS", 1)
    monkeypatch.setattr(storage, "_ONE_REQUEST", 1)
    rig.faults({"call": "upload_chunk", "stall": 1.5}, service="storage")
    chunks = rig.calls("upload_chunk", "storage")
    rig.upload("file", b"whole")
    assert rig.calls("upload_chunk", "storage") == chunks + 2


def test_a_second_project_and_an_expired_shard_can_be_rehearsed(rig):
    (folder := rig.folder / "tables" / rig.db).mkdir(parents=True)
    for day in ("20240101", "20240102"):
        (folder / f"e_{day}.json").write_text(json.dumps([{"name": "id", "type": "INT64"}]))
    assert command("sandbox", "load", rig.root, folder.parent, "--project", "other-one", "--rows", 2).returncode == 0
    rig.site_changes = {"bigquery": {"project": "other-one", "billing_project": "sandbox"}}
    assert rig.publish().rows == 4
    assert [command("sandbox", "drop", rig.root, f"other-one.{rig.db}.e_20240101").returncode for _ in "12"] == [0, 2]
    assert rig.plan()["e_*"].reason == "source_rows_missing"
