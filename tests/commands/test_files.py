"""`import`, `register` and `recover-partitions`."""

import io
import re
from datetime import UTC, date, datetime, time
from decimal import Decimal

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc

from bq2hive.commands.importing import Import, import_files
from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import load_yaml
from bq2hive.core.model.names import Target
from bq2hive.core.values.arrow_fields import fields_from_arrow
from bq2hive.steps.extract.exports import Export
from bq2hive.steps.extract.opening import open_file

from rig import by_day, ids

_LOGICAL = {
    "num": {"type": "bytes", "logicalType": "decimal", "precision": 38, "scale": 9},
    "big": {"type": "bytes", "logicalType": "decimal", "precision": 77, "scale": 38},
    "day": {"type": "int", "logicalType": "date"},
    "ts": {"type": "long", "logicalType": "timestamp-micros"},
    "tod": {"type": "long", "logicalType": "time-micros"},
    "dt": {"type": "string", "logicalType": "datetime"},
}
_HIT = {"type": "record", "name": "hit", "fields": [{"name": "pagePath", "type": ["null", "string"]}]}
AVRO = {
    "type": "record",
    "name": "Root",
    "fields": [
        {"name": "id", "type": "long"},
        *({"name": name, "type": ["null", kind]} for name, kind in _LOGICAL.items()),
        {"name": "hits", "type": {"type": "array", "items": _HIT}},
    ],
}
VALUES = {
    "num": Decimal("-12345678901234567890.123456789"),
    "big": Decimal("1e-38"),
    "day": date(1, 1, 1),
    "ts": datetime(9999, 12, 31, 1, 2, 3, 4, UTC),
    "tod": time(1, 2, 3, 500_000),
    "dt": "2024-03-01T10:20:30.123456",
    "hits": [{"pagePath": "/a"}, {"pagePath": None}],
}


def avro(*numbers, codec="deflate"):
    data = io.BytesIO()
    fastavro.writer(data, AVRO, [{"id": n} | (VALUES if n == 1 else {"hits": []}) for n in numbers], codec=codec)
    return data.getvalue()


@pytest.mark.hives("3.1")
def test_avro_imported_twice_gives_each_row_once(rig):
    rig.upload("20240101/part-0.avro", avro(1, 2))
    rig.upload("20240101/_SUCCESS", b"done")
    rig.upload("20240102/part-0", avro(3, codec="snappy"))
    assert re.findall(r"`shard_date`='(.*?)'", "".join(rig.imported("--dry-run")["ddl"])) == [
        "2024-01-01",
        "2024-01-02",
    ]
    assert [rig.imported()["status"] for _ in range(2)] == ["published", "unchanged"]
    assert rig.sql("SELECT num, big, `day`, ts, tod, dt, hits[0].pagepath, size(hits) FROM t WHERE id = 1") == [
        (
            VALUES["num"],
            f"{VALUES['big']:f}",
            "0001-01-01",
            VALUES["ts"].replace(tzinfo=None),
            "01:02:03.500",
            datetime.fromisoformat(VALUES["dt"]),
            "/a",
            2,
        )
    ]
    rig.upload("20240103/part-0.avro", avro(4))
    assert rig.imported()["rows_read"] == 1
    rig.upload("20240102/late.avro", avro(3, 5))
    assert rig.imported()["rows_read"] == 2
    assert rig.rows("t", "id, day(shard_date)") == [(1, 1), (2, 1), (3, 2), (3, 2), (4, 3), (5, 2)]
    rig.upload("20240102/late.avro", avro(6))
    assert rig.imported()["reason"] == "needs_force"


def test_a_copy_of_an_imported_file_doubles_no_row_and_an_import_can_be_undone(rig):
    full, empty = avro(1), avro()
    for name, content in (("20240101/a.avro", full), ("20240101/empty.avro", empty)):
        rig.upload(name, content)
    assert rig.imported()["status"] == "published"
    for name, content in (("20240102/a.avro", full), ("20240101/empty2.avro", empty)):
        rig.upload(name, content)
    assert rig.imported()["status"] == "published"
    rig.upload("moved/20240101/a.avro", full)
    assert "would be doubled" in rig.imported()["error"]
    assert "Leave out --day-column" in rig.imported("--day-column", "ts")["error"]
    assert rig.rows("t", "id, day(shard_date)") == [(1, 1), (1, 2)]
    assert rig.cli("rollback", rig.manifest("t"), "--table", "t").returncode == 0
    assert rig.rows("t", "id, day(shard_date)") == [(1, 1)]


