"""The checks that a load passes before it is published."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from bq2hive.core.errors import Failed, Refused
from bq2hive.core.model.definition import Definition
from bq2hive.core.model.names import Target
from bq2hive.core.model.types import Column
from bq2hive.core.plan.layout import Layout
from bq2hive.core.plan.operations import CheckDigests
from bq2hive.core.plan.records import Written
from bq2hive.core.sizes import a_few
from bq2hive.core.sql import hiveql, rewrite_sql
from bq2hive.core.sql.digest import Digest
from bq2hive.core.sql.digest_query import digest_query
from bq2hive.core.sql.readback import Sample, hash_values
from bq2hive.core.values.partitions import DEFAULT_PARTITION, Values, describe, parse_name, sort_key
from bq2hive.systems.hive import Hive, QuerySettings
from bq2hive.systems.hive_output import Description

_SAMPLES_PER_QUERY = 25
# A MapReduce task goes through all the partitions of its job for each file that it opens.
_PARTITIONS_PER_JOB, _PARTITIONS_PER_JOB_ON_TEZ = 100, 1000


def check_footers(layout: Layout, written: Written) -> None:
    """The files' own footers must add up to the rows read, and give the very types that the preview showed."""
    in_footers = sum(file.rows for file in written.files)
    if in_footers != written.rows:
        raise Failed(
            f"{written.rows:,} rows were read, but the files hold {in_footers:,}.", "Run again.", "count_mismatch"
        )
    predicted = tuple((column.name, column.hive_type()) for column in layout.file_columns)
    for inferred in {file.columns for file in written.files} - {predicted}:
        name, kind = min(set(inferred) ^ set(predicted), default=("their order", ""))
        raise Failed(f"The files' schema is not the planned one: see {name} {kind}.", "Run again.", "schema_mismatch")


def check_partitions(hive: Hive, table: Target, definition: Definition, wanted: Collection[Values]) -> None:
    if definition.keys and (differing := set(listed_partitions(hive, table)) ^ set(wanted)):
        shown = describe(definition.key_names, min(differing, key=sort_key))
        remedy = "Keep that column as text with `types`, or partition by another."
        raise Refused(
            f"The metastore did not keep the partition {shown} as it was given.", remedy, "read_back_mismatch"
        )


def lost_comments(hive: Hive, table: Target, definition: Definition) -> list[str]:
    """A note, if the metastore has not kept their letters."""

    def comments(of: Definition | Description) -> dict[str, str]:
        return {"the table": of.comment} | {column.name: column.comment for column in (*of.columns, *of.keys)}

    doubtful = {name: text for name, text in comments(definition).items() if beyond_latin_1(text)}
    kept = comments(hive.describe(table)) if doubtful else {}
    lost = [name for name, text in doubtful.items() if kept.get(name, "").count("?") > text.count("?")]
    return (
        [f"The metastore holds only Latin-1, so the comment of {a_few(lost)} shows other letters as `?`."]
        if lost
        else []
    )


def beyond_latin_1(text: str) -> bool:
    return max(text, default="") > "\xff"


def listed_partitions(hive: Hive, table: Target) -> dict[Values, str]:
    """Each partition's name, which is also the folder that Hive gives it."""
    return {tuple(parse_name(name).values()): name for name in hive.partition_names(table)}


def in_batches(hive: Hive, table: Target, definition: Definition) -> list[str]:
    """Conditions that share out the partitions that Hive lists. A job over thousands can exhaust HiveServer2."""
    listed = sorted(listed_partitions(hive, table), key=sort_key) if definition.keys else []
    if len(listed) <= _PARTITIONS_PER_JOB:
        return ["TRUE"]
    step = _PARTITIONS_PER_JOB_ON_TEZ if hive.is_on_tez else _PARTITIONS_PER_JOB
    starts = range(0, len(listed), step)
    return [hiveql.in_partitions(definition.keys, listed[start : start + step]) for start in starts]


