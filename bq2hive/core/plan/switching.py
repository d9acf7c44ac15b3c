"""The operations that take a table from one load to the next: a swap of the whole table, or a switch in place."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bq2hive.core.model.definition import Definition
from bq2hive.core.model.names import Target
from bq2hive.core.model.types import Column
from bq2hive.core.plan.changes import Change, RebuildTable, ReplaceTable, Write, find
from bq2hive.core.plan.hive_table import HiveEdits, HiveTable
from bq2hive.core.plan.operations import (
    CarryGrants,
    CheckComments,
    CheckDigests,
    CheckHasRows,
    CheckPartitions,
    CheckSamples,
    Digests,
    DropOldTable,
    Operation,
    Statement,
    UsersStatement,
    statements,
)
from bq2hive.core.sql import hiveql
from bq2hive.core.sql.readback import Sample
from bq2hive.core.stored.ledger import Ledger, Load
from bq2hive.core.values.partitions import Values

# Each SET LOCATION takes about a tenth of a second. Beyond this many, a swap shows readers a mixture for less long.
_MOST_SWITCHED_IN_PLACE = 100


@dataclass(frozen=True)
class Proof:
    """What the shadow table must show before it is published."""

    samples: tuple[Sample, ...] = ()
    digests: Digests | None = None
    columns: tuple[Column, ...] = ()
    some_rows: bool = False


@dataclass(frozen=True)
class Publication:
    """A load whose rows are on the cluster, ready to take the place of what is published.

    `changes` are the plan's, with the partitions that the rows turned out to fill. `fill` is how Hive changes a managed
    table in place. `rows_found` is what the partitions that were combined held, which may include rows of others.
    """

    target: Target
    ledger: Ledger
    changes: tuple[Change, ...]
    proof: Proof = Proof()
    fill: tuple[Operation, ...] = ()
    rows_found: Mapping[Values, int] = field(default_factory=dict)
    shadow_is_filled: bool = False
    edits: HiveEdits = field(default_factory=HiveEdits)

    def given(self, edits: HiveEdits, force: bool) -> Publication:
        """With what people did to the table, which a swap carries over. With `force` only their comments stay."""
        if not force:
            return replace(self, edits=edits)
        changes, definition = self.changes, self.ledger.current.definition
        if (edits.added_columns or edits.altered_columns) and definition.external and not find(changes, RebuildTable):
            changes += (RebuildTable(definition),)
        return replace(self, changes=changes, edits=HiveEdits(comments=edits.comments))

    def build(self, table: HiveTable) -> list[Operation]:
        """Makes the shadow table and checks it. Readers see nothing of this."""
        load, shadow, edits = self.ledger.current, self.target.working("new"), self.edits
        if not load.definition.external:
            assert self.shadow_is_filled == self.swaps(table), "Only Hive can fill a managed table"
            return [CheckComments(shadow, load.definition)] if self.shadow_is_filled else []
        definition, locations, properties = load.definition, load.locations, {}
        if self.swaps(table):
            definition, properties = edits.carried_into(definition), self._properties(table)
            locations = {values: added.location for values, added in edits.added_partitions.items()} | locations
        elif table.ledger:
            before = table.ledger.current.locations
            locations = {values: place for values, place in locations.items() if before.get(values) != place}
            if not locations:
                return []
        return [
            *external_table(shadow, definition, load.location, locations, properties),
            CheckPartitions(shadow, definition, frozenset(locations)),
            *([CheckComments(shadow, definition)] if self.swaps(table) else []),
            *self._checks(shadow, definition, locations),
        ]

    def switch(self, table: HiveTable) -> list[Operation]:
        """From its first statement on, a later run can finish what this one leaves."""
        target, load = self.target, self.ledger.current
        if self.swaps(table):
            was_external = not table.ledger or table.ledger.current.definition.external
            labels = [hiveql.set_properties(target.working("new"), self._properties(table))]
            return [
                *statements(labels if self.shadow_is_filled else ()),
                *_swap(target, table, bool(self.ledger.purge_due) and not was_external),
            ]
        assert table.ledger
        old = table.ledger.current
        intent = replace(self.ledger, current=old, previous=table.ledger.previous, pending=load)
        announce = Statement(hiveql.set_properties(target, intent.to_properties()))
        if not load.definition.external:
            gone = [values for values in old.locations if values not in load.locations]
            rest = [
                *hiveql.drop_partitions(target, old.definition.key_names, gone),
                *_new_comments(target, old.definition, load.definition, self.edits),
                hiveql.set_properties(target, self.ledger.to_properties()),
            ]
            return [announce, *self.fill, *statements(rest)]
        tidy = [Statement(hiveql.drop_table(target.working("new")))] if self.build(table) else []
        return [*tidy, announce, *switch_in_place(target, old, self.ledger, table.partitions)]

    def swaps(self, table: HiveTable) -> bool:
        return not table.ledger or find(self.changes, RebuildTable) is not None

    def _properties(self, table: HiveTable) -> dict[str, str]:
        return table.carried_properties | self.ledger.to_properties()

    def _checks(self, shadow: Target, definition: Definition, partitions: Collection[Values]) -> list[Operation]:
        proof, checks = self.proof, list[Operation]()
        if proof.samples:
            checks.append(CheckSamples(shadow, definition, proof.samples))
        if proof.digests is not None:
            has_others = set(partitions) != set(proof.digests)
            checks.append(CheckDigests(shadow, definition, proof.columns, proof.digests, has_others))
        if proof.some_rows:
            checks.append(CheckHasRows(shadow))
        return checks


def as_written(
    changes: Sequence[Change], old: Load | None, new: Load, partitions: Collection[Values], rebuild: bool = False
) -> tuple[Change, ...]:
    """The changes once the rows are known: with the partitions that they fill, and whether the table is swapped."""
    known = [
        replace(change, partitions=frozenset(partitions)) if isinstance(change, Write) else change
        for change in changes
        if not isinstance(change, RebuildTable)
    ]
    if old and (rebuild or not _can_change_in_place(old, new, find(changes, ReplaceTable) is not None)):
        known.append(RebuildTable(new.definition))
    return tuple(known)


def external_table(
    name: Target,
    definition: Definition,
    location: str,
    partitions: Mapping[Values, str],
    properties: Mapping[str, str] | None = None,
) -> list[Operation]:
    adding = hiveql.add_partitions(name, definition.key_names, partitions) if definition.keys else []
    return statements([hiveql.create_table(name, definition, location, properties), *adding])


def switch_in_place(target: Target, old: Load, new: Ledger, listed: Collection[Values]) -> list[Operation]:
    """Safe to repeat from any point. `listed` are the partitions that Hive has now."""
    keys, before, after = old.definition.key_names, old.locations, new.current.locations
    changed = {values: place for values, place in after.items() if before.get(values) != place}
    added = {values: place for values, place in changed.items() if values not in listed}
    moved = []
    for values in (values for values in changed if values not in added):
        if keys:
            moved.append(hiveql.forget_statistics(target, keys, values))
        moved.append(hiveql.set_location(target, keys, values, changed[values]))
    return statements(
        [
            *hiveql.add_partitions(target, keys, added),
            *moved,
            *hiveql.drop_partitions(target, keys, [values for values in before if values not in after]),
            hiveql.set_properties(target, new.to_properties()),
        ]
    )


def retire_old(target: Target, purge: bool) -> list[Operation]:
    """With `purge`, a managed table's files bypass the trash."""
    old, aside = target.working("old"), target.working("aside")
    drop = DropOldTable(
        hiveql.drop_table(old, purge),
        target=target,
        take_its_name_back=(hiveql.rename_table(target, aside), hiveql.rename_table(old, target)),
        drop_under_its_name=hiveql.drop_table(target, purge),
        give_up=hiveql.rename_table(target, old),
        put_back=hiveql.rename_table(aside, target),
    )
    return [CarryGrants(old, target), drop]


