"""The read-back: a few of the source's rows, and how to ask Hive for every leaf of them without starting a job."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Context, Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bq2hive.core.sql.hiveql import map_entry, quote
from bq2hive.core.values.arrays import elements_of, is_collection, list_lengths
from bq2hive.core.values.partitions import Values

_FIRST_ROWS = 5
_MOST_ROWS = 100
_MOST_BYTES_FETCHED = 1 << 20
_LONGEST_FETCHED = 10_000
_EXACT = Context(prec=80)


@dataclass(frozen=True)
class Sample:
    """The first `rows` rows of one file: for each HiveQL expression, a hash of its values. It holds no value.

    `large` rows must not be fetched whole.
    """

    partition: Values
    rows: int
    hashes: dict[str, str]
    large: bool = False


class Leaf(NamedTuple):
    expression: str
    values: list[Any]


def telling_rows_first(rows: pa.Table) -> tuple[pa.Table, int]:
    """Returns how many rows to read back, among them for each leaf one in which it is not NULL.

    Such rows are moved to the front only if they are not near it, since the rows may have been sorted.
    """
    first = min(_FIRST_ROWS, len(rows))
    found = {row for column in rows.columns for row in _first_filled(column.chunk(0)) if row >= first}
    later = sorted(found)[: _MOST_ROWS - first]
    if not later or later[-1] < _MOST_ROWS:
        return rows, later[-1] + 1 if later else first
    starts, ends = [first, *(row + 1 for row in later)], [*later, len(rows)]
    pieces = [rows.slice(0, first), *(rows.slice(row, 1) for row in later)]
    pieces += [rows.slice(start, end - start) for start, end in zip(starts, ends, strict=True)]
    return pa.concat_tables(pieces).combine_chunks(), first + len(later)


def take_sample(partition: Values, rows: pa.Table) -> Sample:
    hashes = {leaf.expression: hash_values(leaf.values) for leaf in map(_by_md5_if_long, leaves(rows))}
    return Sample(partition, len(rows), hashes, rows.nbytes > _MOST_BYTES_FETCHED)


def _by_md5_if_long(leaf: Leaf) -> Leaf:
    if not any(isinstance(value, str | bytes) and len(value) > _LONGEST_FETCHED for value in leaf.values):
        return leaf
    encoded = (value.encode() if isinstance(value, str) else value for value in leaf.values)
    sums = [None if value is None else hashlib.md5(value, usedforsecurity=False).hexdigest() for value in encoded]
    return Leaf(f"md5({leaf.expression})", sums)


def leaves(rows: pa.Table, widen_floats: bool = True) -> Iterator[Leaf]:
    """Scalars only: Hive prints arrays and structs as text that does not tell every value apart."""
    for field, column in zip(rows.schema, rows.columns, strict=True):
        for kind, leaf in _leaves(quote(field.name), field.type, column.to_pylist()):
            # A float reaches the client through Java's text for it, which is not always the shortest.
            widen = widen_floats and pa.types.is_float32(kind)
            yield Leaf(f"CAST({leaf.expression} AS DOUBLE)", leaf.values) if widen else leaf


def with_safe_indexes(expression: str) -> str:
    """For Spark in ANSI mode, where an index past the end is an error and not NULL."""
    text, starts = "", [0]  # where the operand starts, within each bracket that is open
    for token in re.findall(r"\[\d+\]|`\w+`|\w+|.", expression):
        if token[0] == "[" and token[-1] == "]":
            text = f"{text[: starts[-1]]}get({text[starts[-1] :]}, {token[1:-1]})"
            continue
        text += token
        if token in ("(", "["):
            starts.append(len(text))
        elif token in (")", "]"):
            starts.pop()
    return text


def hash_values(values: Iterable[Any]) -> str:
    return hashlib.sha256(repr([canonical(value) for value in values]).encode()).hexdigest()[:16]


def canonical(value: Any) -> Any:
    """The same for a value from Arrow and that value from Hive."""
    if isinstance(value, float):
        return value.hex()
    if isinstance(value, Decimal):
        return f"{value.normalize(_EXACT):f}"
    return value.isoformat() if isinstance(value, date) else value


def _leaves(expression: str, kind: pa.DataType, values: Sequence[Any]) -> Iterator[tuple[pa.DataType, Leaf]]:
    if is_collection(kind):
        yield kind, Leaf(f"coalesce(size({expression}), -1)", [-1 if value is None else len(value) for value in values])
    if pa.types.is_map(kind):
        # NaN, the one key that differs from itself, sorts last.
        firsts = [min(value or [(None, None)], key=lambda entry: (entry[0] != entry[0], entry[0])) for value in values]
        for side, (part, inner) in enumerate(zip(map_entry(expression, "0"), kind.field(0).type, strict=True)):
            yield from _leaves(part, inner.type, [entry[side] for entry in firsts])
    elif pa.types.is_list(kind):
        for index in _telling_indexes(values):
            elements = [value[index] if value and index < len(value) else None for value in values]
            yield from _leaves(f"{expression}[{index}]", kind.value_type, elements)
    elif pa.types.is_struct(kind):
        yield kind, Leaf(f"({expression} IS NULL)", [value is None for value in values])
        for field in kind:
            children = [value[field.name] if value else None for value in values]
            yield from _leaves(f"{expression}.{quote(field.name)}", field.type, children)
    else:
        yield kind, Leaf(expression, list(values))


def _telling_indexes(arrays: Sequence[Any]) -> list[int]:
    """The first element, and those in which some field is filled for the first time."""
    indexes, seen = {0}, set[str]()
    for array in arrays:
        for index, element in enumerate(array or ()):
            if filled := set(_filled_paths(element, "")) - seen:
                indexes.add(index)
                seen |= filled
            if not isinstance(element, dict):
                break
    return sorted(indexes)


def _filled_paths(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _filled_paths(child, f"{path}.{name}")
    elif isinstance(value, list):
        for element in value:
            yield from _filled_paths(element, path)
    elif value is not None:
        yield path


def _first_filled(values: pa.Array) -> list[int]:
    if is_collection(values.type):
        ends = np.cumsum(list_lengths(values))
        return list(np.searchsorted(ends, _first_filled(elements_of(values)), side="right").tolist())
    if pa.types.is_struct(values.type):
        return [row for child in values.flatten() for row in _first_filled(child)]
    if values.null_count == len(values):
        return []
    return [pc.index(values.is_valid(), True).as_py() if values.null_count else 0]
