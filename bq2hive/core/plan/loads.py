"""Builds the ledger's record of a table after a load, from the plan and from what was written."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from posixpath import basename

from bq2hive.core.model import drift
from bq2hive.core.model.schema import paths_of
from bq2hive.core.model.types import hive_columns_of, source_paths
from bq2hive.core.plan import watermarks
from bq2hive.core.plan.changes import RemoveEarlierLoads, RunAfterPublish, find
from bq2hive.core.plan.guard import reach_of
from bq2hive.core.plan.modes import AddFiles, Merge
from bq2hive.core.plan.records import StagedFile, TablePlan, Written
from bq2hive.core.plan.units import unit_of
from bq2hive.core.sql.digest import total_digest
from bq2hive.core.stored.ledger import Ledger, Load, Partition, Unit, files_signature
from bq2hive.core.values.encodings import Encoding
from bq2hive.core.values.hazards import CLOCK_GAP, TIME_SPANS, Findings
from bq2hive.core.values.partitions import MAX_PARTITIONS, Values, folder_name, sort_key, too_many_partitions


def keys_with_column(plan: TablePlan, written: Written) -> tuple[str, ...]:
    """Once a key's column has had to stay in the table it stays for good, so that analysts' queries keep working."""
    before = plan.published.keys_with_column if plan.published and plan.published.keys == plan.layout.keys else ()
    return tuple(sorted((written.lossy_keys | set(before)) & plan.layout.key_columns()))


def findings_that_matter(plan: TablePlan, written: Written) -> Findings:
    unread = plan.layout.key_columns(keys_with_column(plan, written))
    found = {
        hazard: {path: example for path, example in paths.items() if path not in unread}
        for hazard, paths in written.findings.items()
    }
    return {hazard: paths for hazard, paths in found.items() if paths}


def partitions_of_files(plan: TablePlan, load_id: str, written: Written) -> list[Partition]:
    files: dict[Values, list[StagedFile]] = defaultdict(list)
    for file in written.files:
        files[file.partition].append(file)
    names = [key.name for key in plan.layout.keys]
    return [
        Partition(
            values,
            f"{plan.facts.root}/loads/{load_id}/{folder_name(names, values)}".rstrip("/"),
            sum(file.rows for file in inside),
            files=files_signature((basename(file.path), file.bytes) for file in inside),
        )
        for values, inside in files.items()
    ]


def next_load(
    plan: TablePlan,
    load_id: str,
    encoding: Encoding,
    written: Written,
    fresh: Sequence[Partition],
    emptied: Collection[Values] = (),
) -> Load:
    """`fresh` partitions replace those of the same values, and `emptied` ones go."""
    mode, base, layout = plan.mode, plan.builds_on, plan.layout
    by_values = {p.values: p for p in _staying_partitions(plan) if p.values not in emptied}
    by_values |= {partition.values: partition for partition in fresh}
    if len(by_values) > MAX_PARTITIONS:
        raise too_many_partitions()
    partitions = tuple(
        replace(by_values[values], unit=unit_of(plan.table, values) if layout.aligned else None)
        for values in sorted(by_values, key=sort_key)
    )
    with_column = keys_with_column(plan, written)
    picks_rows = isinstance(mode, Merge) and bool(mode.latest_by)
    # A difference that `verify` found stands until every row has been loaded again, or it finds none.
    verdict = base.verdict if base and plan.changed != plan.units.keys() else None
    as_of_the_snapshot = plan.table.stored and not (plan.table.staleness or written.unpinned)
    return Load(
        id=load_id,
        root=plan.facts.root,
        definition=layout.definition(encoding.format, with_column),
        encoding=encoding.name,
        fields=drift.without_descriptions(plan.table.fields),
        source_paths=paths_of(plan.facts.tables[-1].fields),
        hive_columns=hive_columns_of(layout.columns),
        partitioning=plan.facts.partitioning,
        keys=layout.keys,
        keys_with_column=with_column,
        where=plan.request.options.where or "",
        sort_by=layout.sort_by,
        masks=layout.masks,
        mask_key=plan.facts.mask_key if layout.has_hashes else "",
        mode=mode.name,
        has_history=mode.keeps_old_rows and (base is not None or picks_rows),
        hazards=tuple(sorted({*findings_that_matter(plan, written), *(base.hazards if base else ())})),
        odd_times=_odd_times(plan, written),
        traits=dict(plan.table.traits),
        units=_units(plan, written, partitions),
        partitions=partitions,
        fingerprint=plan.facts.fingerprint,
        snapshot_ms=plan.facts.snapshot_ms if as_of_the_snapshot else None,
        watermark=_watermark(plan, written),
        lookback=mode.lookback or "",
        digest=total_digest(written.digests.values()) if written.digests and not base else None,
        view_sql=plan.table.view_sql,
        verdict=verdict if verdict and verdict.status == "differs" else None,
    )


def _odd_times(plan: TablePlan, written: Written) -> dict[str, tuple[str, ...]]:
    base, paths = plan.builds_on, source_paths(plan.layout.columns)
    found = defaultdict(set, {kind: set(known) for kind, known in base.odd_times.items()} if base else {})
    unknown = {hazard.kind for hazard in base.hazards} - found.keys() if base else set()
    for hazard, examples in findings_that_matter(plan, written).items():
        if hazard.kind in (*TIME_SPANS, CLOCK_GAP) and hazard.kind not in unknown:
            found[hazard.kind].update(paths.get(path, path) for path in examples)
    return {kind: tuple(sorted(found[kind])) for kind in sorted(found)}


def _staying_partitions(plan: TablePlan) -> list[Partition]:
    base = plan.builds_on
    if base is None:
        return []
    discarded = reach_of(plan.changes, base).discarded
    staying = [partition for partition in base.partitions if partition.values not in discarded]
    # A digest covers every column, so it says nothing once there is another.
    same_columns = list(base.hive_columns.items()) == list(hive_columns_of(plan.layout.columns).items())
    return staying if same_columns else [replace(partition, digest=None) for partition in staying]


def next_ledger(plan: TablePlan, load: Load) -> Ledger:
    """Hive deletes a managed table's old files, so there is nothing to go back to."""
    old, request = plan.published, plan.request
    previous = old if old and old.definition.external and load.definition.external else None
    due = find(plan.changes, RunAfterPublish) is not None
    ledger = plan.ledger or Ledger(str(request.source), str(request.target), load)
    ledger = ledger.with_purge_due() if find(plan.changes, RemoveEarlierLoads) else ledger
    return replace(ledger, current=load, previous=previous, pending=None, after_publish_due=due)


