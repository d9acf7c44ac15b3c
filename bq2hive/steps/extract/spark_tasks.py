"""What runs on Spark's executors. Only a small report goes back to the driver, never a row."""

from __future__ import annotations

import gc
import pickle
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from zipimport import zipimporter

import pyarrow as pa
import pyarrow.compute as pc

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Bq2HiveError, Transient
from bq2hive.core.model.schema import Field
from bq2hive.core.values.arrays import with_elements, with_fields
from bq2hive.core.values.hazards import DAY_MICROS
from bq2hive.steps.extract.extract import sinks_to
from bq2hive.steps.extract.filesink import FileSpec
from bq2hive.steps.extract.textsink import TextSpec
from bq2hive.steps.extract.write import Writer, WriteSpec
from bq2hive.systems.connections import Connections
from bq2hive.systems.read_api import ReadSession
from bq2hive.systems.spark import BeyondTheConnector

_GOOGLE_FILES = ("credentials_file", "access_token_file", "ca_file")
# Before 1900 the connector may move a TIMESTAMP, by days or by a zone's local mean time.
_FIRST_SAFE_MICROS = -25_566 * DAY_MICROS


@dataclass(frozen=True)
class ExecutorSite:
    """The site as an executor needs it, with the contents of the files that only the driver has."""

    site: bytes = field(repr=False)
    files: tuple[tuple[str, bytes], ...] = field(repr=False)

    @classmethod
    def of(cls, site: Site) -> ExecutorSite:
        paths = ((name, getattr(site.google, name)) for name in _GOOGLE_FILES)
        return cls(pickle.dumps(site), tuple((name, path.read_bytes()) for name, path in paths if path))


@lru_cache(maxsize=1)
def _connections(given: ExecutorSite) -> Connections:
    """Kept for as long as Spark reuses this Python worker. Workers are killed, so no secret may stay on disk."""
    site, folder = pickle.loads(given.site), Path(tempfile.mkdtemp(prefix="bq2hive-"))
    google = site.google.model_copy(update={name: folder / name for name, _ in given.files})
    systems = Connections(site.model_copy(update={"google": google}))
    try:
        for name, content in given.files:
            (folder / name).write_bytes(content)
        if given.files:
            systems.login  # noqa: B018
    finally:
        for name in set(_GOOGLE_FILES) - {"ca_file"}:
            (folder / name).unlink(missing_ok=True)
        if not google.ca_file:
            folder.rmdir()
    return systems


@dataclass(frozen=True)
class Task:
    site: ExecutorSite
    spec: WriteSpec
    output: FileSpec | TextSpec | None
    fields: tuple[Field, ...]
    session: ReadSession | None = None

    def write_connector_batches(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        report = self._write(map(self._as_bigquery_sends, batches))
        for _ in batches:
            pass  # Spark's writer thread fails the task if its reader leaves early
        yield pa.record_batch({"report": pa.array([report], pa.binary())})

    def write_stream(self, stream: str) -> bytes:
        assert self.session
        return self._write(_connections(self.site).read_api.batches(self.session, stream))

    def _write(self, batches: Iterable[pa.RecordBatch]) -> bytes:
        sizes: list[int] = []
        try:
            sink_for = sinks_to(_connections(self.site), self.output)
            writer = Writer(self.spec, sink_for, lambda rows, size: sizes.append(size))
            writer.consume(batches)
            return pickle.dumps((writer.finish(), sum(sizes)))
        except Transient:
            raise  # Spark repeats the task
        except (Bq2HiveError, BeyondTheConnector) as error:
            return pickle.dumps(error)
        finally:
            _forget_zip_importers()
            _spare_imports_from_collection()

    def _as_bigquery_sends(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return pa.record_batch(list(map(_restored, batch.columns, self.fields)), [field.name for field in self.fields])


def _forget_zip_importers() -> None:
    """Before each task Spark has every cached importer read its archive again, which outlasts a small table."""
    for path, finder in list(sys.path_importer_cache.items()):
        if isinstance(finder, zipimporter):
            del sys.path_importer_cache[path]


@cache
def _spare_imports_from_collection() -> None:
    """After each task Spark collects garbage, and searching all that is imported outlasts a small table too."""
    gc.collect()
    gc.freeze()


def _restored(values: pa.Array, source: Field) -> pa.Array:
    if pa.types.is_list(values.type):
        return with_elements(values, _restored(values.flatten(), source))
    if source.fields:
        return with_fields(
            values, list(map(_restored, values.flatten(), source.fields)), [f.name for f in source.fields]
        )
    if source.type == "TIME":
        return values.view(pa.time64("us"))
    if source.type == "TIMESTAMP" and (pc.min(values.view(pa.int64())).as_py() or 0) < _FIRST_SAFE_MICROS:
        raise BeyondTheConnector
    return values
