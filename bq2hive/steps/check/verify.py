"""The full proof: digests of whole rows from inside Hive against the same digests of the source's rows."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import pyarrow as pa

from bq2hive.core.model.names import Target
from bq2hive.core.model.schema import paths_of
from bq2hive.core.model.types import Column, only_paths
from bq2hive.core.plan.modes import Merge
from bq2hive.core.plan.records import TablePlan, Written
from bq2hive.core.plan.units import unit_of
from bq2hive.core.sizes import a_few, counted
from bq2hive.core.sql import hiveql
from bq2hive.core.sql.digest import ROW_HASH, Digest, has_arrays, total_digest
from bq2hive.core.stored.ledger import Load
from bq2hive.core.values.partitions import Values, describe
from bq2hive.steps.check import check, totals
from bq2hive.steps.check.rows import MOST_ROWS, ROWS_AT_ONCE, RowDifference, compare_rows, latest_of_each_key
from bq2hive.systems.hive import Hive

Digests = Mapping[Values, Digest]
_PARTITIONS_DIAGNOSED = 5


class ReadAgain(Protocol):
    def __call__(
        self, digests: Literal["rows", "columns", "each"], units: Collection[str], labels: Sequence[str] = ()
    ) -> Written:
        """Reads these units of the source, and takes their digests as `WriteSpec` says."""


@dataclass(frozen=True)
class Comparison:
    """`only_in_hive` counts the rows that an append or a merge rightly kept. `examples` holds row values."""

    status: Literal["verified", "differs", "source_changed"]
    message: str = ""
    examples: str = ""
    only_in_hive: int = 0


def compared_columns(plan: TablePlan) -> tuple[Column, ...]:
    """Hive keeps the values of a column that the source has dropped, and there is nothing to compare them with."""
    in_source = {path for fields in {table.fields for table in plan.facts.tables} for path in paths_of(fields)}
    return only_paths(plan.layout.columns, in_source) if plan.table.stored else plan.layout.columns


def digests_in_hive(hive: Hive, plan: TablePlan, load: Load) -> Digests:
    return totals.table_digests(hive, plan.request.target, load.definition, compared_columns(plan), load.row_counts)


def confirmed(plan: TablePlan, source: Digests, found: Digests, queried: Collection[str], read: ReadAgain) -> Digests:
    """BigQuery's own digests are trusted only where they match. The `queried` units that do not are downloaded."""
    units = _units_of(plan, wrong) if (wrong := check.differing(source, found)) else set()
    if units.isdisjoint(queried):
        return source
    others = {v: digest for v, digest in source.items() if plan.layout.aligned and unit_of(plan.table, v) not in units}
    return others | read("rows", units).digests


def compare(hive: Hive, plan: TablePlan, load: Load, source: Digests, found: Digests, read: ReadAgain) -> Comparison:
    """`plan` says which units have changed since `load`."""
    target, keys = plan.request.target, load.definition.key_names
    # BigQuery no longer has the kept rows, so all that can be compared is their count with the ledger's.
    kept_anywhere = bool(plan.retained) and not plan.layout.aligned
    kept = {p.values: p.rows for p in load.partitions if p.unit in plan.retained or kept_anywhere}
    if short := [values for values, rows in kept.items() if found.get(values, Digest()).rows != rows]:
        where = f" in {a_few([describe(keys, values) for values in short])}" if keys else ""
        remedy = "If only its entry is gone, `recover-partitions` restores it; BigQuery has no other copy."
        return Comparison("differs", f"Hive does not have the number of kept rows that was loaded{where}. {remedy}")
    differing = [values for values in check.differing(source, found) if kept_anywhere or values not in kept]
    if not differing:
        return Comparison("verified")
    moved_on, by_rows = plan.changed | plan.dropped, None
    if (plan.mode.keeps_old_rows or kept_anywhere) and _is_as_loaded(plan, load, found):
        # A key's latest row may be in any partition.
        compared = [values for values in {*source, *found} if values not in kept or kept_anywhere]
        by_rows = _compare_rows(
            hive, plan, load, compared if plan.request.options.latest_by else differing, found, read
        )
        if by_rows is None:
            cause = (
                f"Hive keeps rows that BigQuery no longer has, and over {MOST_ROWS:,} cannot be compared one by one."
            )
            return Comparison("source_changed", f"{cause} Each load was proved as it ran.")
        if not by_rows.only_in_source:
            return Comparison("verified", only_in_hive=by_rows.only_in_hive)

    def source_changed(values: Values) -> bool:
        if load.digest and not plan.layout.aligned and compared_columns(plan) == plan.layout.columns:
            return total_digest(found.values()) == load.digest
        return unit_of(plan.table, values) in moved_on if plan.layout.aligned else bool(moved_on)

    damaged = [values for values in differing if not source_changed(values)]
    if not damaged:
        where = f" in {a_few([describe(keys, values) for values in differing])}" if keys else ""
        remedy = "It is paused by a rollback." if plan.ledger and plan.ledger.paused else "Run again first."
        return Comparison("source_changed", f"BigQuery has changed{where} since the load. {remedy}")
    shown = damaged[:_PARTITIONS_DIAGNOSED]
    same_count = [values for values in shown if source.get(values, Digest()).rows == found.get(values, Digest()).rows]
    columns = _differing_columns(hive, target, plan, load, same_count, read) if same_count and not moved_on else {}
    by_rows = by_rows or _compare_rows(hive, plan, load, shown, found, read, most=ROWS_AT_ONCE)
    lines = []
    for values in shown:
        in_hive, in_source = (digests.get(values, Digest()).rows for digests in (found, source))
        what = (
            f"Hive has {counted(in_hive, 'row')} and BigQuery {in_source:,}" if in_hive != in_source else "rows differ"
        )
        if values in columns:
            what = (
                f"values differ in {', '.join(columns[values])}"
                if columns[values]
                else "values have moved between rows"
            )
        lines.append(f"{describe(keys, values)}: {what}" if keys else what)
    more = f"; and {counted(len(damaged) - len(shown), 'more partition')}" if len(damaged) > len(shown) else ""
    late = "If rows came late, widen `lookback` or remove `watermark`, and run. Otherwise reload"
    remedy = (
        f"{late if load.watermark else 'Reload'} it by adding `--force --table {plan.request.label}` to your `run`."
    )
    if load.has_history:
        remedy += " That loses the rows that only Hive still has."
    if keys and load.definition.table_type == "external" and any(values not in found for values in damaged):
        remedy += (
            " If a partition was only dropped from the catalogue, `recover-partitions` is enough; then verify again."
        )
    return Comparison(
        "differs", f"The copy differs: {'; '.join(lines)}{more}. {remedy}", by_rows.examples if by_rows else ""
    )


