"""`import`: exported files become a partitioned table, through the same planner, writer, checks and publisher."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any

from bq2hive.commands.admission import Admission, add_preview
from bq2hive.commands.migrate import Migration
from bq2hive.commands.outcomes import described
from bq2hive.commands.progress import Progress
from bq2hive.commands.resources import CommandResources
from bq2hive.commands.rights import Need, missing_rights
from bq2hive.core.config.manifest import Entry, PartitionBy
from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import nearest
from bq2hive.core.errors import Failed, Refused, UsageError
from bq2hive.core.model import drift
from bq2hive.core.model.names import MAX_COLUMN, Target, plain_name, short_hash
from bq2hive.core.model.schema import SHARD_DATE, Field, Partitioning, SourceTable, imported_source, paths_of
from bq2hive.core.model.types import columns_from, walk_columns
from bq2hive.core.plan.modes import AddFiles
from bq2hive.core.plan.planning import plan_table
from bq2hive.core.plan.records import TablePlan, TableRequest, Written
from bq2hive.core.plan.units import Read, SourceUnit
from bq2hive.core.stored.ledger import Load
from bq2hive.core.stored.outcome import Outcome, Result
from bq2hive.steps.extract import exports
from bq2hive.steps.extract.exports import Export
from bq2hive.steps.extract.extract import Extraction, sinks_to
from bq2hive.steps.extract.write import Writer
from bq2hive.systems.pools import map_all
from bq2hive.systems.retries import retried
from bq2hive.systems.storage import Bucket

MAX_FILES = 20_000
_REBUILD = "rebuild the table from the files that are there now with --force"
_DAY_COLUMN = "Give --day-column a column of dates or times."
_REMEDIES = {
    **dict.fromkeys(("not_ours", "other_source"), "Choose another --target, or drop that table first."),
    **dict.fromkeys(("read_back_mismatch", "digest_mismatch"), "Try the other --format, or --as-text for the column."),
    "too_many_partitions": _DAY_COLUMN,
    "bad_option": "Check --day-column and --as-text.",
    "no_columns": "Leave these files out with a narrower pattern.",
}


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
    with CommandResources(
        site.model_copy(update={"engine": "arrow"}), writes=not dry_run, progress=progress
    ) as resources:

        def attempt() -> None:
            bucket = Bucket(site, resources.systems.login, f"gs://{found[1]}", site.google.paying_project)
            plan, files = _plan(resources, request, bucket, found[2])
            admitted = Admission(resources).admit(plan)
            vars(outcome).update(vars(described(plan)), source=request.uri)
            if plan.changes and dry_run:
                add_preview(resources, outcome, admitted)
            elif plan.changes:
                if lacking := missing_rights(resources, [Need.of(plan)]):
                    raise lacking[request.target]
                Migration(resources, admitted, outcome, read_rows=partial(_read, resources, bucket, plan, files)).run()

        def lease_and_attempt(*_: object) -> None:
            if not dry_run and (elsewhere := resources.take_lease([request.target])):
                raise elsewhere[request.target]
            try:
                retried(site.tuning, attempt)
            except Refused as error:
                raise Refused(error.cause, _own_remedy(error), error.reason, error.examples) from None

        resources.progress.planned([outcome])
        resources.for_each([(outcome, request)], lease_and_attempt, "import")
    return Result([outcome])


def _own_remedy(error: Refused) -> str:
    """The planner speaks of a manifest's keys, and `import` has no manifest."""
    if error.columns_as_text:
        return f"Add `{shlex.join(word for path in error.columns_as_text for word in ('--as-text', path))}`."
    if not re.search(r"`(target|types|format|partition_by|missing|exclude|columns)\b", error.remedy):
        return error.remedy
    return _REMEDIES.get(error.reason, f"Choose another --target, or {_REBUILD}.")


def _plan(
    resources: CommandResources, request: Import, bucket: Bucket, pattern: str
) -> tuple[TablePlan, dict[str, Export]]:
    """Each file is a unit. A file that has since been deleted keeps its rows."""
    files = {short_hash(export.path, 12): export for export in exports.list_exports(bucket, pattern)}
    planner = resources.planner(None, request.force, leased=resources.writes)
    in_hive, source = planner.look_up(request.target), imported_source(request.target.table)
    old = in_hive.ledger.current if in_hive.ledger and not request.force else None
    known = old.units if old else {}
    if not files and not old:
        raise Failed(f"There are no files at {request.uri}.", "Check the path.", "not_found")
    if len({*files, *known}) > MAX_FILES:
        raise Refused(
            f"One table takes at most {MAX_FILES:,} files.", "Import into one table for each year.", "too_many_files"
        )
    new = {key: export for key, export in files.items() if key not in known}
    by_path = request.day_column is None and _days_are_in_paths(new.values(), old)
    if not in_hive.ledger or in_hive.ledger.source == str(source):
        _require_same_days(request, old)
        _require_each_row_once(bucket, files, old, by_path)
    with ThreadPoolExecutor(16) as pool:
        schemas = dict(zip(new, pool.map(partial(exports.fields_of, bucket, by_path), new.values()), strict=True))

    def table(fields: tuple[Field, ...], day: date | None) -> SourceTable:
        name = source._replace(table=f"{day:%Y%m%d}") if day else source
        return SourceTable(name, fields, partitioning=Partitioning(SHARD_DATE, "day") if by_path else None)

    tables = {key: table(schemas[key], export.day if by_path else None) for key, export in new.items()}
    shapes = sorted(tables.values(), key=lambda one: one.name) or [table(old.fields if old else (), None)]
    units = {key: SourceUnit(key, shapes[0], None, 0, unit.fingerprint) for key, unit in known.items()}
    units |= {key: SourceUnit(key, tables[key], None, one.bytes, one.fingerprint(by_path)) for key, one in new.items()}
    options: dict[str, Any] = {"source": "gs.import", "format": request.format}
    options["types"] = dict.fromkeys([*_kept_as_text(old), *request.as_text], "string")
    _require_columns(request.as_text, {*(one.fields for one in shapes), old.fields if old else ()})
    if request.day_column:
        options["partition_by"] = [_day_key(request.day_column, shapes[-1])]
    wanted = TableRequest(source, request.target, Entry.model_validate(options), AddFiles(), (source,))
    return plan_table(planner.facts(wanted, shapes, units, in_hive)), new


