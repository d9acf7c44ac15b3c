"""What the tables of one command share: connections, local state, the lease, the waves and the readers."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Self, TypeVar

from bq2hive.commands.progress import Progress
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.config.site import Site
from bq2hive.core.errors import Bq2HiveError, Failed, Refused, explained, interrupted
from bq2hive.core.model import rights
from bq2hive.core.model.names import Target, short_hash
from bq2hive.core.plan.choice import ProfileOf, hazards_to_expect
from bq2hive.core.plan.guard import Consent
from bq2hive.core.plan.hive_table import HiveTable
from bq2hive.core.plan.operations import Statement
from bq2hive.core.plan.records import TablePlan
from bq2hive.core.sql import hiveql
from bq2hive.core.stored.ledger import new_id, new_load_id
from bq2hive.core.stored.outcome import Outcome
from bq2hive.core.values.masking import Masking
from bq2hive.steps.deletion import NEVER_PUBLISHED, Files
from bq2hive.steps.extract.extract import ArrowEngine, Engine, Extractor
from bq2hive.steps.probe.probe import FOLDER as PROBE_FOLDER
from bq2hive.steps.probe.profiles import Profiles
from bq2hive.steps.probe.shared import SharedProfiles
from bq2hive.steps.publish.apply import RequireLease, apply
from bq2hive.steps.publish.lease import Lease
from bq2hive.steps.publish.publish import Publisher
from bq2hive.steps.survey.catalog import Catalog
from bq2hive.steps.survey.edits import Examiner
from bq2hive.steps.survey.plan import Planner
from bq2hive.steps.survey.select import Selection, select, with_published_tables
from bq2hive.steps.transfer.transfer import Waves
from bq2hive.systems.connections import Connections
from bq2hive.systems.once import once
from bq2hive.systems.retries import retried
from bq2hive.systems.shared_listing import SharedListing
from bq2hive.systems.state import State

Item = TypeVar("Item")
# Each table has a thread, in which it mostly waits for its turn at a reader, a wave or Hive.
TABLES_AT_ONCE = 500


class CommandResources:
    """Unless `writes`, nothing is changed anywhere, not even the local state."""

    def __init__(self, site: Site, writes: bool, progress: Progress | None = None) -> None:
        self.site, self.id, self.progress = site, new_id(), progress or Progress()
        self.systems = systems = Connections(site)
        self.state = State(site.state_dir, site.hive.address, writes)
        shared = SharedProfiles(site, lambda: systems.cluster, lambda: self.metastore_mark)
        self.profiles = Profiles(site, systems.hive, systems.hive_for_rows, self.state, shared)
        self.lease = Lease(systems.hive_for_lease, self.id, site.tuning.lease_seconds)
        self.files = Files(site, systems.hive, lambda: systems.cluster, lambda: systems.store)
        listing = SharedListing(lambda: systems.cluster)
        self.examiner = Examiner(systems.hive, listing if site.reaches_the_master else lambda folders: None)
        self.writes, self._interrupted = writes, threading.Event()
        self._scratch_folders: list[str] = []
        systems.hive.new_scratch_folder = self._new_scratch_folder
        self._notes: dict[str, list[str]] = {}
        self.planned_reads = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for name in ("profiles", "extractor", "engine", "waves"):
            if name in vars(self):
                getattr(self, name).close()
        with suppress(Failed):
            self.files.delete(self._scratch_folders, NEVER_PUBLISHED, lambda: None)
        self.lease.release()
        self.systems.close()
        self.state.close()

    def _new_scratch_folder(self) -> str | None:
        """It is removed when the command ends."""
        if not (self.site.warehouse and self.site.reaches_the_master):
            return None
        self._scratch_folders.append(folder := f"{self.site.warehouse}/{PROBE_FOLDER}/{new_id()}")
        return folder

    @once
    def waves(self) -> Waves:
        def delete(uris: Collection[str], lease: RequireLease) -> None:
            self.files.delete(uris, NEVER_PUBLISHED, lease)

        return Waves(self.site, self.systems.cluster, self.systems.store, delete, lambda: self.systems.run_bytes)

    @once
    def engine(self) -> Engine:
        if self.site.engine == "spark":
            from bq2hive.steps.extract.spark_engine import SparkEngine

            return SparkEngine(self.site, self.systems.spark, self.systems.read_api, self.planned_reads)
        return ArrowEngine(self.systems)

    @once
    def extractor(self) -> Extractor:
        return Extractor(self.systems.bigquery, self.engine, self.site.tuning)

    @once
    def metastore_mark(self) -> str:
        """The same through every server of one metastore, where Hive names that. Otherwise, for one address."""
        hive = self.systems.hive
        uris = hive.setting("hive.metastore.uris") or ""
        if uris and not re.search(r"//(localhost|127\.)", uris):
            return short_hash(",".join(sorted(uris.split(","))))
        return short_hash(repr((self.site.hive.address, uris, hive.setting("javax.jdo.option.ConnectionURL"))))

    def new_load_id(self) -> str:
        return new_load_id(self.metastore_mark)

    def select(self, manifest: Manifest, tables: Sequence[str], also_published: bool = False) -> Selection:
        """With `also_published`, patterns match what the ledgers name too, and need no answer from Google."""

        def list_tables(project: str, dataset: str) -> Collection[str]:
            return self.systems.bigquery.list_tables(project, dataset)

        project = self.site.bigquery.project
        if not also_published:
            # The source of a finished table may be gone. Only then are the ledgers worth reading.
            with suppress(Failed):
                selection = select(manifest, project, list_tables, tables)
                if all(error.reason != "not_found" for _, error in selection.failed):
                    return selection
        lister = with_published_tables(list_tables, manifest, self.systems.hive, only_finished=not also_published)
        return select(manifest, project, lister, tables)

    def snapshot_ms(self, manifest: Manifest) -> int:
        """Google's time, by a job that runs where the data is."""
        bigquery, project = self.systems.bigquery, self.site.bigquery.project
        return bigquery.now_ms(bigquery.location(entry.name(project)[:2] for entry in manifest.tables))

    def take_lease(self, targets: Sequence[Target]) -> dict[Target, Bq2HiveError]:
        """Returns the targets that are leased elsewhere, or that this user may not lease."""
        not_leased: dict[Target, Bq2HiveError] = {}
        for target, errors in self.try_to_lease(targets).items():
            denied = errors[0].reason == "permission_denied"
            not_leased[target] = self.with_advice(errors, [target], all_tried=False) if denied else errors[0]
        return not_leased

    def try_to_lease(self, targets: Collection[Target]) -> dict[Target, list[Bq2HiveError]]:
        """Creates the targets' databases first."""
        hive, errors = self.systems.hive, dict[Target, Bq2HiveError]()
        # A marker among the working tables has a later run drop the scratch tables of one that died.
        wanted, existing = {*targets, *map(self.scratch, targets)}, hive.databases()
        for database, sql in self.new_databases(targets, existing).items():
            try:
                retried(self.site.tuning, partial(apply, [Statement(sql)], hive, self.lease.require))
            except Failed as error:
                if error.reason != "permission_denied":
                    raise
                errors |= {target: error for target in wanted if target.database == database}
        errors |= self.lease.take(wanted - errors.keys())
        found = {target: [errors[one] for one in (target, self.scratch(target)) if one in errors] for target in targets}
        return {target: own for target, own in found.items() if own}

    def new_databases(self, targets: Collection[Target], existing: Collection[str]) -> dict[str, str]:
        """The statement for each that the targets need. Working tables keep their files in the warehouse."""
        wanted: dict[str, str | None] = {}
        for target in map(self.systems.hive.authoriser.place, sorted(targets)):
            wanted.setdefault(target.database, None)
            if target.work_database:
                wanted[target.work_database] = self.site.warehouse and f"{self.site.warehouse}/{target.work_database}"
        return {name: hiveql.create_database(name, folder) for name, folder in wanted.items() if name not in existing}

    def scratch(self, target: Target) -> Target:
        """The lease's marker among the target's working tables. The names of scratch tables start like it."""
        return Target(self.systems.hive.authoriser.place(target).working("").database, self.lease.name)

    def with_advice(
        self, denials: Sequence[Bq2HiveError], targets: Collection[Target], all_tried: bool = True
    ) -> Failed:
        hive = self.systems.hive
        placed = [hive.authoriser.place(target) for target in targets]
        return rights.advice(denials, hive.authoriser, hive.user, placed, self.site.warehouse, all_tried)

    def leased_tables(self, outcomes: Mapping[Target, Outcome], force: bool = False) -> dict[Target, HiveTable]:
        """For a command that works on what is published. Unless it only looks, half-done work is finished first.

        A table that cannot be had is left out, and its outcome says why.
        """
        known, tables = self.systems.hive.databases(), {}
        elsewhere = self.take_lease([one for one in outcomes if one.database in known]) if self.writes else {}
        catalog = Catalog(self.systems.hive)

        def look_up(target: Target) -> None:
            try:
                if target in elsewhere:
                    raise elsewhere[target]
                tables[target] = (
                    self.finish_interrupted(target, catalog, force) if self.writes else catalog.look_up(target)
                )
            except (Refused, Failed) as error:
                outcomes[target].fail(error)

        with ThreadPoolExecutor(self.site.hive.connections) as pool:
            list(pool.map(look_up, outcomes))
        return {target: tables[target] for target in outcomes if target in tables}

    def lease_on(self, target: Target) -> RequireLease:
        return partial(self.lease.require, target)

    def publisher(self, target: Target, consent: Consent | None = None) -> Publisher:
        hive, notes = self.systems.hive, self._notes.setdefault(str(target), [])
        return Publisher(
            hive, self.examiner, hive.authoriser.place(target), self.lease_on(target), consent or Consent(), notes=notes
        )

    def add_notes(self, outcome: Outcome) -> None:
        """Those of every publisher that the table has had."""
        outcome.notes = list(dict.fromkeys([*outcome.notes, *self._notes.get(outcome.target, ())]))

    def finish_interrupted(self, target: Target, catalog: Catalog, force: bool = False) -> HiveTable:
        """The catalog's list of tables serves the first attempt. Any other lists them again."""
        publisher, lists = self.publisher(target, Consent(force=force)), [catalog.tables]

        def attempt() -> HiveTable:
            return publisher.finish_interrupted(lists.pop() if lists else None)

        return retried(self.site.tuning, attempt)

    def planner(self, snapshot_ms: int | None, force: bool = False, leased: bool = False) -> Planner:
        """For `leased` tables, whatever an earlier run left half done is finished first."""
        catalog = Catalog(self.systems.hive)
        look_up = partial(self.finish_interrupted, catalog=catalog, force=force) if leased else catalog.look_up
        # What is not known yet of nested values is found out before such a table is read.
        known = partial(self.profiles.known, needed=())
        bigquery, readers = (lambda: self.systems.bigquery), (lambda: self.profiles.readers)
        return Planner(self.site, bigquery, catalog, look_up, known, readers, snapshot_ms, force)

    def masking(self, plan: TablePlan) -> Masking | None:
        layout = plan.layout
        return Masking(layout.masks, (layout.has_hashes and self.site.mask_key()) or b"") if layout.masks else None

    def profile_of(self, plan: TablePlan) -> ProfileOf:
        needed = hazards_to_expect(plan)
        if not self.writes:
            return self.profiles.known_or_assumed(plan.route, needed)
        return self.profiles.probing(plan.route, self.scratch(plan.request.target), lambda: self.waves, needed)

    @contextmanager
    def stage(self, outcome: Outcome, name: str) -> Iterator[None]:
        self.stop_if_interrupted()
        self.progress.stage(outcome, name)
        started = outcome.stages.get(name, (time.time(),))[0]
        try:
            yield
        finally:
            outcome.stages[name] = (started, time.time())

    def advance(self, outcome: Outcome, rows: int, size: int) -> None:
        self.stop_if_interrupted()
        self.progress.advanced(outcome, rows, size)

    def stop_if_interrupted(self) -> None:
        if self._interrupted.is_set():
            raise interrupted()

    def for_each(
        self,
        work: Sequence[tuple[Outcome, Item]],
        action: Callable[[Outcome, Item], None],
        command: str,
        quietly: bool = False,
    ) -> None:
        """One table's failure never stops the others. `quietly`, the progress does not count the table again."""

        def guarded(outcome: Outcome, item: Item) -> None:
            try:
                action(outcome, item)
            except Exception as error:
                outcome.fail(explained(error))
            self.add_notes(outcome)
            if self.writes:
                self.state.record(self.id, command, [outcome])
            if not quietly:
                self.progress.finished(outcome)

        with ThreadPoolExecutor(min(TABLES_AT_ONCE, len(work) or 1), "table") as pool:
            try:
                list(pool.map(lambda pair: guarded(*pair), work))
            except BaseException:
                self._interrupted.set()
                self.systems.interrupt()
                raise
