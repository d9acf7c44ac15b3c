"""The statements that take a table from one load to the next: a swap of the whole table, or a switch in place."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from bq2hive.core import hiveql
from bq2hive.core.ledger import Ledger, Load
from bq2hive.core.names import Target
from bq2hive.core.partitions import Values

# Each SET LOCATION takes about a tenth of a second. Beyond this many, a swap shows readers a mixture for less long.
_MOST_SWITCHED_IN_PLACE = 100


@dataclass(frozen=True)
class Switch:
    """`build` makes the shadow table, which is checked before `publish` runs. `shadow` is what the shadow holds."""

    build: list[str]
    publish: list[str]
    shadow: Load
    swaps: bool


def plan_switch(
    target: Target,
    old: Ledger | None,
    new: Ledger,
    full: bool,
    foreign: bool,
    carried: Mapping[str, str],
    listed: Collection[Values],
) -> Switch:
    """`carried` are the properties that others put on the table, and `listed` the partitions that it has now."""
    load, shadow = new.current, target.working("new")
    if old and _can_switch_in_place(old.current, load, full):
        before = old.current.locations
        fresh = replace(load, partitions=tuple(p for p in load.partitions if before.get(p.values) != p.location))
        intent = hiveql.set_properties(target, replace(old, pending=load, held=new.held).to_properties())
        build = external_table(shadow, fresh) if fresh.partitions else []
        tidy = [hiveql.drop_table(shadow)] * bool(build)
        return Switch(build, [*tidy, intent, *switch_in_place(target, old.current, new, listed)], fresh, swaps=False)
    build = external_table(shadow, load, {**carried, **new.to_properties()})
    return Switch(build, swap(target, replaces=bool(old), foreign=foreign), load, swaps=True)


def external_table(name: Target, load: Load, properties: Mapping[str, str] | None = None) -> list[str]:
    keys = load.definition.key_names
    create = hiveql.create_table(name, load.definition, load.location, properties)
    return [create, *(hiveql.add_partitions(name, keys, load.locations) if keys else ())]


def swap(target: Target, replaces: bool, foreign: bool) -> list[str]:
    """The table that steps aside as `old` is dropped once its grants have been carried over."""
    aside = [hiveql.rename_table(target, target.working("before" if foreign else "old"))] * (replaces or foreign)
    return [*aside, hiveql.rename_table(target.working("new"), target)]


def switch_in_place(target: Target, old: Load, new: Ledger, listed: Collection[Values]) -> list[str]:
    """Safe to repeat from any point."""
    keys, before, after = old.definition.key_names, old.locations, new.current.locations
    changed = {values: place for values, place in after.items() if before.get(values) != place}
    added = {values: place for values, place in changed.items() if values not in listed}
    return [
        *hiveql.add_partitions(target, keys, added),
        *(hiveql.set_location(target, keys, values, place) for values, place in changed.items() if values not in added),
        *hiveql.drop_partitions(target, keys, [values for values in before if values not in after]),
        hiveql.set_properties(target, new.to_properties()),
    ]


def _can_switch_in_place(old: Load, new: Load, full: bool) -> bool:
    if old.definition != new.definition or old.root != new.root or (full and new.definition.keys):
        return False
    after = new.locations
    return sum(after.get(values) != place for values, place in old.locations.items()) <= _MOST_SWITCHED_IN_PLACE
