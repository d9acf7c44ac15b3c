"""Finds out what a view reads, and where that is in Hive, and has it translated."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Protocol

from sqlglot import exp

from bq2hive.core.config.userfiles import read_text
from bq2hive.core.errors import Failed, Refused
from bq2hive.core.model.names import short_hash
from bq2hive.core.model.schema import Routine, SourceTable, TableName
from bq2hive.core.model.types import to_columns
from bq2hive.core.plan.hive_table import HiveTable
from bq2hive.core.plan.layout import select_fields
from bq2hive.core.plan.records import TableRequest
from bq2hive.core.plan.views import OR_A_COPY, NotTranslated, ViewPlan
from bq2hive.core.views import lineage, syntax
from bq2hive.core.views.doubts import Doubts, doubts_about
from bq2hive.core.views.refusal import Untranslatable
from bq2hive.core.views.rows import Relation
from bq2hive.core.views.sources import InHive, Part, relation_of
from bq2hive.core.views.translate import Surroundings, Translation, draft, translate
from bq2hive.steps.survey.select import UNFINISHED_DAY, shard_of

WhereInHive = Callable[[TableRequest], InHive | None]
_LONGEST_VIEW_SQL = 1 << 20
_DEEPEST = 16


class Definitions(Protocol):
    """BigQuery, or files that were saved from it."""

    def table(self, name: TableName) -> SourceTable: ...
    def routine(self, name: TableName) -> Routine: ...
    def list_tables(self, project: str, dataset: str) -> dict[str, str]: ...
    def default_zone(self, location: str | None) -> str: ...


class ViewSurvey:
    """`requests` are all of the manifest's. What BigQuery answers is remembered."""

    def __init__(self, bigquery: Definitions, requests: Sequence[TableRequest], hive_version: int) -> None:
        self._bigquery, self._hive_version = bigquery, hive_version
        self._requests = {name: request for request in requests for name in request.tables}
        self._families = {request.source for request in requests if request.sharded}
        self.table, self._routine, self._listed = (
            cache(bigquery.table),
            cache(bigquery.routine),
            cache(bigquery.list_tables),
        )
        self._zone = cache(bigquery.default_zone)

    def is_a_view(self, request: TableRequest) -> bool:
        name = request.tables[-1]
        with suppress(Failed, KeyError):
            return "VIEW" in self._listed(*name[:2])[name.table]
        return "VIEW" in self.table(name).kind

    def depth(self, request: TableRequest) -> int:
        """How many views lie between it and its tables."""
        with suppress(Failed, Untranslatable):
            return max((level for _, level in self._behind(self.table(request.source))), default=0)
        return 0

    def plan(self, request: TableRequest, table: HiveTable, root: str, in_hive: WhereInHive) -> ViewPlan:
        view, options = self.table(request.source), request.options
        reads, doubts, lacks = self.reads(view), Doubts(), list[str]()
        with suppress(Untranslatable):
            doubts = doubts_about(syntax.parse(view.view_sql), [tree for tree, _ in self._trees(view)][1:])
        lacks += [f"{one.target} has a `where`" for one in reads if one.options.where]
        if options.view_sql:
            translation = self._their_own(request, view)
            lacks += [f"{one.target} withholds columns" for one in reads if (found := in_hive(one)) and found.masks]
        else:
            translation = self._translated(request, view, in_hive, lacks)
        inputs = [one for one in map(in_hive, reads) if one]
        mark = short_hash(
            repr(sorted((str(one.target), sorted(one.stored), [c.hive_type() for c in one.columns]) for one in inputs))
        )
        return ViewPlan(request, view, table, root, translation, reads, mark, doubts, lacks[0] if lacks else "")

    def reads(self, view: SourceTable) -> tuple[TableRequest, ...]:
        """Those of the manifest, as far as the query can be read."""
        found: dict[TableName, TableRequest] = {}
        with suppress(Untranslatable):
            for name, _ in self._behind(view):
                found |= {one.source: one for table in self._matching(name) if (one := self._requests.get(table))}
        return tuple(found.values())

    def may_read(self, view: SourceTable, table: TableName, path: str) -> bool:
        with suppress(Untranslatable):
            return view.is_legacy_sql or lineage.may_read(list(self._trees(view)), table, path)
        return True

    def mentions(self, name: TableName, paths: Collection[str]) -> bool:
        """Whether the view, or one behind it, could carry such a column to another name."""
        view, wanted = self.table(name), {path.rpartition(".")[2] for path in paths}
        try:
            trees = [tree for tree, _ in self._trees(view)]
        except Untranslatable:
            return True
        return any(part.name.lower() in wanted for tree in trees for part in tree.find_all(exp.Identifier))

    def _their_own(self, request: TableRequest, view: SourceTable) -> Translation:
        options = request.options
        assert options.view_sql
        if masked := sorted(options.its_own(options.mask)):
            raise Refused(
                f"`view_sql` is used as it is, so {masked[0]} cannot be masked.", "Mask it in the table.", "bad_option"
            )
        sql = read_text(options.view_sql, _LONGEST_VIEW_SQL).replace("\r\n", "\n").strip().removesuffix(";").rstrip()
        types = {path.lower(): kind for path, kind in options.types.items()}
        return Translation(sql, to_columns(select_fields(view.fields, options), types, {}), {})

    def _translated(
        self, request: TableRequest, view: SourceTable, in_hive: WhereInHive, lacks: list[str]
    ) -> Translation:
        options = request.options

        def files() -> dict[str, str]:
            targets = {name: one.target for name, one in self._requests.items()}
            return {
                "bigquery.sql": view.view_sql,
                "draft.sql": draft(view, targets | {one.source: one.target for one in self._requests.values()}),
            }

        try:
            if view.is_legacy_sql or options.types:
                raise Untranslatable("legacy SQL" if view.is_legacy_sql else "`types` on a view")
            if not view.fields:
                raise Untranslatable("a view to which BigQuery gives no schema")
            around = Surroundings(
                cache(lambda name: self._relation(name, in_hive, lacks)),
                self._routine,
                self._zone(view.location),
                self._hive_version,
            )
            sql = (
                f"SELECT * FROM ({view.view_sql.rstrip().removesuffix(';')}\n) WHERE {options.where}"
                if options.where
                else view.view_sql
            )
            return translate(replace(view, view_sql=sql), select_fields(view.fields, options), options.mask, around)
        except Untranslatable as refusal:
            raise NotTranslated.of(refusal, files()) from None

    def _relation(self, name: TableName, in_hive: WhereInHive, lacks: list[str]) -> Relation:
        if "INFORMATION_SCHEMA" in str(name).upper() or name.table.startswith("__"):
            raise Untranslatable(f"{name}, which describes BigQuery itself")
        matching, shards = self._matching(name), defaultdict(list)
        for table in matching:
            if request := self._requests.get(table):
                shards[request.source].append(table)
            elif name.table.endswith("*") and self._is_left_out_of_its_family(table):
                lacks.append(f"{table.table} is not in Hive")
            else:
                raise NotTranslated(f"It reads {table}, which the manifest does not move.", f"Add that{OR_A_COPY}")
        if not shards:
            raise NotTranslated(f"It reads {name}, of which the manifest moves nothing.", f"Add that{OR_A_COPY}")
        parts = []
        for request in (self._requests[tables[0]] for tables in shards.values()):
            if not (found := in_hive(request)):
                raise Refused(
                    f"It reads {request.label}, which is not in Hive.", "That must be published first.", "not_published"
                )
            prefix = request.source.table.removesuffix("*")
            parts.append(Part(found, prefix, name.table.removesuffix("*")[len(prefix) :] if request.sharded else None))
        newest = max((self.table(tables[-1]) for tables in shards.values()), key=lambda table: table.created_ms)
        return relation_of(name.table, newest.fields, parts)

    def _is_left_out_of_its_family(self, table: TableName) -> bool:
        shard = shard_of(table.table)
        return bool(
            shard and (UNFINISHED_DAY.search(shard[0]) or table._replace(table=f"{shard[0]}*") in self._families)
        )

    def _matching(self, name: TableName) -> list[TableName]:
        if not name.table.endswith("*"):
            return [name]
        listed: Mapping[str, str] = self._listed(*name[:2])
        return [name._replace(table=table) for table in sorted(listed) if table.startswith(name.table[:-1])]

    def _behind(self, view: SourceTable, level: int = 1) -> Iterator[tuple[TableName, int]]:
        for name in dict.fromkeys(name for _, name in syntax.tables_in(syntax.parse(view.view_sql), view.name.project)):
            yield name, level
            if (inner := self._view_named(name)) and level < _DEEPEST:
                yield from self._behind(inner, level + 1)

    def _view_named(self, name: TableName) -> SourceTable | None:
        with suppress(Failed):
            return table if not name.table.endswith("*") and (table := self.table(name)).view_sql else None
        return None

    def _trees(self, view: SourceTable) -> Iterator[tuple[exp.Expr, str]]:
        """Its own, and those of the views and functions behind it, each with its project."""
        waiting: list[TableName] = []
        for one in (view, *filter(None, map(self._view_named, dict(self._behind(view))))):
            yield (tree := syntax.parse(one.view_sql)), one.name.project
            waiting += syntax.functions_in(tree, one.name.project).difference(waiting)
        for name in waiting:
            with suppress(Failed):
                if (routine := self._routine(name)).is_sql:
                    yield (tree := syntax.parse(f"({routine.body}\n)")), name.project
                    waiting += syntax.functions_in(tree, name.project).difference(waiting)
