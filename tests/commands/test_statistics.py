"""Statistics that analysts computed neither stop a load nor outlive the rows that they describe."""

import pytest

from bq2hive.core.errors import Failed
from bq2hive.systems.hive import Hive

from rig import by_day, ids

ANALYSE = [f"ANALYZE TABLE t PARTITION (d) COMPUTE STATISTICS{more}" for more in ("", " FOR COLUMNS")]


def load(rig, rows, columns="id INT64, d DATE"):
    rig.load("t", columns, ids(*range(rows), d="2024-01-01"), **by_day("d"))


@pytest.mark.hives("2.3", "3.1", "4.0")
def test_counts_are_right_after_each_kind_of_load(rig):
    load(rig, 10)
    rig.publish()
    for rows, more, force in ((12, "", False), (13, ", note STRING", False), (14, ", note STRING", True)):
        rig.sql(*ANALYSE)
        load(rig, rows, f"id INT64, d DATE{more}")
        rig.publish(force=force)
        assert rig.sql("SELECT count(*), max(id) FROM t") == [(rows, rows - 1)] and rig.tables() == ["t"]
        assert "BASIC_STATS" not in str(rig.sql("DESCRIBE FORMATTED t PARTITION (d='2024-01-01')"))


@pytest.mark.hives("3.1")
def test_a_run_may_die_while_the_table_stands_aside(rig, monkeypatch):
    execute, left = Hive.execute, []

    def dying(self, sql, *arguments, **options):
        if left == [0]:
            raise Failed("The process died.", reason="killed")
        execute(self, sql, *arguments, **options)
        if left or "__bq2hive_aside`" in sql:
            left[:] = [(left[0] if left else statements) - 1]

    load(rig, 1)
    rig.publish()
    for statements in (1, 2, 3):
        rig.sql(ANALYSE[1])
        load(rig, statements + 1)
        left.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Hive, "execute", dying)
            assert rig.run(force=True)["t"].reason == "killed" and "t__bq2hive_aside" in rig.tables()
        assert rig.plan()["t"].status == rig.run()["t"].status == "unchanged"
        assert (len(rig.rows("t")), rig.tables()) == (statements + 1, ["t"])


def described(rig, partition):
    cells = [[str(cell).strip() for cell in row] for row in rig.sql(f"DESCRIBE FORMATTED t {partition}")]
    return {row[1]: row[2] for row in cells if row[0] == ""}


@pytest.mark.hives("2.3", "3.1", "4.0")
@pytest.mark.long("2.3", "4.0")
def test_statistics_are_computed_for_the_changed_days_and_are_exact(rig):
    def load(*rows):
        columns = "id INT64, d DATE, price NUMERIC, seen TIMESTAMP, tags ARRAY<STRING>"
        rig.load("t", columns, [*ids(1, 2, d="2024-01-01", tags=["a"]), *rows], **by_day("d"))

    load(*ids(3, 4, 5, d="2024-01-02", tags=["a"]))
    rig.publish()
    assert rig.publish(statistics=True).bytes_copied == 0
    load(*ids(9, d="2024-01-02", tags=["a"]))
    planned = rig.plan(statistics=True)["t"].ddl
    analyses = [sql for sql in rig.publish(statistics=True).ddl if sql.startswith("ANALYZE")]
    assert analyses == [sql for sql in planned if sql.startswith("ANALYZE")]
    assert len(analyses) == 2 and all("2024-01-02" in sql for sql in analyses)
    for day, rows in (("2024-01-01", "2"), ("2024-01-02", "1")):
        found = described(rig, f"PARTITION (d='{day}')")
        assert found["numRows"] == rows and "price" in found["COLUMN_STATS_ACCURATE"], found
    assert rig.sql("SELECT count(*), min(id), max(id) FROM t") == [(3, 1, 9)]
    assert rig.run(statistics=True)["t"].status == "unchanged"
    load(*ids(6, 7, d="2024-01-02", tags=["a"]))
    rig.publish()
    assert "true" not in described(rig, "PARTITION (d='2024-01-02')").get("COLUMN_STATS_ACCURATE", "")
