"""Decides what a run must do to one table. Whether that is safe is for `guard.py` to say."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Refused
from bq2hive.core.model import drift
from bq2hive.core.model.schema import SourceTable
from bq2hive.core.plan import explain, exposure, guard, resync, statistics, watermarks
from bq2hive.core.plan.changes import ComputeStatistics, CreateTable, RemoveEarlierLoads, RunAfterPublish, UpdateLedger
from bq2hive.core.plan.hive_table import HiveTable, require_unfinished
from bq2hive.core.plan.layout import build_layout
from bq2hive.core.plan.reasons import Reason, Why
from bq2hive.core.plan.records import TableFacts, TablePlan, TableRequest
from bq2hive.core.plan.units import Read, plan_reads
from bq2hive.core.sql import googlesql
from bq2hive.core.stored.ledger import Load
from bq2hive.core.values.masking import NULLIFY

_CHANGES_BY_ITSELF = re.compile(r"(?i)\b(current_\w+|rand|session_user|generate_uuid)\b")


def plan_table(facts: TableFacts) -> TablePlan:
    plan, ledger = compare(facts), facts.hive.ledger
    if ledger and ledger.paused:
        plan = replace(plan, changes=(), reasons=())
    loads, statements = bool(plan.changes), tuple(facts.site.hive.after_publish)
    if ledger and (ledger.purge_due or (loads and exposure.newly_masked(plan, ledger.current))):
        reasons = plan.reasons or (Reason(Why.PURGE_DUE),)
        plan = replace(plan, changes=(*plan.changes, RemoveEarlierLoads()), reasons=reasons)
    lacks_statistics = ledger and not ledger.paused and statistics.are_due(ledger, facts.hive.properties)
    if facts.request.options.statistics and (loads or lacks_statistics):
        reasons = plan.reasons or (Reason(Why.STATISTICS_DUE),)
        plan = replace(plan, changes=(*plan.changes, ComputeStatistics()), reasons=reasons)
    if statements and (loads or (ledger and ledger.after_publish_due)):
        reasons = plan.reasons or (Reason(Why.AFTER_PUBLISH_DUE),)
        plan = replace(plan, changes=(*plan.changes, RunAfterPublish(statements)), reasons=reasons)
    return replace(plan, reads=reads_of(plan, plan.changed, _condition(plan)))


def compare(facts: TableFacts) -> TablePlan:
    """How the source and the manifest differ from what is published, even for a table that runs skip."""
    require_unfinished(facts.hive)
    request, options, old = facts.request, facts.request.options, facts.published
    require_ours(request, facts.hive, may_take_over=True)
    if old and old.view:
        remedy = "Set `views: auto` to keep it, or drop that view first."
        raise Refused(f"{request.target} is a view in Hive, and would become a table.", remedy, "bad_option")
    if options.view_sql and not facts.tables[-1].view_sql:
        raise Refused("It has `view_sql`, and is not a view in BigQuery.", "Remove that key.", "bad_option")
    if (options.route or facts.site.route) == "files" and (lacking := facts.site.lacks_for_files()):
        cause = f"The files route needs {lacking} in the site file."
        raise Refused(cause, "Add them, or use `route: jdbc`.", "bad_option")
    retained = _retained_units(facts)
    table, differences = _merged_table(facts, None if facts.force and not retained else old)
    layout = build_layout(table, options, _remembered_names(old))
    request.mode.check(layout)
    units = {key: unit for key, unit in request.mode.readable(facts.units, layout).items() if key not in retained}
    if _CHANGES_BY_ITSELF.search(options.where or ""):
        units = {key: replace(unit, fingerprint=None) for key, unit in units.items()}
    plan = TablePlan(facts, table, layout, units, retained, tuple(differences))
    _require_the_key(plan)
    if old:
        return resync.against_published(plan, old)
    return replace(plan, changes=(CreateTable(units=frozenset(units)), UpdateLedger()), reasons=(Reason(Why.NEW),))


def reads_of(plan: TablePlan, unit_ids: Collection[str], condition: str) -> tuple[Read, ...]:
    sources = (column.source for column in (*plan.layout.columns, *plan.layout.inputs))
    fields = [field for field in sources if plan.layout.masks.get(field.name.lower()) != NULLIFY]
    units = [unit for key in unit_ids if (unit := plan.units[key]).rows != 0]
    everything = all(key in unit_ids or unit.rows == 0 for key, unit in plan.facts.units.items())
    return tuple(plan_reads(units, everything, fields, condition, plan.facts.site.tuning))


def require_ours(request: TableRequest, table: HiveTable, may_take_over: bool) -> None:
    if table.ledger and table.ledger.source != str(request.source):
        cause = f"{request.target} holds a copy of {table.ledger.source}."
        raise Refused(cause, "Choose another `target`, or drop that table first.", "other_source")
    if table.foreign and not (may_take_over and request.options.take_over):
        otherwise = "set `take_over: true` to rename it and keep its files" if may_take_over else "drop that first"
        cause = f"{request.target} exists, and bq2hive did not create it."
        raise Refused(cause, f"Choose another `target`, or {otherwise}.", "not_ours")


def _require_the_key(plan: TablePlan) -> None:
    """A preview needs none."""
    facts = plan.facts
    if plan.layout.has_hashes and facts.snapshot_ms and not facts.mask_key:
        raise no_mask_key(facts.site)
    if facts.published and resync.has_another_key(plan, facts.published) and not facts.force:
        raise explain.mask_key_changed()


def no_mask_key(site: Site) -> Refused:
    # The name of another variable is left out: someone may have put the key itself there.
    is_default = site.mask_key_env == Site.model_fields["mask_key_env"].default
    variable = site.mask_key_env if is_default else "the variable that `mask_key_env` names"
    return Refused("`mask: hash` needs a key.", f"Export it as {variable}.", "bad_option")


def _retained_units(facts: TableFacts) -> frozenset[str]:
    old, request = facts.published, facts.request
    retains = not facts.force if request.mode.keeps_old_rows else request.options.missing == "keep"
    return guard.vanished_units(old, facts) if old and retains else frozenset()


def _merged_table(facts: TableFacts, old: Load | None) -> tuple[SourceTable, list[drift.Difference]]:
    options, newest = facts.request.options, facts.tables[-1]
    schemas = list(dict.fromkeys(table.fields for table in facts.tables))
    as_text = (path for path, kind in options.types.items() if kind == "string")
    exempt = {path.lower() for path in (*options.withheld, *as_text)}
    if options.columns:
        exempt |= {f.name.lower() for fields in schemas for f in fields} - {name.lower() for name in options.columns}
    current, since = schemas[0], {table.fields: table.name.table for table in reversed(facts.tables)}
    merger = drift.Merger(exempt)
    for fields in schemas[1:]:
        current = merger.merge(current, fields, f"in {since[fields]}")
    merger.require_no_conflict()
    differences = drift.differences(schemas[0], newest.fields, between_shards=True)
    if old:
        differences = drift.differences(old.fields, current, between_shards=False)
        current = merger.merge(old.fields, current, "since the last load")
        merger.require_no_conflict(" Or reload the table with --force.")
    return replace(newest, name=facts.request.source, fields=current), differences


def _remembered_names(old: Load | None) -> dict[str, dict[str, str]]:
    names: dict[str, dict[str, str]] = defaultdict(dict)
    for path, (hive_name, _) in old.hive_columns.items() if old else ():
        parent, dot, name = path.rpartition(".")
        if hive_name:
            names[parent + dot][name] = hive_name
    return names


def _condition(plan: TablePlan) -> str:
    mode, old, where = plan.mode, plan.published, plan.request.options.where or ""
    if not (plan.reads_from_watermark and mode.watermark and old and old.watermark):
        return where
    column = plan.layout.column(mode.watermark, "watermark")
    if old.watermark[0] != column.name:
        return where
    start = watermarks.text(column, old.watermark[1] - watermarks.lookback(column, mode.lookback))
    return googlesql.all_of(where, googlesql.since(column.source, start))
