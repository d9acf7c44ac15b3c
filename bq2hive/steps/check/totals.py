"""Has Hive count rows and take their digests, by partition.

A job takes seconds to start, so where the caller expects few `rows`, Hive hashes each and they are added up here.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from bq2hive.core.model.definition import Definition
from bq2hive.core.model.names import Target
from bq2hive.core.model.types import Column
from bq2hive.core.sql import hiveql
from bq2hive.core.sql.digest import Digest
from bq2hive.core.sql.digest_query import digest_query
from bq2hive.core.sql.sums import Sums, as_texts
from bq2hive.core.values.partitions import DEFAULT_PARTITION, Values, sort_key
from bq2hive.systems.hive import Hive, QuerySettings

_MOST_ROWS_WITHOUT_A_JOB = 50_000
# A MapReduce task goes through all the partitions of its job for each file that it opens.
_PARTITIONS_PER_JOB, _PARTITIONS_PER_JOB_ON_TEZ = 100, 1000


def added_up(hive: Hive, query: Sums, rows: int | None) -> dict[Values, list[int]]:
    """The count and the sums of each group that has rows. `rows` is how many Hive should have to read, if known."""
    answer: Sequence[Sequence[Any]] | None = None
    if rows is not None and rows <= _MOST_ROWS_WITHOUT_A_JOB:
        answer = hive.query(query.row_by_row(_MOST_ROWS_WITHOUT_A_JOB + 1), QuerySettings.ROW_BY_ROW, job=True)
    if answer is None or len(answer) > _MOST_ROWS_WITHOUT_A_JOB:
        answer = hive.query(query.grouped(), QuerySettings.ROW_BY_ROW, job=True)
    groups, keys = defaultdict[Values, list[Sequence[int]]](list), len(query.keys)
    for row in answer:
        if row[keys]:
            groups[key_values(row[:keys])].append(row[keys:])
    return {values: list(map(sum, zip(*group, strict=True))) for values, group in groups.items()}


def row_counts(hive: Hive, source: str, keys: Sequence[str], rows: int | None = None) -> dict[Values, int]:
    """`source` is what follows FROM."""
    return {values: count for values, (count,) in added_up(hive, Sums(source, as_texts(keys)), rows).items()}


def digests(
    hive: Hive, source: str, keys: Sequence[str], columns: Sequence[Column], rows: int | None = None
) -> dict[Values, Digest]:
    return {values: found[0] for values, found in grouped_digests(hive, source, keys, [columns], rows).items()}


def grouped_digests(
    hive: Hive, source: str, keys: Sequence[str], groups: Sequence[Sequence[Column]], rows: int | None = None
) -> dict[Values, list[Digest]]:
    return {
        values: [Digest(count, *sums[n : n + 2]) for n in range(0, len(sums), 2)]
        for values, (count, *sums) in added_up(hive, digest_query(source, keys, groups), rows).items()
    }


def table_digests(
    hive: Hive,
    table: Target,
    definition: Definition,
    columns: Sequence[Column],
    expected_rows: Mapping[Values, int],
    only: Collection[Values] | None = None,
) -> dict[Values, Digest]:
    found: dict[Values, Digest] = {}
    for source, rows in in_batches(hive, table, definition, expected_rows, only):
        found |= digests(hive, source, definition.key_names, columns, rows)
    return found


def in_batches(
    hive: Hive,
    table: Target,
    definition: Definition,
    expected_rows: Mapping[Values, int],
    only: Collection[Values] | None = None,
) -> list[tuple[str, int]]:
    """Shares out the partitions that Hive lists, or `only` some, since a job over thousands can exhaust HiveServer2.

    Each batch is what follows FROM, which ends in a condition, with the rows that it should have.
    """
    name = hiveql.table_name(table)
    partitions = (
        sorted(hive.listed_partitions(table) if only is None else only, key=sort_key) if definition.keys else []
    )
    if not definition.keys or (only is None and len(partitions) <= _PARTITIONS_PER_JOB):
        return [(f"{name} WHERE TRUE", sum(expected_rows.values()))]
    step = _PARTITIONS_PER_JOB_ON_TEZ if hive.is_on_tez else _PARTITIONS_PER_JOB
    return [
        (f"{name} WHERE {hiveql.in_partitions(definition.keys, batch)}", sum(expected_rows.get(v, 0) for v in batch))
        for batch in (partitions[start : start + step] for start in range(0, len(partitions), step))
    ]


def key_values(cells: Sequence[str | None]) -> Values:
    return tuple(None if cell == DEFAULT_PARTITION else cell for cell in cells)
