"""Makes the canary's tables, and reads them as a run would: by an engine, into staging."""

from __future__ import annotations

import io
import json
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import pyarrow.parquet as pq

from bq2hive.commands.resources import CommandResources
from bq2hive.core.config.manifest import Entry
from bq2hive.core.errors import Failed
from bq2hive.core.model.names import Target
from bq2hive.core.model.schema import SourceTable, TableName
from bq2hive.core.plan.layout import Layout, build_layout
from bq2hive.core.plan.modes import Overwrite
from bq2hive.core.plan.records import TableRequest, Written
from bq2hive.core.plan.units import Read, SourceUnit, plan_reads
from bq2hive.core.values.encodings import ENCODINGS
from bq2hive.steps.check.in_bigquery import DigestQuery
from bq2hive.steps.check.verify import Digests
from bq2hive.steps.deletion import NEVER_PUBLISHED
from bq2hive.steps.extract.extract import Engine, Extraction, Extractor
from bq2hive.steps.extract.filesink import FileSpec
from bq2hive.steps.extract.write import WriteSpec
from bq2hive.steps.probe.probe import FOLDER
from bq2hive.steps.survey import survey
from bq2hive.systems.bigquery import BigQuery

Row = Mapping[str, Any]
_LIFETIME_MS = 3_600_000


class CouldNotSetUp(Failed):
    """Nothing has been learnt about the assumption."""


@dataclass(frozen=True)
class Tables:
    resources: CommandResources
    engines: Sequence[Engine]

    @property
    def bigquery(self) -> BigQuery:
        return self.resources.systems.bigquery

    def create(self, fields: Sequence[Row], rows: Sequence[Row] = (), **resource: Any) -> TableName:
        """It expires within the hour, even if this process dies."""
        from google.cloud.bigquery import Table

        name = self.bigquery.new_temporary_name("canary")
        resource |= {
            "tableReference": {"projectId": name.project, "datasetId": name.dataset, "tableId": name.table},
            "schema": {"fields": list(fields)},
            "expirationTime": str(time.time_ns() // 10**6 + _LIFETIME_MS),
        }
        self._write("tables.create", lambda client: client.create_table(Table.from_api_repr(resource), retry=None))
        if rows:
            self.load(name, rows)
        return name

    def load(self, name: TableName, rows: Sequence[Row]) -> None:
        from google.cloud.bigquery import LoadJobConfig

        lines = "\n".join(map(json.dumps, rows)).encode()
        options = {"size": len(lines), "job_config": LoadJobConfig(source_format="NEWLINE_DELIMITED_JSON")}
        self._write(
            "tables.updateData",
            lambda client: client.load_table_from_file(io.BytesIO(lines), str(name), **options).result(),
        )

    def stream(self, name: TableName, rows: Sequence[Row]) -> None:
        if self._write("tables.updateData", lambda client: client.insert_rows_json(str(name), rows, retry=None)):
            raise CouldNotSetUp("BigQuery did not take the streamed rows.", reason="google_rejected")

    def now_ms(self, name: TableName) -> int:
        return self.bigquery.now_ms(self.bigquery.location([name[:2]]))

    def units(self, name: TableName, snapshot_ms: int) -> dict[str, SourceUnit]:
        request = TableRequest(name, Target(name.dataset, name.table), Entry(source=str(name)), Overwrite(), (name,))
        table = survey.look_up(self.bigquery, request, name)
        if (units := survey.units_without_a_query(request, [table], snapshot_ms)) is not None:
            return units
        listed = survey.list_partitions(self.bigquery, [table])[name.table]
        return survey.units_of_partitions(self.bigquery, table, listed, snapshot_ms)

    def read(
        self, name: TableName, snapshot_ms: int | None = None, only: Collection[str] = (), slices: int = 1
    ) -> list[list[Row]]:
        """The rows that each engine staged, under BigQuery's names. `only` names the units to read."""
        snapshot_ms = snapshot_ms or self.now_ms(name)
        units = [unit for key, unit in self.units(name, snapshot_ms).items() if not only or key in only]
        if not units:
            return [[] for _ in self.engines]
        table, tuning = units[0].table, self.resources.site.tuning
        reads = plan_reads(units, not only, table.fields, "", tuning)
        if slices > 1:
            reads = [replace(read, bytes=slices * tuning.slice_bytes) for read in reads]
        return [self._staged(table, reads, engine, snapshot_ms) for engine in self.engines]

    def digests(self, name: TableName) -> tuple[Digests, Digests]:
        """Of a table with no partitions: as BigQuery takes them, and from its downloaded rows."""
        snapshot_ms = self.now_ms(name)
        (unit,) = self.units(name, snapshot_ms).values()
        (read,) = plan_reads([unit], True, unit.table.fields, "", self.resources.site.tuning)
        layout = _layout_of(unit.table)
        extraction = Extraction(WriteSpec(layout.columns, digests="rows"), None, snapshot_ms, lambda *counts: None)
        downloaded = self._extract(self.engines[0], [read], extraction).digests
        return DigestQuery(read, layout, layout.columns).run(self.bigquery, snapshot_ms), downloaded

    def remove_everything(self) -> None:
        store, wave = self.resources.systems.store, self.resources.id
        self.bigquery.remove_temporary_tables()
        staged = [f"{store.uri}/{path}" for path in store.sizes(f"{wave}/")]
        self.resources.files.delete(staged, NEVER_PUBLISHED, lambda: None)

    def _staged(self, table: SourceTable, reads: Sequence[Read], engine: Engine, snapshot_ms: int) -> list[Row]:
        resources, tuning = self.resources, self.resources.site.tuning
        columns = _layout_of(table).columns
        names, encoding = tuple(column.name for column in columns), ENCODINGS["parquet-int64"]
        files = FileSpec(
            resources.id, f"{FOLDER}/{resources.id}", (), names, frozenset(), encoding, "snappy", tuning.file_bytes
        )
        written = self._extract(engine, reads, Extraction(WriteSpec(columns), files, snapshot_ms, lambda *counts: None))
        rows = []
        for file in written.files:
            with resources.systems.store.open(f"{resources.id}/{file.path}") as staged:
                rows += pq.read_table(staged).rename_columns([column.source.name for column in columns]).to_pylist()
        return sorted(rows, key=lambda row: row["id"] or 0)

    def _extract(self, engine: Engine, reads: Sequence[Read], extraction: Extraction) -> Written:
        with closing(Extractor(self.bigquery, engine, self.resources.site.tuning)) as extractor:
            return extractor.extract(reads, extraction)

    def _write(self, permission: str, action: Any) -> Any:
        try:
            return self.bigquery.with_client("Making a test table", f"bigquery.{permission}", action)
        except Failed as error:
            raise CouldNotSetUp(error.cause, error.remedy, error.reason) from error


def _layout_of(table: SourceTable) -> Layout:
    return build_layout(table, Entry(source=str(table.name), partition_by=[]), {})
