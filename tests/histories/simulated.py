"""A world with no servers. The planner, the guard, the publisher and the search for leftovers are the product's own.

Reading rows, and the SQL that combines them, are done here in Python. `real.py` covers those.
"""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count

from bq2hive.core.config.manifest import Entry
from bq2hive.core.config.site import Site
from bq2hive.core.errors import Refused
from bq2hive.core.model.definition import HiveColumn
from bq2hive.core.model.names import Target
from bq2hive.core.model.schema import PARTITION_TIME, SHARD_DATE, Field, Partitioning, SourceTable, TableName
from bq2hive.core.plan import explain, exposure, finishing, guard, publishing, rework, switching
from bq2hive.core.plan.changes import MaskInHive, RemoveEarlierLoads, UpdateLedger, find
from bq2hive.core.plan.hive_table import HiveEdits
from bq2hive.core.plan.modes import mode_of
from bq2hive.core.plan.operations import drop_working_tables
from bq2hive.core.plan.planning import plan_table
from bq2hive.core.plan.records import StagedFile, TableFacts, TableRequest, Written
from bq2hive.core.plan.rework import Rework
from bq2hive.core.plan.units import SourceUnit
from bq2hive.core.sql.googlesql import REST
from bq2hive.core.stored.ledger import Finish, new_load_id
from bq2hive.core.values.encodings import ENCODINGS
from bq2hive.core.values.partitions import folder_name
from bq2hive.steps.deletion import files_in_use, unused_loads
from bq2hive.steps.publish.publish import Publisher
from bq2hive.steps.publish.rework import carry_out
from bq2hive.steps.survey.edits import Examiner
from bq2hive.systems.cluster import path_of

from histories.memory_hive import Killed, MemoryHive, digest_of, folder_of
from personal_data import hashed

TARGET, ROOT = Target("db", "t"), "mem:///warehouse/db/t"
SITE = Site.model_validate(
    {"bigquery": {"project": "p"}, "hive": {"host": "h"}, "master": {"local": True}, "transfer": "sftp"}
    | {"warehouse": "mem:///warehouse"}
)


