"""What the login may read of a table, and as of when. Queries and the Read API both come through here."""

from __future__ import annotations

import pyarrow as pa

from bq2hive.core.model.schema import TableName
from bq2hive.sandbox.bigquery.store import Store, Version, now_ms, too_early
from bq2hive.sandbox.rules import RESULTS_DATASET, Rules
from bq2hive.sandbox.webserver import ApiError

_HOUR_MS = 3_600_000


def open_table(store: Store, rules: Rules, name: TableName, at_ms: int | None) -> Version:
    rules.require_on_table("bigquery.tables.getData", name)
    current = store.get(name)
    if at_ms is None:
        return current
    dataset = rules.datasets.get(name.dataset, {})
    if current.table.kind != "TABLE" or name.dataset.startswith(RESULTS_DATASET):
        raise ApiError(400, f"FOR SYSTEM_TIME AS OF is not supported for {name}.", "invalidQuery")
    if dataset.get("linked"):
        raise ApiError(404, f"Not found: Table {name.project}:{name.dataset}.{name.table}@{at_ms}")
    if current.row_policies or current.resource["sandbox"].get("hadRowAccessPolicies"):
        rules.require_on_table("bigquery.rowAccessPolicies.overrideTimeTravelRestrictions", name)
    if at_ms < (first_ms := now_ms() - dataset.get("maxTimeTravelHours", 168) * _HOUR_MS):
        raise too_early(name, at_ms, first_ms)
    return current if "snapshot_time" in rules.broken else store.get(name, at_ms)


def masked(version: Version, rows: pa.Table) -> pa.Table:
    """The stand-in's only data policy is the one that turns a column's values into NULL."""
    for field in version.resource["schema"]["fields"]:
        if field.get("dataPolicies") or field.get("dataPolicyList"):
            place = rows.schema.get_field_index(field["name"])
            rows = rows.set_column(place, rows.field(place), pa.nulls(len(rows), rows.field(place).type))
    return rows
