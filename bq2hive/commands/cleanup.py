"""`cleanup`: removes the loads and staged files that nothing reads any more."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from bq2hive.commands.outcomes import not_started, outcome_for
from bq2hive.commands.resources import CommandResources
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed, Refused
from bq2hive.core.model.names import Target
from bq2hive.core.sizes import a_few, counted
from bq2hive.core.stored.ledger import Ledger
from bq2hive.core.stored.outcome import Outcome, Result
from bq2hive.steps.deletion import FilesInUse, Leftovers, files_in_use, unused_loads
from bq2hive.steps.extract.checkpoints import resumable_load
from bq2hive.steps.survey.catalog import Catalog

log = logging.getLogger(__name__)


def cleanup(
    manifest: Manifest, site: Site, tables: Sequence[str], dry_run: bool, ask: Callable[[Result], bool] | None = None
) -> Result:
    """With `ask`, nothing is removed unless it returns True for the list."""
    with CommandResources(site, writes=not dry_run) as resources:
        selection = resources.select(manifest, tables, also_published=True)
        outcomes = {request.target: outcome_for(request) for request in selection.requests}
        result = Result([*outcomes.values(), *not_started(selection)])
        ledgers = _ledgers(resources, outcomes)
        try:
            in_use = _list_leftovers(resources, ledgers, outcomes)
            candidates = [uri for target in ledgers for uri in outcomes[target].removed]
            if dry_run or not candidates or (ask and not ask(result)):
                return result
            if ask:  # the answer may have taken a while
                in_use = files_in_use(resources.systems.hive, site.hive.connections)
            roots = {load.root for ledger in ledgers.values() if ledger for load in ledger.loads}
            resources.files.delete(candidates, in_use, resources.lease.require, roots)
        except Failed as error:
            for target in ledgers:
                outcomes[target].fail(error).removed = {}
            return result
        for outcome in (outcomes[target] for target in ledgers):
            outcome.removed = {uri: size for uri, size in outcome.removed.items() if not in_use.include(uri)}
            outcome.status, outcome.why = "unchanged", "cleaned up" if outcome.removed else ""
        return result


def _ledgers(resources: CommandResources, outcomes: Mapping[Target, Outcome]) -> dict[Target, Ledger | None]:
    """Of the tables that may be cleaned. A real cleanup leases them, and finishes what a run left half done."""
    hive, ledgers = resources.systems.hive, {}
    known = hive.databases()
    elsewhere = resources.take_lease([one for one in outcomes if one.database in known]) if resources.writes else {}
    catalog = Catalog(hive)
    look_up = partial(resources.finish_interrupted, catalog=catalog) if resources.writes else catalog.look_up
    for target, outcome in outcomes.items():
        try:
            if target in elsewhere:
                raise elsewhere[target]
            ledgers[target] = look_up(target).ledger
        except (Refused, Failed) as error:
            outcome.fail(error)
    return ledgers


def _list_leftovers(
    resources: CommandResources, ledgers: Mapping[Target, Ledger | None], outcomes: Mapping[Target, Outcome]
) -> FilesInUse:
    """A table with no ledger keeps its loads: it may have been dropped or renamed with the only copy in them."""
    published = {target: ledger for target, ledger in ledgers.items() if ledger}
    listings = resources.files.loads_on_the_cluster(published)
    staged = _staged(resources, {target: resumable_load(resources.state, target) for target in ledgers})
    may_go = {target: _may_go(resources, target) for target in published}

    def unused(in_use: FilesInUse) -> dict[Target, Leftovers]:
        return {one: unused_loads(listings[one], published[one], in_use, may_go[one]) for one in published}

    # Asking about every table in Hive takes a while, and is of use only if the ledgers leave something over.
    in_use = FilesInUse()
    if any(staged.values()) or any(found.sizes or found.of_other_metastores for found in unused(in_use).values()):
        in_use = files_in_use(resources.systems.hive, resources.site.hive.connections)
    leftovers = unused(in_use)
    for target in ledgers:
        outcome, found = outcomes[target], leftovers.get(target, Leftovers({}))
        unread = {uri: size for uri, size in staged.get(target, {}).items() if not in_use.include(uri)}
        outcome.removed = found.sizes | unread
        outcome.status = "planned" if outcome.removed else "unchanged"
        if foreign := found.of_other_metastores:
            what = f"Left {counted(len(foreign), 'load')} that another metastore may have published"
            outcome.notes.append(f"{what}: {a_few(foreign)}. If none has, remove them with `hadoop fs -rm -r`.")
    return in_use


def _may_go(resources: CommandResources, target: Target) -> Callable[[str], bool | None]:
    """A load is this metastore's if its name says so, or if this site's history shows it being published."""
    resumable, mark = resumable_load(resources.state, target), resources.metastore_mark
    published_here = {past.load for _, _, past in resources.state.history(str(target)) if past.status == "published"}
    return lambda load: None if load == resumable else load.endswith(f"-{mark}") or load in published_here


def _staged(resources: CommandResources, resumable: Mapping[Target, str | None]) -> dict[Target, dict[str, int]]:
    try:
        return resources.files.staged(resumable)
    except Failed as error:
        log.warning("Staged files are left as they are. %s", error)
        return {}
