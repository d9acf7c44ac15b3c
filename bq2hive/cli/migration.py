"""The commands of a migration: plan, run, verify, status and ddl."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

from bq2hive.cli import options as given
from bq2hive.cli.options import DEFAULT_SITE, load_site
from bq2hive.core.errors import UsageError


def plan(
    manifest: given.ManifestFile,
    site: given.SiteFile = DEFAULT_SITE,
    table: given.Tables = None,
    everything: given.All = False,
    force: given.Force = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the SQL and copy commands for approval.")
    ] = None,
    engine: given.Engine = None,
    transfer: given.Transfer = None,
    as_json: given.Json = False,
    verbose: given.Verbose = False,
) -> None:
    """Show what a run would do, with its DDL and its cost. Changes nothing."""
    from bq2hive.cli import summary, watch
    from bq2hive.commands import api

    watch.set_up_logging(verbose)
    if force:
        given.require_scope("--force", table, everything)
    result = api.plan(manifest, load_site(site, engine, transfer), tables=table or (), force=force, out=out)
    summary.show(result, as_json, summary.of_plan(result, verbose))


def run(
    manifest: given.ManifestFile,
    site: given.SiteFile = DEFAULT_SITE,
    table: given.Tables = None,
    everything: given.All = False,
    force: given.Force = False,
    dry_run: given.DryRun = False,
    verify: Annotated[bool, typer.Option("--verify", help="Prove every row by digest before publishing.")] = False,
    max_bytes: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Start no table that would read past this.")
    ] = None,
    approved: Annotated[Path | None, typer.Option("--plan", metavar="DIR", help="Do only what this plan says.")] = None,
    engine: given.Engine = None,
    transfer: given.Transfer = None,
    as_json: given.Json = False,
    verbose: given.Verbose = False,
) -> None:
    """Make Hive match BigQuery: a first load, a resume and a re-sync alike."""
    if dry_run:
        return plan(manifest, site, table, everything, force, None, engine, transfer, as_json, verbose)
    from bq2hive.cli import summary, watch
    from bq2hive.commands import api

    watch.set_up_logging(verbose)
    if force:
        given.require_scope("--force", table, everything)
    started, settings, budget = time.monotonic(), load_site(site, engine, transfer), given.parse_size(max_bytes)
    with watch.watching() as progress:
        result = api.run(
            manifest,
            settings,
            tables=table or (),
            force=force,
            verify=verify,
            max_bytes=budget,
            approved_plan=approved,
            progress=progress,
        )
    rerun = ["bq2hive", "run", str(manifest), "--site", str(site)]
    rerun += [flag for flag, wanted in (("--force", force), ("--verify", verify)) if wanted]
    valued = {"--engine": engine, "--transfer": transfer, "--plan": approved, "--max-bytes": max_bytes}
    rerun += [word for name, value in valued.items() if value for word in (name, str(value))]
    return summary.show(result, as_json, summary.of_run(result, time.monotonic() - started, rerun))


def verify(
    manifest: given.ManifestFile,
    site: given.SiteFile = DEFAULT_SITE,
    table: given.Tables = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say how much would be downloaded or scanned.")
    ] = False,
    engine: given.Engine = None,
    as_json: given.Json = False,
    verbose: given.Verbose = False,
) -> None:
    """Prove that every row in Hive equals BigQuery's, by digests computed inside Hive."""
    from bq2hive.cli import summary, watch
    from bq2hive.commands import api

    watch.set_up_logging(verbose)
    started, settings = time.monotonic(), load_site(site, engine)
    with watch.watching() as progress:
        result = api.verify(manifest, settings, tables=table or (), dry_run=dry_run, progress=progress)
    rerun = ["bq2hive", "verify", str(manifest), "--site", str(site)]
    summary.show(result, as_json, summary.of_run(result, time.monotonic() - started, rerun))


def status(
    manifest: given.ManifestFile,
    site: given.SiteFile = DEFAULT_SITE,
    table: given.Tables = None,
    as_json: given.Json = False,
    verbose: given.Verbose = False,
) -> None:
    """Show where each table stands: what Hive holds, whether BigQuery has moved on, and its last failure."""
    from bq2hive.cli import summary, watch
    from bq2hive.commands import api
    from bq2hive.commands.status import status_of

    watch.set_up_logging(verbose)
    result = status_of(*api.load(manifest, load_site(site)), table or ())
    summary.show(result, as_json, summary.of_status(result))


def ddl(
    schema: Annotated[Path, typer.Argument(metavar="SCHEMA.json", help="From `bq show --format=json` or `--schema`.")],
    target: Annotated[str | None, typer.Option(metavar="DB.TABLE", help="The Hive table.")] = None,
    file_format: Annotated[given.FormatName, typer.Option("--format")] = given.FormatName.auto,
    warehouse: Annotated[str, typer.Option(metavar="URI", help="As in the site file.")] = "hdfs:///data/bigquery",
    as_a_view: Annotated[bool, typer.Option("--view", help="Translate a view, from the files around it.")] = False,
    as_json: given.Json = False,
) -> None:
    """Print the DDL for a saved schema, with no connection."""
    from bq2hive.cli import summary
    from bq2hive.commands.offline import ddl_from_schema
    from bq2hive.core.stored.outcome import Result

    if "://" not in warehouse:
        raise UsageError("--warehouse should look like hdfs:///data/bigquery.")
    stored_as = "parquet" if file_format == "auto" else str(file_format)
    outcome = ddl_from_schema(
        schema, given.parse_target(target) if target else None, stored_as, warehouse.rstrip("/"), as_a_view
    )
    lines = iter([*(f"{statement};" for statement in outcome.ddl), *summary.problems([outcome])])
    summary.show(Result([outcome]), as_json, lines)
