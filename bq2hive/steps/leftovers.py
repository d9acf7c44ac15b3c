"""Finds files that bq2hive wrote and that nothing refers to any more. Age plays no part."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from bq2hive.core.errors import Failed, Refused
from bq2hive.core.ledger import ID_PATTERN, Ledger
from bq2hive.core.names import Target
from bq2hive.systems.cluster import parse_listing, path_of, uri_like
from bq2hive.systems.connections import Connections


@dataclass(frozen=True)
class Leftover:
    """Folders and their sizes, by URI. `objects` are the paths in staging, and empty for the warehouse."""

    sizes: dict[str, int]
    objects: list[str] = field(default_factory=list)


def find(
    systems: Connections, ledgers: Mapping[Target, Ledger | None], resumable: Mapping[Target, str | None]
) -> dict[Target, list[Leftover]]:
    """A table with no ledger keeps its files: it may have been dropped or renamed with the only copy in them."""
    found: dict[Target, list[Leftover]] = {target: [] for target in ledgers}
    roots = {load.root: target for target, ledger in ledgers.items() if ledger for load in ledger.loads}
    in_use = {path_of(place) for place in _locations_in_use(systems, ledgers)}
    needed = {str(folder) for place in in_use for folder in (place, *PurePosixPath(place).parents)}
    by_path, sizes = {path_of(root): root for root in roots}, {root: Counter[str]() for root in roots}
    for path, size in _listing(systems, [f"{root}/loads" for root in roots]).items():
        match = re.fullmatch(rf"(.*)/loads/({ID_PATTERN})(/.*)?", path)
        if not match or match[1] not in by_path or match[2] == resumable[roots[by_path[match[1]]]]:
            continue
        load_folder = PurePosixPath(f"{match[1]}/loads/{match[2]}")
        folders = [path, *(str(f) for f in PurePosixPath(path).parents if f.is_relative_to(load_folder))]
        if path not in needed and in_use.isdisjoint(folders):
            widest = next(folder for folder in reversed(folders) if folder not in needed)
            sizes[by_path[match[1]]][uri_like(by_path[match[1]], widest)] += size or 0
    for root, target in roots.items():
        found[target] += [Leftover(dict(sizes[root]))] * bool(sizes[root])
    for path, size in systems.store.sizes("").items() if not systems.site.lacks_for_files() else ():
        match = re.match(rf"({ID_PATTERN})/(\w+)/(\w+)/(loads|anchor)/", path)
        if match and (target := Target(match[2], match[3])) in found and match[1] != resumable[target]:
            found[target].append(Leftover({f"{systems.store.uri}/{path}": size}, [path]))
    return found


def remove(systems: Connections, leftovers: Sequence[Leftover]) -> None:
    folders = [uri for leftover in leftovers if not leftover.objects for uri in leftover.sizes]
    if not systems.site.lacks_for_files():
        systems.cluster.remove(folders)
    else:
        for folder in folders:
            systems.hive.execute(f"dfs -rm -r -f -skipTrash {_as_one_word(folder)}")
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda path: systems.store.delete(path), [p for leftover in leftovers for p in leftover.objects]))


def _locations_in_use(systems: Connections, ledgers: Mapping[Target, Ledger | None]) -> set[str]:
    """Someone may have renamed an earlier copy of a table, or pointed a table at an older load by hand."""
    hive, found = systems.hive, list(ledgers.values())
    databases = {target.database for target, ledger in ledgers.items() if ledger}
    for other in (Target(database, name) for database in databases for name in hive.tables(database)):
        if not ledgers.get(other):
            with suppress(Refused, Failed):
                found.append(Ledger.decode(other, hive.properties(other)))
    places = {place for ledger in found if ledger for load in ledger.loads for place in load.locations.values()}
    return places | {hive.table_location(target) for target, ledger in ledgers.items() if ledger}


def _listing(systems: Connections, folders: Sequence[str]) -> dict[str, int | None]:
    if not systems.site.lacks_for_files():
        return systems.cluster.listing(folders, "-R")
    # With no login on the master, only Hive's own dfs command reaches the files.
    rows = (row[0] for folder in folders for row in systems.hive.query(f"dfs -ls -R {_as_one_word(folder)}"))
    return parse_listing("\n".join(rows))


def _as_one_word(uri: str) -> str:
    if not re.fullmatch(r"[\w:/.=@+%-]+", uri):
        raise Failed(f"Hive's dfs command cannot name {uri}.", "Add `ssh` and `warehouse` to the site.", "bad_option")
    return uri
