"""Files that BigQuery or Google Analytics exported to GCS, as a source of Arrow batches."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date

import pyarrow as pa

from bq2hive.core.config.manifest import matches
from bq2hive.core.errors import Refused
from bq2hive.core.model.schema import Field
from bq2hive.core.values import calendars
from bq2hive.core.values.arrow_fields import fields_from_arrow, plain_schema
from bq2hive.core.values.partitions import parse_name
from bq2hive.steps.extract.opening import open_file
from bq2hive.systems.storage import Bucket

_DAY = re.compile(r"(?<!\d)((?:19|20|21)\d\d)(?:[-_/](?:\w+=)?)?(\d\d)(?:[-_/](?:\w+=)?)?(\d\d)(?!\d)")
# Followed by an hour, or by the twelve digits with which BigQuery numbers an export's files.
_DAY_AND_MORE = re.compile(r"(?<!\d)((?:19|20|21)\d\d)(\d\d)(\d\d)(?:[01]\d|2[0-3]|\d{12})(?!\d)")
# As in Spark, a folder such as `_key=value` is not hidden.
_HIDDEN = re.compile(r"(?<![^/])(\.|_(?![^/]*=[^/]*/))")


@dataclass(frozen=True)
class Export:
    path: str
    bytes: int
    checksum: str

    def fingerprint(self, with_day: bool) -> str:
        """Equal for a copy under another name. It is stored in the ledger."""
        folders = [f"{name}={value}" for name, value in self.folder_values(with_day).items()]
        return " ".join([self.checksum, str(self.bytes), *[str(self.day)] * with_day, *folders])

    @property
    def day(self) -> date | None:
        return self._day_and_place[0]

    def folder_values(self, with_day: bool) -> dict[str, str | None]:
        """Spark and Hive keep a partition's values only in its `key=value` folders. Those of the day are left out."""
        start, end = self._day_and_place[1] if with_day else (0, 0)
        folders = re.finditer(r"(?<![^/])[^/=]+=([^/]*)(?=/)", self.path)
        others = [folder[0] for folder in folders if not start <= folder.start(1) <= folder.end(1) <= end]
        return parse_name("/".join(others)) if others else {}

    @property
    def _day_and_place(self) -> tuple[date | None, tuple[int, int]]:
        for found in (found for form in (_DAY, _DAY_AND_MORE) for found in reversed([*form.finditer(self.path)])):
            with suppress(ValueError):
                return date(*map(int, found.groups())), (found.start(), found.end(3))
        return None, (0, 0)


def list_exports(bucket: Bucket, pattern: str) -> list[Export]:
    """Everything in a folder, or what a pattern matches. Hidden names below it, such as _SUCCESS, are left out."""
    prefix = re.split(r"[*?]", pattern)[0]
    wanted = [pattern] if prefix != pattern else [pattern, f"{pattern}/*".lstrip("/")]
    named = prefix.rfind("/") + 1 if prefix != pattern else len(prefix)
    return [
        Export(path, size, checksum)
        for path, (size, checksum) in sorted(bucket.listing(prefix).items())
        if size and not _HIDDEN.search(path[named:]) and any(matches(one, path) for one in wanted)
    ]


def fields_of(bucket: Bucket, with_day: bool, export: Export) -> tuple[Field, ...]:
    with _named(export), bucket.open_in_place(export.path) as file:
        schema = plain_schema(open_file(file).schema)
        return fields_from_arrow(
            [*schema, *(pa.field(n, pa.string()) for n in _only_in_path(export, with_day, schema))]
        )


def batches_of(bucket: Bucket, with_day: bool, export: Export) -> Iterator[pa.RecordBatch]:
    with _named(export), bucket.open(export.path) as file:
        opened = open_file(file)
        from_folders = _only_in_path(export, with_day, opened.schema)
        for batch in opened.plain_batches():
            calendars.require_true_times(export.path, batch, opened.may_be_julian)
            for name, value in from_folders.items():
                batch = batch.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(batch)))
            yield batch


def _only_in_path(export: Export, with_day: bool, schema: pa.Schema) -> dict[str, str | None]:
    in_file = {name.lower() for name in schema.names}
    return {name: value for name, value in export.folder_values(with_day).items() if name not in in_file}


@contextmanager
def _named(export: Export) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, OSError, zlib.error, pa.ArrowException) as error:
        # Arrow's messages can quote a value.
        told = (
            str(error).splitlines()[0]
            if type(error) is ValueError
            else "it is damaged, or holds what Arrow cannot read"
        )
        remedy = "Export it again, or leave it out with a narrower pattern."
        raise Refused(
            f"Cannot import {export.path}: {told}.",
            remedy,
            "bad_file",
            examples="" if type(error) is ValueError else str(error)[:200],
        ) from None
