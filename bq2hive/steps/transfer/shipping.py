"""Copies a wave's staged files into the warehouse, and proves that each arrived whole."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import PurePosixPath
from posixpath import basename, dirname

from bq2hive.core.config.site import Site
from bq2hive.core.plan.records import StagedFile
from bq2hive.core.sizes import counted, size_text
from bq2hive.systems.cluster import Cluster, path_of, uri_like
from bq2hive.systems.retries import retried
from bq2hive.systems.storage import Store

log = logging.getLogger(__name__)
_COPIES = 3
_MOST_FOLDERS_IN_A_GLOB = 200


Remove = Callable[[Collection[str]], None]
"""Removes files that this command made and has not published, by URI."""


class Shipper:
    def __init__(self, site: Site, cluster: Cluster, store: Store) -> None:
        self._site, self._cluster, self._store = site, cluster, store
        self._offers_checksums = not str(site.warehouse).startswith("file:")

    def ship(
        self, wave: str, files: Sequence[StagedFile], copied: Collection[str], remove: Remove, without_a_job: bool
    ) -> set[str]:
        """Checks every file, also those already `copied`. Returns the paths that would not arrive whole."""
        wanted = files
        for _ in range(_COPIES):
            if unsent := [file for file in wanted if file.path not in copied]:
                self.copy(wave, unsent, without_a_job)
            damaged, strays = retried(self._site.tuning, lambda: self._check(files, wanted))  # noqa: B023
            if unwanted := [*strays, *(self._uri(file.path) for file in damaged)]:
                retried(self._site.tuning, lambda: remove(unwanted))
            if not damaged:
                break
            wanted, copied = damaged, ()
        return {file.path for file in damaged}

    def copy(self, wave: str, files: Sequence[StagedFile], without_a_job: bool = False) -> None:
        cluster, store, tuning = self._cluster, self._store, self._site.tuning
        size = sum(file.bytes for file in files)
        told = f"Copying {counted(len(files), 'file')}, {size_text(size)}"
        if cluster.copies.need_no_job(len(files), size):
            log.debug("%s, by Hadoop's client on the master", told)
        else:
            log.info("%s", told)
        if self._site.may_use_distcp:
            sizes = {file.path: file.bytes for file in files}
            retried(tuning, lambda: cluster.copies.from_the_bucket(wave, f"{store.uri}/{wave}", sizes, without_a_job))
            return
        for batch in batches_by_size(files, self._site.master.wave_bytes):
            retried(tuning, lambda: cluster.copies.put_through_disk(wave, store, batch))  # noqa: B023

    def _check(
        self, everything: Sequence[StagedFile], files: Sequence[StagedFile]
    ) -> tuple[list[StagedFile], list[str]]:
        """The files that are missing or damaged, and other files that Hive would read beside them."""
        cluster, patterns = self._cluster, self._patterns(files)
        found: dict[str, object] = {}
        doubtful = list(files)
        if self._offers_checksums:
            found |= cluster.crc32c(patterns, len(files))
            doubtful = [file for file in files if found.get(self._path(file)) != file.crc32c]
        if doubtful:
            # Hadoop 2, local disks and encryption zones have no sum that compares, so the bytes themselves are hashed.
            sizes = cluster.listing(patterns)
            found |= sizes
            whole = {self._uri(f.path): f.bytes for f in doubtful if sizes.get(self._path(f)) == f.bytes}
            hashes = cluster.sha256(whole) if whole else {}
            damaged = [file for file in doubtful if hashes.get(self._path(file)) != file.sha256]
            if len(damaged) < len(doubtful) == len(files):
                self._offers_checksums = False
            doubtful = damaged
        ours = {self._path(file) for file in everything}
        loads = {path_of(self._uri(_load_of(file))) for file in files if not _is_marker(file.path)}
        strays = (path for path in found if path not in ours and not _is_marker(path))
        inside = (path for path in strays if not loads.isdisjoint(map(str, PurePosixPath(path).parents)))
        return doubtful, [uri_like(self._uri(""), path) for path in inside]

    def _patterns(self, files: Sequence[StagedFile]) -> list[str]:
        """One glob for each load, or for each partition of a load so large that its check is shared out.

        A marker is named by itself, since its folder is not a load's and may hold other people's partitions.
        """
        folders, markers = defaultdict(set), []
        for file in files:
            if _is_marker(file.path):
                markers.append(self._uri(file.path))
            else:
                folders[_load_of(file) + "/*" * len(file.partition)].add(dirname(file.path))
        globs = (inner if len(inner) > _MOST_FOLDERS_IN_A_GLOB else {glob} for glob, inner in folders.items())
        return [self._uri(f"{folder}/*") for group in globs for folder in sorted(group)] + markers

    def _uri(self, path: str) -> str:
        return f"{self._site.warehouse}/{path}"

    def _path(self, file: StagedFile) -> str:
        return path_of(self._uri(file.path))


def _load_of(file: StagedFile) -> str:
    return file.path.rsplit("/", len(file.partition) + 1)[0]


def _is_marker(path: str) -> bool:
    """Hive reads no file with such a name."""
    return basename(path).startswith((".", "_"))


def batches_by_size(files: Sequence[StagedFile], limit: int) -> Iterator[dict[str, int]]:
    batch: dict[str, int] = {}
    size = 0
    for file in files:
        if batch and size + file.bytes > limit:
            yield batch
            batch, size = {}, 0
        batch[file.path] = file.bytes
        size += file.bytes
    yield batch
