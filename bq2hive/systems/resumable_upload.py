"""Sends a large object to Cloud Storage in chunks. Google's own writer would copy each byte three more times."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from google.api_core import exceptions
from google.api_core.retry import Retry

_CHUNK_UNIT = 256 << 10
_INCOMPLETE = 308


@dataclass(frozen=True)
class _Body:
    """Requests sends the blocks one by one, under their total length."""

    blocks: list[memoryview]

    def __iter__(self) -> Iterator[memoryview]:
        return iter(self.blocks)

    def __len__(self) -> int:
        return sum(map(len, self.blocks))


class ResumableUpload:
    """`url` is that of the upload's session. Each request is given `seconds`, and repeated as `retry` says."""

    def __init__(self, http: Any, url: str, chunk_bytes: int, retry: Retry, seconds: float) -> None:
        self._http, self._url, self._chunk_bytes, self._seconds = http, url, chunk_bytes, seconds
        self._put_patiently = retry(self._put)
        self._waiting, self._stored, self._size = deque[memoryview](), 0, 0

    def write(self, data: bytes) -> None:
        self._waiting.append(memoryview(data))
        self._size += len(data)
        # Something is always kept back, since only the last chunk may say how large the object is.
        while self._size - self._stored > self._chunk_bytes:
            self._put_patiently(self._chunk_bytes // _CHUNK_UNIT * _CHUNK_UNIT, "*")

    def finish(self) -> None:
        while self._stored < self._size:
            self._put_patiently(self._size - self._stored, str(self._size))

    def _put(self, length: int, total: str) -> None:
        blocks, left = [], length
        for block in self._waiting:
            blocks.append(block[:left])
            left -= len(blocks[-1])
        headers = {"Content-Range": f"bytes {self._stored}-{self._stored + length - 1}/{total}"}
        answer = self._http.put(self._url, _Body(blocks), headers=headers, timeout=self._seconds)
        if not answer.ok:
            raise exceptions.from_http_response(answer)
        # The service may keep less than it was sent, and then says how much.
        stored = int(answer.headers.get("Range", "=-1").partition("=")[2].removeprefix("0-")) + 1
        self._forget_up_to(stored if answer.status_code == _INCOMPLETE else self._size)

    def _forget_up_to(self, stored: int) -> None:
        if not self._stored < stored <= self._size:
            raise exceptions.ServiceUnavailable(f"{stored:,} bytes were kept, after {self._stored:,} before")
        while self._stored < stored:
            block = self._waiting.popleft()
            if rest := block[stored - self._stored :]:
                self._waiting.appendleft(rest)
            self._stored += len(block) - len(rest)
