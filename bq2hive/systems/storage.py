"""Where files wait for the transfer: a folder in Cloud Storage, or on this machine when no bucket is needed."""

from __future__ import annotations

import base64
import hashlib
import io
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Protocol

import google_crc32c
from google.api_core import exceptions
from google.api_core.retry import Retry
from google.auth.credentials import Credentials

from bq2hive.core.config.site import Site, Tuning
from bq2hive.core.errors import Failed, Transient
from bq2hive.systems import google
from bq2hive.systems.google_errors import errors
from bq2hive.systems.google_permissions import Need
from bq2hive.systems.resumable_upload import ResumableUpload

# A file up to the first size goes in one request. A larger one goes in chunks, each of which costs a round trip.
_ONE_REQUEST, _CHUNK = 8 << 20, 32 << 20
_REQUEST_SECONDS = 60


class Upload(io.RawIOBase):
    """A file being written. It hashes what passes through, and keeps the tail so that the footer can be read back."""

    def __init__(self, send: Callable[[bytes], None], finish: Callable[[bytes, str], None]) -> None:
        self._send, self._finish = send, finish
        self._pending: list[bytes] = []
        self._crc32c, self._sha256 = google_crc32c.Checksum(), hashlib.sha256()
        self._holding = False
        self.size = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Any) -> int:
        self._pending.append(bytes(data))
        self.size += len(data)
        if self.size >= _ONE_REQUEST and not self._holding:
            self._send(self._take())
        return len(data)

    def hold_tail(self) -> None:
        self._holding = True

    def finish(self) -> tuple[bytes, str, str]:
        """Stores the file. Returns its tail, its CRC32C and its SHA-256."""
        tail = self._take()
        crc32c = self._crc32c.digest().hex()
        self._finish(tail, crc32c)
        return tail, crc32c, self._sha256.hexdigest()

    def _take(self) -> bytes:
        data, self._pending = b"".join(self._pending), []
        self._crc32c.update(data)
        self._sha256.update(data)
        return data


class Store(Protocol):
    """Paths are relative to `uri`."""

    uri: str

    def create(self, path: str) -> Upload: ...
    def open(self, path: str) -> IO[bytes]: ...
    def delete(self, path: str) -> None: ...
    def sizes(self, prefix: str) -> dict[str, int]: ...


class _Attempts:
    """Has the client repeat a request as often as the site allows. Its own deadline is shorter than one time-out."""

    def __init__(self, tuning: Tuning) -> None:
        self._allowed, self.failed = tuning.attempts, 0
        # Every name is new and written once, so any request may be repeated.
        self.retry = Retry(self._may_pass, initial=max(2 * tuning.first_retry_seconds, 0.01), timeout=None)

    def _may_pass(self, error: Exception) -> bool:
        self.failed += 1
        try:
            with _as_api_errors("A request", None):
                raise error
        except Exception as explained:
            return isinstance(explained, Transient) and self.failed < self._allowed


@contextmanager
def _as_api_errors(doing: str, need: Need | None) -> Iterator[None]:
    from google.cloud.storage.exceptions import InvalidResponse

    with errors(doing, need):
        try:
            yield
        except InvalidResponse as error:
            raise exceptions.from_http_response(error.response) from error


