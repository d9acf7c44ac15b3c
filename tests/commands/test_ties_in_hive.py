"""What belongs to a table and not to its name, and what a metastore cannot hold, is never lost in silence."""

import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bq2hive.commands.cataloguing import register
from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import load_yaml
from bq2hive.core.model.names import Target
from bq2hive.systems.hive import Hive

from rig import by_day, ids


@pytest.mark.hives("3.1")
def test_a_table_that_a_materialised_view_uses_can_be_reloaded_twice(rig):
    rig.load("t", "id INT64", ids(1))
    rig.publish()
    rig.sql("CREATE MATERIALIZED VIEW mv DISABLE REWRITE AS SELECT id FROM t")
    rig.load("t", "id INT64, more INT64", ids(2))
    kept = re.search(r"kept as \w+\.(\w+)", str(rig.publish().notes))[1]
    rig.load("t", "id INT64, more INT64, most INT64", ids(3))
    rig.publish()
    assert (rig.rows("t", "id"), rig.rows(kept)) == ([(3,)], [(1,)])
    rig.sql("DROP MATERIALIZED VIEW mv", f"DROP TABLE {kept}")
    assert rig.tables() == ["t"]


@pytest.mark.hives("3.1", "4.0")
@pytest.mark.long("3.1")
def test_the_plan_warns_of_constraints_that_a_swap_leaves_behind(rig):
    rig.load("t", "id INT64", ids(1))
    rig.publish()
    rig.sql("ALTER TABLE t ADD CONSTRAINT only_one PRIMARY KEY (id) DISABLE NOVALIDATE")
    rig.load("t", "id INT64", ids(2))
    assert rig.publish().notes == [] and "only_one" in str(rig.sql("DESCRIBE FORMATTED t"))
    rig.load("t", "id INT64, more INT64", ids(3))
    assert "without its constraints" in str(rig.plan()["t"].notes)
    assert "without its constraints" in str(rig.publish().notes)


def test_the_plan_warns_of_tags_where_hive_reports_to_atlas(rig):
    rig.load("t", "id INT64", ids(1))
    rig.publish()
    rig.load("t", "id INT64, more INT64", ids(1))
    assert "Atlas" not in str(rig.plan()["t"].notes)
    hooks = {"hive.exec.post.hooks": "org.apache.atlas.hive.hook.HiveHook"}
    assert "Atlas" in str(rig.plan(site={"hive": {"settings": hooks}})["t"].notes)


@pytest.mark.hives("4.0")
def test_the_plan_names_the_folder_that_taking_over_moves(rig):
    rig.load("t", "id INT64", ids(1))
    rig.publish()
    rig.sql("DROP TABLE t", "CREATE TABLE t (id int)")
    folder = re.search(r"moves its folder to one named (\w+)", str(rig.plan(take_over=True)["t"].notes))[1]
    rig.publish(take_over=True)
    assert f"{rig.db}.db/{folder}'" in str(rig.sql("SHOW CREATE TABLE t__bq2hive_before"))


@pytest.mark.hives("4.0")
def test_a_column_that_is_added_before_this_machine_has_probed_reads_as_null(rig):
    """Hive 4's vectorised reader fails on a Parquet file that lacks an array column."""
    rig.load("t", "id INT64, d DATE", ids(1, d="2024-01-01"), **by_day("d"))
    assert rig.publish().encoding.startswith("parquet")
    rows = [*ids(1, d="2024-01-01"), *ids(2, d="2024-01-02", numbers=[7])]
    rig.load("t", "id INT64, d DATE, numbers ARRAY<INT64>", rows, **by_day("d"))
    rig.publish(site={"state_dir": str(rig.folder / "elsewhere")})
    assert rig.sql("SELECT id, numbers[0] FROM t ORDER BY id") == [(1, None), (2, 7)]


@pytest.fixture
def in_latin_1(monkeypatch):
    """Stands in for a MySQL metastore, whose schema declares that character set."""
    real_run = Hive._run

    def run(hive, sql, *arguments, **options):
        return real_run(hive, sql.encode("latin-1", "replace").decode("latin-1"), *arguments, **options)

    return lambda: monkeypatch.setattr(Hive, "_run", run)


def test_a_comment_that_the_metastore_cannot_hold_is_named(rig, in_latin_1):
    fields = [
        {"name": "id", "type": "INTEGER", "description": "数量"},
        {"name": "n", "type": "INTEGER", "description": "é?"},
    ]
    rig.load("t", fields, ids(1))
    assert rig.publish().notes == []
    in_latin_1()
    fields.append({"name": "more", "type": "INTEGER"})
    rig.load("t", fields, ids(1))
    assert "the comment of id shows" in str(rig.publish().notes)


def test_a_folders_name_is_registered_exactly_or_refused(rig, in_latin_1):
    (rig.folder / "theirs/city=東京").mkdir(parents=True)
    pq.write_table(pa.table({"id": [1]}), rig.folder / "theirs/city=東京/x.parquet")
    folder, site = f"file://{rig.folder}/theirs", load_yaml(rig.site(), Site)
    register(folder, Target(rig.db, "t"), site, False).raise_for_failures()
    assert rig.rows("t") == [(1, "東京")]
    in_latin_1()
    (outcome,) = register(folder, Target(rig.db, "other"), site, False).tables
    assert (outcome.reason, rig.tables()) == ("unsupported_value", ["t"])
