"""The stand-in's tables on disk. Every load is a new version, which gives it time travel."""

from __future__ import annotations

import hashlib
import json
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bq2hive.core.model.schema import SourceTable, TableName
from bq2hive.sandbox.webserver import ApiError

_LEGACY_NAMES = {"INT64": "INTEGER", "FLOAT64": "FLOAT", "BOOL": "BOOLEAN", "STRUCT": "RECORD"}
_ID_FORMATS = {"hour": "%Y%m%d%H", "day": "%Y%m%d", "month": "%Y%m", "year": "%Y"}


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def too_early(name: TableName, at_ms: int, first_ms: int) -> ApiError:
    table = f"{name.project}:{name.dataset}.{name.table}@{at_ms}"
    return ApiError(400, f"Invalid time travel timestamp {at_ms} for table {table}. Cannot read before {first_ms}")


@dataclass(frozen=True)
class Version:
    """`resource` is the Table resource. Its `sandbox` entry holds what the real API does not show there."""

    name: TableName
    path: Path

    @cached_property
    def resource(self) -> dict[str, Any]:
        return dict(json.loads(self.path.read_text()))

    @cached_property
    def table(self) -> SourceTable:
        return SourceTable.from_api(self.name, self.resource)

    @property
    def has_rows(self) -> bool:
        return self.path.with_suffix(".arrow").exists()

    @property
    def row_policies(self) -> list[str]:
        return list(self.resource["sandbox"].get("rowAccessPolicies", ()))

    def partitions_as_listed(self) -> dict[str, dict[str, Any]]:
        """Google's counts can lag. Those of the partitions in `sandbox.uncounted` are still 0."""
        extra = self.resource["sandbox"]
        lagging = extra.get("uncounted", ())
        return {key: part | ({"rows": 0} if key in lagging else {}) for key, part in extra["partitions"].items()}

    def as_shown(self) -> dict[str, Any]:
        shown = {key: value for key, value in self.resource.items() if key != "sandbox"}
        extra = self.resource["sandbox"]
        lagging = sum(part["rows"] for key, part in extra["partitions"].items() if key in extra.get("uncounted", ()))
        return shown | {"numRows": str(self.table.rows - lagging)}

    def rows(self) -> pa.Table:
        """All rows, as a query sees them. Those in the streaming buffer come last."""
        return pa.ipc.open_file(pa.memory_map(str(self.path.with_suffix(".arrow")))).read_all()


_version = lru_cache(maxsize=4096)(Version)


