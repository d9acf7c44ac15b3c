"""Finds out what people have done in Hive to a table that bq2hive published, as far as some changes would reach."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from posixpath import basename, dirname

from bq2hive.core.model.definition import HiveColumn
from bq2hive.core.model.names import Target
from bq2hive.core.model.types import columns_from
from bq2hive.core.plan import guard
from bq2hive.core.plan.changes import Change, CombinePartitions, RebuildTable, Write, find
from bq2hive.core.plan.folders import hidden
from bq2hive.core.plan.hive_table import AddedPartition, HiveEdits, HiveTable, Tied, is_set_to_purge
from bq2hive.core.sql import hiveql
from bq2hive.core.stored.ledger import Load, Partition, files_signature
from bq2hive.core.values.partitions import Values
from bq2hive.steps.check import totals
from bq2hive.systems.cluster import path_of, plain_path
from bq2hive.systems.hive import Hive
from bq2hive.systems.hive_output import Description

ListFiles = Callable[[Collection[str]], Mapping[str, int | None] | None]
"""Everything under these folders with its size, by path. None if the cluster's files cannot be listed."""


@dataclass(frozen=True)
class Examiner:
    hive: Hive
    list_files: ListFiles

    def edits(
        self, target: Target, table: HiveTable, changes: Sequence[Change], force: bool, thorough: bool
    ) -> HiveEdits:
        """With `force`, no row is looked at. Unless `thorough`, rows that Hive wrote are only counted."""
        if table.ledger is None or table.ledger.pending:
            return HiveEdits()
        load = table.ledger.current
        reaches_it = find(changes, Write) or find(changes, RebuildTable) or guard.repointed(changes, load)
        if not (reaches_it or (changes and not load.definition.external)):
            return HiveEdits()
        described = self.hive.describe(target)
        tied = {
            Tied.CONSTRAINTS: described.has_constraints,
            Tied.ATLAS_TAGS: self.hive.has_atlas,
            Tied.UNSEEN_GRANTS: not self.hive.shows_every_grant,
        }
        edits = _edits_to_the_definition(load, described, table.properties)
        edits = replace(edits, tied_to_it=frozenset(filter(tied.get, tied)))
        if force:
            return edits
        listed = [partition for partition in load.partitions if partition.values in table.partitions]
        repointed = guard.repointed(changes, load) if load.definition.external else ()
        elsewhere = self.pointed_elsewhere(target, load, [p for p in listed if p.values in repointed], described)
        at_stake = guard.at_stake(changes, load, edits) - elsewhere if not edits.altered_columns else ()
        # Rows that are combined are read, so a value that was changed in place stays.
        by_digest = thorough and not find(changes, CombinePartitions)
        written_to = self.written_to(target, load, [p for p in listed if p.values in at_stake], by_digest)
        added = self._added_partitions(target, load, table.partitions - load.locations.keys(), changes, described)
        return replace(edits, added_partitions=added, written_to=written_to, pointed_elsewhere=elsewhere)

    def pointed_elsewhere(
        self, target: Target, load: Load, partitions: Sequence[Partition], described: Description
    ) -> frozenset[Values]:
        places = {described.location}
        if partitions and load.definition.keys:
            places = self.hive.partition_locations(target, load.definition.keys, [p.values for p in partitions])
        paths = set(map(plain_path, places))
        return frozenset(partition.values for partition in partitions if plain_path(partition.location) not in paths)

    def written_to(
        self, target: Target, load: Load, partitions: Sequence[Partition], by_digest: bool
    ) -> frozenset[Values]:
        """Each is judged by the best record that the ledger has of it: its files, its digest, or else its count.

        One that has been emptied holds nothing to lose.
        """
        signed = [partition for partition in partitions if partition.files]
        listing = self.list_files([partition.location for partition in signed]) if signed else None
        changed = _with_other_files(signed, listing) if listing is not None else set()
        unsettled = [partition for partition in partitions if listing is None or not partition.files]
        keys = load.definition.key_names
        if digested := [partition for partition in unsettled if by_digest and partition.digest]:
            columns, rows = columns_from(load.hive_columns, load.fields), load.rows_in({p.values for p in digested})
            found = totals.digests(self.hive, _rows_in(target, load, digested), keys, columns, rows)
            changed |= {p.values for p in digested if found.get(p.values, p.digest) != p.digest}
        if counted := [partition for partition in unsettled if not (by_digest and partition.digest)]:
            rows = load.rows_in({p.values for p in counted})
            counts = totals.row_counts(self.hive, _rows_in(target, load, counted), keys, rows)
            changed |= {p.values for p in counted if counts.get(p.values, p.rows) != p.rows}
        return frozenset(changed | {p.values for p in partitions if p.has_their_rows and p.rows})

    def _added_partitions(
        self, target: Target, load: Load, added: Collection[Values], changes: Sequence[Change], table: Description
    ) -> dict[Values, AddedPartition]:
        definition, written = load.definition, guard.reach_of(changes, load).written
        found = {}
        for values in added:
            try:
                own = self.hive.describe(target, hiveql.partition_spec(definition.key_names, values))
            except ValueError:
                found[values] = AddedPartition("", in_the_tables_format=False)  # no statement can name it
                continue
            has_rows = True
            if values in written:
                rows = f"{hiveql.table_name(target)} WHERE {hiveql.in_partitions(definition.keys, [values])}"
                has_rows = bool(self.hive.query(f"SELECT * FROM {rows} LIMIT 1"))
            found[values] = AddedPartition(own.location, own.input_format == table.input_format, has_rows)
        return found


