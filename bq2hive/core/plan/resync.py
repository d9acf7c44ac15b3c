"""Compares a table with its published load: is it unchanged, to be updated, or to be reloaded, and why?"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from bq2hive.core.model import drift
from bq2hive.core.model.schema import paths_of, walk
from bq2hive.core.model.types import hive_columns_of
from bq2hive.core.plan import exposure, guard, rework
from bq2hive.core.plan.changes import (
    AddColumns,
    Change,
    CombinePartitions,
    DropPartitions,
    ForgetPartitions,
    MaskInHive,
    RebuildTable,
    ReplacePartitions,
    ReplaceTable,
    UpdateLedger,
)
from bq2hive.core.plan.modes import AddFiles, Append, Overwrite
from bq2hive.core.plan.reasons import Reason, Why
from bq2hive.core.plan.records import TablePlan
from bq2hive.core.plan.units import WHOLE, foreseen_partitions
from bq2hive.core.sql.googlesql import REST
from bq2hive.core.stored.ledger import Load
from bq2hive.core.values.encodings import HiveProfile
from bq2hive.core.values.hazards import added_hazards
from bq2hive.core.values.partitions import Values


def against_published(plan: TablePlan, old: Load) -> TablePlan:
    facts = plan.facts
    if (masks := exposure.newly_masked(plan, old)) and _has_rows_to_mask_in_hive(plan) and rework.can_mask(old, masks):
        return replace(plan, changes=(MaskInHive(masks),), reasons=(Reason(Why.MASKS_CHANGED, tuple(masks)),))
    if cause := next(_reasons_to_reload(plan, old), None):
        return _reloaded(plan, old, cause, staying=frozenset())
    staying = plan.retained if plan.layout.aligned and not plan.mode.keeps_old_rows else frozenset()
    # A managed table's partitions cannot pass to another table, so to keep some it is filled again in place.
    if facts.force and (old.definition.external or not staying):
        return _reloaded(plan, old, Reason(Why.FORCED), staying)
    changed, reasons = _units_to_read(plan, old)
    reloadable, unreadable = _dropped_in_hive(plan, old)
    leaving = frozenset() if plan.mode.keeps_old_rows else plan.dropped
    if not plan.mode.keeps_old_rows and not plan.layout.aligned:
        # Any partition may hold rows of any unit, so either all of them are written again or none.
        if reloadable:
            return _reloaded(plan, old, Reason(Why.DROPPED_IN_HIVE), frozenset())
        if changed or any(old.units[key].rows != 0 for key in leaving):
            return _reloaded(plan, old, Reason(_why_everything(plan)), frozenset())
    changes: list[Change] = []
    if changed or reloadable:
        changes.append(_write(plan, old, changed | reloadable))
    if reloadable:
        reasons.append(Reason(Why.MISSING_IN_HIVE, tuple(reloadable)))
    if leaving:
        changes.append(DropPartitions(leaving))
        reasons.append(Reason(Why.UNITS_DROPPED, tuple(leaving)))
    if unreadable:
        changes.append(ForgetPartitions(unreadable))
        reasons.append(Reason(Why.LEFT_DROPPED))
    if not plan.mode.keeps_old_rows and any(not old.units[key].retained for key in plan.retained):
        reasons.append(Reason(Why.UNITS_RETAINED))
    definition = plan.layout.definition(old.definition.format, old.keys_with_column)
    if definition != old.definition:
        reasons.append(Reason(Why.DEFINITION_CHANGED))
        if definition.external:
            changes.append(RebuildTable(definition))
        elif added := definition.columns[len(old.definition.columns) :]:
            changes.append(AddColumns(added))
    if reasons:
        changes.append(UpdateLedger())
    return replace(plan, changes=tuple(changes), reasons=tuple(reasons))


def _has_rows_to_mask_in_hive(plan: TablePlan) -> bool:
    rows = guard.hive_only_rows(plan.facts)
    wanted = plan.retained or not plan.facts.force
    return bool(wanted and rows and (rows.vanished or rows.came_back or rows.history))


def _reloaded(plan: TablePlan, old: Load, reason: Reason, staying: frozenset[str]) -> TablePlan:
    units, wanted = frozenset(plan.units), plan.request.options.format
    same_keys = plan.layout.keys == old.keys
    partitions = _foreseen(plan, units) if same_keys else frozenset()
    changes: list[Change] = [ReplaceTable(units=units, partitions=partitions, reason=reason, staying=staying)]
    file_format = old.definition.format if wanted == "auto" else wanted
    definition = plan.layout.definition(file_format, old.keys_with_column if same_keys else ())
    if definition != old.definition or definition.keys or not definition.external:
        changes.append(RebuildTable(definition))
    reasons = (Reason(Why.FORCED) if plan.facts.force else reason,)
    return replace(plan, changes=(*changes, UpdateLedger()), reasons=reasons, retained=staying)


def _write(plan: TablePlan, old: Load, units: frozenset[str]) -> Change:
    partitions = _foreseen(plan, units)
    # Imported files that fall only on new days need no help from Hive.
    only_new_days = isinstance(plan.mode, AddFiles) and plan.layout.aligned and partitions.isdisjoint(old.locations)
    if plan.mode.keeps_old_rows and not only_new_days:
        return CombinePartitions(units=units, partitions=partitions)
    return ReplacePartitions(units=units, partitions=partitions)


def _foreseen(plan: TablePlan, units: Collection[str]) -> frozenset[Values]:
    return frozenset(foreseen_partitions([plan.units[key] for key in units], plan.layout))


def _why_everything(plan: TablePlan) -> Why:
    if plan.table.only_by_query:
        return Why.MAY_HAVE_CHANGED
    return Why.SOURCE_CHANGED_UNALIGNED if plan.table.partitioning else Why.SOURCE_CHANGED


def _units_to_read(plan: TablePlan, old: Load) -> tuple[frozenset[str], list[Reason]]:
    mode, everything = plan.mode, frozenset(plan.units)
    if plan.facts.force:
        return everything, [Reason(Why.FORCED)]
    if renamed := _maybe_renamed(plan, old):
        return everything, [Reason(Why.RENAMED, renamed)]
    if mode.name != old.mode and (old.mode, mode.name) != (Overwrite.name, Append.name):
        return everything, [Reason(Why.MODE_CHANGED, (old.mode,))]
    if old.watermark and (not mode.watermark or old.lookback != (mode.lookback or "")):
        return everything, [Reason(Why.WATERMARK_CHANGED)]
    known = {key: unit.fingerprint for key, unit in old.units.items()}
    differing = (key for key, unit in plan.units.items() if not unit.fingerprint or unit.fingerprint != known.get(key))
    changed = mode.units_to_read(frozenset(differing), everything, plan.layout)
    if not changed:
        return changed, []
    why = Why.NEW_FILES if isinstance(mode, AddFiles) else Why.SOURCE_CHANGED if WHOLE in changed else Why.UNITS_CHANGED
    return changed, [Reason(why, tuple(changed))]


def _dropped_in_hive(plan: TablePlan, old: Load) -> tuple[frozenset[str], frozenset[Values]]:
    """For the partitions that someone dropped: the units that bring some back, and those that BigQuery cannot."""
    missing = plan.facts.hive.dropped_partitions
    dropped = [partition for partition in old.partitions if partition.values in missing]
    if not dropped or isinstance(plan.mode, AddFiles):
        return frozenset(), frozenset()
    if plan.mode.keeps_old_rows or (plan.retained and not plan.layout.aligned):
        return frozenset(), missing
    units = plan.units.keys() & {partition.unit for partition in dropped} if plan.layout.aligned else plan.units
    return frozenset(units), frozenset(partition.values for partition in dropped if partition.unit in plan.retained)


def _maybe_renamed(plan: TablePlan, old: Load) -> tuple[str, ...]:
    """Renaming a column changes no partition's time. It looks like a column that left and one that came.

    The same goes for one that was dropped and has come back, and for two that swapped names.
    """
    if isinstance(plan.mode, AddFiles):
        return ()
    # A shard has its own schema and time. Only one that is read again and meets its old rows is of concern.
    restated = (key in old.units and unit.fingerprint != old.units[key].fingerprint for key, unit in plan.units.items())
    if plan.request.sharded and not (plan.mode.keeps_old_rows and any(restated)):
        return ()
    moved = old.hive_columns.keys() | hive_columns_of(plan.layout.columns).keys()
    now = [path for path in paths_of(plan.facts.tables[-1].fields) if path in moved]
    before = [path for path in old.source_paths or paths_of(old.fields) if path in moved]
    came = set(now).difference(before)
    if came and (set(before).difference(now) or not came.isdisjoint(old.hive_columns)):
        return tuple(sorted(came))
    stayed = set(now).intersection(before) if old.source_paths else ()
    pairs = zip((path for path in before if path in stayed), (path for path in now if path in stayed), strict=True)
    return tuple(is_now for was, is_now in pairs if was != is_now)


def _reasons_to_reload(plan: TablePlan, old: Load) -> Iterator[Reason]:
    yield from changed_settings(plan, old)
    yield from _drift_that_reaches_old_files(plan, old)
    if isinstance(plan.mode, Append):
        # An append compares rows, and in both cases the old ones would no longer equal their source.
        if renamed := _maybe_renamed(plan, old):
            yield Reason(Why.RENAMED, renamed)
        if old.mode != Append.name and REST in old.units and plan.mode.waits_for_the_day(plan.layout):
            yield Reason(Why.ROWS_WITHOUT_A_DAY)
    if plan.facts.must_reload:
        yield Reason(plan.facts.must_reload)


def changed_settings(plan: TablePlan, old: Load) -> Iterator[Reason]:
    """Compares effects, not spellings, so that only a change that reaches the data counts."""
    options, layout, was, profile = plan.request.options, plan.layout, old.definition, plan.facts.profile
    if (options.where or "") != old.where:
        yield Reason(Why.WHERE_CHANGED, (old.where or "not set",))
    masks = (path for path in old.hive_columns if old.masks.get(path) != layout.masks.get(path))
    if remasked := tuple(masks):
        yield Reason(Why.MASKS_CHANGED, remasked)
    if has_another_key(plan, old):
        yield Reason(Why.MASK_KEY_CHANGED)
    if options.format not in ("auto", was.format):
        yield Reason(Why.FORMAT_CHANGED, (was.format,))
    if layout.keys != old.keys:
        yield Reason(Why.KEYS_CHANGED, tuple(was.key_names) or ("nothing",))
    old_types, new_types = (
        {path.lower(): drift.type_name(field) for path, field in walk(fields)}
        for fields in (old.fields, plan.table.fields)
    )
    in_hive = hive_columns_of(layout.columns)
    same_in_source = (path for path in old_types if old_types[path] == new_types.get(path))
    if columns := tuple(path for path in same_in_source if old.hive_columns.get(path) != in_hive.get(path)):
        yield Reason(Why.COLUMNS_CHANGED, columns)
    if (layout.bucket_by, layout.bucket_count) != (was.bucket_by, was.bucket_count):
        yield Reason(Why.BUCKETS_CHANGED)
    if layout.table_type != was.table_type:
        yield Reason(Why.TABLE_TYPE_CHANGED, (was.table_type,))
    if old.mode != Overwrite.name and not plan.mode.keeps_old_rows:
        yield Reason(Why.MODE_CHANGED, (old.mode,))
    if plan.facts.root != old.root:
        yield Reason(Why.ROOT_CHANGED, (old.root,))
    if profile and not old.written_by_hive:
        support = profile.reading(old.encoding)
        misread = sorted(support.misread & set(old.hazards)) if support else ["them"]
        if misread:
            yield Reason(Why.NOW_MISREAD, (str(misread[0]),))


def has_another_key(plan: TablePlan, old: Load) -> bool:
    return plan.layout.has_hashes and len({old.mask_key, plan.facts.mask_key} - {""}) > 1


def added_paths(plan: TablePlan, old: Load) -> list[str]:
    in_hive = hive_columns_of(plan.layout.columns)
    return [path for path, (name, _) in in_hive.items() if name and path not in old.hive_columns]


def misreads_additions(plan: TablePlan, old: Load, profile: HiveProfile) -> bool:
    """Whether Hive would show something other than NULL for them in the old files."""
    support, hazards = profile.reading(old.encoding), added_hazards(plan.layout.columns, added_paths(plan, old))
    return bool(support and support.misread & hazards)


def _drift_that_reaches_old_files(plan: TablePlan, old: Load) -> Iterator[Reason]:
    columns, profile = plan.layout.columns, plan.facts.profile
    in_hive = hive_columns_of(columns)
    before = {path: kind for path, (_, kind) in old.hive_columns.items()}
    if widened := [path for path, (_, kind) in in_hive.items() if before.get(path, kind) != kind]:
        yield Reason(Why.WIDENED, tuple(f"{path} ({before[path]} in Hive)" for path in widened))
    added = added_paths(plan, old)
    # A table whose files Hive owns can only gain whole columns, at its end.
    in_place = plan.layout.table_type == "external" or not (old.keys_with_column or any("." in p for p in added))
    # A reader that matches columns by position would take a new one for the string key at the end of the old files.
    by_position = old.definition.format == "orc" or "impala" in plan.facts.readers.names
    in_place &= not (by_position and any(key.has_a_spare_column for key in old.keys))
    if added and (not in_place or (profile and misreads_additions(plan, old, profile))):
        yield Reason(Why.ADDITION_MISREAD, tuple(added))
    if old.partitioning != plan.facts.partitioning and not plan.mode.keeps_old_rows:
        yield Reason(Why.REPARTITIONED)
