"""`rollback`: the previous load takes the place of the current one, through the same guard and publisher as a run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from bq2hive.commands.outcomes import add_load, not_started, outcome_for
from bq2hive.commands.resources import CommandResources
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.config.site import Site
from bq2hive.core.errors import Refused
from bq2hive.core.model.schema import imported_source
from bq2hive.core.plan import switching, views
from bq2hive.core.plan.guard import Consent
from bq2hive.core.plan.hive_table import HiveTable, require_unfinished
from bq2hive.core.plan.publishing import publication_of_previous
from bq2hive.core.plan.records import TableRequest
from bq2hive.core.stored.ledger import Ledger
from bq2hive.core.stored.outcome import Outcome, Result
from bq2hive.steps.survey.catalog import Catalog


def rollback(manifest: Manifest, site: Site, tables: Sequence[str], release: bool, force: bool = False) -> Result:
    with CommandResources(site, writes=True) as resources:
        selection, known = resources.select(manifest, tables, also_published=True), resources.systems.hive.databases()
        elsewhere = resources.take_lease([one.target for one in selection.requests if one.target.database in known])
        catalog = Catalog(resources.systems.hive)

        def act(outcome: Outcome, request: TableRequest) -> None:
            if request.target in elsewhere:
                raise elsewhere[request.target]
            table = resources.finish_interrupted(request.target, catalog, force)
            publisher = resources.publisher(request.target, Consent(force=force))
            ledger, outcome.status, outcome.ddl = our_ledger(request, table), "unchanged", publisher.executed
            if release and ledger.paused:
                ledger = replace(ledger, paused=False)
                publisher.apply(switching.record(request.target, ledger))
                outcome.why = "released; the next run brings it up to date"
            elif not release and not ledger.paused:
                if ledger.current.view:
                    ledger = views.rolled_back(ledger, force)
                    publisher.apply(views.publish(request.target, ledger, replaces_a_table=False))
                else:
                    publication = publication_of_previous(publisher.target, table, bool(site.hive.after_publish), force)
                    publisher.roll_back(publication, table)
                    ledger = publication.ledger
                outcome.status = "published"
                outcome.why = "rolled back, and paused until `rollback --release`"
            else:
                outcome.why = "it is not paused" if release else "already rolled back; only one step is possible"
            add_load(outcome, ledger.current)
            if ledger.after_publish_due:
                publisher.apply(switching.after_publish(request.target, ledger, site.hive.after_publish))

        work = [(outcome_for(request), request) for request in selection.requests]
        resources.for_each(work, act, "rollback")
        return Result([outcome for outcome, _ in work] + not_started(selection))


def our_ledger(request: TableRequest, table: HiveTable) -> Ledger:
    if table.ledger is None or table.ledger.source not in (
        str(request.source),
        str(imported_source(request.target.table)),
    ):
        raise Refused(f"bq2hive has not published {request.label} as {request.target}.", reason="not_published")
    require_unfinished(table)
    return table.ledger