def test_parquet_and_orc_by_a_column_and_a_damaged_file(rig):
    rows = pa.table({"Id": pa.array([1, 2], pa.int32()), "d": [date(2024, 1, 1), date(2024, 1, 2)]})
    for name, write in (("a.parquet", pq.write_table), ("b.orc", orc.write_table)):
        write(rows, data := io.BytesIO())
        rig.upload(name, data.getvalue())
        assert rig.imported("--day-column", "d")["status"] == "published"
    expected = [(1, "2024-01-01")] * 2 + [(2, "2024-01-02")] * 2
    assert rig.rows("t") == expected
    rig.upload("c.parquet", b"PAR1 and then nothing")
    assert rig.imported("--day-column", "d")["reason"] == "bad_file" and rig.rows("t") == expected


def upload_parquet(rig, name, **columns):
    pq.write_table(pa.table(columns), data := io.BytesIO())
    rig.upload(name, data.getvalue())


@pytest.mark.hives("3.1")
def test_an_array_that_starts_with_null_is_the_same_in_a_job(rig):
    upload_parquet(rig, "20240101/x.parquet", id=[1, 2, 3], a=[[1, 2, 3], [None, 1], [4]])
    assert rig.imported()["status"] == "published"
    assert rig.sql("SELECT id, a FROM t ORDER BY id") == [(1, "[1,2,3]"), (2, "[null,1]"), (3, "[4]")]


@pytest.mark.parametrize("row", [0, 5])
def test_a_time_in_the_wrong_unit_is_refused(rig, row):
    times = [1_705_000_000 * 10**6] * 6
    times[row] *= 1000
    upload_parquet(rig, "20240101/x.parquet", seen=pa.array(times, pa.timestamp("us")))
    table = rig.imported()
    assert table["reason"] == "bad_file" and "column seen" in table["error"]


@pytest.mark.parametrize(
    ("path", "day"),
    [
        ("events_20240115000000000000.parquet", date(2024, 1, 15)),
        ("t$2024011510/000000000000.parquet", date(2024, 1, 15)),
        ("20240101/part-2024011510.avro", date(2024, 1, 1)),
        ("x-000000000000.parquet", None),
    ],
)
def test_the_day_in_a_path(path, day):
    assert Export(path, 1, "").day == day


@pytest.mark.parametrize("day", ["dt=2024-01-15", "year=2024/month=01/day=15"])
def test_the_values_of_other_folders_become_columns(rig, day):
    for country in ("a%2Fb", "DE", "__HIVE_DEFAULT_PARTITION__"):
        upload_parquet(rig, f"{day}/hour=07/country={country}/part-0.parquet", id=[1])
    rig.upload(f"{day}/.part-0.parquet.crc", b"crc")
    rig.upload(f"{day}/empty.parquet", b"")
    for unfinished in ("_temporary/0", ".spark-staging-1"):
        upload_parquet(rig, f"{unfinished}/{day}/part-9.parquet", id=[9])
    assert rig.imported()["status"] == "published"
    assert rig.rows("t") == [(1, "07", country, "2024-01-15") for country in ("DE", "a/b", None)]


def test_files_with_no_day_make_an_unpartitioned_table_of_any_plain_type(rig):
    for number, unit in ((1, "s"), (2, "ns")):
        half, fixed = pa.array([number + 0.5], pa.float16()), pa.array([b"ab"], pa.binary(2))
        upload_parquet(
            rig, f"x-00000000000{number}.parquet", half=half, fixed=fixed, d=pa.array([3], pa.duration(unit))
        )
        assert rig.imported()["rows"] == number
    assert rig.rows("t") == [(1.5, b"ab", 3), (2.5, b"ab", Decimal("3e-9"))]


