"""Where files wait for the transfer: a folder in Cloud Storage, or on this machine when no bucket is needed."""

from __future__ import annotations

import base64
import hashlib
import io
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Protocol

import google_crc32c
from google.api_core import exceptions
from google.auth.credentials import Credentials

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed, Transient
from bq2hive.systems import google

# A file up to the first size goes in one request. A larger one goes in chunks, each of which costs a round trip.
_ONE_REQUEST, _CHUNK = 8 << 20, 32 << 20
_PERMISSION = "roles/storage.objectAdmin on the bucket"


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


class Bucket:
    def __init__(self, site: Site, login: Credentials, uri: str) -> None:
        from google.cloud.storage import Client
        from google.cloud.storage.retry import DEFAULT_RETRY

        self.uri = uri
        name, _, prefix = uri.removeprefix("gs://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        options = {"api_endpoint": site.google.storage_endpoint} if site.google.storage_endpoint else None
        client = Client(site.bigquery.project, login, google.session(site.google, login), client_options=options)
        self._bucket = client.bucket(name)
        first = max(site.tuning.first_retry_seconds, 0.01)
        # Every name is new and written once, so any request may be repeated.
        self._retry = DEFAULT_RETRY.with_delay(first).with_timeout(first * 2**site.tuning.attempts)

    def create(self, path: str) -> Upload:
        blob, resumable = self._bucket.blob(self._prefix + path), None

        def send(data: bytes) -> None:
            nonlocal resumable
            with self._errors("Writing", path):
                resumable = resumable or blob.open("wb", _CHUNK, ignore_flush=True, retry=self._retry, checksum=None)
                resumable.write(data)

        def finish(tail: bytes, crc32c: str) -> None:
            with self._errors("Writing", path):
                if resumable:
                    resumable.write(tail)
                    resumable.close()
                    blob.reload(retry=self._retry)
                else:
                    blob.upload_from_string(tail, "application/octet-stream", retry=self._retry, checksum=None)
            if base64.b64decode(blob.crc32c or "").hex() != crc32c:
                raise Transient(f"{self.uri}/{path} did not arrive whole.", reason="checksum_mismatch")

        return Upload(send, finish)

    def open(self, path: str) -> IO[bytes]:
        file = tempfile.SpooledTemporaryFile(_CHUNK)  # noqa: SIM115
        with self._errors("Reading", path):
            self._bucket.blob(self._prefix + path).download_to_file(file, retry=self._retry)
        file.seek(0)
        return file

    @contextmanager
    def open_in_place(self, path: str) -> Iterator[IO[bytes]]:
        """Fetches only the parts that are read, such as a header or a footer."""
        with (
            self._errors("Reading", path),
            self._bucket.blob(self._prefix + path).open("rb", 1 << 17, retry=self._retry) as file,
        ):
            yield file

    def delete(self, path: str) -> None:
        with self._errors("Removing", path), suppress(exceptions.NotFound):
            self._bucket.delete_blob(self._prefix + path, retry=self._retry)

    def sizes(self, prefix: str) -> dict[str, int]:
        return {path: size for path, (size, _) in self.listing(prefix).items()}

    def listing(self, prefix: str) -> dict[str, tuple[int, str]]:
        """Each object's size and checksum."""
        with self._errors("Listing", prefix):
            blobs = self._bucket.list_blobs(prefix=self._prefix + prefix, retry=self._retry)
            return {blob.name.removeprefix(self._prefix): (blob.size, blob.crc32c) for blob in blobs}

    @contextmanager
    def _errors(self, doing: str, path: str) -> Iterator[None]:
        from google.cloud.storage.exceptions import DataCorruption, InvalidResponse

        with google.errors(f"{doing} {self.uri}/{path}", _PERMISSION):
            try:
                yield
            except InvalidResponse as error:
                raise exceptions.from_http_response(error.response) from error
            except exceptions.RetryError as error:
                raise Failed(f"{doing} {self.uri}: {error.cause}", "Run again later.", "google_unavailable") from error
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
