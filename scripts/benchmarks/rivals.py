"""What bq2hive is measured against. Each runs as a process: rivals.py NAME SITE DATASET DATABASE TABLE...

Each prints the time at which its extraction ended.
"""

from __future__ import annotations

import json
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import load_yaml
from bq2hive.core.model.definition import Definition, HiveColumn
from bq2hive.core.model.names import Target
from bq2hive.core.model.schema import TableName
from bq2hive.core.sql import hiveql
from bq2hive.sandbox import toolchain
from bq2hive.systems.connections import Connections
from bq2hive.systems.spark import CodeGeneration

_TABLES_AT_ONCE = 16


def _with_gcs(site: Site, root: Path, tuned: bool) -> Site:
    """Spark as bq2hive starts it, with the GCS connector and files that Hive can read."""
    hadoop = {p[0].text: p[1].text for p in ElementTree.parse(root / "hadoop/core-site.xml").getroot()}
    settings = {f"spark.hadoop.{key}": value for key, value in hadoop.items() if str(key).startswith("fs.gs")} | {
        "spark.hadoop.fs.gs.operation.move.enable": "false",
        # fake-gcs-server can take many seconds over a large file's last chunks.
        "spark.hadoop.fs.gs.http.read-timeout": "120000",
        "spark.sql.parquet.writeLegacyFormat": "true",
    }
    if tuned:
        settings |= {
            "spark.hadoop.mapreduce.fileoutputcommitter.algorithm.version": "2",
            "spark.hadoop.mapreduce.fileoutputcommitter.marksuccessfuljobs": "false",
            "spark.sql.maxConcurrentOutputFileWriters": "8",
            # Files and chunks as large as ours: fake-gcs-server hashes a whole file again for each chunk.
            "spark.sql.files.maxRecordsPerFile": "3000000",
            "spark.hadoop.fs.gs.outputstream.upload.chunk.size": str(32 << 20),
        }
    jars = [*site.spark.jars, toolchain.shaded_jar(toolchain.GCS_CONNECTOR)]
    spark = site.spark.model_copy(update={"jars": jars, "settings": settings | site.spark.settings})
    return site.model_copy(update={"spark": spark})


def _write(
    systems: Connections, dataset: str, name: str, folder: str, code: CodeGeneration = CodeGeneration.FULL
) -> Any:
    site = systems.site
    streams = 1 if code is CodeGeneration.NONE else site.tuning.workers
    frame = systems.spark.table(TableName(site.bigquery.project, dataset, name), [], "", None, streams, code)
    (frame.write.partitionBy("d") if dataset == "partitioned" else frame.write).parquet(folder)
    return frame


def _definition(frame: Any, dataset: str) -> Definition:
    columns = [HiveColumn(field.name, field.dataType.simpleString()) for field in frame.schema]
    keys = tuple(column for column in columns if column.name == "d" and dataset == "partitioned")
    return Definition(tuple(column for column in columns if column not in keys), keys, "parquet")


def tuned_spark(site: Site, root: Path, dataset: str, database: str, tables: Sequence[str]) -> None:
    """With everything that made our own Spark engine faster on small tables."""
    systems = Connections(_with_gcs(site, root, tuned=True))
    threading.Thread(target=systems.cluster.copies.get_ready).start()
    systems.run_bytes = 0 if dataset == "many" else None
    code = {"many": CodeGeneration.NONE, "nested": CodeGeneration.FOR_STRUCTS}.get(dataset, CodeGeneration.FULL)
    folder = f"{site.staging}/{database}/{database}"
    with ThreadPoolExecutor(_TABLES_AT_ONCE) as pool:
        frames = list(pool.map(lambda name: _write(systems, dataset, name, f"{folder}/{name}", code), tables))
    _copy_and_create(systems, dataset, database, tables, frames)


def plain_spark(site: Site, root: Path, dataset: str, database: str, tables: Sequence[str]) -> None:
    """A loop of df.write.parquet in one session, on Spark's own settings."""
    systems, folder = Connections(_with_gcs(site, root, tuned=False)), f"{site.staging}/{database}/{database}"
    _copy_and_create(systems, dataset, database, tables, [_write(systems, dataset, n, f"{folder}/{n}") for n in tables])


