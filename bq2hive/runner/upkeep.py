"""`rollback` and `cleanup`. Both take the lease, and finish whatever an earlier run left half done."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from bq2hive.core import hiveql
from bq2hive.core.errors import Refused
from bq2hive.core.ledger import Ledger
from bq2hive.core.manifest import Manifest
from bq2hive.core.names import Target
from bq2hive.core.outcome import Outcome, Result
from bq2hive.core.records import Job
from bq2hive.core.site import Site
from bq2hive.core.sizes import time_text
from bq2hive.runner.importing import imported_source
from bq2hive.runner.session import Session
from bq2hive.steps import leftovers
from bq2hive.steps.catalog import Catalog, Existing
from bq2hive.steps.checkpoints import resumable_load
from bq2hive.steps.select import outcome_for


def rollback(manifest: Manifest, site: Site, tables: Sequence[str], release: bool) -> Result:
    with Session(site, writes=True) as session:
        outcomes, work = _held_tables(session, manifest, tables)

        def act(outcome: Outcome, found: tuple[Job, Existing]) -> None:
            job, existing = found
            ledger = _our_ledger(job, existing)
            publisher = session.publisher(job.target)
            outcome.status, outcome.ddl = "unchanged", publisher.executed
            if release and ledger.held:
                publisher.run([hiveql.set_properties(job.target, replace(ledger, held=False).to_properties())])
                outcome.why = "released; the next run brings it up to date"
            elif not release and not ledger.held:
                ledger = _previous(ledger)
                whole = bool(existing.unlisted)  # so that partitions that someone dropped come back too
                publisher.publish(existing, ledger, whole, lambda shadow: _require_files(session, shadow, ledger))
                outcome.status, outcome.why = "published", "rolled back, and held until `rollback --release`"
            else:
                outcome.why = "it is not held" if release else "already rolled back; only one step is possible"
            load = ledger.current
            outcome.rows, outcome.load = load.rows, load.id
            outcome.snapshot = time_text(load.snapshot_ms) if load.snapshot_ms else None

        session.for_each(work, act, "rollback")
        return Result(outcomes)


def cleanup(manifest: Manifest, site: Site, tables: Sequence[str], agreed: Callable[[Result], bool]) -> Result:
    """`agreed` is shown the list, and nothing is removed unless it returns True."""
    with Session(site, writes=True) as session:
        outcomes, work = _held_tables(session, manifest, tables)
        ours = {job.target: existing.ledger for _, (job, existing) in work}
        resumable = {target: resumable_load(session.state, target) for target in ours}
        found = leftovers.find(session.systems, ours, resumable)
        for outcome, (job, _) in work:
            outcome.removed = {uri: size for leftover in found[job.target] for uri, size in leftover.sizes.items()}
            outcome.status = "planned" if outcome.removed else "unchanged"
        result = Result(outcomes)
        if any(found.values()) and agreed(result):
            session.lease.require()
            leftovers.remove(session.systems, [leftover for group in found.values() for leftover in group])
            for outcome, _ in work:
                outcome.status, outcome.why = "unchanged", "cleaned up" if outcome.removed else ""
        return result


def _held_tables(
    session: Session, manifest: Manifest, tables: Sequence[str]
) -> tuple[list[Outcome], list[tuple[Outcome, tuple[Job, Existing]]]]:
    selection, known = session.select(manifest, tables), session.systems.hive.databases()
    held = session.hold([job.target for job in selection.jobs if job.target.database in known])
    catalog, outcomes, work = Catalog(session.systems.hive), [], []
    for job in selection.jobs:
        outcomes.append(outcome := outcome_for(job))
        try:
            if job.target in held:
                raise held[job.target]
            work.append((outcome, (job, session.publisher(job.target).settle(catalog.tables(job.target.database)))))
        except Refused as error:
            outcome.fail(error)
    return outcomes + selection.settled, work


def _our_ledger(job: Job, existing: Existing) -> Ledger:
    if existing.ledger is None or existing.ledger.source not in (str(job.source), str(imported_source(job.target))):
        raise Refused(f"bq2hive has not published {job.label} as {job.target}.", reason="not_published")
    return existing.ledger


def _previous(ledger: Ledger) -> Ledger:
    if ledger.previous is None:
        external = ledger.current.definition.table_type == "external"
        cause = "The table has had only one load." if external else "Hive does not keep a managed table's old files."
        raise Refused(f"There is nothing to go back to. {cause}", reason="no_previous_load")
    return replace(ledger, current=ledger.previous, previous=ledger.current, held=True)


def _require_files(session: Session, shadow: Target, ledger: Ledger) -> None:
    rows = session.systems.hive.query(f"SELECT * FROM {hiveql.table_name(shadow)} LIMIT 1")
    if ledger.current.rows and not rows:
        raise Refused("The previous load's files are gone.", "Reload the table from BigQuery.", "no_previous_load")
