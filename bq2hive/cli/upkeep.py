"""The commands that follow a migration: rollback, cleanup and report."""

from __future__ import annotations

import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bq2hive.cli import options as given
from bq2hive.cli.options import DEFAULT_SITE, load_site

if TYPE_CHECKING:
    from bq2hive.core.stored.outcome import Result


def rollback(
    manifest: given.ManifestFile,
    site: given.SiteFile = DEFAULT_SITE,
    table: given.Tables = None,
    everything: given.All = False,
    release: Annotated[
        bool, typer.Option("--release", help="End the pause, so that runs load the table again.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Also discard what people have changed in Hive.")] = False,
    yes: given.Yes = False,
    as_json: given.Json = False,
    verbose: given.Verbose = False,
) -> None:
    """Return tables to their previous load, and pause them there."""
    from bq2hive.cli import summary, watch
    from bq2hive.commands import api
    from bq2hive.commands import rollback as command

    watch.set_up_logging(verbose)
    given.require_scope("rollback", table, everything)
    files = api.load(manifest, load_site(site))
    if sys.stdin.isatty() and not (yes or release):
        typer.confirm(f"Roll back {', '.join(table or ['every table'])}?", abort=True, err=True)
    result = command.rollback(*files, table or (), release, force)
    summary.show(result, as_json, summary.of_changes(result))


def cleanup(
    manifest: given.ManifestFile,
    site: given.SiteFile = DEFAULT_SITE,
    table: given.Tables = None,
    dry_run: given.DryRun = False,
    yes: given.Yes = False,
    as_json: given.Json = False,
    verbose: given.Verbose = False,
) -> None:
    """Remove old loads and staged files. The current and the previous load stay."""
    from bq2hive.cli import summary, watch
    from bq2hive.commands import api
    from bq2hive.commands import cleanup as command
    from bq2hive.core.sizes import size_text

    def listed(found: Result) -> list[str]:
        sizes = (item for outcome in found.tables for item in outcome.removed.items())
        return [f"{size_text(size):>11}  {summary.printable(uri)}" for uri, size in sizes]

    def ask(found: Result) -> bool:
        print("\n".join(listed(found)), file=sys.stderr, flush=True)
        return typer.confirm("Remove these?", err=True)

    watch.set_up_logging(verbose)
    asks = not (dry_run or yes) and sys.stdin.isatty()
    files = api.load(manifest, load_site(site))
    result = command.cleanup(*files, table or (), dry_run or not (yes or asks), ask if asks else None)
    size = size_text(sum(size for outcome in result.tables for size in outcome.removed.values()))
    waiting = any(outcome.status == "planned" for outcome in result.tables)
    ending = f"Nothing was removed. --yes removes these {size}." if waiting else f"Removed {size}."
    notes = [note for outcome in result.tables for note in outcome.notes]
    summary.show(
        result, as_json, iter([*(() if asks else listed(result)), *notes, *summary.problems(result.tables), ending])
    )


def report(
    manifest: given.ManifestFile,
    site: given.SiteFile = DEFAULT_SITE,
    table: given.Tables = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page. JSON and CSV go beside it.")] = Path(
        "report.html"
    ),
    as_json: given.Json = False,
    verbose: given.Verbose = False,
) -> None:
    """Write the audit report as one HTML page, as JSON and as CSV. It holds no row values."""
    from bq2hive.cli import summary, watch
    from bq2hive.commands import api
    from bq2hive.commands.report import frozen_copies, proof_of, switch_off_answer, write_report
    from bq2hive.commands.status import status_of

    watch.set_up_logging(verbose)
    tables, settings = api.load(manifest, load_site(site))
    result = status_of(tables, settings, table or (), for_report=True)
    proofs = ", ".join(f"{count:,} {proof}" for proof, count in Counter(map(proof_of, result.tables)).items())
    paths = write_report(result, settings, out, never=manifest)
    answer = [f"Can BigQuery be switched off? {switch_off_answer(result)}"] if result.totals else []
    answer += [f"Views that are only frozen copies: {', '.join(frozen)}."] if (frozen := frozen_copies(result)) else []
    summary.show(result, as_json, iter([f"{proofs}.", *answer, f"Wrote {', '.join(map(str, paths))}."]))
