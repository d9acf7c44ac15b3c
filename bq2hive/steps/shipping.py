"""Copies a wave's staged files into the warehouse, and proves that each arrived whole."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from posixpath import basename, dirname

from bq2hive.core.records import StagedFile
from bq2hive.core.sizes import counted, size_text
from bq2hive.systems.cluster import path_of, uri_like
from bq2hive.systems.connections import Connections
from bq2hive.systems.retries import retried

log = logging.getLogger(__name__)
_COPIES = 3


class Shipper:
    def __init__(self, systems: Connections) -> None:
        self._systems, self._site = systems, systems.site
        self._offers_checksums = not str(self._site.warehouse).startswith("file:")

    def ship(self, wave: str, files: Sequence[StagedFile], copied: Collection[str]) -> set[str]:
        """Checks every file, also those already `copied`. Returns the paths that would not arrive whole."""
        wanted = files
        for _ in range(_COPIES):
            if unsent := [file for file in wanted if file.path not in copied]:
                self.copy(wave, unsent)
            damaged, strays = retried(self._site.tuning, lambda: self._check(files, wanted))  # noqa: B023
            if unwanted := [*strays, *(self._uri(file.path) for file in damaged)]:
                retried(self._site.tuning, lambda: self._systems.cluster.remove(unwanted))
            if not damaged:
                break
            wanted, copied = damaged, ()
        return {file.path for file in damaged}

    def copy(self, wave: str, files: Sequence[StagedFile]) -> None:
        cluster, store, tuning = self._systems.cluster, self._systems.store, self._site.tuning
        log.info("Copying %s, %s", counted(len(files), "file"), size_text(sum(file.bytes for file in files)))
        if self._site.transfer == "distcp":
            retried(
                tuning, lambda: cluster.distcp(wave, f"{store.uri}/{wave}", len(files), sum(f.bytes for f in files))
            )
            return
        for batch in batches_by_size(files, self._site.master.wave_bytes):
            retried(tuning, lambda: cluster.put_through_disk(wave, store, batch))  # noqa: B023

    def _check(
        self, everything: Sequence[StagedFile], files: Sequence[StagedFile]
    ) -> tuple[list[StagedFile], list[str]]:
        """The files that are missing or damaged, and other files that Hive would read beside them."""
        cluster, patterns = self._systems.cluster, self._patterns(files)
        found: dict[str, object] = {}
        doubtful = list(files)
        if self._offers_checksums:
            found |= cluster.crc32c(patterns, len(files))
            doubtful = [file for file in files if found.get(self._path(file)) != file.crc32c]
            self._offers_checksums = len(doubtful) < len(files)
        if doubtful:
            # Hadoop 2, local disks and encryption zones have no sum that compares, so the bytes themselves are hashed.
            sizes = cluster.listing(patterns)
            found |= sizes
            whole = {self._uri(f.path): f.bytes for f in doubtful if sizes.get(self._path(f)) == f.bytes}
            hashes = cluster.sha256(whole) if whole else {}
            doubtful = [file for file in doubtful if hashes.get(self._path(file)) != file.sha256]
        ours = {self._path(file) for file in everything}
        return doubtful, [
            uri_like(self._uri(""), path) for path in found if path not in ours and basename(path)[0] not in "._"
        ]

    def _patterns(self, files: Sequence[StagedFile]) -> list[str]:
        """One glob for each load, or for each partition of a load so large that its check is shared out."""
        folders = defaultdict(set)
        for file in files:
            load = file.path.rsplit("/", len(file.partition) + 1)[0]
            folders[load + "/*" * len(file.partition)].add(dirname(file.path))
        globs = (inner if len(inner) > 1000 else {glob} for glob, inner in folders.items())
        return [self._uri(f"{folder}/*") for group in globs for folder in sorted(group)]

    def _uri(self, path: str) -> str:
        return f"{self._site.warehouse}/{path}"

    def _path(self, file: StagedFile) -> str:
        return path_of(self._uri(file.path))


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
