"""Decides what a run must do to one table, from its source, its manifest entry and its ledger."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from bq2hive.core import drift, googlesql, resync, watermarks
from bq2hive.core.encodings import HiveProfile
from bq2hive.core.errors import Refused
from bq2hive.core.googlesql import REST
from bq2hive.core.layout import Layout, build_layout
from bq2hive.core.ledger import Ledger, Load
from bq2hive.core.partitions import Values
from bq2hive.core.records import Job, TablePlan
from bq2hive.core.schema import SourceTable
from bq2hive.core.site import Site
from bq2hive.core.sizes import a_few, counted
from bq2hive.core.types import walk_columns
from bq2hive.core.units import WHOLE, Read, SourceUnit, plan_reads

_CHANGES_BY_ITSELF = re.compile(r"(?i)\b(current_\w+|rand|session_user|generate_uuid)\b")


@dataclass(frozen=True)
class Situation:
    """Everything that is known before a table is planned. `tables` are the shards, oldest first, or the one table."""

    job: Job
    tables: Sequence[SourceTable]
    units: Mapping[str, SourceUnit]
    ledger: Ledger | None
    exists: bool
    root: str
    fingerprint: str | None
    snapshot_ms: int | None
    unlisted: frozenset[Values] = frozenset()


def decide(given: Situation, site: Site, profile: HiveProfile | None, force: bool, reload_for: str = "") -> TablePlan:
    """`reload_for` is a reason, found while reading, why the changed units alone will not do."""
    job, options, units = given.job, given.job.options, dict(given.units)
    _require_ours(given)
    old = given.ledger.current if given.ledger else None
    gone = _gone_units(given, old) if old and options.mode == "overwrite" else frozenset()
    kept = gone if options.missing == "keep" else frozenset()
    table, notes = _merged_table(given, None if force and not kept else old)
    layout = build_layout(table, options, _remembered_names(old))
    _check_mode(job, layout)
    route = options.route or site.route
    if route == "files" and (lacking := site.lacks_for_files()):
        raise Refused(
            f"The files route needs {lacking} in the site file.", "Add them, or use `route: jdbc`.", "bad_option"
        )
    if _CHANGES_BY_ITSELF.search(options.where or ""):
        units = {key: replace(unit, fingerprint=None) for key, unit in units.items()}
    units = {key: unit for key, unit in units.items() if key not in kept}
    plan = TablePlan(job, table, layout, given.root, route, "create", "not in Hive yet", units, frozenset(units))
    plan = replace(plan, ledger=given.ledger, foreign=given.exists and not old, dropped=gone - kept, kept=kept)
    plan = replace(plan, fingerprint=given.fingerprint, snapshot_ms=given.snapshot_ms)
    if old:
        plan = resync.against_published(plan, old, given.unlisted, site, profile, force, reload_for)
    return _with_reads(replace(plan, notes=(*job.notes, *notes, *plan.notes, *_notes(plan))), site)


def _require_ours(given: Situation) -> None:
    job, ledger = given.job, given.ledger
    if ledger and ledger.source != str(job.source):
        cause = f"{job.target} holds a copy of {ledger.source}."
        raise Refused(cause, "Choose another `target`, or drop that table first.", "other_source")
    if given.exists and not ledger and not job.options.take_over:
        remedy = "Choose another `target`, or set `take_over: true` to rename it and keep its files."
        raise Refused(f"{job.target} exists, and bq2hive did not create it.", remedy, "not_ours")


def _gone_units(given: Situation, old: Load) -> frozenset[str]:
    """Units whose rows may now exist only in Hive."""
    emptied = all(unit.rows == 0 for unit in given.units.values())
    comparable = emptied or old.partitioning == given.tables[-1].partitioning
    gone = frozenset(
        key
        for key, unit in old.units.items()
        if unit.rows and comparable and (key not in given.units or given.units[key].rows == 0)
        # Streamed rows leave this unit by themselves when BigQuery files them under their partitions.
        if not (key == REST and unit.fingerprint is None and not emptied)
    )
    if gone and given.job.options.missing == "ask":
        raise gone_from_source(sorted(gone), sum(old.units[key].rows for key in gone))
    return gone


def gone_from_source(units: Sequence[str], rows: int) -> Refused:
    what = (
        "The table is empty in"
        if list(units) == [WHOLE]
        else f"{counted(len(units), 'partition')} ({a_few(units)}) vanished from"
    )
    cause = f"{what} BigQuery, and Hive may hold the only copy of {counted(rows, 'row')}."
    return Refused(cause, "Set `missing: keep` or `missing: drop`.", "source_rows_missing")


def _merged_table(given: Situation, old: Load | None) -> tuple[SourceTable, list[str]]:
    options, newest = given.job.options, given.tables[-1]
    schemas = list(dict.fromkeys(table.fields for table in given.tables))
    exempt = {
        path.lower() for path in (*options.exclude, *(p for p, kind in options.types.items() if kind == "string"))
    }
    if options.columns:
        exempt |= {f.name.lower() for fields in schemas for f in fields} - {name.lower() for name in options.columns}
    current, since = schemas[0], {table.fields: table.name.table for table in reversed(given.tables)}
    merger = drift.Merger(exempt)
    for fields in schemas[1:]:
        current = merger.merge(current, fields, f"in {since[fields]}")
    merger.require_no_conflict()
    notes = [f"Between shards, {line}." for line in drift.differences(schemas[0], newest.fields)]
    if old:
        notes = [f"Since the last load, {line}." for line in drift.differences(old.fields, current)]
        current = merger.merge(old.fields, current, "since the last load")
        merger.require_no_conflict(" Or reload the table with --force.")
    return replace(newest, name=given.job.source, fields=current), notes


def _remembered_names(old: Load | None) -> dict[str, dict[str, str]]:
    names: dict[str, dict[str, str]] = defaultdict(dict)
    for path, (hive_name, _) in old.moved.items() if old else ():
        parent, dot, name = path.rpartition(".")
        if hive_name:
            names[parent + dot][name] = hive_name
    return names


def _check_mode(job: Job, layout: Layout) -> None:
    options = job.options
    named = [("keys", name) for name in options.keys] + [("latest_by", options.latest_by)] * bool(options.latest_by)
    for option, name in named:
        column = layout.column(str(name), option)
        if column.repeated or column.fields:
            raise Refused(f"`{option}` names {name}, which is an array or a struct.", "Name another.", "bad_option")
    if options.watermark:
        watermarks.lookback(layout.column(options.watermark, "watermark"), options.lookback)


def _with_reads(plan: TablePlan, site: Site) -> TablePlan:
    options, old = plan.job.options, plan.published
    condition = options.where or ""
    if options.watermark and old and old.watermark and not plan.full:
        column = plan.layout.column(options.watermark, "watermark")
        if old.watermark[0] == column.name:
            start = watermarks.text(column, old.watermark[1] - watermarks.lookback(column, options.lookback))
            condition = googlesql.all_of(condition, googlesql.since(column.source, start))
    return replace(plan, reads=reads_of(plan, plan.changed, condition, site))


def reads_of(plan: TablePlan, unit_ids: Collection[str], condition: str, site: Site) -> tuple[Read, ...]:
    fields = [column.source for column in (*plan.layout.columns, *plan.layout.inputs)]
    units = [unit for key in unit_ids if (unit := plan.units[key]).rows != 0]
    return tuple(plan_reads(units, len(unit_ids) == len(plan.units), fields, condition, site.tuning))


def _notes(plan: TablePlan) -> list[str]:
    options, notes = plan.job.options, []
    if options.mode in ("append", "merge"):
        notes.append(f"`mode: {options.mode}` never deletes: rows removed from BigQuery stay in Hive.")
    if "VIEW" in plan.table.kind:
        notes.append("A copy of the view's rows, labelled as one. Its SQL is saved in the table's properties.")
    if not plan.table.stored:
        notes.append("It cannot be read as of the run's snapshot time, and is read again by every run.")
    if plan.table.streaming:
        notes.append("It has a streaming buffer, whose rows are read with a query.")
    if plan.foreign:
        notes.append(f"The existing table is renamed to {plan.job.target.working('before')} and keeps its files.")
    if plan.kept:
        notes.append(f"Kept although gone from BigQuery: {a_few(sorted(plan.kept))}.")
    if plan.dropped and plan.published:
        rows = counted(sum(plan.published.units[key].rows for key in plan.dropped), "row")
        notes.append(f"Gone from BigQuery, so {rows} will leave Hive: {a_few(sorted(plan.dropped))}.")
    if plan.action != "none":
        for key in plan.layout.keys:
            if key.rule == "column" and key.type == "string":
                notes.append(
                    f"If {key.name} holds NULL, '' or text that a partition's name cannot, "
                    f"it stays a column and the key is {key.name}_key."
                )
    return notes


def renames(plan: TablePlan) -> dict[str, str]:
    return {path: column.name for path, column in walk_columns(plan.layout.columns) if column.renamed}


def kept_as_text(plan: TablePlan) -> dict[str, str]:
    return {path: drift.type_name(c.source) for path, c in walk_columns(plan.layout.columns) if c.as_text}
