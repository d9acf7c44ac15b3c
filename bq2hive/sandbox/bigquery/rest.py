"""BigQuery's REST API: tables, row access policies and query jobs."""

from __future__ import annotations

import uuid
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlglot import exp

from bq2hive.core.model.schema import Field, TableName
from bq2hive.sandbox.bigquery.sql import Query, parse
from bq2hive.sandbox.bigquery.store import Store, now_ms
from bq2hive.sandbox.webserver import ApiError, Request, Response, Route, page

_PROJECT = r"/bigquery/v2/projects/([^/]+)"
_TABLE = _PROJECT + r"/datasets/([^/]+)/tables/([^/]+)"
_RESULTS_DATASET = "_query_results"
_DAY_MS = 86_400_000


class RestApi:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._jobs: dict[str, dict[str, Any]] = {}

    def routes(self) -> list[Route]:
        return [
            ("GET", _PROJECT + r"/datasets/([^/]+)/tables", self.list_tables),
            ("GET", _TABLE, self.get_table),
            ("DELETE", _TABLE, self.delete_table),
            ("GET", _TABLE + "/rowAccessPolicies", self.list_row_policies),
            ("POST", _PROJECT + "/jobs", self.insert_job),
            ("GET", _PROJECT + r"/jobs/([^/]+)", self.get_job),
            ("POST", _PROJECT + "/queries", self.query),
            ("GET", _PROJECT + r"/queries/([^/]+)", self.get_query_results),
        ]

    def list_tables(self, request: Request, project: str, dataset: str) -> dict[str, Any]:
        keys = ("kind", "id", "tableReference", "type")
        tables = [{key: version.resource[key] for key in keys} for version in self._store.tables(project, dataset)]
        return page(request, tables, "tables", 50)

    def get_table(self, request: Request, *name: str) -> dict[str, Any]:
        return {key: value for key, value in self._store.get(TableName(*name)).resource.items() if key != "sandbox"}

    def delete_table(self, request: Request, *name: str) -> Response:
        self._store.delete(TableName(*name))
        return Response(status=204)

    def list_row_policies(self, request: Request, *name: str) -> dict[str, Any]:
        filters = self._store.get(TableName(*name)).resource["sandbox"].get("rowAccessPolicies", [])
        return {"rowAccessPolicies": [{"filterPredicate": text} for text in filters]} if filters else {}

    def insert_job(self, request: Request, project: str) -> dict[str, Any]:
        body = request.json()
        job_id = body.get("jobReference", {}).get("jobId") or uuid.uuid4().hex
        if job_id in self._jobs:
            raise ApiError(409, f"Already Exists: Job {project}:{job_id}", "duplicate")
        return self._run(project, job_id, body["configuration"]["query"], body["configuration"].get("dryRun", False))

    def get_job(self, request: Request, project: str, job_id: str) -> dict[str, Any]:
        if job_id not in self._jobs:
            raise ApiError(404, f"Not found: Job {project}:{job_id}")
        return self._jobs[job_id]

    def query(self, request: Request, project: str) -> dict[str, Any]:
        job_id = uuid.uuid4().hex
        self._run(project, job_id, request.json(), dry_run=False)
        return self.get_query_results(request, project, job_id)

    def get_query_results(self, request: Request, project: str, job_id: str) -> dict[str, Any]:
        job = self.get_job(request, project, job_id)
        result = self._store.get(TableName(*job["configuration"]["query"]["destinationTable"].values()))
        rows = result.rows()
        answer = page(request, range(len(rows)), "rows", 5000)
        if wanted := answer.pop("rows"):
            values = rows.slice(wanted.start, len(wanted)).to_pylist()
            answer["rows"] = [{"f": [{"v": _cell(value)} for value in row.values()]} for row in values]
        if token := answer.pop("nextPageToken", None):
            answer["pageToken"] = token
        summary = {"jobComplete": True, "schema": result.resource["schema"], "totalRows": str(len(rows))}
        return answer | summary | {"jobReference": job["jobReference"]}

    def _run(self, project: str, job_id: str, settings: dict[str, Any], dry_run: bool) -> dict[str, Any]:
        if settings.get("useLegacySql", True):
            raise ApiError(400, "The stand-in runs GoogleSQL only.", "invalidQuery")
        tree, destination = parse(settings["query"]), TableName(project, _RESULTS_DATASET, f"anon{uuid.uuid4().hex}")
        expiry: dict[str, str] = {"expirationTime": str(now_ms() + _DAY_MS)}
        if isinstance(tree, exp.Create):
            destination = TableName(*[project, *(part.name for part in tree.this.parts)][-3:])
            self._store.tables(destination.project, destination.dataset)
            expiry = expiry if "expiration_timestamp" in settings["query"] else {}
            tree = tree.expression
        query = Query(self._store, project)
        fields, rows = query.run(tree)
        processed = str(query.bytes_processed)
        job: dict[str, Any] = {
            "jobReference": {"projectId": project, "jobId": job_id, "location": "US"},
            "configuration": {"query": settings, "dryRun": dry_run},
            "status": {"state": "DONE"},
            "statistics": {
                "totalBytesProcessed": processed,
                "query": {"totalBytesProcessed": processed, "referencedTables": query.referenced},
            },
        }
        if dry_run:
            return job
        if query.bytes_processed > int(settings.get("maximumBytesBilled") or query.bytes_processed):
            raise ApiError(400, "Query exceeded limit for bytes billed.", "bytesBilledLimitExceeded")
        stored = self._store.put(destination, {"schema": {"fields": [_api_field(f) for f in fields]}} | expiry, rows)
        settings["destinationTable"] = stored.resource["tableReference"]
        self._jobs[job_id] = job
        return job


def _api_field(field: Field) -> dict[str, Any]:
    resource: dict[str, Any] = {"name": field.name, "type": field.type}
    resource["mode"] = "REPEATED" if field.repeated else "NULLABLE"
    if field.type == "RANGE":
        resource["rangeElementType"] = {"type": field.fields[0].type}
    elif field.fields:
        resource["fields"] = [_api_field(child) for child in field.fields]
    elif field.picoseconds:
        resource["timestampPrecision"] = "12"
    return resource


def _cell(value: Any) -> str | None:
    if isinstance(value, datetime) and value.tzinfo:
        return str((value - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1))
    if isinstance(value, bool):
        return str(value).lower()
    return None if value is None else str(value)
