"""`ddl`: the table that a saved schema would become, with no connection."""

from __future__ import annotations

import json
from pathlib import Path

from bq2hive.core.config.manifest import Entry
from bq2hive.core.config.userfiles import read_text
from bq2hive.core.errors import Refused, UsageError
from bq2hive.core.model.names import MAX_TABLE, Target, plain_name
from bq2hive.core.model.schema import SourceTable, TableName
from bq2hive.core.plan.layout import build_layout
from bq2hive.core.sql import hiveql
from bq2hive.core.stored.outcome import Outcome

_MAX_SCHEMA_BYTES = 64 << 20


def ddl_from_schema(
    path: Path, target: Target | None, file_format: str, warehouse: str, as_a_view: bool = False
) -> Outcome:
    try:
        resource = json.loads(read_text(path, _MAX_SCHEMA_BYTES))
        if isinstance(resource, dict) and "fields" in resource:
            resource = resource["fields"]
        named = resource.get("tableReference", {}) if isinstance(resource, dict) else {}
        name = TableName(named.get("projectId", ""), named.get("datasetId", "default"), named.get("tableId", path.stem))
        table = SourceTable.from_api(name, resource)
        if not table.fields:
            raise ValueError("it has no fields")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"a field lacks {error}" if isinstance(error, KeyError) else str(error)
        remedy = "Save one with `bq show --format=json DATASET.TABLE` or `bq show --schema`."
        raise UsageError(f"{path} is not a BigQuery schema: {cause}.", remedy) from None
    target = target or Target(plain_name(name.dataset, MAX_TABLE), plain_name(name.table, MAX_TABLE))
    outcome = Outcome(f"{name.dataset}.{name.table}", str(target))
    try:
        if as_a_view and table.view_sql:
            from bq2hive.commands.saved_views import view_ddl

            outcome.kind, outcome.ddl = "view", [view_ddl(path, target)]
            return outcome
        definition = build_layout(table, Entry(source="dataset.table"), {}).definition(file_format)
    except Refused as error:
        return outcome.fail(error)
    location = f"{warehouse}/{target.database}/{target.table}/{'anchor' if definition.keys else 'loads/LOAD_ID'}"
    outcome.ddl = [hiveql.create_table(target, definition, location)]
    return outcome
