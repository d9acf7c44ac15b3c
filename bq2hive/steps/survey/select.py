"""Expands the manifest's entries into requests: patterns, date shards, targets and --table."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import date

from bq2hive.core.config.manifest import Entry, Manifest, matches
from bq2hive.core.config.userfiles import nearest
from bq2hive.core.errors import Bq2HiveError, Failed, Refused, UsageError
from bq2hive.core.model.names import MAX_TABLE, Target, distinct, plain_name
from bq2hive.core.model.schema import TableName
from bq2hive.core.plan.modes import mode_of
from bq2hive.core.plan.records import TableRequest
from bq2hive.core.sizes import counted
from bq2hive.steps.survey.catalog import Catalog
from bq2hive.systems.hive import Hive

log = logging.getLogger(__name__)
ListTables = Callable[[str, str], Iterable[str]]
UNFINISHED_DAY = re.compile(r"(intraday|fresh)_?$")


@dataclass(frozen=True)
class Selection:
    """The tables to work on, those that have failed already, and those that the manifest leaves out."""

    requests: list[TableRequest]
    failed: list[tuple[TableRequest, Bq2HiveError]]
    skipped: list[TableRequest]


def select(manifest: Manifest, project: str, list_tables: ListTables, wanted: Sequence[str] = ()) -> Selection:
    entries = [entry.over(manifest.defaults) for entry in manifest.tables]
    problems: list[tuple[TableRequest, Bq2HiveError]] = []
    claims: dict[TableName, list[Entry]] = defaultdict(list)
    listings = _listings({entry.name(project)[:2] for entry in entries if entry.is_pattern}, list_tables)
    for entry in entries:
        try:
            for name in _matching(entry, entry.name(project), listings):
                claims[name].append(entry)
        except Bq2HiveError as error:
            problems.append((_request(entry.name(project), entry), error))
            # What a misspelt skip was meant to hold back must not go.
            if entry.skip and len(listings.get(entry.name(project)[:2], ())) > 0:
                raise UsageError(f"{error.cause} It is a `skip` entry, so nothing was started.", error.remedy) from None
    requests = _named_apart(_folded({name: _most_specific(name, rivals, project) for name, rivals in claims.items()}))
    by_target: dict[Target, list[TableRequest]] = defaultdict(list)
    for request in requests:
        if not request.options.skip:
            by_target[request.target].append(request)
    for target, rivals in by_target.items():
        cause = f"{' and '.join(request.label for request in rivals[:5])} would both become {target}."
        problems += [
            (request, Refused(cause, "Give one a `target`.", "target_clash")) for request in rivals if len(rivals) > 1
        ]
    requests = [request for request in requests if request.options.skip or len(by_target[request.target]) == 1]
    is_wanted = _table_filter(wanted, [*requests, *(request for request, _ in problems)])
    return Selection(
        [request for request in requests if is_wanted(request) and not request.options.skip],
        [(request, error) for request, error in problems if is_wanted(request)],
        [request for request in requests if is_wanted(request) and request.options.skip],
    )


def with_published_tables(list_tables: ListTables, manifest: Manifest, hive: Hive, only_finished: bool) -> ListTables:
    """Adds the sources that Hive's ledgers name, and makes do with those alone if Google does not answer."""
    entries, catalog = [entry.over(manifest.defaults) for entry in manifest.tables], Catalog(hive)

    def listed(project: str, dataset: str) -> set[str]:
        databases = {database_of(entry, dataset) for entry in entries if entry.name(project).dataset == dataset}
        try:
            names, trouble = set(list_tables(project, dataset)), None
        except Failed as error:
            names, trouble = set(), error
        # The ledger of a table that is named for one in BigQuery would add nothing.
        known, some_left_out = set(map(_table_name, names)), False
        for ledger in (ledger for database in databases for ledger in catalog.ledgers(database, apart_from=known)):
            if (name := ledger.source.removeprefix(f"{project}.{dataset}.")) == ledger.source:
                continue
            if only_finished and not ledger.finished:
                some_left_out = True
            else:
                names |= {name[:-1] + day for day in ledger.current.units} if name.endswith("*") else {name}
        if trouble and (some_left_out or not names):
            raise trouble
        if trouble:
            log.info("Matching patterns against what is published. %s", trouble.cause)
        return names

    return listed


