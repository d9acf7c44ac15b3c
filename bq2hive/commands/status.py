"""Where each table stands, from Hive's ledger, BigQuery's metadata and the local history."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from bq2hive.commands.admission import Admission
from bq2hive.commands.outcomes import add_load, not_started
from bq2hive.commands.resources import CommandResources
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.config.site import Site
from bq2hive.core.errors import Refused
from bq2hive.core.plan.records import TablePlan
from bq2hive.core.stored.ledger import Load
from bq2hive.core.stored.outcome import Outcome, Result

History = Sequence[tuple[str, float, Outcome]]
"""Each command, when it ended and what it found, newest first."""
_GOOGLE_IS_CLOSED = ("google_login", "google_unreachable", "permission_denied", "not_found")


def status_of(manifest: Manifest, site: Site, tables: Sequence[str], for_report: bool = False) -> Result:
    """A report is wanted after BigQuery has been switched off too, so there a source that is closed is no failure."""
    with CommandResources(site, writes=False) as resources:
        selection, planner = resources.select(manifest, tables, also_published=for_report), resources.planner(None)
        plans = planner.plan_all(selection.requests)
        outcomes, _ = Admission(resources, examines=False).admit_all(selection.requests, plans)
        for request, plan, outcome in zip(selection.requests, plans, outcomes, strict=True):
            ledger = None
            with suppress(Refused):
                ledger = plan.ledger if isinstance(plan, TablePlan) else planner.look_up(request.target).ledger
            load = ledger.current if ledger and ledger.source == str(request.source) else None
            outcome.rows = None
            if load:
                add_load(outcome, load)
                outcome.readers = sorted({unit.reader for unit in load.units.values()} - {"none"})
            if load and for_report and outcome.reason in _GOOGLE_IS_CLOSED:
                outcome.status, outcome.why = "skipped", f"not compared with BigQuery. {outcome.error}"
                outcome.error, outcome.reason, outcome.where = None, None, load.where
            _add_history(outcome, load, resources.state.history(outcome.target))
        return Result(outcomes + not_started(selection))


def _add_history(outcome: Outcome, load: Load | None, history: History) -> None:
    """Only what was recorded of the load that is published now counts."""
    for command, _, past in reversed(history):
        if load and past.load == load.id and past.status == "published" and past.checks and command != "rollback":
            outcome.checks, outcome.stages = dict(past.checks), dict(past.stages)
            outcome.bytes_copied, outcome.rows_read = past.bytes_copied, past.rows_read
        elif load and past.load == load.id and command == "verify":
            outcome.checks |= past.checks
    if load and load.verdict and load.verdict.status == "verified":
        outcome.checks[load.verdict.check] = load.verdict.time
    add_last_trouble(outcome, load, history)


def add_last_trouble(outcome: Outcome, load: Load | None, history: History) -> None:
    """A table stays failed until it is published, and differs until it is reloaded or verified."""
    if outcome.status == "planned":
        telling = ("failed", "refused", "published", "verified", "differs")
        runs = (past for command, _, past in history if not (command == "rollback" and past.unhappy))
        last = next((past for past in runs if past.status in telling), None)
        if last and last.status in ("failed", "refused"):
            outcome.status, outcome.error, outcome.reason = last.status, last.error, last.reason
    if load and outcome.status in ("planned", "unchanged", "skipped") and (message := _difference(load, history)):
        outcome.status, outcome.error, outcome.reason = "differs", message, "differs"


def _difference(load: Load, history: History) -> str | None:
    """The verdict is in the ledger. It is only on this machine if it could not be written there."""
    local = ((ended, past) for _, ended, past in history if past.status in ("verified", "differs"))
    ended, past = next(((ended, past) for ended, past in local if past.load == load.id), (0.0, None))
    if load.verdict and (past is None or load.verdict.time >= ended or past.status == load.verdict.status):
        return load.verdict.message if load.verdict.status == "differs" else None
    return past.error if past else None
