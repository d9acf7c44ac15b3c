"""From a plan and its rows to a publication, whether bq2hive writes the table's files or Hive does.

Hive writes them for the JDBC route, appends, merges, buckets, managed tables and difficult ORC. Whatever it writes is
compared, by digest, with what it was given, before anyone can see it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from bq2hive.core.errors import Refused
from bq2hive.core.model.definition import Definition, HiveColumn
from bq2hive.core.model.names import Target
from bq2hive.core.model.schema import paths_of
from bq2hive.core.model.types import only_paths
from bq2hive.core.plan import exposure, loads
from bq2hive.core.plan.changes import AddColumns, ReplacePartitions, find
from bq2hive.core.plan.hive_table import HiveEdits, HiveTable
from bq2hive.core.plan.modes import AddFiles, Combining, Merge
from bq2hive.core.plan.operations import CheckDigests, CheckSamples, Digests, Operation, Statement, statements
from bq2hive.core.plan.records import TablePlan, Written
from bq2hive.core.plan.switching import Proof, Publication, as_written, external_table
from bq2hive.core.sql import hiveql, rewrite_sql, textrows
from bq2hive.core.sql.digest import Digest
from bq2hive.core.stored.ledger import Partition
from bq2hive.core.values.encodings import Encoding
from bq2hive.core.values.partitions import Values, sort_key


def publication_of_files(
    plan: TablePlan, load_id: str, encoding: Encoding, written: Written, verify: bool
) -> Publication:
    fresh = loads.partitions_of_files(plan, load_id, written)
    load = loads.next_load(plan, load_id, encoding, written, fresh)
    changes = as_written(plan.changes, plan.published, load, [partition.values for partition in fresh])
    proof = Proof(tuple(written.samples), written.digests if verify else None, plan.layout.columns)
    return Publication(plan.request.target, loads.next_ledger(plan, load), changes, proof)


def publication_of_previous(
    target: Target, table: HiveTable, after_publish_due: bool, force: bool = False
) -> Publication:
    """For a rollback."""
    assert table.ledger
    current, previous = table.ledger.current, table.ledger.previous
    if previous is None or table.ledger.purge_due:
        cause = "The table has had only one load, or its earlier ones went with an erasure or a new mask."
        cause = cause if current.definition.external else "Hive does not keep a managed table's old files."
        raise Refused(f"There is nothing to go back to. {cause}", reason="no_previous_load")
    if not force:
        exposure.require_no_wider_rollback(current, previous)
    before, after = current.locations, previous.locations
    differing = {values for values in before.keys() | after.keys() if before.get(values) != after.get(values)}
    # A swap also brings back the partitions that someone dropped.
    changes = as_written([ReplacePartitions()], current, previous, differing, rebuild=bool(table.dropped_partitions))
    ledger = replace(table.ledger, current=previous, previous=current, paused=True, after_publish_due=after_publish_due)
    restored = any(partition.rows for partition in previous.partitions if partition.values in differing)
    return Publication(target, ledger, changes, Proof(some_rows=restored))


@dataclass(frozen=True)
class Incoming:
    """The new rows where Hive can read them: a SELECT, what sets it up, and the working tables that it needs."""

    select: str
    set_up: tuple[Operation, ...]
    working_tables: tuple[str, ...]


def staged_rows(plan: TablePlan, load_id: str, encoding: Encoding, written: Written) -> Incoming:
    definition = plan.layout.definition(encoding.format, loads.keys_with_column(plan, written))
    definition = replace(definition, table_type="external", bucket_by=(), bucket_count=0)
    fresh = sorted(loads.partitions_of_files(plan, load_id, written), key=lambda partition: sort_key(partition.values))
    table, root = plan.request.target.working("in"), plan.facts.root
    location = f"{root}/anchor" if definition.keys else f"{root}/loads/{load_id}"
    create = external_table(table, definition, location, {partition.values: partition.location for partition in fresh})
    read_back = CheckSamples(table, definition, tuple(written.samples))
    return Incoming(rewrite_sql.select_all(table, definition), (*create, read_back), ("in",))


def text_rows(plan: TablePlan, purpose: str, location: str, definition: Definition, chunks: Sequence[str]) -> Incoming:
    """The JDBC route's rows, in the working table of that `purpose`. Only the `chunks` that were reported count."""
    lines = plan.request.target.working(purpose)
    set_up, select = textrows.typed_rows(lines, location, plan.layout.columns, definition, chunks)
    return Incoming(select, tuple(statements(set_up)), (purpose, f"{purpose}f"))


