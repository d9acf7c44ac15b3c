"""The commands that come before a migration: init, doctor, discover and schema."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from enum import StrEnum
from itertools import chain
from pathlib import Path
from textwrap import indent
from typing import Annotated

import typer

from bq2hive.cli import options as given
from bq2hive.cli.options import DEFAULT_SITE, load_site
from bq2hive.core.errors import UsageError

FileKind = StrEnum("FileKind", "manifest site")


def init(site: given.SiteFile = DEFAULT_SITE) -> None:
    """Write a site file to fill in."""
    _write_new(site, Path(__file__).with_name("site_template.yaml").read_text())
    print(f"Wrote {site}. Fill it in, then run: bq2hive doctor --site {site}")


def doctor(
    manifest: Annotated[Path | None, typer.Argument(metavar="[MANIFEST]", help="Try its tables too.")] = None,
    site: given.SiteFile = DEFAULT_SITE,
    canary: Annotated[bool, typer.Option("--canary", help="Try what bq2hive assumes about Google.")] = False,
    database: Annotated[str | None, typer.Option(help="A Hive database for the test tables.")] = None,
    engine: given.Engine = None,
    transfer: given.Transfer = None,
    as_json: given.Json = False,
    verbose: given.Verbose = False,
) -> None:
    """Try each link in order, copying one tiny file the whole way."""
    from bq2hive.cli import summary, watch
    from bq2hive.commands.canary.canary import cost_notice, try_assumptions
    from bq2hive.commands.doctor import examine
    from bq2hive.core.config.manifest_files import load_manifest

    watch.set_up_logging(verbose)
    settings, findings, parts = load_site(site, engine, transfer), [], []
    if manifest or not canary:
        scratch = database and given.parse_target(f"{database}.any").database
        parts.append(examine(settings, scratch, load_manifest(manifest) if manifest else None))
    if canary:
        print(cost_notice(settings), file=sys.stderr if as_json else sys.stdout, flush=True)
        parts.append(try_assumptions(settings))
    for finding in chain(*parts):
        findings.append(finding)
        if not as_json:
            detail = indent(summary.printable(finding.detail, keep_lines=True), " " * 30).lstrip()
            status = finding.status.upper() if finding.status in ("failed", "broken") else finding.status
            print(f"{f'{status:<9} {finding.link}':<30}{detail}", flush=True)
    if as_json:
        print(json.dumps({"tables": [], "links": [asdict(finding) for finding in findings]}, indent=1))
    raise SystemExit(1 if any(finding.reason for finding in findings) else 0)


def discover(
    datasets: Annotated[list[str] | None, typer.Argument(metavar="DATASET...")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every dataset of the site's project.")] = False,
    site: given.SiteFile = DEFAULT_SITE,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write here, not to standard output.")] = None,
) -> None:
    """Write a commented manifest of these datasets' tables."""
    from bq2hive.commands import discovery

    if bool(datasets) == everything:
        raise UsageError("Name some datasets, or give --all.")
    text = discovery.discover(load_site(site), datasets or ())
    if out:
        _write_new(out, text)
    print(f"Wrote {out}. Next: bq2hive plan {out} --site {site}\n" if out else text, end="")


def schema(kind: FileKind) -> None:
    """Print the JSON Schema of a manifest or a site file, for an editor."""
    from bq2hive.core.config.json_schema import json_schema

    print(json.dumps(json_schema(kind), indent=1))


def _write_new(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.", "Name another file.") from None
