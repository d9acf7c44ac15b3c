"""The views of a command that become views in Hive: which they are, their plans, and publishing them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING

from bq2hive.commands.admission import Admission
from bq2hive.commands.evidence import add_last_trouble
from bq2hive.commands.outcomes import add_load, failed, outcome_for
from bq2hive.commands.resources import CommandResources
from bq2hive.commands.view_proofs import prove
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.errors import Bq2HiveError, Failed, Refused, explained
from bq2hive.core.model.definition import VIEW
from bq2hive.core.model.names import Target
from bq2hive.core.plan import costs, exposure, guard, views
from bq2hive.core.plan.changes import RebuildTable, ReplaceTable
from bq2hive.core.plan.hive_table import require_unfinished
from bq2hive.core.plan.operations import Statement, drop_working_tables, shown
from bq2hive.core.plan.planning import require_ours
from bq2hive.core.plan.preview import LOAD_ID
from bq2hive.core.plan.reasons import Reason, Why
from bq2hive.core.plan.records import TablePlan, TableRequest
from bq2hive.core.plan.views import NotTranslated, ViewPlan
from bq2hive.core.sql import googlesql, hiveql
from bq2hive.core.stored.ledger import RunRecord, this_user
from bq2hive.core.stored.outcome import Outcome
from bq2hive.core.views.sources import InHive
from bq2hive.steps.survey.catalog import Catalog

if TYPE_CHECKING:
    from bq2hive.steps.survey.views import ViewSurvey

Planned = ViewPlan | Bq2HiveError
_WHY = {"create": "new view", "reload": "its copy becomes a view", "update": "it or what it reads has changed"}


class Views:
    def __init__(self, resources: CommandResources, manifest: Manifest, force: bool = False) -> None:
        self._resources, self._manifest, self._force = resources, manifest, force
        self._foreseen: dict[Target, InHive] = {}

    @cached_property
    def _everything(self) -> list[TableRequest]:
        return self._resources.select(self._manifest, ()).requests

    @cached_property
    def _survey(self) -> ViewSurvey:
        from bq2hive.steps.survey.views import ViewSurvey  # SQLGlot takes a while to load

        return ViewSurvey(self._resources.systems.bigquery, self._everything, self._resources.profiles.version[0])

    def split(self, requests: Sequence[TableRequest]) -> tuple[list[TableRequest], list[TableRequest]]:
        """The tables and copies, and the views. What Google does not tell is left for the tables' planner to report."""

        def is_one(request: TableRequest) -> bool:
            with suppress(Failed):
                return not request.sharded and survey.is_a_view(request)
            return False

        found = dict[Target, bool]()
        if wanted := [one for one in requests if one.options.views != "copy" or one.options.view_sql]:
            with suppress(Failed):
                survey = self._survey
                found = {one.target: is_one(one) for one in wanted}
        return [one for one in requests if not found.get(one.target)], [
            one for one in requests if found.get(one.target)
        ]

    def in_order(self, requests: Sequence[TableRequest]) -> list[list[TableRequest]]:
        """Each group reads only tables and the groups before it."""
        with ThreadPoolExecutor(16) as pool:
            depths = list(pool.map(self._survey.depth, requests)) if requests else []
        ordered = sorted(zip(depths, requests, strict=True), key=lambda pair: pair[0])
        return [[request for _, request in group] for _, group in groupby(ordered, key=lambda pair: pair[0])]

    def foresee(self, plans: Iterable[TablePlan | Planned]) -> None:
        """For a preview: later views are planned as if these had been carried out."""
        for plan in plans:
            if isinstance(plan, TablePlan):
                self._foreseen[plan.request.target] = views.as_planned(plan)
            elif isinstance(plan, ViewPlan) and plan.action != "none":
                self._foreseen[plan.request.target] = views.as_published(plan.request.target, plan.load(LOAD_ID))

    def plan_all(self, requests: Sequence[TableRequest], leased: bool = False) -> list[Planned]:
        if not requests:
            return []
        planner = self._resources.planner(None, self._force, leased)
        published: dict[Target, InHive | None] = {}

        def in_hive(request: TableRequest) -> InHive | None:
            if request.target not in self._foreseen and request.target not in published:
                ledger = planner.catalog.look_up(request.target).ledger
                is_ours = ledger and ledger.source == str(request.source)
                published[request.target] = (
                    views.as_published(request.target, ledger.current) if ledger and is_ours else None
                )
            return self._foreseen.get(request.target) or published[request.target]

        def plan(request: TableRequest) -> Planned:
            try:
                require_unfinished(table := planner.look_up(request.target))
                require_ours(request, table, may_take_over=False)
                planned = self._survey.plan(request, table, planner.root(request.target), in_hive)
                if planned.published and planned.action != "none" and not self._force:
                    exposure.require_no_wider_view(planned.published, planned.load(LOAD_ID))
                return planned
            except Exception as error:
                return explained(error)

        with ThreadPoolExecutor(self._resources.site.hive.connections) as pool:
            return list(pool.map(plan, requests))

    def preview(self, requests: Sequence[TableRequest]) -> list[Outcome]:
        plans = self.plan_all(requests)
        outcomes = list(map(self.described, requests, plans))
        for outcome, plan in zip(outcomes, plans, strict=True):
            if isinstance(plan, ViewPlan) and outcome.status == "planned":
                try:
                    self._require_no_loss(plan)
                except Bq2HiveError as error:
                    outcome.fail(error).ddl = []
                    continue
                self._price(outcome, plan)
                self.foresee([plan])
        return outcomes

    def run(self, requests: Sequence[TableRequest], admission: Admission) -> list[Outcome]:
        def act(outcome: Outcome, plan: ViewPlan) -> None:
            admission.approve(outcome)
            self._publish(outcome, plan, admission.charge)

        plans = self.plan_all(requests, leased=True)
        outcomes = list(map(self.described, requests, plans))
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

    def with_copies(
        self,
        requests: Sequence[TableRequest],
        outcomes: Sequence[Outcome],
        copy: Callable[[Sequence[TableRequest]], list[Outcome]],
    ) -> list[Outcome]:
        """In place of the views that `views: auto` could not make."""
        wanted = {
            n: one for n, pair in enumerate(zip(requests, outcomes, strict=True)) if (one := self._as_a_copy(*pair))
        }
        copies = dict(zip(wanted, copy(list(wanted.values())) if wanted else (), strict=True))
        for number, outcome in copies.items():
            outcome.files = outcomes[number].files
        return [copies.get(number, outcome) for number, outcome in enumerate(outcomes)]

    def _as_a_copy(self, request: TableRequest, outcome: Outcome) -> TableRequest | None:
        """Never in place of a view, nor where it could show what a table withholds."""
        options = request.options
        if options.views != "auto" or options.view_sql or outcome.reason not in ("untranslatable", "view_differs"):
            return None
        ledger = Catalog(self._resources.systems.hive).look_up(request.target).ledger
        behind = (one.options for one in self._survey.reads(self._survey.table(request.source)))
        if (ledger and ledger.current.view) or any(
            one.its_own(one.withheld) or one.where or one.columns for one in behind
        ):
            return None
        if options.withheld and self._survey.mentions(request.source, options.withheld):
            return None
        return replace(request, notes=(*request.notes, f"It is a copy, not a view. {outcome.error}"))

    def described(self, request: TableRequest, plan: Planned) -> Outcome:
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
            outcome.why = "paused by a rollback; `rollback --release` ends that" if is_paused else ""
            return outcome
        outcome.rows = outcome.rows_read = outcome.proved = outcome.encoding = None
        outcome.notes, outcome.frozen_copy = [], False
        outcome.ddl = shown(views.publish(request.target, plan.ledger(plan.load(LOAD_ID)), plan.action == "reload"))
        return outcome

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
        for request, plan in zip(requests, self.plan_all(requests), strict=True):
            found.append((outcome := self.described(request, plan), None))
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

    def as_published(self, requests: Sequence[TableRequest]) -> tuple[list[TableRequest], list[TableRequest]]:
        """Like `split`, but one that is a copy in Hive counts as a table."""
        tables, wanted = self.split(requests)
        catalog = Catalog(self._resources.systems.hive) if wanted else None
        copies = {
            one.target
            for one in wanted
            if catalog and (ledger := catalog.look_up(one.target).ledger) and not ledger.current.view
        }
        return tables + [one for one in wanted if one.target in copies], [
            one for one in wanted if one.target not in copies
        ]

    def _require_no_loss(self, plan: ViewPlan) -> None:
        """For a copy that is to become a view."""
        if plan.action != "reload":
            return
        (copy,) = replace(self._resources.planner(None, self._force), for_verify=True).plan_all([plan.request])
        if isinstance(copy, Bq2HiveError):
            raise copy
        changes = [ReplaceTable(reason=Reason(Why.NEW)), RebuildTable(plan.load(LOAD_ID).definition)]
        rows = guard.hive_only_rows(copy.facts)
        edits = self._resources.examiner.edits(copy.request.target, plan.hive, changes, self._force, thorough=True)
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

    def unless_breaking(
        self, plans: Sequence[TablePlan | Bq2HiveError], selected: Sequence[TableRequest]
    ) -> list[TablePlan | Bq2HiveError]:
        """Refuses each table whose load would leave one of the manifest's views broken."""
        changing = {plan.request.target for plan in plans if isinstance(plan, TablePlan) and views.loses_columns(plan)}
        if (
            self._force
            or not changing
            or not any(e.views != "copy" or e.view_sql for e in (self._manifest.defaults, *self._manifest.tables))
        ):
            return list(plans)
        catalog, ahead = Catalog(self._resources.systems.hive), Views(self._resources, self._manifest)
        ahead.foresee(plans)
        refusals = {}
        for group in ahead.in_order(ahead.split(self._everything)[1]):
            ahead.foresee(planned := ahead.plan_all(group))
            for request, plan in zip(group, planned, strict=True):
                ledger = catalog.look_up(request.target).ledger
                record = ledger.current.view if ledger else None
                for table in (one for one in changing if record and str(one) in record.reads):
                    if not isinstance(plan, ViewPlan) or request.options.view_sql:
                        cause = getattr(plan, "cause", "Its `view_sql` may need them.")
                        remedy = "Drop that view or mend it, or run this table with --force."
                    elif request.target not in (one.target for one in selected):
                        cause, remedy = "", f"Add `--table {request.label}`, so that the view is made again."
                    else:
                        continue
                    refusals[table] = Refused(
                        f"It would lose or change columns under the view {request.target}. {cause}".strip(),
                        remedy,
                        "needs_force",
                    )
        return [refusals.get(plan.request.target, plan) if isinstance(plan, TablePlan) else plan for plan in plans]
