"""Cloud Storage may keep only part of a chunk, and says so in Range [Perform resumable uploads]."""

import re
from random import Random
from types import SimpleNamespace

import pytest

from bq2hive.systems.resumable_upload import ResumableUpload

UNIT = 256 << 10


class Session:
    def __init__(self, most_kept):
        self.most_kept, self.stored, self.is_complete = most_kept, b"", False

    def put(self, url, body, headers, timeout):
        first, last, total = re.fullmatch(r"bytes (\d+)-(\d+)/(.+)", headers["Content-Range"]).groups()
        data = b"".join(body)
        assert (int(first), int(last) - int(first) + 1, len(body)) == (len(self.stored), len(data), len(data))
        assert total != "*" or len(data) % UNIT == 0
        self.stored += data[: self.most_kept]
        self.is_complete = total == str(len(self.stored))
        kept = {} if self.is_complete else {"Range": f"bytes=0-{len(self.stored) - 1}"}
        return SimpleNamespace(ok=True, status_code=200 if self.is_complete else 308, headers=kept)


@pytest.mark.parametrize("most_kept", [UNIT, 9 * UNIT])
@pytest.mark.parametrize("sizes", [[1], [2 * UNIT], [UNIT, 0, 3 * UNIT], [100_001] * 17])
def test_every_byte_arrives_once(sizes, most_kept):
    blocks, session = [Random(size).randbytes(size) for size in sizes], Session(most_kept)
    upload = ResumableUpload(session, "url", 2 * UNIT, lambda put: put, 1)
    for block in blocks:
        upload.write(block)
    upload.finish()
    assert session.is_complete and session.stored == b"".join(blocks)
