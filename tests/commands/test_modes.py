"""Append, merge, buckets and managed tables, on both routes."""

import logging
from collections import Counter
from datetime import date, timedelta

import pytest

from bq2hive.core.errors import Transient
from bq2hive.systems.hive import Hive

from rig import by_day, ids

COLUMNS = "store INT64, sku STRING, units INT64, tags ARRAY<STRING>, d DATE"


def stock(*rows):
    return [{"store": s, "sku": k, "units": u, "tags": ["x"] * (u or 0), "d": f"2024-01-{d:02}"} for s, k, u, d in rows]


def in_hive(rig):
    return Counter(rig.sql("SELECT store, sku, units, day(d), size(tags) FROM t"))


def as_rows(*rows):
    return Counter((*row, row[2] or 0) for row in rows)


@pytest.mark.hives("3.1")
@pytest.mark.parametrize(("route", "table_type"), [("files", "external"), ("jdbc", "managed"), ("jdbc", "acid")])
def test_merge_lands_nulls_matches_null_keys_and_moves_rows(rig, route, table_type):
    options = {"mode": "merge", "keys": ["store", "sku"], "route": route, "table_type": table_type}
    rig.load(
        "t",
        COLUMNS,
        stock((1, "a", 1, 1), (1, "b", 2, 1), (None, "a", 3, 2), (2, "m", 1, 3), (9, "z", 0, 9)),
        **by_day("d"),
    )
    rig.publish(**options)
    rig.load("t", COLUMNS, stock((1, "a", None, 1), (None, "a", 2, 2), (2, "m", 2, 4), (2, "a", 1, 4)), **by_day("d"))
    outcome = rig.publish(**options)
    expected = as_rows(
        (1, "a", None, 1), (1, "b", 2, 1), (None, "a", 2, 2), (2, "m", 2, 4), (2, "a", 1, 4), (9, "z", 0, 9)
    )
    assert (in_hive(rig), outcome.rows, rig.tables()) == (expected, 6, ["t"])
    assert any(statement.startswith("MERGE") for statement in outcome.ddl) == (table_type == "acid")
    assert ("MANAGED_TABLE" in str(rig.sql("DESCRIBE FORMATTED t"))) == (table_type != "external")
    assert rig.run(**options, exclude=["tags"])["t"].reason == "needs_force"


def test_duplicate_keys_are_refused_unless_a_column_picks_the_latest(rig):
    rig.load("t", COLUMNS, stock((1, "a", 1, 1), (1, "a", 2, 2), (2, "a", 1, 1)))
    refused = rig.run(mode="merge", keys=["store", "sku"])["t"]
    assert (refused.reason, refused.examples, rig.tables()) == ("duplicate_keys", "store = 1, sku = a", [])
    rig.publish(mode="merge", keys=["store", "sku"], latest_by="d")
    assert in_hive(rig) == as_rows((1, "a", 2, 2), (2, "a", 1, 1))
    assert rig.verify(mode="merge", keys=["store", "sku"], latest_by="d")["t"].status == "verified"


@pytest.mark.hives("spark", "3.1")
@pytest.mark.long("3.1")
def test_with_latest_by_a_correction_lands_and_an_older_version_does_not(rig):
    options = {"mode": "merge", "keys": ["store"], "latest_by": "units"}
    for source, expected in (
        ([(1, "a", 3, 1), (2, "a", 3, 2)], [(1, "a", 3, 1), (2, "a", 3, 2)]),
        ([(1, "lower", 2, 1), (2, "older", 1, 1), (2, "a", 3, 2)], [(1, "lower", 2, 1), (2, "a", 3, 2)]),
        ([(1, "null", None, 1), (2, "both", 0, 2)], [(1, "null", None, 1), (2, "both", 0, 2)]),
    ):
        rig.load("t", COLUMNS, stock(*source), **by_day("d"))
        rig.publish(**options)
        assert in_hive(rig) == as_rows(*expected)


def test_a_watermark_reads_only_the_tail_and_handles_ties_and_late_rows(rig):
    options = {"mode": "append", "watermark": "d", "lookback": "2d"}
    first = [(1, "a", 1, 1), (2, "a", 1, 10), (2, "a", 1, 10)]
    rig.load("t", COLUMNS, stock(*first))
    assert "never deletes" in " ".join(rig.plan(**options)["t"].notes)
    rig.publish(**options)
    later = [(2, "a", 1, 10), (3, "tie", 1, 10), (4, "late", 1, 8), (5, "new", 1, 11)]
    rig.load("t", COLUMNS, stock(*first, *later))
    assert rig.publish(**options).rows_read == 6
    assert in_hive(rig) == as_rows(*first, *later)
    assert rig.run(**options)["t"].status == "unchanged"
    too_late = [(6, "missed", 1, 2), (7, "missed", 1, 3)]
    rig.load("t", COLUMNS, stock(*first[1:], *later, *too_late))
    rig.publish(**options)
    advice = rig.verify(**options)["t"].error
    assert "widen `lookback`" in advice and "loses the rows that only Hive still has" in advice
    rig.publish(**options | {"lookback": "30d"})
    assert in_hive(rig) == as_rows(*first, *later, *too_late)
    assert rig.run(**options | {"lookback": "30d"})["t"].status == "unchanged"


