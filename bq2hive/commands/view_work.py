"""Previews, publishes and verifies the views that `viewing.py` plans."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from bq2hive.commands.admission import Admission
from bq2hive.commands.evidence import add_last_trouble
from bq2hive.commands.outcomes import PAUSED, add_load, failed, outcome_for
from bq2hive.commands.view_proofs import prove
from bq2hive.commands.viewing import Planned, Views
from bq2hive.core.errors import Bq2HiveError, Failed, Refused
from bq2hive.core.model.definition import VIEW
from bq2hive.core.plan import costs, guard, views
from bq2hive.core.plan.changes import RebuildTable, ReplaceTable
from bq2hive.core.plan.operations import Statement, drop_working_tables, shown
from bq2hive.core.plan.preview import LOAD_ID
from bq2hive.core.plan.reasons import Reason, Why
from bq2hive.core.plan.records import TableRequest
from bq2hive.core.plan.views import NotTranslated, ViewPlan
from bq2hive.core.sql import googlesql, hiveql
from bq2hive.core.stored.ledger import RunRecord, this_user
from bq2hive.core.stored.outcome import Outcome

_WHY = {"create": "new view", "reload": "its copy becomes a view", "update": "it or what it reads has changed"}


class ViewWork:
    def __init__(self, planner: Views) -> None:
        self._views, self._resources = planner, planner.resources

    def preview(self, requests: Sequence[TableRequest]) -> list[Outcome]:
        plans = self._views.plan_all(requests)
        outcomes = list(map(described, requests, plans))
        for outcome, plan in zip(outcomes, plans, strict=True):
            if isinstance(plan, ViewPlan) and outcome.status == "planned":
                try:
                    self._require_no_loss(plan)
                except Bq2HiveError as error:
                    outcome.fail(error).ddl = []
                    continue
                self._price(outcome, plan)
                self._views.foresee([plan])
        return outcomes

    def run(self, requests: Sequence[TableRequest], admission: Admission) -> list[Outcome]:
        def act(outcome: Outcome, plan: ViewPlan) -> None:
            admission.approve(outcome)
            self._publish(outcome, plan, admission.charge)

        plans = self._views.plan_all(requests, leased=True)
        outcomes = list(map(described, requests, plans))
        work = [
            (one, plan) for one, plan in zip(outcomes, plans, strict=True) if isinstance(plan, ViewPlan) and one.ddl
        ]
        if work:
            self._resources.progress.planned([outcome for outcome, _ in work])
            self._resources.for_each(work, act, "run")
        for outcome, plan in zip(outcomes, plans, strict=True):
            if isinstance(plan, ViewPlan) and outcome.status == "unchanged":
                add_last_trouble(outcome, plan.published, ())
        return outcomes

    def verify(self, requests: Sequence[TableRequest], dry_run: bool) -> list[tuple[Outcome, ViewPlan | None]]:
        """Each outcome with its plan, if the view is as a run would make it."""

        def act(outcome: Outcome, plan: ViewPlan) -> None:
            try:
                with self._resources.stage(outcome, "verify"):
                    not_proved = prove(self._resources, plan, plan.request.target, outcome, lambda size: None)
            except Refused as error:
                outcome.fail(error).status, outcome.proved = "differs", False
                return
            outcome.status, outcome.proved, outcome.notes = "skipped" if not_proved else "verified", not not_proved, []
            outcome.why, outcome.checks = (
                not_proved and f"not proved: {not_proved}",
                {} if not_proved else {"verify": time.time()},
            )

        found: list[tuple[Outcome, ViewPlan | None]] = []
        for request, plan in zip(requests, self._views.plan_all(requests), strict=True):
            found.append((outcome := described(request, plan), None))
            if isinstance(plan, ViewPlan) and plan.action == "create":
                outcome.fail(Failed("The view has not been published.", "Run it first.", "not_published"))
            elif isinstance(plan, ViewPlan) and outcome.status != "unchanged":
                outcome.status = outcome.reason = "source_changed"
                outcome.error = "It or what it reads has changed since it was published. Run again first."
            elif isinstance(plan, ViewPlan):
                outcome.status, outcome.action, found[-1] = "planned", "verify", (outcome, plan)
            outcome.ddl = []
        if not dry_run and (work := [(outcome, plan) for outcome, plan in found if plan]):
            self._resources.progress.planned([outcome for outcome, _ in work])
            self._resources.for_each(work, act, "verify")
        return found

    def _price(self, outcome: Outcome, plan: ViewPlan) -> None:
        """The proof's query."""
        with suppress(Failed):
            estimate = self._resources.systems.bigquery.estimate(
                googlesql.select(plan.view, plan.view.fields, "", None), plan.view, "Its query"
            )
            outcome.query_bytes = (
                estimate.billed if (estimate.bytes or 0) <= self._resources.site.bigquery.max_bytes_billed else 0
            )
        outcome.cost = costs.estimate(outcome, self._resources.site, "")

    def _require_no_loss(self, plan: ViewPlan) -> None:
        """For a copy that is to become a view."""
        if plan.action != "reload":
            return
        (copy,) = replace(self._resources.planner(None, self._views.force), for_verify=True).plan_all([plan.request])
        if isinstance(copy, Bq2HiveError):
            raise copy
        changes = [ReplaceTable(reason=Reason(Why.NEW)), RebuildTable(plan.load(LOAD_ID).definition)]
        rows = guard.hive_only_rows(copy.facts)
        edits = self._resources.examiner.edits(
            copy.request.target, plan.hive, changes, self._views.force, thorough=True
        )
        guard.require_no_loss(changes, rows and replace(rows, edits=edits), guard.consent_of(copy.facts))

    def _publish(self, outcome: Outcome, plan: ViewPlan, charge: Callable[[int], None]) -> None:
        resources, publisher = self._resources, self._resources.publisher(plan.request.target)
        target, load_id = publisher.target, resources.new_load_id()
        self._require_no_loss(plan)
        try:
            with resources.stage(outcome, "verify"):
                publisher.apply(views.try_out(target, plan.load(load_id)))
                not_proved = prove(resources, plan, target.working(VIEW), outcome, charge)
        except Failed as error:
            if error.reason != "hive_rejected" or plan.request.options.view_sql:
                raise
            raise NotTranslated(f"This Hive cannot run its translation. {error.cause}") from error
        finally:
            with suppress(Failed):  # the next run drops it
                publisher.apply(drop_working_tables(target, [VIEW]))
        outcome.checks = {} if not_proved else {"verify": time.time()}
        run = RunRecord(this_user(), outcome.checks, outcome.stages, outcome.rows_read, 0)
        load, rows, trials = replace(plan.load(load_id, not_proved), run=run), outcome.rows, len(publisher.executed)
        grants = resources.systems.hive.grants(target) if plan.action == "reload" else set()
        publisher.apply(views.publish(target, plan.ledger(load), replaces_a_table=plan.action == "reload"))
        for grant in grants - resources.systems.hive.grants(target) if grants else ():
            try:
                publisher.apply([Statement(hiveql.grant(target, grant))])
            except Failed:
                outcome.notes.append(f"The copy had the grant {grant}, which Hive refused for the view.")
        add_load(outcome, load)
        outcome.status, outcome.rows, outcome.ddl = "published", rows, publisher.executed[trials:]


def described(request: TableRequest, plan: Planned) -> Outcome:
    if not isinstance(plan, ViewPlan):
        outcome = failed(request, plan)
        outcome.files = plan.files if isinstance(plan, NotTranslated) else {}
        return outcome
    outcome, ledger = outcome_for(request), plan.hive.ledger
    if ledger:
        add_load(outcome, ledger.current)
    outcome.kind, outcome.action, outcome.why = "view", plan.action, _WHY.get(plan.action, "")
    outcome.description, outcome.where, outcome.masked = (
        plan.view.description,
        request.options.where or "",
        plan.translation.masks,
    )
    outcome.renames = {column.source.name: column.name for column in plan.translation.columns if column.renamed}
    if plan.action == "none":
        is_paused = ledger and ledger.paused
        outcome.status = "skipped" if is_paused else "unchanged"
        outcome.why = PAUSED if is_paused else ""
        return outcome
    outcome.rows = outcome.rows_read = outcome.proved = outcome.encoding = None
    outcome.notes, outcome.frozen_copy = [], False
    outcome.ddl = shown(views.publish(request.target, plan.ledger(plan.load(LOAD_ID)), plan.action == "reload"))
    return outcome
