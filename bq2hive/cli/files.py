"""The commands for files that did not come through a manifest: import, register and recover-partitions."""

from __future__ import annotations

import time
from typing import Annotated

import typer

from bq2hive.cli import options as given
from bq2hive.cli.options import DEFAULT_SITE, load_site


def import_files(
    uri: Annotated[str, typer.Argument(help="A gs:// folder, or a pattern with * and ?.")],
    target: given.TargetName,
    site: given.SiteFile = DEFAULT_SITE,
    day_column: Annotated[str | None, typer.Option(help="Take the day from this column, not from the path.")] = None,
    file_format: Annotated[
        given.FormatName, typer.Option("--format", help="Of the Hive table.")
    ] = given.FormatName.auto,
    as_text: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Keep as text. May repeat.")] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Rebuild the table from the files that are there now.")
    ] = False,
    dry_run: given.DryRun = False,
    transfer: given.Transfer = None,
    as_json: given.Json = False,
    verbose: given.Verbose = False,
) -> None:
    """Load Avro, Parquet or ORC exports from GCS. Run again, it takes only new files."""
    from bq2hive.cli import summary, watch
    from bq2hive.commands import importing

    watch.set_up_logging(verbose)
    request = importing.Import(uri, given.parse_target(target), day_column, str(file_format), as_text or (), force)
    started, settings = time.monotonic(), load_site(site, None, transfer)
    with watch.watching() as progress:
        result = importing.import_files(request, settings, dry_run, progress)
    lines = (
        summary.of_changes(result, with_ddl=True) if dry_run else summary.of_run(result, time.monotonic() - started, ())
    )
    summary.show(result, as_json, lines)


def register(
    path: Annotated[str, typer.Argument(help="A folder of Parquet or ORC files on the cluster.")],
    target: given.TargetName,
    site: given.SiteFile = DEFAULT_SITE,
    dry_run: given.DryRun = False,
    as_json: given.Json = False,
    verbose: given.Verbose = False,
) -> None:
    """Create an external table over files that are already on the cluster. They are never changed."""
    from bq2hive.cli import summary, watch
    from bq2hive.commands import cataloguing

    watch.set_up_logging(verbose)
    result = cataloguing.register(path, given.parse_target(target), load_site(site), dry_run)
    summary.show(result, as_json, summary.of_changes(result, with_ddl=dry_run))


def recover_partitions(
    table: Annotated[str, typer.Argument(metavar="DB.TABLE")],
    site: given.SiteFile = DEFAULT_SITE,
    drop_missing: Annotated[
        bool, typer.Option("--drop-missing", help="Also drop entries whose folder is gone.")
    ] = False,
    dry_run: given.DryRun = False,
    as_json: given.Json = False,
    verbose: given.Verbose = False,
) -> None:
    """Add the partition folders that the catalogue lacks."""
    from bq2hive.cli import summary, watch
    from bq2hive.commands import cataloguing

    watch.set_up_logging(verbose)
    result = cataloguing.recover_partitions(given.parse_target(table), load_site(site), drop_missing, dry_run)
    summary.show(result, as_json, summary.of_changes(result, with_ddl=dry_run))
