"""Compares a table with its published load: is it unchanged, to be updated, or to be reloaded, and why?"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from bq2hive.core import drift
from bq2hive.core.encodings import HiveProfile
from bq2hive.core.errors import Refused
from bq2hive.core.hazards import added_hazards
from bq2hive.core.ledger import Load
from bq2hive.core.partitions import Values, describe
from bq2hive.core.records import TablePlan
from bq2hive.core.schema import walk
from bq2hive.core.site import Site
from bq2hive.core.sizes import a_few, counted, size_text
from bq2hive.core.types import moved_paths
from bq2hive.core.units import WHOLE


def against_published(
    plan: TablePlan,
    old: Load,
    unlisted: Collection[Values],
    site: Site,
    profile: HiveProfile | None,
    force: bool,
    reload_for: str,
) -> TablePlan:
    """`unlisted` are the load's partitions that Hive no longer has."""
    plan, lost = _after_drops_in_hive(plan, old, unlisted, force)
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
    if whole_or_nothing and lost:
        return replace(plan, action="reload", why="partitions were dropped in Hive", dropped=stale)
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
    parts += [f"{counted(len(lost), 'partition')} missing in Hive"] * bool(lost)
    parts += [f"{counted(len(stale), 'partition')} dropped"] * bool(stale)
    parts += ["partitions dropped in Hive stay out"] * (plan.published != old)
    parts += ["rows gone from BigQuery are kept"] * any(not old.units[key].kept for key in plan.kept)
    if plan.layout.definition(old.definition.format, old.kept_keys) != old.definition:
        parts.append("its definition changed")
    action = "update" if parts else "none"
    return replace(plan, action=action, why=", ".join(parts) or "unchanged", changed=changed | lost, dropped=stale)  # type: ignore[arg-type]


def _after_drops_in_hive(
    plan: TablePlan, old: Load, unlisted: Collection[Values], force: bool
) -> tuple[TablePlan, frozenset[str]]:
    """Returns the units that can be read again. Other dropped partitions are refused, or else struck off the ledger."""
    dropped = [partition for partition in old.partitions if partition.values in unlisted]
    again: frozenset[str] = frozenset()
    if dropped and plan.job.options.mode == "overwrite" and (plan.layout.aligned or not plan.kept):
        again = frozenset(plan.units.keys() & {p.unit for p in dropped} if plan.layout.aligned else plan.units)
        dropped = [partition for partition in dropped if partition.unit in plan.kept]
    if force or not dropped:
        return plan, again
    shown = a_few([describe(old.definition.key_names, partition.values) for partition in dropped])
    # With a managed table's partition Hive deletes its files, so nothing is left to decide.
    if old.definition.table_type == "external" and plan.job.options.missing != "drop":
        cause = f"Someone dropped {shown} in Hive, and BigQuery may not have those rows any more."
        remedy = f"`bq2hive recover-partitions {plan.job.target}` brings them back; `missing: drop` lets them go."
        raise Refused(cause, remedy, "dropped_in_hive")
    assert plan.ledger
    gone = {partition.values for partition in dropped}
    left = replace(old, partitions=tuple(partition for partition in old.partitions if partition.values not in gone))
    note = f"Dropped in Hive, and not read again: {shown}."
    return replace(plan, ledger=replace(plan.ledger, current=left), notes=(note,)), again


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
