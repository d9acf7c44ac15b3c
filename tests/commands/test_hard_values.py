"""The rule: every value is right on default settings, or the table is refused with a remedy that works."""

import json
import re

import pytest

import hard_values
from expected import assert_hive_holds

ALL_HIVES = pytest.mark.hives("spark", "2.3", "3.1", "4.0")
HIVE_2_CANNOT_HOLD = {"lost_day", "skipped"}
# The columns that must be refused, by Hive and format: as docs/types.md lists them.
REFUSED = {
    ("2.3", "auto"): HIVE_2_CANNOT_HOLD,
    ("2.3", "parquet"): HIVE_2_CANNOT_HOLD,
    ("2.3", "orc"): HIVE_2_CANNOT_HOLD | {"early"},
    ("3.1", "orc"): {"eve"},
    ("4.0", "orc"): {"lost_day", "eve"},
}


def migrate_hard_values(rig, fields, rows, **options):
    """Follows the remedy if there is a refusal. Returns the outcome and the columns that were refused."""
    rig.load("hard", fields, rows)
    outcome, refused = rig.run(**options)["hard"], set()
    if outcome.status == "refused":
        assert outcome.reason == "unsupported_value", outcome.error
        assert rig.tables() == []
        refused = set(re.findall(r"([\w.]+): string", outcome.error))
        outcome = rig.run(types=dict.fromkeys(refused, "string"), **options)["hard"]
    assert outcome.status == "published", (outcome.error, outcome.examples)
    comparable = [field for field in fields if field["name"] not in refused or field["type"] != "RECORD"]
    assert_hive_holds(rig, "hard", comparable, rows, as_text=refused)
    assert rig.tables() == ["hard"]
    return outcome, refused


@ALL_HIVES
@pytest.mark.parametrize("file_format", ["auto", "parquet", "orc"])
def test_every_type_with_hard_values(rig, file_format):
    rig.site_changes = {"transfer": "distcp"} if rig.hive != "spark" and file_format == "auto" else {}
    outcome, refused = migrate_hard_values(rig, *hard_values.table(), format=file_format, verify=True)
    print("MATRIX", rig.hive, file_format, outcome.encoding, sorted(refused))
    if rig.hive != "spark":
        assert refused == REFUSED.get((rig.hive, file_format), set())
    assert file_format in ("auto", outcome.encoding.split("-")[0])


@ALL_HIVES
def test_a_table_that_hive_vectorises(rig):
    fields, rows = hard_values.table(nested=False, without=("lost_day", "skipped", "eve"))
    outcome, refused = migrate_hard_values(rig, fields, rows)
    print("MATRIX flat", rig.hive, outcome.encoding, sorted(refused))
    assert refused == set()
    assert rig.sql("SELECT min(day), max(day), sum(size(numbers)), max(totals.timeonsite) FROM hard") == [
        ("0001-01-01", "9999-12-31", 16, 7)
    ]
    assert len(rig.sql("SELECT * FROM hard")) == len(rows)


@pytest.mark.hives("2.3", "3.1", "4.0")
def test_the_jdbc_route_through_the_real_driver(rig):
    rig.site_changes = {"route": "jdbc", "staging": None, "ssh": None, "warehouse": None}
    outcome, refused = migrate_hard_values(rig, *hard_values.table())
    print("MATRIX jdbc", rig.hive, outcome.encoding, sorted(refused))
    assert refused == {"4.0": {"lost_day", "eve"}}.get(rig.hive, {"lost_day", "skipped"})


@pytest.mark.hives("3.1")
def test_the_jdbc_route_into_an_acid_table(rig):
    rig.site_changes = {"route": "jdbc", "staging": None, "ssh": None, "warehouse": None}
    outcome, refused = migrate_hard_values(rig, *hard_values.table(), table_type="acid")
    print("MATRIX acid", outcome.encoding, sorted(refused))
    assert rig.properties("hard")["transactional"] == "true"
    assert refused == {"lost_day", "eve"}


@pytest.mark.hives("spark")
def test_the_jdbc_route_through_pyhive(rig):
    rig.site_changes = {"route": "jdbc", "hive": {"executor": "pyhive"}}
    fields, rows = hard_values.table(without=("lost_day", "skipped"))
    assert migrate_hard_values(rig, fields, rows)[1] == set()


