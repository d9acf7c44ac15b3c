"""`cleanup`: removes the loads and staged files that nothing reads any more."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from bq2hive.commands.outcomes import failed, not_started, outcome_for
from bq2hive.commands.resources import CommandResources
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed
from bq2hive.core.model.names import Target
from bq2hive.core.plan.hive_table import Finished
from bq2hive.core.sizes import a_few, counted
from bq2hive.core.stored.ledger import Ledger
from bq2hive.core.stored.outcome import Result
from bq2hive.steps.deletion import FilesInUse, Leftovers, files_in_use, unused_loads
from bq2hive.steps.extract.checkpoints import resumable_load

log = logging.getLogger(__name__)
Ledgers = Mapping[Target, Ledger | None]
Staged = Mapping[Target, Mapping[str, int]]


def cleanup(
    manifest: Manifest, site: Site, tables: Sequence[str], dry_run: bool, ask: Callable[[Result], bool] | None = None
) -> Result:
    """With `ask`, nothing is removed unless it returns True for the list."""
    with CommandResources(site, writes=not dry_run) as resources:
        selection = resources.select(manifest, tables, also_published=True)
        outcomes = {request.target: outcome_for(request) for request in selection.requests}
        ledgers = {target: table.ledger for target, table in resources.leased_tables(outcomes).items()}
        for request in selection.requests:
            if (ledger := ledgers.get(request.target)) and ledger.finished:
                outcomes[request.target] = failed(request, Finished(ledger))
                del ledgers[request.target]
        result = Result([*outcomes.values(), *not_started(selection)])
        try:
            in_use, leftovers = find_leftovers(resources, ledgers, _staged(resources, ledgers))
            for target, found in leftovers.items():
                outcomes[target].removed, outcomes[target].notes = found.sizes, about_other_metastores(found)
                outcomes[target].status = "planned" if found.sizes else "unchanged"
            if dry_run or not any(found.sizes for found in leftovers.values()) or (ask and not ask(result)):
                return result
            if ask:  # the answer may have taken a while
                in_use = files_in_use(resources.systems.hive, site.hive.connections)
            remove_leftovers(resources, ledgers, leftovers, in_use)
        except Failed as error:
            for target in ledgers:
                outcomes[target].fail(error).removed = {}
            return result
        for outcome in (outcomes[target] for target in ledgers):
            outcome.removed = {uri: size for uri, size in outcome.removed.items() if not in_use.include(uri)}
            outcome.status, outcome.why = "unchanged", "cleaned up" if outcome.removed else ""
        return result


def find_leftovers(
    resources: CommandResources, ledgers: Ledgers, staged: Staged
) -> tuple[FilesInUse, dict[Target, Leftovers]]:
    """A table with no ledger keeps its loads: it may have been dropped or renamed with the only copy in them."""
    published = {target: ledger for target, ledger in ledgers.items() if ledger}
    listings = resources.files.loads_on_the_cluster(published)
    may_go = {target: _may_go(resources, target, ledger) for target, ledger in published.items()}

    def unused(in_use: FilesInUse) -> dict[Target, Leftovers]:
        return {one: unused_loads(listings[one], published[one], in_use, may_go[one]) for one in published}

    # Asking about every table in Hive takes a while, and is of use only if the ledgers leave something over.
    in_use = FilesInUse()
    if any(staged.values()) or any(found.sizes or found.of_other_metastores for found in unused(in_use).values()):
        in_use = files_in_use(resources.systems.hive, resources.site.hive.connections)
    leftovers = dict.fromkeys(ledgers, Leftovers({})) | unused(in_use)
    for target, sizes in staged.items():
        unread = {uri: size for uri, size in sizes.items() if not in_use.include(uri)}
        leftovers[target] = replace(leftovers[target], sizes=leftovers[target].sizes | unread)
    return in_use, leftovers


def remove_leftovers(
    resources: CommandResources, ledgers: Ledgers, leftovers: Mapping[Target, Leftovers], in_use: FilesInUse
) -> None:
    roots = {load.root for ledger in ledgers.values() if ledger for load in ledger.loads}
    candidates = [uri for found in leftovers.values() for uri in found.sizes]
    resources.files.delete(candidates, in_use, resources.lease.require, roots)


def about_other_metastores(found: Leftovers) -> list[str]:
    if not (foreign := found.of_other_metastores):
        return []
    what = f"Left {counted(len(foreign), 'load')} that another metastore may have published"
    return [f"{what}: {a_few(foreign)}. If none has, remove them with `hadoop fs -rm -r`."]


def _may_go(resources: CommandResources, target: Target, ledger: Ledger) -> Callable[[str], bool | None]:
    """A load is this metastore's if its name says so, or if its ledger or this site's history shows that."""
    resumable, mark = resumable_load(resources.state, target), resources.metastore_mark
    known = {past.load for _, _, past in resources.state.history(str(target)) if past.status == "published"}
    known.update(ledger.purge_due)
    return lambda load: None if load == resumable else load.endswith(f"-{mark}") or load in known


def _staged(resources: CommandResources, ledgers: Ledgers) -> Staged:
    try:
        return resources.files.staged({target: resumable_load(resources.state, target) for target in ledgers})
    except Failed as error:
        log.warning("Staged files are left as they are. %s", error)
        return {}
