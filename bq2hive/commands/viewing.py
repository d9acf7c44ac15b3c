"""The views of a command that become views in Hive: which they are, their order and their plans."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING

from bq2hive.commands.resources import CommandResources
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.errors import Bq2HiveError, Failed, Refused, explained
from bq2hive.core.model.names import Target
from bq2hive.core.plan import exposure, views
from bq2hive.core.plan.hive_table import require_unfinished
from bq2hive.core.plan.planning import require_ours
from bq2hive.core.plan.preview import LOAD_ID
from bq2hive.core.plan.records import TablePlan, TableRequest
from bq2hive.core.plan.views import OR_A_COPY, ViewPlan
from bq2hive.core.stored.outcome import Outcome
from bq2hive.core.views.sources import InHive
from bq2hive.steps.survey.catalog import Catalog

if TYPE_CHECKING:
    from bq2hive.steps.survey.views import ViewSurvey

Planned = ViewPlan | Bq2HiveError


class Views:
    def __init__(self, resources: CommandResources, manifest: Manifest, force: bool = False) -> None:
        self.resources, self._manifest, self.force = resources, manifest, force
        self._foreseen: dict[Target, InHive] = {}
        self._are_wanted = any(options.may_make_a_view for options in (manifest.defaults, *manifest.tables))

    @cached_property
    def _everything(self) -> list[TableRequest]:
        return self.resources.select(self._manifest, ()).requests

    @cached_property
    def _survey(self) -> ViewSurvey:
        from bq2hive.steps.survey.views import ViewSurvey  # SQLGlot takes a while to load

        return ViewSurvey(self.resources.systems.bigquery, self._everything, self.resources.profiles.version[0])

    def split(self, requests: Sequence[TableRequest]) -> tuple[list[TableRequest], list[TableRequest]]:
        """The tables and copies, and the views. What Google does not tell is left for the tables' planner to report."""

        def is_one(request: TableRequest) -> bool:
            with suppress(Failed):
                return not request.sharded and survey.is_a_view(request)
            return False

        found = dict[Target, bool]()
        if wanted := [one for one in requests if one.options.may_make_a_view]:
            with suppress(Failed):
                survey = self._survey
                found = {one.target: is_one(one) for one in wanted}
        tables = [one for one in requests if not found.get(one.target)]
        return tables, [one for one in requests if found.get(one.target)]

    def in_order(self, requests: Sequence[TableRequest]) -> list[list[TableRequest]]:
        """Each group reads only tables and the groups before it."""
        with ThreadPoolExecutor(16) as pool:
            depths = list(pool.map(self._survey.depth, requests)) if requests else []
        ordered = sorted(zip(depths, requests, strict=True), key=lambda pair: pair[0])
        return [[request for _, request in group] for _, group in groupby(ordered, key=lambda pair: pair[0])]

    def foresee(self, plans: Iterable[TablePlan | Planned]) -> None:
        """For a preview: later views are planned as if these had been carried out."""
        for plan in plans if self._are_wanted else ():
            if isinstance(plan, TablePlan):
                self._foreseen[plan.request.target] = views.as_planned(plan)
            elif isinstance(plan, ViewPlan) and plan.action != "none":
                self._foreseen[plan.request.target] = views.as_published(plan.request.target, plan.load(LOAD_ID))

    def plan_all(self, requests: Sequence[TableRequest], leased: bool = False) -> list[Planned]:
        if not requests:
            return []
        planner = self.resources.planner(None, self.force, leased)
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
                if planned.published and planned.action != "none" and not self.force:
                    exposure.require_no_wider_view(planned.published, planned.load(LOAD_ID))
                return planned
            except Exception as error:
                return explained(error)

        with ThreadPoolExecutor(self.resources.site.hive.connections) as pool:
            return list(pool.map(plan, requests))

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
        ledger = Catalog(self.resources.systems.hive).look_up(request.target).ledger
        behind = (one.options for one in self._survey.reads(self._survey.table(request.source)))
        if (ledger and ledger.current.view) or any(
            one.its_own(one.withheld) or one.where or one.columns for one in behind
        ):
            return None
        if options.withheld and self._survey.mentions(request.source, options.withheld):
            return None
        return replace(
            request, notes=(*request.notes, f"It is a copy, not a view. {str(outcome.error).replace(OR_A_COPY, '.')}")
        )

    def as_published(self, requests: Sequence[TableRequest]) -> tuple[list[TableRequest], list[TableRequest]]:
        """Like `split`, but one that is a copy in Hive counts as a table."""
        tables, wanted = self.split(requests)
        catalog = Catalog(self.resources.systems.hive) if wanted else None
        copies = {
            one.target
            for one in wanted
            if catalog and (ledger := catalog.look_up(one.target).ledger) and not ledger.current.view
        }
        tables += [one for one in wanted if one.target in copies]
        return tables, [one for one in wanted if one.target not in copies]

    def unless_breaking(
        self, plans: Sequence[TablePlan | Bq2HiveError], selected: Sequence[TableRequest]
    ) -> list[TablePlan | Bq2HiveError]:
        """Refuses each table whose load would leave one of the manifest's views broken."""
        if self.force or not self._are_wanted:
            return list(plans)
        changing = {plan.request.target for plan in plans if isinstance(plan, TablePlan) and views.loses_columns(plan)}
        if not changing:
            return list(plans)
        catalog, ahead = Catalog(self.resources.systems.hive), Views(self.resources, self._manifest)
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