class Store:
    def __init__(self, root: Path) -> None:
        self._root, self.sandbox = root / "bigquery", root

    def all_tables(self) -> list[Version]:
        projects = sorted(folder.name for folder in self._root.glob("*"))
        return [
            one for project in projects for dataset in self.datasets(project) for one in self.tables(project, dataset)
        ]

    def datasets(self, project: str) -> list[str]:
        return sorted(folder.name for folder in (self._root / project).glob("[!_]*"))

    def add_dataset(self, project: str, dataset: str, location: str | None = None) -> str:
        """Returns its location, which is settled by whoever comes first."""
        marker = self._root / project / dataset / "location"
        marker.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            marker.symlink_to(location or "US")  # made in one step, so no reader finds it empty
        return self.location(project, dataset)

    def location(self, project: str, dataset: str) -> str:
        marker = self._folder(project, dataset) / "location"
        return str(marker.readlink()) if marker.is_symlink() else "US"

    def tables(self, project: str, dataset: str) -> list[Version]:
        names = sorted({path.parent.name for path in self._folder(project, dataset).glob("*/*.json")})
        found = []
        for name in names:
            with suppress(ApiError):  # a temporary table may go meanwhile
                found.append(self.get(TableName(project, dataset, name)))
        return found

    def get(self, name: TableName, at_ms: int | None = None) -> Version:
        if at_ms is not None and at_ms > now_ms():
            raise ApiError(400, f"Invalid snapshot time {at_ms} for table {name}. Cannot read in the future.")
        paths = sorted(self._root.joinpath(*name).glob("*.json"))
        if not paths:
            raise ApiError(404, f"Not found: Table {name.project}:{name.dataset}.{name.table}")
        if at_ms is not None and at_ms < int(paths[0].stem):
            raise too_early(name, at_ms, int(paths[0].stem))
        return _version(name, [path for path in paths if at_ms is None or int(path.stem) <= at_ms][-1])

    def _folder(self, project: str, dataset: str) -> Path:
        if not (folder := self._root / project / dataset).is_dir():
            raise ApiError(404, f"Not found: Dataset {project}:{dataset}")
        return folder

    def put_statement(self, name: TableName, sql: str) -> None:
        """A routine or a model is kept as the statement that creates it."""
        self.add_dataset(name.project, name.dataset)
        (self._folder(*name[:2]) / f"{name.table}.sql").write_text(sql)

    def statements(self, project: str, dataset: str) -> dict[str, str]:
        return {path.stem: path.read_text() for path in sorted(self._folder(project, dataset).glob("*.sql"))}

    def statement(self, name: TableName) -> str | None:
        path = self._root.joinpath(*name[:2], f"{name.table}.sql")
        return path.read_text() if path.is_file() else None

    def delete(self, name: TableName) -> None:
        shutil.rmtree(self.get(name).path.parent)

    def put(self, name: TableName, resource: dict[str, Any], rows: pa.Table | None) -> Version:
        """Replaces a table. Partitions whose rows are the same keep their modification time."""
        location = self.add_dataset(name.project, name.dataset, resource.get("location"))
        folder = self._root.joinpath(*name)
        folder.mkdir(exist_ok=True)
        before = self.get(name).resource if any(folder.glob("*.json")) else {}
        table = SourceTable.from_api(name, resource)
        buffered = int(resource.get("streamingBuffer", {}).get("estimatedRows", 0))
        counted = rows.slice(0, max(0, len(rows) - buffered)) if rows is not None and table.stored else pa.table({})
        partitions = dict(_partitions(table, counted))
        if rows is not None:
            with pa.ipc.new_file(folder / "incoming", rows.schema) as writer:
                writer.write_table(rows, max_chunksize=65_536)
        time.sleep(0.001)  # so that no two versions, and no earlier snapshot, share this millisecond
        now = now_ms()
        for key, partition in partitions.items():
            old = before.get("sandbox", {}).get("partitions", {}).get(key, {})
            partition["modified"] = old["modified"] if old.get("digest") == partition["digest"] else now
        stored: dict[str, Any] = {"type": "TABLE"} | resource | {"location": location}
        stored |= {
            "kind": "bigquery#table",
            "schema": {"fields": list(map(_as_the_api_spells, resource.get("schema", {}).get("fields", ())))},
            "id": f"{name.project}:{name.dataset}.{name.table}",
            "tableReference": {"projectId": name.project, "datasetId": name.dataset, "tableId": name.table},
            "numRows": str(len(counted)),
            "numBytes": str(counted.nbytes),
            "creationTime": before.get("creationTime", str(now)),
            "sandbox": resource.get("sandbox", {}) | {"partitions": partitions},
        }
        if before.get("sandbox", {}).keys() & {"rowAccessPolicies", "hadRowAccessPolicies"}:
            stored["sandbox"]["hadRowAccessPolicies"] = True
        same = before and stored | {"lastModifiedTime": before["lastModifiedTime"]} == before
        stored["lastModifiedTime"] = before["lastModifiedTime"] if same else str(now)
        path = folder / f"{now:015}.json"
        if rows is not None:
            (folder / "incoming").rename(path.with_suffix(".arrow"))
        (folder / "incoming").write_text(json.dumps(stored))
        (folder / "incoming").rename(path)
        return _version(name, path)


def _as_the_api_spells(field: dict[str, Any]) -> dict[str, Any]:
    kind = field["type"].upper()
    children = {"fields": list(map(_as_the_api_spells, field["fields"]))} if field.get("fields") else {}
    return {"mode": "NULLABLE"} | field | {"type": _LEGACY_NAMES.get(kind, kind)} | children


def _partitions(table: SourceTable, rows: pa.Table) -> Iterable[tuple[str, dict[str, Any]]]:
    if not len(rows):
        return
    groups = [("", rows)]
    if table.partitioning:
        numbered = pa.table({"id": _partition_ids(table, rows), "row": np.arange(len(rows))})
        grouped = numbered.group_by("id", use_threads=False).aggregate([("row", "list")])
        ordered = rows.take(pc.list_flatten(grouped["row_list"]))
        sizes = pc.list_value_length(grouped["row_list"]).to_numpy()
        spans = zip(grouped["id"].to_pylist(), np.cumsum(sizes), sizes, strict=True)
        groups = [(key, ordered.slice(end - size, size)) for key, end, size in spans]
    for key, part in groups:
        digest = hashlib.sha256()
        for batch in part.to_batches(max_chunksize=65_536):
            # Taking every row drops whatever of its neighbours a slice still holds.
            digest.update(batch.take(np.arange(len(batch))).serialize())
        yield key, {"rows": len(part), "bytes": part.nbytes, "digest": digest.hexdigest()[:16]}


def _partition_ids(table: SourceTable, rows: pa.Table) -> pa.Array:
    by = table.partitioning
    assert by
    values = rows[next(name for name in rows.column_names if name.lower() == by.column.lower())].combine_chunks()
    if by.unit == "range":
        starts = [
            str(n - (n - by.start) % by.interval) if n is not None and by.start <= n < by.end else "__UNPARTITIONED__"
            for n in values.to_pylist()
        ]
        return pc.if_else(values.is_null(), "__NULL__", pa.array(starts))
    moments = values.cast(pa.timestamp("us"))
    in_range = pc.and_(pc.greater_equal(pc.year(moments), 1960), pc.less(pc.year(moments), 2160))
    return pc.if_else(in_range, pc.strftime(moments, _ID_FORMATS[by.unit]), "__UNPARTITIONED__").fill_null("__NULL__")