def read_back(hive: Hive, table: Target, definition: Definition, samples: Sequence[Sample]) -> None:
    """Hive starts with whichever file of the partition it likes, so its first rows must be those of any one sample."""
    misread: list[list[str]] = []
    for start in range(0, len(samples), _SAMPLES_PER_QUERY):
        batch = samples[start : start + _SAMPLES_PER_QUERY]
        # Whole columns come from the star, since Hive 4 takes minutes to compile a list of thousands.
        star = [] if any(sample.large for sample in samples) else ["*"]
        starred = [hiveql.quote(column.name) for column in (*definition.columns, *definition.keys) if star]
        parts = sorted({expression for sample in batch for expression in sample.hashes} - set(starred))
        where = f" WHERE {hiveql.in_partitions(definition.keys, [batch[0].partition])}" if definition.keys else ""
        limit = max(sample.rows for sample in batch)
        items = ", ".join([*star, *map(hive.leaf, parts)])
        rows = hive.query(f"SELECT {items} FROM {hiveql.table_name(table)}{where} LIMIT {limit}")
        columns = dict(zip([*starred, *parts], zip(*rows, strict=True), strict=False))
        for sample in batch:
            misread.append([e for e, h in sample.hashes.items() if hash_values(columns.get(e, ())[: sample.rows]) != h])
            if not misread[-1]:
                return
    if misread:
        shown = ", ".join(min(misread, key=len)[:10]).replace("`", "")
        remedy = "Try the other `format`, or keep these as text with `types`."
        raise Refused(f"Hive read back other values than the source's in {shown}.", remedy, "read_back_mismatch")


def hive_digests(hive: Hive, source: str, keys: Sequence[str], columns: Sequence[Column]) -> dict[Values, Digest]:
    return {values: digests[0] for values, digests in grouped_digests(hive, source, keys, [columns]).items()}


def grouped_digests(
    hive: Hive, source: str, keys: Sequence[str], groups: Sequence[Sequence[Column]]
) -> dict[Values, list[Digest]]:
    found = {}
    for row in hive.query(digest_query(source, keys, groups), QuerySettings.ROW_BY_ROW, job=True):
        count, *sums = row[len(keys) :]
        if count:
            found[key_values(row[: len(keys)])] = [Digest(count, *sums[n : n + 2]) for n in range(0, len(sums), 2)]
    return found


def row_counts(hive: Hive, source: str, keys: Sequence[str]) -> dict[Values, int]:
    """`source` is what follows FROM."""
    rows = hive.query(rewrite_sql.count_by_partition(source, keys), QuerySettings.ROW_BY_ROW, job=True)
    return {key_values(row[:-1]): row[-1] for row in rows if row[-1]}


def check_digests(hive: Hive, wanted: CheckDigests) -> None:
    keys, expected = wanted.definition.key_names, wanted.expected
    if isinstance(expected, str):
        expected = hive_digests(hive, f"({expected}) changes", keys, wanted.columns)
    found = hive_digests(hive, wanted.rows, keys, wanted.columns)
    if not (wrong := differing(expected, found)):
        return
    if wanted.published:
        cause = "After Hive applied the checked rows, the table does not hold what it should."
        raise Failed(cause, "If nothing else writes to it, reload it with --force.", "digest_mismatch")
    where = f" in {describe(keys, wrong[0])}" if keys else ""
    made, given = (digests.get(wrong[0], Digest()).rows for digests in (found, expected))
    cause = f"What Hive made of the rows{where} is not what it was given ({made:,} rows from {given:,})."
    raise Refused(cause, "Try the other `format`, or keep unusual columns as text with `types`.", "digest_mismatch")


def key_values(cells: Sequence[str | None]) -> Values:
    return tuple(None if cell == DEFAULT_PARTITION else cell for cell in cells)


def differing(expected: Mapping[Values, Digest], found: Mapping[Values, Digest]) -> list[Values]:
    return sorted((values for values in {*expected, *found} if expected.get(values) != found.get(values)), key=sort_key)
