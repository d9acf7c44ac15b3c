"""BigQuery's REST API for datasets, tables and row access policies."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from bq2hive.core.model.schema import SourceTable, TableName
from bq2hive.sandbox.bigquery.routines import Function
from bq2hive.sandbox.bigquery.sql import Query
from bq2hive.sandbox.bigquery.store import Store
from bq2hive.sandbox.bigquery.wire import api_field, table_from_json
from bq2hive.sandbox.rules import Rules
from bq2hive.sandbox.webserver import ApiError, Request, Response, Route, page

PROJECT_PATH = r"/bigquery/v2/projects/([^/]+)"
_DATASET = PROJECT_PATH + r"/datasets/([^/]+)"
_TABLE = _DATASET + r"/tables/([^/]+)"
_MODEL = re.compile(r"(?im)^\s*CREATE\s+(OR\s+REPLACE\s+)?MODEL\b")


class TablesApi:
    def __init__(self, root: Path) -> None:
        self._root, self._store = root, Store(root)

    def routes(self) -> list[Route]:
        return [
            ("GET", PROJECT_PATH + "/datasets", self.list_datasets),
            ("GET", _DATASET, self.get_dataset),
            ("GET", _DATASET + "/tables", self.list_tables),
            ("GET", _DATASET + "/(routine|model)s", self.list_others),
            ("GET", _DATASET + r"/routines/([^/]+)", self.get_routine),
            ("POST", _DATASET + "/tables", self.insert_table),
            ("GET", _TABLE, self.get_table),
            ("DELETE", _TABLE, self.delete_table),
            ("POST", _TABLE + "/insertAll", self.stream_rows),
            ("GET", _TABLE + "/rowAccessPolicies", self.list_row_policies),
        ]

    @property
    def _rules(self) -> Rules:
        return Rules.of(self._root)

    def list_datasets(self, request: Request, project: str) -> dict[str, Any]:
        rules = self._rules
        seen = [name for name in self._store.datasets(project) if rules.holds("bigquery.datasets.get", name)]
        return page(request, [self.get_dataset(request, project, name) for name in seen], "datasets", 50)

    def get_dataset(self, request: Request, project: str, dataset: str) -> dict[str, Any]:
        self._rules.require_on_dataset("bigquery.datasets.get", project, dataset)
        reference = {"projectId": project, "datasetId": dataset}
        return {"datasetReference": reference, "location": self._store.location(project, dataset)}

    def list_tables(self, request: Request, project: str, dataset: str) -> dict[str, Any]:
        self._rules.require_on_dataset("bigquery.tables.list", project, dataset)
        keys = ("kind", "id", "tableReference", "type")
        tables = [{key: version.resource[key] for key in keys} for version in self._store.tables(project, dataset)]
        return page(request, tables, "tables", 50)

    def list_others(self, request: Request, project: str, dataset: str, kind: str) -> dict[str, Any]:
        self._rules.require_on_dataset(f"bigquery.{kind}s.list", project, dataset)
        statements = self._store.statements(project, dataset)
        names = [name for name, sql in statements.items() if bool(_MODEL.search(sql)) == (kind == "model")]
        found = [
            {f"{kind}Reference": {"projectId": project, "datasetId": dataset, f"{kind}Id": name}} for name in names
        ]
        return page(request, found, f"{kind}s", 50)

    def get_routine(self, request: Request, *parts: str) -> dict[str, Any]:
        name = TableName(*parts)
        self._rules.require_on_dataset("bigquery.routines.get", *name[:2])
        if not (statement := self._store.statement(name)):
            raise ApiError(404, f"Not found: Routine {name.project}:{name.dataset}.{name.table}")
        return Function.created_by(statement).resource()

    def insert_table(self, request: Request, project: str, dataset: str) -> dict[str, Any]:
        resource = request.json()
        name = TableName(project, dataset, resource["tableReference"]["tableId"])
        self._rules.require_on_table("bigquery.tables.create", name)
        self._store.location(project, dataset)
        if "view" in resource:
            return self._store.put(name, resource | {"type": "VIEW"}, None).as_shown()
        return self._store.put(
            name, resource, table_from_json(SourceTable.from_api(name, resource).fields, [])
        ).as_shown()

    def get_table(self, request: Request, *parts: str) -> dict[str, Any]:
        rules, name = self._rules, TableName(*parts)
        rules.require_on_table("bigquery.tables.get", name)
        shown = (version := self._store.get(name)).as_shown()
        if version.table.view_sql and not version.table.fields:
            with suppress(ApiError):  # its tables may not be loaded yet
                fields, _ = Query(self._store, rules, name.project, dry=True).of_view(version)
                shown["schema"] = {"fields": list(map(api_field, fields))}
        if "streaming_buffer" in rules.broken:
            shown.pop("streamingBuffer", None)
        return shown | ({"numRows": "1"} if "row_count" in rules.broken else {})

    def delete_table(self, request: Request, *parts: str) -> Response:
        self._rules.require_on_table("bigquery.tables.delete", name := TableName(*parts))
        self._store.delete(name)
        return Response(status=204)

    def stream_rows(self, request: Request, *parts: str) -> dict[str, Any]:
        self._rules.require_on_table("bigquery.tables.updateData", name := TableName(*parts))
        old = self._store.get(name)
        rows = pa.concat_tables(
            [old.rows(), table_from_json(old.table.fields, [r["json"] for r in request.json()["rows"]])]
        )
        self._store.put(
            name, old.resource | {"streamingBuffer": {"estimatedRows": str(len(rows) - old.table.rows)}}, rows
        )
        return {}

    def list_row_policies(self, request: Request, *parts: str) -> dict[str, Any]:
        self._rules.require_on_table("bigquery.rowAccessPolicies.list", name := TableName(*parts))
        version = self._store.get(name)
        # Whether Google refuses this is not documented. Refusing is the harder case.
        if not version.table.can_have_row_policies:
            raise ApiError(400, f"The stand-in lists no row policies of a {version.table.kind}.")
        filters = version.row_policies
        return {"rowAccessPolicies": [{"filterPredicate": text} for text in filters]} if filters else {}