def test_the_remedy_of_a_refused_import_is_one_of_its_options(rig):
    upload_parquet(rig, "20240101/x.parquet", n=[1])
    upload_parquet(rig, "20240102/x.parquet", n=["one"])
    upload_parquet(rig, "20240103/x.parquet", ns=pa.array([1_705_000_000_123_456_789], pa.timestamp("ns")))
    upload_parquet(rig, "20240104/x.parquet", m=pa.array([[("a", 1), ("a", 2)]], pa.map_(pa.string(), pa.int64())))
    options = []
    while (table := rig.imported(*options))["status"] == "refused":
        options += re.search(r"`(--as-text .*)`", table["error"])[1].split()
    assert rig.sql("SELECT n, ns, m FROM t ORDER BY shard_date") == [
        ("1", None, None),
        ("one", None, None),
        (None, "2024-01-11 19:06:40.123456789", None),
        (None, None, '[{"key":"a","value":1},{"key":"a","value":2}]'),
    ]
    upload_parquet(rig, "20240105/x.parquet", ns=pa.array([1], pa.timestamp("ns")))
    assert rig.imported()["rows"] == 5


def test_no_digit_of_an_int96_time_is_dropped_and_no_column_hides_another():
    def opened(rows):
        pq.write_table(rows, data := io.BytesIO(), use_deprecated_int96_timestamps=True, store_schema=False)
        return open_file(io.BytesIO(data.getvalue()))

    for times in (pa.array([[1_705_000_000_123_456_789, -1]], pa.list_(pa.timestamp("ns"))), [datetime(9999, 1, 1)]):
        (batch,) = opened(rows := pa.table({"t": times})).plain_batches()
        assert pa.table(batch).equals(rows)
    with pytest.raises(ValueError, match="two columns named ID"):
        fields_from_arrow(opened(pa.table({"id": [1], "ID": [2]})).schema)


@pytest.mark.hives("2.3", "3.1", "4.0")
@pytest.mark.long("3.1", "4.0")
def test_maps_and_lists_of_lists_join_a_day_that_has_rows(rig):
    """Hive writes such a day again, and digests prove what it wrote."""
    for n in (1, 2):
        maps = pa.array([[("z", [n]), ("é", []), ("a", None)], None], pa.map_(pa.string(), pa.list_(pa.int64())))
        upload_parquet(rig, f"20240101/{n}.parquet", id=[n, -n], m=maps, grid=[[[n, 2], [3]], [[4]]])
        table = rig.imported()
        assert table["status"] == "published", table["error"]
    assert rig.rows("t", "id, size(m), m['z'], grid") == [
        (-1, -1, None, "[[4]]"),
        (-2, -1, None, "[[4]]"),
        (1, 3, "[1]", "[[1,2],[3]]"),
        (2, 3, "[2]", "[[2,2],[3]]"),
    ]


@pytest.mark.hives("3.1")
def test_a_column_whose_values_end_within_a_file_can_be_counted(rig, monkeypatch):
    """Each input file becomes a row group, and the second has no value for the first one's dictionary."""
    monkeypatch.setattr("bq2hive.steps.extract.write.CHUNK_BYTES", 1)
    monkeypatch.setattr("bq2hive.steps.extract.filesink._DIRECT_BYTES", 1)
    for name, value in (("a", 1.5), ("b", None)):
        upload_parquet(rig, f"{name}.parquet", x=pa.array([value] * 50, pa.float64()))
    site = load_yaml(rig.site(tuning={"workers": 1}), Site)
    import_files(Import(f"gs://staging/exports/{rig.db}", Target(rig.db, "t")), site, False).raise_for_failures()
    assert rig.sql("SELECT count(x), count(*) FROM t") == [(50, 100)]


def put(rig, files, **options):
    for name, rows in files.items():
        path = rig.folder / "theirs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (orc.write_table if name.endswith("orc") else pq.write_table)(pa.table(rows), path, **options)
    folder = f"{rig.settings['warehouse']}/{rig.db}_theirs"
    rig.hadoop("fs", "-mkdir", "-p", folder)
    rig.hadoop("fs", "-put", "-f", *(rig.folder / "theirs").iterdir(), folder)
    return folder


