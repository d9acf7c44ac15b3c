"""Lists folders on the cluster for many tables in one command, since each command starts a JVM."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from bq2hive.core.errors import Failed
from bq2hive.systems.cluster import Cluster, escape_glob, path_of

log = logging.getLogger(__name__)
_GATHER_SECONDS = 0.05


@dataclass
class _Batch:
    folders: set[str] = field(default_factory=set)
    done: bool = False
    found: dict[str, dict[str, int | None]] | None = None


class SharedListing:
    """Whoever asks while a listing is under way joins the next one, so no answer is older than its question."""

    def __init__(self, cluster: Callable[[], Cluster]) -> None:
        self._cluster, self._next = cluster, _Batch()
        self._joining, self._listing = threading.Lock(), threading.Lock()

    def __call__(self, folders: Collection[str]) -> Mapping[str, int | None] | None:
        """Everything under the folders. None if the master cannot tell."""
        with self._joining:
            batch = self._next
            batch.folders.update(folders)
        with self._listing:
            if not batch.done:
                time.sleep(_GATHER_SECONDS)
                with self._joining:
                    self._next = _Batch()
                batch.done, batch.found = True, self._list(batch.folders)
        if batch.found is None:
            return None
        return {path: size for folder in folders for path, size in batch.found[path_of(folder)].items()}

    def _list(self, folders: Collection[str]) -> dict[str, dict[str, int | None]] | None:
        try:
            listing = self._cluster().listing([escape_glob(folder) for folder in sorted(folders)], "-R")
        except Failed as error:
            log.debug("Counting rows instead of listing files: %s", error.cause)
            return None
        found: dict[str, dict[str, int | None]] = {path_of(folder): {} for folder in folders}
        for path, size in listing.items():
            folder = path
            while folder and folder not in found:
                folder = folder.rpartition("/")[0]
            if folder:
                found[folder][path] = size
        return found
