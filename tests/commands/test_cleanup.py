"""`cleanup` removes nothing that any table reads, and nothing else does either."""

import re

import pytest

from bq2hive.commands import api
from bq2hive.commands.cleanup import cleanup
from bq2hive.core.errors import Failed
from bq2hive.systems.hive import Hive
from bq2hive.systems.shell import Shell

from rig import by_day, ids


def publish_versions(rig, *versions, site=None):
    for version in versions:
        rig.load("t", "id INT64, d DATE", ids(version, d="2024-01-01") + ids(version, d="2024-01-02"), **by_day("d"))
        rig.publish("t", site=site)


def clean(rig, dry_run=False, **site):
    return cleanup(*api.load(rig.manifest("t"), rig.site(**site)), [], dry_run).tables[0]


@pytest.mark.hives("spark", "2.3", "3.1", "4.0")
@pytest.mark.long("2.3")
def test_files_that_a_table_of_any_database_reads_stay(rig):
    publish_versions(rig, 1, 2, 3, 4)
    first, second = (sorted(path.rpartition("/")[0] for path in rig.files())[n : n + 2] for n in (0, 2))
    other = f"{rig.db}_other"
    rig.sql(
        f"CREATE DATABASE {other}",
        f"CREATE EXTERNAL TABLE {other}.flat (id bigint) STORED AS PARQUET LOCATION '{first[0]}'",
        f"CREATE TABLE {other}.parts (id bigint) PARTITIONED BY (k string) STORED AS PARQUET",
        f"ALTER TABLE {other}.parts ADD PARTITION (k='a') LOCATION '{first[1]}'",
        f"ALTER TABLE {other}.parts ADD PARTITION (k='b') LOCATION '{second[0]}'",
        f"CREATE VIEW {other}.v AS SELECT id FROM {other}.flat",
    )
    assert [uri.rpartition("/loads/")[2] for uri in clean(rig).removed] == [second[1].rpartition("/loads/")[2]]
    assert (rig.rows(f"{other}.flat"), rig.rows(f"{other}.parts")) == ([(1,)], [(1, "a"), (2, "b")])


@pytest.mark.hives("3.1")
def test_a_copy_renamed_into_another_database_keeps_its_files(rig):
    publish_versions(rig, 1)
    rig.sql(f"CREATE DATABASE {rig.db}_archive", f"ALTER TABLE t RENAME TO {rig.db}_archive.t")
    publish_versions(rig, 2)
    assert (clean(rig).removed, rig.rows(f"{rig.db}_archive.t", "id")) == ({}, [(1,), (1,)])


def test_a_table_that_cannot_be_looked_up_stops_it_and_a_dry_run_writes_nothing(rig, monkeypatch):
    publish_versions(rig, 1, 2, 3)
    rig.sql("CREATE TABLE t__bq2hive_new (id int)", "CREATE TABLE hidden (id int)")
    files, real_run, sent = rig.files(), Hive._run, []

    def run(self, sql, *arguments, **options):
        sent.append(sql)
        if "`hidden`" in sql and refusing:
            raise Failed("An injected failure.", reason="permission_denied")
        return real_run(self, sql, *arguments, **options)

    monkeypatch.setattr(Hive, "_run", run)
    refusing = False
    assert len(clean(rig, dry_run=True).removed) == 1
    assert not [sql for sql in sent if not re.match("SHOW|DESCRIBE|SET|EXPLAIN", sql)]
    refusing = True
    outcome = clean(rig)
    assert (outcome.status, outcome.removed, rig.files()) == (
        "failed",
        {},
        files,
    ) and f"{rig.db}.hidden" in outcome.error


@pytest.mark.hives("3.1")
def test_a_load_that_another_metastore_published_stays(rig, sandboxes):
    """The other site was copied from this one, and shares its warehouse and its state folder."""
    other = type(rig)(sandboxes("2.3"), "2.3", rig.db, rig.folder)
    site = {"hive": other.settings["hive"]}
    try:
        publish_versions(rig, 1)
        publish_versions(rig, 2, 3, 4, site=site)
        outcome = clean(rig, **site)
        assert len(outcome.removed) == 1 and "Left 1 load that another metastore" in outcome.notes[0]
        assert clean(rig).removed == {}
        assert (rig.rows("t", "id"), other.rows("t", "id")) == ([(1,), (1,)], [(4,), (4,)])
    finally:
        other.drop_databases()


def test_cleanup_rollback_and_report_need_no_google_login(rig):
    for version in (1, 2, 3):
        rig.load("e_20240101", "id INT64", ids(version))
        rig.publish()
    (rig.folder / "token").write_text("revoked")
    site, manifest = {"google": {"access_token_file": str(rig.folder / "token")}}, rig.manifest()
    assert len(rig.cli_json("cleanup", manifest, "--yes", site=site)[1]["e"]["removed"]) == 1
    assert (rig.cli("rollback", manifest, "--all", site=site).returncode, rig.rows("e", "id")) == (0, [(2,)])
    code, tables = rig.cli_json("report", manifest, "--out", rig.folder / "report.html", site=site)
    assert (code, tables["e"]["rows"]) == (0, 1) and "not compared with BigQuery" in tables["e"]["why"]


@pytest.mark.hives("3.1")
def test_what_a_login_script_prints_is_never_taken_for_a_file(rig, monkeypatch):
    precious = f"/data/{rig.db}_other"
    rig.hadoop("fs", "-mkdir", precious)
    real_command = Shell.command
    noise = f"printf '%s\\t12G\\n' {precious}; printf 'no line break'"
    monkeypatch.setattr(Shell, "command", lambda self, script: f"{noise}; {real_command(self, script)}")
    rig.load("t", "id INT64", ids(1))
    rig.publish()
    assert rig.hadoop("fs", "-ls", "-d", precious) and rig.rows("t") == [(1,)]
