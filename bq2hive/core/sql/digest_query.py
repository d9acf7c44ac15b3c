"""The query that computes the digests of `digest`, and its words in Hive. `source_digest` has BigQuery's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol

from bq2hive.core.model.types import Column
from bq2hive.core.sql.digest import PIECE_DIGITS, element_of, has_arrays
from bq2hive.core.sql.hiveql import map_entry, quote
from bq2hive.core.sql.sums import Sums, as_texts

Value = tuple[Column, str]
"""A column or field, and the expression for it."""


class Dialect(Protocol):
    """Each method takes and gives SQL."""

    row_id: str

    def member(self, struct: str, column: Column) -> str:
        """With no `struct`, a column of the table."""

    def text(self, column: Column, value: str) -> str:
        """Of a scalar. It is never NULL."""

    def size(self, array: str) -> str: ...

    def places(self, count: str, name: str) -> str:
        """What follows a table in FROM to repeat each row `count` times, numbered from 0 as `name`."""

    def elements(self, column: Column, array: str, place: str) -> list[Value]:
        """NULL past the end."""

    def md5(self, texts: Sequence[str]) -> str: ...

    def number(self, hex_digits: str) -> str: ...


class _Hive:
    row_id = "uuid()"
    _FORMS = {
        "boolean": "lower(CAST({value} AS STRING))",
        # A cast of a decimal is NULL above 20 digits on some Hives, and has an exponent on Spark.
        "decimal": "regexp_replace(format_number({value}, {scale}), '[^0-9-]', '')",
        "string": "concat(CAST(length({value}) AS STRING), ':', {value})",
        "binary": "lower(hex({value}))",
    }

    def member(self, struct: str, column: Column) -> str:
        return f"{struct}.{quote(column.name)}" if struct else quote(column.name)

    def text(self, column: Column, value: str) -> str:
        if column.family in ("float", "double"):
            return f"printf('%a', CAST({value} AS DOUBLE))"
        form = self._FORMS.get(column.family, "CAST({value} AS STRING)")
        return f"coalesce({form.format(value=value, scale=column.type.rstrip(')').rpartition(',')[2])}, '-')"

    def size(self, array: str) -> str:
        return f"size({array})"

    def places(self, count: str, name: str) -> str:
        return f"LATERAL VIEW posexplode(split(space({count} - 1), ' ')) each_{name} AS {name}, blank_{name}"

    def elements(self, column: Column, array: str, place: str) -> list[Value]:
        # In ANSI mode an index past the end is an error, while a NULL index gives NULL everywhere.
        index = f"if({place} < size({array}), {place}, NULL)"
        if column.type != "map":
            return [(element_of(column), f"{array}[{index}]")]
        return list(zip(column.fields, map_entry(array, index), strict=True))

    def md5(self, texts: Sequence[str]) -> str:
        return f"md5(concat_ws(',', {', '.join(texts)}))"

    def number(self, hex_digits: str) -> str:
        return f"CAST(conv({hex_digits}, 16, 10) AS BIGINT)"


_HIVE = _Hive()


def digest_query(source: str, keys: Sequence[str], groups: Sequence[Sequence[Column]]) -> Sums:
    """For each partition of `source` in Hive: its keys, its row count, and two sums for each group of columns.

    `source` is what follows FROM. Columns with arrays must be the only group.
    """
    return summed_digests(_HIVE, source, as_texts(keys), groups)


def summed_digests(sql: Dialect, source: str, keys: Sequence[str], groups: Sequence[Sequence[Column]]) -> Sums:
    """Like `digest_query`, in any dialect. The `keys` are expressions."""
    carried, hashed = _hashed_rows(sql, source, keys, groups)
    pieces = [piece for number in range(len(groups)) for piece in _pieces(sql, f"hash_{number}")]
    return Sums(f"({hashed}) hashed", carried, pieces)


def row_hash_query(source: str, labels: Sequence[str], columns: Sequence[Column], part: int, parts: int) -> str:
    """For one part of the rows, chosen by their hashes: each one's hash as one number, and its `labels` as text."""
    carried, hashed = _hashed_rows(_HIVE, source, as_texts(labels), [columns])
    number = f" * {16**PIECE_DIGITS} + ".join(_pieces(_HIVE, "hash_0"))
    return f"SELECT {', '.join([number, *carried])} FROM ({hashed}) hashed WHERE ({number}) % {parts} = {part}"


def _hashed_rows(
    sql: Dialect, source: str, keys: Sequence[str], groups: Sequence[Sequence[Column]]
) -> tuple[list[str], str]:
    """With the names that the `keys` have in it."""
    carried = [f"key_{number}" for number in range(len(keys))]
    named_keys = [f"{key} AS {alias}" for key, alias in zip(keys, carried, strict=True)]
    if has_arrays(groups[0]):
        return carried, _spread_out(sql, source, named_keys, carried, groups[0])
    texts = ([text for one in group for text, _ in _parts(sql, one, sql.member("", one))] for group in groups)
    hashes = (f"{sql.md5(parts)} AS hash_{number}" for number, parts in enumerate(texts))
    return carried, f"SELECT {', '.join([*named_keys, *hashes])} FROM {source}"


def _spread_out(sql: Dialect, source: str, named_keys: list[str], keys: list[str], columns: Sequence[Column]) -> str:
    level = [(column, sql.member("", column)) for column in columns]
    carried, prefix, depth = [*named_keys, f"{sql.row_id} AS row_id"], list[str](), 0
    while True:
        parts = [part for column, value in level for part in _parts(sql, column, value)]
        arrays = [(*array, f"array_{depth}_{n}") for n, array in enumerate(array for _, array in parts if array)]
        items = [*carried, f"{sql.md5([*prefix, *(text for text, _ in parts)])} AS line_{depth}"]
        query = f"SELECT {', '.join([*items, *(f'{value} AS {alias}' for _, value, alias in arrays)])} FROM {source}"
        if not arrays:
            break
        longest = f"greatest(1, {', '.join(f'coalesce({sql.size(alias)}, 0)' for *_, alias in arrays)})"
        source = f"({query}) depth_{depth} {sql.places(longest, f'place_{depth}')}"
        level = [pair for column, _, alias in arrays for pair in sql.elements(column, alias, f"place_{depth}")]
        carried, prefix = [*keys, "row_id"], [f"line_{depth}", f"CAST(place_{depth} AS STRING)"]
        depth += 1
    row_hash = sql.md5([f"CAST(sum({piece}) AS STRING)" for piece in _pieces(sql, f"line_{depth}")])
    return f"SELECT {', '.join([*keys, f'{row_hash} AS hash_0'])} FROM ({query}) spread GROUP BY {', '.join(carried)}"


def _parts(sql: Dialect, column: Column, value: str) -> Iterator[tuple[str, Value | None]]:
    """The texts of one value, each with the array that it stands for, if it does."""
    if column.repeated:
        yield f"CAST(coalesce({sql.size(value)}, -1) AS STRING)", (column, value)
    elif column.fields:
        yield f"if({value} IS NULL, '-', 's')", None
        for field in column.fields:
            yield from _parts(sql, field, sql.member(value, field))
    else:
        yield sql.text(column, value), None


def _pieces(sql: Dialect, md5: str) -> list[str]:
    return [sql.number(f"substr({md5}, {1 + n * PIECE_DIGITS}, {PIECE_DIGITS})") for n in (0, 1)]
