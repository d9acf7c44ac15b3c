"""Has Hive write the table's files: for the JDBC route, appends, merges, buckets, managed tables and difficult ORC.

Whatever Hive writes is compared, by digest, with what it was given, before anyone can see it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from bq2hive.core import hiveql, loads, rewrite_sql, switching
from bq2hive.core.digest import Digest
from bq2hive.core.encodings import Encoding
from bq2hive.core.errors import Failed, Refused
from bq2hive.core.layout import Definition
from bq2hive.core.ledger import Load, Partition
from bq2hive.core.names import Target
from bq2hive.core.partitions import Values, describe, sort_key
from bq2hive.core.records import TablePlan, Written
from bq2hive.core.rewrite_sql import Rewrite
from bq2hive.steps import check
from bq2hive.steps.catalog import Existing
from bq2hive.steps.preflight import duplicate_keys
from bq2hive.steps.publish import Publisher
from bq2hive.systems.hive import Mode

Digests = Mapping[Values, Digest]


def staged_rows(plan: TablePlan, load_id: str, encoding: Encoding, written: Written) -> tuple[Load, list[str], str]:
    """A table over files that Hive is to rewrite: its record, its statements, and a SELECT of its rows."""
    alone = replace(plan, action="create", ledger=None, kept=frozenset())
    load = loads.load_of_files(alone, load_id, encoding, written)
    definition = plan.layout.definition(encoding.format, loads.kept_keys(plan, written))
    load = replace(load, definition=replace(definition, table_type="external", bucket_by=(), bucket_count=0))
    table = plan.job.target.working("in")
    return load, switching.external_table(table, load), rewrite_sql.select_all(table, load.definition)


def _plan_rewrite(plan: TablePlan, definition: Definition, incoming: str) -> tuple[list[str], Rewrite]:
    """The statements that make the old rows readable in the new definition, and the SQL step itself."""
    options, old, target = plan.job.options, plan.builds_on, plan.job.target
    statements, base = [], None
    if old:
        before, source = plan.layout.definition(definition.format, old.kept_keys), target
        added = before.columns[len(old.definition.columns) :]
        if definition.table_type != "external":
            statements = [hiveql.add_columns(target, added)] * bool(added)
        elif before != old.definition and options.mode != "overwrite":
            source = target.working("base")
            statements = switching.external_table(source, replace(old, definition=before))
        keys = zip(before.key_names, definition.key_names, strict=True)
        items = [hiveql.names(column.name for column in definition.columns)]
        items += [f"{hiveql.quote(was)} AS {hiveql.quote(now)}" for was, now in keys]
        base = f"SELECT {', '.join(items)} FROM {hiveql.table_name(source)}"
    merge_keys = tuple(plan.layout.column(name, "keys").name for name in options.keys)
    latest_by = options.latest_by and plan.layout.column(options.latest_by, "latest_by").name
    read_again = _read_again(plan, old, definition) if latest_by and old and not options.watermark else None
    return statements, Rewrite(definition, incoming, base, options.mode, merge_keys, latest_by, read_again)


def _read_again(plan: TablePlan, old: Load, definition: Definition) -> str | None:
    if plan.changed == plan.units.keys():
        return "TRUE"
    partitions = [partition.values for partition in old.partitions if partition.unit in plan.changed]
    return f"({hiveql.in_partitions(definition.keys, partitions)})" if partitions else None


def _output_table(plan: TablePlan, definition: Definition, load_id: str, whole: bool) -> tuple[Target, str]:
    """Where Hive writes, and its CREATE: a new load folder, the managed table to be, or a scratch table."""
    target = plan.job.target
    if definition.table_type == "external":
        return target.working("out"), hiveql.create_table(
            target.working("out"), definition, f"{plan.root}/loads/{load_id}"
        )
    if whole:
        return target.working("new"), hiveql.create_table(target.working("new"), definition, None)
    scratch = replace(definition, table_type="managed", bucket_by=(), bucket_count=0)
    return target.working("out"), hiveql.create_table(target.working("out"), scratch, None)


@dataclass
class Rewriter:
    plan: TablePlan
    existing: Existing
    publisher: Publisher
    encoding: Encoding
    written: Written

    def publish(self, incoming: str, load_id: str) -> Load:
        plan, old = self.plan, self.plan.builds_on
        kept_keys = loads.kept_keys(plan, self.written)
        definition = plan.layout.definition(self.encoding.format, kept_keys)
        preparation, rewrite = _plan_rewrite(plan, definition, incoming)
        self.publisher.run(preparation)
        # Files that Hive wrote lack the key's column, so if it must now stay in the table, all are written again.
        whole = old is None or kept_keys != old.kept_keys
        touched, expected = self._expected(rewrite, whole)
        output, create = _output_table(plan, definition, load_id, whole)
        only_changes = rewrite.takes_changes_only and not whole
        fresh = []
        if whole or self._to_write(touched):
            self.publisher.run([create])
            select = rewrite.result(self._to_write(touched), only_new=only_changes)
            self.publisher.run_job(rewrite_sql.insert(output, definition, select))
            folders = self._check_output(output, definition, select if only_changes else expected)
            folder = f"{plan.root}/loads/{load_id}" if definition.table_type == "external" else ""
            rows = {values: expected[values].rows for values in expected} or ({} if definition.keys else {(): 0})
            fresh = [Partition(v, f"{folder}/{folders[v]}".rstrip("/") if folder else "", n) for v, n in rows.items()]
        load = loads.next_load(plan, load_id, self.encoding, self.written, fresh, touched)
        ledger = loads.next_ledger(plan, load)
        if definition.table_type == "external":
            self.publisher.publish(self.existing, ledger, plan.full, lambda shadow: None)
        elif whole:
            self.publisher.swap_in(self.existing, ledger)
        else:
            self._apply(rewrite, output, touched, expected, load)
            self.publisher.run([hiveql.set_properties(plan.job.target, ledger.to_properties())])
        return load

    def _to_write(self, touched: set[Values]) -> list[Values]:
        return sorted(touched, key=sort_key)

    def _check_output(self, output: Target, definition: Definition, wanted: Digests | str) -> Mapping[Values, str]:
        """Compares it with digests, or with those of a SELECT. Returns the folder that Hive gave each partition."""
        wanted = self._digests(f"({wanted}) changes", definition) if isinstance(wanted, str) else wanted
        self._require_equal(wanted, self._digests(hiveql.table_name(output), definition), definition)
        return check.listed_partitions(self.publisher.hive, output) if definition.keys else {(): ""}

    def _expected(self, rewrite: Rewrite, whole: bool) -> tuple[set[Values], Digests]:
        """The partitions to write, and the digests that they must then have."""
        plan, definition, source = self.plan, rewrite.definition, self.written.digests
        before = {
            partition.values: partition.rows for partition in (plan.builds_on.partitions if plan.builds_on else ())
        }
        touched = {*source, *(before if whole else ())}
        if not (plan.builds_on is None or definition.keys or rewrite.mode != "overwrite" or not plan.changed):
            touched.add(())
        if rewrite.mode == "merge" and source:
            for example in self.publisher.hive.query(rewrite.duplicate_key(), Mode.ROW_BY_ROW, job=True):
                raise duplicate_keys(plan, example)
            if rewrite.base and not {key.source for key in plan.layout.keys} <= set(rewrite.merge_keys):
                matched = self.publisher.hive.query(rewrite.partitions_matched(), Mode.ROW_BY_ROW, job=True)
                touched |= set(map(check.key_values, matched))
        if not touched or rewrite.result(touched) == rewrite.incoming:
            return touched, source
        self._require_equal(source, self._digests(f"({rewrite.incoming}) incoming", definition), definition)
        expected = self._digests(f"({rewrite.result(touched)}) combined", definition)
        if rewrite.mode == "append" and not whole:
            expected = {values: digest for values, digest in expected.items() if digest.rows != before.get(values)}
            touched = set(expected)
        return touched, expected

    def _apply(self, rewrite: Rewrite, output: Target, touched: set[Values], expected: Digests, load: Load) -> None:
        """Hive owns this table's files, so it changes in place. Repeating a load gives the same rows."""
        target, definition, old = self.plan.job.target, rewrite.definition, self.plan.builds_on
        assert old
        self.publisher.still_ours()
        if self._to_write(touched):
            self.publisher.run_job(rewrite.apply_in_place(target, output))
        gone = [values for values in old.locations if values not in load.locations]
        self.publisher.run(hiveql.drop_partitions(target, definition.key_names, gone))
        if touched:
            self._check_applied(definition, touched, expected)

    def _check_applied(self, definition: Definition, touched: set[Values], expected: Digests) -> None:
        changed = f"{hiveql.table_name(self.plan.job.target)} WHERE {hiveql.in_partitions(definition.keys, touched)}"
        if check.differing(expected, self._digests(changed, definition)):
            cause = "After Hive applied the checked rows, the table does not hold what it should."
            raise Failed(cause, "If nothing else writes to it, reload it with --force.", "digest_mismatch")

    def _digests(self, source: str, definition: Definition) -> Digests:
        return check.hive_digests(self.publisher.hive, source, definition.key_names, self.plan.layout.columns)

    def _require_equal(self, expected: Digests, found: Digests, definition: Definition) -> None:
        if differing := check.differing(expected, found):
            where = f" in {describe(definition.key_names, differing[0])}" if definition.keys else ""
            counts = (digests.get(differing[0], Digest()).rows for digests in (found, expected))
            cause = "What Hive made of the rows{} is not what it was given ({:,} rows from {:,}).".format(
                where, *counts
            )
            raise Refused(
                cause, "Try the other `format`, or keep unusual columns as text with `types`.", "digest_mismatch"
            )
