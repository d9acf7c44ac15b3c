"""Spark and Trino show what Hive shows, or the run has named the reader and the column."""

import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bq2hive.core.values.encodings import ENCODINGS
from bq2hive.core.values.readers import Readers
from bq2hive.sandbox import lifecycle, processes, readers

import hard_values
import warm_shell
from expected import assert_hive_holds
from other_readers import misread_kinds, named_in, wrong_columns
from rig import Rig, by_day, ids

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]
LOS_ANGELES = "America/Los_Angeles"
SITES = [
    pytest.param((hive, zone), id=f"{hive}-{zone}", marks=[pytest.mark.long] * ((hive, zone) != ("3.1", LOS_ANGELES)))
    for zone in (LOS_ANGELES, "Europe/Berlin", "UTC")
    for hive in ("3.1", "4.0")
]
NOON = "2024-01-15 12:00:00"


@pytest.fixture(scope="module", params=SITES)
def cluster(request, sandboxes, tmp_path_factory):
    hive, zone = request.param
    if zone == LOS_ANGELES:
        yield sandboxes(hive)
        return
    lifecycle.up(root := tmp_path_factory.mktemp("zoned"), hive, zone)
    warm_shell.install(root)
    yield root
    lifecycle.down(root)


@pytest.fixture
def zoned(cluster, tmp_path):
    made = Rig(cluster, processes.started_with(cluster)[0], f"readers{abs(hash(tmp_path))}", tmp_path)
    yield made
    made.drop_databases()


def assert_only_the_named_are_wrong(rig, outcome, fields, rows, as_text=()):
    table = outcome.target.partition(".")[2]
    assert wrong_columns(rig, table, fields, rows, as_text) == named_in(outcome.warnings), outcome.encoding


def test_the_profiles_are_what_the_real_engines_do(zoned):
    hive, zone = processes.started_with(zoned.root)
    zoned.load("t", "id INT64", ids(1))
    zoned.publish()
    found = misread_kinds(zoned, zone)
    for reader in ("spark", "trino"):
        for name, encoding in ENCODINGS.items():
            misreadings = Readers((reader,), zone, int(hive[0])).misreadings(encoding)
            # What Hive itself misreads is never published.
            expected = {kind for one in misreadings for kind in one.kinds} - found["hive", name]
            assert found[reader, name] - found["hive", name] == expected, (reader, name)


def test_the_hard_values(zoned):
    fields, rows = hard_values.table()
    zoned.load("everything", fields, rows)
    assert_only_the_named_are_wrong(zoned, zoned.publish("everything"), fields, rows)
    fields, rows = hard_values.table(without=("lost_day", "eve", "early"))
    zoned.load("old_dates", fields, rows)
    outcome = zoned.publish("old_dates")
    assert_only_the_named_are_wrong(zoned, outcome, fields, rows)
    assert not any("every timestamp" in line for line in outcome.warnings), outcome.warnings


def test_after_an_append_a_merge_an_import_and_an_added_column(zoned):
    columns = "id INT64, d DATE, seen TIMESTAMP, visits ARRAY<STRUCT<began DATETIME, n INT64>>"
    entries = [{"source": "appended", "mode": "append"}, {"source": "merged", "mode": "merge", "keys": ["id"]}, "added"]
    rows = ids(1, d="2024-01-01", seen=NOON, visits=[{"began": "2024-07-01 08:00:00.123456", "n": 1}])
    later = [*ids(2, d="2024-01-02", seen="2024-07-01 08:00:00", visits=[], left=NOON)]
    for fields, loaded in ((columns, rows), (f"{columns}, `left` TIMESTAMP", rows + later)):
        for name in ("appended", "merged", "added"):
            zoned.load(name, fields, loaded, **by_day("d"))
        outcomes = zoned.run(*entries)
    fields = hard_values.parse_fields(fields)
    for name, outcome in outcomes.items():
        assert (outcome.status, outcome.warnings) == ("published", []), outcome.error
        assert wrong_columns(zoned, name, fields, rows + later) == set()
    for number in (1, 2):
        pq.write_table(
            pa.table({"id": [number], "seen": pa.array([NOON]).cast(pa.timestamp("us"))}), zoned.folder / "f"
        )
        zoned.upload(f"2024-01-01/{number}.parquet", (zoned.folder / "f").read_bytes())
        assert zoned.imported()["status"] == "published"
    assert wrong_columns(zoned, "t", hard_values.parse_fields("id INT64, seen DATETIME"), ids(1, 2, seen=NOON)) == set()


