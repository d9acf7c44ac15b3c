"""Removes every copy of some tables' rows but the published one, and names the copies that it cannot reach."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from bq2hive.commands.cleanup import about_other_metastores, find_leftovers, remove_leftovers
from bq2hive.commands.resources import CommandResources
from bq2hive.core.errors import Bq2HiveError, Failed, explained
from bq2hive.core.model.names import Target
from bq2hive.core.plan import switching
from bq2hive.core.sizes import a_few
from bq2hive.core.stored.ledger import Ledger
from bq2hive.core.stored.outcome import Outcome
from bq2hive.steps.extract.checkpoints import forget_load
from bq2hive.steps.survey.catalog import Catalog


def purge(resources: CommandResources, outcomes: Mapping[Target, Outcome]) -> None:
    """For leased tables, all at once, since it asks about every table in Hive. A failure leaves the purge due."""
    if not outcomes:
        return
    try:
        catalog = Catalog(resources.systems.hive)
        ledgers = {target: _without_a_past(resources, target, catalog.look_up(target).ledger) for target in outcomes}
        in_use, leftovers = find_leftovers(resources, ledgers, resources.files.staged(dict.fromkeys(ledgers)))
        remove_leftovers(resources, ledgers, leftovers, in_use)
        for target, ledger in ledgers.items():
            outcome, found = outcomes[target], leftovers[target]
            outcome.removed = found.sizes
            outcome.notes += [*about_other_metastores(found), *_set_aside(catalog, target)]
            if found.read_by_others:
                outcome.notes.append(f"Another table reads {a_few(found.read_by_others)}, so those files stay.")
            if ledger and not ledger.current.view:
                resources.publisher(target).record(replace(ledger, purge_due=()))
    except Bq2HiveError as error:
        cause = f"The table is published, but its earlier files are still there. {explained(error).cause}"
        for outcome in outcomes.values():
            outcome.fail(Failed(cause, f"{error.remedy} Then repeat this command.".strip(), error.reason))


def beyond_reach(resources: CommandResources) -> str:
    bucket = ", the staging bucket's soft delete and object versions" if resources.site.staging else ""
    others = "BigQuery's time travel, HiveServer2's log of the JDBC route, and people's own copies"
    return f"bq2hive cannot reach: HDFS snapshots and trash, backups{bucket}, {others}."


def _without_a_past(resources: CommandResources, target: Target, ledger: Ledger | None) -> Ledger | None:
    forget_load(resources.state, target)
    if ledger and ledger.previous and not ledger.current.view:
        ledger = replace(ledger.with_purge_due(), previous=None)
        resources.publisher(target).apply(switching.record(target, ledger))
    return ledger


def _set_aside(catalog: Catalog, target: Target) -> list[str]:
    working = catalog.place(target).working("")
    names = [name for name in catalog.tables(working.database) if name.startswith(working.table)]
    return [f"The table {working.database}.{name} was set aside earlier, and is as it was." for name in sorted(names)]
