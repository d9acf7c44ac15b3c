"""`doctor`: tries each link in order, and carries one tiny file the whole way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from bq2hive.commands.resources import CommandResources
from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed, explained
from bq2hive.core.model.definition import Definition, HiveColumn
from bq2hive.core.model.names import Target
from bq2hive.core.plan.records import StagedFile
from bq2hive.core.sql import hiveql
from bq2hive.core.values.encodings import ENCODINGS
from bq2hive.steps.extract.datafiles import DataFile
from bq2hive.steps.probe.probe import FOLDER


@dataclass(frozen=True)
class Finding:
    """`status` is ok, failed, or skipped because a link that it needs has failed."""

    link: str
    status: str
    detail: str
    reason: str | None = None


def examine(site: Site, database: str) -> Iterator[Finding]:
    hasty = site.model_copy(update={"tuning": site.tuning.model_copy(update={"attempts": 1})})
    with CommandResources(hasty, writes=True) as resources:
        links, working = _Links(resources, database), set[str]()
        for name, needs, attempt in links.in_order():
            if missing := [need for need in needs if need not in working]:
                yield Finding(name, "skipped", f"needs {missing[0]}")
                continue
            try:
                finding = Finding(name, "ok", attempt())
                working.add(name)
            except Exception as error:
                finding = Finding(name, "failed", str(explained(error)), explained(error).reason)
            yield finding
        if links.file:
            resources.waves.discard(resources.id, [links.file])


class _Links:
    def __init__(self, resources: CommandResources, database: str) -> None:
        self._resources, self._systems, self._site = resources, resources.systems, resources.site
        self._scratch, self._folder = Target(database, resources.lease.name), f"{FOLDER}/{resources.id}"
        self.file: StagedFile | None = None

    def in_order(self) -> Iterator[tuple[str, tuple[str, ...], Callable[[], str]]]:
        yield "BigQuery", (), self.bigquery
        yield "Read API", ("BigQuery",), self.read_api
        if self._site.engine == "spark":
            yield (
                "Spark",
                (),
                lambda: f"{self._resources.engine and self._systems.spark.session.version}; executors are ready",
            )
        files = not self._site.lacks_for_files()
        if files:
            yield "staging", (), self.staging
            yield "master", (), self.master
            yield "warehouse", ("master",), self.warehouse
            yield "transfer", ("staging", "warehouse"), self.transfer
        yield "Hive", (), self.hive
        if files:
            yield "Hive reads the file", ("transfer", "Hive"), self.hive_reads
        needs = "Hive reads the file" if self._site.route == "files" else "Hive"
        yield "formats", (needs,), self.formats

    def bigquery(self) -> str:
        self._systems.bigquery.now_ms()
        return f"ran a query in {self._systems.bigquery.project}"

    def read_api(self) -> str:
        with self._systems.bigquery.materialised("SELECT 1 AS one", None, "A test query") as table:
            api = self._systems.read_api
            session = api.open(table.name, ["one"], "", None, 1)
            return f"read {sum(len(batch) for stream in session.streams for batch in api.batches(session, stream))} row"

    def staging(self) -> str:
        rows, path = pa.table({"id": [42]}), f"{self._folder}/tiny.parquet"
        file = DataFile(self._systems.store, self._resources.id, path, (), rows, ENCODINGS["parquet-int96"], "none")
        file.write(rows)
        self.file = file.close()
        return f"wrote a file to {self._systems.store.uri}"

    def master(self) -> str:
        return "logged in as " + self._systems.cluster.run("Logging in", "id -un").split()[-1]

    def warehouse(self) -> str:
        self._resources.waves.require_cluster()
        return str(self._site.warehouse)

    def transfer(self) -> str:
        assert self.file
        self._resources.waves.remove_later(f"{self._site.warehouse}/{self._folder}")
        with self._resources.waves.join(self._resources.id) as member:
            member.deliver([self.file])
        return f"{self._site.transfer} copied it, and its checksum matches"

    def hive(self) -> str:
        version, zone, _ = self._resources.profiles.server
        self._resources.take_lease([self._scratch])
        return f"version {version}, time zone {zone or 'unknown'}; may create tables in {self._scratch.database}"

    def hive_reads(self) -> str:
        hive, table = self._systems.hive, self._scratch._replace(table=f"{self._scratch.table}_doctor")
        definition = Definition((HiveColumn("id", "bigint"),), (), "parquet")
        hive.scratch(hiveql.create_table(table, definition, f"{self._site.warehouse}/{self._folder}"))
        try:
            if hive.query(f"SELECT id FROM {hiveql.table_name(table)}") != [(42,)]:
                remedy = "Give `warehouse` its full URI, with the name service that both use."
                raise Failed("Hive sees another file system than the master does.", remedy, "read_back_mismatch")
        finally:
            hive.scratch(hiveql.drop_table(table))
        return "and gets its value"

    def formats(self) -> str:
        profiles, route = self._resources.profiles, self._site.route
        profiles.forget()
        profile = profiles.probing(route, self._scratch, lambda: self._resources.waves)(route == "jdbc")
        if not profile.readings:
            raise Failed("Hive read none of the test files right.", "--verbose shows its errors.", "no_usable_format")
        lines = []
        for reading in profile.readings:
            places: dict[str, list[str]] = {}
            for hazard in sorted(reading.misread):
                places.setdefault(str(hazard), []).append(hazard.place)
            wrong = [
                kind if "column" in where else f"{kind} (in {' or '.join(where)} columns)"
                for kind, where in places.items()
            ]
            lines.append(f"{reading.encoding.name} is right" + (f" except for: {'; '.join(wrong)}" if wrong else ""))
        summary = "nothing to do: each table gets an encoding that is right for its values, or is refused with a remedy"
        return "\n".join([summary, *lines])