def put_back(target: Target, old_has_its_name: bool) -> list[Operation]:
    """For a published table that a killed run left standing aside."""
    giving_up = [hiveql.rename_table(target, target.working("old"))] if old_has_its_name else []
    return statements([*giving_up, hiveql.rename_table(target.working("aside"), target)])


def after_publish(target: Target, ledger: Ledger, templates: Sequence[str]) -> list[Operation]:
    """The ledger calls them due until the last has run."""
    theirs = [UsersStatement(template.replace("{table}", hiveql.table_name(target))) for template in templates]
    return [*theirs, *record(target, replace(ledger, after_publish_due=False))] if templates else []


def record(target: Target, ledger: Ledger) -> list[Operation]:
    return [Statement(hiveql.set_properties(target, ledger.to_properties(), of_a_view=bool(ledger.current.view)))]


def _swap(target: Target, table: HiveTable, purge: bool) -> list[Operation]:
    take_the_name = Statement(hiveql.rename_table(target.working("new"), target))
    if not table.exists:
        return [take_the_name]
    step_aside = Statement(hiveql.rename_table(target, target.working("before" if table.foreign else "old")))
    return [step_aside, take_the_name, *(() if table.foreign else retire_old(target, purge))]


def _can_change_in_place(old: Load, new: Load, replaced: bool) -> bool:
    if not (old.definition.external and new.definition.external):
        return not replaced and old.keys_with_column == new.keys_with_column
    if old.definition != new.definition or old.root != new.root or (replaced and new.definition.keys):
        return False
    after = new.locations
    return sum(after.get(values) != place for values, place in old.locations.items()) <= _MOST_SWITCHED_IN_PLACE


def _new_comments(target: Target, old: Definition, new: Definition, edits: HiveEdits) -> list[str]:
    pairs = zip(old.columns, new.columns, strict=False)
    changed = [hiveql.set_comment(target, now) for was, now in pairs if was != now and now.name not in edits.comments]
    if old.comment != new.comment and "" not in edits.comments:
        changed.append(hiveql.set_properties(target, {"comment": new.comment}))
    return changed
