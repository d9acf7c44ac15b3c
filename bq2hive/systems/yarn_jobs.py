"""Keeps track of distcp's jobs, which outlive their client, so that an interrupted run can end them."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from contextlib import suppress

from bq2hive.core.errors import Failed, interrupted
from bq2hive.systems.shell import Finished, Shell

log = logging.getLogger(__name__)
_CLIENT = "bq2hive-client"


def with_process_id(command: str) -> str:
    return f"{command} &\necho {_CLIENT} $! >&2; wait $!"


class YarnJobs:
    def __init__(self, shell: Shell) -> None:
        self._shell, self._interrupted = shell, False
        self._clients, self._applications = set[str](), set[str]()

    @property
    def running(self) -> bool:
        return bool(self._clients)

    def run(self, script: str, given: Iterable[bytes]) -> Finished:
        """The job of a script that fails, or whose connection is lost, may still be running."""
        clients, applications = set[str](), set[str]()

        def watch(line: str) -> None:
            clients.update(re.findall(rf"^{_CLIENT} (\d+)$", line))
            applications.update(re.findall(r"Submitted application (application_\d+_\d+)", line))
            self._clients |= clients
            self._applications |= applications

        self._stop_if_interrupted()
        try:
            finished = self._shell.run(script, given, watch=watch)
        finally:
            self._clients -= clients
        if finished.status:
            self._stop_if_interrupted()
        else:
            self._applications -= applications
        return finished

    def interrupt(self) -> None:
        """The clients go first, so that none submits a job afterwards."""
        self._interrupted = True
        with suppress(Failed):
            if clients := sorted(self._clients):
                self._shell.run(f"kill {' '.join(clients)}; sleep 1")
            for application in sorted(self._applications):
                if not self._shell.run(f"timeout 30 yarn application -kill {application}").status:
                    self._applications.discard(application)
        for application in sorted(self._applications):
            log.warning("A copy may still be running. End it on the master: yarn application -kill %s", application)

    def _stop_if_interrupted(self) -> None:
        if self._interrupted:
            raise interrupted()
