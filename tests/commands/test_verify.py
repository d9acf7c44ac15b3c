"""`verify` against damage that is planted in the published files."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bq2hive.steps.check import totals
from bq2hive.systems.hive import Hive

import hard_values
from rig import by_day, ids

DAYS = ("2024-01-01", "2024-01-02", None)
COLUMNS = "id INT64, d DATE, f FLOAT64, n NUMERIC, items ARRAY<STRUCT<codes ARRAY<INT64>, label STRING>>"


def source_rows():
    return [
        {"id": n % 2, "d": day, "f": 0.1, "n": "1.5", "items": [{"codes": [n, 7, n + 10], "label": "x"}]}
        for day in ("2024-01-01", "2024-01-02")
        for n in range(4)
    ]


def change_a_float_by_one_bit(rows):
    rows[1]["f"] = 0.10000000000000002


def change_a_decimal(rows):
    rows[1]["n"] += type(rows[1]["n"])("0.000000001")


def change_a_nested_leaf(rows):
    rows[2]["items"][0]["codes"][1] = 8


def swap_between_rows(rows):
    rows[0]["id"], rows[1]["id"] = rows[1]["id"], rows[0]["id"]


def swap_elements_between_rows_that_are_otherwise_equal(rows):
    first, second = rows[0]["items"][0]["codes"], rows[2]["items"][0]["codes"]
    first[2], second[2] = second[2], first[2]


def lose_one_and_double_another(rows):
    rows[0] = rows[2]


def lose_one(rows):
    del rows[0]


DAMAGE = {
    change_a_float_by_one_bit: "values differ in f",
    change_a_decimal: "values differ in n",
    change_a_nested_leaf: "values differ in items",
    swap_between_rows: "values have moved between rows",
    swap_elements_between_rows_that_are_otherwise_equal: "values differ in items",
    lose_one_and_double_another: "values differ in items",
    lose_one: "Hive has 3 rows and BigQuery 4",
}


@pytest.mark.hives("spark", "3.1")
def test_each_kind_of_damage_is_found_and_placed(rig):
    names = [damage.__name__[:30] for damage in DAMAGE]
    for name in [*names, "sound"]:
        rig.load(name, COLUMNS, source_rows(), **by_day("d"))
    rig.publish(format="parquet")
    files, planted = rig.files(), rig.folder / "planted"
    rig.hadoop("fs", "-get", f"{rig.settings['warehouse']}/{rig.db}", planted)
    for name, damage in zip(names, DAMAGE, strict=True):
        (path,) = (planted / name).glob("loads/*/d=2024-01-02/*.parquet")
        table = pq.read_table(path, partitioning=None)
        rows = table.to_pylist()
        damage(rows)
        pq.write_table(pa.Table.from_pylist(rows, table.schema), path, data_page_version="1.0")
    rig.hadoop("fs", "-put", "-f", *planted.iterdir(), f"{rig.settings['warehouse']}/{rig.db}")
    assert rig.files() == files

    outcomes = rig.verify(format="parquet")
    assert outcomes.pop("sound").status == "verified"
    for name, words in zip(names, DAMAGE.values(), strict=True):
        assert outcomes[name].status == "differs"
        assert f"d=2024-01-02: {words}." in outcomes[name].error and "2024-01-01" not in outcomes[name].error


def test_a_lost_partition_is_not_forgotten_even_if_it_was_only_kept(rig):
    rig.load("t", COLUMNS, source_rows(), **by_day("d"))
    rig.publish()
    rig.load("t", COLUMNS, source_rows()[4:], **by_day("d"))
    rig.publish(missing="keep")
    rig.sql("ALTER TABLE t DROP PARTITION (d='2024-01-01')")
    assert [command(missing="keep")["t"].status for command in (rig.verify, rig.run)] == ["differs", "refused"]
    assert rig.cli("recover-partitions", f"{rig.db}.t").returncode == 0
    assert [command(missing="keep")["t"].status for command in (rig.verify, rig.run)] == ["verified", "unchanged"]


def test_a_source_that_moved_on_is_not_called_a_bad_copy(rig):
    rig.load("t", COLUMNS, source_rows(), **by_day("d"))
    rig.publish()
    rig.load("t", COLUMNS, source_rows()[:-1], **by_day("d"))
    done = rig.cli("verify", rig.manifest())
    assert done.returncode == 1 and "SOURCE CHANGED" in done.stdout and "d=2024-01-02" in done.stdout
    assert "from BigQuery again" in done.stderr


def test_run_with_verify_reads_once_and_is_not_fooled_by_statistics(rig):
    rig.load("t", COLUMNS, source_rows())
    sessions = rig.calls("create_read_session")
    assert "digests" in rig.publish(verify=True).checks
    assert rig.calls("create_read_session") == sessions + 1
    rig.sql("ANALYZE TABLE t COMPUTE STATISTICS")
    rig.hadoop("fs", "-rm", *rig.files("t"))
    rig.sql("REFRESH TABLE t")
    assert "Hive has 0 rows" in rig.verify()["t"].error


@pytest.mark.hives("3.1")
def test_the_read_back_stops_a_misreading_that_the_probe_did_not_foresee(rig, monkeypatch):
    """The files lose the key that keeps Hive 3.1 from shifting timestamps. The only one is in the last row."""
    rig.load("warm", "id INT64", 1)
    rig.publish("warm")
    monkeypatch.setattr(pq.ParquetWriter, "add_key_value_metadata", lambda self, footer: None)
    rig.load(
        "t", "id INT64, ts TIMESTAMP", [{"id": n} for n in range(500)] + [{"id": 500, "ts": "2024-01-15 12:00:00"}]
    )
    outcome = rig.run("t", format="parquet")["t"]
    assert outcome.reason == "read_back_mismatch" and "in ts." in outcome.error
    assert rig.tables() == ["warm"]
    assert "the other `format`" in outcome.error and rig.publish("t", format="orc").rows == 501


@pytest.mark.cluster
def test_a_merged_table_is_checked_although_its_source_has_deleted_rows(rig):
    merge = {"mode": "merge", "keys": ["id"], "watermark": "v"}
    for rows in ([(1, 1), (2, 1)], [(2, 2), (3, 2)]):
        rig.load("t", "id INT64, v INT64", [{"id": number, "v": v} for number, v in rows])
        rig.publish(**merge)
    outcome = rig.verify(**merge)["t"]
    assert (outcome.status, outcome.why) == ("verified", "1 kept row only counted")
    rig.load("t", "id INT64, v INT64", [{"id": 2, "v": 2}, {"id": 3, "v": 2}, {"id": 4711, "v": 0}])
    rig.publish(**merge)
    outcome = rig.verify(**merge)["t"]
    assert outcome.status == "differs" and outcome.examples.startswith("only in BigQuery: id = 4711")
    assert "4711" not in outcome.error


# At such a price BigQuery takes the digests of even a tiny table.
COSTLY_EGRESS = {"prices": {"egress_per_gib": 10**6}}


def test_bigquery_takes_the_digests_unless_a_download_is_cheaper(rig):
    rig.load("t", "id INT64, s STRING", [{"id": number, "s": "x" * 100_000} for number in range(30)])
    rig.load("tiny", "id INT64", 10)
    rig.publish()
    for table, site, downloads in (("t", {}, 0), ("tiny", {}, 1), ("t", {"prices": {"reader_in_google": True}}, 1)):
        before = rig.calls("create_read_session")
        outcome = rig.verify(table, site=site)[table]
        assert (outcome.status, rig.calls("create_read_session") - before) == ("verified", downloads)
        assert (outcome.bytes_to_read > 0, outcome.query_bytes > 0) == (downloads, not downloads)


def test_only_the_partition_whose_digest_differs_is_downloaded(rig):
    rig.load("t", COLUMNS, source_rows(), **by_day("d"))
    rig.publish(format="parquet")
    path = next(file for file in rig.files("t") if "d=2024-01-02" in file)
    rig.hadoop("fs", "-rm", path)
    rig.sql("REFRESH TABLE t")
    outcome = rig.verify(format="parquet", site=COSTLY_EGRESS)["t"]
    assert outcome.status == "differs" and "d=2024-01-02: Hive has 0 rows and BigQuery 4" in outcome.error
    assert 0 < outcome.bytes_to_read < outcome.query_bytes
    assert "BigQuery scans" in rig.cli("verify", rig.manifest(format="parquet"), "--dry-run", site=COSTLY_EGRESS).stdout


def test_a_wrong_digest_from_bigquery_condemns_no_sound_copy(rig):
    rig.load("t_20240101", "id INT64, s STRING", [{"id": 1, "s": "a"}])
    rig.load("t_20240102", "id INT64, s STRING, more ARRAY<STRUCT<f FLOAT64>>", [{"s": "b", "more": [{"f": 0.5}]}])
    rig.publish()
    for broken, downloads in (([], 0), (["digests"], 2)):
        rig.google_rules(broken=broken)
        before = rig.calls("create_read_session")
        assert [outcome.status for outcome in rig.verify(site=COSTLY_EGRESS).values()] == ["verified"]
        assert rig.calls("create_read_session") - before == downloads


@pytest.mark.hives("3.1")
def test_many_partitions_are_compared_in_several_jobs_and_none_is_left_out(rig, monkeypatch):
    monkeypatch.setattr(totals, "_PARTITIONS_PER_JOB", 2)
    rig.load("t", "id INT64, d DATE", [{"id": n, "d": f"2024-01-0{n}" if n else None} for n in range(4)], **by_day("d"))
    rig.publish()
    assert rig.verify()["t"].status == "verified"
    rig.sql(f"ALTER TABLE t ADD PARTITION (d='2030-01-01') LOCATION '{rig.published_files('t')[0].rpartition('/')[0]}'")
    assert "d=2030-01-01: Hive has 1 row and BigQuery 0" in rig.verify()["t"].error


@pytest.mark.hives("spark", "2.3", "3.1", "4.0")
def test_few_rows_are_added_up_here_to_the_same_digests_as_a_job_gives(rig, monkeypatch):
    fields, rows = hard_values.table(nested=False, without=("numbers", "tags", "lost_day", "skipped", "eve"))
    fields, rows = [*fields, {"name": "d", "type": "DATE"}], [row | {"d": DAYS[row["id"] % 3]} for row in rows]
    rig.load("t", fields, rows, **by_day("d"))
    rig.publish()
    sent, query = [], Hive.query
    monkeypatch.setattr(Hive, "query", lambda hive, sql, *a, **k: sent.append(sql) or query(hive, sql, *a, **k))
    assert rig.verify()["t"].status == "verified"
    (digests,) = [sql for sql in sent if "md5(" in sql]
    assert "Map Reduce" not in str(rig.sql("SET hive.fetch.task.conversion=more", f"EXPLAIN {digests}"))
    monkeypatch.setattr(totals, "_MOST_ROWS_WITHOUT_A_JOB", 0)
    assert rig.verify()["t"].status == "verified" and "GROUP BY" in [sql for sql in sent if "md5(" in sql][-1]


def test_far_more_rows_than_were_expected_are_all_counted(rig, monkeypatch):
    monkeypatch.setattr(totals, "_MOST_ROWS_WITHOUT_A_JOB", 3)
    rig.load("t", "id INT64", ids(1, 2))
    rig.publish()
    rig.sql("INSERT INTO t SELECT explode(array(3, 4, 5, 6, 7))")
    assert "Hive has 7 rows and BigQuery 2" in rig.verify()["t"].error
