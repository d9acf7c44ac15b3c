"""The one publisher. Whatever happens to the process, `finish_interrupted` can finish or undo what was begun."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache

from bq2hive.core.errors import Failed, Refused, Transient
from bq2hive.core.model.names import Target
from bq2hive.core.model.types import columns_from
from bq2hive.core.plan import explain, guard, statistics, switching
from bq2hive.core.plan.changes import Change, DropPartitions, ReplacePartitions
from bq2hive.core.plan.finishing import MOVING
from bq2hive.core.plan.guard import Consent, HiveOnlyRows
from bq2hive.core.plan.hive_table import HiveEdits, HiveTable
from bq2hive.core.plan.operations import Operation, Statement, drop_working_tables
from bq2hive.core.plan.switching import Publication
from bq2hive.core.sql import hiveql
from bq2hive.core.sql.digest import Digest
from bq2hive.core.stored.ledger import Ledger, Load, Partition, Unit, stale_chunks
from bq2hive.core.values.partitions import Values
from bq2hive.steps.check import totals
from bq2hive.steps.publish.apply import RequireLease, apply
from bq2hive.steps.survey.catalog import look_at
from bq2hive.steps.survey.edits import Examiner
from bq2hive.systems.cluster import plain_path
from bq2hive.systems.hive import Hive
from bq2hive.systems.retries import retried


@dataclass(frozen=True)
class Publisher:
    """`executed` collects the statements, and `notes` what people must know of them."""

    hive: Hive
    examiner: Examiner
    target: Target
    lease: RequireLease
    consent: Consent
    executed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def apply(self, operations: Iterable[Operation]) -> None:
        try:
            apply(operations, self.hive, self.lease, self.executed, self.notes)
        except Failed as error:
            if error.reason == "lease_lost" and self.executed and " SET LOCATION " in self.executed[-1]:
                # It may have been on its way while a rival published. This empty table has the next run look.
                self.hive.scratch(hiveql.create_marker(self.target.working("late"), {}))
            raise

    def publish(
        self,
        publication: Publication,
        table: HiveTable,
        rows: HiveOnlyRows | None,
        before_switch: Callable[[], None] = lambda: None,
    ) -> None:
        """`table` and `rows` are as they were planned for. Hours may have passed, so the guard is asked again."""
        first = True

        def attempt() -> None:
            nonlocal first, table
            if not first:
                # After a lost connection a statement's fate is unknown, so this attempt looks at the table afresh.
                table = self.finish_interrupted()
                if table.ledger and table.ledger.current.id == publication.ledger.current.id:
                    return
            first = False
            self._build_and_switch(publication, table, rows, before_switch)

        # Rows that Hive wrote into a working table go when that is tidied away, so they cannot be tried again here.
        if publication.ledger.current.definition.external:
            retried(self.hive.tuning, attempt)
        else:
            attempt()

    def roll_back(self, publication: Publication, table: HiveTable) -> None:
        """Whoever asks for this gives up the last load's own rows, but not what others have written since."""
        assert table.ledger
        self.publish(publication, table, HiveOnlyRows(self.target, table.ledger.current))

    def _build_and_switch(
        self, publication: Publication, table: HiveTable, rows: HiveOnlyRows | None, before_switch: Callable[[], None]
    ) -> None:
        def shadow_for(table: HiveTable, edits: HiveEdits) -> list[Operation]:
            return publication.given(edits, self.consent.force).build(table)

        edits = rows.edits if rows else HiveEdits()
        built = shadow_for(table, edits)
        self.apply(built)
        if rows:
            table = self._as_found(rows.published, publication.rows_found if not edits.added_columns else {})
            edits = self._require_no_loss(publication.changes, table, rows)
            if (needed := shadow_for(table, edits)) != built:
                self.apply([*drop_working_tables(self.target, ["new"]), *needed])
        before_switch()
        switch = publication.given(edits, self.consent.force).switch(table)
        self.notes.extend(explain.about_the_swap(switch, edits))
        self.apply(switch)

    def _as_found(self, planned_for: Load, rows_found: Mapping[Values, int]) -> HiveTable:
        """The table now. Rows that others wrote and that were combined with the new ones count as published."""
        table = look_at(self.hive, self.target, self.target)
        if not table.ledger or table.ledger.current.id != planned_for.id:
            raise Transient(f"{self.target} was replaced while it was being loaded.", "Run again.", "changed_in_hive")
        partitions = tuple(
            replace(p, rows=rows_found[p.values], files=None, digest=None)
            if rows_found.get(p.values, p.rows) != p.rows
            else p
            for p in table.ledger.current.partitions
        )
        load = table.ledger.current
        if partitions != load.partitions:
            load = replace(load, partitions=partitions, has_history=True)
        return _with_current(table, load)

    def _require_no_loss(self, changes: Sequence[Change], table: HiveTable, rows: HiveOnlyRows) -> HiveEdits:
        edits = self.examiner.edits(self.target, table, changes, self.consent.force, thorough=True)
        now = replace(rows, edits=edits, dropped_in_hive=table.dropped_partitions)
        guard.require_no_loss(changes, now, self.consent)
        return edits

    def record(self, ledger: Ledger) -> None:
        """Leaves nothing of a longer ledger behind."""
        self.apply(switching.record(self.target, ledger))
        if stale := stale_chunks(self.hive.properties(self.target)):
            self.apply([Statement(hiveql.unset_properties(self.target, stale))])

    def compute_statistics(self, ledger: Ledger) -> None:
        self.apply(statistics.compute(self.target, ledger, self.hive.properties(self.target)))

    def tidy_up(self) -> None:
        """After a failure. If this fails too, the next run does the same."""
        with suppress(Failed, Refused):
            self.finish_interrupted()

    def finish_interrupted(self, tables_in: Callable[[str], Collection[str]] | None = None) -> HiveTable:
        """Finishes an interrupted swap or switch, drops working tables, and says what is published.

        `tables_in` lists a database as it was a moment ago, which saves asking Hive again.
        """
        target, tables_in = self.target, tables_in or cache(self.hive.tables)
        if target.work_database and target.working_purposes(tables_in(target.database)):
            # Left by a run from before the site had Ranger, or by an earlier release.
            replace(self, target=replace(target, work_database="")).finish_interrupted(tables_in)
            tables_in = self.hive.tables
        working = target.working_purposes(tables_in(target.working("").database))
        exists = target.table in tables_in(target.database)
        if MOVING in working:
            return look_at(self.hive, target, target.working(MOVING))  # only `finish` can go on from here
        if "aside" in working:
            self.apply(switching.put_back(target, old_has_its_name=exists))
            working, exists = working - {"aside"} | ({"old"} if exists else set()), True
        if "old" in working and not exists:
            # The old table steps aside only after the shadow has passed its checks.
            successor = "new" if "new" in working else "old"
            self.apply([Statement(hiveql.rename_table(target.working(successor), target))])
            working, exists = working - {successor}, True
        if "old" in working:
            ledger, was_external = (
                look_at(self.hive, target, target).ledger,
                self.hive.describe(target.working("old")).external,
            )
            self.apply(switching.retire_old(target, purge=bool(ledger and ledger.purge_due) and not was_external))
        self.apply(drop_working_tables(target, working - {"old", "late"}))
        table = look_at(self.hive, target, target) if exists else HiveTable()
        if table.ledger and table.ledger.pending:
            if table.ledger.pending.definition.external:
                self._finish_switch(table, table.ledger, table.ledger.pending)
            else:
                self.apply(switching.record(target, self._as_hive_left_it(table, table.ledger, table.ledger.pending)))
            table = look_at(self.hive, target, target)
        if "late" in working:
            if table.ledger and table.ledger.current.definition.external:
                self._undo_late_switch(table, table.ledger)
            self.apply(drop_working_tables(target, ["late"]))
        return table

    def _undo_late_switch(self, table: HiveTable, ledger: Ledger) -> None:
        """Points back each partition that a run with no lease has pointed at its own, older load."""
        target, load = self.target, ledger.current
        older = {plain_path(p.location): p for p in (ledger.previous.partitions if ledger.previous else ())}
        listed = [partition for partition in load.partitions if partition.values in table.partitions]
        strayed = {}
        for values in self.examiner.pointed_elsewhere(target, load, listed, self.hive.describe(target)):
            spec = hiveql.partition_spec(load.definition.key_names, values) if values else ""
            place = self.hive.describe(target, spec).location
            if plain_path(place).startswith(f"{plain_path(load.root)}/loads/"):
                strayed[values] = older.get(plain_path(place)) or Partition(values, place, rows=0)
        if strayed:
            found = replace(load, partitions=tuple(strayed.get(p.values, p) for p in load.partitions))
            changes = [ReplacePartitions(partitions=frozenset(strayed))]
            self._require_no_loss(changes, _with_current(table, found), HiveOnlyRows(target, found))
            self.apply(switching.switch_in_place(target, found, ledger, table.partitions))

    def _finish_switch(self, table: HiveTable, ledger: Ledger, pending: Load) -> None:
        """People may have written to the table while it was half switched, so what is left passes the guard too."""
        before = ledger.current.locations
        fresh = [partition for partition in pending.partitions if before.get(partition.values) != partition.location]
        listed = [partition for partition in fresh if partition.values in table.partitions]
        waiting = self.examiner.pointed_elsewhere(self.target, pending, listed, self.hive.describe(self.target))
        switched = {partition.values: partition for partition in listed if partition.values not in waiting}
        partitions = {partition.values: partition for partition in ledger.current.partitions} | switched
        half_way = replace(ledger.current, partitions=tuple(partitions.values()))
        changes = [
            ReplacePartitions(partitions=frozenset(p.values for p in fresh).difference(switched)),
            DropPartitions(partitions=frozenset(before).difference(pending.locations)),
        ]
        self._require_no_loss(changes, _with_current(table, half_way), HiveOnlyRows(self.target, half_way))
        finished = replace(ledger, current=pending, previous=ledger.current, pending=None)
        self.apply(switching.switch_in_place(self.target, ledger.current, finished, table.partitions))

    def _as_hive_left_it(self, table: HiveTable, ledger: Ledger, pending: Load) -> Ledger:
        """The ledger of a managed table that Hive was filling. The next plan reads whatever did not arrive."""
        old = {partition.values: partition for partition in ledger.current.partitions}
        fresh = {p.values: p for p in pending.partitions if p.digest and p != old.get(p.values)}
        rows = f"{hiveql.table_name(self.target)} WHERE {hiveql.in_partitions(pending.definition.keys, fresh)}"
        columns = columns_from(pending.hive_columns, pending.fields)
        found = totals.digests(self.hive, rows, pending.definition.key_names, columns) if fresh else {}
        arrived = {values: p for values, p in fresh.items() if found.get(values, Digest()) == p.digest}
        left = {values: p for values, p in old.items() if values in table.partitions or values in pending.locations}
        if len(arrived) == len(fresh) and left.keys() <= pending.locations.keys():
            return replace(ledger, current=pending, pending=None)
        same_columns = pending.hive_columns == ledger.current.hive_columns
        left |= {values: p if same_columns else replace(p, digest=None) for values, p in arrived.items()}
        units = {p.unit: Unit(p.rows) for p in arrived.values() if p.unit} | ledger.current.units
        history = ledger.current.has_history or pending.has_history
        mixed = replace(ledger.current, partitions=tuple(left.values()), units=units, has_history=history)
        return replace(ledger, current=replace(mixed, fingerprint=None), pending=None)


def _with_current(table: HiveTable, load: Load) -> HiveTable:
    assert table.ledger
    return replace(table, ledger=replace(table.ledger, current=load, pending=None))