def _is_as_loaded(plan: TablePlan, load: Load, found: Digests) -> bool:
    whole_rows = compared_columns(plan) == plan.layout.columns
    pairs = [(partition, found.get(partition.values, Digest())) for partition in load.partitions]
    same = all(now == p.digest if p.digest and whole_rows else now.rows == p.rows for p, now in pairs)
    return same and found.keys() <= load.locations.keys()


def _units_of(plan: TablePlan, partitions: Collection[Values]) -> set[str]:
    return plan.units.keys() & {unit_of(plan.table, v) for v in partitions} if plan.layout.aligned else set(plan.units)


def _compare_rows(
    hive: Hive,
    plan: TablePlan,
    load: Load,
    partitions: Collection[Values],
    found: Digests,
    read: ReadAgain,
    most: int = MOST_ROWS,
) -> RowDifference | None:
    """With every partition that the same units feed. None if that makes too many rows."""
    units, rows, mode = _units_of(plan, partitions), hiveql.table_name(plan.request.target), plan.mode
    if plan.layout.aligned:
        concerned = {unit_of(plan.table, values) for values in partitions}
        found = {values: digest for values, digest in found.items() if unit_of(plan.table, values) in concerned}
        rows += f" WHERE {hiveql.in_partitions(load.definition.keys, found)}"
    count = sum(digest.rows for digest in found.values())
    if max(count, sum(plan.units[unit].rows or 0 for unit in units)) > most:
        return None
    latest_by = mode.hive_latest_by(plan.layout) if isinstance(mode, Merge) else None
    labels = _naming_columns(plan) if latest_by or count <= ROWS_AT_ONCE else []
    tables = read("each", units, list(dict.fromkeys([*labels, *filter(None, [latest_by])]))).each_row
    if not tables:
        return RowDifference(only_in_hive=count)
    source = pa.concat_tables(tables)
    if latest_by:
        source = latest_of_each_key(source, labels, latest_by).select([*labels, ROW_HASH])
    return compare_rows(hive, rows, compared_columns(plan), source, count)


def _naming_columns(plan: TablePlan) -> list[str]:
    """A merge's keys, BigQuery's primary key, or else the first few columns."""
    plain = {c.source.name.lower(): c.name for c in compared_columns(plan) if not (c.repeated or c.fields)}
    keys = [
        plain[name.lower()] for name in plan.request.options.keys or plan.table.primary_key if name.lower() in plain
    ]
    return keys or list(plain.values())[:3]


def _differing_columns(
    hive: Hive, target: Target, plan: TablePlan, load: Load, partitions: Sequence[Values], read: ReadAgain
) -> dict[Values, list[str]]:
    source = read("columns", _units_of(plan, partitions)).digests
    rows = f"{hiveql.table_name(target)} WHERE {hiveql.in_partitions(load.definition.keys, partitions)}"
    flat = [column for column in compared_columns(plan) if not has_arrays([column])]
    batches: list[list[Column]] = [[column] for column in compared_columns(plan) if column not in flat]
    batches += [flat[start : start + 200] for start in range(0, len(flat), 200)]
    differing: dict[Values, list[str]] = {values: [] for values in partitions}
    for batch in batches:
        groups = [[column] for column in batch]
        found = totals.grouped_digests(hive, rows, load.definition.key_names, groups, load.rows_in(partitions))
        for values, digests in found.items():
            pairs = zip(batch, digests, strict=True)
            differing[values] += [c.source.name for c, digest in pairs if source.get((*values, c.name)) != digest]
    return differing
