"""The local SQLite file. It is a cache for resuming and a history for reports: losing it never changes a table."""

from __future__ import annotations

import json
import logging
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from bq2hive.core.config.hive_url import address_in, without_secrets
from bq2hive.core.errors import UsageError
from bq2hive.core.stored.outcome import Outcome

log = logging.getLogger(__name__)
VERSION = 1
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS memos (site TEXT, key TEXT, value TEXT, PRIMARY KEY (site, key));
CREATE TABLE IF NOT EXISTS outcomes (site TEXT, run TEXT, command TEXT, ended REAL, target TEXT, outcome TEXT);
CREATE INDEX IF NOT EXISTS outcomes_by_target ON outcomes (site, target, ended);
PRAGMA user_version = {VERSION};
"""


class State:
    """`site` keeps apart the sites that share one folder. Unless `writable`, nothing is created on disk."""

    def __init__(self, folder: Path, site: str, writable: bool) -> None:
        self._site, self._lock, path = site, threading.Lock(), folder / "state.db"
        try:
            if writable:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            place = path if writable or path.exists() else ":memory:"
            self._database = sqlite3.connect(place, timeout=60, isolation_level=None, check_same_thread=False)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise UsageError(f"A newer bq2hive wrote {path}.", "Upgrade, or name another `state_dir`.")
            if version < VERSION:
                self._database.executescript(_SCHEMA)
            self._database.execute("PRAGMA synchronous = OFF")
            self._remove_urls()
            if writable:
                self._database.execute(f"PRAGMA user_version = {VERSION}")  # a full or read-only folder shows now
        except (OSError, sqlite3.Error) as error:
            remedy = "Make room, or name another `state_dir` in the site file. Deleting it loses only history."
            raise UsageError(f"Cannot use {path}: {error}.", remedy) from None

    def recall(self, key: str) -> str | None:
        return next((row[0] for row in self._run("SELECT value FROM memos WHERE site = ? AND key = ?", key)), None)

    def remember(self, key: str, value: str) -> None:
        with _or_warn():
            self._run("REPLACE INTO memos VALUES (?, ?, ?)", key, value)

    def forget(self, prefix: str) -> None:
        self._run("DELETE FROM memos WHERE site = ? AND key >= ? AND key < ?", prefix, prefix + "\uffff")

    def record(self, run: str, command: str, outcomes: Sequence[Outcome]) -> None:
        rows = [(self._site, run, command, time.time(), o.target, json.dumps(_stored(o))) for o in outcomes]
        rows = [
            row for row, outcome in zip(rows, outcomes, strict=True) if outcome.status not in ("unchanged", "skipped")
        ]
        with _or_warn(), self._lock, self._database:
            self._database.execute("BEGIN IMMEDIATE")
            self._database.executemany("INSERT INTO outcomes VALUES (?, ?, ?, ?, ?, ?)", rows)

    def history(self, target: str) -> list[tuple[str, float, Outcome]]:
        """Each command that did or found something, its time and its outcome, newest first."""
        query = "SELECT command, ended, outcome FROM outcomes WHERE site = ? AND target = ? ORDER BY ended DESC"
        return [(command, ended, Outcome(**json.loads(text))) for command, ended, text in self._run(query, target)]

    def close(self) -> None:
        self._database.close()

    def _remove_urls(self) -> None:
        """Earlier releases named a site by its whole `jdbc.url`, which may hold a secret."""
        sites = self._database.execute("SELECT site FROM memos UNION SELECT site FROM outcomes").fetchall()
        urls = [site for (site,) in sites if site.startswith("jdbc:")]
        for url in urls:
            self._database.create_function("cleaned", 1, partial(_cleaned, url))
            renaming = (address_in(url), url)
            self._database.execute("UPDATE OR REPLACE memos SET site = ? WHERE site = ?", renaming)
            self._database.execute("UPDATE outcomes SET site = ?, outcome = cleaned(outcome) WHERE site = ?", renaming)
        if urls:
            self._database.execute("VACUUM")  # the old text would stay in the file's free pages

    def _run(self, sql: str, *values: Any) -> list[Any]:
        with self._lock:
            return self._database.execute(sql, (self._site, *values)).fetchall()


@contextmanager
def _or_warn() -> Iterator[None]:
    """A folder that fills up during a run must not hide what the run did."""
    try:
        yield
    except sqlite3.OperationalError as error:
        log.warning("Cannot write to `state_dir` (%s), so the report will lack this run's checks.", error)


def _stored(outcome: Outcome) -> dict[str, Any]:
    return outcome.to_json() | {"ddl": []}


def _cleaned(url: str, stored: str) -> str:
    outcome = json.loads(stored)
    return json.dumps(outcome | {"error": outcome["error"] and without_secrets(outcome["error"], url)})
