"""Order-independent digests of whole rows, computed alike from Arrow and inside Hive.

A row becomes one text and then an MD5, and a partition's digest is its row count and two sums of pieces of those MD5s.
Hive cannot map a function over an array, so a row with arrays is first spread out: one line for each position of the
longest array, at each depth. A line's MD5 covers its parent's, and a row's MD5 covers the sums of its lines'.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bq2hive.core.model.types import Column, walk_columns
from bq2hive.core.sql.hiveql import map_entry, quote
from bq2hive.core.values.arrays import as_lists, keys_by_row, list_lengths
from bq2hive.core.values.shaping import single_array
from bq2hive.core.values.textforms import concat, from_raw_bytes, hex_text, null_where, raw_bytes, unscaled_digits

# 28 bits each, so that Hive's BIGINT can add up 34 billion of them.
_PIECE_DIGITS = 7
ROW_HASH = "bq2hive_hash"
_threads = threading.local()


class Digest(NamedTuple):
    rows: int = 0
    first: int = 0
    second: int = 0

    def plus(self, other: Digest) -> Digest:
        return Digest(self.rows + other.rows, self.first + other.first, self.second + other.second)


def _double_text(values: pa.Array) -> pa.Array:
    """Java's %a, the one exact form of a double that every Hive prints alike."""
    bits = np.asarray(values.cast(pa.float64()).fill_null(0.0)).view(np.uint64)
    exponent, fraction = (bits >> 52 & 0x7FF).astype(np.int64), bits & (1 << 52) - 1
    digits = from_raw_bytes(np.arange(len(bits) + 1) * 16, fraction.astype(">u8").tobytes().hex().encode())
    digits = pc.ascii_rpad(pc.ascii_rtrim(pc.binary_replace_slice(digits, 0, 3, ""), "0"), 1, "0")
    power = pa.array(np.where(exponent > 0, exponent - 1023, np.where(fraction > 0, -1022, 0))).cast(pa.string())
    text = concat(pc.if_else(exponent > 0, "0x1.", "0x0."), digits, "p", power)
    text = concat(pc.if_else(bits >> 63 > 0, "-", ""), pc.if_else(exponent == 0x7FF, "Infinity", text))
    return null_where(values, pc.if_else((exponent == 0x7FF) & (fraction > 0), "NaN", text)).fill_null("null")


def _timestamp_text(values: pa.Array) -> pa.Array:
    return pc.ascii_rtrim(pc.ascii_rtrim(values.cast(pa.string()), "0"), ".")


@dataclass(frozen=True)
class _Form:
    hive: str
    arrow: Callable[[pa.Array], pa.Array]


_PLAIN = _Form("CAST({value} AS STRING)", lambda values: values.cast(pa.string()))
_FLOATING = _Form("printf('%a', CAST({value} AS DOUBLE))", _double_text)
_FORMS = {
    "boolean": replace(_PLAIN, hive="lower(CAST({value} AS STRING))"),
    "float": _FLOATING,
    "double": _FLOATING,
    # A cast of a decimal is NULL above 20 digits on some Hives, and has an exponent on Spark.
    "decimal": _Form("regexp_replace(format_number({value}, {scale}), '[^0-9-]', '')", unscaled_digits),
    "string": _Form(
        "concat(CAST(length({value}) AS STRING), ':', {value})", lambda v: concat(_text(pc.utf8_length(v)), ":", v)
    ),
    "binary": _Form("lower(hex({value}))", hex_text),
    "timestamp": replace(_PLAIN, arrow=_timestamp_text),
}


def has_arrays(columns: Sequence[Column]) -> bool:
    return any(column.repeated for _, column in walk_columns(columns))


