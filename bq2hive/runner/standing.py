"""Where each table stands, from Hive's ledger, BigQuery's metadata and the local history."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from bq2hive.core.errors import Refused
from bq2hive.core.manifest import Manifest
from bq2hive.core.outcome import Outcome, Result
from bq2hive.core.site import Site
from bq2hive.core.sizes import time_text
from bq2hive.runner.session import Session, described
from bq2hive.steps.plan import Planned


def status_of(manifest: Manifest, site: Site, tables: Sequence[str]) -> Result:
    with Session(site, writes=False) as session:
        selection, planner = session.select(manifest, tables), session.planner(None)
        outcomes = []
        for job, planned in zip(selection.jobs, planner.plan_all(selection.jobs), strict=True):
            outcomes.append(outcome := described(job, planned))
            ledger = None
            with suppress(Refused):
                ledger = (planned.existing if isinstance(planned, Planned) else planner.look_up(job.target)).ledger
            outcome.rows = None
            if ledger and ledger.source == str(job.source):
                load = ledger.current
                outcome.rows, outcome.load, outcome.encoding = load.rows, load.id, load.encoding
                outcome.snapshot = time_text(load.snapshot_ms) if load.snapshot_ms else None
                outcome.readers = sorted({unit.reader for unit in load.units.values()} - {"none"})
            _add_history(outcome, session.state.history(outcome.target))
        return Result(outcomes + selection.settled)


def _add_history(outcome: Outcome, history: Sequence[tuple[str, float, Outcome]]) -> None:
    """Only what was recorded of the load that is published now counts."""
    for command, _, past in reversed(history):
        if outcome.load and past.load == outcome.load and past.status == "published" and command != "rollback":
            outcome.checks, outcome.stages = dict(past.checks), dict(past.stages)
            outcome.bytes_copied, outcome.rows_read = past.bytes_copied, past.rows_read
        elif outcome.load and past.load == outcome.load and command == "verify":
            outcome.checks |= past.checks
    add_last_trouble(outcome, history)


def add_last_trouble(outcome: Outcome, history: Sequence[tuple[str, float, Outcome]]) -> None:
    """A table stays failed until it is published, and differs until it is reloaded or verified."""
    history = [entry for entry in history if not (entry[0] == "rollback" and entry[2].unhappy)]
    telling = (
        past for _, _, past in history if past.status in ("failed", "refused", "published", "verified", "differs")
    )
    verdicts = (past for _, _, past in history if past.status in ("verified", "differs") and past.load == outcome.load)
    last = next(telling if outcome.status == "planned" else verdicts, None)
    if last and last.unhappy and outcome.status in ("planned", "unchanged"):
        outcome.status, outcome.error, outcome.reason = last.status, last.error, last.reason
