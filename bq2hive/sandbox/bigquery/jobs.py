"""BigQuery's jobs: queries, and loads of JSON. One that reads a table is never finished by its first answer."""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
from sqlglot import exp

from bq2hive.core.model.schema import TableName
from bq2hive.sandbox.bigquery.rest import PROJECT_PATH
from bq2hive.sandbox.bigquery.sql import Query, parse
from bq2hive.sandbox.bigquery.store import Store, now_ms
from bq2hive.sandbox.bigquery.wire import api_field, table_from_json
from bq2hive.sandbox.rules import RESULTS_DATASET, Rules
from bq2hive.sandbox.webserver import ApiError, Faults, Request, Route, page

_DAY_MS = 86_400_000
_LEAST_BILLED_PER_TABLE = 10 << 20
_REFERENCE_KEYS = ("projectId", "datasetId", "tableId")


@dataclass
class _Job:
    project: str
    id: str
    location: str | None
    configuration: dict[str, Any]
    statistics: dict[str, Any] = field(default_factory=dict)
    result: TableName | None = None
    error: ApiError | None = None

    @property
    def reference(self) -> dict[str, str]:
        return {"projectId": self.project, "jobId": self.id, "location": self.location or "US"}

    def resource(self, state: str) -> dict[str, Any]:
        failure = {"errorResult": self.error.detail()} if self.error and state == "DONE" else {}
        described = {"jobReference": self.reference, "configuration": self.configuration, "statistics": self.statistics}
        return described | {"status": {"state": state} | failure}