def database_of(entry: Entry, dataset: str) -> str:
    return (entry.target or "").rpartition(".")[0] or entry.database or plain_name(dataset, MAX_TABLE)


def shard_of(table: str) -> tuple[str, date] | None:
    """A date shard's prefix and day."""
    if found := re.fullmatch(r"(.*\D)((?:19|20|21)\d{6})", table):
        try:
            return found[1], date.fromisoformat(found[2])
        except ValueError:
            return None
    return None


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


def _request(
    name: TableName, entry: Entry, tables: Sequence[TableName] = (), notes: Sequence[str] = ()
) -> TableRequest:
    plain = name.table.removesuffix("*").rstrip("_") if tables else name.table
    target = Target(database_of(entry, name.dataset), (entry.target or "").rpartition(".")[2] or _table_name(plain))
    return TableRequest(name, target, entry, mode_of(entry), tuple(tables) or (name,), tuple(notes))


def _table_name(name: str) -> str:
    return plain_name(name, MAX_TABLE).replace("bq2hive_", "bq2hive0")


def _folded(winners: Mapping[TableName, Entry]) -> list[TableRequest]:
    requests: dict[TableName, TableRequest] = {}
    families: dict[TableName, list[tuple[TableName, date]]] = defaultdict(list)
    for name, entry in winners.items():
        shard = shard_of(name.table) if entry.is_pattern and entry.shards == "fold" and not entry.skip else None
        if shard is None:
            requests[name] = _request(name, entry)
            continue
        family = name._replace(table=f"{shard[0]}*")
        families[family].append((name, shard[1]))
        if requests.setdefault(family, _request(family, entry)).options is not entry:
            cause = f"The entries {requests[family].options.source} and {entry.source} both fold shards of {family}."
            raise UsageError(cause, "Keep one, and choose its days with `shards_from` and `shards_to`.")
    for family, shards in families.items():
        entry = requests[family].options
        first, last = entry.shards_from or date.min, entry.shards_to or date.max
        chosen = [name for name, day in shards if first <= day <= last]
        unfinished = UNFINISHED_DAY.search(family.table[:-1])
        note, skip = f"{counted(len(chosen), 'shard')} folded into one table.", False
        if unfinished and unfinished[1] not in entry.source:
            note, skip = f"{unfinished[1]} shards are left out; each day moves when its final shard exists", True
        elif not chosen:
            note, skip = "no shard is between `shards_from` and `shards_to`", True
        entry = entry.model_copy(update={"skip": True, "target": None}) if skip else entry
        requests[family] = _request(family, entry, chosen or [shards[0][0]], [note])
    return list(requests.values())


def _named_apart(requests: Sequence[TableRequest]) -> list[TableRequest]:
    """Where two tables of one dataset differ only in what mapping removes, the mapped name gets a suffix."""
    datasets = defaultdict(list)
    for request in requests:
        datasets[request.target].append(request.source[:2])

    def apart(request: TableRequest) -> TableRequest:
        table = request.target.table
        if request.options.target or table == request.source.table.lower():
            return request
        if datasets[request.target].count(request.source[:2]) > 1:
            table = distinct(table, request.source.table, MAX_TABLE)
        notes = request.notes if request.sharded else (*request.notes, f"The table is named {table} in Hive.")
        return replace(request, target=replace(request.target, table=table), notes=notes)

    return [apart(request) for request in requests]


def _table_filter(wanted: Sequence[str], requests: Sequence[TableRequest]) -> Callable[[TableRequest], bool]:
    def spellings(request: TableRequest) -> list[str]:
        project, dataset, table = request.source
        return [
            f"{dataset}.{table}",
            str(request.target),
            str(request.source),
            f"{project}:{dataset}.{table}",
            table,
            request.target.table,
        ]

    chosen: set[TableName] = set()
    for pattern in wanted:
        found = {
            request.source
            for request in requests
            if any(matches(pattern.lower(), name.lower()) for name in spellings(request))
        }
        exact = {request.source for request in requests if pattern in spellings(request)}
        if not found:
            raise UsageError(
                f"--table {pattern} matches no table.", nearest(pattern, [request.label for request in requests])
            )
        chosen |= exact or found
    return lambda request: not wanted or request.source in chosen
