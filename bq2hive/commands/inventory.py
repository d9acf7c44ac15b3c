"""Everything that the project holds, and whether it has arrived: the answer to "can we switch BigQuery off?"."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from bq2hive.commands.resources import CommandResources
from bq2hive.core.errors import Failed
from bq2hive.core.model.schema import TableName
from bq2hive.core.stored.outcome import Outcome
from bq2hive.steps.survey.select import Selection, shard_of

Listed = TypeVar("Listed")
FINISHED, MIGRATED, BEHIND, LEFT_BEHIND = STATES = ("finished", "migrated", "behind", "left behind")
_NEVER_LOOKED_AT = (
    "scheduled queries and data transfers",
    "grants and authorised views",
    "dashboards, notebooks and programs that query BigQuery",
    "datasets that the login cannot see, and other projects",
)


def inventory(resources: CommandResources, selection: Selection, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """`outcomes` start with those of the selection's requests."""
    site, not_looked_at = resources.site, list[str]()

    def listed(what: str, ask: Callable[[], Listed]) -> Listed | None:
        try:
            return ask()
        except Failed as error:
            not_looked_at.append(f"{what}: {error.cause}")
            return None

    def contents(dataset: tuple[str, str]) -> Iterator[tuple[TableName, str]]:
        bigquery, name = resources.systems.bigquery, ".".join(dataset)
        tables = listed(f"the tables of {name}", partial(bigquery.list_tables, *dataset)) or {}
        yield from ((TableName(*dataset, table), kind.lower().replace("_", " ")) for table, kind in tables.items())
        for kind in ("routine", "model"):
            others = listed(f"the {kind}s of {name}", partial(bigquery.list_others, *dataset, kind)) or ()
            yield from ((TableName(*dataset, other), kind) for other in others)

    project = site.bigquery.project
    names = listed(f"the project {project}", lambda: resources.systems.bigquery.list_datasets(project))
    datasets = {(project, name) for name in names or () if name != site.bigquery.temp_dataset}
    with ThreadPoolExecutor(16) as pool:
        found = [
            one for inside in pool.map(lambda dataset: list(contents(dataset)), sorted(datasets)) for one in inside
        ]
    kinds, covered = dict(found), {name for request in selection.requests for name in request.tables}
    items = [
        {"name": str(request.source), "kind": kinds.get(request.tables[-1], "table"), "state": _state(outcome)}
        for request, outcome in zip(selection.requests, outcomes, strict=False)
    ]
    others = (one for one in found if one[0] not in covered or one[1] in ("routine", "model"))
    left = dict.fromkeys((_family(name), kind) for name, kind in others)
    items += [{"name": name, "kind": kind, "state": LEFT_BEHIND} for name, kind in left]
    counts = Counter(item["state"] for item in items)
    return {
        "inventory": items,
        "states": {state: counts[state] for state in STATES},
        "not_looked_at": [*sorted(not_looked_at), *_NEVER_LOOKED_AT],
        "all_finished": counts[FINISHED] == len(items) and not not_looked_at,
    }


def _state(outcome: Outcome) -> str:
    if outcome.status == "finished":
        return BEHIND if outcome.action else FINISHED
    if not outcome.load:
        return LEFT_BEHIND
    was_not_compared = outcome.status == "skipped" and not outcome.action  # a paused table has a plan
    return MIGRATED if outcome.status == "unchanged" or was_not_compared else BEHIND


def _family(name: TableName) -> str:
    shard = shard_of(name.table)
    return str(name._replace(table=f"{shard[0]}*") if shard else name)
