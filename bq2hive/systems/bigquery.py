"""BigQuery's metadata and queries."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

from google.api_core import exceptions
from google.auth.credentials import Credentials

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed, Refused, Transient
from bq2hive.core.model.schema import Routine, SourceTable, TableName
from bq2hive.core.plan.costs import LEAST_BILLED
from bq2hive.core.sizes import size_text
from bq2hive.core.sql import googlesql
from bq2hive.core.stored.ledger import new_id
from bq2hive.systems import google
from bq2hive.systems.google_errors import errors
from bq2hive.systems.google_permissions import LIST_ROW_POLICIES, Need
from bq2hive.systems.once import Once
from bq2hive.systems.retries import retried

Result = TypeVar("Result")
Dataset = tuple[str, str]
"""A project and a dataset in it."""
_TIMEOUT = 120
# bq2hive decides what is tried again, and the client does not.
_ONE_TRY: dict[str, Any] = {"retry": None, "timeout": _TIMEOUT}


@dataclass(frozen=True)
class Estimate:
    """`bytes` is what a query would scan, or None where BigQuery does not tell."""

    bytes: int | None
    tables: tuple[TableName, ...] = ()

    @property
    def billed(self) -> int:
        return max(self.bytes or 0, LEAST_BILLED * max(1, len(self.tables)))


class BigQuery:
    def __init__(self, site: Site, login: Credentials) -> None:
        from google.cloud import bigquery

        self._site, self._library = site, bigquery
        self.project = site.bigquery.billing_project or site.bigquery.project
        self._endpoint = site.google.bigquery_endpoint or "https://bigquery.googleapis.com"
        self._session = google.session(site.google, login)
        options = {"api_endpoint": self._endpoint}
        self._client = bigquery.Client(self.project, login, _http=self._session, client_options=options)
        self._locations: dict[Dataset, Once[str | None]] = defaultdict(Once)
        self._results: dict[str, Once[SourceTable]] = defaultdict(Once)
        self._made: list[TableName] = []
        self._cannot_pin: set[TableName] = set()

    def list_datasets(self, project: str) -> list[str]:
        """Those that the login can see."""
        listed = self._list(f"Listing the datasets of {project}", "bigquery.datasets.get", project, "datasets")
        return [dataset["datasetReference"]["datasetId"] for dataset in listed]

    def list_others(self, project: str, dataset: str, kind: str) -> list[str]:
        """`kind` is `routine` or `model`."""
        doing, path = f"Listing the {kind}s of {project}.{dataset}", ("datasets", dataset, f"{kind}s")
        return [
            one[f"{kind}Reference"][f"{kind}Id"] for one in self._list(doing, f"bigquery.{kind}s.list", project, *path)
        ]

    def list_tables(self, project: str, dataset: str) -> dict[str, str]:
        """Each table's kind, by name."""
        reference = self._library.DatasetReference(project, dataset)

        def fetch() -> dict[str, str]:
            listed = self._client.list_tables(reference, page_size=1000, **_ONE_TRY)
            return {table.table_id: table.table_type for table in listed}

        return self._call(f"Listing {project}.{dataset}", self._need("bigquery.tables.list", project), fetch)

    def table(self, name: TableName) -> SourceTable:
        need = self._need("bigquery.tables.get", name.project)
        return SourceTable.from_api(name, self._get(f"Looking up {name}", need, *_path(name)))

    def routine(self, name: TableName) -> Routine:
        need, path = (
            self._need("bigquery.routines.get", name.project),
            ("datasets", name.dataset, "routines", name.table),
        )
        return Routine.from_api(name, self._get(f"Looking up the function {name}", need, name.project, *path))

    def default_zone(self, location: str | None) -> str:
        """That in which a query here turns a TIMESTAMP into a date."""
        about = SourceTable(TableName(self.project, "", ""), (), location=location)
        return str(self.query(googlesql.DEFAULT_ZONE, about, "Asking BigQuery its time zone")[0][0])

    def has_row_policies(self, name: TableName) -> bool:
        doing, need = f"Looking for row policies on {name}", self._need(LIST_ROW_POLICIES, name.project)
        return bool(self._get(doing, need, *_path(name), "rowAccessPolicies").get("rowAccessPolicies"))

    def location(self, datasets: Iterable[Dataset]) -> str | None:
        """That of the first of these datasets that the login can see."""

        def ask(project: str, dataset: str) -> str | None:
            doing, need = f"Looking up {project}.{dataset}", self._need("bigquery.datasets.get", project)
            try:
                return self._get(doing, need, project, "datasets", dataset).get("location")
            except Failed as error:
                if error.reason not in ("not_found", "permission_denied"):
                    raise
                return None

        known = (self._locations[dataset].get(partial(ask, *dataset)) for dataset in datasets)
        return next(filter(None, known), None)

    def now_ms(self, location: str | None) -> int:
        """Google's clock, since this machine's may be ahead of it or behind. The query reads no table, and is free."""

        def fetch() -> int:
            options: dict[str, Any] = {"retry": None, "job_retry": None, "api_timeout": _TIMEOUT}
            rows = self._client.query_and_wait(googlesql.NOW, job_config=self._capped(), location=location, **options)
            return int(next(iter(rows))[0])

        return self._call("Asking BigQuery the time", self._need("bigquery.jobs.create", self.project), fetch)

    def estimate(self, sql: str, table: SourceTable, doing: str) -> Estimate:
        """A dry run, which is free. `table` is the one that the query is about."""
        config = self._library.QueryJobConfig(dry_run=True, use_query_cache=False)
        job = self._call(doing, self._to_query(table), lambda: self._start(sql, config, table.location))
        tables = tuple(TableName(one.project, one.dataset_id, one.table_id) for one in job.referenced_tables)
        return Estimate(job.total_bytes_processed, tables)

    def require_affordable(self, sql: str, table: SourceTable, doing: str) -> Estimate:
        estimate, cap = self.estimate(sql, table, doing), self._site.bigquery.max_bytes_billed
        if estimate.bytes and estimate.bytes > cap:
            cause = f"{doing} would bill {size_text(estimate.bytes)}, over the cap of {size_text(cap)}."
            raise Refused(cause, "Raise `bigquery.max_bytes_billed` in the site file.", "query_too_costly")
        return estimate

    def query(self, sql: str, table: SourceTable, doing: str) -> list[tuple[Any, ...]]:
        return self._job(sql, table, doing, lambda job: [tuple(row) for row in job.result(retry=None, job_retry=None)])

    def require_room_for_results(self, table: SourceTable) -> None:
        dataset = self._site.bigquery.temp_dataset
        there = self.location([(self.project, dataset)]) if dataset else None
        if there and table.location and there.lower() != table.location.lower():
            cause = f"{table.name} is read by a query in {table.location}, and `bigquery.temp_dataset` is in {there}."
            raise Refused(cause, f"Name a dataset in {table.location}, or leave that key out.", "bad_option")

    def result_of(self, sql: str, table: SourceTable, doing: str) -> SourceTable:
        """The query's result as a table. It is paid for once, and expires within a day whatever happens here."""

        def finished(job: Any) -> Any:
            job.result(max_results=0, retry=None, job_retry=None)
            return job

        def run() -> SourceTable:
            self.require_affordable(sql, table, doing)
            if self._site.bigquery.temp_dataset:
                name = self.new_temporary_name("result")
                self._job(googlesql.create_expiring(name, sql), table, doing, finished)
                return self.table(name)
            result = self._job(sql, table, doing, finished).destination
            return self.table(TableName(result.project, result.dataset_id, result.table_id))

        return self._results[sql].get(run)

    def at_snapshot(self, table: SourceTable, snapshot_ms: int | None, read: Callable[[int | None], Result]) -> Result:
        """Calls `read` with the time to pin the table to, or with None where BigQuery allows this login no time travel.

        That is so in a linked dataset, and for a table that ever had a row policy.
        """
        if snapshot_ms and table.kind == "TABLE" and table.name not in self._cannot_pin:
            try:
                return read(snapshot_ms)
            except Failed as error:
                if (
                    isinstance(error, Transient)
                    or self._may_read(table, snapshot_ms)
                    or not self._may_read(table, None)
                ):
                    raise
                self._cannot_pin.add(table.name)
        return read(None)

    def new_temporary_name(self, purpose: str) -> TableName:
        """In the temp dataset. Whatever is made under it is removed by `remove_temporary_tables`."""
        table = f"bq2hive_{purpose}_{new_id().replace('-', '_')}"
        self._made.append(name := TableName(self.project, str(self._site.bigquery.temp_dataset), table))
        return name

    def remove_temporary_tables(self) -> None:
        while self._made:
            name = self._made.pop()
            with errors(f"Removing {name}", self._need("bigquery.tables.delete", name.project)):
                self._client.delete_table(str(name), not_found_ok=True, **_ONE_TRY)

    def close(self) -> None:
        with suppress(Failed):  # they expire anyway
            self.remove_temporary_tables()

    def with_client(self, doing: str, permission: str, action: Callable[[Any], Result]) -> Result:
        """For the canary, which alone writes to BigQuery."""
        with errors(doing, self._need(permission, self.project)):
            return action(self._client)

    def _may_read(self, table: SourceTable, snapshot_ms: int | None) -> bool:
        try:
            self.estimate(googlesql.count(table, googlesql.any_partition(table), snapshot_ms), table, "A dry run")
        except Failed as error:
            return error.reason not in ("permission_denied", "not_found")
        return True

    def _job(self, sql: str, table: SourceTable, doing: str, fetch: Callable[[Any], Result]) -> Result:
        """A job outlives a failed call, so each attempt asks after the same one. Only one that failed is replaced."""
        job_id = f"bq2hive_{new_id()}"

        def attempt() -> Result:
            nonlocal job_id
            try:
                job = self._start(sql, self._capped(), table.location, job_id)
            except exceptions.Conflict:
                job = self._client.get_job(job_id, location=table.location, **_ONE_TRY)
                if job.error_result:
                    job_id = f"bq2hive_{new_id()}"
                    job = self._start(sql, self._capped(), table.location, job_id)
            return fetch(job)

        return self._call(doing, self._to_query(table), attempt)

    def _start(self, sql: str, config: Any, location: str | None, job_id: str | None = None) -> Any:
        return self._client.query(sql, config, job_id=job_id, location=location, job_retry=None, **_ONE_TRY)

    def _capped(self) -> Any:
        cap = int(self._site.bigquery.max_bytes_billed)
        return self._library.QueryJobConfig(maximum_bytes_billed=cap, labels={"tool": "bq2hive"})

    def _need(self, permission: str, project: str) -> Need:
        return Need(permission, project, self.project)

    def _to_query(self, table: SourceTable) -> Need:
        return self._need("bigquery.tables.getData", table.name.project)

    def _list(self, doing: str, permission: str, *path: str) -> Iterator[dict[str, Any]]:
        token: str | None = ""
        while token is not None:
            page = self._get(doing, self._need(permission, path[0]), *path, page_token=token)
            yield from page.get(path[-1], ())
            token = page.get("nextPageToken")

    def _get(self, doing: str, need: Need, *path: str, page_token: str = "") -> dict[str, Any]:
        """The raw resource: the client has no call for row policies, and copies a wide schema several times over."""
        url = f"{self._endpoint}/bigquery/v2/projects/{'/'.join(quote(part, safe='') for part in path)}"

        def fetch() -> dict[str, Any]:
            response = self._session.get(url, params={"pageToken": page_token or None}, timeout=_TIMEOUT)
            if not response.ok:
                raise exceptions.from_http_response(response)
            return dict(response.json())

        return self._call(doing, need, fetch)

    def _call(self, doing: str, need: Need, action: Callable[[], Result]) -> Result:
        def attempt() -> Result:
            with errors(doing, need):
                return action()

        return retried(self._site.tuning, attempt)


def _path(name: TableName) -> tuple[str, ...]:
    return name.project, "datasets", name.dataset, "tables", name.table
