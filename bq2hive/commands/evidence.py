"""Keeps what a run did to a table with that table, so that every machine tells the same."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from bq2hive.commands.resources import CommandResources
from bq2hive.core.config.manifest import Options
from bq2hive.core.errors import Bq2HiveError
from bq2hive.core.model.names import Target
from bq2hive.core.plan import switching
from bq2hive.core.plan.hive_table import HiveTable
from bq2hive.core.plan.operations import Statement
from bq2hive.core.sql import hiveql
from bq2hive.core.stored.ledger import Ledger, Load, RunRecord, this_user
from bq2hive.core.stored.outcome import Outcome

History = Sequence[tuple[str, float, Outcome]]
"""Each command, when it ended and what it found, newest first."""
_FAILURE = "bq2hive.failure"
_LONGEST_ERROR = 600
_NOT_THE_TABLES_TROUBLE = ("interrupted", "lease_lost", "locked", "finished")


def run_record(outcome: Outcome, options: Options, last_checks: Sequence[str]) -> RunRecord:
    """It is published together with the load, which happens only if the `last_checks` pass."""
    now, accepted = time.time(), options.accept_policies
    stages = outcome.stages | {"publish": (max(end for _, end in outcome.stages.values()), now)}
    policies = ("every policy",) if accepted is True else tuple(accepted or ())
    checks = outcome.checks | dict.fromkeys(last_checks, now)
    return RunRecord(this_user(), checks, stages, outcome.rows_read, outcome.bytes_copied, policies)


def record_of(load: Load, history: History) -> RunRecord | None:
    """An earlier release kept it only on the machine that ran."""
    if load.run:
        return load.run
    for command, _, past in history:
        if past.load == load.id and past.status == "published" and past.checks and command != "rollback":
            return RunRecord("", past.checks, past.stages, past.rows_read, past.bytes_copied)
    return None


def with_local_history(resources: CommandResources, ledger: Ledger) -> Ledger:
    record = record_of(ledger.current, () if ledger.current.run else resources.state.history(ledger.target))
    return replace(ledger, current=replace(ledger.current, run=record))


def keep_with_the_table(resources: CommandResources, target: Target, table: HiveTable, outcome: Outcome) -> None:
    """After a run, for a leased table as the run found it. Evidence that cannot be written fails no table."""
    if not table.ledger or outcome.reason in _NOT_THE_TABLES_TROUBLE:
        return
    publisher, stored = resources.publisher(target), _failure_in(table)
    with suppress(Bq2HiveError):
        if outcome.status == "unchanged" and (ledger := with_local_history(resources, table.ledger)) != table.ledger:
            publisher.apply(switching.record(target, ledger))
        if outcome.status in ("failed", "refused"):
            failure = {"status": outcome.status, "reason": outcome.reason, "error": str(outcome.error)[:_LONGEST_ERROR]}
            text = json.dumps({"time": time.time(), "load": table.ledger.current.id, **failure})
            publisher.apply([Statement(hiveql.set_properties(target, {_FAILURE: text}))])
        elif stored:
            publisher.apply([Statement(hiveql.set_properties(target, {_FAILURE: ""}))])


def history_of(resources: CommandResources, target: str, table: HiveTable) -> History:
    """This machine's, and the last failure of a run on any."""
    history = resources.state.history(target)
    if failure := _failure_in(table):
        ended, past = failure
        is_known = any(one.error and one.error.startswith(str(past.error)) for _, _, one in history[:1])
        history = history if is_known else sorted([*history, ("run", ended, past)], key=lambda one: -one[1])
    return history


def _failure_in(table: HiveTable) -> tuple[float, Outcome] | None:
    with suppress(ValueError, KeyError, TypeError):
        stored = json.loads(table.properties[_FAILURE])
        if table.ledger and stored["load"] == table.ledger.current.id:
            return stored.pop("time"), Outcome("", "", **stored)
    return None


def add_last_trouble(outcome: Outcome, load: Load | None, history: History) -> None:
    """A table stays failed until it is published, and differs until it is reloaded or verified."""
    if outcome.status == "planned":
        telling = ("failed", "refused", "published", "verified", "differs")
        runs = (past for command, _, past in history if command in ("run", "import", "verify") or not past.unhappy)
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
