"""Runs the canary's trials, and words what they found so that it can go into a bug report."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from bq2hive.commands.canary.assumptions import BEYOND_THE_CANARY, TRIALS, Broken
from bq2hive.commands.canary.tables import CouldNotSetUp, Tables
from bq2hive.commands.doctor import Finding
from bq2hive.commands.resources import CommandResources
from bq2hive.core.config.site import Site
from bq2hive.core.errors import Bq2HiveError, UsageError, explained
from bq2hive.steps.extract.extract import ArrowEngine

# Two for each trial is more than it runs. BigQuery bills each query as 10 MiB, and loads are free.
MOST_BYTES_BILLED = 2 * len(TRIALS) * (10 << 20)
# These say nothing about an assumption.
_KEPT_FROM_TRYING = re.compile(
    r"permission_denied|disk_full|google_(login|unreachable|unavailable|billing|quota|perimeter|api_disabled)"
)


def cost_notice(site: Site) -> str:
    if not site.bigquery.temp_dataset:
        raise UsageError("The canary needs a dataset for its tables.", "Set `bigquery.temp_dataset` in the site file.")
    dollars = MOST_BYTES_BILLED / (1 << 40) * site.prices.query_per_tib
    return f"The canary makes tiny tables in the temp dataset, and removes them. It costs at most ${dollars:.4f}."


def try_assumptions(site: Site) -> Iterator[Finding]:
    if not site.staging:
        site = site.model_copy(update={"transfer": "sftp", "engine": "arrow"})  # the files then stay on this machine
    with CommandResources(site, writes=False) as resources, closing(ArrowEngine(resources.systems)) as arrow:
        tables = Tables(resources, [arrow, resources.engine] if site.engine == "spark" else [arrow])
        try:
            with ThreadPoolExecutor(4) as pool:
                yield from pool.map(lambda trial: _tried(trial, tables, site), TRIALS)
        finally:
            left_over = _tidy_up(tables, site)
    yield from (Finding(name, "not tried", why) for name, why in BEYOND_THE_CANARY.items())
    yield from left_over


def _tried(trial: Callable[[Tables], None], tables: Tables, site: Site) -> Finding:
    try:
        trial(tables)
    except Exception as caught:
        error = explained(caught)
        not_tried = isinstance(error, CouldNotSetUp) or _KEPT_FROM_TRYING.fullmatch(error.reason)
        reason = "assumption_broken" if isinstance(error, Broken) else error.reason
        told = _anonymous(str(error) if _KEPT_FROM_TRYING.fullmatch(error.reason) else error.cause, site)
        return Finding(
            trial.__name__, "not tried" if not_tried else "broken", f"{TRIALS[trial]}\n{told}", reason or None
        )
    return Finding(trial.__name__, "held", TRIALS[trial])


def _tidy_up(tables: Tables, site: Site) -> list[Finding]:
    try:
        tables.remove_everything()
    except Bq2HiveError as error:
        told = _anonymous(f"Its tables expire within a day, and `cleanup` removes its files. {error}", site)
        return [Finding("tidying up", "failed", told, error.reason)]
    return []


def _anonymous(text: str, site: Site) -> str:
    names = {
        site.staging: "STAGING",
        (site.staging or "").removeprefix("gs://").partition("/")[0]: "BUCKET",
        str(site.state_dir): "STATE_DIR",
        site.bigquery.temp_dataset: "TEMP_DATASET",
        site.bigquery.billing_project: "BILLING_PROJECT",
        site.bigquery.project: "PROJECT",
    }
    text = re.sub(r"[\w.+-]+@[\w-]+\.[\w.-]*\w", "ADDRESS", re.sub(r"\b(projects?[/ ])\d+", r"\1NUMBER", text))
    for name, stand_in in names.items():
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", stand_in, text) if name else text
    return text
