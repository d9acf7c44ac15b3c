"""`run` and `plan`: every table of a manifest, at one snapshot time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from bq2hive.commands.admission import Admission, Admitted, Work, add_preview
from bq2hive.commands.migrate import Migration
from bq2hive.commands.outcomes import not_started, outcome_for
from bq2hive.commands.resources import CommandResources
from bq2hive.commands.rights import Need, missing_rights
from bq2hive.commands.status import add_last_trouble
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.errors import Bq2HiveError, Failed, NeedsNewPlan, Refused
from bq2hive.core.plan import explain
from bq2hive.core.plan.choice import NeedsReload, hazards_to_expect
from bq2hive.core.plan.reasons import Why
from bq2hive.core.plan.records import TablePlan
from bq2hive.core.stored.outcome import Outcome
from bq2hive.systems.retries import retried


@dataclass(frozen=True)
class RunOptions:
    """`approve` may raise to refuse a table whose plan is not the one that was agreed."""

    tables: Sequence[str] = ()
    force: bool = False
    verify: bool = False
    max_bytes: int | None = None
    approve: Callable[[Outcome], None] | None = None


def plan_tables(resources: CommandResources, manifest: Manifest, options: RunOptions) -> list[Outcome]:
    selection = resources.select(manifest, options.tables)
    requests, planner = selection.requests, resources.planner(None, options.force)
    outcomes, work = Admission(resources).admit_all(requests, planner.plan_all(requests))
    existing = set(planner.catalog.databases)
    for outcome, admitted in work:
        try:
            add_preview(resources, outcome, admitted)
        except Refused as error:
            outcome.fail(error)
        if outcome.ddl:
            creating = resources.new_databases([admitted.plan.request.target], existing)
            outcome.ddl[:0] = creating.values()
            existing.update(creating)
    return outcomes + not_started(selection)


def run_tables(resources: CommandResources, manifest: Manifest, options: RunOptions) -> list[Outcome]:
    admission = Admission(resources, options.approve, options.max_bytes)
    outcomes, work, unchanged = _plan_under_lease(resources, manifest, options, admission)
    work = _with_every_right(resources, work)
    started = {id(outcome) for outcome, _ in work}
    for outcome in outcomes:
        resources.add_notes(outcome)
    resources.state.record(resources.id, "run", [outcome for outcome in outcomes if id(outcome) not in started])
    for outcome in outcomes:
        if outcome.status == "unchanged":
            add_last_trouble(outcome, unchanged[outcome.target].published, resources.state.history(outcome.target))
    resources.progress.planned([outcome for outcome, _ in work])
    resources.systems.run_bytes = sum(admitted.plan.bytes for _, admitted in work)
    resources.profiles.expected.update(*(hazards_to_expect(admitted.plan) for _, admitted in work))
    # The largest go first, so that no long table is left to run alone at the end.
    work.sort(key=lambda pair: -pair[1].plan.bytes)
    resources.for_each(work, lambda *pair: _migrate(resources, admission, options, *pair), "run")
    return outcomes


def _plan_under_lease(
    resources: CommandResources, manifest: Manifest, options: RunOptions, admission: Admission
) -> tuple[list[Outcome], Work, dict[str, TablePlan]]:
    """Every table's outcome so far, the work to do, and the plans by target."""
    with ThreadPoolExecutor(3) as pool:
        # The time is fixed before any modification time is read, so whatever changes after it stays dirty.
        snapshot = pool.submit(resources.snapshot_ms, manifest)
        pool.submit(lambda: (resources.profiles.server, resources.metastore_mark))
        selection = resources.select(manifest, options.tables)
        try:
            elsewhere = resources.take_lease([request.target for request in selection.requests])
            requests = [request for request in selection.requests if request.target not in elsewhere]
            plans = resources.planner(snapshot.result(), options.force, leased=True).plan_all(requests)
            if late := [number for number, plan in enumerate(plans) if isinstance(plan, NeedsNewPlan)]:
                planner = resources.planner(resources.snapshot_ms(manifest), options.force, leased=True)
                for number, plan in zip(late, planner.plan_all([requests[number] for number in late]), strict=True):
                    plans[number] = plan
        except Failed as error:
            return [outcome_for(one).fail(error) for one in selection.requests] + not_started(selection), [], {}
    outcomes, work = admission.admit_all(requests, plans)
    outcomes += [outcome_for(one).fail(elsewhere[one.target]) for one in selection.requests if one.target in elsewhere]
    by_target = {str(plan.request.target): plan for plan in plans if isinstance(plan, TablePlan)}
    return outcomes + not_started(selection), work, by_target


def _with_every_right(resources: CommandResources, work: Work) -> Work:
    """The other tables fail."""
    try:
        lacking = missing_rights(resources, [Need.of(admitted.plan) for _, admitted in work])
    except Failed as error:
        lacking = {admitted.plan.request.target: error for _, admitted in work}
    for outcome, admitted in work:
        if admitted.plan.request.target in lacking:
            outcome.fail(lacking[admitted.plan.request.target])
    return [(outcome, admitted) for outcome, admitted in work if admitted.plan.request.target not in lacking]


def _migrate(
    resources: CommandResources, admission: Admission, options: RunOptions, outcome: Outcome, admitted: Admitted
) -> None:
    """A second attempt plans afresh at a new snapshot time, and reuses only the pieces that provably did not change."""
    request, bytes_allowed, first = admitted.plan.request, admitted.plan.bytes, True
    must_reload: Why | None = None

    def replan() -> Admitted:
        nonlocal bytes_allowed
        snapshot_ms = resources.systems.bigquery.now_ms(admitted.plan.table.location)
        planner = resources.planner(snapshot_ms, options.force, leased=True)
        (plan,) = replace(planner, must_reload=must_reload).plan_all([request])
        if isinstance(plan, Bq2HiveError):
            raise plan
        again, bytes_allowed = admission.admit(plan, bytes_allowed), max(bytes_allowed, plan.bytes)
        outcome.action, outcome.why = plan.action, explain.why(plan)
        return again

    def attempt() -> None:
        nonlocal first, must_reload, bytes_allowed
        this, first = admitted if first else replan(), False
        try:
            Migration(resources, this, outcome, options.verify).run()
        except NeedsReload as error:
            if must_reload:
                raise
            must_reload, bytes_allowed = error.why, 0  # what has been read so far stays on the bill
            attempt()

    retried(resources.site.tuning, attempt, replans=True)
