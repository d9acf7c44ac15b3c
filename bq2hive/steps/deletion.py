"""The one way to remove files, and the search for those that bq2hive wrote and nothing reads any more."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from posixpath import dirname

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Bq2HiveError, Failed
from bq2hive.core.model.names import Target
from bq2hive.core.plan.finishing import MOVING
from bq2hive.core.stored.ledger import ID_PATTERN, Ledger
from bq2hive.steps.probe.probe import FOLDER as PROBE_FOLDER
from bq2hive.steps.publish.apply import RequireLease
from bq2hive.systems.cluster import Cluster, parse_listing, path_of, plain_path, uri_like
from bq2hive.systems.hive import Hive
from bq2hive.systems.storage import Store

_SCANS = 5


@dataclass(frozen=True)
class FilesInUse:
    """The folders that a table, a partition or a ledger points at. Whatever is in one, or around one, is in use."""

    folders: frozenset[str] = frozenset()

    @classmethod
    def at(cls, uris: Iterable[str]) -> FilesInUse:
        return cls(frozenset(plain_path(uri) for uri in uris if uri))

    def include(self, uri: str) -> bool:
        path = PurePosixPath(plain_path(uri))
        return str(path) in self._with_parents or not self.folders.isdisjoint(map(str, path.parents))

    @cached_property
    def _with_parents(self) -> set[str]:
        return {str(path) for folder in self.folders for path in (folder, *PurePosixPath(folder).parents)}


NEVER_PUBLISHED = FilesInUse()
"""For files that this very command made and never published, which no table can be reading."""


def files_in_use(hive: Hive, at_once: int, apart_from: Collection[Target] = ()) -> FilesInUse:
    """Asks about every table of every database, since anyone may have renamed a table or pointed one at a load."""
    placed = [hive.authoriser.place(target) for target in apart_from]
    places, seen = set[str](), {*placed, *(target.working(MOVING) for target in placed)}
    for _ in range(_SCANS):
        tables = [Target(name, table) for name in sorted(hive.databases()) for table in _tables_in(hive, name)]
        unseen = [table for table in tables if table not in seen]
        with ThreadPoolExecutor(at_once) as pool:
            found = dict(zip(unseen, pool.map(lambda table: _places_of(hive, table), unseen), strict=True))
        places.update(place for one in found.values() for place in one or ())
        seen.update(table for table, one in found.items() if one is not None)
        # A table that went while it was asked about may have been renamed, so the names are listed again.
        if not any(one is None and "bq2hive_" not in table.table for table, one in found.items()):
            return FilesInUse.at(places)
    raise Failed("Tables keep being renamed or dropped, so nothing was removed.", "Run again.", "hive_unavailable")


def _tables_in(hive: Hive, database: str) -> list[str]:
    try:
        return sorted(hive.tables(database))
    except Failed as error:
        if database in hive.databases():
            raise _cannot_tell(f"the database {database}", error) from None
        return []


def _places_of(hive: Hive, table: Target, attempts: int = 3) -> set[str] | None:
    """None if it is no longer there."""
    try:
        described = hive.describe(table)
        if not described.location:
            return set()  # a view
        places = {described.location}
        if described.keys:
            places |= hive.partition_locations(table, described.keys, hive.listed_partitions(table))
        ledger = Ledger.decode(table, hive.properties(table)) if described.external else None
        return places | _places_in(ledger)
    except (Bq2HiveError, ValueError) as error:
        if table.table not in _tables_in(hive, table.database):
            return None
        if attempts > 1:  # during a swap, the name is gone for a moment
            return _places_of(hive, table, attempts - 1)
        raise _cannot_tell(str(table), error) from None


def _places_in(ledger: Ledger | None) -> set[str]:
    return {place for load in (ledger.loads if ledger else ()) for place in load.locations.values()}


def _cannot_tell(what: str, error: Exception) -> Failed:
    cause = f"Nothing was removed, because it is not known which files {what} reads. {getattr(error, 'cause', error)}"
    return Failed(cause, "Mend it, or let the Hive user describe it.", getattr(error, "reason", "hive_rejected"))


@dataclass(frozen=True)
class Leftovers:
    """Sizes by URI. The load folders `of_other_metastores`, and those `read_by_others`, are never removed."""

    sizes: dict[str, int]
    of_other_metastores: tuple[str, ...] = ()
    read_by_others: tuple[str, ...] = ()


@dataclass(frozen=True)
class Files:
    """This site's files, on the cluster and in staging. Neither is connected to until it is needed."""

    site: Site
    hive: Hive
    cluster: Callable[[], Cluster]
    store: Callable[[], Store]

    def delete(
        self, candidates: Collection[str], in_use: FilesInUse, lease: RequireLease, roots: Collection[str] = ()
    ) -> None:
        """Takes URIs in this site's staging, probe and load folders, and refuses any other.

        `roots` are the folders of tables that are outside the warehouse.
        """
        staged, folders = list[str](), list[str]()
        for uri in candidates:
            if not in_use.include(uri):
                (folders if self._is_ours_on_the_cluster(uri, roots) else staged).append(uri)
        paths = [self._path_in_staging(uri) for uri in staged]
        if folders or paths:
            lease()
        if folders and self.site.reaches_the_master:
            self.cluster().remove(folders)
        else:
            for folder in folders:
                self.hive.execute(f"dfs -rm -r -f -skipTrash {_as_one_word(folder)}", just_before=lease)
        if paths:
            with ThreadPoolExecutor(min(16, len(paths))) as pool:
                list(pool.map(self.store().delete, paths))

    def move(self, moves: Mapping[str, str], lease: RequireLease) -> None:
        """Renames folders on the cluster."""
        lease()
        if self.site.reaches_the_master:
            return self.cluster().move(moves)
        for old, new in moves.items():
            for command in (f"-mkdir -p {_as_one_word(dirname(new))}", f"-mv {_as_one_word(old)} {_as_one_word(new)}"):
                self.hive.execute(f"dfs {command}", just_before=lease)
        return None

    def clear_away_empty_folders(self, roots: Collection[str], lease: RequireLease) -> None:
        """The anchors and the folders of loads, of tables that no longer point at them."""
        if not (roots and self.site.reaches_the_master):
            return
        folders = [f"{root}/{name}" for root in roots for name in ("anchor", "loads")]
        with suppress(Failed):  # they hold no row
            inside = self.cluster().listing([f"{root}/anchor/_*" for root in roots])
            by_path = {path_of(root): root for root in roots}
            markers = (
                uri_like(by_path[table], path) for path in inside if (table := dirname(dirname(path))) in by_path
            )
            ours = [uri for uri in markers if self._is_ours_on_the_cluster(uri, roots)]
            self.delete(ours, NEVER_PUBLISHED, lease, roots)
            self.cluster().remove_if_empty(folders)

    def require_movable(self, moves: Mapping[str, str]) -> None:
        for uri in () if self.site.reaches_the_master else (*moves, *moves.values()):
            _as_one_word(uri)

    def loads_on_the_cluster(self, ledgers: Mapping[Target, Ledger]) -> dict[Target, dict[str, int | None]]:
        """Everything in each table's load folders with its size, by URI."""
        roots = {load.root: target for target, ledger in ledgers.items() for load in ledger.loads}
        by_path = {path_of(root): root for root in roots}
        found: dict[Target, dict[str, int | None]] = {target: {} for target in ledgers}
        for path, size in self.listing([f"{root}/loads" for root in roots]).items():
            if (match := re.fullmatch(rf"(.*?)/loads/{ID_PATTERN}(/.*)?", path)) and match[1] in by_path:
                root = by_path[match[1]]
                found[roots[root]][uri_like(root, path)] = size
        return found

    def staged(self, resumable: Mapping[Target, str | None]) -> dict[Target, dict[str, int]]:
        """These tables' staged files with their sizes, but for those of a load that can be resumed."""
        found: dict[Target, dict[str, int]] = {target: {} for target in resumable}
        for path, size in self.store().sizes("").items() if not self.site.lacks_for_files() else ():
            match = re.match(rf"({ID_PATTERN})/(\w+)/(\w+)/(loads|anchor)/", path)
            if match and (target := Target(match[2], match[3])) in found and match[1] != resumable[target]:
                found[target][f"{self.store().uri}/{path}"] = size
        return found

    def _is_ours_on_the_cluster(self, uri: str, roots: Collection[str]) -> bool:
        warehouse = re.escape(str(self.site.warehouse))
        tables = "|".join([rf"{warehouse}/\w+/\w+", *(re.escape(root) for root in roots if uri.startswith(root))])
        ours = rf"(?s)(({tables})/loads|{warehouse}/{PROBE_FOLDER})/{ID_PATTERN}(/.+)?|({tables})/anchor/_{ID_PATTERN}"
        return bool(re.fullmatch(ours, uri)) and ".." not in uri.split("/")

    def _path_in_staging(self, uri: str) -> str:
        found = re.fullmatch(rf"{re.escape(self.store().uri)}/({ID_PATTERN}/.+)", uri)
        if not found or ".." in uri.split("/"):
            raise Failed(f"bq2hive will not remove {uri}, which is not its own.", reason="internal_error")
        return found[1]

    def listing(self, folders: Sequence[str]) -> dict[str, int | None]:
        if self.site.reaches_the_master:
            return self.cluster().listing(folders, "-R")
        # With no login on the master, only Hive's own dfs command reaches the files.
        try:
            rows = [row for folder in folders for row in self.hive.query(f"dfs -ls -R {_as_one_word(folder)}")]
        except Failed as error:
            if error.reason not in ("hive_rejected", "permission_denied"):
                raise
            remedy = "Add `ssh` to the site, so that the master can do it."
            raise Failed(f"This Hive does not list files. {error.cause}", remedy, error.reason) from None
        return parse_listing("\n".join(row[0] for row in rows))


