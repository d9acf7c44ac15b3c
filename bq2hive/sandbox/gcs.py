"""A Cloud Storage stand-in with as much of the JSON API as the Python client and gsutil use."""

from __future__ import annotations

import base64
import hashlib
import sys
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import google_crc32c

from bq2hive.sandbox.rules import Rules
from bq2hive.sandbox.webserver import ApiError, Faults, Request, Response, Route, page, serve

BUCKET = "staging"


@dataclass
class _Object:
    name: str
    path: Path
    size: int = 0
    crc32c: Any = field(default_factory=google_crc32c.Checksum)
    md5: Any = field(default_factory=hashlib.md5)

    def append(self, data: bytes) -> None:
        with self.path.open("ab") as file:
            file.write(data)
        self.size += len(data)
        self.crc32c.update(data)
        self.md5.update(data)

    def hashes(self) -> dict[str, str]:
        digests = {"crc32c": self.crc32c.digest(), "md5Hash": self.md5.digest()}
        return {name: base64.b64encode(digest).decode() for name, digest in digests.items()}


class Storage:
    def __init__(self, root: Path, url: str) -> None:
        self._root, self._folder, self._url = root, root / "gcs", url
        self._folder.mkdir(exist_ok=True)
        self._objects: dict[str, _Object] = {}
        self._uploads: dict[str, _Object] = {}

    def routes(self) -> list[Route]:
        return [
            ("GET", r"/storage/v1/b/([^/]+)", self.get_bucket),
            ("GET", r"/storage/v1/b/([^/]+)/o", self.list_objects),
            ("GET", r"(?:/download)?/storage/v1/b/([^/]+)/o/(.+)", self.get_object),
            ("DELETE", r"/storage/v1/b/([^/]+)/o/(.+)", self.delete_object),
            ("POST", r"/upload/storage/v1/b/([^/]+)/o", self.insert_object),
            ("PUT", r"/upload/resumable/(\w+)", self.upload_chunk),
        ]

    def get_bucket(self, request: Request, bucket: str) -> dict[str, Any]:
        if bucket != BUCKET:
            raise ApiError(404, "The specified bucket does not exist.")
        return {"kind": "storage#bucket", "name": bucket, "location": "US"}

    def list_objects(self, request: Request, bucket: str) -> dict[str, Any]:
        rules = self._admit(request, bucket, "list")
        prefix, delimiter = request.query.get("prefix", ""), request.query.get("delimiter")
        items, folders = [], set()
        for name, stored in sorted(self._objects.copy().items()):
            if not name.startswith(prefix):
                continue
            if delimiter and delimiter in (rest := name[len(prefix) :]):
                folders.add(prefix + rest.split(delimiter)[0] + delimiter)
            else:
                hidden = stored.hashes() if rules.customer_managed_key else ()
                items.append({key: value for key, value in self._resource(stored).items() if key not in hidden})
        return page(request, items, "items", 1000) | {"prefixes": sorted(folders)}

    def get_object(self, request: Request, bucket: str, name: str) -> Any:
        stored = self._find(request, bucket, name, "get")
        if request.query.get("alt") != "media":
            return self._resource(stored)
        first, _, last = request.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        start, end = int(first), min(int(last or stored.size) + 1, stored.size)
        with stored.path.open("rb") as file:
            file.seek(start)
            data = file.read(end - start)
        headers = {"Content-Type": "application/octet-stream"}
        headers["X-Goog-Hash"] = "crc32c={crc32c},md5={md5Hash}".format(**stored.hashes())
        if "Range" not in request.headers or not data:
            return Response(data, 200, headers)
        return Response(data, 206, headers | {"Content-Range": f"bytes {start}-{end - 1}/{stored.size}"})

    def delete_object(self, request: Request, bucket: str, name: str) -> Response:
        self._find(request, bucket, name, "delete")
        self._objects.pop(name).path.unlink()
        return Response(status=204)

    def insert_object(self, request: Request, bucket: str) -> Any:
        self._admit(request, bucket, "create")
        upload = uuid.uuid4().hex
        if request.query["uploadType"] == "resumable":
            name = request.query.get("name") or request.json()["name"]
            self._uploads[upload] = _Object(name, self._folder / upload)
            return Response(headers={"Location": f"{self._url}/upload/resumable/{upload}"})
        declared, content = request.upload()
        stored = _Object(declared["name"], self._folder / upload)
        stored.append(content)
        if any(declared.get(name, digest) != digest for name, digest in stored.hashes().items()):
            raise ApiError(400, "Provided hash doesn't match calculated hash.")
        return self._commit(stored)

    def upload_chunk(self, request: Request, upload: str) -> Any:
        stored = self._uploads[upload]
        span, total = request.headers["Content-Range"].removeprefix("bytes ").split("/")
        if span != "*":
            stored.append(request.body[stored.size - int(span.split("-")[0]) :])
        if total == str(stored.size):
            return self._commit(stored)
        return Response(status=308, headers={"Range": f"bytes=0-{stored.size - 1}"} if stored.size else {})

    def _commit(self, stored: _Object) -> dict[str, Any]:
        self._objects[stored.name] = stored
        return self._resource(stored)

    def _admit(self, request: Request, bucket: str, verb: str) -> Rules:
        self.get_bucket(request, bucket)
        rules = Rules.of(self._root)
        if rules.requester_pays and "userProject" not in request.query:
            raise ApiError(400, "Bucket is a requester pays bucket but no user project provided.", "required")
        rules.require_on_objects(verb)
        return rules

    def _find(self, request: Request, bucket: str, name: str, verb: str) -> _Object:
        self._admit(request, bucket, verb)
        if name not in self._objects:
            raise ApiError(404, f"No such object: {bucket}/{name}")
        return self._objects[name]

    def _resource(self, stored: _Object) -> dict[str, Any]:
        return {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": stored.name,
            "size": str(stored.size),
            "generation": "1",
            "metageneration": "1",
            "etag": stored.path.name,
            "contentType": "application/octet-stream",
            "mediaLink": f"{self._url}/download/storage/v1/b/{BUCKET}/o/{quote(stored.name, safe='')}?alt=media",
            **stored.hashes(),
        }


if __name__ == "__main__":
    root, port = Path(sys.argv[1]), int(sys.argv[2])
    serve(root, port, Storage(root, f"https://localhost:{port}").routes(), Faults())
