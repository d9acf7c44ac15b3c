"""Draws a schema and rows from a seed, and has pyarrow, DuckDB, fastavro or Spark write them."""

import io
import math
import random
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal

import duckdb
import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import orc

from bq2hive.core.values.arrays import map_table_leaves

WRITERS = ("pyarrow-parquet", "fastavro", "duckdb", "spark-parquet", "pyarrow-orc", "spark-orc")
LONGEST = 3
_TIMES = [datetime(2024, 1, 15, 12), datetime(2024, 7, 1, 8, 0, 1), datetime(1970, 1, 1), datetime(1960, 6, 1)]
_MILLIS = [*_TIMES, datetime(2024, 7, 1, 8, 0, 1, 250_000)]
_MICROS = [*_MILLIS, datetime(2001, 2, 3, 4, 5, 6, 7)]
_FAR_TIMES = [datetime(9999, 12, 31, 23, 59, 59), datetime(1, 1, 2)]
_TEXTS = ["", "a", "b", "é日本😀", "it's, 50%", "x\ny"]
_BYTES = [b"", b"ab", b"QUJD"]
_UNION = pa.struct([("member0", pa.int64()), ("member1", pa.string())])


def _logical(kind, name, **more):
    return {"type": kind, "logicalType": name, **more}


def _in_utc(times):
    return [moment.replace(tzinfo=UTC) for moment in times]


def _whole(kind):
    lowest = -(2 ** (kind.bit_width - 1)) * pa.types.is_signed_integer(kind)
    return [lowest, 0, 7, lowest + 2**kind.bit_width - 1]


# Each type's values, its Avro type, and the other writers that have it, by the start of their names.
_ALL, _PARQUET = "pyarrow duckdb spark", "pyarrow-parquet duckdb"
SCALARS = {
    pa.bool_(): ([True, False], "boolean", _ALL),
    **{kind: (_whole(kind), None, _ALL) for kind in (pa.int8(), pa.int16())},
    pa.int32(): (_whole(pa.int32()), "int", _ALL),
    pa.int64(): (_whole(pa.int64()), "long", _ALL),
    **{kind: (_whole(kind), None, _PARQUET) for kind in (pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64())},
    pa.float16(): ([1.5, -0.25, 65504.0], None, "pyarrow-parquet"),
    pa.float32(): ([1.5, -2.25, 2.0**-20], "float", _ALL),
    pa.float64(): ([0.1, -1e300, math.nan, math.inf, 5e-324], "double", _ALL),
    pa.decimal128(9, 2): (
        [Decimal("-1234567.89"), Decimal("0.01")],
        _logical("bytes", "decimal", precision=9, scale=2),
        _ALL,
    ),
    pa.decimal128(38, 9): (
        [Decimal("99999999999999999999999999999.999999999"), Decimal("-0.000000001")],
        _logical("fixed", "decimal", precision=38, scale=9, size=16),
        _ALL,
    ),
    pa.string(): (_TEXTS, "string", _ALL),
    pa.large_string(): (_TEXTS, None, _ALL),
    pa.dictionary(pa.int32(), pa.string()): (["a", "b"], {"type": "enum", "symbols": ["b", "a"]}, _PARQUET),
    pa.binary(): (_BYTES, "bytes", _ALL),
    pa.binary(2): ([b"ab", b"  "], {"type": "fixed", "size": 2}, "pyarrow spark"),
    pa.null(): ([None], "null", _PARQUET),
    pa.date32(): (
        [date(2024, 2, 29), date(1969, 12, 31), date(9999, 12, 31), date(1, 1, 1)],
        _logical("int", "date"),
        _ALL,
    ),
    pa.time32("ms"): ([time(0), time(1, 2, 3, 500_000)], _logical("int", "time-millis"), _PARQUET),
    pa.time64("us"): ([time(23, 59, 59, 999_999)], _logical("long", "time-micros"), _PARQUET),
    pa.time64("ns"): ([time(12), time(1, 2, 3, 4)], None, "pyarrow-parquet"),
    pa.timestamp("s"): (_TIMES, None, "pyarrow duckdb"),
    pa.timestamp("ms", "UTC"): (_in_utc(_MILLIS), _logical("long", "timestamp-millis"), "pyarrow-parquet duckdb spark"),
    pa.timestamp("us"): (_MICROS + _FAR_TIMES, _logical("long", "local-timestamp-micros"), _PARQUET + " spark-parquet"),
    pa.timestamp("us", "UTC"): (_in_utc(_MICROS + _FAR_TIMES), _logical("long", "timestamp-micros"), _PARQUET),
    pa.timestamp("ns"): (_MICROS, None, "pyarrow duckdb"),
    _UNION: ([{"member0": 7, "member1": None}, {"member0": None, "member1": "7"}], ["long", "string"], ""),
}
_KEYS = (pa.string(), pa.int32(), pa.int64(), pa.bool_(), pa.date32())


