"""Expands the manifest's entries into jobs: patterns, date shards, targets and --table."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import date

from bq2hive.core.errors import Bq2HiveError, Failed, Refused, UsageError
from bq2hive.core.manifest import Entry, Manifest, matches
from bq2hive.core.names import MAX_TABLE, Target, distinct, plain_name
from bq2hive.core.outcome import Outcome
from bq2hive.core.records import Job
from bq2hive.core.schema import TableName
from bq2hive.core.sizes import counted
from bq2hive.core.userfiles import nearest

ListTables = Callable[[str, str], Iterable[str]]
UNFINISHED_DAY = re.compile(r"(intraday|fresh)_?$")


@dataclass
class Selection:
    """`settled` are the tables that are skipped, or that have failed already."""

    jobs: list[Job] = field(default_factory=list)
    settled: list[Outcome] = field(default_factory=list)


def select(manifest: Manifest, project: str, list_tables: ListTables, wanted: Sequence[str] = ()) -> Selection:
    entries = [entry.over(manifest.defaults) for entry in manifest.tables]
    problems: list[tuple[Job, Bq2HiveError]] = []
    claims: dict[TableName, list[Entry]] = defaultdict(list)
    listings = _listings({entry.name(project)[:2] for entry in entries if entry.is_pattern}, list_tables)
    for entry in entries:
        try:
            for name in _matching(entry, entry.name(project), listings):
                claims[name].append(entry)
        except Bq2HiveError as error:
            problems.append((_job(entry.name(project), entry), error))
            # What a misspelt skip was meant to hold back must not go.
            if entry.skip and len(listings.get(entry.name(project)[:2], ())) > 0:
                raise UsageError(f"{error.cause} It is a `skip` entry, so nothing was started.", error.remedy) from None
    jobs = _named_apart(_folded({name: _most_specific(name, rivals, project) for name, rivals in claims.items()}))
    by_target: dict[Target, list[Job]] = defaultdict(list)
    for job in jobs:
        by_target[job.target] += [job] * (not job.options.skip)
    for target, rivals in by_target.items():
        cause = f"{' and '.join(job.label for job in rivals[:5])} would both become {target}."
        problems += [(job, Refused(cause, "Give one a `target`.", "target_clash")) for job in rivals if len(rivals) > 1]
    jobs = [job for job in jobs if job.options.skip or len(by_target[job.target]) == 1]
    is_wanted = _table_filter(wanted, [*jobs, *(job for job, _ in problems)])
    return Selection(
        [job for job in jobs if is_wanted(job) and not job.options.skip],
        [outcome_for(job).fail(error) for job, error in problems if is_wanted(job)]
        + [_skipped(job) for job in jobs if is_wanted(job) and job.options.skip],
    )


def outcome_for(job: Job) -> Outcome:
    return Outcome(job.label, str(job.target))


def shard_of(table: str) -> tuple[str, date] | None:
    """A date shard's prefix and day."""
    if found := re.fullmatch(r"(.*\D)((?:19|20|21)\d{6})", table):
        try:
            return found[1], date.fromisoformat(found[2])
        except ValueError:
            return None
    return None


def _skipped(job: Job) -> Outcome:
    return replace(outcome_for(job), status="skipped", why=job.notes[0] if job.notes else "`skip: true`")


def _listings(datasets: set[tuple[str, str]], list_tables: ListTables) -> dict[tuple[str, str], Sequence[str]]:
    def listed(dataset: tuple[str, str]) -> Sequence[str]:
        try:
            return sorted(list_tables(*dataset))
        except Failed as error:
            if error.reason != "not_found":
                raise
            return ()

    with ThreadPoolExecutor(16) as pool:
        return dict(zip(datasets, pool.map(listed, datasets), strict=True))


def _matching(entry: Entry, name: TableName, listings: Mapping[tuple[str, str], Sequence[str]]) -> list[TableName]:
    tables = listings.get(name[:2])
    if not entry.is_pattern and not (entry.skip and tables):
        return [name]
    if found := [name._replace(table=table) for table in tables or () if matches(name.table, table)]:
        return found
    remedy = nearest(name.table, tables) if tables else "Check the dataset's name and project."
    raise Failed(f"{entry.source} matches no table in BigQuery.", remedy, "not_found")


