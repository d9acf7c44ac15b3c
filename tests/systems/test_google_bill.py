"""No query is billed twice, and a run bills no more than its plan said."""

import pyarrow as pa
import pytest

from rig import by_day, ids

# Past the 10 MiB that any query is billed as.
ROWS = 1_500_000
LARGE = {"tuning": {"slice_bytes": 4 << 20, "large_table_bytes": 1 << 20}}


def billed_by(rig, action):
    before = rig.calls("billed bytes")
    action()
    return rig.calls("billed bytes") - before


@pytest.mark.parametrize("kind", ["view", "streaming", "streaming days", "sliced", "sliced with a filter"])
def test_a_run_bills_no_more_than_its_plan_estimated(rig, kind):
    rows = pa.table({"id": pa.array(range(ROWS)), "d": pa.repeat(pa.scalar(19_723, pa.date32()), ROWS)})
    resource = {"streamingBuffer": {"estimatedRows": "1"}} if "streaming" in kind else {}
    rig.load("t", "id INT64, d DATE", rows, **resource, **by_day("d") if "days" in kind else {})
    rig.load("v", "id INT64", 0, type="VIEW", view={"query": f"SELECT id FROM {rig.db}.t"})
    entry = {"source": "v" if kind == "view" else "t"} | ({"where": "id >= 0"} if "filter" in kind else {})
    estimate, sessions = rig.plan(entry, site=LARGE)[entry["source"]].query_bytes, rig.calls("create_read_session")
    billed = billed_by(rig, lambda: rig.publish(entry, site=LARGE))
    assert billed <= estimate and (billed > 0 or kind == "sliced") and estimate < 4 * rows.nbytes
    assert rig.calls("create_read_session") - sessions >= 3
    assert rig.sql(f"SELECT count(*), sum(id) FROM {entry['source']}") == [(ROWS, sum(range(ROWS)))]


def test_a_view_is_queried_once_however_often_its_table_is_tried(rig):
    rig.load("t", "id INT64", ids(*range(5000)))
    rig.load("v", "id INT64", 0, type="VIEW", view={"query": f"SELECT id FROM {rig.db}.t"})
    temp = rig.root / "bigquery/sandbox/bq2hive_temp"
    of_other_tests, once = set(temp.glob("bq2hive_*")), billed_by(rig, lambda: rig.publish("v"))
    failed = rig.folder / "failed"
    script = f'case "$*" in *-put*) [ -e {failed} ] || {{ touch {failed}; exit 1; }};; esac; exec $REAL "$@"'
    rig.faults({"call": "send_rows", "after": 1, "status": 412})
    assert billed_by(rig, lambda: rig.publish("v", site=rig.replace_program("hadoop", script))) == once > 0
    assert failed.exists() and set(temp.glob("bq2hive_*")) <= of_other_tests


def test_rows_that_the_write_api_buffered_need_no_query_over_the_table(rig):
    rig.load("t", "id INT64", ids(*range(1000)), streamingBuffer={"estimatedRows": "1"}, sandbox={"writeApi": True})
    assert billed_by(rig, lambda: rig.publish(site={"bigquery": {"max_bytes_billed": 100}})) == 0
    assert rig.sql("SELECT count(DISTINCT id) FROM t") == [(1000,)]


def test_the_plan_says_where_it_cannot_know_the_cost(rig):
    rig.load("csv", "id INT64", ids(1), type="EXTERNAL", externalDataConfiguration={"sourceFormat": "CSV"})
    rig.load("filtered", "id INT64", ids(1), sandbox={"rowAccessPolicies": ["id > 0"]})
    rig.load("over", "id INT64", 0, type="VIEW", view={"query": f"SELECT id FROM {rig.db}.filtered"})
    rig.load("plain", "id INT64", ids(1))
    unknown = {name for name, outcome in rig.plan(accept_policies=True).items() if outcome.cost_unknown}
    assert unknown == {"csv", "filtered", "over"}
    alone, mixed = (rig.cli("plan", rig.manifest(*names)).stdout for names in (["csv"], ["csv", "plain"]))
    assert "are unknown" in alone and "$" not in alone and "an estimate of $" in mixed


def test_a_plan_that_stages_much_warns_of_soft_delete(rig):
    rig.load("t", "id INT64", ids(1))
    path = max((rig.root / "bigquery/sandbox" / rig.db / "t").glob("*.json"))
    path.write_text(path.read_text().replace('"numBytes": "', f'"numBytes": "{10 << 40}'))
    assert "soft delete" in rig.cli("plan", rig.manifest(), site={"transfer": "gsutil"}).stdout
