"""A whole view: its HiveQL, and the columns that it has in Hive."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import sqlglot
from sqlglot import exp

from bq2hive.core.model.names import Target, column_names
from bq2hive.core.model.schema import Field, Routine, SourceTable, TableName
from bq2hive.core.model.types import Column
from bq2hive.core.sql import hiveql
from bq2hive.core.values.masking import HASH, NULLIFY, Rules
from bq2hive.core.views import queries, subqueries, syntax, typed
from bq2hive.core.views.pruning import pruned
from bq2hive.core.views.refusal import Untranslatable
from bq2hive.core.views.rows import Relation, Rows, select
from bq2hive.core.views.scope import Context, Correlated, Scope
from bq2hive.core.views.typed import EXCLUDED, Type, Value


@dataclass(frozen=True)
class Surroundings:
    """`zone` is the default of the project in BigQuery."""

    table: Callable[[TableName], Relation]
    function: Callable[[TableName], Routine]
    zone: str
    hive_version: int


@dataclass(frozen=True)
class Translation:
    """`masks` has the paths that show a masked value."""

    sql: str
    columns: tuple[Column, ...]
    masks: dict[str, str]


def translate(view: SourceTable, wanted: Sequence[Field], masks: Rules, around: Surroundings) -> Translation:
    """`wanted` are those of the view's fields that its manifest entry moves, and `masks` are that entry's."""
    rows = Rows(around.zone, around.hive_version)
    context = Context(view.name.project, around.table, around.function, queries.query, subqueries.subquery)
    try:
        relation = queries.query(syntax.parse(view.view_sql), Scope(context, rows))
    except (RecursionError, Correlated):
        raise Untranslatable("a query that is nested so deeply") from None
    values = [
        value for _, value in (typed.members_of(relation.columns[0][1]) if relation.is_of_values else relation.columns)
    ]
    if len(values) != len(view.fields):
        raise Untranslatable(
            f"a query of {len(values)} columns, where BigQuery's schema of the view has {len(view.fields)}"
        )
    by_name = {field.name: value for field, value in zip(view.fields, values, strict=True)}
    shown = [field for field in wanted if by_name[field.name].type.withheld != EXCLUDED]
    items, columns, masked = [], [], dict[str, str]()
    for name, field in zip(column_names([field.name for field in shown], {}, in_struct=False), shown, strict=True):
        value = _masked(by_name[field.name], field, masks)
        columns.append(_column(name, field, value.type, field.name.lower(), masks, masked))
        items.append((hiveql.quote(name), value))
    if not items:
        raise Untranslatable("a view all of whose columns are excluded")
    return Translation(pruned(select(items, relation.tail)), tuple(columns), masked)


def draft(view: SourceTable, targets: Mapping[TableName, Target]) -> str:
    """SQLGlot's own translation, which keeps the query's shape and is not checked. Empty if it has none."""
    try:
        tree = sqlglot.parse_one(view.view_sql, dialect="bigquery")
        for table, name in list(syntax.tables_in(tree, view.name.project)):
            if target := targets.get(name):
                named = exp.table_(target.table, target.database, quoted=True, alias=table.alias or None)
                table.replace(named)
        return tree.sql("hive", pretty=True, unsupported_level=sqlglot.ErrorLevel.IGNORE)
    except (sqlglot.errors.SqlglotError, RecursionError, ValueError):
        return ""


def _masked(value: Value, field: Field, masks: Rules) -> Value:
    if value.type == typed.NULL:
        value = typed.null(typed.INT64)
    if masks.get(field.name.lower()) == NULLIFY:
        return Value(typed.null(value.type).sql, replace(value.type, withheld=NULLIFY))
    return value


def _column(name: str, field: Field, kind: Type, path: str, masks: Rules, masked: dict[str, str]) -> Column:
    """BigQuery's own schema checks the types that the rules have given."""
    if path in masks and kind.withheld not in (masks[path], NULLIFY):
        raise Untranslatable(f"a mask on {path} that the tables behind the view do not have")
    if kind.withheld:
        masked.setdefault(path, kind.withheld)
    if kind.held_as == "string" and (field.repeated or field.fields) and kind.withheld != HASH:
        return Column(name, field, "string")
    element = kind.element or kind
    is_as_declared = element.kind == field.type.replace("RANGE", "STRUCT") or element.withheld == HASH
    if bool(kind.element) != field.repeated or not is_as_declared:
        raise Untranslatable(f"{path}, which is {field.type} in BigQuery and would be {element}")
    inner, children = {one.name.lower(): one for one in field.fields}, []
    for place, member in enumerate(element.members):
        if not (child := inner.get(member.name.lower()) if member.name else field.fields[place]):
            raise Untranslatable(f"{path}.{member.name}, which is in Hive and not in the view")
        children.append(_column(member.in_hive, child, member.type, f"{path}.{child.name.lower()}", masks, masked))
    return Column(name, field, "struct" if children else element.hive, field.repeated, tuple(children))
