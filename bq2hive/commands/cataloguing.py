"""`register` and `recover-partitions`: they change the catalogue alone, and never a file."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from posixpath import dirname

from bq2hive.commands.resources import CommandResources
from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed, Refused, UsageError
from bq2hive.core.model.definition import Definition, HiveColumn
from bq2hive.core.model.names import Target
from bq2hive.core.plan.folders import Folders, hidden, infer_keys, sort_out
from bq2hive.core.plan.operations import Statement, statements
from bq2hive.core.plan.switching import external_table
from bq2hive.core.sizes import counted
from bq2hive.core.sql import hiveql
from bq2hive.core.stored.outcome import Outcome, Result
from bq2hive.core.values.encodings import FLAWLESS, for_any_hive
from bq2hive.core.values.partitions import Values
from bq2hive.steps.check.check import beyond_latin_1
from bq2hive.steps.probe import foreign_files
from bq2hive.steps.survey.catalog import Catalog
from bq2hive.systems.cluster import escape_glob, path_of

_REGISTERED = "bq2hive.registered"
_STRAYS_NAMED = 20


def register(path: str, target: Target, site: Site, dry_run: bool) -> Result:
    if not re.fullmatch(r"([a-z0-9]+://[\w.:@-]*)?/[^\x00-\x1f]+", path):
        raise UsageError(f"`{path}` should be a folder such as hdfs:///data/events.")
    return _alone(Outcome(path, str(target)), target, site, dry_run, lambda *given: _register(path.rstrip("/"), *given))


def recover_partitions(target: Target, site: Site, drop_missing: bool, dry_run: bool) -> Result:
    return _alone(
        Outcome(str(target), str(target)), target, site, dry_run, lambda *given: _recover(drop_missing, *given)
    )


def _alone(
    outcome: Outcome,
    target: Target,
    site: Site,
    dry_run: bool,
    act: Callable[[CommandResources, Target, Outcome, bool], None],
) -> Result:
    if not site.reaches_the_master:
        raise UsageError("This command lists files on the cluster, so the site needs `ssh`.")
    with CommandResources(site, writes=not dry_run) as resources:
        resources.for_each([(outcome, target)], lambda *_: act(resources, target, outcome, dry_run), "catalogue")
    return Result([outcome])


def _register(folder: str, resources: CommandResources, target: Target, outcome: Outcome, dry_run: bool) -> None:
    hive, publisher = resources.systems.hive, resources.publisher(target)
    if not dry_run and (elsewhere := resources.take_lease([target])):
        raise elsewhere[target]
    existing = Catalog(hive).look_up(target)
    if existing.exists and existing.properties.get(_REGISTERED) != folder:
        raise Refused(f"{target} exists already.", "Choose another --target, or drop that table.", "not_ours")
    listed = _relative(folder, resources.systems.cluster.listing([escape_glob(folder)], "-R"))
    files = {name: size for name, size in listed.items() if size and not hidden(name)}
    if not files:
        raise Failed(f"There are no data files in {folder}.", "Check the path.", "not_found")
    keys = infer_keys({dirname(name) for name in files})
    if not all(re.fullmatch(r"\w+", key.name, re.ASCII) for key in keys):
        raise Refused("A key in the folders' names is not a Hive name.", "Rename the folders.", "bad_file")
    folders = sort_out({dirname(name) for name in files} - {""}, keys)
    if not keys and folders.strays:
        raise Refused(
            f"{folder}/{min(folders.strays)} is not a key=value folder.", "Register it alone, or move it.", "bad_file"
        )
    if keys and any("/" not in name for name in files):
        folders.strays["."] = "its own files are in no partition"
    inside = {*folders.partitions.values()} if keys else {""}
    sizes = {f"{folder}/{name}": size for name, size in sorted(files.items()) if dirname(name) in inside}
    if not sizes:
        raise Refused(f"No folder in {folder} can be a partition.", "Check their names.", "bad_file")
    footers = {uri: foreign_files.parse_footer(uri, tail) for uri, tail in resources.systems.cluster.tails(sizes)}
    outcome.rows = sum(footer.rows for footer in footers.values())
    first = next(iter(footers.values()))
    columns = tuple(column for column in first.columns if column.name not in {key.name for key in keys})
    if first.format == "orc" and columns != first.columns[: len(columns)]:
        raise Refused(
            "A partition key is also a column amid these ORC files.", foreign_files.USE_IMPORT, "unsupported_value"
        )
    empty = [name for name, size in listed.items() if size == 0 and not hidden(name)]
    if empty and first.format == "parquet":
        cause = f"{folder}/{min(empty)} is empty, and Hive fails on such a file."
        raise Refused(cause, f"Remove it. Or: {foreign_files.USE_IMPORT}", "bad_file")
    _require_readable(resources, footers, sizes, _server(resources, target, outcome, dry_run))
    definition, shadow = Definition(columns, tuple(keys), first.format), publisher.target.working("new")
    locations = {values: f"{folder}/{name}" for values, name in folders.partitions.items()}
    if existing.exists:
        return _recover(False, resources, target, outcome, dry_run)
    build = [hiveql.drop_table(shadow), hiveql.create_table(shadow, definition, folder, {_REGISTERED: folder})]
    build += hiveql.add_partitions(shadow, definition.key_names, locations)
    outcome.ddl, outcome.why = (
        [*build, hiveql.rename_table(shadow, target)],
        counted(len(locations), "partition") if keys else "",
    )
    outcome.notes += _stray_notes(folders)
    if not dry_run:
        _require_names_fit(resources, target, keys, locations)
        publisher.apply(statements(build))
        try:
            hive.query(f"SELECT * FROM {hiveql.table_name(shadow)} LIMIT 100")
        except Failed as error:
            publisher.apply(statements([hiveql.drop_table(shadow)]))
            raise Refused(
                f"This Hive cannot read the files. {error.cause}", foreign_files.USE_IMPORT, "unsupported_value"
            ) from None
        publisher.apply(statements(outcome.ddl[-1:]))
        outcome.status = "published"
    return None


def _require_readable(
    resources: CommandResources,
    footers: Mapping[str, foreign_files.Footer],
    sizes: Mapping[str, int],
    server: foreign_files.Server,
) -> None:
    foreign_files.require_readable_footers(footers, server)
    doubts = {uri: foreign_files.doubts(footer, server) for uri, footer in footers.items()}
    for uri, file in resources.systems.cluster.contents({uri: sizes[uri] for uri in doubts if doubts[uri]}):
        foreign_files.require_readable_values(uri, file, doubts[uri], server.profile.zone_to_search)


def _server(resources: CommandResources, target: Target, outcome: Outcome, dry_run: bool) -> foreign_files.Server:
    profiles, profile = resources.profiles, resources.profiles.known()
    if profile is None and dry_run:
        outcome.notes.append("This Hive has not been tested yet, so a real run may still refuse the files.")
        profile = FLAWLESS
    elif profile is None and resources.site.lacks_for_files():
        profile = for_any_hive(replace(FLAWLESS, readings=FLAWLESS.readings[1:]))
    elif profile is None:
        profile = profiles.probing("files", resources.scratch(target), lambda: resources.waves)(False)
    shifts = resources.systems.hive.setting("hive.parquet.timestamp.skip.conversion") == "false"
    return foreign_files.Server(profile, profiles.server[1], shifts)


def _recover(drop_missing: bool, resources: CommandResources, target: Target, outcome: Outcome, dry_run: bool) -> None:
    hive = resources.systems.hive
    existing = Catalog(hive).look_up(target)
    if not existing.exists:
        raise Failed(f"There is no table {target} in Hive.", "Check the name.", "not_found")
    keys = hive.describe(target).keys
    names = [key.name for key in keys]
    outcome.status = "unchanged"
    if not keys:
        outcome.why = "it has no partitions, so there is nothing to recover"
        return
    if existing.ledger:
        # Its folders hold old and unchecked loads too, so only the ledger may say what belongs.
        if not dry_run and (elsewhere := resources.take_lease([target])):
            raise elsewhere[target]
        ledger = existing.ledger if dry_run else resources.finish_interrupted(target, Catalog(hive)).ledger
        wanted = {values: place for values, place in (ledger or existing.ledger).current.locations.items() if place}
        if existing.dropped_partitions and not wanted:
            outcome.notes.append("Hive deletes a managed table's dropped partitions. `run --force` reads them again.")
        present = resources.systems.cluster.listing([escape_glob(place) for place in wanted.values()])
        locations, listed = (
            {v: place for v, place in wanted.items() if path_of(place) in present},
            hive.listed_partitions(target),
        )
    else:
        folder = hive.describe(target).location
        with ThreadPoolExecutor(1) as pool:
            known = pool.submit(hive.listed_partitions, target)
            levels = [escape_glob(folder) + "/*" * depth for depth in range(1, len(keys) + 1)]
            found = _relative(folder, resources.systems.cluster.listing(levels))
        folders = sort_out([name for name, size in found.items() if size is None], keys)
        locations, listed = {values: f"{folder}/{name}" for values, name in folders.partitions.items()}, known.result()
        outcome.notes += _stray_notes(folders)
    new = {values: place for values, place in locations.items() if values not in listed}
    gone = _without_folders(resources, target, names, [values for values in listed if values not in locations])
    if gone and not drop_missing:
        outcome.notes.append(f"{counted(len(gone), 'partition')} with no folder; --drop-missing drops them.")
    dropped = gone if drop_missing else []
    outcome.ddl = hiveql.add_partitions(target, names, new) + hiveql.drop_partitions(target, names, dropped)
    outcome.why = f"{counted(len(new), 'partition')} added, {len(dropped):,} dropped"
    if outcome.ddl:
        outcome.status = "planned" if dry_run else "published"
    if not dry_run:
        _require_names_fit(resources, target, keys, new)
        resources.publisher(target).apply(statements(outcome.ddl))


def _require_names_fit(
    resources: CommandResources, target: Target, keys: Sequence[HiveColumn], locations: Mapping[Values, str]
) -> None:
    """A MySQL metastore would turn a letter outside Latin-1 into `?`, so such values are tried on an empty table."""
    doubtful = {values: place for values, place in locations.items() if beyond_latin_1("".join(filter(None, values)))}
    if not doubtful:
        return
    if not resources.lease.covers(target) and (elsewhere := resources.take_lease([target])):
        raise elsewhere[target]
    publisher, folder = resources.publisher(target), min(doubtful.values())
    trial, definition = (
        publisher.target.working("trial"),
        Definition((HiveColumn("bq2hive_unused", "int"),), tuple(keys), "orc"),
    )
    try:
        publisher.apply(
            [Statement(hiveql.drop_table(trial)), *external_table(trial, definition, dirname(folder), doubtful)]
        )
        kept = set(resources.systems.hive.listed_partitions(trial))
    except Failed as error:
        if error.reason != "hive_rejected":
            raise
        kept = set()
    finally:
        publisher.apply([Statement(hiveql.drop_table(trial))])
    if lost := sorted(place for values, place in doubtful.items() if values not in kept):
        remedy = f"Rename the folder. Or: {foreign_files.USE_IMPORT}"
        raise Refused(f"This metastore cannot hold the name of the partition {lost[0]}.", remedy, "unsupported_value")


def _without_folders(
    resources: CommandResources, target: Target, keys: Sequence[str], doubtful: Sequence[Values]
) -> list[Values]:
    """A partition may live elsewhere than under its table, so each is asked for its own location."""
    hive = resources.systems.hive
    with ThreadPoolExecutor(resources.site.hive.connections) as pool:
        places = list(
            pool.map(lambda values: hive.describe(target, hiveql.partition_spec(keys, values)).location, doubtful)
        )
    present = resources.systems.cluster.listing([escape_glob(place) for place in places])
    return [values for values, place in zip(doubtful, places, strict=True) if path_of(place) not in present]


def _relative(folder: str, listing: Mapping[str, int | None]) -> dict[str, int | None]:
    return {path.removeprefix(f"{path_of(folder)}/"): size for path, size in listing.items()}


def _stray_notes(folders: Folders) -> list[str]:
    notes = [f"Left out {name}: {why}." for name, why in folders.strays.items()]
    more = len(notes) - _STRAYS_NAMED
    return [*notes[:_STRAYS_NAMED], f"Left out {more:,} more."] if more > 0 else notes