def unused_loads(
    listing: Mapping[str, int | None], ledger: Ledger, in_use: FilesInUse, may_go: Callable[[str], bool | None]
) -> Leftovers:
    """The widest folders of one table's `listing` that nothing reads. Age plays no part.

    `may_go` takes a load's id. It gives None for one that is to be resumed, and False for one of another metastore.
    """
    in_ledger, sizes, foreign = FilesInUse.at(_places_in(ledger)), Counter[str](), set[str]()
    read_by_others = set[str]()

    def needed(uri: str) -> bool:
        return in_ledger.include(uri) or in_use.include(uri)

    for uri, size in listing.items():
        match = re.fullmatch(rf"(.*?/loads/({ID_PATTERN}))(/.*)?", uri)
        if match and size and in_use.include(uri) and not in_ledger.include(uri):
            read_by_others.add(match[1])
        if not match or needed(uri):
            continue
        parts = (match[3] or "").split("/")
        folders = (match[1] + "/".join(parts[:depth]) for depth in range(1, len(parts) + 1))
        if verdict := may_go(match[2]):
            sizes[next(folder for folder in folders if not needed(folder))] += size or 0
        elif verdict is not None:
            foreign.add(match[1])
    return Leftovers(dict(sizes), tuple(sorted(foreign)), tuple(sorted(read_by_others)))


def _as_one_word(uri: str) -> str:
    if not re.fullmatch(r"[\w:/.=@+%-]+", uri):
        raise Failed(f"Hive's dfs command cannot name {uri}.", "Add `ssh` and `warehouse` to the site.", "bad_option")
    return uri
