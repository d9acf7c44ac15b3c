"""Gathers staged files into waves, so that many tables share each copy to the cluster and its JVM starts."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from posixpath import commonpath, dirname

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed, Transient
from bq2hive.core.plan.records import StagedFile
from bq2hive.core.sizes import counted
from bq2hive.core.stored.ledger import new_id
from bq2hive.steps.transfer.shipping import Shipper
from bq2hive.systems.cluster import Cluster
from bq2hive.systems.once import Once
from bq2hive.systems.retries import retried
from bq2hive.systems.storage import Store

# A wave closes when nobody is writing to it any more, or when its first finished table has waited this long.
_LINGER_SECONDS = 20
_QUIET_SECONDS = 0.05
# Each spends a dozen round trips to the master, one after the other.
_EAGER_WAVES_AT_ONCE = 16
# Files are at least this much smaller than BigQuery counts their rows, as a rule.
_LEAST_COMPRESSION = 2


@dataclass
class _Wave:
    id: str
    lease: Callable[[], None]
    without_a_job: bool = False
    writing: int = 0
    last_change: float = 0
    files: list[StagedFile] = field(default_factory=list)
    has_leader: bool = False
    damaged: Future[set[str]] = field(default_factory=Future)
    sent_ahead: set[str] = field(default_factory=set)


class WaveMember:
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
            due = self._waves.is_eager or time.monotonic() - self._waiting_since >= _LINGER_SECONDS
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


def _needs_no_lease() -> None:
    """For files under names that no other run can know."""


class Waves:
    """`delete` removes files that this command made and has not published, if the lease that it is given allows.

    `run_bytes` tells how much the command will read, if that is known.
    """

    def __init__(
        self,
        site: Site,
        cluster: Cluster,
        store: Store,
        delete: Callable[[Collection[str], Callable[[], None]], None],
        run_bytes: Callable[[], int | None] = lambda: None,
    ) -> None:
        self._site, self._cluster, self.store, self._delete = site, cluster, store, delete
        self._changed = threading.Condition()
        self._open: _Wave | None = None
        self._run_bytes = run_bytes
        self._copying = threading.Semaphore(2 if site.may_use_distcp and not site.bandwidth else 1)
        self._copying_eagerly = threading.Semaphore(_EAGER_WAVES_AT_ONCE)
        self._background, self._ahead = ThreadPoolExecutor(8, "tidy"), ThreadPoolExecutor(2, "ahead")
        self._prepared, self._supported = Once[None](), Once[None]()
        self._background.submit(self._get_ready)
        self._shipper = Shipper(site, cluster, store)
        self._leftovers: dict[str, Callable[[], None]] = {}

    @property
    def is_eager(self) -> bool:
        """A small run needs no job, so each table goes as soon as it can, while the others are still being read."""
        size = self._run_bytes()
        return size is not None and self._cluster.copies.need_no_job(0, size // _LEAST_COMPRESSION)

    def require_cluster(self) -> None:
        self._prepared.get(lambda: retried(self._site.tuning, self._cluster.prepare))

    def require_supported_hadoop(self) -> None:
        self.require_cluster()
        self._supported.get(self._cluster.require_supported_hadoop)

    @contextmanager
    def join(
        self, own_wave: str | None = None, lease: Callable[[], None] = _needs_no_lease, without_a_job: bool = False
    ) -> Iterator[WaveMember]:
        """A large table names a wave of its own, so that it holds up no other and can resume.

        Another run may resume such a wave, so it is copied and tidied only under the table's `lease`.
        A wave of a few tiny files may go `without_a_job`, which on YARN takes far longer than they do.
        """
        with self._changed:
            if own_wave is None:
                self._open = self._open or _Wave(new_id(), _needs_no_lease)
            wave = _Wave(own_wave, lease, without_a_job) if own_wave else self._open
            assert wave
            wave.writing += 1
        member = WaveMember(self, wave)
        try:
            yield member
        finally:
            if not member.delivered:
                self._done_writing(wave, ())

    def deliver(self, wave: _Wave, files: Sequence[StagedFile]) -> set[str]:
        """Returns the paths that would not arrive whole."""
        try:
            if files:
                self.require_cluster()
        except BaseException:
            self._done_writing(wave, ())
            raise
        if files and self.is_eager:
            self._done_writing(wave, ())
            return self._ship(wave, files, f"{commonpath([dirname(file.path) for file in files])}/")
        if self._done_writing(wave, files):
            self._deliver_for_all(wave)
        return wave.damaged.result() if files else set()

    def _deliver_for_all(self, wave: _Wave) -> None:
        """The first table to finish waits for the others and then copies for all of them."""
        try:
            self._gather(wave, time.monotonic() + _LINGER_SECONDS, close=False)
            with self._link():
                pass  # the wave stays open to more tables for as long as the link is busy
            # A table that is still writing may need the link itself, for the probe, so it is not held meanwhile.
            self._gather(wave, float("inf"), close=True)
            wave.damaged.set_result(self._ship(wave, wave.files, ""))
        except BaseException as error:
            wave.damaged.set_exception(error)

    def _ship(self, wave: _Wave, files: Sequence[StagedFile], folder: str) -> set[str]:
        if self._site.engine == "spark":  # a task that Spark repeated may have left files
            self.sweep(wave.id, folder, wave.lease, keep={file.path for file in files})
        with self._link():
            wave.lease()
            remove, without_a_job = (lambda uris: self._delete(uris, wave.lease)), wave.without_a_job or self.is_eager
            return self._shipper.ship(wave.id, files, wave.sent_ahead, remove, without_a_job)

    def send_ahead(self, wave: _Wave, files: Sequence[StagedFile]) -> Future[None]:
        """What fails here is copied with the rest, and everything is checked then."""

        def copy() -> None:
            with self._link():
                wave.lease()
                self._shipper.copy(wave.id, files)
            wave.sent_ahead.update(file.path for file in files)

        return self._ahead.submit(copy)

    def sweep(self, wave: str, folder: str, lease: Callable[[], None], keep: Collection[str] = ()) -> None:
        """Removes what is staged under a folder and not wanted: files of failed, repeated or converted writes."""
        unwanted = [path for path in self.store.sizes(f"{wave}/{folder}") if path.removeprefix(f"{wave}/") not in keep]
        self._delete([f"{self.store.uri}/{path}" for path in unwanted], lease)

    def discard(self, wave: str, files: Sequence[StagedFile], lease: Callable[[], None] = _needs_no_lease) -> None:
        """In the background. What fails here is left for `cleanup`."""
        self._background.submit(self._delete, [f"{self.store.uri}/{wave}/{file.path}" for file in files], lease)

    def remove_later(self, uri: str, lease: Callable[[], None] = _needs_no_lease) -> None:
        """Folders on the cluster that were never published go together, in one call at the end."""
        self._leftovers[uri] = lease

    def close(self) -> None:
        def require_every_lease() -> None:
            for lease in self._leftovers.values():
                lease()

        self._ahead.shutdown(cancel_futures=True)
        with suppress(Failed):  # `cleanup` finds what is left
            self._delete(self._leftovers, require_every_lease)
        self._background.shutdown()

    def _get_ready(self) -> None:
        self.require_cluster()
        self._cluster.copies.get_ready()

    def _link(self) -> threading.Semaphore:
        return self._copying_eagerly if self.is_eager else self._copying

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
