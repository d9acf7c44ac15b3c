"""Decides whether a view is proved, cannot be proved, or differs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from bq2hive.commands.resources import CommandResources
from bq2hive.core.errors import Failed, Refused, Transient
from bq2hive.core.model.names import Target
from bq2hive.core.model.schema import SourceTable
from bq2hive.core.model.types import Column
from bq2hive.core.plan.records import TablePlan
from bq2hive.core.plan.views import OR_A_COPY, ViewPlan
from bq2hive.core.sizes import size_text
from bq2hive.core.sql import googlesql, hiveql
from bq2hive.core.stored.outcome import Outcome
from bq2hive.steps.check import views as check
from bq2hive.systems.hive import QuerySettings

_NO_ANSWER = (
    "query_too_costly",
    "over_budget",
    "result_too_large",
    "google_rejected",
    "permission_denied",
    "bad_option",
)


def prove(
    resources: CommandResources, plan: ViewPlan, name: Target, outcome: Outcome, charge: Callable[[int], None]
) -> str:
    """`name` is the view in Hive. Returns why it is not proved, if it is not. Raises if it differs."""
    hive, masks = resources.systems.hive, plan.translation.masks
    if wrong_type := check.type_difference(hive, name, plan.translation.columns):
        raise _differs(plan, check.Difference(wrong_type))
    columns = [
        c
        for c in plan.translation.columns
        if not any(path.partition(".")[0] == c.source.name.lower() for path in masks)
    ]
    result = plan.lacks or (
        "all of its columns are masked" if not columns else _result_in_bigquery(resources, plan, columns, charge)
    )
    if isinstance(result, str):
        hive.query(f"SELECT * FROM {hiveql.table_name(name)} LIMIT 1", QuerySettings.AS_AN_ANALYST, job=True)
        return result

    def batches() -> Iterator[pa.Table]:
        api = resources.systems.read_api
        session = api.open(result.name, [column.source.name for column in columns], "", None, 1)
        return (pa.Table.from_batches([batch]) for stream in session.streams for batch in api.batches(session, stream))

    outcome.rows = outcome.rows_read = result.rows
    difference, doubts = check.compare(hive, name, columns, batches, result.rows), plan.doubts
    if doubts.moment:
        return f"its rows depend on {doubts.moment}"
    if difference is None:
        return "it has no row" if not result.rows else "its masked columns cannot be compared" if masks else ""
    if difference.only_in_last_digits:
        return "its doubles differ, as sums in another order do"
    if behind := _behind(resources, plan):
        return f"{behind} does not hold just the rows that BigQuery has now"
    if doubts.ties and (doubts.ties_change_the_count or not difference.in_count):
        return f"{difference.message}, which ties in {doubts.ties} may explain"
    raise _differs(plan, difference)


def _result_in_bigquery(
    resources: CommandResources, plan: ViewPlan, columns: Sequence[Column], charge: Callable[[int], None]
) -> SourceTable | str:
    """Or why there is none to compare with."""
    bigquery, view, fields = resources.systems.bigquery, plan.view, [column.source for column in columns]
    try:
        bigquery.require_room_for_results(view)
        result = bigquery.result_of(
            googlesql.select(view, fields, plan.request.options.where or "", None), view, "Its query"
        )
        if result.bytes > resources.site.tuning.large_table_bytes:
            return f"its {size_text(result.bytes)} of rows are more than `tuning.large_table_bytes`"
        charge(result.bytes)
    except (Failed, Refused) as error:
        if isinstance(error, Transient) or error.reason not in _NO_ANSWER:
            raise
        return f"BigQuery gave no rows to compare with. {error.cause.rstrip('.')}"
    return result


def _behind(resources: CommandResources, plan: ViewPlan) -> Target | None:
    planner = replace(resources.planner(None), for_verify=True)
    tables = [one for one in plan.reads if (ledger := planner.look_up(one.target).ledger) and not ledger.current.view]
    for table in planner.plan_all(tables):
        if isinstance(table, TablePlan) and (
            table.changes or table.retained or (table.published and table.published.has_history)
        ):
            return table.request.target
    return None


def _differs(plan: ViewPlan, difference: check.Difference) -> Refused:
    own = plan.request.options.view_sql
    remedy = f"Mend {own}." if own else f"Write its HiveQL and name that in `view_sql`{OR_A_COPY}"
    return Refused(
        f"The view differs from BigQuery's: {difference.message}.", remedy, "view_differs", examples=difference.examples
    )
