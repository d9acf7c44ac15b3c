"""BigQuery's metadata and queries."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote

from google.api_core import exceptions
from google.auth.credentials import Credentials

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed, Refused
from bq2hive.core.model.schema import SourceTable, TableName
from bq2hive.core.sizes import size_text
from bq2hive.core.sql import googlesql
from bq2hive.core.stored.ledger import new_id
from bq2hive.systems import google
from bq2hive.systems.retries import retried

Result = TypeVar("Result")
_VIEWER, _JOB_USER = "roles/bigquery.dataViewer", "roles/bigquery.jobUser and roles/bigquery.dataViewer"
_TIMEOUT = 120


@dataclass(frozen=True)
class Estimate:
    bytes: int
    tables: tuple[TableName, ...]


class BigQuery:
    def __init__(self, site: Site, login: Credentials) -> None:
        from google.cloud import bigquery

        self._site, self._library = site, bigquery
        self.project = site.bigquery.billing_project or site.bigquery.project
        self._endpoint = site.google.bigquery_endpoint or "https://bigquery.googleapis.com"
        self._session = google.session(site.google, login)
        options = {"api_endpoint": self._endpoint}
        self._client = bigquery.Client(self.project, login, _http=self._session, client_options=options)

    def list_tables(self, project: str, dataset: str) -> dict[str, str]:
        """Each table's kind, by name."""
        reference = self._library.DatasetReference(project, dataset)

        def fetch() -> dict[str, str]:
            listed = self._client.list_tables(reference, page_size=1000, retry=None, timeout=_TIMEOUT)  # type: ignore[arg-type]
            return {table.table_id: table.table_type for table in listed}

        return self._call(f"Listing {project}.{dataset}", _VIEWER, fetch)

    def table(self, name: TableName) -> SourceTable:
        return SourceTable.from_api(name, self._get(name, "", f"Looking up {name}", _VIEWER))

    def has_row_policies(self, name: TableName) -> bool:
        permission = "bigquery.rowAccessPolicies.list; without it, set `accept_policies: true`"
        found = self._get(name, "/rowAccessPolicies", f"Looking for row policies on {name}", permission)
        return bool(found.get("rowAccessPolicies"))

    def now_ms(self) -> int:
        """Google's clock, since this machine's may be ahead of it or behind."""
        return int(self.query("SELECT UNIX_MILLIS(CURRENT_TIMESTAMP()) AS now", None, "Asking BigQuery the time")[0][0])

    def estimate(self, sql: str, location: str | None, doing: str) -> Estimate:
        """A dry run, which is free."""
        config = self._library.QueryJobConfig(dry_run=True, use_query_cache=False)
        job = self._call(doing, _JOB_USER, lambda: self._start(sql, config, location))
        tables = tuple(TableName(table.project, table.dataset_id, table.table_id) for table in job.referenced_tables)
        return Estimate(job.total_bytes_processed or 0, tables)

    def require_affordable(self, sql: str, location: str | None, doing: str) -> Estimate:
        estimate, cap = self.estimate(sql, location, doing), self._site.bigquery.max_bytes_billed
        if estimate.bytes > cap:
            cause = f"{doing} would bill {size_text(estimate.bytes)}, over the cap of {size_text(cap)}."
            raise Refused(cause, "Raise `bigquery.max_bytes_billed` in the site file.", "query_too_costly")
        return estimate

    def query(self, sql: str, location: str | None, doing: str) -> list[tuple[Any, ...]]:
        def fetch() -> list[tuple[Any, ...]]:
            options: dict[str, Any] = {"retry": None, "job_retry": None, "api_timeout": _TIMEOUT}
            rows = self._client.query_and_wait(sql, job_config=self._capped(), location=location, **options)
            return [tuple(row._xxx_values) for row in rows]

        return self._call(doing, _JOB_USER, fetch)

    @contextmanager
    def materialised(self, sql: str, location: str | None, doing: str) -> Iterator[SourceTable]:
        """The query's result as a table that expires within a day, whatever happens to this process."""
        dataset = self._site.bigquery.temp_dataset

        def run() -> TableName:
            name = TableName(self.project, dataset or "", "bq2hive_" + new_id().replace("-", "_"))
            job = self._start(googlesql.create_expiring(name, sql) if dataset else sql, self._capped(), location)
            try:
                job.result(max_results=0, retry=None, job_retry=None)
            except exceptions.GoogleAPICallError as error:
                if "too large" in str(error) and not dataset:
                    cause = f"{doing}: the result is too large for an anonymous table."
                    raise Failed(cause, "Set `bigquery.temp_dataset`.", "result_too_large") from error
                raise
            result = job.destination
            return name if dataset else TableName(result.project, result.dataset_id, result.table_id)

        self.require_affordable(sql, location, doing)
        name = self._call(doing, _JOB_USER, run)
        try:
            yield self.table(name)
        finally:
            if dataset:
                with suppress(Failed), google.errors(f"Removing {name}"):
                    self._client.delete_table(str(name), retry=None, timeout=_TIMEOUT)  # type: ignore[arg-type]

    def _start(self, sql: str, config: Any, location: str | None) -> Any:
        options: dict[str, Any] = {"retry": None, "job_retry": None, "timeout": _TIMEOUT}
        return self._client.query(sql, config, location=location, **options)

    def _capped(self) -> Any:
        cap = int(self._site.bigquery.max_bytes_billed)
        return self._library.QueryJobConfig(maximum_bytes_billed=cap, labels={"tool": "bq2hive"})

    def _get(self, name: TableName, suffix: str, doing: str, permission: str) -> dict[str, Any]:
        """The raw resource: the client has no call for row policies, and copies a wide schema several times over."""
        project, dataset, table = (quote(part, safe="") for part in name)
        url = f"{self._endpoint}/bigquery/v2/projects/{project}/datasets/{dataset}/tables/{table}{suffix}"

        def fetch() -> dict[str, Any]:
            response = self._session.get(url, timeout=_TIMEOUT)
            if not response.ok:
                raise exceptions.from_http_response(response)
            return dict(response.json())

        return self._call(doing, permission, fetch)

    def _call(self, doing: str, permission: str, action: Callable[[], Result]) -> Result:
        def attempt() -> Result:
            with google.errors(doing, permission):
                return action()

        return retried(self._site.tuning, attempt)
