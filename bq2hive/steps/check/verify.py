"""The full proof: digests of whole rows from inside Hive against the same digests of the source's rows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from bq2hive.core.model.names import Target
from bq2hive.core.model.schema import paths_of
from bq2hive.core.model.types import Column, only_paths
from bq2hive.core.plan.records import TablePlan
from bq2hive.core.plan.units import unit_of
from bq2hive.core.sizes import a_few, counted
from bq2hive.core.sql import hiveql
from bq2hive.core.sql.digest import Digest, has_arrays, total_digest
from bq2hive.core.stored.ledger import Load
from bq2hive.core.values.partitions import Values, describe
from bq2hive.steps.check import check
from bq2hive.systems.hive import Hive

Digests = Mapping[Values, Digest]
ColumnDigests = Callable[[Collection[str]], Digests]
"""Reads the given units again, and gives a digest for each partition and column."""
_PARTITIONS_DIAGNOSED = 5


@dataclass(frozen=True)
class Comparison:
    status: Literal["verified", "differs", "source_changed"]
    message: str = ""


def compared_columns(plan: TablePlan) -> tuple[Column, ...]:
    """Hive keeps the values of a column that the source has dropped, and there is nothing to compare them with."""
    in_source = {path for fields in {table.fields for table in plan.facts.tables} for path in paths_of(fields)}
    return only_paths(plan.layout.columns, in_source) if plan.table.stored else plan.layout.columns


def compare(hive: Hive, plan: TablePlan, load: Load, source: Digests, by_column: ColumnDigests) -> Comparison:
    """`plan` says which units have changed since `load`."""
    target, keys = plan.request.target, load.definition.key_names
    found = check.hive_digests(hive, hiveql.table_name(target), keys, compared_columns(plan))
    # BigQuery no longer has the kept rows, so all that can be compared is their count with the ledger's.
    kept = {
        p.values: p.rows
        for p in load.partitions
        if p.unit in plan.retained or (plan.retained and not plan.layout.aligned)
    }
    if short := [values for values, rows in kept.items() if found.get(values, Digest()).rows != rows]:
        where = f" in {a_few([describe(keys, values) for values in short])}" if keys else ""
        remedy = "If only its entry is gone, `recover-partitions` restores it; BigQuery has no other copy."
        return Comparison("differs", f"Hive does not have the number of kept rows that was loaded{where}. {remedy}")
    if plan.retained and not plan.layout.aligned:
        return Comparison(
            "source_changed", "Hive keeps rows that have gone from BigQuery, so the two cannot be compared."
        )
    differing = [values for values in check.differing(source, found) if values not in kept]
    if not differing:
        return Comparison("verified")
    as_loaded = all(found.get(p.values, Digest()).rows == p.rows for p in load.partitions)
    if (latest_by := plan.request.options.latest_by) and as_loaded:
        cause = f"Hive has only each key's row with the highest {latest_by}, and keeps deleted ones"
        return Comparison("source_changed", f"{cause}, so the two cannot be compared. Each merge was proved as it ran.")
    moved_on = plan.changed | plan.dropped

    def source_changed(values: Values) -> bool:
        if load.has_history and found.get(values, Digest()).rows >= source.get(values, Digest()).rows:
            return True
        if load.digest and not plan.layout.aligned and compared_columns(plan) == plan.layout.columns:
            return total_digest(found.values()) == load.digest
        return unit_of(plan.table, values) in moved_on if plan.layout.aligned else bool(moved_on)

    damaged = [values for values in differing if not source_changed(values)]
    if not damaged:
        where = f" in {a_few([describe(keys, values) for values in differing])}" if keys else ""
        if load.has_history and not moved_on:
            cause = f"Hive has other rows than BigQuery{where}, and no fewer."
            return Comparison(
                "source_changed", f"{cause} `mode: {load.mode}` keeps old rows, so the two cannot be compared."
            )
        remedy = "It is paused by a rollback." if plan.ledger and plan.ledger.paused else "Run again first."
        return Comparison("source_changed", f"BigQuery has changed{where} since the load. {remedy}")
    shown = damaged[:_PARTITIONS_DIAGNOSED]
    same_count = [values for values in shown if source.get(values, Digest()).rows == found.get(values, Digest()).rows]
    columns = _differing_columns(hive, target, plan, load, same_count, by_column) if same_count and not moved_on else {}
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
    return Comparison("differs", f"The copy differs: {'; '.join(lines)}{more}. {remedy}")


def _differing_columns(
    hive: Hive, target: Target, plan: TablePlan, load: Load, partitions: Sequence[Values], by_column: ColumnDigests
) -> dict[Values, list[str]]:
    source = by_column(
        {unit_of(plan.table, values) for values in partitions} if plan.layout.aligned else set(plan.units)
    )
    rows = f"{hiveql.table_name(target)} WHERE {hiveql.in_partitions(load.definition.keys, partitions)}"
    flat = [column for column in compared_columns(plan) if not has_arrays([column])]
    batches: list[list[Column]] = [[column] for column in compared_columns(plan) if column not in flat]
    batches += [flat[start : start + 200] for start in range(0, len(flat), 200)]
    differing: dict[Values, list[str]] = {values: [] for values in partitions}
    for batch in batches:
        found = check.grouped_digests(hive, rows, load.definition.key_names, [[column] for column in batch])
        for values, digests in found.items():
            pairs = zip(batch, digests, strict=True)
            differing[values] += [c.source.name for c, digest in pairs if source.get((*values, c.name)) != digest]
    return differing
