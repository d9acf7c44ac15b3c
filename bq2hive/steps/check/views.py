"""Compares what a view gives in Hive, to an analyst on default settings, with what it gives in BigQuery."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import pyarrow as pa

from bq2hive.core.model.names import Target
from bq2hive.core.model.types import INTEGERS, Column, walk_columns
from bq2hive.core.sizes import a_few, counted
from bq2hive.core.sql import hiveql
from bq2hive.core.sql.digest import Digest, row_hashes, total_digest
from bq2hive.core.values.shaping import shape
from bq2hive.steps.check import totals
from bq2hive.systems.hive import Hive, QuerySettings

ROWS_FETCHED = 100_000
"""Of a larger result only digests leave Hive."""
Batches = Callable[[], Iterable[pa.Table]]
Row = tuple[Any, ...]
_NAN = "NaN"


@dataclass(frozen=True)
class Difference:
    """With `only_in_last_digits`, the rest is about doubles that are all but equal. `examples` holds row values."""

    message: str = ""
    examples: str = ""
    in_count: bool = False
    only_in_last_digits: bool = False


def compare(hive: Hive, view: Target, columns: Sequence[Column], source: Batches, count: int) -> Difference | None:
    """`source` gives BigQuery's `count` rows."""
    rows = hiveql.table_name(view)
    if count <= ROWS_FETCHED:
        ours = [
            tuple(as_compared(c, row[c.name]) for c in columns)
            for batch in source()
            for row in shape(batch, columns).to_pylist()
        ]
        listed = hiveql.names(column.name for column in columns)
        fetched = hive.query(
            f"SELECT {listed} FROM {rows} LIMIT {2 * ROWS_FETCHED}", QuerySettings.AS_AN_ANALYST, job=True
        )
        theirs = [tuple(map(from_hive, columns, row)) for row in fetched]
        difference, differing = _of_rows(columns, ours, theirs)
        # Hive prints some arrays and structs otherwise than it holds them.
        if not differing or not all(column.repeated or column.fields for column in differing):
            return difference
        return difference if _by_digest(hive, rows, columns, source) else None
    return _by_digest(hive, rows, columns, source)


def type_difference(hive: Hive, view: Target, columns: Sequence[Column]) -> str:
    def family(kind: str) -> str:
        return re.sub(rf"\b({'|'.join(INTEGERS)})\b(?!:)", "bigint", re.sub(r"\([\d,]+\)|`", "", kind)).replace(
            "varchar", "string"
        )

    for column, found in zip(columns, hive.describe(view).columns, strict=True):
        if "..." not in found.type and family(found.type) != family(column.hive_type()):
            return f"{column.name} is {found.type} in Hive, and should be {column.hive_type()}"
    return ""


def _by_digest(hive: Hive, rows: str, columns: Sequence[Column], source: Batches) -> Difference | None:
    def digests(of: Sequence[Column]) -> tuple[Digest, Digest]:
        hashes = (row_hashes(shape(batch, of), of) for batch in source() if len(batch))
        ours = total_digest(Digest(len(one), *map(int, one.sum(axis=0))) for one in hashes)
        return ours, totals.digests(hive, rows, (), of).get((), Digest())

    ours, theirs = digests(columns)
    if ours == theirs:
        return None
    if ours.rows != theirs.rows:
        return Difference(_counts(ours.rows, theirs.rows), in_count=True)
    exact = [column for column in columns if all(inner.type != "double" for _, inner in walk_columns([column]))]
    if len(exact) < len(columns) and (not exact or len(set(digests(exact))) == 1):
        return Difference(only_in_last_digits=True)
    first = next((column.source.name for column in exact if len(set(digests([column]))) > 1), None)
    return Difference(f"values differ in {first}" if first else "values have moved between rows")


def _of_rows(columns: Sequence[Column], ours: list[Row], theirs: list[Row]) -> tuple[Difference | None, list[Column]]:
    if Counter(ours) == Counter(theirs):
        return None, []
    if _nearly_the_same(ours, theirs):
        return Difference(only_in_last_digits=True), []
    differing = [
        c for n, c in enumerate(columns) if not _nearly_the_same(*([row[n] for row in rows] for rows in (ours, theirs)))
    ]
    in_count = len(ours) != len(theirs)
    shown = columns[:3] if in_count else list(dict.fromkeys([columns[0], *differing[:3]]))
    examples = []
    for side, these, others in (("BigQuery", ours, theirs), ("Hive", theirs, ours)):
        if row := next(iter(Counter(these) - Counter(others)), None):
            values = (f"{column.name} = {str(row[columns.index(column)])[:80]}" for column in shown)
            examples.append(f"only in {side}: {' and '.join(values)}")
    message = (
        f"values differ in {a_few([c.source.name for c in differing])}"
        if differing
        else "values have moved between rows"
    )
    return Difference(
        _counts(len(ours), len(theirs)) if in_count else message, "; ".join(examples), in_count
    ), [] if in_count else differing


def _counts(in_bigquery: int, in_hive: int) -> str:
    return f"Hive gives {counted(in_hive, 'row')} and BigQuery {in_bigquery:,}"


def _nearly_the_same(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    """A sum of doubles depends on their order."""

    def leaves(value: Any) -> Iterator[Any]:
        if isinstance(value, tuple):
            yield len(value)
            for inner in value:
                yield from leaves(inner)
        else:
            yield value

    def split(row: Any) -> tuple[str, list[float], list[float]]:
        parts = list(leaves(row))
        doubles = [one for one in parts if isinstance(one, float)]
        return (
            repr([float if isinstance(one, float) else one for one in parts]),
            [float(f"{one:.6g}") for one in doubles],
            doubles,
        )

    return len(ours) == len(theirs) and all(
        one[0] == other[0] and all(math.isclose(a, b, rel_tol=1e-9) for a, b in zip(one[2], other[2], strict=True))
        for one, other in zip(sorted(map(split, ours)), sorted(map(split, theirs)), strict=True)
    )


def from_hive(column: Column, value: Any) -> Any:
    try:
        is_printed = isinstance(value, str) and (column.repeated or column.fields)
        return as_compared(column, json.loads(value, parse_float=str, strict=False) if is_printed else value)
    except (ValueError, TypeError, KeyError, ArithmeticError):
        return str(value)


def as_compared(column: Column, value: Any, is_an_element: bool = False) -> Any:
    """BigQuery gives a NULL array as an empty one."""
    if column.repeated and not is_an_element:
        return tuple(as_compared(column, element, True) for element in value or ())
    if value is None:
        return None
    if column.fields:
        return tuple(as_compared(inner, value[inner.name]) for inner in column.fields)
    if column.type in ("double", "float"):
        return _NAN if math.isnan(float(value)) else float(value)
    if column.family == "decimal":
        return f"{Decimal(value):f}".rstrip("0").rstrip(".") if "." in f"{Decimal(value):f}" else f"{Decimal(value):f}"
    if column.type in ("date", "timestamp") and isinstance(value, str):
        return (date if column.type == "date" else datetime).fromisoformat(value)
    return value
