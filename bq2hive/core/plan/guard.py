"""The one guard against loss. It knows which rows only Hive has, and refuses each change that would discard some."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bq2hive.core.errors import Refused
from bq2hive.core.model.definition import HiveColumn
from bq2hive.core.model.names import Target
from bq2hive.core.plan import explain
from bq2hive.core.plan.changes import (
    AddColumns,
    Change,
    CombinePartitions,
    DropPartitions,
    ForgetPartitions,
    RebuildTable,
    ReplacePartitions,
    ReplaceTable,
    Write,
    find,
)
from bq2hive.core.plan.hive_table import HiveEdits
from bq2hive.core.plan.modes import AddFiles, Overwrite
from bq2hive.core.plan.records import TableFacts, Written
from bq2hive.core.plan.units import SourceUnit
from bq2hive.core.sql.googlesql import REST
from bq2hive.core.stored.ledger import Load
from bq2hive.core.values.partitions import Values


@dataclass(frozen=True)
class Consent:
    """`missing: drop` lets vanished units go. `force` lets the rest go, but never overrides `missing: keep`."""

    missing: str = "ask"
    force: bool = False


def consent_of(facts: TableFacts) -> Consent:
    """`import` has no `missing`. Its --force rebuilds the table from the files that are there now."""
    imported = isinstance(facts.request.mode, AddFiles)
    return Consent("drop" if imported and facts.force else facts.request.options.missing, facts.force)


@dataclass(frozen=True)
class HiveOnlyRows:
    """The rows of a `published` load, and around it, that BigQuery may not be able to give again."""

    target: Target
    published: Load
    vanished: frozenset[str] = frozenset()
    """Units that have gone from BigQuery, and were not proved empty."""
    came_back: frozenset[str] = frozenset()
    """Retained units whose name BigQuery has again, perhaps for other rows."""
    history: bool = False
    """Appended, merged or imported rows that the source has since changed or deleted."""
    shortfall: int = 0
    """How many rows a source that was partitioned anew has fewer than Hive."""
    dropped_in_hive: frozenset[Values] = frozenset()
    edits: HiveEdits = field(default_factory=HiveEdits)


@dataclass(frozen=True)
class Reach:
    """What some changes do to a published load. `discarded` and `combined` are partitions of that load."""

    discarded_units: frozenset[str]
    discarded: frozenset[Values]
    combined: frozenset[Values]
    written: frozenset[Values]


def reach_of(changes: Sequence[Change], published: Load) -> Reach:
    units, named, written = set[str](), set[Values](), set[Values]()
    for change in changes:
        if isinstance(change, ReplaceTable):
            units |= published.units.keys() - change.staying
            named |= change.partitions | {p.values for p in published.partitions if p.unit not in change.staying}
        elif isinstance(change, ReplacePartitions | DropPartitions):
            units |= change.units
            named |= change.partitions
        if isinstance(change, Write):
            written |= change.partitions
    discarded = [
        partition for partition in published.partitions if partition.values in named or partition.unit in units
    ]
    for partition in discarded:
        # A partition that several units feed may hold rows of any of them.
        units |= {partition.unit} if partition.unit else published.units.keys()
    combined = written.intersection(published.locations) if find(changes, CombinePartitions) else ()
    return Reach(frozenset(units), frozenset(p.values for p in discarded), frozenset(combined), frozenset(written))


def hive_only_rows(facts: TableFacts, written: Written | None = None) -> HiveOnlyRows | None:
    """With `written`, the units that only reading could count are known too. None if nothing is published."""
    old, units = facts.published, dict(facts.units)
    if old is None:
        return None
    for key, rows in written.unit_rows.items() if written else ():
        if units[key].rows is None:
            units[key] = replace(units[key], rows=rows)
    vanished = vanished_units(old, replace(facts, units=units))
    came_back = frozenset(key for key, unit in old.units.items() if unit.retained) - vanished
    history = _has_history(old, facts, vanished)
    shortfall = _shortfall(old, facts, vanished, written)
    dropped = facts.hive.dropped_partitions
    return HiveOnlyRows(facts.request.target, old, vanished, came_back, history, shortfall, dropped)


def vanished_units(old: Load, facts: TableFacts) -> frozenset[str]:
    units = facts.units
    emptied = all(unit.rows == 0 for unit in units.values())
    if old.partitioning != facts.partitioning and not emptied:
        return frozenset(key for key, unit in old.units.items() if unit.retained)
    gone = {key for key, unit in old.units.items() if unit.rows != 0 and (key not in units or units[key].rows == 0)}
    if REST in units and units[REST].rows is None:
        # A preview does not count the streaming buffer, where a unit that was still being written may wholly be.
        gone = {key for key in gone if old.units[key].fingerprint or old.units[key].retained}
    if REST in gone and _left_the_buffer(old, units):
        gone.remove(REST)
    return frozenset(gone)


def _left_the_buffer(old: Load, units: Mapping[str, SourceUnit]) -> bool:
    """Streamed rows leave their unit when BigQuery files them under their partitions, which gain as many."""
    rows_before = {key: unit.rows or 0 for key, unit in old.units.items()}
    gained = sum(max(0, (unit.rows or 0) - rows_before.get(key, 0)) for key, unit in units.items())
    return not old.units[REST].fingerprint and not old.units[REST].retained and gained >= rows_before[REST]


def _has_history(old: Load, facts: TableFacts, vanished: Collection[str]) -> bool:
    if old.has_history or old.mode == AddFiles.name:
        return True
    if old.mode == Overwrite.name and not facts.request.mode.keeps_old_rows:
        return False
    now = {key: unit.fingerprint for key, unit in facts.units.items()}
    loaded = ((key, unit) for key, unit in old.units.items() if unit.rows != 0 and key not in vanished)
    return any(not unit.fingerprint or unit.fingerprint != now.get(key) for key, unit in loaded)


def _shortfall(old: Load, facts: TableFacts, vanished: Collection[str], written: Written | None) -> int:
    counts = [unit.rows for unit in facts.units.values()]
    if old.partitioning == facts.partitioning:
        return 0
    if written and old.where == (facts.request.options.where or ""):
        counts = [written.rows]
    in_hive = old.rows - sum(old.units[key].rows or 0 for key in vanished)
    return 0 if None in counts else max(0, in_hive - sum(count or 0 for count in counts))


def require_no_loss(changes: Sequence[Change], rows: HiveOnlyRows | None, consent: Consent) -> None:
    if rows is not None:
        reach = reach_of(changes, rows.published)
        for rule in RULES:
            if refusal := rule(changes, reach, rows, consent):
                raise refusal


Changes = Sequence[Change]


def _vanished_units_stay(changes: Changes, reach: Reach, rows: HiveOnlyRows, consent: Consent) -> Refused | None:
    lost = sorted(rows.vanished & reach.discarded_units)
    if not lost or consent.missing == "drop":
        return None
    if consent.missing == "keep":
        return explain.retained_rows_at_stake(find(changes, ReplaceTable), lost)
    return explain.gone_from_source(lost, rows.published, find(changes, ReplaceTable))


def _retained_units_stay(changes: Changes, reach: Reach, rows: HiveOnlyRows, consent: Consent) -> Refused | None:
    replaced = sorted(rows.came_back & reach.discarded_units)
    return explain.came_back(replaced) if replaced and not (consent.force or consent.missing == "drop") else None


def _repartitioned_rows_stay(changes: Changes, reach: Reach, rows: HiveOnlyRows, consent: Consent) -> Refused | None:
    permitted = consent.missing == "drop" or (consent.force and consent.missing != "keep")
    if rows.shortfall and reach.discarded and not permitted:
        return explain.fewer_rows_after_repartitioning(rows.shortfall, consent.missing)
    return None


def _history_stays(changes: Changes, reach: Reach, rows: HiveOnlyRows, consent: Consent) -> Refused | None:
    if rows.history and reach.discarded and not consent.force:
        needs_drop = bool(rows.vanished) and consent.missing != "drop" and rows.published.mode != AddFiles.name
        return explain.history_at_stake(find(changes, ReplaceTable), needs_drop)
    return None


def _dropped_partitions_keep_their_files(
    changes: Changes, reach: Reach, rows: HiveOnlyRows, consent: Consent
) -> Refused | None:
    forgotten = find(changes, ForgetPartitions)
    lost = rows.dropped_in_hive & (reach.combined | (forgotten.partitions if forgotten else frozenset()))
    # With a managed table's partition Hive deleted its files, so nothing is left to decide.
    if lost and rows.published.definition.external and consent.missing != "drop":
        return explain.dropped_in_hive(rows.target, rows.published, lost)
    return None


def _their_rows_stay(changes: Changes, reach: Reach, rows: HiveOnlyRows, consent: Consent) -> Refused | None:
    edits = rows.edits
    lost = edits.written_to & at_stake(changes, rows.published, edits)
    lost |= edits.pointed_elsewhere & repointed(changes, rows.published)
    return explain.rows_changed_in_hive(rows.published, lost) if lost and not consent.force else None


def _their_partitions_stay(changes: Changes, reach: Reach, rows: HiveOnlyRows, consent: Consent) -> Refused | None:
    added, rebuild = rows.edits.added_partitions, find(changes, RebuildTable)
    lost = {values for values in reach.written.intersection(added) if added[values].has_rows}
    if rebuild:
        old, new = rows.published.definition, rebuild.definition
        fits = old.external and new.external and not rows.edits.added_columns and new.extends(old)
        lost |= {values for values in added.keys() - reach.written if not (fits and added[values].in_the_tables_format)}
    return explain.partitions_added_in_hive(rows.target, rows.published, lost) if lost and not consent.force else None


def _their_columns_stay(changes: Changes, reach: Reach, rows: HiveOnlyRows, consent: Consent) -> Refused | None:
    edits, old, rebuild = rows.edits, rows.published.definition, find(changes, RebuildTable)
    if (consent.force and (rebuild or old.external)) or not (rebuild or find(changes, Write)):
        return None
    new = rebuild.definition if rebuild else old.with_columns(_added_columns(changes))
    taken = {column.name for column in (*new.columns, *new.keys)}
    # Hive fills a managed table itself, from rows that lack their column.
    lost = [c.name for c in edits.columns_beyond(new) if c.name in taken or not (old.external and new.external)]
    lost += edits.altered_columns
    return explain.columns_changed_in_hive(lost) if lost else None


def _dropping_deletes_no_file(changes: Changes, reach: Reach, rows: HiveOnlyRows, consent: Consent) -> Refused | None:
    # Combined partitions count too, or a switch that was admitted could not be finished after a kill.
    drops = find(changes, RebuildTable) or reach.discarded or reach.combined
    return explain.purges_on_drop(rows.target) if drops and rows.edits.deletes_files_on_drop else None


RULES = (
    _history_stays,
    _vanished_units_stay,
    _retained_units_stay,
    _repartitioned_rows_stay,
    _dropped_partitions_keep_their_files,
    _their_rows_stay,
    _their_partitions_stay,
    _their_columns_stay,
    _dropping_deletes_no_file,
)


def at_stake(changes: Changes, published: Load, edits: HiveEdits) -> frozenset[Values]:
    """The published partitions in which the changes would lose rows that others wrote."""
    reach = reach_of(changes, published)
    if edits.added_columns and find(changes, RebuildTable):
        return frozenset(published.locations)  # their column may move, and ORC files are matched by position
    return reach.discarded | reach.combined


def repointed(changes: Changes, published: Load) -> frozenset[Values]:
    """The published partitions that would point where the new ledger says, wherever they point now."""
    reach = reach_of(changes, published)
    return frozenset(published.locations) if find(changes, RebuildTable) else reach.discarded | reach.combined


def _added_columns(changes: Iterable[Change]) -> tuple[HiveColumn, ...]:
    adding = find(changes, AddColumns)
    return adding.columns if adding else ()
