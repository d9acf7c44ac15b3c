"""The words for a plan, and for each refusal of the guard. No code reads them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from bq2hive.core.errors import Refused
from bq2hive.core.model import drift
from bq2hive.core.model.names import Target
from bq2hive.core.model.types import walk_columns
from bq2hive.core.plan.changes import (
    CombinePartitions,
    ForgetPartitions,
    MaskInHive,
    RebuildTable,
    RemoveEarlierLoads,
    ReplaceTable,
    find,
)
from bq2hive.core.plan.hive_table import HiveEdits, Tied
from bq2hive.core.plan.modes import AddFiles, Append, Merge
from bq2hive.core.plan.operations import DropOldTable, Operation
from bq2hive.core.plan.reasons import Reason, Why
from bq2hive.core.plan.records import TablePlan
from bq2hive.core.plan.units import WHOLE
from bq2hive.core.sizes import a_few, counted
from bq2hive.core.stored.ledger import Load
from bq2hive.core.values.partitions import Values, describe, sort_key

_WORDS = {
    Why.NEW: "not in Hive yet",
    Why.FORCED: "--force",
    Why.WHERE_CHANGED: "`where` was {names}",
    Why.FORMAT_CHANGED: "`format` was {names}",
    Why.KEYS_CHANGED: "it was partitioned by {names}",
    Why.COLUMNS_CHANGED: "the manifest changes {names}",
    Why.MASKS_CHANGED: "the mask of {names} changed",
    Why.MASK_KEY_CHANGED: "the key of its hashes changed",
    Why.BUCKETS_CHANGED: "`buckets` changed",
    Why.TABLE_TYPE_CHANGED: "`table_type` was {names}",
    Why.MODE_CHANGED: "`mode` was {names}",
    Why.ROOT_CHANGED: "its files are under {names}",
    Why.NOW_MISREAD: "this Hive now misreads {names} in its files",
    Why.WIDENED: "the type of {names} changed",
    Why.ADDITION_MISREAD: "this Hive would not read {names} as NULL in the older files",
    Why.REPARTITIONED: "its partitioning in BigQuery changed",
    Why.RENAMED: "{names} may be another column under a new name",
    Why.ROWS_WITHOUT_A_DAY: "Hive has buffered rows that an append would add again once they have their day",
    Why.NEEDS_OTHER_ENCODING: "new values need another file format",
    Why.NEEDS_KEY_COLUMN: "a partition key holds a new kind of value",
    Why.SOURCE_CHANGED: "the source changed",
    Why.SOURCE_CHANGED_UNALIGNED: "the source changed, and its Hive partitions do not line up with BigQuery's",
    Why.MAY_HAVE_CHANGED: "it may have changed",
    Why.WATERMARK_CHANGED: "`watermark` or `lookback` changed",
    Why.UNITS_CHANGED: "{partitions} changed",
    Why.NEW_FILES: "{new_files}",
    Why.UNITS_DROPPED: "{partitions} dropped",
    Why.UNITS_RETAINED: "rows gone from BigQuery are kept",
    Why.MISSING_IN_HIVE: "{partitions} missing in Hive",
    Why.DROPPED_IN_HIVE: "partitions were dropped in Hive",
    Why.LEFT_DROPPED: "partitions dropped in Hive stay out",
    Why.DEFINITION_CHANGED: "its definition changed",
    Why.PURGE_DUE: "its earlier loads are still to be removed",
    Why.STATISTICS_DUE: "its statistics are still to be computed",
    Why.AFTER_PUBLISH_DUE: "`hive.after_publish` is still to be run",
}
_LEFT_BEHIND = {
    Tied.CONSTRAINTS: "its constraints. Add them again, for instance by `hive.after_publish`",
    Tied.ATLAS_TAGS: "any tags that it has in Atlas, and the masks that go by them. Tag it again, or mask it by name",
    Tied.UNSEEN_GRANTS: "any grants that this user is not shown. Grant them again, or set `hive.role: admin`",
}
_FORCE = "run this table with --force"
# What people did in Hive can stop a rollback or an import too.
_REPEAT = "repeat this command for the table with --force"


def reason(given: Reason) -> str:
    count = len(given.about)
    return _WORDS[given.why].format(
        names=a_few(given.about), partitions=counted(count, "partition"), new_files=counted(count, "new file")
    )


def why(plan: TablePlan) -> str:
    if isinstance(plan.mode, AddFiles) and plan.changed:
        return reason(Reason(Why.NEW_FILES, tuple(plan.changed)))
    return ", ".join(map(reason, plan.reasons)) or "unchanged"


def notes(plan: TablePlan, published: Load | None = None) -> list[str]:
    """With the load that was `published`, what the plan could only foresee is told as it turned out."""
    lines = [*plan.request.notes, *map(_difference, plan.drift), *_about_lost_rows(plan), *_about_the_source(plan)]
    load = published or plan.published
    if load and not load.snapshot_ms and plan.table.stored and not (plan.table.staleness or load.mode == AddFiles.name):
        lines.append("BigQuery allows this login no time travel on it, so it was not read as of the snapshot time.")
    if published:
        names = published.keys_with_column
        return lines + [f"{name} stays a column, and the partition key is {name}_key." for name in names]
    return lines + [
        f"If {key.name} holds NULL, '' or text that a partition's name cannot, "
        f"it stays a column and the key is {key.name}_key."
        for key in plan.layout.keys
        if plan.changes and key.rule == "column" and key.type == "string"
    ]


def about_the_swap(operations: Sequence[Operation], edits: HiveEdits) -> list[str]:
    swaps = any(isinstance(operation, DropOldTable) for operation in operations)
    tied = (words for kind, words in _LEFT_BEHIND.items() if swaps and kind in edits.tied_to_it)
    return [f"A new table takes this one's place, without {words}." for words in tied]


def renames(plan: TablePlan) -> dict[str, str]:
    return {path: column.name for path, column in walk_columns(plan.layout.columns) if column.renamed}


def kept_as_text(plan: TablePlan) -> dict[str, str]:
    return {path: drift.type_name(c.source) for path, c in walk_columns(plan.layout.columns) if c.as_text}


def _difference(found: drift.Difference) -> str:
    start = f"{'Between shards' if found.between_shards else 'Since the last load'}, {found.path} was"
    if found.before and found.after:
        return f"{start} {found.before} and is {found.after}."
    return f"{start} added." if found.after else f"{start} removed, and stays in Hive."


def _about_lost_rows(plan: TablePlan) -> Iterator[str]:
    old = plan.published
    if not old:
        return
    if forgotten := find(plan.changes, ForgetPartitions):
        yield f"Dropped in Hive, and not read again: {partition_names(old, forgotten.partitions)}."
    added = plan.facts.hive.partitions - old.locations.keys()
    if added and old.definition.keys and plan.facts.force and find(plan.changes, RebuildTable):
        yield f"--force drops what was added in Hive, and no rollback restores it: {partition_names(old, added)}."
    if find(plan.changes, MaskInHive):
        yield "Hive masks the rows that it has, since BigQuery no longer has them all."
    if find(plan.changes, RemoveEarlierLoads):
        yield "Its earlier loads are removed, so it cannot be rolled back."
    if plan.facts.force and plan.action == "reload":
        yield "--force discards any rows that were written to it in Hive."
    if plan.retained:
        yield f"Kept although gone from BigQuery: {a_few(sorted(plan.retained))}."
    gone = sorted(key for key in plan.dropped if old.units[key].rows != 0)
    leaves_hive = plan.changes and (plan.full or not plan.mode.keeps_old_rows)
    if isinstance(plan.mode, AddFiles) and plan.dropped:
        yield f"The rebuilt table will lack the rows of {counted(len(plan.dropped), 'file')} no longer there."
    elif gone and leaves_hive and old.partitioning == plan.facts.partitioning:
        yield f"Gone from BigQuery, so {_rows_of(old, gone)} will leave Hive: {a_few(gone)}."


def _about_the_source(plan: TablePlan) -> Iterator[str]:
    if isinstance(plan.mode, Append | Merge):
        yield f"`mode: {plan.mode.name}` never deletes: rows removed from BigQuery stay in Hive."
    if isinstance(plan.mode, AddFiles) and find(plan.changes, CombinePartitions):
        yield "The new files' rows are added to those that their days already have."
    if "VIEW" in plan.table.kind:
        yield "A copy of the view's rows, labelled as one. Its SQL is saved in the table's properties."
    if not plan.table.stored:
        yield "It cannot be read as of the run's snapshot time, and is read again by every run."
    if plan.table.staleness:
        yield f"BigQuery may answer with rows as old as its max_staleness of {plan.table.staleness} (Y-M D H:M:S)."
    if plan.table.row_policies == "some":
        yield "It has row policies, so every run reads, by a query, the rows that this login sees."
    if plan.table.streaming and isinstance(plan.mode, Append) and plan.mode.waits_for_the_day(plan.layout):
        yield "Rows in its streaming buffer have no ingestion day yet. A later run appends them, once they have."
    elif plan.table.streaming:
        yield "It has a streaming buffer, whose rows may need a query to read."
    if plan.facts.hive.foreign:
        before = plan.request.target.working("before")
        yield f"The existing table is renamed to {before} and keeps its files."
        if plan.facts.hive.folder_follows_its_name:
            yield f"Unless it was given a LOCATION, Hive moves its folder to one named {before.table}."


def gone_from_source(units: Sequence[str], old: Load, reload: ReplaceTable | None) -> Refused:
    what = f"{counted(len(units), 'partition')} ({a_few(units)}) vanished from"
    what = "The table is empty in" if list(units) == [WHOLE] else what
    cause = f"{what} BigQuery, and Hive may hold the only copy of {_rows_of(old, units)}."
    remedy = "Set `missing: keep` or `missing: drop`."
    if reload and reload.reason.why in _CANNOT_RETAIN:
        cause += f" The table must be reloaded ({reason(reload.reason)}), which would lose them."
        remedy = f"{_undoing(reload)}, move the table to a new `target`, or set `missing: drop`."
    return Refused(cause, remedy, "source_rows_missing")


_CANNOT_RETAIN = frozenset(Why) - {Why.FORCED, Why.SOURCE_CHANGED, Why.SOURCE_CHANGED_UNALIGNED}


def retained_rows_at_stake(reload: ReplaceTable | None, units: Sequence[str]) -> Refused:
    doing = f"The table must be reloaded ({reason(reload.reason)}), which" if reload else "This load"
    remedy = f"{_undoing(reload)}, move the table to a new `target`, or set `missing: drop`."
    return Refused(f"{doing} would lose its kept rows: {a_few(units)}.", remedy, "kept_rows")


def came_back(units: Sequence[str]) -> Refused:
    cause = f"Kept rows would be replaced, because {a_few(units)} came back in BigQuery."
    return Refused(cause, f"If BigQuery's rows are the right ones, {_FORCE}.", "kept_rows")


def fewer_rows_after_repartitioning(shortfall: int, missing: str) -> Refused:
    cause = f"BigQuery's table is partitioned differently now, and has {counted(shortfall, 'row')} fewer than Hive."
    if missing == "keep":
        return Refused(cause, "Move the table to a new `target`, or set `missing: drop`.", "kept_rows")
    return Refused(cause, f"Move the table to a new `target`, or to let those rows go, {_FORCE}.", "needs_force")


def history_at_stake(reload: ReplaceTable | None, needs_drop: bool) -> Refused:
    doing = f"The table must be reloaded ({reason(reload.reason)}), which" if reload else "This load"
    letting_go = f"set `missing: drop` and {_FORCE}" if needs_drop else _FORCE
    remedy = f"{_undoing(reload)}, move the table to a new `target`, or {letting_go}."
    return Refused(f"{doing} would lose the rows that only Hive still has.", remedy, "needs_force")


def dropped_in_hive(target: Target, old: Load, partitions: Collection[Values]) -> Refused:
    cause = (
        f"Someone dropped {partition_names(old, partitions)} in Hive, and the source may not have those rows any more."
    )
    letting_go = (
        "--force rebuilds the table without them" if old.mode == AddFiles.name else "`missing: drop` lets them go"
    )
    return Refused(cause, f"`bq2hive recover-partitions {target}` brings them back; {letting_go}.", "dropped_in_hive")


def rows_changed_in_hive(old: Load, partitions: Collection[Values]) -> Refused:
    where = partition_names(old, partitions) if old.definition.keys else "the table"
    cause = f"Someone has changed the rows of {where} in Hive, and going on would discard that."
    return Refused(cause, f"Copy what you need to another table, then {_REPEAT}.", "changed_in_hive")


def partitions_added_in_hive(target: Target, old: Load, partitions: Collection[Values]) -> Refused:
    cause = f"Someone added {partition_names(old, partitions)} in Hive, and going on would discard that."
    remedy = (
        f"Copy what you need to another table. Then drop it with ALTER TABLE {target} DROP PARTITION, or {_REPEAT}."
    )
    return Refused(cause, remedy, "changed_in_hive")


def columns_changed_in_hive(names: Sequence[str]) -> Refused:
    cause = f"Someone added or changed the column {a_few(names)} in Hive, and going on would discard that."
    return Refused(cause, f"Undo it with ALTER TABLE, or {_REPEAT}.", "changed_in_hive")


def not_ours_to_rework(deed: str, remedy: str) -> Refused:
    cause = f"Someone {deed} in Hive, and bq2hive cannot write that again."
    return Refused(cause, f"Copy what you need to another table. {remedy}", "changed_in_hive")


def purges_on_drop(target: Target) -> Refused:
    cause = "Someone has set the table so that Hive deletes its files with it, and a load would lose those it needs."
    remedy = f"Run: ALTER TABLE {target} SET TBLPROPERTIES ('EXTERNAL'='TRUE', 'external.table.purge'='false')"
    return Refused(cause, remedy, "changed_in_hive")


def mask_key_changed() -> Refused:
    cause = "The key for `mask: hash` is not the one that the published hashes were made with."
    return Refused(
        cause, "Export the right key. To change it, run every hashed table with --force.", "mask_key_changed"
    )


_UNDOING = {
    Why.WIDENED: "Name its old Hive type under `types`",
    Why.MASKS_CHANGED: "Those rows can be masked only outside arrays and partition keys, and hashed only in a STRING, "
    "INT64 or DATE. Nullify the whole column",
}


def _undoing(reload: ReplaceTable | None) -> str:
    return _UNDOING.get(reload.reason.why, "Undo the change") if reload else "Undo the change"


def partition_names(old: Load, partitions: Collection[Values]) -> str:
    return a_few([describe(old.definition.key_names, values) for values in sorted(partitions, key=sort_key)])


def _rows_of(old: Load, units: Collection[str]) -> str:
    counts = [old.units[key].rows for key in units]
    return "their rows" if None in counts else counted(sum(count or 0 for count in counts), "row")