class SimulatedWorld:
    def __init__(self):
        self.hive, self._clock, self._contents, self._modified = MemoryHive(), count(1), {}, {}
        self._examiner = Examiner(
            self.hive, lambda folders: {path_of(k): v for k, v in self.hive.listing(folders).items()}
        )

    @property
    def table(self):
        return self.hive.by_name["t"]

    def load(self, source):
        """A partition's time changes only with its rows, and a shard's with its columns too."""
        self.source, self._rows = source, defaultdict(list)
        for row in source.rows:
            buffered = source.kind == "ingestion" and row in source.buffered
            self._rows[REST if buffered else source.unit(row).replace("-", "")].append(row)
        for day in source.empty_shards if source.kind == "shards" else ():
            self._rows.setdefault(day.replace("-", ""), [])
        columns = dict(source.columns) if source.kind == "shards" else {}
        contents = {key: (rows, columns) for key, rows in self._rows.items()}
        self._modified |= {key: next(self._clock) for key in contents if self._contents.get(key) != contents[key]}
        self._contents = contents

    def run(self, options, force, kill):
        return self._killable(kill, lambda: self._run(options, force))

    def erase(self, options, number, kill):
        return self._killable(kill, lambda: self._erase(number))

    def finish(self, options, kill):
        return self._killable(kill, self._finish)

    def stored_rows(self):
        return [row for folder in self.hive.files for row in self.hive.rows_in(folder)]

    def _killable(self, kill, command):
        self.hive.statements_left = kill
        try:
            return command(), None
        except Killed:
            return "killed", None
        except Refused as refusal:
            return "skipped" if getattr(refusal, "complete", False) else "refused", refusal.reason
        finally:
            self.hive.statements_left = None

    def rollback(self):
        publisher = self._publisher(guard.Consent())
        table = publisher.finish_interrupted()
        try:
            publisher.roll_back(publishing.publication_of_previous(TARGET, table, False), table)
        except Refused as refusal:
            return "refused", refusal.reason
        return "published", None

    def release(self):
        publisher = self._publisher(guard.Consent())
        ledger = publisher.finish_interrupted().ledger
        publisher.apply(switching.record(TARGET, replace(ledger, paused=False)))

    def cleanup(self):
        ledger = self._publisher(guard.Consent()).finish_interrupted().ledger
        if not ledger.finished:
            self._remove_unused(ledger)

    def _remove_unused(self, ledger):
        listing = self.hive.listing([f"{ROOT}/loads"])
        self.hive.remove(*unused_loads(listing, ledger, files_in_use(self.hive, 1), lambda load: True).sizes)

    def _purge(self):
        publisher = self._publisher(guard.Consent())
        ledger = replace(publisher.finish_interrupted().ledger, previous=None)
        publisher.apply(switching.record(TARGET, ledger))
        self._remove_unused(ledger)
        publisher.apply(switching.record(TARGET, replace(ledger, purge_due=())))

    def _rework(self, table, new, partitions, change):
        """`change` gives a row as it must become, or None."""
        if dropped := table.dropped_partitions:
            raise explain.dropped_in_hive(TARGET, table.ledger.current, dropped)
        rows = {
            values: list(filter(None, map(change, self.hive.rows_in(self.table.folders[values]))))
            for values in partitions
        }
        self.hive.next_rows = {values: inside for values, inside in rows.items() if inside or not values}
        new = replace(new, current=replace(new.current, id=new_load_id("0" * 8)))
        work = Rework(TARGET, table.ledger.current, new, frozenset(partitions), "SELECT NEXT_ROWS")
        carry_out(work, table, self._publisher(guard.Consent()))

    def _erase(self, number):
        table = self._publisher(guard.Consent()).finish_interrupted()
        old, folders = table.ledger.current, self.table.folders
        holders = {v for v, folder in folders.items() if any(row["id"] == number for row in self.hive.rows_in(folder))}
        if holders or table.dropped_partitions:
            new = replace(table.ledger.with_purge_due(), current=rework.with_other_rows(old))
            partitions = holders if old.definition.external else table.partitions
            self._rework(table, new, partitions, lambda row: row if row["id"] != number else None)
        self._purge()
        return "erased"

    def _finish(self):
        publisher = self._publisher(guard.Consent())
        ledger = publisher.finish_interrupted().ledger
        if ledger.finished and ledger.finished.complete:
            return "finished"
        ledger, load = replace(ledger, finished=Finish(0, "")), ledger.current
        if load.definition.external:
            if self.exists():
                publisher.apply(finishing.step_aside(TARGET, ledger))
            moving = self.hive.by_name[TARGET.working(finishing.MOVING).table]
            ledger = finishing.in_one_folder(
                ledger, {values: folder_of(moving, values) for values in moving.partitions}
            )
            for old, new in finishing.moves_left(load, ledger.current, self.hive.files).items():
                self.hive.execute(f"MOVE `db`.`t` {old} {new}")
            publisher.apply(finishing.come_back(TARGET, ledger))
        self._purge()
        publisher.apply(switching.record(TARGET, finishing.as_a_small_record(ledger)))
        return "finished"

    def exists(self):
        return "t" in self.hive.by_name

    def rows(self, *more):
        rows = (row for folder in self.table.folders.values() for row in self.hive.rows_in(folder))
        return [tuple(row.get(name) for name in ("id", "ver", "d", *more)) for row in rows]

    def definition(self):
        return [column.name for column in self.table.columns], self.table.properties["comment"]

    def insert(self, row):
        table = self.table
        if table.keys:
            values = _key_values(table.keys[0], row.d)
            table.partitions.setdefault(values, f"{table.location}/{folder_of(table, values)}")
        folder = table.folders[_key_values(table.keys[0], row.d) if table.keys else ()]
        self.hive.files.setdefault(folder, {})[f"000000_0_copy_{row.id}"] = [row._asdict()]

    def drop_partition(self, day):
        if self.table.keys:
            value = _key_values(self.table.keys[0], day)[0]
            self.hive.execute(f"ALTER TABLE `db`.`t` DROP IF EXISTS PARTITION (`key`='{value}')")

    def add_column(self, name):
        self.table.columns += (HiveColumn(name, "int"),)

    def comment(self, text):
        self.table.properties["comment"] = text

    def purges(self):
        return self.table.properties.get("external.table.purge") == "true"

    def start_purging(self):
        self.table.properties["external.table.purge"] = "true"

    def stop_purging(self):
        self.table.properties["external.table.purge"] = "false"

    def _publisher(self, consent):
        return Publisher(self.hive, self._examiner, TARGET, lambda: None, consent)

    def _run(self, options, force):
        table = self._publisher(guard.Consent(force=force)).finish_interrupted()
        facts = self._facts(Entry(source="ds.t", **options), table, force)
        plan, consent = plan_table(facts), guard.consent_of(facts)
        if not plan.changes:
            return "unchanged"
        edits = self._examiner.edits(TARGET, table, plan.changes, force, thorough=False)
        guard.require_no_loss(plan.changes, _with(guard.hive_only_rows(facts), edits), consent)
        exposure.require_no_wider(plan)
        if masking := find(plan.changes, MaskInHive):
            new = replace(
                table.ledger.with_purge_due(), current=rework.with_masks(plan.published, masking.masks, "key")
            )
            self._rework(table, new, table.partitions, lambda row: _masked(row, masking.masks))
            return self._run(options, force)
        if find(plan.changes, UpdateLedger):
            self._load(plan, options, edits)
        if find(plan.changes, RemoveEarlierLoads):
            self._purge()
        return "published"

    def _load(self, plan, options, edits):
        facts, table, force, consent = plan.facts, plan.facts.hive, plan.facts.force, guard.consent_of(plan.facts)
        fresh, written = self._read(plan)
        rows = _with(guard.hive_only_rows(facts, written), edits)
        guard.require_no_loss(plan.changes, rows, consent)
        publisher, load_id = self._publisher(consent), new_load_id("0" * 8)
        stays = plan.published.definition.format if plan.published and not force else "parquet"
        file_format = (
            "orc" if options.get("table_type") == "acid" else options.get("format", "auto").replace("auto", stays)
        )
        if plan.needs_hive_to_write:
            incoming = publishing.Incoming("SELECT", (), ())
            rewrite = publishing.Rewrite(plan, load_id, ENCODINGS[f"{file_format}-by-hive"], written, incoming, edits)
            publisher.apply(rewrite.prepare())
            touched = self._touched(rewrite, fresh)
            publisher.apply(
                replace(one, expected=touched.digests) if hasattr(one, "expected") else one
                for one in rewrite.write(touched)
            )
            publisher.publish(rewrite.publication(touched), table, rows)
            publisher.apply(drop_working_tables(TARGET, rewrite.working_tables(touched)))
            return
        for values, inside in (fresh or ({(): []} if plan.full and not plan.layout.keys else {})).items():
            folder = f"{ROOT}/loads/{load_id}/{folder_name([key.name for key in plan.layout.keys], values)}".rstrip("/")
            self.hive.files[folder] = {"part": inside}
            written.files.append(StagedFile(f"{folder}/part", values, len(inside), len(inside) + 1, "", "", ()))
        encoding = ENCODINGS["orc" if file_format == "orc" else "parquet-int96"]
        publisher.publish(publishing.publication_of_files(plan, load_id, encoding, written, False), table, rows)

    def _facts(self, entry, table, force):
        source, sharded = self.source, self.source.kind == "shards"
        fields = tuple(Field.from_api({"name": name, "type": kind}) for name, kind in source.schema.items())
        column = {"column": "d", "ingestion": PARTITION_TIME, "shards": SHARD_DATE}[source.kind]
        name = TableName("p", "ds", "t_*" if sharded else "t")
        whole = SourceTable(name, fields, partitioning=Partitioning(column, source.period.lower()))
        units = {}
        for key, rows in sorted(self._rows.items()):
            part = replace(whole, name=name._replace(table=f"t_{key}")) if sharded else whole
            streaming = not source.buffered.isdisjoint(rows)
            counted = None if streaming and sharded else len(rows)
            units[key] = SourceUnit(key, part, counted, 1, None if streaming else str(self._modified[key]))
        tables = [unit.table for unit in units.values()] if sharded else [whole]
        request = TableRequest(name, TARGET, entry, mode_of(entry), (name,))
        return TableFacts(request, tables, units, table, SITE, ROOT, snapshot_ms=1, force=force, mask_key="key")

    def _read(self, plan):
        fresh, written = defaultdict(list), Written()
        names = [column.name for column in plan.layout.columns]
        for read in plan.reads:
            lowest = int(next(iter(re.findall(r"`ver` >= (-?\d+)", read.condition)), 0))
            rows = [(unit.id, row) for unit in read.units for row in self._rows[unit.id] if row.ver >= lowest]
            rows = [(unit, row) for unit, row in rows if not plan.request.options.where or row.id > 2]
            for unit, row in rows:
                key = plan.layout.keys[0] if plan.layout.keys else None
                values = () if not key else (None,) if unit == REST and key.source != "d" else _key_values(key, row.d)
                fresh[values].append(
                    _masked({name: self.source.values(row).get(name) for name in names}, plan.layout.masks)
                )
                written.highest = max(written.highest or 0, row.ver)
            written.rows += len(rows)
            written.unit_rows |= {read.units[0].id: len(rows)} if len(read.units) == 1 else {}
        return dict(fresh), written

    def _touched(self, rewrite, fresh):
        """What `steps/publish/rewrite.py` asks Hive."""
        plan, base = rewrite.plan, {}
        if rewrite.combining.sides.base:
            folders = self.hive.by_name[re.search(r"`db`.`(\w+)`", rewrite.combining.sides.base)[1]].folders
            base = {values: self.hive.rows_in(folder) for values, folder in folders.items()}
        result = {values: list(rows) for values, rows in fresh.items()}
        if plan.changed and not plan.layout.keys and plan.mode.name == "overwrite":
            result.setdefault((), [])
        for values, old in base.items():
            if plan.mode.name == "merge":
                read = {row["id"] for rows in fresh.values() for row in rows}
                if values in fresh or any(row["id"] in read for row in old):
                    result[values] = [row for row in old if row["id"] not in read] + fresh.get(values, [])
            elif values in fresh:
                compared = [column.name for column in rewrite.combining.compared]
                there = Counter(tuple(map(row.get, compared)) for row in old)
                new = [row for row in fresh[values] if not there[tuple(map(row.get, compared))]]
                result[values] = old + new
                if not new:
                    del result[values]
        self.hive.next_rows = {values: rows for values, rows in result.items() if rows or not values}
        names = rewrite.definition.key_names
        return publishing.Touched(
            frozenset(result),
            {values: digest_of(rows) for values, rows in result.items() if rows},
            {values: len(base[values]) for values in result if values in base},
            {values: folder_name(names, values) for values in result},
        )


def _masked(row, masks):
    return row | {name: row.get(name) and hashed(row[name]) if rule == "hash" else None for name, rule in masks.items()}


def _with(rows, edits: HiveEdits):
    return rows and replace(rows, edits=edits)


def _key_values(key, day):
    return (day if key.type == "date" else day[:7],)