@dataclass
class Drawn:
    writer: str
    schema: pa.Schema
    rows: list
    chance: random.Random

    def __str__(self):
        return f"{self.writer}: {', '.join(f'{field.name} {field.type}' for field in self.schema)}\n{self.rows}"


def draw(seed, writers=WRITERS):
    chance, writer = random.Random(seed), writers[seed % len(writers)]
    scalars = [
        kind
        for kind, (_, avro, others) in SCALARS.items()
        if (avro if writer == "fastavro" else writer.startswith(tuple(others.split())))
    ]
    # Avro's keys are strings. Spark's ORC writer keeps only one entry of a map whose keys are dates.
    keys, structs = _KEYS[: {"fastavro": 1, "spark-orc": -1}.get(writer)], []

    def draw_type(depth):
        shape = chance.choice(["scalar", "list", "map", "struct"]) if depth else "scalar"
        if shape == "list":
            return pa.list_(draw_type(depth - 1))
        if shape == "map":
            return pa.map_(chance.choice(keys), draw_type(depth - 1))
        if shape == "struct":
            fields = [(name, draw_type(depth - 1)) for name in ("p", "q")[: chance.randint(1, 2)]]
            # pyarrow cannot write a dictionary that lies in a NULL struct.
            fields = [(n, pa.string() if pa.types.is_dictionary(t) and writer != "fastavro" else t) for n, t in fields]
            structs.append(pa.struct(fields))
            return structs[-1]
        return chance.choice(scalars)

    def draw_value(kind, nulls):
        if chance.random() < nulls:
            return None
        if kind in SCALARS:
            return chance.choice(_samples(kind, writer))
        if pa.types.is_map(kind):
            chosen = chance.sample(_samples(kind.key_type, writer), chance.randint(not nulls, 2))
            return [(key, draw_value(kind.item_type, nulls)) for key in chosen]
        if pa.types.is_list(kind):
            return [draw_value(kind.value_type, nulls) for _ in range(chance.randint(not nulls, LONGEST))]
        return {field.name: draw_value(field.type, nulls) for field in kind}

    # Hive has other readers for a table in which nothing lies deeper than one level, so half are such tables.
    depth = chance.choice([1, 1, 2, 3])
    kinds = [draw_type(depth) for _ in range(chance.randint(1, 3))] + structs[:1] * (chance.random() < 0.3)
    schema = pa.schema([("id", pa.int64()), *((f"c{number}", kind) for number, kind in enumerate(kinds))])
    columns = {}
    for field in list(schema)[1:]:
        nulls = chance.choice([0, 0, 0.25, 0.25, 0.25, 1])
        columns[field.name] = [draw_value(field.type, nulls) for _ in range(6)]
    rows = [{"id": n} | {name: values[n] for name, values in columns.items()} for n in range(6)]
    return Drawn(writer, schema, rows, chance)


def _samples(kind, writer):
    """Spark's ORC counts old days in the Julian calendar and does not say so, which `import` refuses."""
    return [value for value in SCALARS[kind][0] if writer != "spark-orc" or value != date(1, 1, 1)]