def _most_specific(name: TableName, rivals: Sequence[Entry], project: str) -> Entry:
    best = max(entry.specificity(project) for entry in rivals)
    first, *others = (entry for entry in rivals if entry.specificity(project) == best)
    for other in others:
        if other.model_copy(update={"source": first.source}).model_dump() != first.model_dump():
            cause = f"The entries {first.source} and {other.source} match {name} equally well and say different things."
            raise UsageError(cause, "Remove one, or give that table one entry of its own.")
    return first


def _job(name: TableName, entry: Entry, tables: Sequence[TableName] = (), notes: Sequence[str] = ()) -> Job:
    database, _, table = (entry.target or "").rpartition(".")
    plain = name.table.removesuffix("*").rstrip("_") if tables else name.table
    target = Target(database or entry.database or plain_name(name.dataset, MAX_TABLE), table or _table_name(plain))
    return Job(name, target, entry, tuple(tables) or (name,), tuple(notes))


def _table_name(name: str) -> str:
    return plain_name(name, MAX_TABLE).replace("bq2hive_", "bq2hive0")


def _folded(winners: Mapping[TableName, Entry]) -> list[Job]:
    jobs: dict[TableName, Job] = {}
    families: dict[TableName, list[tuple[TableName, date]]] = defaultdict(list)
    for name, entry in winners.items():
        shard = shard_of(name.table) if entry.is_pattern and entry.shards == "fold" and not entry.skip else None
        if shard is None:
            jobs[name] = _job(name, entry)
            continue
        family = name._replace(table=f"{shard[0]}*")
        families[family].append((name, shard[1]))
        if jobs.setdefault(family, _job(family, entry)).options is not entry:
            cause = f"The entries {jobs[family].options.source} and {entry.source} both fold shards of {family}."
            raise UsageError(cause, "Keep one, and choose its days with `shards_from` and `shards_to`.")
    for family, shards in families.items():
        entry = jobs[family].options
        first, last = entry.shards_from or date.min, entry.shards_to or date.max
        chosen = [name for name, day in shards if first <= day <= last]
        unfinished = UNFINISHED_DAY.search(family.table[:-1])
        notes = [f"{counted(len(chosen), 'shard')} folded into one table."]
        if unfinished and unfinished[1] not in entry.source:
            notes = [f"{unfinished[1]} shards are left out; each day moves when its final shard exists"]
        elif not chosen:
            notes = ["no shard is between `shards_from` and `shards_to`"]
        skip = not notes[0].endswith(".")
        entry = entry.model_copy(update={"skip": True, "target": None}) if skip else entry
        jobs[family] = _job(family, entry, chosen or [shards[0][0]], notes)
    return list(jobs.values())


def _named_apart(jobs: Sequence[Job]) -> list[Job]:
    """Where two tables of one dataset differ only in what mapping removes, the mapped name gets a suffix."""
    datasets = defaultdict(list)
    for job in jobs:
        datasets[job.target].append(job.source[:2])

    def apart(job: Job) -> Job:
        table = job.target.table
        if job.options.target or table == job.source.table.lower():
            return job
        if datasets[job.target].count(job.source[:2]) > 1:
            table = distinct(table, job.source.table, MAX_TABLE)
        notes = job.notes if job.sharded else (*job.notes, f"The table is named {table} in Hive.")
        return replace(job, target=job.target._replace(table=table), notes=notes)

    return [apart(job) for job in jobs]


def _table_filter(wanted: Sequence[str], jobs: Sequence[Job]) -> Callable[[Job], bool]:
    def spellings(job: Job) -> list[str]:
        project, dataset, table = job.source
        return [
            f"{dataset}.{table}",
            str(job.target),
            str(job.source),
            f"{project}:{dataset}.{table}",
            table,
            job.target.table,
        ]

    chosen: set[TableName] = set()
    for pattern in wanted:
        found = {job.source for job in jobs if any(matches(pattern.lower(), name.lower()) for name in spellings(job))}
        exact = {job.source for job in jobs if pattern in spellings(job)}
        if not found:
            raise UsageError(f"--table {pattern} matches no table.", nearest(pattern, [job.label for job in jobs]))
        chosen |= exact or found
    return lambda job: not wanted or job.source in chosen
