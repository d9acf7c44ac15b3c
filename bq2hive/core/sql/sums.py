"""A query that counts rows and adds up numbers, for each value of some keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from bq2hive.core.sql.hiveql import quote


@dataclass(frozen=True)
class Sums:
    """`source` is what follows FROM, and the others are expressions. An answer has keys, a count, and the sums."""

    source: str
    keys: Sequence[str]
    numbers: Sequence[str] = ()

    def grouped(self) -> str:
        items = [*self.keys, "count(*)", *(f"sum({number})" for number in self.numbers)]
        grouping = f" GROUP BY {', '.join(self.keys)}" if self.keys else ""
        return f"SELECT {', '.join(items)} FROM {self.source}{grouping}"

    def row_by_row(self, limit: int) -> str:
        """Each row is a group of its own, which Hive answers without a job."""
        return f"SELECT {', '.join([*self.keys, '1', *self.numbers])} FROM {self.source} LIMIT {limit}"


def as_texts(names: Sequence[str]) -> list[str]:
    return [f"CAST({quote(name)} AS STRING)" for name in names]
