"""Where each table stands, from Hive's ledger, BigQuery's metadata and the local history."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from bq2hive.commands import evidence
from bq2hive.commands.admission import Admission
from bq2hive.commands.evidence import History
from bq2hive.commands.inventory import inventory
from bq2hive.commands.outcomes import add_ledger, not_started
from bq2hive.commands.resources import CommandResources
from bq2hive.commands.view_work import described
from bq2hive.commands.viewing import Views
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed, Refused
from bq2hive.core.plan import analysts
from bq2hive.core.plan.hive_table import HiveTable
from bq2hive.core.plan.records import TablePlan, TableRequest
from bq2hive.core.stored.ledger import Load
from bq2hive.core.stored.outcome import Outcome, Result

_GOOGLE_IS_CLOSED = ("google_login", "google_unreachable", "permission_denied", "not_found")


def status_of(manifest: Manifest, site: Site, tables: Sequence[str], for_report: bool = False) -> Result:
    """Both are wanted after BigQuery has been switched off. For a report, no source that is closed is a failure."""
    closed = _GOOGLE_IS_CLOSED if for_report else _GOOGLE_IS_CLOSED[:1]
    with CommandResources(site, writes=False) as resources:
        try:
            selection = resources.select(manifest, tables, also_published=for_report)
        except Failed as error:
            if error.reason not in closed:
                raise
            selection = resources.select(manifest, tables, also_published=True)
        planner, views = resources.planner(None), Views(resources, manifest)
        of_tables, of_views = views.as_published(selection.requests)
        selection, table_plans = replace(selection, requests=of_tables + of_views), planner.plan_all(of_tables)
        outcomes, _ = Admission(resources, examines=False).admit_all(of_tables, table_plans)
        outcomes += map(described, of_views, view_plans := views.plan_all(of_views))
        plans = [*table_plans, *view_plans]
        for request, plan, outcome in zip(selection.requests, plans, outcomes, strict=True):
            table = HiveTable()
            with suppress(Refused):
                table = plan.facts.hive if isinstance(plan, TablePlan) else planner.look_up(request.target)
            ledger = table.ledger if table.ledger and table.ledger.source == str(request.source) else None
            outcome.rows = None
            if ledger:
                add_ledger(outcome, ledger)
                outcome.readers = sorted({unit.reader for unit in ledger.current.units.values()} - {"none"})
            if ledger and not isinstance(plan, TablePlan):
                outcome.where = ledger.current.where
                outcome.warn(analysts.mistakes_in(ledger.current, resources.profiles.readers))
            if ledger and outcome.reason in closed:
                outcome.status, outcome.why = "skipped", f"not compared with BigQuery. {outcome.error}"
                outcome.error, outcome.reason = None, None
            elif (outcome.status, outcome.reason) == ("skipped", "finished"):
                outcome.status, outcome.reason = "finished", None
                if ledger and ledger.finished and _written_since(resources, request, ledger.finished.time):
                    outcome.action = "update"
                    outcome.warn(
                        [*outcome.warnings, "BigQuery's table has changed since `finish`, and Hive lacks that."]
                    )
            _add_history(
                outcome, ledger.current if ledger else None, evidence.history_of(resources, outcome.target, table)
            )
        result = Result(outcomes + not_started(selection))
        if for_report and not tables:
            result.totals = inventory(resources, selection, result.tables)
        return result


def _written_since(resources: CommandResources, request: TableRequest, moment: float) -> bool:
    """False too if BigQuery no longer tells."""
    with suppress(Failed):
        table = resources.systems.bigquery.table(request.tables[-1])
        return table.streaming or table.modified_ms > moment * 1000
    return False


def _add_history(outcome: Outcome, load: Load | None, history: History) -> None:
    """Only what was recorded of the load that is published now counts."""
    if load and (run := evidence.record_of(load, history)):
        outcome.checks, outcome.stages = dict(run.checks), dict(run.stages)
        outcome.bytes_copied, outcome.rows_read = run.bytes_copied, run.rows_read
        outcome.run_by, outcome.accepted_policies = run.by, list(run.accepted_policies)
    for command, _, past in reversed(history):
        if load and past.load == load.id and command == "verify":
            outcome.checks |= past.checks
    if load and load.verdict and load.verdict.status == "verified":
        outcome.checks[load.verdict.check] = load.verdict.time
    if load and load.view and load.verdict:
        outcome.proved, outcome.notes = load.verdict.status == "verified", []
    evidence.add_last_trouble(outcome, load, history)
