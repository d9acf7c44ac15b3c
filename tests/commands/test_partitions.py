"""Each kind of partitioning, and re-syncing by partition."""

import json
from datetime import datetime
from urllib.parse import unquote

import pytest

from bq2hive.systems.hive import Hive

from rig import by_day, ids

NULL = "__HIVE_DEFAULT_PARTITION__"
ALL_HIVES = pytest.mark.hives("spark", "2.3", "3.1", "4.0")


def days(*numbers, changed=None):
    return [{"id": n, "d": f"2024-01-{n:02}", "s": "new" if n == changed else "old"} for n in numbers]


def load_days(rig, *numbers, changed=None, **resource):
    rig.load("t", "id INT64, d DATE, s STRING", days(*numbers, changed=changed), **by_day("d"), **resource)


@ALL_HIVES
@pytest.mark.long("2.3", "4.0")
def test_each_kind_of_partitioning(rig):
    moments = ["2024-01-15 10:20:30", "2024-01-15 23:59:59.999999", "2025-03-01 00:00:00", "0001-01-01 00:00:00", None]
    timed = [{"id": n, "ts": moment, "s": f"s{n}"} for n, moment in enumerate(moments)]
    for unit, kind in (("HOUR", "TIMESTAMP"), ("DAY", "TIMESTAMP"), ("MONTH", "DATETIME"), ("YEAR", "DATETIME")):
        partitioning = {"timePartitioning": {"type": unit, "field": "ts"}, "requirePartitionFilter": True}
        rig.load(f"by_{unit.lower()}", f"id INT64, ts {kind}, s STRING", timed, **partitioning)
    dated = [{"id": n, "d": d, "s": f"s{n}"} for n, d in enumerate(["2024-01-01", None, "9999-12-31", "0001-01-01"])]
    rig.load("dated", "id INT64, d DATE, s STRING", dated, **by_day("d"), requirePartitionFilter=True)
    arrived = [{"id": 1, "_PARTITIONTIME": "2024-01-01"}, {"id": 2, "_PARTITIONTIME": "2024-02-01"}]
    rig.load("ingested", "id INT64", arrived, timePartitioning={"type": "MONTH"})
    bounds = {"field": "n", "range": {"start": "-10", "end": "25", "interval": "10"}}
    rig.load(
        "ranged",
        "id INT64, n INT64",
        [{"id": 1, "n": n} for n in (-10, -1, 24, 25, -(2**63), None)],
        rangePartitioning=bounds,
    )
    rig.publish("*", {"source": "dated", "format": "orc"}, verify=True)

    assert rig.rows("dated") == [(row["id"], row["s"], row["d"]) for row in dated]
    assert rig.sql("SELECT id FROM dated WHERE d IS NULL") == [(1,)]
    assert rig.rows("by_day", "ts") == sorted(((m and datetime.fromisoformat(m),) for m in moments), key=repr)
    assert rig.partitions("by_hour") == [
        f"ts_hour={v}" for v in ("0001-01-01-00", "2024-01-15-10", "2024-01-15-23", "2025-03-01-00", NULL)
    ]
    assert rig.partitions("by_day") == [f"ts_day={v}" for v in ("0001-01-01", "2024-01-15", "2025-03-01", NULL)]
    assert rig.partitions("by_month") == [f"ts_month={v}" for v in ("0001-01", "2024-01", "2025-03", NULL)]
    assert rig.partitions("by_year") == [f"ts_year={v}" for v in (1, 2024, 2025, NULL)]
    assert rig.rows("ingested") == [(1, "2024-01"), (2, "2024-02")]
    assert set(rig.rows("ranged", "n, n_range")) == {
        (-10, -10),
        (-1, -10),
        (24, 20),
        (25, None),
        (-(2**63), None),
        (None, None),
    }
    assert not [path for path in rig.files() if "/_" in path]

    # The rows outside every partition are one unit, and can be switched like any other.
    rig.load(
        "dated",
        "id INT64, d DATE, s STRING",
        [dated[0], {"id": 9, "s": "z"}],
        **by_day("d"),
        requirePartitionFilter=True,
    )
    assert rig.publish({"source": "dated", "format": "orc"}).rows_read == 1
    assert rig.sql("SELECT id, s, d FROM dated ORDER BY id") == [(0, "s0", "2024-01-01"), (9, "z", None)]


