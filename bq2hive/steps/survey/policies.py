"""Refuses to copy what BigQuery guards, unless the user accepts that the copy is partial or unprotected."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from bq2hive.core.errors import Failed, Refused
from bq2hive.core.model.schema import Field, SourceTable, TableName, walk
from bq2hive.core.model.types import hive_columns_of
from bq2hive.core.plan.records import TablePlan
from bq2hive.core.sizes import a_few
from bq2hive.core.values.masking import rule_for
from bq2hive.systems.bigquery import BigQuery

_ACCEPT_ALL = "`accept_policies: true`"
# A dry run lists no more of a query's tables than this.
_MOST_TABLES_LISTED = 50


def row_policies(bigquery: BigQuery, name: TableName) -> Literal["none", "some", "unknown"]:
    try:
        return "some" if bigquery.has_row_policies(name) else "none"
    except Failed as error:
        if error.reason != "permission_denied":
            raise
        return "unknown"


def require_accepted(bigquery: BigQuery, plan: TablePlan, behind_view: Collection[TableName]) -> list[SourceTable]:
    """Returns the tables behind a view, as far as the login may see them."""
    accepted = plan.request.options.accept_policies
    try:
        behind = _tables(bigquery, behind_view)
        if accepted is not True:
            _require_no_row_policies(
                bigquery, [*{read.table.name: read.table for read in plan.reads}.values(), *behind]
            )
    except Failed as error:
        if error.reason != "permission_denied":
            raise
        if accepted is True:
            return []
        cause = f"bq2hive cannot tell whether policies guard it. {error.cause}"
        remedy = f"Set {_ACCEPT_ALL} to copy what this login sees, or let it look. {error.remedy}"
        raise Refused(cause, remedy, "access_policies") from error
    if accepted is not True:
        if len(behind_view) >= _MOST_TABLES_LISTED:
            cause = "It reads more tables than BigQuery will list, so bq2hive cannot tell whether policies guard them."
            raise Refused(cause, f"Set {_ACCEPT_ALL}.", "access_policies")
        _require_columns_accepted(bigquery, plan, behind, accepted or ())
    return behind


def _tables(bigquery: BigQuery, names: Iterable[TableName]) -> list[SourceTable]:
    """A wildcard is no table itself, and stands for those that it matches."""
    plain = []
    for name in names:
        if name.table.endswith("*"):
            listed = bigquery.list_tables(name.project, name.dataset)
            plain += [name._replace(table=table) for table in listed if table.startswith(name.table[:-1])]
        else:
            plain.append(name)
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(bigquery.table, plain))


def _require_no_row_policies(bigquery: BigQuery, tables: Sequence[SourceTable]) -> None:
    names = [table.name for table in tables if table.can_have_row_policies]
    with ThreadPoolExecutor(16) as pool:
        answers = list((pool.map if len(names) > 1 else map)(bigquery.has_row_policies, names))
    if any(answers):
        cause = f"{names[answers.index(True)]} has row access policies, so the copy would be partial or unprotected."
        raise Refused(cause, f"Set {_ACCEPT_ALL} to copy what this login can see.", "access_policies")


def _require_columns_accepted(
    bigquery: BigQuery, plan: TablePlan, behind: Sequence[SourceTable], accepted: Collection[str]
) -> None:
    names = {name.lower() for name in accepted}

    def unaccepted(fields: Sequence[Field], table: str = "") -> list[str]:
        guarded = (path for path, field in walk(fields) if field.policy_tags)
        return [table + path for path in guarded if names.isdisjoint({path.lower(), f"{table}{path}".lower()})]

    def refusal(paths: Sequence[str], so: str, or_else: str) -> Refused:
        listed = list(dict.fromkeys([*accepted, *paths]))
        remedy = f"{or_else}, or copy what this login sees with `accept_policies: [{', '.join(listed)}]`."
        return Refused(f"Policies guard {a_few(paths)}, so {so}.", remedy, "access_policies")

    copied = hive_columns_of(plan.layout.columns)
    # The shards' own schemas count too, since an old one may be guarded where the newest is not.
    schemas = dict.fromkeys([plan.table.fields, *(read.table.fields for read in plan.reads)])
    guarded = list(dict.fromkeys(path for fields in schemas for path in unaccepted(fields)))
    guarded = [path for path in guarded if not rule_for(plan.layout.masks, path)]
    if paths := [path for path in guarded if path.lower() in copied]:
        raise refusal(paths, "the copy would be masked or unprotected", "`exclude` or `mask` them")
    if paths := [path for path in guarded if any(path.lower() == c.source.name.lower() for c in plan.layout.inputs)]:
        raise refusal(paths, "the partitions' names would show its values", "Set `partition_by: []`")
    if not (doubtful := [(t.name, path) for t in behind for path in unaccepted(t.fields, f"{t.name.table}.")]):
        return
    from bq2hive.steps.survey.views import ViewSurvey  # SQLGlot takes a while to load

    survey = ViewSurvey(bigquery, (), hive_version=0)
    if paths := [
        path for name, path in doubtful if survey.may_read(plan.table, name, path.removeprefix(f"{name.table}."))
    ]:
        raise refusal(paths, "the view's copy may be masked or unprotected", "Leave the view out")
