"""Builds the ledger's record of a table after a load, from the plan and from what was written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from bq2hive.core import drift, watermarks
from bq2hive.core.digest import total_digest
from bq2hive.core.encodings import Encoding
from bq2hive.core.errors import Refused
from bq2hive.core.hazards import Findings
from bq2hive.core.ledger import Ledger, Load, Partition, Unit
from bq2hive.core.partitions import MAX_PARTITIONS, Values, folder_name, sort_key
from bq2hive.core.records import TablePlan, Written
from bq2hive.core.types import moved_paths
from bq2hive.core.units import unit_of


def kept_keys(plan: TablePlan, written: Written) -> tuple[str, ...]:
    """Once a key's column has had to stay in the table it stays for good, so that analysts' queries keep working."""
    before = plan.published.kept_keys if plan.published and plan.published.keys == plan.layout.keys else ()
    return tuple(sorted((written.lossy_keys | set(before)) & plan.layout.key_columns()))


def findings_that_matter(plan: TablePlan, written: Written) -> Findings:
    unread = plan.layout.key_columns(kept_keys(plan, written))
    found = {
        hazard: {path: example for path, example in paths.items() if path not in unread}
        for hazard, paths in written.findings.items()
    }
    return {hazard: paths for hazard, paths in found.items() if paths}


def load_of_files(plan: TablePlan, load_id: str, encoding: Encoding, written: Written) -> Load:
    rows: Counter[Values] = Counter()
    for file in written.files:
        rows[file.partition] += file.rows
    names = [key.name for key in plan.layout.keys]
    fresh = [
        Partition(values, f"{plan.root}/loads/{load_id}/{folder_name(names, values)}".rstrip("/"), count)
        for values, count in rows.items()
    ]
    return next_load(plan, load_id, encoding, written, fresh)


def next_load(
    plan: TablePlan,
    load_id: str,
    encoding: Encoding,
    written: Written,
    fresh: Sequence[Partition],
    emptied: Collection[Values] = (),
) -> Load:
    """`fresh` partitions replace those of the same values, and `emptied` ones go."""
    options, base, layout = plan.job.options, plan.builds_on, plan.layout
    if layout.aligned:
        fresh = [replace(partition, unit=unit_of(plan.table, partition.values)) for partition in fresh]
    partitions = {
        partition.values: partition for partition in staying_partitions(plan) if partition.values not in emptied
    }
    partitions |= {partition.values: partition for partition in fresh}
    if len(partitions) > MAX_PARTITIONS:
        raise too_many_partitions()
    kept = kept_keys(plan, written)
    return Load(
        id=load_id,
        root=plan.root,
        definition=layout.definition(encoding.format, kept),
        encoding=encoding.name,
        fields=drift.without_descriptions(plan.table.fields),
        moved=moved_paths(layout.columns),
        partitioning=plan.table.partitioning,
        keys=layout.keys,
        kept_keys=kept,
        where=options.where or "",
        mode=options.mode,
        has_history=options.mode != "overwrite" and bool(base or options.latest_by),
        hazards=tuple(sorted({*findings_that_matter(plan, written), *(base.hazards if base else ())})),
        units=_units(plan, written, fresh),
        partitions=tuple(partitions[values] for values in sorted(partitions, key=sort_key)),
        fingerprint=plan.fingerprint,
        snapshot_ms=plan.snapshot_ms if plan.table.stored else None,
        watermark=_watermark(plan, written),
        digest=total_digest(written.digests.values()) if written.digests and not base else None,
        view_sql=plan.table.view_sql,
        lookback=(options.lookback or "") if options.watermark else None,
    )


def staying_partitions(plan: TablePlan) -> list[Partition]:
    leaving = plan.changed | plan.dropped if plan.job.options.mode == "overwrite" else frozenset()
    return [p for p in (plan.builds_on.partitions if plan.builds_on else ()) if p.unit not in leaving]


def next_ledger(plan: TablePlan, load: Load) -> Ledger:
    """Hive deletes a managed table's old files, so there is nothing to go back to."""
    old = plan.published
    reversible = old and old.definition.table_type == load.definition.table_type == "external"
    return Ledger(str(plan.job.source), str(plan.job.target), load, old if reversible else None)


def too_many_partitions() -> Refused:
    cause = f"The table would have more than {MAX_PARTITIONS:,} partitions."
    return Refused(cause, "Choose a coarser `partition_by`.", "too_many_partitions")


def _units(plan: TablePlan, written: Written, fresh: Sequence[Partition]) -> dict[str, Unit]:
    before = plan.builds_on.units if plan.builds_on else {}
    units = {
        key: replace(unit, kept=key in plan.kept)
        for key, unit in before.items()
        if key in plan.units or key in plan.kept
    }
    in_hive: Counter[str | None] = Counter()
    for partition in fresh:
        in_hive[partition.unit] += partition.rows
    for key in plan.changed:
        source = plan.units[key]
        rows = in_hive[key] if plan.layout.aligned else written.rows if len(plan.units) == 1 else source.rows or 0
        units[key] = Unit(rows, source.fingerprint, plan.snapshot_ms, reader=written.readers.get(key, "none"))
    return dict(sorted(units.items()))


def _watermark(plan: TablePlan, written: Written) -> tuple[str, int] | None:
    if not plan.job.options.watermark:
        return None
    column = plan.layout.column(plan.job.options.watermark, "watermark")
    before = plan.builds_on.watermark if plan.builds_on else None
    marks = [before[1]] if before and before[0] == column.name else []
    if written.highest is not None:
        marks.append(watermarks.capped(column, written.highest, plan.snapshot_ms or 0))
    return (column.name, max(marks)) if marks else None
