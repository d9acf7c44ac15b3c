"""Plans many tables at once, with the look-ups in BigQuery and Hive overlapped."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Bq2HiveError, explained
from bq2hive.core.model.names import Target
from bq2hive.core.model.schema import SourceTable, TableName
from bq2hive.core.plan.hive_table import HiveTable, require_unfinished
from bq2hive.core.plan.planning import compare, plan_table
from bq2hive.core.plan.reasons import Why
from bq2hive.core.plan.records import TableFacts, TablePlan, TableRequest
from bq2hive.core.plan.units import SourceUnit, whole_unit
from bq2hive.core.values import masking
from bq2hive.core.values.encodings import HiveProfile
from bq2hive.core.values.readers import Readers
from bq2hive.steps.survey import queries, survey
from bq2hive.steps.survey.catalog import Catalog
from bq2hive.systems.bigquery import BigQuery

_LOOKUPS_AT_ONCE = 24
Result = TypeVar("Result")


@dataclass(frozen=True)
class Planner:
    """`profile` gives what is already known about this Hive, if anything. With no snapshot time this is a preview.

    With `for_verify`, every unit is listed, only a change in BigQuery counts as one, and a paused table is compared.
    """

    site: Site
    bigquery: Callable[[], BigQuery]
    catalog: Catalog
    look_up: Callable[[Target], HiveTable]
    profile: Callable[[], HiveProfile | None]
    readers: Callable[[], Readers]
    snapshot_ms: int | None
    force: bool = False
    must_reload: Why | None = None
    for_verify: bool = False

    def plan_all(self, requests: Sequence[TableRequest]) -> list[TablePlan | Bq2HiveError]:
        with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as google, ThreadPoolExecutor(self.site.hive.connections) as hive:
            published = [hive.submit(self.look_up, request.target) for request in requests]
            sources = [[google.submit(self._source, one, name) for name in one.tables] for one in requests]
            first = [_caught(self._first_look, *given) for given in zip(requests, sources, published, strict=True)]
            unlisted = [found[0].tables[0] for found in first if isinstance(found, tuple) and not found[1]]
            listings: dict[TableName, Future] = {}
            for batch in survey.dataset_batches(unlisted):
                listing = google.submit(survey.list_partitions, self.bigquery(), batch)
                listings |= dict.fromkeys((table.name for table in batch), listing)

            def finish(found: tuple[TableFacts, bool] | Bq2HiveError) -> TablePlan:
                if isinstance(found, Bq2HiveError):
                    raise found
                facts, has_units = found
                if not has_units:
                    table = facts.tables[0]
                    listed = listings[table.name].result()[table.name.table]
                    units = survey.units_of_partitions(self.bigquery(), table, listed, self.snapshot_ms)
                    facts = replace(facts, units=units)
                return (
                    compare(facts)
                    if self.for_verify
                    else queries.checked_and_priced(self.bigquery(), plan_table(facts))
                )

            # The listings were submitted first, so no finishing task can wait on one that has no thread.
            return list(google.map(lambda found: _caught(finish, found), first))

    def facts(
        self, request: TableRequest, tables: Sequence[SourceTable], units: Mapping[str, SourceUnit], table: HiveTable
    ) -> TableFacts:
        target = request.target
        profile = self.profile() if table.ledger else None
        key = self.site.mask_key() if masking.HASH in request.options.mask.values() else None
        return TableFacts(
            replace(request, target=self.catalog.place(target)),
            tables,
            units,
            table,
            self.site,
            self.root(target),
            profile,
            None,
            self.snapshot_ms,
            self.force,
            self.must_reload,
            self.readers(),
            masking.fingerprint(key) if key else "",
        )

    def root(self, target: Target) -> str:
        if self.site.warehouse:
            return f"{self.site.warehouse}/{target.folder}"
        return f"{self.catalog.location(target.database)}/{target.table}__bq2hive"

    def _source(self, request: TableRequest, name: TableName) -> SourceTable:
        return survey.look_up(self.bigquery(), request, name)

    def _first_look(
        self, request: TableRequest, sources: Sequence[Future], published: Future[HiveTable]
    ) -> tuple[TableFacts, bool]:
        """The facts, and whether they have their units. A partitioned table that has changed needs a query."""
        require_unfinished(table := published.result())  # first, since its source may be gone
        tables = [source.result() for source in sources]
        if self.for_verify and table.ledger:
            table = replace(table, partitions=frozenset(table.ledger.current.locations))
        mark = None if request.sharded else whole_unit(tables[0], self.snapshot_ms).fingerprint
        units = survey.units_without_a_query(request, tables, self.snapshot_ms)
        facts = replace(self.facts(request, tables, units or {}, table), fingerprint=mark)
        may_skip_listing = units is None and mark and not (self.force or self.for_verify)
        if may_skip_listing and facts.published and mark == facts.published.fingerprint:
            as_published = replace(facts, units=survey.units_as_published(tables[0], facts.published))
            if not compare(as_published).changes:
                return as_published, True
        return facts, units is not None


def _caught(step: Callable[..., Result], *arguments: object) -> Result | Bq2HiveError:
    try:
        return step(*arguments)
    except Exception as error:
        return explained(error)
