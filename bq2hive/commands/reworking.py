"""`rewrite`, and the masking of rows that only Hive has. In both, Hive writes a table again from its own rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

from bq2hive.commands.outcomes import add_load, not_started, outcome_for
from bq2hive.commands.progress import Progress
from bq2hive.commands.resources import CommandResources
from bq2hive.commands.rollback import our_ledger
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.config.site import Site
from bq2hive.core.plan import analysts, explain, rework, switching
from bq2hive.core.plan.changes import MaskInHive
from bq2hive.core.plan.hive_table import HiveEdits, HiveTable
from bq2hive.core.plan.operations import Operation
from bq2hive.core.plan.preview import LOAD_ID
from bq2hive.core.plan.records import TablePlan, TableRequest
from bq2hive.core.plan.rework import Rework
from bq2hive.core.sql import rewrite_sql
from bq2hive.core.stored.ledger import Ledger, Load
from bq2hive.core.stored.outcome import Outcome, Result
from bq2hive.core.values.encodings import ENCODINGS, Encoding
from bq2hive.core.values.masking import HASH
from bq2hive.core.values.readers import mistakes
from bq2hive.steps.publish.rework import carry_out, hashes_in_hive


def rewrite(
    manifest: Manifest, site: Site, tables: Sequence[str], dry_run: bool, progress: Progress | None = None
) -> Result:
    """Only tables that the site's other readers would then read better are written again."""
    with CommandResources(site, writes=not dry_run, progress=progress) as resources:
        selection, readers = resources.select(manifest, tables, also_published=True), resources.profiles.readers
        outcomes = {request.target: outcome_for(request) for request in selection.requests}
        in_hive = resources.leased_tables(outcomes)

        def act(outcome: Outcome, request: TableRequest) -> None:
            table = in_hive[request.target]
            ledger = our_ledger(request, table)
            if ledger.current.view:
                outcome.status, outcome.why = "skipped", "a view has no files"
                return
            old, before = ledger.current, mistakes(readers, ENCODINGS[ledger.current.encoding], ledger.current.hazards)
            best = encodings_for(resources, request, old)[0] if before[2] else ENCODINGS[old.encoding]
            outcome.status, outcome.why = "unchanged", "no encoding that Hive writes would be read better"
            if mistakes(readers, best, old.hazards)[::2] < before[::2]:
                outcome.status, outcome.why = (
                    "planned" if dry_run else "published",
                    f"from {old.encoding} to {best.name}" + (", if this Hive's own test allows" if dry_run else ""),
                )
            if outcome.status == "published":
                select = rewrite_sql.select_all(request.target, old.definition)
                new = replace(ledger, current=rework.in_encoding(old, resources.new_load_id(), best))
                ledger = publish(resources, outcome, table, whole(resources, request, table, new, select))
            add_load(outcome, ledger.current)
            outcome.warn(analysts.mistakes_in(ledger.current, readers))

        work = [(outcomes[request.target], request) for request in selection.requests if request.target in in_hive]
        resources.progress.planned([outcome for outcome, _ in work])
        resources.for_each(work, act, "rewrite")
        return Result([*outcomes.values(), *not_started(selection)])


def mask_in_hive(resources: CommandResources, plan: TablePlan, change: MaskInHive, outcome: Outcome) -> Ledger:
    old, publisher = plan.published, resources.publisher(plan.request.target)
    assert old
    load = _masked_load(resources, plan, change, resources.new_load_id)
    key, folder = resources.masking(plan), f"{old.root}/loads/{resources.new_load_id()}"
    assert key
    hashing = hashes_in_hive(publisher, old, change.masks, key.key, folder, resources.site.hive.jdbc.statement_bytes)
    with hashing if HASH in change.masks.values() else nullcontext("") as hashes:
        return publish(resources, outcome, plan.facts.hive, _masking(resources, plan, change, load, hashes))


def preview_of_masking(resources: CommandResources, plan: TablePlan, change: MaskInHive) -> list[Operation]:
    return _masking(resources, plan, change, _masked_load(resources, plan, change, lambda: LOAD_ID), "HASHES").write(
        {}, HiveEdits()
    )


def encodings_for(resources: CommandResources, request: TableRequest, load: Load) -> list[Encoding]:
    route, profiles = request.options.route or resources.site.route, resources.profiles
    if resources.writes:
        profile_of = profiles.probing(route, resources.scratch(request.target), lambda: resources.waves, load.hazards)
    else:
        profile_of = profiles.known_or_assumed(route, load.hazards)
    return rework.encodings_for(load, profile_of(True), profiles.readers, request.options.format)


def whole(resources: CommandResources, request: TableRequest, table: HiveTable, new: Ledger, select: str) -> Rework:
    assert table.ledger
    old, target = table.ledger.current, resources.systems.hive.authoriser.place(request.target)
    return Rework(target, old, new, table.partitions, select, old.sort_by)


def publish(resources: CommandResources, outcome: Outcome, table: HiveTable, work: Rework) -> Ledger:
    if dropped := table.dropped_partitions:
        raise explain.dropped_in_hive(work.target, work.old, dropped)
    publisher, statements = resources.publisher(work.target), resources.site.hive.after_publish
    work = replace(work, ledger=replace(work.ledger, after_publish_due=bool(statements)))
    with resources.stage(outcome, "publish"):
        ledger = carry_out(work, table, publisher)
        publisher.apply(switching.after_publish(work.target, ledger, statements))
    return replace(ledger, after_publish_due=False)


def _masked_load(resources: CommandResources, plan: TablePlan, change: MaskInHive, new_id: Callable[[], str]) -> Load:
    assert plan.published
    load = rework.with_masks(plan.published, change.masks, plan.facts.mask_key)
    return rework.in_encoding(load, new_id(), encodings_for(resources, plan.request, load)[0])


def _masking(resources: CommandResources, plan: TablePlan, change: MaskInHive, load: Load, hashes: str) -> Rework:
    assert plan.ledger
    select = rework.masked_rows(plan.request.target, plan.ledger.current, change.masks, hashes)
    return whole(resources, plan.request, plan.facts.hive, replace(plan.ledger.with_purge_due(), current=load), select)