@ALL_HIVES
def test_partition_by_keeps_every_key_value(rig):
    plain, awkward = (
        ["a/b", "50%", "2024-01-01 10:00:00", "it's", "é", "A", "a"],
        [None, "", " x", "a\\b", "${x}", "日本", "y" * 300, "ok"],
    )
    for name, values in (("plain", plain), ("awkward", awkward)):
        rig.load(name, "k STRING, id INT64", [{"id": n, "k": value} for n, value in enumerate(values)])
    mixed = [
        {"id": 1, "n": None, "b": False, "ts": "2024-01-31 23:00:00"},
        {"id": 2, "n": -5, "b": None, "ts": "2024-02-01 00:00:00"},
    ]
    rig.load("mixed", "id INT64, n INT64, b BOOL, ts TIMESTAMP", mixed)
    derived = {"source": "mixed", "partition_by": ["n", "b", {"name": "month", "from": "ts", "unit": "month"}]}
    rig.publish("*", derived, partition_by=["k"], verify=True)
    assert rig.sql("SELECT k, min(id) AS n FROM plain GROUP BY k ORDER BY n") == [
        (value, n) for n, value in enumerate(plain)
    ]
    assert sorted(map(unquote, rig.partitions("plain"))) == sorted(f"k={value}" for value in plain)
    assert rig.sql("SELECT id FROM plain WHERE k = 'a/b'") == [(0,)]
    assert rig.rows("awkward", "id, k") == list(enumerate(awkward))
    assert rig.rows("mixed", "id, n, b, `month`") == [(1, None, False, "2024-01"), (2, -5, None, "2024-02")]


@pytest.mark.hives("spark", "2.3", "4.0")
def test_a_resync_moves_only_what_changed_and_msck_revives_nothing(rig):
    load_days(rig, 1, 2, 3)
    rig.publish()
    before = rig.published_files("t")
    rig.sql("ANALYZE TABLE t PARTITION (d) COMPUTE STATISTICS")
    rig.load("t", "id INT64, d DATE, s STRING", days(1, 2, 3, 4, changed=2) + days(2), **by_day("d"))
    outcome = rig.publish()
    assert (outcome.rows_read, outcome.rows) == (3, 5)
    assert [path for path in before if path not in rig.published_files("t")] == [
        path for path in before if "d=2024-01-02" in path
    ]
    rig.sql("MSCK REPAIR TABLE t")
    assert rig.rows("t", "id, s") == [(1, "old"), (2, "new"), (2, "old"), (3, "old"), (4, "old")]
    assert rig.sql("SELECT count(*) FROM t") == [(5,)]


@pytest.mark.hives("2.3", "3.1")
def test_statistics_of_the_old_load_never_answer_for_the_new(rig):
    rig.load("t", "id INT64", ids(1, 2, 3))
    rig.publish()
    rig.sql("ANALYZE TABLE t COMPUTE STATISTICS", "ANALYZE TABLE t COMPUTE STATISTICS FOR COLUMNS")
    rig.load("t", "id INT64", ids(9))
    rig.publish()
    assert rig.sql("SELECT count(*) FROM t") == [(1,)]
    assert rig.sql("SELECT max(id) FROM t") == [(9,)]


def test_partitions_gone_from_bigquery_are_never_guessed_about(rig):
    load_days(rig, 1, 2, 3)
    rig.publish()
    load_days(rig, 2, 3, 4)
    assert rig.run()["t"].reason == "source_rows_missing"
    assert rig.rows("t", "id") == [(1,), (2,), (3,)]
    rig.publish(missing="keep")
    assert rig.run(missing="keep")["t"].status == "unchanged"
    rig.publish(missing="keep", force=True)
    assert rig.rows("t", "id") == [(1,), (2,), (3,), (4,)]
    assert rig.verify(missing="keep")["t"].status == "verified"
    assert rig.run(missing="keep", format="orc", force=True)["t"].reason == "kept_rows"
    rig.publish(missing="drop")
    assert rig.rows("t", "id") == [(2,), (3,), (4,)]


