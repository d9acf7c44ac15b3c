"""`verify`: reads the source again and compares it with what Hive computes from the published table."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from bq2hive.core.errors import Failed
from bq2hive.core.manifest import Manifest
from bq2hive.core.outcome import Outcome
from bq2hive.core.planning import reads_of
from bq2hive.core.records import Job, TablePlan
from bq2hive.core.sizes import counted, size_text
from bq2hive.core.types import moved_paths
from bq2hive.runner.session import Session, described
from bq2hive.steps import verify
from bq2hive.steps.extract import Extraction
from bq2hive.steps.plan import Planned
from bq2hive.steps.write import WriteSpec
from bq2hive.systems.retries import retried

log = logging.getLogger(__name__)


def verify_tables(session: Session, manifest: Manifest, tables: Sequence[str], dry_run: bool) -> list[Outcome]:
    selection = session.select(manifest, tables)
    jobs = [_never_asking(job) for job in selection.jobs]
    planner = replace(session.planner(session.systems.bigquery.now_ms()), for_verify=True)
    outcomes, work = [], []
    for job, planned in zip(jobs, planner.plan_all(jobs), strict=True):
        outcomes.append(outcome := described(job, planned))
        if isinstance(planned, Planned):
            plan = planned.plan
            outcome.status, outcome.action, outcome.why = "planned", "verify", ""
            outcome.bytes_to_read = sum(unit.bytes for unit in plan.units.values())
            outcome.rows = outcome.rows_read = plan.published.rows if plan.published else None
            if plan.published is None:
                outcome.fail(Failed("The table has not been published.", "Run it first.", "not_published"))
            else:
                work.append((outcome, plan))
    size = size_text(sum(outcome.bytes_to_read for outcome, _ in work))
    log.info("Verifying %s reads %s from BigQuery again", counted(len(work), "table"), size)
    if not dry_run:
        session.progress.planned([outcome for outcome, _ in work])
        session.for_each(work, lambda *pair: retried(session.site.tuning, partial(_verify, session, *pair)), "verify")
    return outcomes + selection.settled


def _never_asking(job: Job) -> Job:
    """Here a partition that has gone from BigQuery is a finding, not a reason to stop."""
    asks = job.options.missing == "ask"
    return replace(job, options=job.options.model_copy(update={"missing": "drop"})) if asks else job


def _verify(session: Session, outcome: Outcome, plan: TablePlan) -> None:
    load, layout = plan.published, plan.layout
    assert load

    def source_digests(kind: Literal["rows", "columns"], units: Collection[str]) -> verify.Digests:
        reads = reads_of(plan, units, plan.job.options.where or "", session.site)
        spec = WriteSpec(layout.columns, layout.inputs, layout.keys, digests=kind)
        on_rows = partial(session.advance, outcome)
        return session.extractor.extract(reads, Extraction(spec, None, plan.snapshot_ms, on_rows)).digests

    if (moved_paths(layout.columns), layout.keys, plan.job.options.where or "") != (load.moved, load.keys, load.where):
        verdict = verify.Verdict(
            "source_changed", "Its schema or manifest entry has changed since the load. Run again first."
        )
    else:
        with session.stage(outcome, "verify"):
            source = source_digests("rows", plan.units)
            outcome.rows_read = sum(digest.rows for digest in source.values())
            verdict = verify.compare(session.systems.hive, plan, load, source, partial(source_digests, "columns"))
    outcome.status = verdict.status
    if verdict.status == "verified":
        outcome.checks["verify_except_kept" if plan.kept else "verify"] = time.time()
        outcome.why = f"{counted(len(plan.kept), 'kept partition')} only counted" * bool(plan.kept)
    else:
        outcome.error, outcome.reason = verdict.message, verdict.status
