"""Decides what a run must do to one table, from its source, its manifest entry and its ledger."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from bq2hive.core import drift, googlesql, watermarks
from bq2hive.core.encodings import HiveProfile
from bq2hive.core.errors import Refused
from bq2hive.core.googlesql import REST
from bq2hive.core.hazards import added_hazards
from bq2hive.core.layout import Layout, build_layout
from bq2hive.core.ledger import Ledger, Load
from bq2hive.core.records import Job, TablePlan
from bq2hive.core.schema import SourceTable, walk
from bq2hive.core.site import Site
from bq2hive.core.sizes import a_few, counted, size_text
from bq2hive.core.types import moved_paths, walk_columns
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
        plan = _against_published(plan, old, site, profile, force, reload_for)
    return _with_reads(replace(plan, notes=(*job.notes, *notes, *_notes(plan))), site)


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


def _against_published(
    plan: TablePlan, old: Load, site: Site, profile: HiveProfile | None, force: bool, reload_for: str
) -> TablePlan:
    options, known = plan.job.options, {key: unit.fingerprint for key, unit in old.units.items()}
    changed = frozenset(
        key for key, unit in plan.units.items() if not unit.fingerprint or unit.fingerprint != known.get(key)
    )
    if not force and (
        back := sorted(key for key in changed if key in old.units and old.units[key].kept and plan.units[key].rows != 0)
    ):
        cause = f"Kept rows would be replaced, because {a_few(back)} came back in BigQuery."
        raise Refused(cause, "Run this table with --force if BigQuery's rows are the right ones.", "kept_rows")
    asked, drifted = _changed_settings(plan, old, profile), _drift_needs_reload(plan, old, profile)
    cause = asked or drifted or reload_for
    stale = frozenset(old.units) - set(plan.units) - plan.kept if options.mode == "overwrite" else frozenset()
    whole_or_nothing = options.mode == "overwrite" and not plan.layout.aligned
    if plan.kept and (cause or (whole_or_nothing and (changed or force))):
        why = cause or "its Hive partitions do not line up with BigQuery's"
        remedy = "Undo the change, move the table to a new `target`, or set `missing: drop`."
        raise Refused(f"The table must be reloaded ({why}), which would lose its kept rows.", remedy, "kept_rows")
    if cause and not force:
        size = sum(unit.bytes for unit in plan.units.values())
        if old.has_history or (asked and size > site.tuning.force_above_bytes):
            cost = "lose the rows that only Hive still has" if old.has_history else f"read {size_text(size)} again"
            remedy = "Undo the change, or run this table with --force."
            raise Refused(f"The table must be reloaded ({cause}), which would {cost}.", remedy, "needs_force")
    if force or cause:
        return replace(plan, action="reload", why="--force" if force else cause, dropped=stale)
    if whole_or_nothing and (changed or stale):
        lined_up = not plan.table.partitioning
        why = "the source changed" + ("" if lined_up else ", and its Hive partitions do not line up with BigQuery's")
        return replace(plan, action="reload", why=why if plan.table.stored else "it may have changed", dropped=stale)
    if old.watermark and (not options.watermark or old.lookback not in (None, options.lookback or "")):
        why = "`watermark` or `lookback` changed"
        return replace(plan, action="update", why=why, changed=frozenset(plan.units), dropped=stale)
    if changed and options.mode == "append" and not plan.layout.aligned:
        # Rows are matched within their Hive partition, so all that feed one must be read together.
        changed = frozenset(plan.units)
    parts = [f"{counted(len(changed), 'partition')} changed" if WHOLE not in changed else "the source changed"] * bool(
        changed
    )
    parts += [f"{counted(len(stale), 'partition')} dropped"] * bool(stale)
    parts += ["rows gone from BigQuery are kept"] * any(not old.units[key].kept for key in plan.kept)
    if plan.layout.definition(old.definition.format, old.kept_keys) != old.definition:
        parts.append("its definition changed")
    action = "update" if parts else "none"
    return replace(plan, action=action, why=", ".join(parts) or "unchanged", changed=changed, dropped=stale)  # type: ignore[arg-type]


def _changed_settings(plan: TablePlan, old: Load, profile: HiveProfile | None) -> str:
    """Compares effects, not spellings, so that only a change that reaches the data counts."""
    options, layout, was = plan.job.options, plan.layout, old.definition
    old_types = {path.lower(): drift.type_name(field) for path, field in walk(old.fields)}
    new_types = {path.lower(): drift.type_name(field) for path, field in walk(plan.table.fields)}
    moved = moved_paths(layout.columns)
    columns = [p for p in old_types if old_types[p] == new_types.get(p) and old.moved.get(p) != moved.get(p)]
    reading = profile.reading(old.encoding) if profile and not old.written_by_hive else None
    misread = sorted(reading.misread & set(old.hazards)) if reading else []
    changes = {
        f"`where` was {old.where or 'not set'}": (options.where or "") != old.where,
        f"`format` was {was.format}": options.format not in ("auto", was.format),
        f"it was partitioned by {', '.join(was.key_names) or 'nothing'}": layout.keys != old.keys,
        f"the manifest changes {a_few(columns)}": bool(columns),
        "`buckets` changed": (layout.bucket_by, layout.bucket_count) != (was.bucket_by, was.bucket_count),
        f"`table_type` was {was.table_type}": layout.table_type != was.table_type,
        f"`mode` was {old.mode}": options.mode != old.mode and (options.mode != "append" or old.mode == "merge"),
        f"its files are under {old.root}": plan.root != old.root,
        f"this Hive now misreads {misread[0] if misread else 'them'} in its files": bool(misread)
        or bool(profile and not reading and not old.written_by_hive),
    }
    return next((why for why, holds in changes.items() if holds), "")


def _drift_needs_reload(plan: TablePlan, old: Load, profile: HiveProfile | None) -> str:
    columns = plan.layout.columns
    moved = moved_paths(columns)
    if widened := [path for path, (_, kind) in moved.items() if old.moved.get(path, ("", kind))[1] != kind]:
        return f"the type of {a_few(widened)} changed"
    added = [path for path, (name, _) in moved.items() if name and path not in old.moved]
    reading = profile.reading(old.encoding) if profile else None
    # A table whose files Hive owns can only gain whole columns, at its end.
    in_place = plan.layout.table_type == "external" or not (old.kept_keys or any("." in path for path in added))
    # Hive 4 matches ORC columns by position, and would take a new one for the string key at the end of the old files.
    in_place &= old.definition.format != "orc" or all(key.rule != "column" or key.type != "string" for key in old.keys)
    if added and not (in_place and (reading is None or reading.misread.isdisjoint(added_hazards(columns, added)))):
        return f"this Hive would not read {a_few(added)} as NULL in the older files"
    if old.partitioning != plan.table.partitioning and plan.job.options.mode == "overwrite":
        return "its partitioning in BigQuery changed"
    return ""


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