@pytest.mark.parametrize("resource", [{}, by_day("d")])
def test_an_emptied_table_is_never_guessed_about(rig, resource):
    rig.load("t", "id INT64, d DATE", ids(1, d="2024-01-01"), **resource)
    rig.publish()
    rig.load("t", "id INT64, d DATE", [], **resource)
    assert rig.run()["t"].reason == "source_rows_missing"
    assert not rig.run(missing="keep")["t"].unhappy and len(rig.rows("t")) == 1
    rig.publish(missing="drop")
    assert rig.rows("t") == []


@pytest.mark.hives("spark", "3.1")
def test_a_partition_dropped_in_hive_is_loaded_again(rig):
    load_days(rig, 1, 2, 3)
    rig.publish()
    rig.sql("ALTER TABLE t DROP PARTITION (d='2024-01-01')")
    assert rig.plan()["t"].why == "1 partition missing in Hive"
    assert (rig.publish().rows_read, rig.rows("t", "id")) == (1, [(1,), (2,), (3,)])
    assert rig.run()["t"].status == "unchanged"


@pytest.mark.hives("spark", "3.1")
def test_a_partition_added_in_hive_does_not_hide_the_sources(rig):
    load_days(rig, 1)
    rig.publish()
    rig.sql("ALTER TABLE t ADD PARTITION (d='2024-01-02')")
    load_days(rig, 1, 2)
    rig.publish()
    assert rig.rows("t", "id") == [(1,), (2,)]


def test_a_dropped_partition_comes_back_with_a_reload_and_with_a_rollback(rig):
    for last in (2, 3):
        load_days(rig, *range(1, last + 1))
        rig.publish()
    rig.sql("ALTER TABLE t DROP PARTITION (d='2024-01-01')")
    assert rig.cli("rollback", rig.manifest(), "--all", "--yes").returncode == 0
    assert rig.rows("t", "id") == [(1,), (2,)]
    by_key = {"source": "t", "target": "by_key", "partition_by": ["id"]}
    rig.publish(by_key)
    rig.sql("ALTER TABLE by_key DROP PARTITION (id=1)")
    assert (rig.publish(by_key).action, rig.rows("by_key", "id")) == ("reload", [(1,), (2,), (3,)])


def test_dropped_rows_that_only_hive_had_are_never_guessed_about(rig):
    def load(*second_day):
        rig.load("t", "id INT64, d DATE", ids(1, d="2024-01-01") + ids(*second_day, d="2024-01-02"), **by_day("d"))

    drop = "ALTER TABLE t DROP PARTITION (d='2024-01-02')"
    load(2, 3)
    rig.publish(mode="append")
    rig.sql(drop)
    load(2, 4)
    refused = rig.run(mode="append")["t"]
    assert refused.reason == "dropped_in_hive" and "d=2024-01-02" in refused.error
    assert rig.cli("recover-partitions", f"{rig.db}.t").returncode == 0
    assert (rig.publish(mode="append").rows, rig.rows("t", "id")) == (4, [(1,), (2,), (3,), (4,)])
    rig.sql(drop)
    load(5, 6, 7)
    assert (rig.publish(mode="append", missing="drop").rows, rig.rows("t", "id")) == (4, [(1,), (5,), (6,), (7,)])
    rig.sql(drop)
    assert (rig.publish(mode="append", missing="drop").rows, rig.rows("t", "id")) == (1, [(1,)])
    assert rig.run(mode="append")["t"].status == "unchanged"


def test_a_dropped_partition_of_kept_rows_is_refused(rig):
    load_days(rig, 1, 2)
    rig.publish()
    load_days(rig, 2)
    rig.publish(missing="keep")
    rig.sql("ALTER TABLE t DROP PARTITION (d='2024-01-01')")
    assert rig.run(missing="keep")["t"].reason == "dropped_in_hive"
    assert (rig.publish(missing="drop").rows, rig.rows("t", "id")) == (1, [(2,)])


@pytest.mark.hives("3.1")
def test_an_acid_table_goes_on_without_a_dropped_partition(rig):
    options = {"mode": "merge", "keys": ["id"], "table_type": "acid", "route": "jdbc"}
    load_days(rig, 1, 2)
    rig.publish(**options)
    rig.sql("ALTER TABLE t DROP PARTITION (d='2024-01-01')")
    outcome = rig.publish(**options)
    assert (outcome.rows, rig.rows("t", "id")) == (1, [(2,)]) and "not read again: d=2024-01-01" in outcome.notes[0]


