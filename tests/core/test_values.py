"""Text forms, conversions and the writer, against plain Python."""

import base64
import io
import json
from collections import Counter
from datetime import date, datetime, timedelta
from decimal import Decimal, localcontext

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bq2hive.core.errors import Refused
from bq2hive.core.model.schema import Field
from bq2hive.core.model.types import to_columns
from bq2hive.core.values.encodings import ENCODINGS
from bq2hive.core.values.partitions import Key
from bq2hive.core.values.shaping import shape
from bq2hive.sandbox.bigquery.wire import table_from_json
from bq2hive.sandbox.loading import parse_fields
from bq2hive.steps.extract import spill
from bq2hive.steps.extract.filesink import FileSink, FileSpec
from bq2hive.steps.extract.write import Writer, WriteSpec
from bq2hive.systems.storage import LocalFolder


def shaped(kind, values, hive_type="string"):
    """Sliced, because an array's offset is easily forgotten."""
    fields = [Field.from_api(field) for field in parse_fields(f"v {kind}")]
    rows = table_from_json(fields, [{"v": value} for value in [*values[:1], *values]]).slice(len(values[:1]))
    return shape(rows, to_columns(fields, {"v": hive_type}, {}))["v"].to_pylist()


@given(st.lists(st.integers(-(2**255), 2**255 - 1) | st.integers(-99, 99), min_size=1))
def test_bignumeric_text_is_exact_and_plain(numbers):
    with localcontext(prec=100):
        values = [Decimal(number).scaleb(-38) for number in numbers]
        assert shaped("BIGNUMERIC", values) == [f"{value.normalize():f}" for value in values]


@given(st.lists(st.none() | st.binary(max_size=9), min_size=1))
def test_bytes_as_text_are_base64(values):
    encoded = [None if value is None else base64.b64encode(value).decode() for value in values]
    assert shaped("BYTES", encoded) == encoded


@given(
    st.lists(
        st.datetimes() | st.datetimes().map(lambda t: t.replace(microsecond=t.microsecond // 250_000 * 250_000)),
        min_size=1,
    )
)
def test_times_as_text_have_no_three_or_six_digits(moments):
    texts = [
        m.isoformat(" ", "microseconds" if m.microsecond % 1000 else "milliseconds" if m.microsecond else "seconds")
        for m in moments
    ]
    assert shaped("DATETIME", texts) == texts
    assert shaped("TIMESTAMP", texts) == [f"{text}+00" for text in texts]
    assert shaped("TIME", [text[11:] for text in texts]) == [text[11:] for text in texts]


@given(
    st.lists(
        st.lists(
            st.fixed_dictionaries({"s": st.none() | st.text(), "n": st.integers(-(2**63), 2**63 - 1), "f": st.floats()})
        ),
        min_size=1,
    )
)
def test_a_subtree_as_json_loses_nothing(arrays):
    for text, array in zip(shaped("ARRAY<STRUCT<s STRING, n INT64, f FLOAT64>>", arrays), arrays, strict=True):
        parsed = json.loads(text, parse_int=lambda digits: -0.0 if digits == "-0" else int(digits))
        assert [(e["s"], int(e["n"]), float(e["f"]).hex()) for e in parsed] == [
            (e["s"], e["n"], e["f"].hex()) for e in array
        ]
        assert all(isinstance(element["n"], str) == (abs(int(element["n"])) > 2**53) for element in parsed)


def test_a_range_as_text():
    assert shaped("RANGE<DATE>", [{"start": "2024-01-01"}, None]) == ["[2024-01-01, UNBOUNDED)", None]


@pytest.mark.parametrize(
    ("kind", "hive_type", "fits", "becomes", "too_much"),
    [
        ("INT64", "int", 2**31 - 1, 2**31 - 1, 2**31),
        ("INT64", "double", 2**53, 2.0**53, 2**53 + 1),
        ("FLOAT64", "float", 0.5, 0.5, 0.1),
        ("FLOAT64", "bigint", 3.0, 3, 3.5),
        ("FLOAT64", "decimal(5,2)", 0.1, Decimal("0.10"), 0.125),
        ("NUMERIC", "double", "0.1", 0.1, "12345678901234567.1"),
        ("BIGNUMERIC", "decimal(38,9)", "1.5", Decimal("1.5"), "1e-38"),
        ("BIGNUMERIC", "decimal(38,0)", "1e37", Decimal("1e37"), "1e38"),
        ("TIMESTAMP", "date", "1960-01-02 00:00:00", date(1960, 1, 2), "2024-01-02 00:00:01"),
        (
            "TIMESTAMP(12)",
            "timestamp",
            "2024-01-02 00:00:00.000001",
            datetime(2024, 1, 2, 0, 0, 0, 1),
            "2024-01-02 00:00:00.000000000001",
        ),
    ],
)
def test_an_override_is_exact_or_fails(kind, hive_type, fits, becomes, too_much):
    assert shaped(kind, [fits, None], hive_type) == [becomes, None]
    with pytest.raises(Refused, match="cannot hold exactly"):
        shaped(kind, [fits, None, too_much], hive_type)


def test_shuffled_rows_of_many_partitions_make_one_file_each(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "_MEMORY_BYTES", 10_000)
    columns = to_columns([Field("id", "INT64"), Field("d", "DATE")], {}, {})
    days = {number: date(2000, 1, 1) + timedelta(number * 7919 % 500) for number in range(20_000)}
    store = LocalFolder(tmp_path)
    spec = FileSpec("wave", "load", ("d",), ("id",), frozenset("d"), ENCODINGS["parquet-int96"], "snappy", 1 << 20)
    writer = Writer(WriteSpec(columns, keys=(Key("d", "date", "d", "column"),)), lambda found: FileSink(spec, store))
    for batch in pa.table({"id": list(days), "d": list(days.values())}).to_batches(3000):
        writer.consume([batch])
    files = writer.finish().files
    assert set(Counter(file.partition for file in files).values()) == {1}
    found = {
        n: file.partition[0]
        for file in files
        for n in pq.read_table(io.BytesIO((tmp_path / "wave" / file.path).read_bytes()))["id"].to_pylist()
    }
    assert found == {number: str(day) for number, day in days.items()}