@pytest.mark.hives("3.1")
@pytest.mark.long
def test_merging_one_day_of_365_leaves_the_other_files_untouched(rig):
    rows = [{"id": n, "v": 0, "d": str(date(2023, 1, 1) + timedelta(n))} for n in range(365)]
    options = {"mode": "merge", "keys": ["id"], "route": "jdbc"}
    rig.load("t", "id INT64, v INT64, d DATE", rows, **by_day("d"))
    rig.publish(**options)
    before = set(rig.published_files("t"))
    rows[100]["v"] = 1
    rig.load("t", "id INT64, v INT64, d DATE", rows, **by_day("d"))
    assert rig.publish(**options).rows_read == 1
    assert (len(before), len(before & set(rig.published_files("t")))) == (365, 364)
    assert rig.sql("SELECT id FROM t WHERE v = 1") == [(100,)]


@pytest.mark.hives("3.1")
@pytest.mark.long
def test_more_partitions_than_hives_default_limit(rig):
    rig.load("t", "id INT64, k INT64", [{"id": n, "k": n} for n in range(1001)])
    rig.publish(route="jdbc", partition_by=["k"])
    assert len(rig.partitions("t")) == 1001 and rig.sql("SELECT id FROM t WHERE k = 1000") == [(1000,)]


@pytest.mark.hives("2.3", "3.1", "4.0")
def test_buckets_are_right_under_lookups_samples_and_joins(rig):
    for name in ("a", "b"):
        rig.load(name, "id INT64, s STRING", ids(*range(1, 101), s=name))
    rig.publish("a", {"source": "b", "route": "jdbc", "table_type": "managed"}, buckets={"by": ["id"], "count": 4})
    for name in ("a", "b"):
        samples = [rig.sql(f"SELECT id FROM {name} TABLESAMPLE (BUCKET {n} OUT OF 4 ON id)") for n in (1, 2, 3, 4)]
        assert sorted(row[0] for sample in samples for row in sample) == list(range(1, 101))
        assert len(rig.published_files(name)) == 4
    assert [rig.sql(f"SELECT id FROM a WHERE id = {k}") for k in (1, 2, 3, 4, 77)] == [[(k,)] for k in (1, 2, 3, 4, 77)]
    joining = ["SET hive.optimize.bucketmapjoin=true", "SELECT count(*) FROM a JOIN b ON a.id = b.id"]
    assert rig.sql(*joining) == [(100,)]


def test_a_null_string_key_that_arrives_later_rewrites_an_appended_table(rig):
    rig.load("t", "id INT64, k STRING", ids(1, k="a"))
    rig.publish(mode="append", partition_by=["k"])
    rig.load("t", "id INT64, k STRING, extra INT64", [{"id": 2, "extra": 5}, {"id": 3, "k": ""}])
    rig.publish(mode="append", partition_by=["k"])
    assert rig.rows("t", "id, k, extra") == [(1, "a", None), (2, None, 5), (3, "", None)]


def test_many_statements_one_of_them_repeated_and_no_row_in_a_log(rig, caplog, monkeypatch):
    rig.site_changes = {"route": "jdbc", "hive": {"executor": "pyhive", "jdbc": {"statement_bytes": 8000}}}
    rig.load("t", "id INT64, s STRING", ids(*range(1000), s="confidential"))
    real_job, sizes = Hive.scratch, []

    def lose_one_reply(self, sql, job=False, holds_rows=False):
        real_job(self, sql, job, holds_rows)
        if holds_rows and "__bq2hive_text" in sql:
            sizes.append(len(sql))
            if len(sizes) == 2:
                raise Transient("The reply was lost.")

    monkeypatch.setattr(Hive, "scratch", lose_one_reply)
    with caplog.at_level(logging.DEBUG):
        outcome = rig.publish()
    assert len(sizes) > 3 and max(sizes) <= 8000
    assert rig.sql("SELECT count(*), count(DISTINCT id) FROM t") == [(1000, 1000)]
    assert "unbase64('" not in caplog.text + " ".join(outcome.ddl)


def test_the_plan_shows_the_jdbc_routes_statements_without_rows(rig):
    rig.site_changes = {"route": "jdbc", "hive": {"executor": "pyhive"}}
    rig.load("warm", "id INT64", 1)
    rig.publish()
    rig.load("t", "id INT64, ok BOOL", 5)
    planned, executed = rig.plan("t")["t"].ddl, rig.publish("t").ddl
    assert "unbase64('ROWS')" in planned.pop(1)
    assert sorted(" ".join(s.split()[:2]) for s in planned) == sorted(" ".join(s.split()[:2]) for s in executed)
    assert next(s for s in planned if s.startswith("INSERT")).count("CAST(field_0 AS bigint)") == 1


def test_the_plan_shows_the_partitions_that_a_managed_table_loses(rig):
    options = {"table_type": "managed", "missing": "drop"}
    rig.load("t", COLUMNS, stock((1, "a", 1, 1), (2, "a", 1, 2)), **by_day("d"))
    rig.publish(**options)
    rig.load("t", COLUMNS, stock((2, "b", 1, 2)), **by_day("d"))
    planned, executed = rig.plan(**options)["t"].ddl, rig.publish(**options).ddl
    assert [s.split()[:4] for s in planned] == [s.split()[:4] for s in executed]
    assert f"ALTER TABLE `{rig.db}`.`t` DROP IF EXISTS PARTITION (`d`='2024-01-01')" in planned
    assert in_hive(rig) == as_rows((2, "b", 1, 2))


@pytest.mark.parametrize("route", ["files", "jdbc"])
def test_an_append_leaves_alone_a_partition_that_only_lost_rows(rig, route):
    for rows in (ids(1, 2, d="2024-01-01") + ids(3, d=None), ids(1, d="2024-01-01") + ids(3, 4, d=None)):
        rig.load("t", "id INT64, d DATE", rows, **by_day("d"))
        rig.publish(mode="append", route=route)
    assert rig.rows("t") == [(1, "2024-01-01"), (2, "2024-01-01"), (3, None), (4, None)]