def written(drawn, folder, spark=None):
    """The file's bytes. `spark` gives a session."""
    chance, data = drawn.chance, io.BytesIO()
    if drawn.writer == "fastavro":
        kind = pa.struct(list(drawn.schema))
        codec = chance.choice(["null", "deflate", "snappy", "zstandard", "bzip2", "xz"])
        fastavro.writer(data, _avro_type(kind, {}), [_avro_value(row, kind) for row in drawn.rows], codec=codec)
        return data.getvalue()
    rows = pa.Table.from_pylist(drawn.rows, drawn.schema)
    codec = chance.choice(["snappy", "snappy", "snappy", "uncompressed", "gzip", "zstd", "lz4"])
    if drawn.writer == "duckdb":
        duckdb.from_arrow(rows).write_parquet(str(folder / "duck.parquet"), compression=codec)
        return (folder / "duck.parquet").read_bytes()
    if drawn.writer.endswith("orc"):
        codec = codec.replace("gzip", "zlib")
    if drawn.writer == "pyarrow-orc":
        # Arrow's ORC writer shifts the values of a nested struct unless its fields are NULL wherever it is.
        orc.write_table(map_table_leaves(rows, lambda leaf: leaf, "struct"), data, compression=codec)
    elif drawn.writer == "pyarrow-parquet":
        options = {"use_deprecated_int96_timestamps": chance.random() < 0.3, "use_dictionary": chance.random() < 0.7}
        options |= {"data_page_version": chance.choice(["1.0", "2.0"]), "row_group_size": chance.choice([3, 6])}
        pq.write_table(rows, data, compression=codec.replace("uncompressed", "none"), **options)
    else:
        pq.write_table(rows, folder / "for_spark.parquet")
        frame = spark().read.parquet(str(folder / "for_spark.parquet"))
        frame.write.save(str(folder / "spark"), drawn.writer.removeprefix("spark-"), compression=codec)
        return next((folder / "spark").glob("part-*")).read_bytes()
    return data.getvalue()


def _avro_type(kind, names):
    """A record that comes a second time is referred to by its name."""

    def or_null(inner):
        avro = _avro_type(inner, names)
        return avro if avro == "null" else ["null", *avro] if isinstance(avro, list) else ["null", avro]

    if kind in names:
        return names[kind]
    if pa.types.is_map(kind):
        return {"type": "map", "values": or_null(kind.item_type)}
    if pa.types.is_list(kind):
        return {"type": "array", "items": or_null(kind.value_type)}
    avro = SCALARS[kind][1] if kind in SCALARS else {"type": "record"}
    if not isinstance(avro, dict) or avro["type"] not in ("record", "enum", "fixed"):
        return avro
    avro = avro | {"name": names.setdefault(kind, f"named{len(names)}")}
    return avro if kind in SCALARS else avro | {"fields": [{"name": f.name, "type": or_null(f.type)} for f in kind]}


def _avro_value(value, kind):
    if value is None:
        return None
    if kind == _UNION:
        return value["member0"] or value["member1"]
    if pa.types.is_map(kind):
        return {key: _avro_value(item, kind.item_type) for key, item in value}
    if pa.types.is_list(kind):
        return [_avro_value(element, kind.value_type) for element in value]
    return {f.name: _avro_value(value[f.name], f.type) for f in kind} if pa.types.is_struct(kind) else value


def comparable(value):
    """The same for a drawn value and for that value from Arrow or from Hive."""
    if isinstance(value, list):
        entries = value and isinstance(value[0], tuple)
        return {comparable(k): comparable(v) for k, v in value} if entries else list(map(comparable, value))
    if isinstance(value, dict):
        return {name: comparable(field) for name, field in value.items()}
    if isinstance(value, time):
        digits = "microseconds" if value.microsecond % 1000 else "milliseconds" if value.microsecond else "seconds"
        return value.isoformat(digits)
    if isinstance(value, datetime):
        return value.replace(tzinfo=None)
    return value.hex() if isinstance(value, float) else value.isoformat() if isinstance(value, date) else value


def rebuilt(kind, expression, cell):
    """A value put together from its scalars. `cell` gives that of a HiveQL expression, and is asked for them all."""
    if pa.types.is_map(kind):
        keys = rebuilt(pa.list_(kind.key_type), f"map_keys({expression})", cell)
        items = rebuilt(pa.list_(kind.item_type), f"map_values({expression})", cell)
        return None if cell(f"size({expression})") == -1 else list(zip(keys or (), items or (), strict=True))
    if pa.types.is_list(kind):
        elements = [rebuilt(kind.value_type, f"{expression}[{index}]", cell) for index in range(LONGEST)]
        size = cell(f"size({expression})")
        assert (size or 0) <= LONGEST
        return None if size == -1 else elements[:size]
    if pa.types.is_struct(kind):
        fields = {field.name: rebuilt(field.type, f"{expression}.{field.name}", cell) for field in kind}
        return None if cell(f"({expression} IS NULL)") else fields
    return cell(f"CAST({expression} AS DOUBLE)" if pa.types.is_floating(kind) else expression)
