"""The digests that BigQuery is asked to take are those of the downloaded rows, by ZetaSQL and by the stand-in."""

import json
import math
import struct
from datetime import date
from random import Random

import pyarrow as pa
import pytest

from bq2hive.core.config.manifest import Entry
from bq2hive.core.model.schema import SourceTable, TableName
from bq2hive.core.plan.layout import build_layout
from bq2hive.core.plan.units import Read
from bq2hive.core.sql.digest import row_hashes
from bq2hive.core.sql.source_digest import source_digests
from bq2hive.sandbox.bigquery import zetasql
from bq2hive.sandbox.bigquery.sql import Query, parse
from bq2hive.sandbox.bigquery.store import Store
from bq2hive.sandbox.bigquery.wire import table_from_json
from bq2hive.sandbox.loading import parse_fields
from bq2hive.sandbox.rules import Rules
from bq2hive.steps.check.in_bigquery import DigestQuery
from bq2hive.steps.extract.write import Writer, WriteSpec

import hard_values

NAME, ZONE = TableName("p", "d", "t"), "Asia/Kathmandu"
WITHOUT_A_FORM = ("pico", "doc", "place", "span", "stay", "waits")


@pytest.fixture(params=["stand-in", pytest.param("ZetaSQL", marks=pytest.mark.cluster)])
def evaluate(request, tmp_path):
    def by_zetasql(sql, resource, fields, rows):
        return zetasql.evaluate(sql, lambda name: (fields, rows), ZONE)[1]

    def by_stand_in(sql, resource, fields, rows):
        Store(tmp_path).put(NAME, resource, rows)
        return Query(Store(tmp_path), Rules(time_zone=ZONE), "p").run(parse(sql))[1]

    return by_zetasql if request.param == "ZetaSQL" else by_stand_in


def query_of(fields, merged=None, **options):
    table = SourceTable.from_api(NAME, {"schema": {"fields": fields}})
    layout = build_layout(
        SourceTable.from_api(NAME, {"schema": {"fields": merged or fields}}), Entry(source="d.t", **options), {}
    )
    return DigestQuery(Read(table, table.fields, "", (), None, 0, False), layout, layout.columns)


def assert_same_digests(evaluate, fields, rows, merged=None, **options):
    query = query_of(fields, merged, **options)
    source, layout = query.read.table.fields, query.layout
    rows = rows if isinstance(rows, pa.Table) else table_from_json(source, rows)
    writer = Writer(WriteSpec(layout.columns, layout.inputs, layout.keys, digests="rows"), None)
    writer.consume(rows.to_batches())
    answer = evaluate(query.sql(None), {"schema": {"fields": fields}}, source, rows)
    assert query.is_possible
    assert (
        query.by_partition(list(zip(*(c.to_pylist() for c in answer.columns), strict=True))) == writer.finish().digests
    )


def hard_table(nested=True, without=()):
    """ZetaSQL's service takes its rows as JSON, and loses the sign of a zero."""
    fields, rows = hard_values.table(nested, WITHOUT_A_FORM + without)
    return fields, json.loads(json.dumps(rows).replace('"-0.0"', '"0.0"'))


def test_a_zero_keeps_its_sign(evaluate):
    query = query_of(fields := parse_fields("x FLOAT64"))
    sql = source_digests("(SELECT -x AS x FROM d.t)", query.read.fields, query.compared, [])
    answer = evaluate(sql, {"schema": {"fields": fields}}, query.read.fields, pa.table({"x": [0.0]}))
    assert [c[0].as_py() for c in answer.columns] == [1, *row_hashes(pa.table({"x": [-0.0]}), query.compared)[0]]


@pytest.mark.parametrize("nested", [False, True])
def test_the_hard_values(evaluate, nested):
    assert_same_digests(evaluate, *hard_table(nested, () if nested else ("numbers", "tags")))


def test_doubles_of_every_size_and_beside_every_power_of_two(evaluate):
    chance, powers = Random(1), [2.0**power for power in range(-1074, 1024)]
    numbers = [struct.unpack("d", chance.randbytes(8))[0] for _ in range(1000)]
    numbers += [near for one in powers for near in (one, math.nextafter(one, 0), -math.nextafter(one, math.inf))]
    assert_same_digests(evaluate, parse_fields("x FLOAT64"), pa.table({"x": numbers}))


@pytest.mark.parametrize(
    "keys",
    [
        ["day"],
        ["words", "flag"],
        ["big"],
        *([{"name": "k", "from": "moment", "unit": unit}] for unit in ("hour", "month")),
    ],
)
def test_each_partition_has_its_own(evaluate, keys):
    assert_same_digests(evaluate, *hard_table(), partition_by=keys)


def test_fields_that_a_shard_lacks_count_as_null(evaluate):
    merged = parse_fields("d DATE, x FLOAT64, s STRUCT<a INT64, b STRUCT<c FLOAT64>>, l ARRAY<STRUCT<m ARRAY<DATE>>>")
    rows = [{"d": str(date(2024, 1, 1)), "s": {"a": 1}}, {}]
    assert_same_digests(evaluate, parse_fields("d DATE, s STRUCT<a INT64>"), rows, merged)


def test_an_empty_table_has_none(evaluate):
    assert_same_digests(evaluate, parse_fields("id INT64"), [])


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ("x JSON", {}),
        ("s STRUCT<x GEOGRAPHY>", {}),
        ("x NUMERIC", {"types": {"x": "decimal(9,2)"}}),
        ("x ARRAY<STRING>", {"types": {"x": "string"}}),
        ("x STRING", {"mask": {"x": "hash"}}),
        (", ".join(f"x{number} FLOAT64" for number in range(2000)), {}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_has_no_exact_text_is_left_to_a_download(columns, options):
    assert not query_of(parse_fields(columns), **options).is_possible
