"""`import`: exported files become a partitioned table, through the same planner, writer, checks and publisher."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any

from bq2hive.core import drift
from bq2hive.core.choice import NeedsReload, choose
from bq2hive.core.errors import Failed, Refused, UsageError
from bq2hive.core.ledger import Load
from bq2hive.core.manifest import Entry, PartitionBy
from bq2hive.core.names import MAX_COLUMN, Target, plain_name, short_hash
from bq2hive.core.outcome import Outcome, Result
from bq2hive.core.planning import Situation, decide
from bq2hive.core.records import Job, TablePlan, Written
from bq2hive.core.schema import SHARD_DATE, Field, Partitioning, SourceTable, TableName
from bq2hive.core.site import Site
from bq2hive.core.sizes import counted
from bq2hive.core.units import Read, SourceUnit
from bq2hive.core.userfiles import nearest
from bq2hive.runner.migrate import Migration
from bq2hive.runner.progress import Progress
from bq2hive.runner.running import record_published
from bq2hive.runner.session import Session, described
from bq2hive.runner.staging import Staging
from bq2hive.steps import exports, preview
from bq2hive.steps.exports import Export
from bq2hive.steps.extract import Extraction, make_sink, map_all
from bq2hive.steps.plan import Planned
from bq2hive.steps.write import Writer
from bq2hive.systems.retries import retried
from bq2hive.systems.storage import Bucket

MAX_FILES = 20_000


@dataclass(frozen=True)
class Import:
    uri: str
    target: Target
    day_column: str | None = None
    format: str = "auto"
    as_text: Sequence[str] = ()
    force: bool = False


def import_files(request: Import, site: Site, dry_run: bool, progress: Progress | None = None) -> Result:
    found = re.fullmatch(r"gs://([a-z0-9][\w.-]+)/?(.*?)/*", request.uri)
    if not found:
        raise UsageError(f"`{request.uri}` should look like gs://bucket/folder.")
    outcome = Outcome(request.uri, str(request.target))
    with Session(site.model_copy(update={"engine": "arrow"}), writes=not dry_run, progress=progress) as session:

        def attempt() -> None:
            bucket = Bucket(site, session.systems.login, f"gs://{found[1]}")
            planned, files = _plan(session, request, bucket, found[2], dry_run)
            plan = planned.plan
            vars(outcome).update(vars(described(plan.job, planned)), source=request.uri)
            outcome.why = f"{counted(len(plan.changed), 'new file')}" if outcome.status == "planned" else outcome.why
            if outcome.status == "planned" and dry_run:
                outcome.ddl = preview.statements(
                    session.systems.hive, planned, choose(plan, session.profile_of(plan), {})
                )
            elif outcome.status == "planned":
                staging = Staging(session, plan, outcome, partial(_read, session, bucket, plan, files))
                try:
                    record_published(session, outcome, planned, Migration(session, planned, outcome, staging).run())
                except NeedsReload as error:
                    raise Refused(f"The table must be rebuilt: {error.cause}.", "Use --force.", "needs_force") from None

        def hold_and_attempt(*_: object) -> None:
            if not dry_run and (held := session.hold([request.target])):
                raise held[request.target]
            retried(site.tuning, attempt)

        session.progress.planned([outcome])
        session.for_each([(outcome, request)], hold_and_attempt, "import")
    return Result([outcome])


def _plan(
    session: Session, request: Import, bucket: Bucket, pattern: str, dry_run: bool
) -> tuple[Planned, dict[str, Export]]:
    """Each file is a unit. A file that has since been deleted keeps its rows."""
    files = {short_hash(export.path, 12): export for export in exports.list_exports(bucket, pattern)}
    planner = session.planner(None, settling=not dry_run)
    existing = planner.look_up(request.target)
    old = existing.ledger.current if existing.ledger and not request.force else None
    known = old.units if old else {}
    if not files and not old:
        raise Failed(f"There are no files at {request.uri}.", "Check the path.", "not_found")
    if len({*files, *known}) > MAX_FILES:
        raise Refused(
            f"One table takes at most {MAX_FILES:,} files.", "Import into one table for each year.", "too_many_files"
        )
    new, by_path = {key: export for key, export in files.items() if key not in known}, request.day_column is None
    source = imported_source(request.target)
    if old and existing.ledger and existing.ledger.source == str(source):
        _require_each_row_once(bucket, files, old, by_path)
    with ThreadPoolExecutor(16) as pool:
        schemas = dict(zip(new, pool.map(partial(exports.fields_of, bucket), new.values()), strict=True))

    def table(fields: tuple[Field, ...], day: date | None) -> SourceTable:
        name = source._replace(table=f"{day:%Y%m%d}") if day else source
        return SourceTable(name, fields, partitioning=Partitioning(SHARD_DATE, "day") if by_path else None)

    tables = {key: table(schemas[key], export.day if by_path else None) for key, export in new.items()}
    shapes = sorted(tables.values(), key=lambda one: one.name) or [table(old.fields if old else (), None)]
    units = {key: SourceUnit(key, shapes[0], unit.rows or None, 0, unit.fingerprint) for key, unit in known.items()}
    units |= {
        key: SourceUnit(key, tables[key], None, export.bytes, export.fingerprint(by_path))
        for key, export in new.items()
    }
    settings: dict[str, Any] = {
        "source": "gs.import",
        "mode": "add",
        "format": request.format,
        "types": dict.fromkeys(request.as_text, "string"),
        "partition_by": None if by_path else [_day_key(str(request.day_column), shapes[-1])],
    }
    # The mode `add` is import's own: unlike `append`, it never takes equal rows for the same row.
    job = Job(source, request.target, Entry.model_construct(**settings), (source,))
    situation = Situation(
        job, shapes, units, existing.ledger, existing.exists, planner.root_of(request.target), None, None
    )
    # Only a forced import may rebuild, since the files of earlier days may be gone.
    ledger = existing.ledger and replace(existing.ledger, current=replace(existing.ledger.current, has_history=True))
    plan = decide(replace(situation, ledger=ledger), session.site, session.profiles.known(), request.force)
    days = {(export.day.isoformat(),) for export in new.values()} if by_path else None
    joins_old_rows = bool(old and new) and (days is None or not days.isdisjoint(old.locations if old else ()))
    notes = ["The new files' rows are added to those that their days already have."] * joins_old_rows
    if existing.ledger and request.force and (gone := existing.ledger.current.units.keys() - files.keys()):
        notes.append(
            f"The rebuilt table will lack the rows of {counted(len(gone), 'file')} that {request.uri} no longer has."
        )
    plan = replace(plan, ledger=existing.ledger, joins_old_rows=joins_old_rows, notes=(*plan.notes, *notes))
    return Planned(plan, existing), new


def imported_source(target: Target) -> TableName:
    """A table may be fed from a new folder each day, so its identity is only that it is imported."""
    return TableName("gs", "import", target.table)


def _require_each_row_once(bucket: Bucket, files: Mapping[str, Export], old: Load, by_path: bool) -> None:
    rebuild = "rebuild the table from the files that are there now with --force"
    if by_path != bool(old.partitioning):
        was = "their paths" if old.partitioning else f"the column {old.keys[0].source}"
        remedy = f"{'Leave out' if old.partitioning else 'Repeat'} --day-column, or {rebuild}."
        raise Refused(f"The files so far took their day from {was}.", remedy, "needs_force")
    imported = {unit.fingerprint for unit in old.units.values()}
    for key, file in files.items():
        if key in old.units and str(old.units[key].fingerprint).split()[0] != file.checksum:
            remedy = (
                f"Put the old one back, or {rebuild}. Under another name, its rows would be added to the old one's."
            )
            raise Refused(f"{file.path} has changed since it was imported.", remedy, "needs_force")
        if key not in old.units and file.fingerprint(by_path) in imported and any(exports.batches_of(bucket, file)):
            cause = f"{file.path} is a copy of a file that has been imported, so its rows would be doubled."
            raise Refused(cause, f"Leave it out with a narrower pattern, or {rebuild}.", "needs_force")


def _day_key(name: str, table: SourceTable) -> PartitionBy:
    field = table.field(name)
    if field is None:
        raise Refused(f"The files have no column {name}.", nearest(name, [f.name for f in table.fields]), "bad_option")
    if field.type in ("TIMESTAMP", "DATETIME"):
        return PartitionBy.model_validate(
            {"name": f"{plain_name(name, MAX_COLUMN - 30)}_day", "from": name, "unit": "day"}
        )
    return PartitionBy(name=name)


def _read(
    session: Session, bucket: Bucket, plan: TablePlan, files: Mapping[str, Export], extraction: Extraction
) -> Written:
    """Files of one day and one schema share a writer, so that many small exports make few files."""
    groups: dict[object, dict[str, Read]] = defaultdict(dict)
    for read in plan.reads:
        groups[read.shard_date, read.table.fields] |= {unit.id: read for unit in read.units}
    workers = session.site.tuning.workers

    def write(group: Mapping[str, Read]) -> Written:
        read = next(iter(group.values()))
        constants = {SHARD_DATE: read.shard_date.date()} if read.shard_date else {}
        columns = drift.as_in_shard(extraction.spec.columns, read.table.fields)
        spec = replace(extraction.spec, columns=columns, constants=constants)
        writer = Writer(spec, make_sink(session.systems, extraction.output), extraction.on_rows)

        def consume(keys: Sequence[str]) -> None:
            writer.consume(batch for key in keys for batch in exports.batches_of(bucket, files[key]))

        shares = min(workers, len(group))
        map_all(readers, consume, [list(group)[start::shares] for start in range(shares)])
        return replace(writer.finish(), readers=dict.fromkeys(group, "file"))

    with ThreadPoolExecutor(2 * workers) as readers, ThreadPoolExecutor(2 * workers) as writers:
        return Written.total(map_all(writers, write, groups.values()))
