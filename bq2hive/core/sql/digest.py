"""Order-independent digests of whole rows, from Arrow. `digest_query` has Hive and BigQuery compute the same.

A row becomes one text and then an MD5, and a partition's digest is its row count and two sums of pieces of those MD5s.
Hive cannot map a function over an array, so a row with arrays is first spread out: one line for each position of the
longest array, at each depth. A line's MD5 covers its parent's, and a row's MD5 covers the sums of its lines'.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bq2hive.core.model.types import Column, walk_columns
from bq2hive.core.values.arrays import as_lists, keys_by_row, list_lengths
from bq2hive.core.values.shaping import single_array
from bq2hive.core.values.textforms import concat, from_raw_bytes, hex_text, null_where, raw_bytes, unscaled_digits

# 28 bits each, so that Hive's BIGINT can add up 34 billion of them.
PIECE_DIGITS = 7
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


_FORMS: dict[str, Callable[[pa.Array], pa.Array]] = {
    "float": _double_text,
    "double": _double_text,
    "decimal": unscaled_digits,
    "string": lambda values: concat(_text(pc.utf8_length(values)), ":", values),
    "binary": hex_text,
    "timestamp": _timestamp_text,
}


def has_arrays(columns: Sequence[Column]) -> bool:
    return any(column.repeated for _, column in walk_columns(columns))


def row_hashes(rows: pa.Table, columns: Sequence[Column]) -> np.ndarray:
    """Two numbers for each row."""
    level = [(column, single_array(rows[column.name])) for column in columns]
    owners, prefix = np.arange(len(rows)), list[pa.Array]()
    while True:
        parts = [part for column, values in level for part in _parts(column, values)]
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
            level += _elements(column, values, wanted)
        owners, prefix = owners[parents], [hashes.take(parents), _text(pa.array(positions))]
    if not prefix:
        return _pieces(hashes)
    sums = np.add.reduceat(_pieces(hashes), np.searchsorted(owners, np.arange(len(rows))))
    return _pieces(_md5(concat(_text(pa.array(sums[:, 0])), ",", _text(pa.array(sums[:, 1])))))


def total_digest(digests: Iterable[Digest]) -> Digest:
    return reduce(Digest.plus, digests, Digest())


def as_one_number(hashes: np.ndarray) -> np.ndarray:
    return hashes[:, 0] * 16**PIECE_DIGITS + hashes[:, 1]


def _elements(column: Column, arrays: pa.Array, wanted: pa.Array) -> list[tuple[Column, pa.Array]]:
    """A map's entries are taken in the order of their keys, since Hive keeps no other."""
    elements = as_lists(arrays).flatten()
    if column.type != "map":
        return [(element_of(column), elements.take(wanted))]
    order = pc.sort_indices(keys_by_row(arrays), [("row", "ascending"), ("key", "ascending")])
    return list(zip(column.fields, elements.take(order).take(wanted).flatten(), strict=True))


def element_of(column: Column) -> Column:
    return column.fields[0] if column.type == "array" else replace(column, repeated=False)


def _parts(column: Column, values: pa.Array) -> Iterator[tuple[pa.Array, tuple[Column, pa.Array] | None]]:
    """The texts of one value, each with the array that it stands for, if it does."""
    if column.repeated:
        yield _text(pc.list_value_length(as_lists(values)).fill_null(-1)), (column, values)
    elif column.fields:
        yield pc.if_else(values.is_null(), "-", "s"), None
        for field, child in zip(column.fields, values.flatten(), strict=True):
            yield from _parts(field, child)
    else:
        yield _FORMS.get(column.family, _text)(values).fill_null("-"), None


def _text(values: pa.Array) -> pa.Array:
    return values.cast(pa.string())


def _md5(texts: pa.Array) -> pa.Array:
    return single_array(pa.table(_duckdb().from_arrow(pa.table({"text": texts})).select("md5(text)"))[0])


def _pieces(md5s: pa.Array) -> np.ndarray:
    digits = np.frombuffer(raw_bytes(md5s)[1], np.uint8).reshape(-1, 32)[:, : 2 * PIECE_DIGITS]
    nibbles = ((digits & 15) + 9 * (digits >> 6)).reshape(-1, 2, PIECE_DIGITS).astype(np.int64)
    return nibbles @ 16 ** np.arange(PIECE_DIGITS - 1, -1, -1)


def _duckdb() -> Any:
    """Arrow has no MD5 of its own. The import is slow, so it waits until a digest is needed."""
    if not hasattr(_threads, "connection"):
        import duckdb

        _threads.connection = duckdb.connect(config={"threads": 1, "enable_external_access": False})
    return _threads.connection