def row_hashes(rows: pa.Table, columns: Sequence[Column]) -> np.ndarray:
    """Two numbers for each row."""
    level = [(column, single_array(rows[column.name])) for column in columns]
    owners, prefix = np.arange(len(rows)), list[pa.Array]()
    while True:
        parts = [part for column, values in level for part in _arrow_parts(column, values)]
        hashes = _md5(pc.binary_join_element_wise(*prefix, *(text for text, _ in parts), ","))
        arrays = [array for _, array in parts if array]
        if not arrays:
            break
        lengths = [list_lengths(values) for _, values in arrays]
        lines = np.maximum.reduce([np.ones(len(owners), np.int64), *lengths])
        parents = np.repeat(np.arange(len(owners)), lines)
        positions = np.arange(len(parents)) - (np.cumsum(lines) - lines)[parents]
        level = []
        for (column, values), length in zip(arrays, lengths, strict=True):
            wanted = pa.array((np.cumsum(length) - length)[parents] + positions, mask=positions >= length[parents])
            level += _arrow_elements(column, values, wanted)
        owners, prefix = owners[parents], [hashes.take(parents), _text(pa.array(positions))]
    if not prefix:
        return _pieces(hashes)
    sums = np.add.reduceat(_pieces(hashes), np.searchsorted(owners, np.arange(len(rows))))
    return _pieces(_md5(concat(_text(pa.array(sums[:, 0])), ",", _text(pa.array(sums[:, 1])))))


def total_digest(digests: Iterable[Digest]) -> Digest:
    return reduce(Digest.plus, digests, Digest())


def as_one_number(hashes: np.ndarray) -> np.ndarray:
    return hashes[:, 0] * 16**_PIECE_DIGITS + hashes[:, 1]


def digest_query(source: str, keys: Sequence[str], groups: Sequence[Sequence[Column]]) -> str:
    """For each partition of `source`: its keys, its row count, and two sums for each group of columns.

    `source` is what follows FROM. Columns with arrays must be the only group.
    """
    carried, hashed = _hashed_rows(source, keys, groups)
    sums = [f"sum({piece})" for number in range(len(groups)) for piece in _hive_pieces(f"hash_{number}")]
    grouping = f" GROUP BY {', '.join(carried)}" if keys else ""
    return f"SELECT {', '.join([*carried, 'count(*)', *sums])} FROM ({hashed}) hashed{grouping}"


def row_hash_query(source: str, labels: Sequence[str], columns: Sequence[Column], part: int, parts: int) -> str:
    """For one part of the rows, chosen by their hashes: each one's hash as one number, and its `labels` as text."""
    carried, hashed = _hashed_rows(source, labels, [columns])
    number = f" * {16**_PIECE_DIGITS} + ".join(_hive_pieces("hash_0"))
    return f"SELECT {', '.join([number, *carried])} FROM ({hashed}) hashed WHERE ({number}) % {parts} = {part}"


def _hashed_rows(source: str, keys: Sequence[str], groups: Sequence[Sequence[Column]]) -> tuple[list[str], str]:
    """With the names that the `keys` have in it."""
    carried = [f"key_{number}" for number in range(len(keys))]
    named_keys = [f"CAST({quote(key)} AS STRING) AS {alias}" for key, alias in zip(keys, carried, strict=True)]
    if has_arrays(groups[0]):
        return carried, _spread_out(source, named_keys, carried, groups[0])
    texts = ([text for column in group for text, _ in _hive_parts(column, quote(column.name))] for group in groups)
    hashes = (f"{_hive_md5(parts)} AS hash_{number}" for number, parts in enumerate(texts))
    return carried, f"SELECT {', '.join([*named_keys, *hashes])} FROM {source}"


def _spread_out(source: str, named_keys: list[str], keys: list[str], columns: Sequence[Column]) -> str:
    level = [(column, quote(column.name)) for column in columns]
    carried, prefix, depth = [*named_keys, "uuid() AS row_id"], list[str](), 0
    while True:
        parts = [part for column, value in level for part in _hive_parts(column, value)]
        arrays = [(*array, f"array_{depth}_{n}") for n, array in enumerate(array for _, array in parts if array)]
        items = [*carried, f"{_hive_md5([*prefix, *(text for text, _ in parts)])} AS line_{depth}"]
        query = f"SELECT {', '.join([*items, *(f'{value} AS {alias}' for _, value, alias in arrays)])} FROM {source}"
        if not arrays:
            break
        longest = f"greatest(1, {', '.join(f'coalesce(size({alias}), 0)' for *_, alias in arrays)})"
        positions = f"posexplode(split(space({longest} - 1), ' ')) positions_{depth} AS place_{depth}, blank_{depth}"
        source = f"({query}) depth_{depth} LATERAL VIEW {positions}"
        level = [pair for column, _, alias in arrays for pair in _hive_elements(column, alias, f"place_{depth}")]
        carried, prefix = [*keys, "row_id"], [f"line_{depth}", f"CAST(place_{depth} AS STRING)"]
        depth += 1
    row_hash = _hive_md5([f"CAST(sum({piece}) AS STRING)" for piece in _hive_pieces(f"line_{depth}")])
    return f"SELECT {', '.join([*keys, f'{row_hash} AS hash_0'])} FROM ({query}) spread GROUP BY {', '.join(carried)}"