class JobsApi:
    """It counts `jobs`, `jobs in LOCATION` and `billed bytes`. A fault for the call `run_job` fails the job itself."""

    def __init__(self, root: Path, faults: Faults) -> None:
        self._root, self._store, self._faults = root, Store(root), faults
        self._jobs: dict[str, _Job] = {}

    def routes(self) -> list[Route]:
        return [
            ("POST", PROJECT_PATH + "/jobs", self.insert_job),
            ("POST", f"/upload{PROJECT_PATH}/jobs", self.insert_load_job),
            ("GET", PROJECT_PATH + r"/jobs/([^/]+)", self.get_job),
            ("POST", PROJECT_PATH + "/queries", self.query),
            ("GET", PROJECT_PATH + r"/queries/([^/]+)", self.get_query_results),
        ]

    def insert_job(self, request: Request, project: str) -> dict[str, Any]:
        job = self._new_job(project, request.json())
        if job.configuration.get("dryRun"):
            self._run_query(job)
            return job.resource("DONE")
        self._run(job, self._run_query)
        self._faults.check("answer_insert_job", job.configuration["query"]["query"])
        return job.resource("RUNNING")

    def insert_load_job(self, request: Request, project: str) -> dict[str, Any]:
        description, content = request.upload()
        job = self._new_job(project, description)
        self._run(job, lambda job: self._run_load(job, content.decode()))
        return job.resource("RUNNING")

    def query(self, request: Request, project: str) -> dict[str, Any]:
        settings = request.json()
        reference = {"location": settings.get("location")}
        job = self._new_job(project, {"jobReference": reference, "configuration": {"query": settings}})
        self._run(job, self._run_query)
        if not job.error and job.statistics["query"]["referencedTables"]:
            return {"jobComplete": False, "jobReference": job.reference}
        return self._results(request, job)

    def get_job(self, request: Request, project: str, job_id: str) -> dict[str, Any]:
        return self._find(request, project, job_id).resource("DONE")

    def get_query_results(self, request: Request, project: str, job_id: str) -> dict[str, Any]:
        return self._results(request, self._find(request, project, job_id))

    def _new_job(self, project: str, body: dict[str, Any]) -> _Job:
        Rules.of(self._root).require_jobs(project)
        reference = body.get("jobReference", {})
        job = _Job(
            project, reference.get("jobId") or uuid.uuid4().hex, reference.get("location"), body["configuration"]
        )
        if job.id in self._jobs:
            raise ApiError(409, f"Already Exists: Job {project}:{self._jobs[job.id].location}.{job.id}", "duplicate")
        return job

    def _find(self, request: Request, project: str, job_id: str) -> _Job:
        job = self._jobs.get(job_id)
        # Only a job in the US or the EU is found without its location.
        asked = [request.query["location"].upper()] if "location" in request.query else ["US", "EU"]
        if job is None or job.reference["location"].upper() not in asked:
            raise ApiError(404, f"Not found: Job {project}:{job_id}")
        return job

    def _run(self, job: _Job, work: Callable[[_Job], None]) -> None:
        try:
            self._faults.check("run_job", json.dumps(job.configuration))
            work(job)
        except ApiError as error:
            job.error = error
        self._jobs[job.id] = job
        self._faults.count("jobs")
        self._faults.count(f"jobs in {job.reference['location']}")

    def _results(self, request: Request, job: _Job) -> dict[str, Any]:
        if job.error:
            raise job.error
        if job.result is None:
            return {"jobComplete": True, "jobReference": job.reference}
        result = self._store.get(job.result)
        rows = result.rows()
        answer = page(request, range(len(rows)), "rows", 5000)
        if wanted := answer.pop("rows"):
            values = rows.slice(wanted.start, len(wanted)).to_pylist()
            answer["rows"] = [{"f": [{"v": _cell(value)} for value in row.values()]} for row in values]
        if token := answer.pop("nextPageToken", None):
            answer["pageToken"] = token
        summary = {"jobComplete": True, "schema": result.resource["schema"], "totalRows": str(len(rows))}
        return answer | summary | {"jobReference": job.reference}

    def _run_query(self, job: _Job) -> None:
        rules, settings, dry = Rules.of(self._root), job.configuration["query"], job.configuration.get("dryRun", False)
        if settings.get("useLegacySql", True):
            raise ApiError(400, "The stand-in runs GoogleSQL only.", "invalidQuery")
        tree, created = parse(settings["query"]), None
        query = Query(self._store, rules, job.project, dry)
        if isinstance(tree, exp.Create):
            created, tree = TableName(*[job.project, *(part.name for part in tree.this.parts)][-3:]), tree.expression
            for permission in ("bigquery.tables.create", "bigquery.tables.updateData"):
                rules.require_on_table(permission, created)
            query.datasets.add(created[:2])
        fields, rows = query.run(tree)
        self._settle_location(job, query.datasets)
        scanned = {} if query.under_row_policies else {"totalBytesProcessed": str(query.bytes_processed)}
        referenced = [dict(zip(_REFERENCE_KEYS, name, strict=True)) for name in dict.fromkeys(query.referenced)]
        job.statistics = scanned | {"query": scanned | {"referencedTables": referenced}}
        if dry:
            return
        self._bill(query, int(settings.get("maximumBytesBilled") or 2**63), rules)
        if not created and rows.nbytes > rules.anonymous_result_bytes:
            advice = "Consider specifying a destination table in your job configuration."
            raise ApiError(403, f"Response too large to return. {advice}", "responseTooLarge")
        resource: dict[str, Any] = {"schema": {"fields": list(map(api_field, fields))}, "location": job.location}
        if not created or "expiration_timestamp" in settings["query"]:
            resource["expirationTime"] = str(now_ms() + _DAY_MS)
        name = created or TableName(job.project, f"{RESULTS_DATASET}_{job.location}", f"anon{uuid.uuid4().hex}")
        settings["destinationTable"] = self._store.put(name, resource, rows).resource["tableReference"]
        job.result = None if created else name

    def _bill(self, query: Query, cap: int, rules: Rules) -> None:
        least = _LEAST_BILLED_PER_TABLE * max(1, len(set(query.referenced)))
        billed = max(query.bytes_processed, least) if query.bytes_processed else 0
        if billed > cap and "bytes_cap" not in rules.broken:
            message = f"Query exceeded limit for bytes billed: {cap}. {billed} or higher required."
            raise ApiError(400, message, "bytesBilledLimitExceeded")
        self._faults.count("billed bytes", billed)

    def _run_load(self, job: _Job, text: str) -> None:
        name = TableName(*(job.configuration["load"]["destinationTable"][key] for key in _REFERENCE_KEYS))
        Rules.of(self._root).require_on_table("bigquery.tables.updateData", name)
        self._settle_location(job, {name[:2]})
        old, lines = self._store.get(name), filter(None, text.split("\n"))
        try:
            rows = table_from_json(old.table.fields, [json.loads(line, parse_float=Decimal) for line in lines])
        except ValueError as error:
            raise ApiError(400, f"Error while reading data: {error}") from None
        self._store.put(name, old.resource, pa.concat_tables([old.rows(), rows]))

    def _settle_location(self, job: _Job, datasets: set[tuple[str, str]]) -> None:
        for project, dataset in sorted(datasets):
            there = self._store.location(project, dataset)
            job.location = job.location or there
            if there.upper() != job.location.upper():
                raise ApiError(404, f"Not found: Dataset {project}:{dataset} was not found in location {job.location}")
        job.location = job.location or "US"


def _cell(value: Any) -> str | None:
    if isinstance(value, datetime) and value.tzinfo:
        return str((value - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1))
    if isinstance(value, bool):
        return str(value).lower()
    return None if value is None else str(value)
