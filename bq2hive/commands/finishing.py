"""`finish`: proves a table, and hands it over as an ordinary Hive table that no run touches again."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from bq2hive.commands import evidence
from bq2hive.commands.outcomes import add_ledger, not_started, outcome_for
from bq2hive.commands.progress import Progress
from bq2hive.commands.purging import purge
from bq2hive.commands.resources import CommandResources
from bq2hive.commands.verifying import plan_verification, verdict_of, verify_table
from bq2hive.commands.view_work import ViewWork
from bq2hive.commands.viewing import Views
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed, Refused
from bq2hive.core.model.names import Target
from bq2hive.core.plan import explain, finishing, switching
from bq2hive.core.plan.hive_table import HiveTable, is_set_to_purge
from bq2hive.core.plan.records import TablePlan
from bq2hive.core.plan.views import ViewPlan
from bq2hive.core.stored.ledger import Finish, Ledger, this_user
from bq2hive.core.stored.outcome import Outcome, Result
from bq2hive.core.values.partitions import Values
from bq2hive.steps.deletion import FilesInUse, files_in_use
from bq2hive.steps.survey.catalog import look_at
from bq2hive.systems.cluster import path_of, uri_like
from bq2hive.systems.once import Once


def finish(
    manifest: Manifest,
    site: Site,
    tables: Sequence[str],
    dry_run: bool,
    ask: Callable[[Result], bool] | None = None,
    progress: Progress | None = None,
) -> Result:
    """With `ask`, nothing is changed unless it returns True for the list."""
    with CommandResources(site, writes=not dry_run, progress=progress) as resources:
        selection = resources.select(manifest, tables)
        outcomes = {request.target: outcome_for(request) for request in selection.requests}
        in_hive = resources.leased_tables(outcomes)
        begun = {target: table.ledger for target, table in in_hive.items() if table.ledger and table.ledger.finished}
        fresh = [request for request in selection.requests if request.target in in_hive.keys() - begun.keys()]
        fresh, of_views = (views := Views(resources, manifest)).as_published(fresh)
        outcomes |= {
            one.target: outcome
            for one, (outcome, _) in zip(of_views, ViewWork(views).verify(of_views, dry_run=True), strict=True)
        }
        of_views = [one for one in of_views if outcomes[one.target].status == "planned"]
        planned, to_verify = plan_verification(resources, manifest, fresh) if fresh else ([], [])
        outcomes |= {request.target: outcome for request, outcome in zip(fresh, planned, strict=True)}
        plans: dict[Target, TablePlan | None] = {plan.request.target: plan for _, plan in to_verify}
        for target, ledger in begun.items():
            if ledger.finished and ledger.finished.complete:
                outcomes[target].status, outcomes[target].why = "finished", "it was finished already"
                add_ledger(outcomes[target], ledger)
            else:
                plans[target] = None
        for target in (*plans, *(one.target for one in of_views)):
            outcomes[target].action = "finish"
            outcomes[target].why = (
                "go on from where it stopped" if target in begun else "verify it, then hand it over for good"
            )
        result = Result([*outcomes.values(), *not_started(selection)])
        if dry_run or not (plans or of_views) or (ask and not ask(result)):
            return result
        # Views come first, while it can still be told whether their tables are behind.
        outcomes |= {
            one.target: _finish_view(resources, *found)
            for one, found in zip(of_views, ViewWork(views).verify(of_views, False), strict=True)
        }
        _finish_all(resources, {target: outcomes[target] for target in plans}, plans, in_hive)
        return Result([*outcomes.values(), *not_started(selection)])


def _finish_view(resources: CommandResources, outcome: Outcome, plan: ViewPlan | None) -> Outcome:
    """One that cannot be proved is finished too, and its outcome says so."""
    if plan and (ledger := plan.hive.ledger) and not outcome.unhappy:
        load = replace(ledger.current, verdict=verdict_of(outcome) if outcome.proved else ledger.current.verdict)
        ledger = replace(ledger, current=load, previous=None, finished=Finish(time.time(), this_user(), complete=True))
        try:
            resources.publisher(plan.request.target).apply(switching.record(plan.request.target, ledger))
            outcome.status = "finished"
        except Failed as error:
            outcome.fail(error)
    return outcome


def _finish_all(
    resources: CommandResources,
    outcomes: Mapping[Target, Outcome],
    plans: Mapping[Target, TablePlan | None],
    in_hive: Mapping[Target, HiveTable],
) -> None:
    hive, scan = resources.systems.hive, Once[FilesInUse]()
    read_by_others = partial(scan.get, lambda: files_in_use(hive, resources.site.hive.connections, apart_from=outcomes))

    def prove_and_move(outcome: Outcome, target: Target) -> None:
        ledger = in_hive[target].ledger
        assert ledger
        if plan := plans[target]:
            verify_table(resources, outcome, plan)
            if outcome.status == "source_changed":
                return None
            ledger = evidence.with_local_history(resources, ledger)
            ledger = replace(ledger, current=replace(ledger.current, verdict=verdict_of(outcome)))
            if outcome.status == "differs":
                return resources.publisher(target).record(ledger)
            ledger = replace(ledger, finished=Finish(time.time(), this_user()))
        with resources.stage(outcome, "publish"):
            if ledger.current.definition.external:
                ledger = _move(resources, target, ledger, read_by_others)
            else:
                resources.publisher(target).record(ledger)
            resources.publisher(target).compute_statistics(ledger)
        outcome.status = "finished"
        return None

    def close(outcome: Outcome, target: Target) -> None:
        ledger, publisher = look_at(hive, target, target).ledger, resources.publisher(target)
        assert ledger
        publisher.apply(switching.after_publish(target, ledger, resources.site.hive.after_publish))
        publisher.record(finishing.as_a_small_record(ledger))
        add_ledger(outcome, ledger)
        outcome.why = f"in {finishing.final_folder(ledger.current)}" if ledger.current.definition.external else ""

    def going_on() -> dict[Target, Outcome]:
        return {target: outcome for target, outcome in outcomes.items() if not outcome.unhappy}

    resources.progress.planned(list(outcomes.values()))
    resources.for_each([(outcome, target) for target, outcome in outcomes.items()], prove_and_move, "finish")
    purge(resources, going_on())
    roots = [ledger.current.root for target in going_on() if (ledger := in_hive[target].ledger)]
    resources.files.clear_away_empty_folders(roots, resources.lease.require)
    resources.for_each([(outcome, target) for target, outcome in going_on().items()], close, "finish", quietly=True)


def _move(
    resources: CommandResources, target: Target, ledger: Ledger, read_by_others: Callable[[], FilesInUse]
) -> Ledger:
    """Safe to repeat from any point."""
    hive, publisher, load = resources.systems.hive, resources.publisher(target), ledger.current
    moving = publisher.target.working(finishing.MOVING)
    is_aside = moving.table in hive.tables(moving.database)
    if is_aside and load.definition.keys:
        publisher.apply(finishing.list_again(publisher.target, load, hive.listed_partitions(moving)))
    names: dict[Values, str] = (
        hive.listed_partitions(moving if is_aside else target) if load.definition.keys else {(): ""}
    )
    if not is_aside and all(place.startswith(finishing.final_folder(load)) for place in load.locations.values()):
        if hive.describe(target).location.endswith(path_of(finishing.final_folder(load))):
            return ledger
    elif not is_aside:
        _require_as_published(
            resources, target, ledger, HiveTable(True, ledger, {}, frozenset(names)), read_by_others()
        )
    moved = finishing.in_one_folder(ledger, names)
    existing = {uri_like(load.root, path) for path in resources.files.listing([load.root])}
    moves = finishing.moves_left(load, moved.current, existing)
    resources.files.require_movable(moves)
    if not is_aside:
        if finishing.added_anew(moved.current) and is_set_to_purge(hive.properties(target)):
            raise explain.purges_on_drop(target)
        publisher.apply(finishing.step_aside(publisher.target, ledger))
        time.sleep(resources.site.tuning.finish_pause_seconds)
    resources.files.move(moves, publisher.lease)
    publisher.apply(finishing.come_back(publisher.target, moved))
    return moved


def _require_as_published(
    resources: CommandResources, target: Target, ledger: Ledger, table: HiveTable, read_by_others: FilesInUse
) -> None:
    load = ledger.current
    if dropped := table.dropped_partitions:
        raise explain.dropped_in_hive(target, load, dropped)
    elsewhere = resources.examiner.pointed_elsewhere(
        target, load, load.partitions, resources.systems.hive.describe(target)
    )
    if theirs := elsewhere | (table.partitions - load.locations.keys()):
        where = explain.partition_names(load, theirs) or "the table"
        raise Refused(f"Someone added {where} in Hive, or pointed it elsewhere.", "Undo that first.", "changed_in_hive")
    if shared := next(filter(read_by_others.include, load.locations.values()), None):
        cause = f"Another table reads {shared}, and would be left empty when those files move."
        raise Refused(cause, "Drop that table, or make it a view of this one.", "changed_in_hive")
