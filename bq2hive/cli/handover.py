"""The commands that work on a published table's own rows: erase, rewrite and finish."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bq2hive.cli import options as given
from bq2hive.cli.options import DEFAULT_SITE, load_site
from bq2hive.core.errors import UsageError

if TYPE_CHECKING:
    from bq2hive.core.stored.outcome import Result


def erase(
    manifest: given.ManifestFile,
    column: Annotated[str, typer.Option(metavar="NAME", help="As BigQuery names it. A struct's field is dotted.")],
    values: Annotated[Path, typer.Option(metavar="FILE", help="Clear values: one on each line, or a CSV.")],
    site: given.SiteFile = DEFAULT_SITE,
    table: given.Tables = None,
    dry_run: given.DryRun = False,
    yes: given.Yes = False,
    as_json: given.Json = False,
    verbose: given.Verbose = False,
) -> None:
    """Remove the rows that hold these values from every table with that column, and all earlier loads."""
    from bq2hive.cli import summary, watch
    from bq2hive.commands import api, erasing
    from bq2hive.core.config.value_files import load_values

    watch.set_up_logging(verbose)
    files, wanted = api.load(manifest, load_site(site)), load_values(values, column)
    ask = _asking("Erase them? It cannot be undone.", summary.of_erasure, dry_run or yes)
    result = erasing.erase(*files, column, wanted, table or (), dry_run, ask)
    summary.show(result, as_json, summary.of_erasure(result))


def rewrite(
    manifest: given.ManifestFile,
    site: given.SiteFile = DEFAULT_SITE,
    table: given.Tables = None,
    dry_run: given.DryRun = False,
    as_json: given.Json = False,
    verbose: given.Verbose = False,
) -> None:
    """Have Hive write again, with every row, the tables that Spark, Trino or Impala show wrong."""
    from bq2hive.cli import summary, watch
    from bq2hive.commands import api, reworking

    watch.set_up_logging(verbose)
    with watch.watching() as progress:
        result = reworking.rewrite(*api.load(manifest, load_site(site)), table or (), dry_run, progress)
    summary.show(result, as_json, summary.of_changes(result))


def finish(
    manifest: given.ManifestFile,
    site: given.SiteFile = DEFAULT_SITE,
    table: given.Tables = None,
    dry_run: given.DryRun = False,
    yes: given.Yes = False,
    as_json: given.Json = False,
    verbose: given.Verbose = False,
) -> None:
    """Verify tables and leave them as ordinary Hive tables, which no run changes again."""
    from bq2hive.cli import summary, watch
    from bq2hive.commands import api, finishing

    watch.set_up_logging(verbose)
    files = api.load(manifest, load_site(site))
    ask = _asking("Finish them? They cannot be re-synced afterwards.", summary.of_changes, dry_run or yes)
    result = finishing.finish(*files, table or (), dry_run, ask, watch.Watcher())
    summary.show(result, as_json, summary.of_changes(result))


def _asking(
    question: str, describe: Callable[[Result], Iterator[str]], settled: bool
) -> Callable[[Result], bool] | None:
    from bq2hive.cli.summary import printable

    def ask(found: Result) -> bool:
        print(printable("\n".join(describe(found)), keep_lines=True), file=sys.stderr, flush=True)
        return typer.confirm(question, abort=True, err=True)

    if not settled and not sys.stdin.isatty():
        raise UsageError("There is no terminal to ask on.", "Give --yes, or --dry-run.")
    return None if settled else ask