def _days_are_in_paths(new: Collection[Export], old: Load | None) -> bool:
    """Files with no day at all make an unpartitioned table."""
    by_path = bool(old.partitioning) if old else any(export.day for export in new)
    if by_path and (undated := next((export for export in new if not export.day), None)):
        remedy = "Leave it out with a narrower pattern, or name a column with --day-column."
        raise Refused(f"There is no day in the path {undated.path}, as there is in others.", remedy, "bad_file")
    return by_path


def _require_same_days(request: Import, old: Load | None) -> None:
    by_column = bool(old and old.keys and not old.partitioning)
    if old and by_column != bool(request.day_column):
        was = f"the column {old.keys[0].source}" if by_column else "their paths" if old.keys else "nowhere"
        remedy = f"{'Repeat' if by_column else 'Leave out'} --day-column, or {_REBUILD}."
        raise Refused(f"The files so far took their day from {was}.", remedy, "needs_force")


def _require_each_row_once(bucket: Bucket, files: Mapping[str, Export], old: Load | None, by_path: bool) -> None:
    known = old.units if old else {}
    imported, first_of = {unit.fingerprint for unit in known.values()}, dict[str, Export]()
    for key, file in files.items():
        if key in known and str(known[key].fingerprint).split()[0] != file.checksum:
            remedy = (
                f"Put the old one back, or {_REBUILD}. Under another name, its rows would be added to the old one's."
            )
            raise Refused(f"{file.path} has changed since it was imported.", remedy, "needs_force")
        if key in known:
            continue
        fingerprint = file.fingerprint(by_path)
        twin = first_of.setdefault(fingerprint, file)
        if (fingerprint in imported or twin is not file) and any(exports.batches_of(bucket, by_path, file)):
            original = "a file that has been imported" if fingerprint in imported else twin.path
            cause = f"{file.path} is a copy of {original}, so its rows would be doubled."
            reason = "needs_force" if fingerprint in imported else "bad_file"
            raise Refused(cause, "Remove one of them, or leave it out with a narrower pattern.", reason)


def _kept_as_text(old: Load | None) -> list[str]:
    """So that --as-text need not be repeated."""
    columns = walk_columns(columns_from(old.hive_columns, old.fields) if old else ())
    return [path for path, column in columns if column.as_text and not column.repeated]


def _require_columns(as_text: Sequence[str], schemas: Collection[Sequence[Field]]) -> None:
    known = sorted({path for fields in schemas for path in paths_of(fields)})
    for path in as_text:
        if path.lower() not in known:
            raise Refused(f"--as-text names {path}, which the files do not have.", nearest(path, known), "bad_option")


def _day_key(name: str, table: SourceTable) -> PartitionBy:
    field = table.field(name)
    if field is None:
        raise Refused(f"The files have no column {name}.", nearest(name, [f.name for f in table.fields]), "bad_option")
    if field.type in ("TIMESTAMP", "DATETIME"):
        return PartitionBy.model_validate(
            {"name": f"{plain_name(name, MAX_COLUMN - 30)}_day", "from": name, "unit": "day"}
        )
    if field.type not in ("DATE", "STRING", "INT64", "BOOL") or field.repeated:
        cause = f"--day-column names {name}, which is {drift.type_name(field)}."
        raise Refused(cause, _DAY_COLUMN, "bad_option")
    return PartitionBy(name=name)


def _read(
    resources: CommandResources, bucket: Bucket, plan: TablePlan, files: Mapping[str, Export], extraction: Extraction
) -> Written:
    """Files of one day and one schema share a writer, so that many small exports make few files."""
    groups: dict[object, dict[str, Read]] = defaultdict(dict)
    for read in plan.reads:
        groups[read.shard_date, read.table.fields] |= {unit.id: read for unit in read.units}
    workers, by_path = resources.site.tuning.workers, bool(plan.table.partitioning)

    def write(group: Mapping[str, Read]) -> Written:
        read = next(iter(group.values()))
        constants = {SHARD_DATE: read.shard_date.date()} if read.shard_date else {}
        columns = drift.as_in_shard(extraction.spec.columns, read.table.fields)
        spec = replace(extraction.spec, columns=columns, constants=constants)
        writer = Writer(spec, sinks_to(resources.systems, extraction.output), extraction.on_rows)

        def consume(keys: Sequence[str]) -> None:
            writer.consume(batch for key in keys for batch in exports.batches_of(bucket, by_path, files[key]))

        shares = min(workers, len(group))
        map_all(readers, consume, [list(group)[start::shares] for start in range(shares)])
        return replace(writer.finish(), readers=dict.fromkeys(group, "file"))

    with ThreadPoolExecutor(2 * workers) as readers, ThreadPoolExecutor(2 * workers) as writers:
        return Written.total(map_all(writers, write, groups.values()))