@dataclass(frozen=True)
class Touched:
    """What Hive reports of a rewrite: the partitions to write, and the digests that they must then have.

    `rows_found` is what they hold now, and `folders` has the name that Hive gave each. In a preview `unforeseen` says
    that only the rows can tell which partitions there will be.
    """

    partitions: frozenset[Values]
    digests: Digests
    rows_found: Mapping[Values, int] = field(default_factory=dict)
    folders: Mapping[Values, str] = field(default_factory=dict)
    unforeseen: bool = False


@dataclass(frozen=True)
class Rewrite:
    """Has Hive write the files. `prepare`, `write` and `publication` follow each other, as Hive reports on each."""

    plan: TablePlan
    load_id: str
    encoding: Encoding
    written: Written
    incoming: Incoming
    edits: HiveEdits
    converts: bool = False

    @cached_property
    def definition(self) -> Definition:
        return self.plan.layout.definition(self.encoding.format, loads.keys_with_column(self.plan, self.written))

    @cached_property
    def whole(self) -> bool:
        """Files that Hive wrote lack a key's column, so if it must now stay in the table, all are written again."""
        old = self.plan.builds_on
        return old is None or self.converts or loads.keys_with_column(self.plan, self.written) != old.keys_with_column

    @property
    def output(self) -> Target:
        """A new load folder's table, the managed table to be, or a scratch table."""
        return self.plan.request.target.working("new" if self.whole and not self.definition.external else "out")

    @cached_property
    def combining(self) -> Combining:
        plan = self.plan
        in_source = {path for fields in {read.table.fields for read in plan.reads} for path in paths_of(fields)}
        sides = rewrite_sql.Sides(self.definition, self.incoming.select, self._base())
        return Combining(sides, plan.layout, only_paths(plan.layout.columns, in_source), self._read_again())

    def prepare(self) -> list[Operation]:
        """Makes the new rows, and the old ones in the new definition, readable."""
        operations, old, target = list(self.incoming.set_up), self.plan.builds_on, self.plan.request.target
        adding = find(self.plan.changes, AddColumns)
        if adding and (lacking := self._lacking_in_hive(adding)):
            operations.append(Statement(hiveql.add_columns(target, lacking)))
        if old and self._needs_base_table:
            operations += external_table(target.working("base"), self._old_definition, old.location, old.locations)
        return operations

    def write(self, touched: Touched) -> list[Operation]:
        if not self._writes(touched):
            return []
        definition, only_new = self.definition, self._takes_changes_only
        select = self.plan.mode.rows(self.combining, self._in_order(touched), only_new)
        if definition.external:
            create = hiveql.create_table(self.output, definition, self._folder)
        elif self.whole:
            commented = replace(self.edits, added_columns=()).carried_into(definition)
            create = hiveql.create_table(self.output, commented, None)
        else:
            scratch = replace(definition, table_type="managed", bucket_by=(), bucket_count=0)
            create = hiveql.create_table(self.output, scratch, None)
        expected = select if only_new else touched.digests
        return [
            Statement(create),
            Statement(rewrite_sql.insert(self.output, definition, select + self._order), starts_a_job=True),
            CheckDigests(self.output, definition, self.plan.layout.columns, expected),
        ]

    def publication(self, touched: Touched) -> Publication:
        plan, definition = self.plan, self.definition
        digests = dict(touched.digests)
        if self._writes(touched) and not definition.keys:
            digests.setdefault((), Digest())
        fresh = [
            Partition(values, self._location(touched, values), digest.rows, digest=digest)
            for values, digest in digests.items()
        ]
        load = loads.next_load(plan, self.load_id, self.encoding, self.written, fresh, touched.partitions)
        return Publication(
            plan.request.target,
            loads.next_ledger(plan, load),
            as_written(plan.changes, plan.published, load, {*touched.partitions, *digests}),
            fill=self._fill(touched),
            rows_found=touched.rows_found,
            shadow_is_filled=self.whole and not definition.external,
        )

    def working_tables(self, touched: Touched) -> list[str]:
        """Those that are left once it is published."""
        names = list(self.incoming.working_tables)
        if self._needs_base_table:
            names.append("base")
        if self._writes(touched) and self.output == self.plan.request.target.working("out"):
            names.append("out")
        return names

    @property
    def _order(self) -> str:
        is_a_union = isinstance(self.plan.mode, AddFiles) and self.plan.builds_on is not None
        return rewrite_sql.in_order(self.definition, self.plan.layout.sort_by, is_a_union)

    @property
    def _folder(self) -> str:
        return f"{self.plan.facts.root}/loads/{self.load_id}"

    @property
    def _old_definition(self) -> Definition:
        """Today's columns over the published files."""
        assert self.plan.builds_on
        return self.plan.layout.definition(self.definition.format, self.plan.builds_on.keys_with_column)

    @property
    def _needs_base_table(self) -> bool:
        """The published table will not do if it lacks a column, or has partitions that are not ours to rewrite."""
        old = self.plan.builds_on
        if not (old and self.definition.external and self.plan.mode.keeps_old_rows):
            return False
        return self._old_definition != old.definition or bool(self.edits.added_partitions)

    @property
    def _takes_changes_only(self) -> bool:
        return self.definition.table_type == "acid" and self.plan.mode.keeps_old_rows and not self.whole

    def _base(self) -> str | None:
        if not (self.plan.builds_on and self.plan.mode.keeps_old_rows):
            return None
        target = self.plan.request.target
        keys = zip(self._old_definition.key_names, self.definition.key_names, strict=True)
        items = [hiveql.names(column.name for column in self.definition.columns)]
        items += [f"{hiveql.quote(was)} AS {hiveql.quote(now)}" for was, now in keys]
        source = target.working("base") if self._needs_base_table else target
        return f"SELECT {', '.join(items)} FROM {hiveql.table_name(source)}"

    def _read_again(self) -> str:
        plan, old = self.plan, self.plan.builds_on
        if old is None:
            return ""
        if plan.changed == plan.units.keys():
            return "TRUE"
        partitions = [partition.values for partition in old.partitions if partition.unit in plan.changed]
        return f"({hiveql.in_partitions(self.definition.keys, partitions)})" if partitions else ""

    def _lacking_in_hive(self, adding: AddColumns) -> list[HiveColumn]:
        """A run that failed later on may have added some already."""
        there = {column.name for column in self.edits.added_columns}
        return [column for column in adding.columns if column.name not in there]

    def _writes(self, touched: Touched) -> bool:
        return self.whole or bool(touched.partitions) or touched.unforeseen

    def _in_order(self, touched: Touched) -> list[Values]:
        stand_in: list[Values] = [(None,) * len(self.definition.keys)] if touched.unforeseen else []
        return sorted(touched.partitions, key=sort_key) or stand_in

    def _location(self, touched: Touched, values: Values) -> str:
        if not self.definition.external:
            return ""
        return f"{self._folder}/{touched.folders[values]}" if values else self._folder

    def _fill(self, touched: Touched) -> tuple[Operation, ...]:
        """Hive owns a managed table's files, so it changes in place. Repeating a load gives the same rows."""
        definition, mode, target = self.definition, self.plan.mode, self.plan.request.target
        if definition.external or self.whole or not self._writes(touched):
            return ()
        if self._takes_changes_only and isinstance(mode, Merge):
            sql = rewrite_sql.merge_into(target, definition, self.output, mode.hive_keys(self.plan.layout))
        else:
            how = "INTO" if self._takes_changes_only else "OVERWRITE"
            sql = rewrite_sql.insert(target, definition, rewrite_sql.select_all(self.output, definition), how)
        columns = self.plan.layout.columns
        check = CheckDigests(target, definition, columns, touched.digests, has_others=True, published=True)
        return Statement(sql, starts_a_job=True), check