def test_a_switch_that_a_dropped_partition_stopped_is_finished(rig, monkeypatch):
    load_days(rig, 1, 2)
    rig.publish()
    rig.load("t", "id INT64, d DATE, s STRING", days(1, 2, changed=1), **by_day("d"))
    real_execute = Hive.execute

    def drop_it_first(self, sql, *more, **options):
        if "SET LOCATION" in sql:
            real_execute(self, f"ALTER TABLE {rig.db}.t DROP PARTITION (d='2024-01-01')")
        real_execute(self, sql, *more, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Hive, "execute", drop_it_first)
        assert rig.run()["t"].status == "failed"
    assert not rig.run()["t"].unhappy and rig.rows("t", "id, s") == [(1, "new"), (2, "old")]


def test_a_deletion_that_the_modification_time_misses_is_found_by_count(rig):
    rig.load("t", "id INT64, d DATE", ids(1, 2, d="2024-01-01"), **by_day("d"))
    rig.publish()
    rig.load("t", "id INT64, d DATE", ids(1, d="2024-01-01"), **by_day("d"))
    first, second = sorted((rig.root / "bigquery/sandbox" / rig.db / "t").glob("*.json"))
    old, new = json.loads(first.read_text()), json.loads(second.read_text())
    new["lastModifiedTime"] = old["lastModifiedTime"]
    new["sandbox"]["partitions"]["20240101"]["modified"] = old["sandbox"]["partitions"]["20240101"]["modified"]
    second.write_text(json.dumps(new))
    rig.publish()
    assert rig.rows("t", "id") == [(1,)]


def test_a_manifest_change_reloads_only_if_it_reaches_the_data(rig):
    load_days(rig, 1, 2)
    rig.publish()
    assert (
        rig.run(format="parquet", types={"s": "string"}, partition_by=["d"], missing="drop")["t"].status == "unchanged"
    )
    large = {"tuning": {"force_above_bytes": 1}}
    refused = rig.run(exclude=["s"], site=large)["t"]
    assert refused.reason == "needs_force" and "the manifest changes s" in refused.error
    rig.publish(exclude=["s"], site=large, force=True)
    assert rig.rows("t") == [(1, "2024-01-01"), (2, "2024-01-02")]


def test_a_new_description_moves_no_data(rig):
    load_days(rig, 1, 2)
    rig.publish()
    load_days(rig, 1, 2, description="Now documented")
    assert rig.publish().bytes_copied == 0
    assert "Now documented" in str(rig.sql("DESCRIBE FORMATTED t")) and len(rig.rows("t")) == 2


def test_reads_in_groups_and_slices_give_every_row_once(rig):
    rig.load(
        "parts", "id INT64, d DATE", [{"id": n, "d": f"2024-01-{n % 9 + 1:02}"} for n in range(900)], **by_day("d")
    )
    rig.load("flat", "id INT64", ids(*range(900)))
    sessions = rig.calls("create_read_session")
    rig.publish(site={"tuning": {"read_bytes": 2500, "slice_bytes": 2600}})
    assert rig.calls("create_read_session") - sessions >= 7
    assert [rig.sql(f"SELECT count(*), count(DISTINCT id) FROM {name}") for name in ("parts", "flat")] == [
        [(900, 900)]
    ] * 2


@pytest.mark.hives("3.1")
def test_grants_and_others_properties_survive_a_reload(rig):
    load_days(rig, 1)
    statements = ["ALTER TABLE {table} SET TBLPROPERTIES ('checked'='yes')"]
    rig.publish(site={"hive": {"after_publish": statements}})
    rig.sql("GRANT SELECT ON TABLE t TO ROLE public", "ALTER TABLE t SET TBLPROPERTIES ('owner.team'='it\\'s ours')")
    rig.publish(force=True)
    assert (rig.properties("t")["owner.team"], rig.properties("t")["checked"]) == ("it's ours", "yes")
    assert [(row[4], row[6]) for row in rig.sql("SHOW GRANT ROLE public ON TABLE t")] == [("public", "SELECT")]