@pytest.mark.hives("spark", "3.1")
@pytest.mark.long("3.1")
def test_register_then_recover(rig):
    folder = put(
        rig,
        {
            "d=2024-01-01/n=1/k=a%2Fb/x.parquet": {"Id": [1]},
            "d=2024-01-02/n=2/k=07/x.parquet": {"Id": [2]},
            "backup/x.parquet": {"Id": [9]},
        },
    )
    target = ("--target", f"{rig.db}.t")
    assert "`n` bigint" in rig.cli("register", folder, *target, "--dry-run").stdout
    table = rig.cli_json("register", folder, *target)[1]["t"]
    assert (table["status"], table["rows"]) == ("published", 2) and "Left out backup" in table["notes"][0]
    assert rig.rows("t") == [(1, "2024-01-01", 1, "a/b"), (2, "2024-01-02", 2, "07")]
    put(rig, {"d=2024-01-03/n=3/k=c/x.parquet": {"Id": [3]}, "d=soon/n=1/k=c/x.parquet": {"Id": [8]}})
    rig.hadoop("fs", "-rm", "-r", f"{folder}/d=2024-01-02")
    done = rig.cli("recover-partitions", f"{rig.db}.t")
    assert done.returncode == 0 and "1 partition added, 0 dropped" in done.stdout and "d=soon" in done.stdout
    assert "0 partitions added, 1 dropped" in rig.cli("recover-partitions", f"{rig.db}.t", "--drop-missing").stdout
    assert rig.rows("t", "id") == [(1,), (3,)]
    rig.sql("DROP TABLE t")
    assert "x.parquet" in rig.hadoop("fs", "-ls", "-R", folder)


@pytest.mark.hives("3.1")
@pytest.mark.parametrize(
    ("name", "rows", "options", "words"),
    [
        (
            "x.parquet",
            {"ts": [datetime(2024, 1, 1)]},
            {"use_deprecated_int96_timestamps": True},
            "would move to the zone",
        ),
        ("x.orc", {"s": [{"timeOnSite": 7}]}, {}, "s.timeOnSite is not in lower case"),
        ("x.parquet", {"id": [1]}, {"compression": "zstd"}, "x.parquet: it is compressed with zstd"),
        ("x.parquet", {"a": [[1, 2], None, [4]]}, {}, "a holds a NULL array"),
        ("x.parquet", {"x": pa.nulls(3, pa.float64())}, {}, "x has a dictionary with no value in it"),
        ("x.parquet", {"a": [[1, 2, 3], [None, 1], [4]]}, {}, "a holds a NULL inside an array"),
    ],
)
def test_register_refuses_what_this_hive_would_misread(rig, name, rows, options, words):
    table = rig.cli_json("register", put(rig, {name: rows}, **options), "--target", f"{rig.db}.t")[1]["t"]
    assert table["status"] == "refused" and words in table["error"] and rig.tables() == []


def test_register_names_an_empty_file(rig):
    (rig.folder / "theirs/d=2").mkdir(parents=True)
    (rig.folder / "theirs/d=2/none.parquet").touch()
    table = rig.cli_json("register", put(rig, {"d=1/x.parquet": {"id": [1]}}), "--target", f"{rig.db}.t")[1]["t"]
    assert table["reason"] == "bad_file" and "d=2/none.parquet is empty" in table["error"]


def test_recovering_our_own_table_revives_no_old_load(rig):
    rig.load("flat", "id INT64", ids(1))
    for rows in (ids(1, d="2024-01-01") + ids(2, d="2024-01-02"), ids(3, d="2024-01-02")):
        rig.load("t", "id INT64, d DATE", rows, **by_day("d"))
        rig.run(missing="drop")
    rig.sql("ALTER TABLE t DROP PARTITION (d='2024-01-02')")
    assert rig.cli("recover-partitions", f"{rig.db}.t").returncode == 0
    assert rig.rows("t") == [(3, "2024-01-02")]
    assert "has no partitions" in rig.cli("recover-partitions", f"{rig.db}.flat").stdout
