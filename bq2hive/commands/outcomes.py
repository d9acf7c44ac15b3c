"""Fills in a table's outcome from what the steps found."""

from __future__ import annotations

from dataclasses import asdict

from bq2hive.core.errors import Bq2HiveError, UsageError
from bq2hive.core.plan import analysts, explain
from bq2hive.core.plan.hive_table import Finished
from bq2hive.core.plan.records import TablePlan, TableRequest
from bq2hive.core.sizes import time_text
from bq2hive.core.stored.ledger import Ledger, Load
from bq2hive.core.stored.outcome import Outcome
from bq2hive.steps.survey.select import Selection

PAUSED = "paused by a rollback; `rollback --release` ends that"
_NOT_PROVED = "The view is not proved: "


def outcome_for(request: TableRequest) -> Outcome:
    return Outcome(request.label, str(request.target))


def failed(request: TableRequest, error: Bq2HiveError) -> Outcome:
    """A bad file is the whole command's trouble, whichever table met it."""
    if isinstance(error, UsageError):
        raise error
    outcome = outcome_for(request)
    if not (isinstance(error, Finished) and error.complete):
        return outcome.fail(error)
    outcome.status, outcome.why, outcome.reason = (
        "skipped",
        error.cause.removeprefix("It was ").rstrip("."),
        error.reason,
    )
    add_ledger(outcome, error.ledger)
    return outcome


def not_started(selection: Selection) -> list[Outcome]:
    outcomes = [outcome_for(request).fail(error) for request, error in selection.failed]
    for request in selection.skipped:
        outcomes.append(outcome := outcome_for(request))
        outcome.status, outcome.why = "skipped", request.notes[0] if request.notes else "`skip: true`"
    return outcomes


def described(plan: TablePlan) -> Outcome:
    """What the plan alone says of a table."""
    outcome, old = outcome_for(plan.request), plan.published
    outcome.action, outcome.why, outcome.notes = plan.action, explain.why(plan), explain.notes(plan)
    outcome.rows_read, outcome.bytes_to_read, outcome.query_bytes = plan.rows, plan.bytes, plan.query_bytes
    outcome.cost_unknown = plan.cost_unknown
    outcome.where, outcome.description = plan.request.options.where or "", plan.table.description
    outcome.source_bytes = max(plan.table.bytes, sum(unit.bytes for unit in plan.units.values()))
    outcome.masked = plan.layout.masks
    outcome.renames, outcome.kept_as_text = explain.renames(plan), explain.kept_as_text(plan)
    if old:
        add_load(outcome, old)
        outcome.warn(analysts.wrong_in_a_load(plan, old))
    if plan.changes:
        outcome.rows = plan.rows if plan.full else None
    elif plan.ledger and plan.ledger.paused:
        outcome.status, outcome.why = "skipped", PAUSED
    else:
        outcome.status = "unchanged"
    return outcome


def add_ledger(outcome: Outcome, ledger: Ledger) -> None:
    add_load(outcome, ledger.current)
    outcome.masked = ledger.current.masks
    outcome.erasures = [asdict(erasure) | {"time": time_text(erasure.time * 1000)} for erasure in ledger.erasures]


def add_load(outcome: Outcome, load: Load) -> None:
    outcome.rows, outcome.load, outcome.encoding = load.rows, load.id, load.encoding
    outcome.snapshot = time_text(load.snapshot_ms) if load.snapshot_ms else None
    outcome.frozen_copy = bool(load.view_sql and not load.view)
    if load.view:
        outcome.kind, outcome.rows, outcome.encoding, outcome.proved = "view", None, None, not load.view.not_proved
        outcome.notes = [note for note in outcome.notes if not note.startswith(_NOT_PROVED)]
        outcome.notes += [f"{_NOT_PROVED}{load.view.not_proved}."] if load.view.not_proved else []
