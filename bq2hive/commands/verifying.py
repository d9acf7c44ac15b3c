"""`verify`: compares the digests of the source with those that Hive computes from the published table."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Literal

from bq2hive.commands.outcomes import described, failed, not_started
from bq2hive.commands.resources import CommandResources
from bq2hive.commands.view_work import ViewWork
from bq2hive.commands.viewing import Views
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.errors import Bq2HiveError, Failed, explained
from bq2hive.core.model.names import Target
from bq2hive.core.model.types import hive_columns_of
from bq2hive.core.plan import costs, switching
from bq2hive.core.plan.planning import reads_of
from bq2hive.core.plan.records import TablePlan, TableRequest, Written
from bq2hive.core.sizes import counted, size_text
from bq2hive.core.stored.ledger import Verdict
from bq2hive.core.stored.outcome import Outcome
from bq2hive.steps.check import verify
from bq2hive.steps.check.in_bigquery import DigestQuery
from bq2hive.steps.extract.extract import Extraction
from bq2hive.steps.extract.write import WriteSpec
from bq2hive.steps.survey.catalog import look_at
from bq2hive.systems.pools import map_all
from bq2hive.systems.retries import retried

log = logging.getLogger(__name__)
_QUERIES_AT_ONCE = 8


def verify_tables(
    resources: CommandResources, manifest: Manifest, tables: Sequence[str], dry_run: bool
) -> list[Outcome]:
    selection = resources.select(manifest, tables)
    of_tables, of_views = (views := Views(resources, manifest)).as_published(selection.requests)
    outcomes, work = plan_verification(resources, manifest, of_tables)
    size, scanned = sum(one.bytes_to_read for one, _ in work), sum(one.query_bytes for one, _ in work)
    told = f"{counted(len(work), 'table')} downloads {size_text(size)} from BigQuery again"
    log.info("Verifying %s%s", told, f", and has it scan {size_text(scanned)}" if scanned else "")
    if not dry_run:
        resources.progress.planned([outcome for outcome, _ in work])
        resources.for_each(work, partial(verify_table, resources), "verify")
    found = ViewWork(views).verify(of_views, dry_run)
    if not dry_run:
        _record_verdicts(resources, {plan.request.target: outcome for outcome, plan in (*work, *found) if plan})
    return outcomes + [outcome for outcome, _ in found] + not_started(selection)


def plan_verification(
    resources: CommandResources, manifest: Manifest, requests: Sequence[TableRequest]
) -> tuple[list[Outcome], list[tuple[Outcome, TablePlan]]]:
    """Every table's outcome, and the tables that can be compared."""
    planner = replace(resources.planner(resources.snapshot_ms(manifest)), for_verify=True)
    outcomes, work = [], []
    for request, plan in zip(requests, planner.plan_all(requests), strict=True):
        if not isinstance(plan, TablePlan):
            outcomes.append(failed(request, plan))
            continue
        outcomes.append(outcome := described(plan))
        outcome.status, outcome.action = "planned", "verify"
        outcome.query_bytes = sum(query.read.bytes for query in _digest_queries(plan))
        outcome.bytes_to_read = sum(unit.bytes for unit in plan.units.values()) - outcome.query_bytes
        outcome.why = f"BigQuery scans {size_text(outcome.query_bytes)}" if outcome.query_bytes else ""
        outcome.cost = costs.estimate(outcome, resources.site, "")
        outcome.rows = outcome.rows_read = plan.published.rows if plan.published else None
        if plan.published is None:
            outcome.fail(Failed("The table has not been published.", "Run it first.", "not_published"))
        else:
            work.append((outcome, plan))
    return outcomes, work


def _record_verdicts(resources: CommandResources, outcomes: Mapping[Target, Outcome]) -> None:
    """In each table's ledger, so that every machine tells the same."""
    judged = {target: outcome for target, outcome in outcomes.items() if outcome.status in ("verified", "differs")}

    def record(target: Target, elsewhere: Mapping[Target, Bq2HiveError]) -> None:
        outcome = judged[target]
        if target in elsewhere:
            raise elsewhere[target]
        ledger = look_at(resources.systems.hive, target, target).ledger
        if ledger and ledger.current.id == outcome.load:
            judged_ledger = replace(ledger, current=replace(ledger.current, verdict=verdict_of(outcome)))
            resources.publisher(target).apply(switching.record(target, judged_ledger))

    try:
        elsewhere = resources.take_lease(list(judged))
        with ThreadPoolExecutor(resources.site.hive.connections) as pool:
            errors = [future.exception() for future in [pool.submit(record, target, elsewhere) for target in judged]]
    except Failed as error:
        errors = [error] * len(judged)
    for outcome, trouble in zip(judged.values(), errors, strict=True):
        if isinstance(trouble, Exception):
            outcome.notes.append(f"Only this machine knows of this verdict. {explained(trouble).cause}")
            log.warning("%s: %s", outcome.target, outcome.notes[-1])


