"""What `doctor` tries in BigQuery. It reads no row of the user's, and bills nothing."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from bq2hive.commands.resources import CommandResources
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.errors import Bq2HiveError, Failed, collecting
from bq2hive.core.model.schema import SourceTable, TableName
from bq2hive.core.sizes import counted
from bq2hive.core.sql import googlesql
from bq2hive.systems.bigquery import BigQuery, Dataset

_DATASETS_SAMPLED = 5


class GoogleLinks:
    def __init__(self, resources: CommandResources, manifest: Manifest | None) -> None:
        self._resources, self._site, self._manifest = resources, resources.site, manifest

    def jobs(self) -> str:
        self._bigquery.now_ms(self._location)
        return f"ran a query in {self._bigquery.project}"

    def read_api(self) -> str:
        bigquery, api = self._bigquery, self._resources.systems.read_api
        temp_dataset = self._site.bigquery.temp_dataset
        location = bigquery.location([(bigquery.project, temp_dataset)]) if temp_dataset else self._location
        about = SourceTable(TableName(bigquery.project, temp_dataset or "", ""), (), location=location)
        session = api.open(bigquery.result_of("SELECT 1 AS one", about, "A test query").name, ["one"], "", None, 1)
        rows = sum(len(batch) for stream in session.streams for batch in api.batches(session, stream))
        bigquery.remove_temporary_tables()
        return f"read {counted(rows, 'row')}"

    def tables(self) -> str:
        return self._of_the_manifest(self._manifest) if self._manifest else self._of_some_dataset()

    @property
    def _bigquery(self) -> BigQuery:
        return self._resources.systems.bigquery

    @cached_property
    def _datasets(self) -> list[Dataset]:
        project = self._site.bigquery.project
        if self._manifest:
            return list(dict.fromkeys(entry.name(project)[:2] for entry in self._manifest.tables))
        names = (name for name in self._bigquery.list_datasets(project) if name != self._site.bigquery.temp_dataset)
        return [(project, name) for name in names]

    @cached_property
    def _location(self) -> str | None:
        temp_dataset = self._site.bigquery.temp_dataset
        return self._bigquery.location(
            [*self._datasets, *([(self._bigquery.project, temp_dataset)] if temp_dataset else [])]
        )

    def _of_the_manifest(self, manifest: Manifest) -> str:
        selection = self._resources.select(manifest, ())
        troubles = [error for _, error in selection.failed]
        with ThreadPoolExecutor(24) as pool:
            # The newest shard stands for its family.
            tried = [
                pool.submit(self._try, request.tables[-1], request.options.accept_policies is True)
                for request in selection.requests
            ]
            troubles += [error for table in tried for error in table.result()]
        if troubles:
            raise _together(troubles)
        return f"may read {counted(len(selection.requests), 'table')} and tell what guards them"

    def _of_some_dataset(self) -> str:
        """The login may be meant for only some datasets, so one that passes is enough."""
        troubles: list[Bq2HiveError] = []
        for project, dataset in self._datasets[:_DATASETS_SAMPLED]:
            with collecting(troubles):
                kinds = self._bigquery.list_tables(project, dataset)
                for table in [name for name, kind in kinds.items() if kind == "TABLE"][:1]:
                    if not (found := self._try(name := TableName(project, dataset, table), accepts_policies=False)):
                        return f"may read {name}; `bq2hive doctor MANIFEST` tries every table of yours"
                    troubles += found
        if troubles:
            raise _together(troubles)
        return "found no table to try; `bq2hive doctor MANIFEST` tries yours"

    def _try(self, name: TableName, accepts_policies: bool) -> list[Bq2HiveError]:
        """Each step is tried even if the one before failed, so that all that is missing is named in one go."""
        bigquery, table, troubles = self._bigquery, SourceTable(name, ()), list[Bq2HiveError]()
        with collecting(troubles):
            table = bigquery.table(name)
        guarded = [table]
        with collecting(troubles):
            if table.partitioning and table.stored:
                listing = googlesql.list_partitions(name.project, name.dataset, [name.table])
                bigquery.estimate(listing, table, f"Listing the partitions in {name.project}.{name.dataset}")
        with collecting(troubles):
            count = googlesql.count(table, googlesql.any_partition(table), None)
            behind = bigquery.estimate(count, table, f"A dry run over {name}").tables
            if table.only_by_query:
                bigquery.require_room_for_results(table)
            if not (table.stored or accepts_policies):
                guarded += [bigquery.table(one) for one in behind if not one.table.endswith("*")]
        for one in () if accepts_policies else guarded:
            with collecting(troubles):
                if one.can_have_row_policies:
                    bigquery.has_row_policies(one.name)
        return troubles


def _together(troubles: Sequence[Bq2HiveError]) -> Failed:
    """One example for each remedy."""
    examples = {error.remedy: error for error in reversed(troubles)}
    return Failed("\n".join(map(str, reversed(examples.values()))), reason=troubles[0].reason)
