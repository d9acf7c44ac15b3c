"""Each of Google's errors has its own remedy, and is tried again only if it can pass. The reasons are those of
BigQuery's page "Error messages" and of `error_reason.proto`."""

import time

import pytest

from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import load_yaml
from bq2hive.core.errors import Failed
from bq2hive.core.model.schema import TableName
from bq2hive.systems.connections import Connections

from rig import ids

LASTING = [
    ({"status": 403, "reason": "accessDenied"}, "permission_denied", "--role=roles/bigquery.dataViewer"),
    ({"status": 403, "reason": "billingNotEnabled"}, "google_billing", "billing account"),
    ({"status": 403, "reason": "responseTooLarge"}, "result_too_large", "temp_dataset"),
    ({"status": 403, "reason": "policyViolation"}, "google_perimeter", "perimeter"),
    ({"status": 403, "reason": "quotaExceeded"}, "google_quota", "quota"),
    ({"status": 400, "reason": "invalid"}, "google_rejected", "--canary"),
    ({"status": 400, "reason": "invalidQuery"}, "google_rejected", "`where`"),
    ({"status": 400, "reason": "resourcesExceeded"}, "google_rejected", "as a table"),
    ({"status": 400, "reason": "bytesBilledLimitExceeded"}, "query_too_costly", "max_bytes_billed"),
    ({"status": 404, "reason": "notFound"}, "not_found", "letter case"),
]
WITH_ERROR_INFO = [
    ("SERVICE_DISABLED", "google_api_disabled"),
    ("BILLING_DISABLED", "google_billing"),
    ("SECURITY_POLICY_VIOLATED", "google_perimeter"),
]
PASSING = [
    {"status": 403, "reason": "rateLimitExceeded"},
    {"status": 400, "reason": "jobBackendError"},
    {"status": 400, "reason": "jobInternalError"},
    {"status": 400, "reason": "jobRateLimitExceeded"},
    {"status": 500, "reason": "backendError"},
]


@pytest.fixture
def google(rig):
    rig.load("t", "id INT64", ids(*range(1000)))
    systems = Connections(load_yaml(rig.site(), Site))
    systems.t = systems.bigquery.table(TableName("sandbox", rig.db, "t"))
    systems.total = lambda: systems.bigquery.query(f"SELECT SUM(id) AS n FROM {rig.db}.t", systems.t, "Adding")
    yield systems
    systems.close()


def read(google):
    session = google.read_api.open(google.t.name, ["id"], "", None, 1)
    return [
        n
        for stream in session.streams
        for batch in google.read_api.batches(session, stream)
        for n in batch[0].to_pylist()
    ]


@pytest.mark.parametrize("call", ["insert_job", "run_job"])
def test_lasting_errors_of_a_call_or_of_its_job(rig, google, call):
    for fault, reason, words in LASTING:
        rig.faults(fault | {"call": call})
        with pytest.raises(Failed) as raised:
            google.total()  # a second try would pass
        assert raised.value.reason == reason and words in raised.value.remedy


def test_a_403_is_not_always_about_roles(rig, google):
    for info, reason in WITH_ERROR_INFO:
        for call, action in (("insert_job", google.total), ("create_read_session", lambda: read(google))):
            rig.faults({"call": call, "status": 403, "info": info})
            with pytest.raises(Failed) as raised:
                action()
            assert raised.value.reason == reason and "roles/" not in raised.value.remedy


def test_a_job_that_fails_for_a_passing_reason_is_run_as_a_new_one(rig, google):
    for fault in PASSING:
        jobs = rig.calls("jobs")
        rig.faults(fault | {"call": "run_job"})
        assert (google.total(), rig.calls("jobs")) == ([(sum(range(1000)),)], jobs + 2)


@pytest.mark.parametrize("call", ["answer_insert_job", "get_query_results", "get_job"])
def test_a_job_outlives_a_failed_call_and_is_billed_once(rig, google, call):
    jobs, calls = rig.calls("jobs"), rig.calls(call)
    rig.faults({"call": call, "status": 503})
    result = google.bigquery.result_of(f"SELECT id FROM {rig.db}.t", google.t, "Copying")
    assert (result.rows, rig.calls("jobs")) == (1000, jobs + 1) and rig.calls(call) > calls


def test_a_stream_waits_as_long_and_as_often_as_it_is_asked_to(rig, google, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    rig.faults({"call": "send_rows", "after": 1, "times": 8, "status": 429, "retry_delay": 60})
    assert read(google) == list(range(1000)) and waits == [60] * 8


def test_a_result_too_large_for_an_anonymous_table_fits_the_temp_dataset(rig):
    rig.load("t", "id INT64", 1000)
    rig.load("v", "id INT64", 0, type="VIEW", view={"query": f"SELECT id FROM {rig.db}.t"})
    rig.google_rules(anonymous_result_bytes=1000)
    assert rig.run("v", site={"bigquery": {"temp_dataset": None}})["v"].reason == "result_too_large"
    assert rig.publish("v").rows == 1000
