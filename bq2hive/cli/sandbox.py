"""The commands that rehearse with no cloud and no cluster."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, StrEnum
from pathlib import Path
from typing import Annotated

import typer

from bq2hive.cli import options as given
from bq2hive.core.errors import UsageError

app = typer.Typer(help="Local servers to rehearse against.", no_args_is_help=True, rich_markup_mode=None)
HiveName = Enum("HiveName", {name: name for name in ("spark", "2.3", "3.1", "4.0")}, type=str)  # type: ignore[misc]
ReaderName = StrEnum("ReaderName", "hive spark trino")
Folder = Annotated[Path, typer.Argument(metavar="DIR")]
_WHICH_HIVE = "Spark's Thrift Server, or that Apache Hive with HDFS and distcp."
Hive = Annotated[HiveName, typer.Option(help=_WHICH_HIVE)]


@contextmanager
def _extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"The sandbox needs {error.name}.", 'Install the extra: pip install "bq2hive[sandbox]"'
        ) from None


@app.command()
def up(
    folder: Folder,
    hive: Annotated[
        HiveName | None, typer.Option(help=f"{_WHICH_HIVE} Default: spark, or with --production 4.0.")
    ] = None,
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="HiveServer2's time zone.")] = "UTC",
    production: Annotated[
        bool, typer.Option("--production", help="With YARN, Tez, HDFS permissions and authorisation.")
    ] = False,
    hive_setting: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="A setting of Hive, HDFS or YARN. Repeatable.")
    ] = None,
) -> None:
    """Start the servers and write DIR/site.yaml."""
    with _extra():
        from bq2hive.sandbox import lifecycle

    version, settings = hive.value if hive else "4.0" if production else "spark", {}
    for setting in hive_setting or ():
        if not (found := re.fullmatch(r"([\w.:-]+)=(.*)", setting)):
            raise UsageError(f"--hive-setting takes KEY=VALUE, not `{setting}`.")
        settings[found[1]] = found[2]
    print(f"The sandbox is up. Use --site {lifecycle.up(folder, version, timezone, settings, production)}")


@app.command()
def load(
    folder: Folder,
    source: Annotated[Path, typer.Argument(help="Holds DATASET/TABLE.json, and TABLE.jsonl or TABLE.parquet.")],
    rows: Annotated[int, typer.Option(min=0, help="How many rows to make up for a table that has none.")] = 100,
    project: Annotated[str, typer.Option(metavar="NAME", help="The project to load them into.")] = "sandbox",
) -> None:
    """Load tables into the BigQuery stand-in, replacing those of the same name."""
    with _extra():
        from bq2hive.sandbox import lifecycle, loading
    from bq2hive.core.sizes import counted

    print(f"Loaded {counted(loading.load_folder(lifecycle.existing(folder), source, rows, project), 'table')}.")


@app.command()
def drop(folder: Folder, table: Annotated[str, typer.Argument(metavar="[PROJECT.]DATASET.TABLE")]) -> None:
    """Remove a table from the BigQuery stand-in, as if it had expired."""
    with _extra():
        from bq2hive.sandbox import lifecycle, loading

    loading.drop_table(lifecycle.existing(folder), table)
    print(f"Dropped {table}.")


@app.command()
def sql(
    folder: Folder,
    query: str,
    reader: Annotated[ReaderName, typer.Option(help="Spark and Trino start on first use.")] = ReaderName.hive,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Default: one who may do everything.")] = None,
    as_json: given.Json = False,
) -> None:
    """Run one statement in the sandbox's Hive, or in another reader of its tables, on default settings."""
    with _extra():
        from bq2hive.sandbox import analyst, lifecycle, readers

    if user and reader != "hive":
        raise UsageError("Only Hive has users in the sandbox.", "Leave out --user or --reader.")
    root = lifecycle.existing(folder)
    rows = analyst.query(root, query, user=user) if reader == "hive" else readers.query(root, reader, query)
    if as_json:
        print(json.dumps([[analyst.as_json(value) for value in row] for row in rows]))
    else:
        for row in rows:
            cells = ("NULL" if value is None else str(analyst.as_json(value)) for value in row)
            print("\t".join(cell.replace("\\", "\\\\").replace("\n", "\\n").replace("\t", "\\t") for cell in cells))


@app.command()
def down(folder: Folder) -> None:
    """Stop every server."""
    with _extra():
        from bq2hive.sandbox import lifecycle

    lifecycle.down(folder)
    print("The sandbox is down.")


def demo(engine: given.Engine = None, hive: Hive = HiveName["spark"]) -> None:
    """Migrate a dozen sample tables in a temporary sandbox, and query them in Hive."""
    with _extra():
        from bq2hive.cli.demo import run_demo

    run_demo(engine, hive.value)
