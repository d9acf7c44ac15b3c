"""Moves BigQuery tables to Apache Hive without changing a value. See docs/python.md for this API."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bq2hive.commands.api import plan, run, verify
    from bq2hive.commands.progress import Progress
    from bq2hive.core.errors import Bq2HiveError, UsageError
    from bq2hive.core.stored.outcome import Outcome, Result

__all__ = ["Bq2HiveError", "Outcome", "Progress", "Result", "UsageError", "plan", "run", "verify"]
_HOMES = {
    "Bq2HiveError": "core.errors",
    "UsageError": "core.errors",
    "Outcome": "core.stored.outcome",
    "Result": "core.stored.outcome",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `--help` and a scheduler's scan of its DAG files stay quick."""
    if name not in __all__:
        raise AttributeError(name)
    home = "commands.progress" if name == "Progress" else _HOMES.get(name, "commands.api")
    return getattr(import_module(f"bq2hive.{home}"), name)
