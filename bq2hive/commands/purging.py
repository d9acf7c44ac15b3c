"""Removes every copy of some tables' rows but the published one, and names the copies that it cannot reach."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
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
from bq2hive.systems.pools import map_all


def purge(resources: CommandResources, outcomes: Mapping[Target, Outcome]) -> None:
    """For leased tables, all at once, since it asks about every table in Hive. A failure leaves the purge due."""
    if not outcomes:
        return
    try:
        with ThreadPoolExecutor(resources.site.hive.connections) as pool:
            _purge(resources, outcomes, pool)
    except Bq2HiveError as error:
        cause = f"The table is published, but its earlier files are still there. {explained(error).cause}"
        for outcome in outcomes.values():
            outcome.fail(Failed(cause, f"{error.remedy} Then repeat this command.".strip(), error.reason))


def _purge(resources: CommandResources, outcomes: Mapping[Target, Outcome], pool: ThreadPoolExecutor) -> None:
    catalog = Catalog(resources.systems.hive)

    def without_a_past(target: Target) -> Ledger | None:
        forget_load(resources.state, target)
        ledger = catalog.look_up(target).ledger
        if ledger and ledger.previous and not ledger.current.view:
            ledger = replace(ledger.with_purge_due(), previous=None)
            resources.publisher(target).apply(switching.record(target, ledger))
        return ledger

    def close(target: Target) -> None:
        outcome, found, ledger = outcomes[target], leftovers[target], ledgers[target]
        outcome.removed = found.sizes
        outcome.notes += [*about_other_metastores(found), *_set_aside(catalog, target)]
        if found.read_by_others:
            outcome.notes.append(f"Another table reads {a_few(found.read_by_others)}, so those files stay.")
        if ledger and not ledger.current.view:
            resources.publisher(target).record(replace(ledger, purge_due=()))

    ledgers = dict(zip(outcomes, map_all(pool, without_a_past, outcomes), strict=True))
    in_use, leftovers = find_leftovers(resources, ledgers, resources.files.staged(dict.fromkeys(ledgers)))
    remove_leftovers(resources, ledgers, leftovers, in_use)
    map_all(pool, close, outcomes)


def beyond_reach(resources: CommandResources) -> str:
    bucket = ", the staging bucket's soft delete and object versions" if resources.site.staging else ""
    others = "BigQuery's time travel, HiveServer2's log of the JDBC route, and people's own copies"
    return f"bq2hive cannot reach: HDFS snapshots and trash, backups{bucket}, {others}."


def _set_aside(catalog: Catalog, target: Target) -> list[str]:
    working = catalog.place(target).working("")
    names = [name for name in catalog.tables(working.database) if name.startswith(working.table)]
    return [f"The table {working.database}.{name} was set aside earlier, and is as it was." for name in sorted(names)]
