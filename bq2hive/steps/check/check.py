"""The checks that a load passes before it is published."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from bq2hive.core.errors import Failed, Refused
from bq2hive.core.model.definition import Definition
from bq2hive.core.model.names import Target
from bq2hive.core.plan.layout import Layout
from bq2hive.core.plan.operations import CheckDigests, Digests
from bq2hive.core.plan.records import Written
from bq2hive.core.sizes import a_few
from bq2hive.core.sql import hiveql
from bq2hive.core.sql.digest import Digest
from bq2hive.core.sql.readback import Sample, hash_values
from bq2hive.core.values.partitions import Values, describe, sort_key
from bq2hive.steps.check import totals
from bq2hive.systems.hive import Hive
from bq2hive.systems.hive_output import Description

_SAMPLES_PER_QUERY = 25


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
    if definition.keys and (differing := set(hive.listed_partitions(table)) ^ set(wanted)):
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


def check_digests(hive: Hive, wanted: CheckDigests) -> None:
    keys, expected = wanted.definition.key_names, wanted.expected
    if isinstance(expected, str):
        expected = totals.digests(hive, f"({expected}) changes", keys, wanted.columns)
    rows, only = {values: digest.rows for values, digest in expected.items()}, expected if wanted.has_others else None
    found = totals.table_digests(hive, wanted.table, wanted.definition, wanted.columns, rows, only)
    if wanted.published and differing(expected, found):
        cause = "After Hive applied the checked rows, the table does not hold what it should."
        raise Failed(cause, "If nothing else writes to it, reload it with --force.", "digest_mismatch")
    require_same_digests(keys, expected, found)


def require_same_digests(keys: Sequence[str], expected: Digests, found: Digests) -> None:
    if wrong := differing(expected, found):
        where = f" in {describe(keys, wrong[0])}" if keys else ""
        made, given = (digests.get(wrong[0], Digest()).rows for digests in (found, expected))
        cause = f"What Hive made of the rows{where} is not what it was given ({made:,} rows from {given:,})."
        raise Refused(cause, "Try the other `format`, or keep unusual columns as text with `types`.", "digest_mismatch")


def differing(expected: Digests, found: Digests) -> list[Values]:
    return sorted((values for values in {*expected, *found} if expected.get(values) != found.get(values)), key=sort_key)
