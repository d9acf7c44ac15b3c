"""The `bq2hive` command. Each command imports what it needs when it runs, so that `--help` is instant."""

from __future__ import annotations

import gc
import io
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import typer

from bq2hive.cli import files, handover, migration, sandbox, setup, upkeep
from bq2hive.cli.endings import Interrupted
from bq2hive.core.errors import UsageError, explained

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
_COMMANDS: tuple[Callable[..., None], ...] = (
    *(setup.init, setup.doctor, setup.discover),
    *(migration.plan, migration.run, migration.status, migration.verify),
    *(upkeep.report, upkeep.rollback, upkeep.cleanup),
    *(handover.erase, handover.rewrite, handover.finish),
    *(files.import_files, files.register, files.recover_partitions),
    *(migration.ddl, setup.schema, sandbox.demo),
)
for command in _COMMANDS:
    app.command("import" if command is files.import_files else None)(command)
app.add_typer(sandbox.app, name="sandbox")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"bq2hive {version('bq2hive')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show it.")
    ] = False,
) -> None:
    """Move BigQuery tables to Apache Hive without changing a value."""


def _interrupt(number: int, frame: object) -> None:
    # A closing terminal may send SIGHUP twice. Any other signal ends the process at once the second time.
    signal.signal(number, signal.SIG_IGN if number == signal.SIGHUP else signal.SIG_DFL)
    with suppress(OSError):
        os.write(2, b"\nStopping. Nothing is half published, and the next run goes on from here.\n")
    raise Interrupted(128 + number)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # gRPC's fork handlers are for children that go on using it, and bq2hive's only start other programs.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    # Arrow's allocator would hand each batch's memory back to the system, and fault it in again for the next.
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "5000")
    gc.set_threshold(50_000)  # by default Python searches its imports for garbage hundreds of times
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # cron may give an ASCII locale
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    try:
        app(prog_name="bq2hive")
    except Interrupted as ending:
        _print_document(
            [outcome.to_json() for outcome in ending.outcomes], "The command was interrupted.", "interrupted"
        )
        raise
    except SystemExit as ending:
        if ending.code == 2:
            _print_document([], "The command line is wrong; standard error says how.", "bad_usage")
        raise
    except Exception as caught:
        error = explained(caught)
        print(f"Error: {error}", file=sys.stderr)
        if error.examples:
            print(f"For example: {error.examples}", file=sys.stderr)
        _print_document([], str(error), "bad_usage" if isinstance(error, UsageError) else error.reason)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _print_document(tables: list[dict[str, Any]], error: str, reason: str) -> None:
    """However a command ends, --json gets its one document."""
    if "--json" in sys.argv:
        with suppress(OSError):
            print(json.dumps({"tables": tables, "error": error, "reason": reason}), flush=True)
