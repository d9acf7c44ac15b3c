"""`ddl --view`: translates a saved view, with its tables read from the files around it."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bq2hive.core.config.manifest import Manifest
from bq2hive.core.config.userfiles import read_text
from bq2hive.core.errors import Refused, UsageError
from bq2hive.core.model.names import Target
from bq2hive.core.model.schema import SHARD_DATE, Partitioning, Routine, SourceTable, TableName
from bq2hive.core.plan import views
from bq2hive.core.plan.hive_table import HiveTable
from bq2hive.core.plan.layout import build_layout
from bq2hive.core.plan.preview import LOAD_ID
from bq2hive.core.plan.records import TableRequest
from bq2hive.core.sql import hiveql
from bq2hive.core.views.sources import InHive
from bq2hive.steps.survey.select import select
from bq2hive.steps.survey.views import ViewSurvey

_MAX_FILE_BYTES = 64 << 20


@dataclass(frozen=True)
class _SavedFiles:
    """`PROJECT/DATASET/NAME.json` under `root`, as `bq show --format=json` prints each."""

    root: Path

    def table(self, name: TableName) -> SourceTable:
        return SourceTable.from_api(name, self._resource(name))

    def routine(self, name: TableName) -> Routine:
        return Routine.from_api(name, self._resource(name))

    def list_tables(self, project: str, dataset: str) -> dict[str, str]:
        return {path.stem: "" for path in (self.root / project / dataset).glob("*.json")}

    def default_zone(self, location: str | None) -> str:
        return "UTC"

    def _resource(self, name: TableName) -> Any:
        if not (path := self.root.joinpath(*name[:2], f"{name.table}.json")).is_file():
            raise views.NotTranslated(f"It needs {name}.", f"Save that as {path}, or use `plan`.")
        try:
            return json.loads(read_text(path, _MAX_FILE_BYTES))
        except ValueError:
            raise UsageError(f"{path} is not JSON.", "Save it with `bq show --format=json`.") from None


def view_ddl(path: Path, target: Target) -> str:
    """For Hive 4, a project in UTC, and tables on their default settings."""
    path = path.resolve()
    files, name = (
        _SavedFiles(path.parent.parent.parent),
        TableName(path.parent.parent.name, path.parent.name, path.stem),
    )
    datasets = {name[:2], *(one.parts[-2:] for one in files.root.glob("*/*") if any(one.glob("*.json")))}
    patterns = [
        f"{project}.{dataset}.*"
        for project, dataset in sorted(datasets)
        if f"{dataset}_".isidentifier() or dataset.isalnum()
    ]
    try:
        requests = select(Manifest.model_validate({"tables": patterns}), name.project, files.list_tables).requests
    except ValueError:
        raise Refused(
            f"{path} is not in a folder PROJECT/DATASET.", "Save it there, beside its tables.", "bad_file"
        ) from None
    survey = ViewSurvey(files, requests, hive_version=4)

    def in_hive(request: TableRequest) -> InHive:
        table = files.table(request.tables[-1])
        table = replace(table, partitioning=Partitioning(SHARD_DATE, "day")) if request.sharded else table
        return views.as_laid_out(request.target, build_layout(table, request.options, {}), table.partitioning)

    own = select(Manifest.model_validate({"tables": [str(name)]}), name.project, files.list_tables).requests[0]
    plan = survey.plan(own, HiveTable(), "", in_hive)
    return hiveql.create_view(target, plan.load(LOAD_ID).definition, plan.translation.sql)
