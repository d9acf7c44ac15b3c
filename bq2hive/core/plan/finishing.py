"""The steps that turn a table of load folders into an ordinary one."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from bq2hive.core.errors import Failed
from bq2hive.core.model.names import Target
from bq2hive.core.plan.operations import Operation, statements
from bq2hive.core.sql import hiveql
from bq2hive.core.stored.ledger import Ledger, Load, Partition
from bq2hive.core.values.partitions import Values

MOVING = "moving"
"""The working name under which readers cannot find the table, and so cannot get a part of its rows."""


def final_folder(load: Load) -> str:
    return f"{load.root}/data"


def in_one_folder(ledger: Ledger, names: Mapping[Values, str]) -> Ledger:
    """`names` are Hive's own for the partitions."""
    load, folder = ledger.current, final_folder(ledger.current)
    partitions = (replace(p, location=f"{folder}/{names[p.values]}" if p.values else folder) for p in load.partitions)
    return replace(ledger.with_purge_due(), current=replace(load, partitions=tuple(partitions)), previous=None)


def moves_left(old: Load, new: Load, existing: Collection[str]) -> dict[str, str]:
    """From folder to folder, given those that exist."""
    moves = {}
    for was, now in zip(old.partitions, new.partitions, strict=True):
        there = [place for place in {was.location, now.location} if place in existing]
        if len(there) == 2:
            raise Failed(
                f"{now.location} is there already.", "Move it away, and run `finish` again.", "cluster_command"
            )
        if not there and was.rows:
            raise Failed(f"The folder {was.location} is gone.", "Restore it, and run `finish` again.", "not_found")
        if there and there != [now.location]:
            moves[was.location] = now.location
    return moves


def step_aside(target: Target, ledger: Ledger) -> list[Operation]:
    marked = hiveql.set_properties(target, ledger.to_properties())
    return statements([marked, hiveql.rename_table(target, target.working(MOVING))])


def added_anew(load: Load) -> dict[Values, str]:
    """SET LOCATION takes only a URI, and Hive leaves some characters in a folder's name that no URI may have."""
    return {v: place for v, place in load.locations.items() if v and re.search(r"[\s<>|`}\x80-\x9f]", place)}


def list_again(target: Target, load: Load, listed: Collection[Values]) -> list[Operation]:
    """After a kill between dropping partitions and adding them anew."""
    lacking = dict.fromkeys(load.locations.keys() - set(listed), final_folder(load))
    return statements(hiveql.add_partitions(target.working(MOVING), load.definition.key_names, lacking))


def come_back(target: Target, ledger: Ledger) -> list[Operation]:
    """It stays the same table, so its grants, tags and comments stay too."""
    load, moving = ledger.current, target.working(MOVING)
    places = {(): final_folder(load)} | load.locations
    keys, anew = load.definition.key_names, added_anew(load)
    pointing = [
        hiveql.set_location(moving, keys if v else (), v, place) for v, place in places.items() if v not in anew
    ]
    pointing += [*hiveql.drop_partitions(moving, keys, list(anew)), *hiveql.add_partitions(moving, keys, anew)]
    return statements(
        [*pointing, hiveql.set_properties(moving, ledger.to_properties()), hiveql.rename_table(moving, target)]
    )


def as_a_small_record(ledger: Ledger) -> Ledger:
    """The last unit stays, so that a pattern of shards still finds the table."""
    assert ledger.finished
    load = ledger.current
    whole = Partition((), final_folder(load) if load.definition.external else "", load.rows)
    small = replace(load, partitions=(whole,), units=dict(list(load.units.items())[-1:]))
    return replace(ledger, current=small, previous=None, purge_due=(), finished=replace(ledger.finished, complete=True))