@pytest.mark.hives("2.3", "3.1", "4.0")
@pytest.mark.parametrize("file_format", ["parquet", "orc"])
def test_filters_find_the_hard_values(rig, file_format):
    """Hive skips parts of a file by its statistics, so those must be right too."""
    fields, rows = hard_values.table(
        nested=False, without=("early", "eve", "stay", "totals", "lost_day", "skipped", "numbers", "tags")
    )
    rig.load("hard", fields, rows)
    rig.publish(format=file_format)
    conditions = {
        "day = '0001-01-01'": ("day", "0001-01-01"),
        "clock = '2024-03-01 10:20:30.123456'": ("clock", "2024-03-01 10:20:30.123456"),
        "moment = '0001-01-01 00:00:00'": ("moment", "0001-01-01 00:00:00"),
        "money = 1234567.89": ("money", "1234567.89"),
        "words = ' é日本😀 '": ("words", " é日本😀 "),
    }
    for condition, (name, value) in conditions.items():
        found = rig.sql(f"SELECT count(*) FROM hard WHERE {condition}")
        assert found == [(sum(row[name] == value for row in rows),)], condition


@pytest.mark.hives("2.3")
def test_a_large_table_is_searched_before_it_is_read(rig):
    columns = "id INT64, lost DATE, fine DATE, visits ARRAY<STRUCT<seen ARRAY<DATETIME>>>"
    rig.load(
        "big",
        columns,
        [{"id": 1, "lost": "1582-10-10", "fine": "0001-01-01", "visits": [{"seen": ["2024-03-10 02:30:00"]}]}],
    )
    sessions = rig.calls("create_read_session")
    outcome = rig.run(site={"tuning": {"large_table_bytes": 1}})["big"]
    assert (outcome.status, rig.calls("create_read_session")) == ("refused", sessions)
    assert set(re.findall(r"([\w.]+): string", outcome.error)) == {"lost", "visits.seen"}
    assert "1582-10-10" in outcome.examples and "2024-03-10 02:30:00" in outcome.examples
    assert "2024-03-10" not in json.dumps(outcome.to_json())
    assert b"2024-03-10 02:30" not in (rig.root / ".bq2hive/state.db").read_bytes()


@pytest.mark.hives("4.0")
def test_a_later_load_never_leaves_a_table_in_two_formats(rig):
    columns, partitioned = "id INT64, d DATE, tags ARRAY<INT64>", {"timePartitioning": {"type": "DAY", "field": "d"}}
    first = [{"id": 1, "d": "2024-01-01", "tags": [1]}]
    rig.load("t", columns, first, **partitioned)
    assert rig.publish().encoding.startswith("parquet")
    rig.load("t", columns, [*first, {"id": 2, "d": "2024-01-02", "tags": []}], **partitioned)
    assert rig.publish().encoding.startswith("orc")
    assert {path.rpartition(".")[2] for path in rig.published_files("t")} == {"orc"}
    assert rig.sql("SELECT id, max(size(tags)) FROM t GROUP BY id ORDER BY id") == [(1, 1), (2, 0)]


@pytest.mark.hives("4.0")
def test_a_change_of_encoding_does_not_read_bigquery_again(rig):
    rows = [{"id": n, "tags": [n] * (n % 3), "at": "9999-12-31 00:00:00"} for n in range(3000)]
    rig.load("t", "id INT64, tags ARRAY<INT64>, `at` TIMESTAMP", rows)
    sessions = rig.calls("create_read_session")
    assert rig.publish().encoding.startswith("orc")
    assert rig.calls("create_read_session") == sessions + 1
    assert rig.sql("SELECT sum(size(tags)), count(DISTINCT id) FROM t WHERE `at` = '9999-12-31 00:00:00'") == [
        (3000, 3000)
    ]


@pytest.mark.hives("3.1")
@pytest.mark.long
def test_changed_reader_settings_are_probed_and_published_tables_flagged(rig):
    rig.site_changes = {"hive": {"settings": {"hive.vectorized.execution.enabled": False}}}
    rig.load("t", "id INT64, s STRUCT<a INT64, b INT64>", [{"id": 1, "s": {}}])
    assert rig.publish().encoding.startswith("parquet")
    rig.site_changes = {}
    rig.load("other", "id INT64", [{"id": 1}])
    rig.publish("other")
    assert "now misreads a struct whose fields are all NULL" in rig.plan("t")["t"].why
    assert rig.publish("t").encoding == "orc"
