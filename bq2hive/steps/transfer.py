"""Carries staged files to the cluster in waves, so that many tables share each JVM start, and proves their arrival."""

from __future__ import annotations

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from posixpath import basename, dirname

from bq2hive.core.errors import Failed, Transient
from bq2hive.core.ledger import new_id
from bq2hive.core.records import StagedFile
from bq2hive.core.sizes import counted, size_text
from bq2hive.systems.cluster import path_of, uri_like
from bq2hive.systems.connections import Connections
from bq2hive.systems.retries import retried

log = logging.getLogger(__name__)
# A wave closes when nobody is writing to it any more, or when its first finished table has waited this long.
_LINGER_SECONDS = 20
_QUIET_SECONDS = 0.05
_COPIES = 3


@dataclass
class _Wave:
    id: str
    writing: int = 0
    last_change: float = 0
    files: list[StagedFile] = field(default_factory=list)
    has_leader: bool = False
    damaged: Future[set[str]] = field(default_factory=Future)
    sent_ahead: set[str] = field(default_factory=set)


class Berth:
    """One table's place in a wave. Its files are staged under `wave`."""

    def __init__(self, waves: Waves, wave: _Wave) -> None:
        self._waves, self._wave, self.wave = waves, wave, wave.id
        self.delivered = False
        self._lock, self._waiting, self._waiting_since = threading.Lock(), list[StagedFile](), 0.0
        self._ahead: Future[None] | None = None

    def send_ahead(self, files: Sequence[StagedFile]) -> None:
        """Takes a large table's finished files, so that the link is busy while the rest of the table is read."""
        with self._lock:
            self._waiting_since = self._waiting_since if self._waiting else time.monotonic()
            self._waiting += files
            due = time.monotonic() - self._waiting_since >= _LINGER_SECONDS
            if due and self._waiting and (self._ahead is None or self._ahead.done()):
                self._ahead, self._waiting = self._waves.send_ahead(self._wave, self._waiting), []

    def deliver(self, files: Sequence[StagedFile]) -> None:
        """Returns once every file is whole in the warehouse."""
        self.delivered = True
        wait(filter(None, [self._ahead]))
        damaged = self._waves.deliver(self._wave, files)
        if bad := [file.path for file in files if file.path in damaged]:
            cause = f"{counted(len(bad), 'file')} did not arrive whole, such as {bad[0]}."
            raise Transient(cause, "Check the link and the cluster's disks.", "checksum_mismatch")


class Waves:
    def __init__(self, systems: Connections) -> None:
        self._systems, self._site = systems, systems.site
        self._changed = threading.Condition()
        self._open: _Wave | None = None
        alone = self._site.bandwidth or self._site.transfer != "distcp"
        self._copying = threading.Semaphore(1 if alone else 2)
        self._background, self._ahead = ThreadPoolExecutor(8, "tidy"), ThreadPoolExecutor(2, "ahead")
        self._ready = self._background.submit(retried, self._site.tuning, lambda: systems.cluster.prepare())
        self._offers_checksums = not str(self._site.warehouse).startswith("file:")
        self._leftovers: list[str] = []

    def require_cluster(self) -> None:
        self._ready.result()

    @contextmanager
    def join(self, own_wave: str | None = None) -> Iterator[Berth]:
        """A large table names a wave of its own, so that it holds up no other and can resume."""
        with self._changed:
            if own_wave is None:
                self._open = self._open or _Wave(new_id())
            wave = _Wave(own_wave) if own_wave else self._open
            assert wave
            wave.writing += 1
        berth = Berth(self, wave)
        try:
            yield berth
        finally:
            if not berth.delivered:
                self._done_writing(wave, ())

    def deliver(self, wave: _Wave, files: Sequence[StagedFile]) -> set[str]:
        """The first table to finish waits for the others and then copies for all of them."""
        if self._done_writing(wave, files):
            try:
                self._gather(wave, time.monotonic() + _LINGER_SECONDS, close=False)
                with self._copying:
                    self._gather(wave, float("inf"), close=True)
                    self.require_cluster()
                    wave.damaged.set_result(self._ship(wave))
            except BaseException as error:
                wave.damaged.set_exception(error)
        return wave.damaged.result() if files else set()

    def send_ahead(self, wave: _Wave, files: Sequence[StagedFile]) -> Future[None]:
        """What fails here is copied with the rest, and everything is checked then."""

        def copy() -> None:
            with self._copying:
                self._copy(wave.id, files)
            wave.sent_ahead.update(file.path for file in files)

        return self._ahead.submit(copy)

    def sweep(self, wave: str, folder: str, keep: Collection[str] = ()) -> None:
        """Removes what is staged under a folder and not wanted: files of failed, repeated or converted writes."""
        store = self._systems.store
        unwanted = [path for path in store.sizes(f"{wave}/{folder}") if path.removeprefix(f"{wave}/") not in keep]
        list(self._background.map(store.delete, unwanted))

    def discard(self, wave: str, files: Sequence[StagedFile]) -> None:
        """In the background. What fails here is left for `cleanup`."""
        for file in files:
            self._background.submit(self._systems.store.delete, f"{wave}/{file.path}")

    def remove_later(self, uri: str) -> None:
        """Folders on the cluster that nothing points at go together, in one call at the end."""
        self._leftovers.append(uri)

    def close(self) -> None:
        self._ahead.shutdown(cancel_futures=True)
        with suppress(Failed):  # `cleanup` finds what is left
            self._systems.cluster.remove(self._leftovers)
        self._background.shutdown()

    def _done_writing(self, wave: _Wave, files: Sequence[StagedFile]) -> bool:
        with self._changed:
            wave.writing, wave.last_change = wave.writing - 1, time.monotonic()
            wave.files += files
            leads = bool(files) and not wave.has_leader
            wave.has_leader |= leads
            self._changed.notify_all()
            return leads

    def _gather(self, wave: _Wave, deadline: float, close: bool) -> None:
        with self._changed:
            if close and self._open is wave:
                self._open = None
            quiet = _QUIET_SECONDS if self._open is wave else 0
            while (wave.writing or time.monotonic() < wave.last_change + quiet) and time.monotonic() < deadline:
                self._changed.wait(_QUIET_SECONDS)

    def _ship(self, wave: _Wave) -> set[str]:
        wanted = wave.files
        for _ in range(_COPIES):
            if unsent := [file for file in wanted if file.path not in wave.sent_ahead]:
                self._copy(wave.id, unsent)
            wave.sent_ahead.clear()
            damaged, strays = retried(self._site.tuning, lambda: self._check(wave.files, wanted))  # noqa: B023
            if unwanted := [*strays, *(self._uri(file.path) for file in damaged)]:
                retried(self._site.tuning, lambda: self._systems.cluster.remove(unwanted))
            if not damaged:
                break
            wanted = damaged
        return {file.path for file in damaged}

    def _copy(self, wave: str, files: Sequence[StagedFile]) -> None:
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
