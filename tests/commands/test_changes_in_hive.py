"""What people did in Hive stays, or the table is refused with a remedy that works."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bq2hive.steps.publish.apply import apply

from rig import by_day, ids

FIRST, SECOND, THEIRS = "2024-01-01", "2024-01-02", "2020-01-01"
AWKWARD = "it's a\\b é 数量😀\"\nsecond line\ttab"


def load(rig, *second_day, columns="id INT64, d DATE", **resource):
    rig.load("t", columns, ids(1, d=FIRST) + ids(*second_day, d=SECOND), **by_day("d"), **resource)


def in_hive(rig, table="t"):
    return sorted(row[0] for row in rig.sql(f"SELECT id FROM {table}"))


def put_file(rig, folder, number):
    """As Spark does when it writes to a path: the metastore is not told."""
    pq.write_table(pa.table({"id": [number]}), rig.folder / "part-00000.parquet", data_page_version="1.0")
    rig.hadoop("fs", "-mkdir", "-p", folder)
    rig.hadoop("fs", "-put", "-f", rig.folder / "part-00000.parquet", folder)


@pytest.mark.hives("spark", "2.3", "3.1", "4.0")
def test_their_partition_column_and_comments_survive_a_swap_and_a_rollback(rig):
    def fields(described):
        return [{"name": "id", "type": "INT64", "description": described}, {"name": "d", "type": "DATE"}]

    rig.load("flat", [*fields(AWKWARD), {"name": "s", "type": "STRING"}], ids(1), description=AWKWARD)
    load(rig, 2, columns=fields(AWKWARD), description=AWKWARD)
    rig.publish()
    put_file(rig, folder := f"{rig.settings['warehouse']}/{rig.db}_theirs", 7)
    rig.sql(
        f"ALTER TABLE t ADD PARTITION (d='{THEIRS}') LOCATION '{folder}'",
        "ALTER TABLE t SET TBLPROPERTIES ('comment'='their table')",
        "ALTER TABLE flat ADD COLUMNS (note string)",
        "ALTER TABLE flat CHANGE COLUMN s s string COMMENT 'their column'",
    )
    rig.load("flat", [*fields("newer"), {"name": "s", "type": "STRING"}], ids(1), description="newer table")
    load(rig, 2, columns=fields("newer"), description="newer table")
    rig.publish()
    described = {name: str(rig.sql(f"DESCRIBE FORMATTED {name}")) for name in ("t", "flat")}
    assert "their table" in described["t"] and "newer table" in described["flat"] and "newer" in described["t"]
    assert "their column" in described["flat"] and "second line" not in described["flat"] + described["t"]
    assert (in_hive(rig), rig.rows("flat", "id, note")) == ([1, 2, 7], [(1, None)])
    assert rig.cli("rollback", rig.manifest(), "--all").returncode == 0
    assert (in_hive(rig), rig.rows("flat", "id, note")) == ([1, 2, 7], [(1, None)])
    assert rig.cli("rollback", rig.manifest(), "--all", "--release").returncode == 0
    assert f"no rollback restores it: d={THEIRS}" in rig.cli("plan", rig.manifest("t"), "--force", "--all").stdout


@pytest.mark.hives("spark", "3.1")
def test_inserted_rows_and_added_files_are_refused_until_forced(rig):
    for name in ("flat", "by_path"):
        rig.load(name, "id INT64", ids(1))
    load(rig, 2)
    rig.publish()
    rig.sql("INSERT INTO flat VALUES (7)", f"INSERT INTO t PARTITION (d='{FIRST}') VALUES (7)")
    put_file(rig, rig.files("by_path")[0].rpartition("/")[0], 7)
    for name in ("flat", "by_path"):
        rig.load(name, "id INT64", ids(3))
    load(rig, 3)
    sessions = rig.calls("create_read_session")
    assert [outcome.reason for outcome in rig.run().values()] == ["changed_in_hive", "changed_in_hive", None]
    assert rig.calls("create_read_session") == sessions + 1
    assert (in_hive(rig, "flat"), in_hive(rig)) == ([1, 7], [1, 3, 7])
    assert rig.plan("t", format="orc")["t"].reason == "changed_in_hive"
    rig.publish(force=True)
    assert [in_hive(rig, name) for name in ("flat", "by_path", "t")] == [[3], [3], [1, 3]]


def test_a_row_that_is_inserted_while_the_run_works_is_not_lost(rig, monkeypatch):
    def insert_after_the_shadow(operations, *arguments):
        operations = list(operations)
        apply(operations, *arguments)
        if operations and "CREATE EXTERNAL" in getattr(operations[0], "sql", ""):
            rig.sql(f"INSERT INTO t PARTITION (d='{SECOND}') VALUES (7)")

    load(rig, 2)
    rig.publish()
    load(rig, 3)
    monkeypatch.setattr("bq2hive.steps.publish.publish.apply", insert_after_the_shadow)
    assert (rig.run()["t"].reason, in_hive(rig), rig.tables()) == ("changed_in_hive", [1, 2, 7], ["t"])


@pytest.mark.hives("3.1")
def test_a_value_updated_in_an_acid_table_is_not_overwritten(rig):
    rig.load("t", "id INT64, s STRING", ids(1, s="ours"))
    rig.publish(table_type="acid")
    rig.sql("UPDATE t SET s = 'theirs'")
    rig.load("t", "id INT64, s STRING", ids(2, s="ours"))
    assert (rig.run(table_type="acid")["t"].reason, rig.rows("t")) == ("changed_in_hive", [(1, "theirs")])


def test_a_rollback_does_not_discard_rows_inserted_since(rig):
    for number in (2, 3):
        load(rig, number)
        rig.publish()
    rig.sql(f"INSERT INTO t PARTITION (d='{SECOND}') VALUES (7)")
    assert rig.cli_json("rollback", rig.manifest(), "--all")[1]["t"]["reason"] == "changed_in_hive"
    assert rig.cli("rollback", rig.manifest(), "--all", "--force").returncode == 0 and in_hive(rig) == [1, 2]


def test_a_partition_in_the_way_is_refused_and_its_folder_outlives_a_reload(rig):
    rig.load("other", "id INT64", ids(1))
    load(rig)
    rig.publish()
    rig.sql(f"INSERT INTO t PARTITION (d='{SECOND}') VALUES (7)")
    (theirs,) = (path for path in rig.published_files("t") if "/anchor/" in path)
    load(rig, 2)
    refused = rig.run("t")["t"]
    assert refused.reason == "changed_in_hive" and f"ALTER TABLE {rig.db}.t DROP PARTITION" in refused.error
    rig.sql(f"ALTER TABLE t DROP PARTITION (d='{SECOND}')")
    rig.publish("t")
    rig.publish(force=True)
    assert in_hive(rig) == [1, 2] and rig.hadoop("fs", "-ls", theirs)
