"""What every plan and every replan passes before it is carried out: the guard, then approval, then the budget."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from bq2hive.commands.outcomes import described, failed
from bq2hive.commands.resources import TABLES_AT_ONCE, CommandResources
from bq2hive.commands.reworking import preview_of_masking
from bq2hive.core.errors import Bq2HiveError, Refused, explained
from bq2hive.core.plan import analysts, costs, explain, exposure, guard, preview
from bq2hive.core.plan.changes import MaskInHive, ReplaceTable, UpdateLedger, find
from bq2hive.core.plan.choice import choices, choose, hazards_to_expect, ordinary_hazards
from bq2hive.core.plan.guard import HiveOnlyRows
from bq2hive.core.plan.hive_table import HiveEdits
from bq2hive.core.plan.operations import shown
from bq2hive.core.plan.records import TablePlan, TableRequest
from bq2hive.core.plan.resync import changed_settings
from bq2hive.core.sizes import size_text
from bq2hive.core.stored.outcome import Outcome
from bq2hive.steps.probe.profiles import kind_of


@dataclass(frozen=True)
class Admitted:
    """A plan that has passed, with the rows that the guard keeps from it."""

    plan: TablePlan
    rows: HiveOnlyRows | None

    @property
    def edits(self) -> HiveEdits:
        return self.rows.edits if self.rows else HiveEdits()


Work = list[tuple[Outcome, Admitted]]


class Admission:
    """`approve` raises for a table whose plan is not the agreed one. Unless `examines`, only Hive's ledger is read."""

    def __init__(
        self,
        resources: CommandResources,
        approve: Callable[[Outcome], None] | None = None,
        max_bytes: int | None = None,
        examines: bool = True,
    ) -> None:
        self._resources, self._approve, self._examines = resources, approve, examines
        self._max_bytes, self._bytes_allowed, self._lock = max_bytes, 0, threading.Lock()

    def admit_all(
        self, requests: Sequence[TableRequest], plans: Sequence[TablePlan | Bq2HiveError]
    ) -> tuple[list[Outcome], Work]:
        """Every table's outcome, and the tables that have work to do. The budget goes in the manifest's order."""
        reaching_hive = [plan for plan in plans if isinstance(plan, TablePlan) and plan.changes and plan.published]
        outcomes, work = [], Work()
        has_another_key = any(isinstance(plan, Refused) and plan.reason == "mask_key_changed" for plan in plans)
        with ThreadPoolExecutor(min(TABLES_AT_ONCE, len(reaching_hive) or 1)) as pool:
            early = {plan.request.target: pool.submit(self._guard, plan) for plan in reaching_hive}
            for request, plan in zip(requests, plans, strict=True):
                try:
                    if isinstance(plan, Bq2HiveError):
                        raise plan
                    if has_another_key and plan.layout.has_hashes and plan.changes:
                        raise explain.mask_key_changed()  # its hashes would match no other table's
                    admitted = early[request.target].result() if request.target in early else self._guard(plan)
                    self._approve_and_charge(admitted, 0)
                except Exception as error:
                    outcomes.append(failed(request, explained(error)))
                    continue
                outcomes.append(outcome := described(plan))
                if plan.changes:
                    work.append((outcome, admitted))
        return outcomes, work

    def admit(self, plan: TablePlan, bytes_allowed_before: int = 0) -> Admitted:
        admitted = self._guard(plan)
        self._approve_and_charge(admitted, bytes_allowed_before)
        return admitted

    def _guard(self, plan: TablePlan) -> Admitted:
        facts, consent = plan.facts, guard.consent_of(plan.facts)
        rows = guard.hive_only_rows(facts) if plan.changes else None
        # What the ledger alone refuses needs no look at the table.
        guard.require_no_loss(plan.changes, rows, consent)
        _require_force_for_a_large_reload(plan)
        if rows and self._examines:
            edits = self._resources.examiner.edits(rows.target, facts.hive, plan.changes, facts.force, thorough=False)
            rows = replace(rows, edits=edits)
            guard.require_no_loss(plan.changes, rows, consent)
        # Last, so that nobody reaches for --force before hearing what else that would discard.
        exposure.require_no_wider(plan)
        return Admitted(plan, rows)

    def _approve_and_charge(self, admitted: Admitted, bytes_allowed_before: int) -> None:
        plan = admitted.plan
        if self._approve and plan.changes:
            outcome = described(plan)
            add_preview(self._resources, outcome, admitted)
            self._approve(outcome)
        self.charge(max(0, plan.bytes - bytes_allowed_before))

    def approve(self, outcome: Outcome) -> None:
        if self._approve:
            self._approve(outcome)

    def charge(self, more: int) -> None:
        with self._lock:
            if self._max_bytes is not None and self._bytes_allowed + more > self._max_bytes:
                cause = f"Reading {size_text(more)} would pass the budget of {size_text(self._max_bytes)}."
                raise Refused(cause, "Run again, or raise --max-bytes.", "over_budget")
            self._bytes_allowed += more


def add_preview(resources: CommandResources, outcome: Outcome, admitted: Admitted) -> None:
    plan, profiles, needed = admitted.plan, resources.profiles, hazards_to_expect(admitted.plan)
    profile_of = profiles.known_or_assumed(plan.route, needed)
    choice = choose(plan, profile_of, {hazard: {} for hazard in ordinary_hazards(plan.layout.data_columns())})
    operations, hive = preview.operations(plan, choice, admitted.edits), resources.systems.hive
    if masking := find(plan.changes, MaskInHive):
        operations = preview_of_masking(resources, plan, masking)
    outcome.encoding, outcome.ddl = (
        choice.final.name,
        [hive.as_sent(sql, lambda: "FOLDER") for sql in shown(operations)],
    )
    outcome.notes += explain.about_the_swap(operations, admitted.edits)
    outcome.cost = costs.estimate(outcome, resources.site, plan.route)
    outcome.provisional = profiles.known(kind_of(plan.route, choice.final.by_hive), needed) is None
    others = [
        encoding for encoding in dict.fromkeys(c.final for c in choices(plan, profile_of)) if encoding != choice.final
    ]
    outcome.fallbacks = [encoding.name for encoding in others]
    outcome.notes += analysts.why_this_encoding(plan, choice.final, others)
    if plan.full:
        outcome.notes += analysts.about_a_new_table(plan)
    if find(plan.changes, UpdateLedger):
        outcome.warn(analysts.wrong_in_a_preview(plan, choice.final))


def _require_force_for_a_large_reload(plan: TablePlan) -> None:
    """An edit of the manifest must not run up a large bill by surprise."""
    size = sum(unit.bytes for unit in plan.units.values())
    if plan.facts.force or size <= plan.facts.site.tuning.force_above_bytes or not find(plan.changes, ReplaceTable):
        return
    if plan.published and (asked := next(changed_settings(plan, plan.published), None)):
        cause = f"The table must be reloaded ({explain.reason(asked)}), which would read {size_text(size)} again."
        raise Refused(cause, "Undo the change, or run this table with --force.", "needs_force")
