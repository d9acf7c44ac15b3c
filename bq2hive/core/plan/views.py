"""What a run does to a view that becomes a view in Hive."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from bq2hive.core.errors import Refused
from bq2hive.core.model.definition import VIEW, Definition
from bq2hive.core.model.names import Target
from bq2hive.core.model.schema import Partitioning, SourceTable
from bq2hive.core.model.types import Column, columns_from, hive_columns_of
from bq2hive.core.plan import exposure
from bq2hive.core.plan.hive_table import HiveTable
from bq2hive.core.plan.layout import Layout, comment_of
from bq2hive.core.plan.operations import Operation, drop_working_tables, statements
from bq2hive.core.plan.records import TablePlan, TableRequest
from bq2hive.core.sql import hiveql
from bq2hive.core.stored.ledger import Ledger, Load, ViewRecord
from bq2hive.core.values.partitions import Key
from bq2hive.core.views.refusal import Untranslatable
from bq2hive.core.views.sources import InHive

if TYPE_CHECKING:
    from bq2hive.core.views.doubts import Doubts
    from bq2hive.core.views.translate import Translation

OR_A_COPY = ", or set `views: copy`."


class NotTranslated(Refused):
    """`files` are the original and a draft, by their suffix."""

    def __init__(self, cause: str, remedy: str = "", files: dict[str, str] | None = None) -> None:
        own = f"Write its HiveQL and name that in `view_sql` (`plan --out` has a draft){OR_A_COPY}"
        super().__init__(cause, remedy or own, "untranslatable")
        self.files = files or {}

    @classmethod
    def of(cls, refusal: Untranslatable, files: dict[str, str]) -> NotTranslated:
        inside = f", inside the function {refusal.inside}" if refusal.inside else ""
        line = f"Line {refusal.line}{inside}: " if refusal.line else ""
        return cls(f"{line}bq2hive has no sure translation of {refusal.construct}.", files=files)


@dataclass(frozen=True)
class ViewPlan:
    """`reads` are the manifest's tables and views behind it, at any depth. `lacks` says how they hold fewer rows."""

    request: TableRequest
    view: SourceTable
    hive: HiveTable
    root: str
    translation: Translation
    reads: tuple[TableRequest, ...]
    inputs_mark: str
    doubts: Doubts
    lacks: str = ""

    @property
    def published(self) -> Load | None:
        return self.hive.ledger.current if self.hive.ledger else None

    @property
    def action(self) -> Literal["create", "reload", "update", "none"]:
        """A copy that becomes a view is reloaded."""
        if not (old := self.published):
            return "create"
        if not old.view:
            return "reload"
        new = self.load(old.id)
        is_the_same = (new.definition, new.view, new.view_sql) == (
            old.definition,
            replace(old.view, not_proved=""),
            old.view_sql,
        )
        return "none" if is_the_same or (self.hive.ledger and self.hive.ledger.paused) else "update"

    def load(self, load_id: str, not_proved: str = "") -> Load:
        columns, options = self.translation.columns, self.request.options
        declared = Layout(columns).definition("").columns
        shown = {column.source.name.lower() for column in columns}
        withheld = {
            *options.withheld,
            *(f.name.lower() for f in self.view.fields if options.columns and f.name.lower() not in shown),
        }
        reads = tuple(sorted(str(one.target) for one in self.reads))
        record = ViewRecord(self.translation.sql, reads, self.inputs_mark, tuple(sorted(withheld)), not_proved)
        return Load(
            load_id,
            self.root,
            Definition(declared, (), "", comment_of(self.view.description), table_type=VIEW),
            "",
            self.view.fields,
            hive_columns=hive_columns_of(columns),
            masks=self.translation.masks,
            where=options.where or "",
            view_sql=self.view.view_sql,
            view=record,
        )

    def ledger(self, load: Load) -> Ledger:
        old = self.published
        return Ledger(str(self.request.source), str(self.request.target), load, old if old and old.view else None)


def try_out(target: Target, load: Load) -> list[Operation]:
    assert load.view
    return [
        *drop_working_tables(target, [VIEW]),
        *statements([hiveql.create_view(target.working(VIEW), load.definition, load.view.sql)]),
    ]


def publish(target: Target, ledger: Ledger, replaces_a_table: bool) -> list[Operation]:
    """A view is replaced in one step, together with its ledger. A copy's files stay until `cleanup`."""
    load = ledger.current
    assert load.view
    create = hiveql.create_view(target, load.definition, load.view.sql, ledger.to_properties())
    return statements([*[hiveql.drop_table(target)] * replaces_a_table, create])


def rolled_back(ledger: Ledger, force: bool) -> Ledger:
    if not ledger.previous:
        raise Refused("The view has had no other definition.", reason="no_previous_load")
    if not force:
        exposure.require_no_wider_view(ledger.current, ledger.previous)
    return replace(ledger, current=ledger.previous, previous=None, paused=True)


def as_published(target: Target, load: Load) -> InHive:
    names = frozenset(column.name for column in (*load.definition.columns, *load.definition.keys))
    columns = columns_from(load.hive_columns, load.fields)
    return _in_hive(target, columns, names, load, load.partitioning.column if load.partitioning else "", load.keys)


def as_planned(plan: TablePlan) -> InHive:
    if plan.published and not plan.changes:
        return as_published(plan.request.target, plan.published)
    with_column = plan.builds_on.keys_with_column if plan.builds_on else ()
    return as_laid_out(plan.request.target, plan.layout, plan.facts.partitioning, with_column)


def as_laid_out(target: Target, layout: Layout, by: Partitioning | None, with_column: Collection[str] = ()) -> InHive:
    definition = layout.definition("", with_column)
    names = frozenset(column.name for column in (*definition.columns, *definition.keys))
    return _in_hive(target, layout.columns, names, layout, by.column if by else "", layout.keys)


def loses_columns(plan: TablePlan) -> bool:
    """Whether a view that was made for the published table could fail on the new one, or mean something else."""
    if not (plan.published and plan.changes):
        return False
    old, new = as_published(plan.request.target, plan.published), as_planned(plan)
    return not (
        old.stored <= new.stored and plan.published.hive_columns.items() <= hive_columns_of(new.columns).items()
    )


def _in_hive(
    target: Target,
    columns: tuple[Column, ...],
    names: frozenset[str],
    of: Load | Layout,
    by: str,
    keys: Collection[Key],
) -> InHive:
    moved = {column.name for column in columns}
    derived = (
        key for key in keys if key.source not in moved and key.source.startswith("bq2hive__") and key.rule != "range"
    )
    key = next(derived, None)
    return InHive(
        replace(target, work_database=""), columns, names, of.masks, by, (key.name, key.rule) if key else None
    )