def _copy_and_create(
    systems: Connections, dataset: str, database: str, tables: Sequence[str], frames: Sequence[Any]
) -> None:
    print(time.time())
    site, wave = systems.site, f"{systems.site.staging}/{database}"
    with ThreadPoolExecutor(site.hive.connections) as pool:
        definitions = [_definition(frame, dataset) for frame in frames]
        listed = systems.store.sizes(f"{database}/")
        files = {path.partition("/")[2]: size for path, size in listed.items() if not path.endswith("/")}
        systems.cluster.copies.from_the_bucket(database, wave, files)
        systems.hive.execute(hiveql.create_database(database))

        def create(name: str, definition: Definition) -> None:
            target, folder = Target(database, name), f"{site.warehouse}/{database}/{name}"
            days = {part[2:] for path in files for part in path.split("/") if part.startswith("d=")}
            places = {(day,): f"{folder}/d={day}" for day in days}
            systems.hive.execute(hiveql.create_table(target, definition, folder))
            for statement in hiveql.add_partitions(target, definition.key_names, places):
                systems.hive.execute(statement)

        list(pool.map(create, tables, definitions))


def recipe(site: Site, root: Path, dataset: str, database: str, tables: Sequence[str]) -> None:
    systems = Connections(_with_gcs(site, root, tuned=False))
    systems.spark  # noqa: B018
    print(time.time())  # the one cost that does not grow with the number of tables
    for name in tables:
        _write(systems, dataset, name, f"{site.staging}/{database}/{name}")
    for name in tables:
        folder = f"{site.warehouse}/{database}/{name}"
        systems.cluster.run(
            "Copying", f"hdfs dfs -rm -r -f {folder}; hadoop distcp {site.staging}/{database}/{name} {folder}"
        )
        subprocess.run(
            [sys.executable, __file__, "recipe-ddl", root / "site.yaml", dataset, database, name], check=True
        )


def recipe_ddl(site: Site, root: Path, dataset: str, database: str, tables: Sequence[str]) -> None:
    """The sandbox's metastore is inside HiveServer2, so the new Spark session sends its DDL there."""
    systems, target = Connections(site), Target(database, tables[0])
    folder = f"{site.warehouse}/{database}/{target.table}"
    definition = _definition(systems.spark.session.read.parquet(folder), dataset)
    repair = [f"MSCK REPAIR TABLE {hiveql.table_name(target)}"] * bool(definition.keys)
    for statement in (hiveql.create_database(database), hiveql.create_table(target, definition, folder), *repair):
        systems.hive.execute(statement)


def floor(site: Site, root: Path, dataset: str, database: str, tables: Sequence[str]) -> None:
    """Copies the files that bq2hive's last run left in staging, and runs its DDL without the shadow tables."""
    last = json.loads((root / "last_run.json").read_text())
    systems = Connections(site.model_copy(update={"warehouse": f"{site.warehouse}/{database}"}))
    print(time.time())
    for wave, files in last["waves"].items():
        systems.cluster.copies.from_the_bucket(wave, f"{site.staging}/{wave}", files)
    patterns = [f"{systems.site.warehouse}/*/*/loads/*{'/*' * (1 + (dataset == 'partitioned'))}"]
    assert systems.cluster.crc32c(patterns, 1)
    systems.hive.execute(hiveql.create_database(database))

    def create(table: dict[str, Any]) -> None:
        old_database, name = table["target"].split(".")
        for statement in table["ddl"][:-1]:
            moved = statement.replace(str(site.warehouse), str(systems.site.warehouse))
            systems.hive.execute(moved.replace(f"`{old_database}`.`{name}__bq2hive_new`", f"{database}.{name}"))
        systems.hive.query(f"SELECT * FROM {database}.{name} LIMIT 5")

    with ThreadPoolExecutor(site.hive.connections) as pool:
        list(pool.map(create, last["tables"]))


if __name__ == "__main__":
    rival, site_file, source, destination, *names = sys.argv[1:]
    globals()[rival.replace("-", "_")](
        load_yaml(Path(site_file), Site), Path(site_file).parent, source, destination, names
    )
