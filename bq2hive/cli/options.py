"""Arguments and options that several commands share."""

from __future__ import annotations

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bq2hive.core.errors import UsageError

if TYPE_CHECKING:
    from bq2hive.core.config.site import Site
    from bq2hive.core.model.names import Target

EngineName = StrEnum("EngineName", "arrow spark")
TransferName = StrEnum("TransferName", "auto distcp gsutil gcloud sftp")
FormatName = StrEnum("FormatName", "auto parquet orc")

ManifestFile = Annotated[Path, typer.Argument(metavar="MANIFEST", help="Which tables: YAML, CSV or a list of names.")]
SiteFile = Annotated[Path, typer.Option("--site", envvar="BQ2HIVE_SITE", help="Where: project, bucket, master, Hive.")]
Tables = Annotated[
    list[str] | None,
    typer.Option("--table", metavar="NAME", help="Only this source or target. Takes patterns; may repeat."),
]
All = Annotated[bool, typer.Option("--all", help="Every table of the manifest.")]
Force = Annotated[bool, typer.Option("--force", help="Reload even if unchanged. Needs --table or --all.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would happen and change nothing.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Log every statement and the cause of any crash.")]
Engine = Annotated[EngineName | None, typer.Option(help="Overrides the site's.")]
Transfer = Annotated[TransferName | None, typer.Option(help="Overrides the site's.")]
TargetName = Annotated[str, typer.Option("--target", metavar="DB.TABLE", help="The Hive table.")]
DEFAULT_SITE = Path("site.yaml")


def load_site(path: Path, engine: str | None = None, transfer: str | None = None) -> Site:
    from bq2hive.core.config.site import Site
    from bq2hive.core.config.userfiles import load_yaml

    if not path.exists():
        raise UsageError(f"There is no site file {path}.", "Name one with --site, or start one with `bq2hive init`.")
    overrides = {key: str(value) for key, value in (("engine", engine), ("transfer", transfer)) if value}
    site = load_yaml(path, Site, overrides)
    if site.engine != "spark" and site.hive.executor != "spark" and "pandas" not in sys.modules:
        sys.meta_path.insert(0, _WithoutPandas())
    return site


class _WithoutPandas:
    """Arrow and Google's client import pandas wherever it is installed. That takes half a second, for nothing."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("bq2hive does not use pandas", name=name)


def parse_target(text: str) -> Target:
    from bq2hive.core.config.manifest import hive_identifier
    from bq2hive.core.model.names import Target

    database, dot, table = text.partition(".")
    try:
        if not dot:
            raise ValueError(f"`{text}` should name the database too, as in sales.{text}")
        return Target(hive_identifier(database), hive_identifier(table))
    except ValueError as error:
        raise UsageError(f"{error}.") from None


def parse_size(text: str | None) -> int | None:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return None if text is None else int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise UsageError(f"`{text}` is not a size.", "Write it like 500GB or 2TiB.") from None


def require_scope(needed_by: str, tables: list[str] | None, everything: bool) -> None:
    if bool(tables) == everything:
        raise UsageError(f"{needed_by} needs either --table or --all.")
