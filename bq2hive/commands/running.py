"""`run` and `plan`: every table of a manifest, at one snapshot time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

from bq2hive.commands import evidence
from bq2hive.commands.admission import Admission, Admitted, Work, add_preview
from bq2hive.commands.migrate import Migration
from bq2hive.commands.outcomes import failed, not_started, outcome_for
from bq2hive.commands.purging import beyond_reach, purge
from bq2hive.commands.resources import CommandResources
from bq2hive.commands.reworking import mask_in_hive
from bq2hive.commands.rights import Need, missing_rights
from bq2hive.commands.view_work import ViewWork
from bq2hive.commands.viewing import Views
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.config.userfiles import nearest
from bq2hive.core.errors import Bq2HiveError, Failed, NeedsNewPlan, Refused, UsageError
from bq2hive.core.model.names import Target
from bq2hive.core.model.schema import paths_of
from bq2hive.core.plan import explain
from bq2hive.core.plan.changes import MaskInHive, RemoveEarlierLoads, find
from bq2hive.core.plan.choice import NeedsReload, hazards_to_expect
from bq2hive.core.plan.hive_table import Finished
from bq2hive.core.plan.reasons import Why
from bq2hive.core.plan.records import TablePlan, TableRequest
from bq2hive.core.stored.outcome import Outcome
from bq2hive.steps.survey.catalog import Catalog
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
    selection, views = resources.select(manifest, options.tables), Views(resources, manifest, options.force)
    planner, (tables, view_requests) = resources.planner(None, options.force), views.split(selection.requests)

    def preview(requests: Sequence[TableRequest]) -> list[Outcome]:
        plans = views.unless_breaking(planner.plan_all(requests), view_requests)
        _require_each_withheld_name(resources, manifest, plans)
        outcomes, work = Admission(resources).admit_all(requests, plans)
        for outcome, admitted in work:
            try:
                add_preview(resources, outcome, admitted)
            except Refused as error:
                outcome.fail(error)
        views.foresee(plan for plan, outcome in zip(plans, outcomes, strict=True) if not outcome.unhappy)
        return outcomes

    outcomes = preview(tables)
    for group in views.in_order(view_requests):
        planned = ViewWork(views).preview(group)
        outcomes += views.with_copies(group, planned, preview)
    existing = set(planner.catalog.databases)
    for outcome in (outcome for outcome in outcomes if outcome.ddl):
        creating = resources.new_databases([Target(*outcome.target.split("."))], existing)
        outcome.ddl[:0] = creating.values()
        existing.update(creating)
    return outcomes + not_started(selection)


def run_tables(resources: CommandResources, manifest: Manifest, options: RunOptions) -> list[Outcome]:
    admission, views = (
        Admission(resources, options.approve, options.max_bytes),
        Views(resources, manifest, options.force),
    )
    with ThreadPoolExecutor(2) as pool:
        # The time is fixed before any modification time is read, so whatever changes after it stays dirty.
        snapshot = pool.submit(resources.snapshot_ms, manifest)
        pool.submit(lambda: (resources.profiles.server, resources.metastore_mark))
        selection = resources.select(manifest, options.tables)
        try:
            elsewhere = resources.take_lease([request.target for request in selection.requests])
            tables, view_requests = views.split([one for one in selection.requests if one.target not in elsewhere])
            plans = views.unless_breaking(_plan(resources, manifest, options, tables, snapshot.result()), view_requests)
        except Failed as error:
            return _recorded(resources, _stopped_by(error, resources, selection.requests) + not_started(selection))
    _require_each_withheld_name(resources, manifest, plans)
    others = [outcome_for(one).fail(elsewhere[one.target]) for one in selection.requests if one.target in elsewhere]
    others = _recorded(resources, others + not_started(selection))

    def copy(requests: Sequence[TableRequest]) -> list[Outcome]:
        plans = _plan(resources, manifest, options, requests, snapshot.result())
        return _carry_out(resources, admission, options, requests, plans)

    outcomes = _carry_out(resources, admission, options, tables, plans)
    for group in views.in_order(view_requests):
        outcomes += views.with_copies(group, ViewWork(views).run(group, admission), copy)
    return outcomes + others


def _plan(
    resources: CommandResources,
    manifest: Manifest,
    options: RunOptions,
    requests: Sequence[TableRequest],
    snapshot_ms: int,
) -> list[TablePlan | Bq2HiveError]:
    plans = resources.planner(snapshot_ms, options.force, leased=True).plan_all(requests)
    if late := [number for number, plan in enumerate(plans) if isinstance(plan, NeedsNewPlan)]:
        planner = resources.planner(resources.snapshot_ms(manifest), options.force, leased=True)
        for number, plan in zip(late, planner.plan_all([requests[number] for number in late]), strict=True):
            plans[number] = plan
    return plans


def _carry_out(
    resources: CommandResources,
    admission: Admission,
    options: RunOptions,
    requests: Sequence[TableRequest],
    plans: Sequence[TablePlan | Bq2HiveError],
) -> list[Outcome]:
    outcomes, work = admission.admit_all(requests, plans)
    work = _with_every_right(resources, work)
    started = {id(outcome) for outcome, _ in work}
    _recorded(resources, [outcome for outcome in outcomes if id(outcome) not in started])
    resources.progress.planned([outcome for outcome, _ in work])
    resources.systems.run_bytes = sum(admitted.plan.bytes for _, admitted in work)
    resources.planned_reads = sum(len(admitted.plan.reads) for _, admitted in work)
    resources.profiles.expected.update(*(hazards_to_expect(admitted.plan) for _, admitted in work))
    # The largest go first, so that no long table is left to run alone at the end.
    work.sort(key=lambda pair: -pair[1].plan.bytes)
    resources.for_each(work, lambda *pair: _migrate(resources, admission, options, *pair), "run")
    _tidy_up(resources, [(one, plan) for one, plan in zip(outcomes, plans, strict=True) if isinstance(plan, TablePlan)])
    return outcomes


def _recorded(resources: CommandResources, outcomes: list[Outcome]) -> list[Outcome]:
    for outcome in outcomes:
        resources.add_notes(outcome)
    resources.state.record(resources.id, "run", outcomes)
    return outcomes


def _tidy_up(resources: CommandResources, planned: Sequence[tuple[Outcome, TablePlan]]) -> None:
    due = {
        plan.request.target: one for one, plan in planned if find(plan.changes, RemoveEarlierLoads) and not one.unhappy
    }
    purge(resources, due)
    for outcome in due.values():
        outcome.notes.append(beyond_reach(resources))
    with ThreadPoolExecutor(resources.site.hive.connections) as pool:
        list(
            pool.map(
                lambda pair: evidence.keep_with_the_table(
                    resources, pair[1].request.target, pair[1].facts.hive, pair[0]
                ),
                planned,
            )
        )
    for outcome, plan in planned:
        if outcome.status == "unchanged":
            evidence.add_last_trouble(outcome, plan.published, resources.state.history(outcome.target))


def _require_each_withheld_name(
    resources: CommandResources, manifest: Manifest, plans: Sequence[TablePlan | Bq2HiveError]
) -> None:
    """A name under `defaults` that no table has is most likely a typo, which would leave the real column clear."""
    if not (unseen := manifest.defaults.withheld):
        return
    schemas = [plan.table.fields for plan in plans if isinstance(plan, TablePlan)]
    schemas += [plan.ledger.current.fields for plan in plans if isinstance(plan, Finished)]
    known = {path for fields in schemas for path in paths_of(fields)}

    def paths_in(request: TableRequest) -> tuple[str, ...]:
        with suppress(Failed):
            return paths_of(resources.systems.bigquery.table(request.tables[-1]).fields)
        return ()

    if unseen - known and any(isinstance(plan, TablePlan) for plan in plans):
        everything = resources.select(manifest, ())
        with ThreadPoolExecutor(24) as pool:
            known.update(*pool.map(paths_in, [*everything.requests, *everything.skipped]))
        for name in sorted(unseen - known):
            cause = f"`defaults` masks or excludes {name}, which no table of the manifest was seen to have."
            raise UsageError(cause, nearest(name, sorted(known)))


def _stopped_by(error: Failed, resources: CommandResources, requests: Sequence[TableRequest]) -> list[Outcome]:
    """A finished table needs nothing of Google."""
    troubles: dict[Target, Bq2HiveError] = {}
    with suppress(Bq2HiveError):
        catalog = Catalog(resources.systems.hive) if not error.reason.startswith("hive_") else None
        for request in requests:
            if catalog and (ledger := catalog.look_up(request.target).ledger) and ledger.finished:
                troubles[request.target] = Finished(ledger)
    return [failed(request, troubles.get(request.target, error)) for request in requests]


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
        if masking := find(this.plan.changes, MaskInHive):
            mask_in_hive(resources, this.plan, masking, outcome)
            this = replan()
        try:
            Migration(resources, this, outcome, options.verify).run()
        except NeedsReload as error:
            if must_reload:
                raise
            must_reload, bytes_allowed = error.why, 0  # what has been read so far stays on the bill
            attempt()

    retried(resources.site.tuning, attempt, replans=True)