def _rows_in(target: Target, load: Load, partitions: Collection[Partition]) -> str:
    if len(partitions) == len(load.partitions):
        return hiveql.table_name(target)
    condition = hiveql.in_partitions(load.definition.keys, [partition.values for partition in partitions])
    return f"{hiveql.table_name(target)} WHERE {condition}"


def _with_other_files(partitions: Sequence[Partition], listing: Mapping[str, int | None]) -> set[Values]:
    folders = {path_of(partition.location): partition for partition in partitions}
    files = defaultdict(list)
    for path, size in listing.items():
        folder = dirname(path)
        while folder not in folders and folder.count("/") > 1:
            folder = dirname(folder)
        if size and not hidden(path.removeprefix(folder)):
            files[folder].append((basename(path), size))
    return {p.values for folder, p in folders.items() if files[folder] and files_signature(files[folder]) != p.files}


def _edits_to_the_definition(load: Load, found: Description, properties: Mapping[str, str]) -> HiveEdits:
    ours = load.definition
    pairs = list(zip((*ours.columns, *ours.keys), (*found.columns[: len(ours.columns)], *found.keys), strict=False))
    altered = [was.name for was, now in pairs if not _same_column(was, now)]
    altered += [column.name for column in ours.columns[len(found.columns) :]]
    comments = {
        was.name: now.comment for was, now in pairs if was.name == now.name and _edited(was.comment, now.comment)
    }
    if _edited(ours.comment, found.comment):
        comments[""] = found.comment
    purges = not found.external or is_set_to_purge(properties)
    return HiveEdits(
        added_columns=found.columns[len(ours.columns) :],
        altered_columns=tuple(dict.fromkeys(altered)),
        comments=comments,
        deletes_files_on_drop=ours.external and purges,
    )


def _same_column(ours: HiveColumn, found: HiveColumn) -> bool:
    # Spark cuts a long type short.
    start, cut, _ = found.type.replace("`", "").partition("...")
    return ours.name == found.name and (ours.type.startswith(start.rstrip(", ")) if cut else ours.type == start)


def _edited(ours: str, shown: str) -> bool:
    """A metastore turns each letter that it cannot hold into `?`."""
    if ours.strip() == shown.strip():
        return False
    return not re.fullmatch("".join(re.escape(c) if c.isascii() else f"[{c}?]" for c in ours.strip()), shown.strip())
