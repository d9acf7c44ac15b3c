"""Tries the rights that tables will need, before any row is paid for. A run and `doctor` ask the same questions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from bq2hive.commands.resources import CommandResources
from bq2hive.core.errors import Bq2HiveError, Failed, collecting
from bq2hive.core.model.definition import Definition, HiveColumn
from bq2hive.core.model.names import Target
from bq2hive.core.model.rights import Authoriser
from bq2hive.core.plan.records import TablePlan, TableRequest
from bq2hive.core.sql import hiveql
from bq2hive.steps.probe.probe import FOLDER
from bq2hive.steps.survey.catalog import Catalog
from bq2hive.systems.hive import QuerySettings

_EMPTY_TABLE = Definition((HiveColumn("unused", "int"),), (), "orc")
_QUEUE_SETTINGS = {"tez.queue.name", "mapreduce.job.queuename"}
Denials = list[Bq2HiveError]


@dataclass(frozen=True)
class Need:
    """One table to be loaded. `hive_writes` says that Hive writes its files."""

    request: TableRequest
    hive_writes: bool
    as_a_view: bool = False

    @classmethod
    def of(cls, plan: TablePlan) -> Need:
        return cls(plan.request, plan.needs_hive_to_write)


def missing_rights(resources: CommandResources, needs: Sequence[Need]) -> dict[Target, Failed]:
    """For tables that are leased. Each error names all that the table lacks."""
    return {target: resources.with_advice(found, [target]) for target, found in denials(resources, needs).items()}


def denials(resources: CommandResources, needs: Sequence[Need]) -> dict[Target, Denials]:
    """A Hive with no authoriser is not tried."""
    hive = resources.systems.hive
    if not needs or hive.authoriser is Authoriser.NONE:
        return {}
    trials, by_database = _Trials(resources), defaultdict(list)
    for need in needs:
        by_database[need.request.target.database].append(need)
    with ThreadPoolExecutor(resources.site.hive.connections + 1) as pool:
        on_the_cluster = pool.submit(trials.on_the_cluster, needs)
        in_database = {name: pool.submit(trials.in_database, group) for name, group in by_database.items()}
        denied = {
            need.request.target: [*own, *in_database[need.request.target.database].result(), *on_the_cluster.result()]
            for need, own in zip(needs, pool.map(trials.on_table, needs), strict=True)
        }
    return {target: found for target, found in denied.items() if found}


class _Trials:
    """EXPLAIN asks the authoriser about a statement without running it. Markers stand for the working tables."""

    def __init__(self, resources: CommandResources) -> None:
        self._resources, self._site, self._hive = resources, resources.site, resources.systems.hive
        self._catalog = Catalog(self._hive)

    def on_table(self, need: Need) -> Denials:
        target = need.request.target
        if need.as_a_view:
            return self._explained([hiveql.create_view(target, _EMPTY_TABLE, "SELECT 1")])
        statements = [hiveql.rename_table(self._resources.scratch(target), target)]
        if target.table in self._catalog.tables(target.database):
            statements = [_select(target), hiveql.set_properties(target, {"unused": ""})]
            # See DropOldTable.
            statements += [hiveql.drop_table(target)] * (self._resources.profiles.version < (4,))
            statements += [_insert(target)] * (need.request.options.table_type != "external")
            statements += hiveql.analyse(target, (), None, ()) * need.request.options.statistics
        return self._explained(statements)

    def in_database(self, needs: Sequence[Need]) -> Denials:
        target = needs[0].request.target
        marker, scratch = Target(target.database, self._resources.lease.name), self._resources.scratch(target)
        statements = [_insert(scratch)] * any(need.hive_writes for need in needs)
        for table in dict.fromkeys((marker, scratch)):
            statements += [_select(table), hiveql.set_properties(table, {"unused": ""}), hiveql.drop_table(table)]
        statements.append(hiveql.rename_table(scratch, marker.with_suffix("_renamed")))
        statements.append(hiveql.create_table(self._hive.authoriser.place(target).working("new"), _EMPTY_TABLE, None))
        for database in {target.database, scratch.database}:
            folder = f"{self._site.warehouse or self._catalog.location(database)}/{self._resources.id}"
            statements.append(hiveql.create_table(scratch.with_suffix("_placed"), _EMPTY_TABLE, folder))
        return self._explained(statements)

    def on_the_cluster(self, needs: Sequence[Need]) -> Denials:
        site, denials = self._site, Denials()
        by_files = any((need.request.options.route or site.route) == "files" for need in needs)
        if by_files and site.may_use_distcp and site.distcp.queue:
            with collecting(denials, Failed):
                self._resources.systems.cluster.require_queue(site.distcp.queue)
        if any(need.hive_writes for need in needs) and _QUEUE_SETTINGS & site.hive.settings.keys():
            with collecting(denials, Failed):
                self._hive.query("SELECT count(*) FROM (SELECT explode(array(1, 2)) AS n) two", job=True)
        if by_files and not site.lacks_for_files():
            with collecting(denials, Failed):
                self._use_a_folder(needs)
        return denials

    def _use_a_folder(self, needs: Sequence[Need]) -> None:
        """With a real file, since an authoriser judges a folder by all that is in it."""
        resources, folder = self._resources, f"{self._site.warehouse}/{FOLDER}/{self._resources.id}"
        resources.waves.require_cluster()
        resources.systems.cluster.touch(f"{folder}/rights/_empty")
        resources.waves.remove_later(folder)
        table = resources.scratch(needs[0].request.target).with_suffix("_rights")
        into_loads = any(need.hive_writes and need.request.options.table_type == "external" for need in needs)
        # The first table on a new folder has Hive make it, and the second finds it as Hive's own files will be.
        for location in (f"{folder}/rights", *[f"{folder}/rights/by_hive"] * 2 * into_loads):
            self._hive.scratch(hiveql.create_table(table, _EMPTY_TABLE, location))
            try:
                self._hive.query(_select(table))
            finally:
                self._hive.scratch(hiveql.drop_table(table))

    def _explained(self, statements: Collection[str]) -> Denials:
        denials = Denials()
        for statement in statements:
            with collecting(denials, Failed), _unless_rejected():
                self._hive.query(f"EXPLAIN {statement}", QuerySettings.ROW_BY_ROW)
        return denials


@contextmanager
def _unless_rejected() -> Iterator[None]:
    """A statement that Hive cannot compile says nothing about rights."""
    try:
        yield
    except Failed as error:
        if error.reason != "hive_rejected":
            raise


def _select(table: Target) -> str:
    return f"SELECT * FROM {hiveql.table_name(table)} LIMIT 1"


def _insert(table: Target) -> str:
    return f"INSERT INTO TABLE {hiveql.table_name(table)} SELECT * FROM {hiveql.table_name(table)}"