def verdict_of(outcome: Outcome) -> Verdict:
    if outcome.status == "verified":
        return Verdict("verified", time.time(), check=next(iter(outcome.checks)))
    return Verdict("differs", time.time(), str(outcome.error))


def verify_table(resources: CommandResources, outcome: Outcome, plan: TablePlan) -> None:
    retried(resources.site.tuning, partial(_verify, resources, outcome, plan))


def _digest_queries(plan: TablePlan) -> list[DigestQuery]:
    """None for a table that is sure to differ, and would then be downloaded whole."""
    load, counts = plan.published, [unit.rows for unit in plan.units.values()]
    is_counted = None not in counts and not plan.request.options.where
    if load is None or (is_counted and not plan.layout.aligned and sum(filter(None, counts)) != load.rows):
        return []
    reads, columns = reads_of(plan, plan.units, plan.request.options.where or ""), verify.compared_columns(plan)
    return [
        query for read in reads if (query := DigestQuery(read, plan.layout, columns)).is_worthwhile(plan.facts.site)
    ]


def _source_digests(
    resources: CommandResources, outcome: Outcome, plan: TablePlan, read: verify.ReadAgain
) -> tuple[verify.Digests, set[str]]:
    """With the units whose digests BigQuery took."""
    total, queried, queries = Written(), set[str](), _digest_queries(plan)
    bigquery, snapshot_ms = resources.systems.bigquery, plan.facts.snapshot_ms
    with ThreadPoolExecutor(_QUERIES_AT_ONCE) as pool:
        answers = map_all(pool, lambda query: query.run_unless_refused(bigquery, snapshot_ms), queries)
    for query, digests in zip(queries, answers, strict=True):
        if digests is not None:
            total.add(Written(digests=digests))
            queried.update(unit.id for unit in query.read.units)
            resources.advance(outcome, sum(digest.rows for digest in digests.values()), 0)
    total.add(read("rows", plan.units.keys() - queried))
    return total.digests, queried


def _verify(resources: CommandResources, outcome: Outcome, plan: TablePlan) -> None:
    load, layout, where = plan.published, plan.layout, plan.request.options.where or ""
    downloaded: set[str] = set()
    assert load

    def read(
        digests: Literal["rows", "columns", "each"], units: Collection[str], labels: Sequence[str] = ()
    ) -> Written:
        columns, masking = verify.compared_columns(plan), resources.masking(plan)
        spec = WriteSpec(columns, layout.inputs, layout.keys, digests=digests, masking=masking, labels=tuple(labels))
        extraction = Extraction(spec, None, plan.facts.snapshot_ms, partial(resources.advance, outcome))
        downloaded.update(units)
        outcome.bytes_to_read = sum(plan.units[unit].bytes for unit in downloaded)
        return resources.extractor.extract(reads_of(plan, units, where), extraction)

    wanted = (hive_columns_of(layout.columns), layout.masks, layout.keys, where)
    if wanted != (load.hive_columns, load.masks, load.keys, load.where):
        cause = "Its schema or manifest entry has changed since the load. Run again first."
        verdict = verify.Comparison("source_changed", cause)
    else:
        hive = resources.systems.hive
        with resources.stage(outcome, "verify"), ThreadPoolExecutor(1) as beside:
            in_hive = beside.submit(verify.digests_in_hive, hive, plan, load)
            source, queried = _source_digests(resources, outcome, plan, read)
            source = verify.confirmed(plan, source, in_hive.result(), queried, read)
            outcome.rows_read = sum(digest.rows for digest in source.values())
            verdict = verify.compare(hive, plan, load, source, in_hive.result(), read)
    outcome.status, outcome.examples = verdict.status, verdict.examples
    if verdict.status == "verified":
        kept = [counted(len(plan.retained), "kept partition")] if plan.retained and layout.aligned else []
        kept += [counted(verdict.only_in_hive, "kept row")] if verdict.only_in_hive else []
        outcome.checks["verify_except_kept" if kept else "verify"] = time.time()
        outcome.why = f"{' and '.join(kept)} only counted" if kept else ""
    else:
        outcome.error, outcome.reason, outcome.why = verdict.message, verdict.status, ""
