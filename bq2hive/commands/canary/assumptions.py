"""What bq2hive assumes about Google, each with a trial that raises if it is false."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any, NamedTuple

from bq2hive.commands.canary.tables import CouldNotSetUp, Row, Tables
from bq2hive.core.errors import Failed
from bq2hive.core.model.schema import TableName
from bq2hive.core.sql import googlesql
from bq2hive.steps.survey import survey

_ID = {"name": "id", "type": "INT64"}
_LOWEST_BIGNUMERIC = "-578960446186580977117854925043439539266.34992332820282019728792003956564819968"


class Broken(Failed):
    pass


class Sample(NamedTuple):
    """A column, its values as they are loaded, and as they must be staged."""

    field: Row
    loaded: Sequence[Any]
    staged: Sequence[Any]


def _sample(
    name: str, kind: str, loaded: Sequence[Any], parse: Callable[[Any], Any] = lambda v: v, **more: Any
) -> Sample:
    return Sample({"name": name, "type": kind, **more}, loaded, list(map(parse, loaded)))


def _in_utc(text: str) -> datetime:
    return datetime.fromisoformat(text).replace(tzinfo=None)


_FOR_EVERY_READER = (
    _sample("flag", "BOOL", [True, False]),
    _sample("big", "INT64", [str(-(2**63)), str(2**63 - 1)], int),
    _sample("real", "FLOAT64", ["NaN", "-Infinity", "5e-324", "1.7976931348623157e308", "0.1"], float),
    _sample("num", "NUMERIC", ["-99999999999999999999999999999.999999999", "0.000000001"], Decimal),
    _sample("words", "STRING", ["", "é日本😀", "a\nb\x01", "\\N"]),
    Sample({"name": "blob", "type": "BYTES"}, ["AP8K", ""], [b"\x00\xff\n", b""]),
    _sample("day", "DATE", ["0001-01-01", "1582-10-10", "9999-12-31"], date.fromisoformat),
    _sample("clock", "DATETIME", ["0001-01-01 00:00:00", "9999-12-31 23:59:59.999999"], datetime.fromisoformat),
    _sample("moment", "TIMESTAMP", ["2024-03-10 02:30:00+00:00", "1969-12-31 23:59:59.5+00:00"], _in_utc),
    _sample("tod", "TIME", ["00:00:00", "23:59:59.999999"]),
    Sample({"name": "doc", "type": "JSON"}, [{"a": [1, None, "x"]}], ['{"a":[1,null,"x"]}']),
    _sample("place", "GEOGRAPHY", ["POINT(1 2)"]),
    _sample("tags", "STRING", [[], [""], ["a", "b"]], mode="REPEATED"),
    _sample("pairs", "RECORD", [[{"id": 1}, {"id": None}], []], mode="REPEATED", fields=[_ID]),
)
# Spark's connector cannot read these, so they are in a table of their own.
_FOR_THE_ARROW_READER = (
    _sample("huge", "BIGNUMERIC", [_LOWEST_BIGNUMERIC, "0." + "0" * 37 + "1"]),
    _sample("ancient", "TIMESTAMP", ["0001-01-01 00:00:00+00:00"], _in_utc),
    Sample(
        {"name": "stay", "type": "RANGE", "rangeElementType": {"type": "DATE"}},
        [{"start": "2024-01-01"}],
        [{"start": date(2024, 1, 1), "end": None}],
    ),
)
_AROUND_MIDNIGHT = ["2024-01-01 23:30:00+00:00", "2024-01-02 00:30:00+00:00", "2024-01-02 23:30:00+00:00"]


def values(tables: Tables) -> None:
    _round_trip(tables, _FOR_EVERY_READER)
    _round_trip(tables, _FOR_THE_ARROW_READER)


def digests(tables: Tables) -> None:
    samples = [sample for sample in _FOR_EVERY_READER if sample.field["type"] not in ("JSON", "GEOGRAPHY")]
    samples.append(_sample("vast", "BIGNUMERIC", [_LOWEST_BIGNUMERIC, "0.5"]))
    by_query, downloaded = tables.digests(_create(tables, samples))
    if by_query != downloaded:
        raise Broken("They differ from those of the downloaded rows, so `verify` pays for a download as well.")


def column_names(tables: Tables) -> None:
    _round_trip(tables, [_sample("name-列 1", "STRING", ["x"])])


def interval(tables: Tables) -> None:
    _round_trip(tables, [_sample("span", "INTERVAL", ["10000-0 3660000 87840000:0:0", "-0-1 -2 -3:4:5.000006"])])


def picoseconds(tables: Tables) -> None:
    text = "2024-01-01 00:00:00.123456789012+00"
    try:
        _round_trip(tables, [_sample("pico", "TIMESTAMP", [text], timestampPrecision="12")])
    except CouldNotSetUp as error:
        if error.reason != "google_rejected":
            raise
        raise CouldNotSetUp(f"Not every project can make such a column. {error.cause}", reason="") from error


def row_count(tables: Tables) -> None:
    if (rows := tables.bigquery.table(tables.create([_ID], _numbered(3))).rows) != 3:
        raise Broken(f"After a load of 3 rows, numRows is {rows}.")


def partition_list(tables: Tables) -> None:
    table = tables.bigquery.table(_partitioned(tables))
    listed = {key: rows for key, rows, *_ in survey.list_partitions(tables.bigquery, [table])[table.name.table] if rows}
    if listed != {"20240101": 1, "20240102": 2}:
        raise Broken(f"INFORMATION_SCHEMA.PARTITIONS shows {listed} for days of 1 and 2 rows.")


def time_filter(tables: Tables) -> None:
    _require_ids(tables.read(_partitioned(tables), only=["20240102"]), [1, 2])


def hash_filter(tables: Tables) -> None:
    _require_ids(tables.read(tables.create([_ID], _numbered(20)), slices=2), range(20))


def snapshot_time(tables: Tables) -> None:
    name = tables.create([_ID], _numbered(2))
    before = tables.now_ms(name)
    tables.load(name, [{"id": 2}])
    _require_ids(tables.read(name, before), [0, 1])


def stream_offset(tables: Tables) -> None:
    api = tables.resources.systems.read_api
    session = api.open(tables.create([_ID], _numbered(5)), ["id"], "", None, 1)
    whole, rest = (
        [number for batch in api.batches(session, session.streams[0], offset) for number in batch[0].to_pylist()]
        for offset in (0, 2)
    )
    if rest != whole[2:]:
        raise Broken(f"From offset 2, a stream of {len(whole)} rows sent {len(rest)}, or other ones.")


def streaming_buffer(tables: Tables) -> None:
    name = tables.create([_ID], _numbered(2))
    tables.stream(name, [{"id": 2}])
    _require_ids(tables.read(name), [0, 1, 2])


def view(tables: Tables) -> None:
    query = f"SELECT id, id * 2 AS doubled FROM {googlesql.table_name(tables.create([_ID], _numbered(3)))}"
    name = tables.create([_ID, {"name": "doubled", "type": "INT64"}], view={"query": query, "useLegacySql": False})
    _require_same(tables.read(name), [{"id": number, "doubled": number * 2} for number in range(3)])


def bytes_cap(tables: Tables) -> None:
    from google.cloud.bigquery import QueryJobConfig

    sql = f"SELECT SUM(id) AS total FROM {googlesql.table_name(tables.create([_ID], _numbered(3)))}"
    config = QueryJobConfig(maximum_bytes_billed=1, use_query_cache=False)
    try:
        tables.bigquery.with_client("A query", "bigquery.jobs.create", lambda c: c.query(sql, config).result())
    except Failed as error:
        if error.reason == "query_too_costly":
            return
        raise
    raise Broken("A query ran in spite of a cap of one byte.")


TRIALS: dict[Callable[[Tables], None], str] = {
    values: "every type's hard values arrive exactly",
    digests: "a query takes the same digests as a download",
    column_names: "a column with an unusual name is sent under that name",
    interval: "a query gives an INTERVAL's exact text",
    picoseconds: "a query gives a picosecond TIMESTAMP's exact text",
    row_count: "a table's row count is current after a load",
    partition_list: "the list of partitions is current after a load, and in UTC",
    time_filter: "the Read API's filter takes a time with its zone",
    hash_filter: "the Read API can slice a table by a hash",
    snapshot_time: "a table is read as of the snapshot time",
    stream_offset: "a stream resumes at its offset",
    streaming_buffer: "streamed rows are noticed and read",
    view: "a view's result can be read",
    bytes_cap: "a query over its cap fails, with the reason that bq2hive knows",
}
BEYOND_THE_CANARY = {
    "row_policies": "it would take the right to make a row policy. A filtered table is read by a query.",
    "linked_datasets": "it would take a subscription. A table that refuses time travel is read without it.",
    "external_tables": "it would take a connection. Row policies are listed only for stored and BigLake tables.",
}


def _numbered(count: int) -> list[Row]:
    return [{"id": number} for number in range(count)]


def _partitioned(tables: Tables) -> TableName:
    rows = [{"id": number, "moment": text} for number, text in enumerate(_AROUND_MIDNIGHT)]
    fields = [_ID, {"name": "moment", "type": "TIMESTAMP"}]
    return tables.create(fields, rows, timePartitioning={"type": "DAY", "field": "moment"})


def _round_trip(tables: Tables, samples: Sequence[Sample]) -> None:
    _require_same(tables.read(_create(tables, samples)), _rows(samples, lambda sample: sample.staged))


def _create(tables: Tables, samples: Sequence[Sample]) -> TableName:
    return tables.create([_ID, *(sample.field for sample in samples)], _rows(samples, lambda sample: sample.loaded))


def _rows(samples: Sequence[Sample], side: Callable[[Sample], Sequence[Any]]) -> list[Row]:
    numbers = range(max(len(sample.loaded) for sample in samples))
    return [{"id": n} | {s.field["name"]: side(s)[n % len(s.loaded)] for s in samples} for n in numbers]


def _require_ids(readings: Sequence[Sequence[Row]], ids: Sequence[int]) -> None:
    _require_same([[{"id": row["id"]} for row in rows] for rows in readings], [{"id": number} for number in ids])


def _require_same(readings: Sequence[Sequence[Row]], expected: Sequence[Row]) -> None:
    for rows in readings:
        if len(rows) != len(expected):
            raise Broken(f"{len(rows)} rows arrived, not {len(expected)}.")
        for found, wanted in zip(rows, expected, strict=True):
            for name, value in wanted.items():
                both_nan = value != value and found[name] != found[name]
                if found[name] != value and not both_nan:
                    raise Broken(f"In the column {name}, {value!r} arrived as {found[name]!r}.")