class Bucket:
    """`paying_project` is billed for reading a bucket whose requester pays."""

    def __init__(self, site: Site, login: Credentials, uri: str, paying_project: str | None = None) -> None:
        from google.cloud.storage import Client

        self.uri, self._tuning, self._paying_project = uri, site.tuning, paying_project
        name, _, prefix = uri.removeprefix("gs://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        options = {"api_endpoint": site.google.storage_endpoint} if site.google.storage_endpoint else None
        self._http = google.session(site.google, login)
        client = Client(site.bigquery.project, login, self._http, client_options=options)
        self._bucket = client.bucket(name, paying_project)

    def create(self, path: str) -> Upload:
        blob, attempts = self._bucket.blob(self._prefix + path), _Attempts(self._tuning)
        resumable: ResumableUpload | None = None
        options: dict[str, Any] = {"retry": attempts.retry, "checksum": None, "timeout": _REQUEST_SECONDS}

        def send(data: bytes) -> None:
            nonlocal resumable
            attempts.failed = 0
            with self._errors("Writing", path, "create"):
                if resumable is None:
                    url = blob.create_resumable_upload_session("application/octet-stream", **options)
                    resumable = ResumableUpload(self._http, url, _CHUNK, attempts.retry, _REQUEST_SECONDS)
                resumable.write(data)

        def finish(tail: bytes, crc32c: str) -> None:
            with self._errors("Writing", path, "create"):
                if resumable:
                    resumable.write(tail)
                    resumable.finish()
                    blob.reload(retry=self._retry())
                else:
                    blob.upload_from_string(tail, "application/octet-stream", **options)
            if base64.b64decode(blob.crc32c or "").hex() != crc32c:
                raise Transient(f"{self.uri}/{path} did not arrive whole.", reason="checksum_mismatch")

        return Upload(send, finish)

    def open(self, path: str) -> IO[bytes]:
        file = tempfile.SpooledTemporaryFile(_CHUNK)  # noqa: SIM115
        with self._errors("Reading", path, "get"):
            self._bucket.blob(self._prefix + path).download_to_file(file, retry=self._retry())
        file.seek(0)
        return file

    @contextmanager
    def open_in_place(self, path: str) -> Iterator[IO[bytes]]:
        """Fetches only the parts that are read, such as a header or a footer."""
        with (
            self._errors("Reading", path, "get"),
            self._bucket.blob(self._prefix + path).open("rb", 1 << 17, retry=self._retry()) as file,
        ):
            yield file

    def delete(self, path: str) -> None:
        with self._errors("Removing", path, "delete"), suppress(exceptions.NotFound):
            self._bucket.delete_blob(self._prefix + path, retry=self._retry())

    def sizes(self, prefix: str) -> dict[str, int]:
        return {path: blob.size for path, blob in self._blobs(prefix).items()}

    def listing(self, prefix: str) -> dict[str, tuple[int, str]]:
        """Each object's size and checksum."""

        def fetch_checksum(path: str) -> None:
            with self._errors("Looking up", path, "get"):
                blobs[path].reload(retry=self._retry())

        blobs = self._blobs(prefix)
        # A listing leaves out the checksum of an object under a customer-managed key.
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(fetch_checksum, [path for path, blob in blobs.items() if blob.crc32c is None]))
        return {path: (blob.size, blob.crc32c) for path, blob in blobs.items()}

    def _blobs(self, prefix: str) -> dict[str, Any]:
        with self._errors("Listing", prefix, "list"):
            blobs = self._bucket.list_blobs(prefix=self._prefix + prefix, retry=self._retry())
            return {blob.name.removeprefix(self._prefix): blob for blob in blobs}

    def _retry(self) -> Retry:
        return _Attempts(self._tuning).retry

    @contextmanager
    def _errors(self, doing: str, path: str, verb: str) -> Iterator[None]:
        from google.cloud.storage.exceptions import DataCorruption

        need = Need(f"storage.objects.{verb}", f"gs://{self._bucket.name}", self._paying_project or "")
        try:
            with _as_api_errors(f"{doing} {self.uri}/{path}", need):
                yield
        except Transient as error:  # the client has used up the attempts
            raise Failed(error.cause, error.remedy, error.reason) from error
        except DataCorruption as error:
            raise Transient(f"{self.uri}/{path} did not arrive whole.", reason="checksum_mismatch") from error


class LocalFolder:
    def __init__(self, folder: Path) -> None:
        self._folder, self.uri, self._folders_change = folder, str(folder), threading.Lock()

    def create(self, path: str) -> Upload:
        file = self._folder / path
        with self._folders_change:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"")

        def append(data: bytes, crc32c: str = "") -> None:
            with file.open("ab") as output:
                output.write(data)

        return Upload(append, append)

    def open(self, path: str) -> IO[bytes]:
        try:
            return (self._folder / path).open("rb")
        except FileNotFoundError:
            raise Failed(f"The staged file {self._folder / path} has gone.", "Run again.", "not_found") from None

    def delete(self, path: str) -> None:
        with self._folders_change:
            (self._folder / path).unlink(missing_ok=True)
            with suppress(OSError):
                for folder in Path(path).parents[:-1]:
                    (self._folder / folder).rmdir()

    def sizes(self, prefix: str) -> dict[str, int]:
        with self._folders_change:
            files = (file for file in (self._folder / prefix).rglob("*") if file.is_file())
            return {str(file.relative_to(self._folder)): file.stat().st_size for file in files}
