"""ZetaSQL, Google's own analyser, takes every kind of query and filter that we send, and says what each means."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from bq2hive.core.config.manifest import Entry
from bq2hive.core.model.schema import Partitioning, SourceTable, TableName
from bq2hive.core.plan.layout import build_layout
from bq2hive.core.sql import googlesql
from bq2hive.core.values.hazards import CLOCK_GAP, PLACES, TIME_SPANS, Hazard, in_table
from bq2hive.sandbox import toolchain
from bq2hive.sandbox.loading import parse_fields

pytestmark = pytest.mark.cluster
COLUMNS = (
    "id INT64, d DATE, ts TIMESTAMP, dt DATETIME, `a b` STRING, status STRUCT<code INT64>, "
    "waits ARRAY<STRUCT<wait INTERVAL, at_ TIMESTAMP>>"
)
TABLE = SourceTable.from_api(TableName("p", "d", "status"), parse_fields(COLUMNS))
TIMES = [
    "2024-01-01 23:30:00",
    "2024-01-02 00:30:00",
    "2024-01-02 10:00:00",
    "2024-03-10 02:30:00",
    "1959-12-31 23:00:00",
]
ROWS = " UNION ALL ".join(
    f"SELECT {n} AS id, DATE '{t[:10]}' AS d, TIMESTAMP '{t}+00' AS ts, DATETIME '{t}' AS dt, 'x' AS `a b`, "
    f"STRUCT(7 AS code) AS status, [STRUCT(INTERVAL 1 DAY AS wait, TIMESTAMP '{t}+00' AS at_)] AS waits, "
    f"TIMESTAMP '{t[:10]} 00:00:00+00' AS _PARTITIONTIME"
    for n, t in enumerate(TIMES)
)
PARTITIONS = (
    "SELECT '' AS table_name, '' AS partition_id, 0 AS total_rows, 0 AS total_logical_bytes, "
    "CURRENT_TIMESTAMP() AS last_modified_time"
)
HAZARDS = {Hazard(kind, in_table(place, has_nested=True)) for kind in (*TIME_SPANS, CLOCK_GAP) for place in PLACES}
TIME_COLUMNS = ("d", "ts", "dt", "_PARTITIONTIME")


def by(column, unit="day", *bounds):
    return replace(TABLE, partitioning=Partitioning(column, unit, *bounds), requires_filter=True)


def ask(*requests):
    java = [
        "java",
        "--enable-native-access=ALL-UNNAMED",
        "-cp",
        f"{toolchain.jars('zetasql', toolchain.ZETASQL_JARS)}/*",
    ]
    given = [f"table p.d.status\n{ROWS}", f"table p.d.INFORMATION_SCHEMA.PARTITIONS\n{PARTITIONS}", *requests]
    source = Path(__file__).with_name("ZetaSql.java")
    done = subprocess.run([*java, source], input="\0".join(given), capture_output=True, text=True)
    answers = done.stdout.splitlines()
    assert answers[:2] == ["ok", "ok"], done.stdout + done.stderr
    return answers[2:]


def hazard_search(snapshot_ms):
    columns = build_layout(TABLE, Entry(source="d.status"), {}).columns
    return googlesql.search_hazards(TABLE, columns, HAZARDS, "America/Los_Angeles", "", snapshot_ms)


def test_every_kind_of_query_and_filter_is_valid():
    units = {"hour": "2024010210", "day": "20240102", "month": "202401", "year": "2024"}
    tables = {
        by(column, unit): key
        for column in TIME_COLUMNS
        for unit, key in units.items()
        if (column, unit) != ("d", "hour")
    }
    tables[by("id", "range", -10, 100, 10)] = "-10"
    filters = [googlesql.all_of("id > 0 -- a remark", part) for part in googlesql.slices(TABLE.fields, 2)]
    marks = {"id": "-5", "d": "2024-01-02", "ts": TIMES[0], "dt": TIMES[0]}
    filters += [googlesql.since(TABLE.field(name), mark) for name, mark in marks.items()]
    for table, key in tables.items():
        filters += [googlesql.any_partition(table), googlesql.in_units(table, [key, googlesql.REST])]
    ingested = by("_PARTITIONTIME")
    select = googlesql.select(ingested, [*TABLE.fields, ingested.field("_PARTITIONTIME")], "id > 0", 1)
    queries = [
        googlesql.NOW,
        select,
        googlesql.create_expiring(TableName("p", "temp", "result"), select),
        googlesql.list_partitions("p", "d", ["it's"]),
        googlesql.duplicate_key(TABLE, [TABLE.field("id"), TABLE.field("a b")], "id > 0", 1),
        hazard_search(1)[0],
        *(googlesql.count_by_unit(table, 1) for table in tables),
        *(googlesql.count(TABLE, condition, 1) for condition in filters),
    ]
    *answers, wrong = ask(*(f"analyse\n{sql}" for sql in [*queries, "SELECT nope FROM p.d.status"]))
    assert [(sql, answer) for sql, answer in zip(queries, answers, strict=True) if answer != "ok"] == []
    assert "Unrecognized name: nope" in wrong


def test_they_mean_the_same_in_a_project_that_is_not_in_utc():
    def ids(condition):
        return googlesql.select(TABLE, TABLE.fields[:1], condition, None)

    picoseconds = replace(TABLE.field("ts"), precision=12)
    search, searched = hazard_search(None)
    expected = {
        googlesql.select(TABLE, [TABLE.field("status")], "id = 0", None): [[{"code": 7}]],
        googlesql.select(TABLE, [picoseconds], "id = 0", None): [[f"{TIMES[0]}+00"]],
        googlesql.select(TABLE, [TABLE.field("waits")], "id = 0", None): [
            [[{"wait": "0-0 1 0:0:0", "at_": "2024-01-01T23:30:00Z"}]]
        ],
        ids(googlesql.since(TABLE.field("ts"), TIMES[2])): [[2], [3]],
        ids(" OR ".join(googlesql.slices(TABLE.fields, 3))): [[0], [1], [2], [3], [4]],
        ids(googlesql.all_of(*googlesql.slices(TABLE.fields, 2))): [],
    }
    for table in map(by, TIME_COLUMNS):
        expected[ids(googlesql.in_units(table, ["20240102", googlesql.REST]))] = [[1], [2], [4]]
        expected[googlesql.count_by_unit(table, None)] = [
            ["20240101", 1],
            ["20240102", 2],
            ["20240310", 1],
            ["rest", 1],
        ]
    # The evaluator has no tables, so the rows are given under the table's own name.
    queries = [sql.replace("`p`.`d`.", "") for sql in (*expected, search)]
    answers = ask(
        *(
            f"evaluate\nWITH status AS ({ROWS}) SELECT TO_JSON_STRING(ARRAY(SELECT r FROM ({sql}) AS r))"
            for sql in queries
        )
    )
    assert not [answer for answer in answers if answer.startswith("ERROR")]
    *found, (examples,) = (sorted(list(row.values()) for row in json.loads(answer)) for answer in answers)
    assert dict(zip(expected, found, strict=True)) == expected
    hits = {(hazard.kind, path): text[:19] for (hazard, path), text in zip(searched, examples, strict=True) if text}
    assert hits == {(CLOCK_GAP, path): TIMES[3] for path in ("ts", "dt", "waits.at_")}
