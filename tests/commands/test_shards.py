"""Date shards, schema drift and long types."""

import json

import pytest

from hard_values import long_table
from rig import by_day, ids

FIRST = "id INT64, gone STRING, n INT64, hits ARRAY<STRUCT<a INT64, b STRING>>"
SECOND = "hits ARRAY<STRUCT<b STRING, fresh BOOL, a INT64>>, added STRING, id INT64, n INT64"


@pytest.mark.hives("spark", "2.3", "3.1", "4.0")
@pytest.mark.parametrize("file_format", ["parquet", "orc"])
@pytest.mark.long("2.3")
def test_one_more_day_with_a_new_schema_moves_only_that_day(rig, file_format):
    rig.load("ga_20240101", FIRST, ids(1, gone="x", n=5, hits=[{"a": 1, "b": "one"}]))
    rig.load("ga_intraday_20240102", FIRST, ids(99))
    assert {name: o.status for name, o in rig.run("ga_*", format=file_format).items()} == {
        "ga_*": "published",
        "ga_intraday_*": "skipped",
    }
    before = rig.published_files("ga")
    rig.load("ga_20240102", SECOND, ids(2, added="y", n=6, hits=[{"a": 2, "b": "two", "fresh": True}]))
    notes = " ".join(rig.plan("ga_*", format=file_format)["ga_*"].notes)
    assert "hits.fresh was added" in notes and "added was added" in notes
    assert rig.run("ga_*", format=file_format, verify=True)["ga_*"].rows_read == 1
    assert set(before) < set(rig.published_files("ga"))
    query = "SELECT id, shard_date, gone, added, hit.a, hit.b, hit.fresh FROM ga "
    query += "LATERAL VIEW explode(hits) h AS hit ORDER BY id"
    assert rig.sql(query) == [
        (1, "2024-01-01", "x", None, 1, "one", None),
        (2, "2024-01-02", None, "y", 2, "two", True),
    ]
    assert rig.verify("ga_*", format=file_format)["ga_*"].status == "verified"


@pytest.mark.hives("3.1")
def test_old_days_are_copied_again_where_hive_would_fail_on_an_added_field(rig):
    rows = ids(1, d="2024-01-01")
    rig.load("t", "id INT64, d DATE", rows, **by_day("d"))
    rig.publish()
    rig.load("t", "id INT64, d DATE, tags ARRAY<INT64>", rows + ids(2, d="2024-01-02", tags=[1]), **by_day("d"))
    rig.publish()
    assert rig.sql("SELECT sum(size(tags)) FROM t") == [(1,)]


def test_a_range_a_restated_day_and_separate_shards(rig):
    for day in (1, 2, 3):
        rig.load(f"e_2024010{day}", "id INT64", ids(day))
    ranged = {"source": "e_*", "shards_from": "2024-01-02"}
    rig.publish(ranged)
    rig.load("e_20240102", "id INT64", ids(7, 8))
    assert rig.publish(ranged).rows_read == 2
    assert rig.rows("e") == [(3, "2024-01-03"), (7, "2024-01-02"), (8, "2024-01-02")]
    rig.publish("e_*", shards="separate")
    assert rig.tables() == ["e", "e_20240101", "e_20240102", "e_20240103"]


def test_a_changed_type_widens_or_is_refused_with_a_remedy_that_works(rig):
    rig.load("e_20240101", "n INT64, x INT64", [{"n": 2**63 - 1, "x": 1}])
    rig.publish("e_*")
    rig.load("e_20240102", "n NUMERIC(5, 2), x STRUCT<t TIMESTAMP>", [{"n": "1.25", "x": {"t": "2024-01-02 03:04:05"}}])
    refused = rig.run("e_*")["e_*"]
    assert refused.reason == "type_changed" and "from INT64 to STRUCT" in refused.error
    rig.publish("e_*", types={"x": "string"})
    assert rig.rows("e", "CAST(n AS STRING), x") == [("1.25", '{"t":"2024-01-02T03:04:05Z"}'), (f"{2**63 - 1}.00", "1")]


def test_long_subtrees_can_be_kept_as_json(rig):
    rig.load("t", *long_table())
    assert list(rig.publish(max_type_length=4000).kept_as_text) == ["hits.g0", "hits.g1"]
    ((kept, text, native),) = rig.sql("SELECT hits[0].kept, hits[0].g1, hits[0].g2.a_rather_long_field_name_7 FROM t")
    assert (kept, json.loads(text)["a_rather_long_field_name_7"], native) == (1, 1, 2)