@pytest.mark.hives("3.1")
def test_a_format_that_the_user_set_is_named_with_a_setting_that_mends_it(rig):
    rig.load("t", "id INT64, seen TIMESTAMP", ids(1, seen=NOON))
    told = [rig.plan(format="parquet")["t"], rig.publish(format="parquet"), rig.run(format="parquet")["t"]]
    assert all(named_in(outcome.warnings) == {("spark", "seen"), ("trino", "seen")} for outcome in told)
    rig.cli("report", rig.manifest(format="parquet"), "--out", rig.folder / "report.html")
    assert "spark.sql.session.timeZone=UTC" in (rig.folder / "report.html").read_text()
    shown = rig.cli("sandbox", "sql", rig.root, f"SELECT seen FROM {rig.db}.t", "--reader", "spark", site=False).stdout
    assert shown == "2024-01-15 04:00:00\n"


@pytest.mark.hives("3.1")
def test_a_table_that_was_published_for_hive_alone_is_rewritten_with_its_kept_rows(rig):
    columns, rows = "id INT64, d DATE, seen TIMESTAMP", [*ids(1, d="2024-01-01", seen=NOON), *ids(2, d="2024-01-02")]
    for loaded in (rows, rows[1:]):
        rig.load("t", columns, loaded, **by_day("d"))
        rig.publish(missing="keep", site={"readers": ["hive"]})
    files, manifest = rig.published_files("t"), rig.manifest(missing="keep")
    assert rig.run(missing="keep")["t"].status == "unchanged" and rig.published_files("t") == files
    for command in ("plan", "status"):
        told = rig.cli(command, manifest).stdout
        assert "Spark shows wrong values in seen: every timestamp" in told
    command = shlex.split(told.split("`")[1].replace("MANIFEST", str(manifest)))
    assert rig.cli_json(*command[1:])[1]["t"]["encoding"] == "parquet-by-hive"
    assert wrong_columns(rig, "t", hard_values.parse_fields(columns), rows) == set()
    rows += ids(3, d="2024-01-03", seen=NOON)
    rig.load("t", columns, rows[1:], **by_day("d"))
    assert (rig.publish(missing="keep").warnings, rig.verify(missing="keep")["t"].status) == ([], "verified")
    assert wrong_columns(rig, "t", hard_values.parse_fields(columns), rows) == set()
    rig.load("whole", columns, rows)
    rig.publish("whole", format="parquet")
    assert rig.cli("rewrite", rig.manifest("whole", format="parquet")).returncode == 0
    rig.load("whole", columns, rows[1:])
    assert rig.publish("whole", format="parquet").encoding == "parquet-by-hive"
    assert_hive_holds(rig, "t", hard_values.parse_fields(columns), rows)


@pytest.mark.hives("3.1")
def test_parquet_of_ours_and_of_hive_never_share_a_table_outside_utc(rig):
    for number, day in ((1, "2024-01-01"), (2, "2024-01-02"), (3, "2024-01-02")):
        pq.write_table(pa.table({"id": [number], "seen": pa.array([NOON]).cast(pa.timestamp("us"))}), rig.folder / "f")
        rig.upload(f"{day}/{number}.parquet", (rig.folder / "f").read_bytes())
        assert rig.imported("--format", "parquet")["status"] == "published"
    assert readers.query(rig.root, "spark", f"SELECT DISTINCT seen FROM {rig.db}.t") == [(NOON,)]
    assert len(rig.rows("t")) == 3


@pytest.mark.hives("3.1")
def test_with_impala_a_new_column_never_takes_the_place_of_a_key(rig):
    rig.site_changes = {"readers": ["hive", "impala"]}
    rig.load("t", "id INT64, d DATE, country STRING", ids(1, d="2024-01-01", country="DE"), **by_day("d"))
    notes = rig.publish(partition_by=["d", "country"]).notes
    assert notes[-1].endswith(f"INVALIDATE METADATA {rig.db}.t")
    rig.load("t", "id INT64, d DATE, country STRING, note STRING", ids(1, d="2024-01-01", country="DE"), **by_day("d"))
    assert rig.publish(partition_by=["d", "country"]).action == "reload"
    rig.hadoop("fs", "-get", *rig.published_files("t"), rig.folder / "file")
    footer = pq.read_metadata(rig.folder / "file")
    assert (footer.format_version, footer.schema.names[:2]) == ("1.0", ["id", "note"])
