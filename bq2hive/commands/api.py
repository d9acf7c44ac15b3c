"""The Python API. The command line calls these same functions."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from os import PathLike
from pathlib import Path

from bq2hive.commands import approval
from bq2hive.commands.progress import Progress
from bq2hive.commands.resources import CommandResources
from bq2hive.commands.running import RunOptions, plan_tables, run_tables
from bq2hive.commands.verifying import verify_tables
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.config.manifest_files import load_manifest
from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import load_yaml
from bq2hive.core.errors import Failed
from bq2hive.core.plan import costs
from bq2hive.core.stored.outcome import Result

File = str | PathLike[str]


def plan(
    manifest: File | Manifest,
    site: File | Site,
    *,
    tables: Sequence[str] = (),
    force: bool = False,
    out: File | None = None,
) -> Result:
    """What `run` would do, with its statements. Changes nothing but the folder `out`, if one is named."""
    manifest, site = load(manifest, site)
    with CommandResources(site, writes=False) as resources, ThreadPoolExecutor(1) as pool:
        space_left = pool.submit(_space_left, resources)
        outcomes = plan_tables(resources, manifest, RunOptions(_names(tables), force))
        result = Result(outcomes, costs.totals(outcomes, site, space_left.result()))
        if out is not None:
            approval.write_plan(Path(out), result, resources)
        return result


def run(
    manifest: File | Manifest,
    site: File | Site,
    *,
    tables: Sequence[str] = (),
    force: bool = False,
    verify: bool = False,
    max_bytes: int | None = None,
    approved_plan: File | None = None,
    progress: Progress | None = None,
) -> Result:
    """Makes Hive match BigQuery. A table's failure is in the result; only a bad file or argument raises."""
    manifest, site = load(manifest, site)
    approve = None if approved_plan is None else approval.read_plan(Path(approved_plan), site)
    with CommandResources(site, writes=True, progress=progress) as resources:
        return Result(run_tables(resources, manifest, RunOptions(_names(tables), force, verify, max_bytes, approve)))


def verify(
    manifest: File | Manifest,
    site: File | Site,
    *,
    tables: Sequence[str] = (),
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Compares every row in Hive with BigQuery's, by digest."""
    manifest, site = load(manifest, site)
    with CommandResources(site, writes=not dry_run, progress=progress) as resources:
        return Result(verify_tables(resources, manifest, _names(tables), dry_run))


def load(manifest: File | Manifest, site: File | Site) -> tuple[Manifest, Site]:
    return (
        manifest if isinstance(manifest, Manifest) else load_manifest(Path(manifest)),
        site if isinstance(site, Site) else load_yaml(Path(site), Site),
    )


def _names(tables: Sequence[str]) -> Sequence[str]:
    return [tables] if isinstance(tables, str) else tables


def _space_left(resources: CommandResources) -> int | None:
    """A preview is still of use to someone who cannot log in to the master yet."""
    with suppress(Failed):
        return None if resources.site.lacks_for_files() else resources.systems.cluster.space_left()
    return None
