"""`doctor`: tries each link in order, and carries one tiny file the whole way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from bq2hive.commands.doctor_google import GoogleLinks
from bq2hive.commands.doctor_hive import HiveLinks
from bq2hive.commands.resources import CommandResources
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed, explained
from bq2hive.core.model.definition import Definition, HiveColumn
from bq2hive.core.plan.records import StagedFile
from bq2hive.core.sql import hiveql
from bq2hive.core.values.encodings import ENCODINGS
from bq2hive.steps.deletion import NEVER_PUBLISHED
from bq2hive.steps.extract.datafiles import DataFile
from bq2hive.steps.probe.probe import FOLDER


@dataclass(frozen=True)
class Finding:
    """`status` is ok, failed, or skipped because a link that it needs has failed.

    For an assumption of the canary it is held, broken or not tried. Only what needs attention has a `reason`.
    """

    link: str
    status: str
    detail: str
    reason: str | None = None


def examine(site: Site, database: str | None, manifest: Manifest | None = None) -> Iterator[Finding]:
    hasty = site.model_copy(update={"tuning": site.tuning.model_copy(update={"attempts": 1})})
    with CommandResources(hasty, writes=True) as resources:
        links, working = _Links(resources, database, manifest), set[str]()
        try:
            for name, needs, attempt in links.in_order():
                missing = [need for need in needs if need not in working]
                finding = Finding(name, "skipped", f"needs {missing[0]}") if missing else _tried(name, attempt)
                if finding.status == "ok":
                    working.add(name)
                yield finding
        finally:
            if links.file:
                resources.waves.discard(resources.id, [links.file])


def _tried(name: str, attempt: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "ok", attempt())
    except Exception as error:
        return Finding(name, "failed", str(explained(error)), explained(error).reason)


class _Links:
    def __init__(self, resources: CommandResources, database: str | None, manifest: Manifest | None) -> None:
        self._google, self._hive = GoogleLinks(resources, manifest), HiveLinks(resources, database, manifest)
        self._resources, self._systems, self._site = resources, resources.systems, resources.site
        self._manifest, self._folder = manifest, f"{FOLDER}/{resources.id}"
        self.file: StagedFile | None = None

    def in_order(self) -> Iterator[tuple[str, tuple[str, ...], Callable[[], str]]]:
        yield "BigQuery", (), self._google.jobs
        yield "Read API", ("BigQuery",), self._google.read_api
        yield "tables", (), self._google.tables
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
        yield "Hive", (), self._hive.server
        if self._manifest:
            yield "rights", (), self._hive.rights
            yield "settings", ("Hive", "tables"), self._hive.settings
        if files:
            yield "Hive reads the file", ("transfer", "Hive"), self.hive_reads
        needs = "Hive reads the file" if self._site.route == "files" else "Hive"
        yield "formats", (needs, *["rights"] * bool(self._manifest)), self.formats

    def staging(self) -> str:
        store, wave = self._systems.store, self._resources.id
        spare = self._tiny_file("spare")
        store.sizes(f"{wave}/")
        store.open(f"{wave}/{spare.path}").close()
        self._resources.files.delete([f"{store.uri}/{wave}/{spare.path}"], NEVER_PUBLISHED, lambda: None)
        self.file = self._tiny_file("tiny")
        return f"wrote, listed, read and removed a file in {store.uri}"

    def _tiny_file(self, name: str) -> StagedFile:
        rows, path = pa.table({"id": [42]}), f"{self._folder}/{name}.parquet"
        file = DataFile(self._systems.store, self._resources.id, path, (), rows, ENCODINGS["parquet-int96"], "none")
        file.write(rows)
        return file.close()

    def master(self) -> str:
        return "logged in as " + self._systems.cluster.run("Logging in", "id -un").split()[-1]

    def warehouse(self) -> str:
        self._resources.waves.require_supported_hadoop()
        return str(self._site.warehouse)

    def transfer(self) -> str:
        assert self.file
        self._resources.waves.remove_later(f"{self._site.warehouse}/{self._folder}")
        # A file this small would not try the workers, which copy the large waves. The probe tries the other way.
        site = self._site.model_copy(update={"transfer": "distcp"}) if self._site.may_use_distcp else self._site
        with CommandResources(site, writes=False) as copying, copying.waves.join(self._resources.id) as member:
            member.deliver([self.file])
        return f"{site.transfer} copied it, and its checksum matches"

    def hive_reads(self) -> str:
        hive, table = self._systems.hive, self._hive.scratch.with_suffix("_doctor")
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
        profile = profiles.probing(route, self._hive.scratch, lambda: self._resources.waves)(route == "jdbc")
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