def _arrow_elements(column: Column, arrays: pa.Array, wanted: pa.Array) -> list[tuple[Column, pa.Array]]:
    """A map's entries are taken in the order of their keys, since Hive keeps no other."""
    elements = as_lists(arrays).flatten()
    if column.type != "map":
        return [(_element(column), elements.take(wanted))]
    order = pc.sort_indices(keys_by_row(arrays), [("row", "ascending"), ("key", "ascending")])
    return list(zip(column.fields, elements.take(order).take(wanted).flatten(), strict=True))


def _hive_elements(column: Column, array: str, place: str) -> list[tuple[Column, str]]:
    # In ANSI mode an index past the end is an error, while a NULL index gives NULL everywhere.
    index = f"if({place} < size({array}), {place}, NULL)"
    if column.type != "map":
        return [(_element(column), f"{array}[{index}]")]
    return list(zip(column.fields, map_entry(array, index), strict=True))


def _element(column: Column) -> Column:
    return column.fields[0] if column.type == "array" else replace(column, repeated=False)


def _arrow_parts(column: Column, values: pa.Array) -> Iterator[tuple[pa.Array, tuple[Column, pa.Array] | None]]:
    """The texts of one value, each with the array that it stands for, if it does."""
    if column.repeated:
        yield _text(pc.list_value_length(as_lists(values)).fill_null(-1)), (column, values)
    elif column.fields:
        yield pc.if_else(values.is_null(), "-", "s"), None
        for field, child in zip(column.fields, values.flatten(), strict=True):
            yield from _arrow_parts(field, child)
    else:
        yield _FORMS.get(column.family, _PLAIN).arrow(values).fill_null("-"), None


def _hive_parts(column: Column, value: str) -> Iterator[tuple[str, tuple[Column, str] | None]]:
    if column.repeated:
        yield f"CAST(coalesce(size({value}), -1) AS STRING)", (column, value)
    elif column.fields:
        yield f"if({value} IS NULL, '-', 's')", None
        for field in column.fields:
            yield from _hive_parts(field, f"{value}.{quote(field.name)}")
    else:
        form = _FORMS.get(column.family, _PLAIN)
        text = form.hive.format(value=value, scale=column.type.rstrip(")").rpartition(",")[2])
        yield text if form is _FLOATING else f"coalesce({text}, '-')", None


def _hive_md5(texts: Sequence[str]) -> str:
    return f"md5(concat_ws(',', {', '.join(texts)}))"


def _hive_pieces(md5: str) -> list[str]:
    return [f"CAST(conv(substr({md5}, {1 + n * _PIECE_DIGITS}, {_PIECE_DIGITS}), 16, 10) AS BIGINT)" for n in (0, 1)]


def _text(values: pa.Array) -> pa.Array:
    return values.cast(pa.string())


def _md5(texts: pa.Array) -> pa.Array:
    return single_array(pa.table(_duckdb().from_arrow(pa.table({"text": texts})).select("md5(text)"))[0])


def _pieces(md5s: pa.Array) -> np.ndarray:
    digits = np.frombuffer(raw_bytes(md5s)[1], np.uint8).reshape(-1, 32)[:, : 2 * _PIECE_DIGITS]
    nibbles = ((digits & 15) + 9 * (digits >> 6)).reshape(-1, 2, _PIECE_DIGITS).astype(np.int64)
    return nibbles @ 16 ** np.arange(_PIECE_DIGITS - 1, -1, -1)


def _duckdb() -> Any:
    """Arrow has no MD5 of its own. The import is slow, so it waits until a digest is needed."""
    if not hasattr(_threads, "connection"):
        import duckdb

        _threads.connection = duckdb.connect(config={"threads": 1, "enable_external_access": False})
    return _threads.connection