def _units(plan: TablePlan, written: Written, partitions: Sequence[Partition]) -> dict[str, Unit]:
    before = plan.builds_on.units if plan.builds_on else {}
    units = {
        key: replace(unit, retained=key in plan.retained)
        for key, unit in before.items()
        if key in plan.units or key in plan.retained
    }
    for key in plan.changed:
        source, reader = plan.units[key], written.readers.get(key, "none")
        rows = written.unit_rows.get(key, source.rows)
        if key in before and plan.mode.keeps_old_rows and before[key].rows != 0:
            rows = None  # how many of the new rows were there already is not known for each unit
        units[key] = Unit(rows, source.fingerprint, plan.facts.snapshot_ms, reader=reader)
    if plan.layout.aligned and not isinstance(plan.mode, AddFiles):
        in_hive = Counter[str]()
        for partition in partitions:
            in_hive[str(partition.unit)] += partition.rows
        # A partition that no unit of the source feeds any more is retained, however it came to be there.
        units = {key: Unit(0, retained=True, reader="none") for key in in_hive} | units
        units = {key: replace(unit, rows=in_hive[key]) for key, unit in units.items()}
    elif len(units) == 1:
        units = {key: replace(unit, rows=sum(p.rows for p in partitions)) for key, unit in units.items()}
    return {key: unit for key, unit in sorted(units.items()) if unit.rows != 0 or not unit.retained}


def _watermark(plan: TablePlan, written: Written) -> tuple[str, int] | None:
    if not plan.mode.watermark:
        return None
    column = plan.layout.column(plan.mode.watermark, "watermark")
    before = plan.builds_on.watermark if plan.builds_on else None
    marks = [before[1]] if before and before[0] == column.name else []
    # Rows that were left in the streaming buffer may be lower than any that were read.
    left_behind = any(unit.rows != 0 for key, unit in plan.facts.units.items() if key not in plan.units)
    if written.highest is not None and not left_behind:
        marks.append(watermarks.capped(column, written.highest, plan.facts.snapshot_ms or 0))
    return (column.name, max(marks)) if marks else None
