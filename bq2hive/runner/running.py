"""`run` and `plan`: every table of a manifest, at one snapshot time."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from bq2hive.core import costs, hiveql
from bq2hive.core.choice import NeedsReload, choices, choose
from bq2hive.core.errors import Bq2HiveError, Failed, Refused
from bq2hive.core.ledger import Load
from bq2hive.core.manifest import Manifest
from bq2hive.core.outcome import Outcome
from bq2hive.core.records import Job
from bq2hive.core.sizes import size_text, time_text
from bq2hive.runner.migrate import Migration
from bq2hive.runner.session import Session, described
from bq2hive.runner.staging import Staging
from bq2hive.runner.standing import add_last_trouble
from bq2hive.steps import preview
from bq2hive.steps.plan import Planned
from bq2hive.steps.profiles import kind_of
from bq2hive.steps.select import outcome_for
from bq2hive.systems.retries import retried

log = logging.getLogger(__name__)
Work = list[tuple[Outcome, Planned]]


@dataclass(frozen=True)
class RunOptions:
    """`approve` may raise to refuse a table whose plan is not the one that was agreed."""

    tables: Sequence[str] = ()
    force: bool = False
    verify: bool = False
    max_bytes: int | None = None
    approve: Callable[[Outcome], None] | None = None


def plan_tables(session: Session, manifest: Manifest, options: RunOptions, with_ddl: bool = True) -> list[Outcome]:
    selection = session.select(manifest, options.tables)
    planner = replace(session.planner(None), force=options.force)
    outcomes, work = _sort_out(selection.jobs, planner.plan_all(selection.jobs))
    new_databases = {job.target.database for job in selection.jobs} - planner.catalog.databases
    for outcome, planned in work if with_ddl else ():
        try:
            _preview(session, outcome, planned)
        except Refused as error:
            outcome.fail(error)
        if (database := planned.plan.job.target.database) in new_databases and outcome.ddl:
            new_databases.remove(database)
            outcome.ddl.insert(0, hiveql.create_database(database))
    return outcomes + selection.settled


def run_tables(session: Session, manifest: Manifest, options: RunOptions) -> list[Outcome]:
    with ThreadPoolExecutor(2) as pool:
        # The time is fixed before any modification time is read, so whatever changes after it stays dirty.
        snapshot = pool.submit(lambda: session.systems.bigquery.now_ms())
        pool.submit(lambda: session.profiles.server)
        selection = session.select(manifest, options.tables)
        try:
            held = session.hold([job.target for job in selection.jobs])
            jobs = [job for job in selection.jobs if job.target not in held]
            planner = replace(session.planner(snapshot.result(), settling=True), force=options.force)
            outcomes, work = _sort_out(jobs, planner.plan_all(jobs))
            outcomes += [outcome_for(job).fail(held[job.target]) for job in selection.jobs if job.target in held]
        except Failed as error:
            outcomes, work = [outcome_for(job).fail(error) for job in selection.jobs], []
    work = _within_budget(_approved(session, work, options), options.max_bytes)
    started = {id(outcome) for outcome, _ in work}
    outcomes += selection.settled
    session.state.record(session.id, "run", [outcome for outcome in outcomes if id(outcome) not in started])
    for outcome in outcomes:
        if outcome.status == "unchanged":
            add_last_trouble(outcome, session.state.history(outcome.target))
    session.progress.planned([outcome for outcome, _ in work])
    session.systems.run_bytes = sum(planned.plan.bytes for _, planned in work)
    # The largest go first, so that no long table is left to run alone at the end.
    work.sort(key=lambda pair: -pair[1].plan.bytes)
    session.for_each(work, lambda outcome, planned: _migrate(session, outcome, planned, options), "run")
    return outcomes


def record_published(session: Session, outcome: Outcome, planned: Planned, load: Load) -> None:
    outcome.status, outcome.rows, outcome.load, outcome.encoding = "published", load.rows, load.id, load.encoding
    outcome.snapshot = time_text(load.snapshot_ms) if load.snapshot_ms else None
    outcome.notes = [note for note in outcome.notes if not note.startswith("If ")]
    outcome.notes += [f"{name} stays a column, and the partition key is {name}_key." for name in load.kept_keys]
    for template in session.site.hive.after_publish:
        statement = template.replace("{table}", hiveql.table_name(planned.plan.job.target))
        try:
            session.systems.hive.execute_job(statement)
        except Failed as error:
            cause = f"The table is published, but a statement of `hive.after_publish` failed. {error.cause}"
            raise Failed(cause, "Run that statement by hand.", "after_publish") from error
        outcome.ddl.append(statement)


def _sort_out(jobs: Sequence[Job], plans: Sequence[Planned | Bq2HiveError]) -> tuple[list[Outcome], Work]:
    outcomes = [described(job, planned) for job, planned in zip(jobs, plans, strict=True)]
    pairs = zip(outcomes, plans, strict=True)
    return outcomes, [(o, planned) for o, planned in pairs if o.status == "planned" and isinstance(planned, Planned)]


def _preview(session: Session, outcome: Outcome, planned: Planned) -> None:
    plan = planned.plan
    profile_of = session.profiles.known_or_assumed(plan.route)
    choice = choose(plan, profile_of, {})
    outcome.encoding, outcome.ddl = choice.final.name, preview.statements(session.systems.hive, planned, choice)
    outcome.cost = costs.estimate(outcome, session.site, plan.route)
    outcome.provisional = session.profiles.known(kind_of(plan.route, choice.final.by_hive)) is None
    outcome.fallbacks = [
        name for name in dict.fromkeys(c.final.name for c in choices(plan, profile_of)) if name != outcome.encoding
    ]


def _approved(session: Session, work: Work, options: RunOptions) -> Work:
    for outcome, planned in work if options.approve else ():
        try:
            _preview(session, outcome, planned)
            assert options.approve
            options.approve(outcome)
        except Refused as error:
            outcome.fail(error)
        outcome.ddl = []
    return [pair for pair in work if not pair[0].unhappy]


def _within_budget(work: Work, budget: int | None) -> Work:
    """In the manifest's order, whole tables only."""
    left = budget
    for outcome, planned in work:
        if left is not None and planned.plan.bytes > left:
            cause = f"Reading {size_text(planned.plan.bytes)} would pass the budget of {size_text(budget or 0)}."
            outcome.fail(Refused(cause, "Run again, or raise --max-bytes.", "over_budget"))
        elif left is not None:
            left -= planned.plan.bytes
    return [pair for pair in work if not pair[0].unhappy]


def _migrate(session: Session, outcome: Outcome, planned: Planned, options: RunOptions) -> None:
    """A second attempt plans afresh at a new snapshot time, and reuses only the pieces that provably did not change."""
    job, first, reload_for = planned.plan.job, True, ""

    def attempt() -> None:
        nonlocal planned, first, reload_for
        if not first:
            planner = session.planner(session.systems.bigquery.now_ms(), settling=True)
            (again,) = replace(planner, force=options.force, reload_for=reload_for).plan_all([job])
            if isinstance(again, Bq2HiveError):
                raise again
            planned, outcome.action, outcome.why = again, again.plan.action, again.plan.why
            if options.approve and planned.plan.action != "none":
                _preview(session, outcome, planned)
                options.approve(outcome)
        first = False
        if planned.plan.action == "none" and planned.plan.published:
            return record_published(session, outcome, planned, planned.plan.published)
        try:
            load = Migration(session, planned, outcome, Staging(session, planned.plan, outcome), options.verify).run()
        except NeedsReload as error:
            if reload_for:
                raise Refused(f"The table cannot be loaded: {error.cause}.", reason=error.reason) from None
            reload_for = error.cause
            return attempt()
        return record_published(session, outcome, planned, load)

    retried(session.site.tuning, attempt)
