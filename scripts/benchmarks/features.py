"""Benchmarks of single features, each through the command line."""

from __future__ import annotations

import compileall
import io
import os
import secrets
import subprocess
import time
from collections.abc import Callable, Iterator
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import polars
import pyarrow as pa

from benchmarks import contest, workloads
from benchmarks.timing import Timed, bq2hive, fresh_database, require_rows, timed
from bq2hive.core.model.schema import SourceTable, TableName
from bq2hive.core.sql import hiveql
from bq2hive.sandbox import analyst
from bq2hive.sandbox.loading import load_table, parse_fields
from bq2hive.sandbox.made_up import FIRST_DAY, make_rows
from bq2hive.systems.connections import Connections

Results = Iterator[dict[str, Any]]
_RELEASE = "ec470cf"
_TEN_STRINGS = ", ".join(f"c{number} STRING" for number in range(10))


def _result(stage: str, done: Timed, contender: str = "bq2hive", **more: Any) -> dict[str, Any]:
    return {"stage": stage, "contender": contender, "seconds": done.seconds} | done.usage | more


def _run(root: Path, source: str, columns: str, rows: int, days: int = 0, **entry: Any) -> tuple[Timed, dict[str, Any]]:
    workloads.table(root, source, columns, rows, days)
    entry |= {"source": source, "database": fresh_database()}
    done, (table,) = bq2hive(root, "run", entry)
    assert table["rows"] == rows
    return done, entry


def memory(root: Path, systems: Connections) -> Results:
    for gigabytes in (0.5, 5):
        done, entry = _run(root, "memory.t", workloads.FLAT, rows := int(gigabytes * workloads.FLAT_ROWS_PER_GB))
        require_rows(root, {f"{entry['database']}.t": rows})
        yield _result(f"{gigabytes} GB", done)


def resync(root: Path, systems: Connections) -> Results:
    workloads.load(root, "many", 1.1)
    entry = {"source": "many.*", "database": fresh_database()}
    bq2hive(root, "run", entry)
    done, tables = bq2hive(root, "run", entry)
    yield _result("unchanged", done, rows_read=sum(table["rows_read"] for table in tables))
    yield _result("220 tables", bq2hive(root, "run", entry | {"database": fresh_database()})[0])
    workloads.table(root, "many.t7", "c0 INT64", 999)
    yield _result("one rerun", bq2hive(root, "run", entry, "--table", "many.t7", "--force")[0])
    rows = [{"id": number, "d": str(date(2023, 1, 1) + timedelta(number % 365))} for number in range(36_500)]
    resource = {"schema": {"fields": parse_fields("id INT64, d DATE")}, "timePartitioning": {"field": "d"}}
    entry = {"source": "year.t", "database": fresh_database()}
    for stage in ("365 days", "one day changed"):
        load_table(root, "year.t", resource, rows)
        done, (table,) = bq2hive(root, "run", entry)
        yield _result(stage, done, bytes_copied=table["bytes_copied"], rows_read=table["rows_read"])
        rows[100]["id"] = -1


def jdbc(root: Path, systems: Connections) -> Results:
    _run(root, "jdbc.warm", _TEN_STRINGS, 10, route="jdbc")
    for rows in (1_000_000, 5_000_000):
        done, entry = _run(root, "jdbc.t", _TEN_STRINGS, rows, route="jdbc")
        yield _result(f"{rows} rows", done, rows_per_second=rows / done.seconds)
    sample = analyst.query(root, f"SELECT * FROM {entry['database']}.t LIMIT 5000")
    tuples = ["(" + ",".join(hiveql.literal(value or "") for value in row) + ")" for row in sample]
    systems.hive.execute(f"CREATE TABLE {entry['database']}.plain ({_TEN_STRINGS}) STORED AS TEXTFILE")
    for count in (500, 2000, 5000):
        started = time.time()
        systems.hive.execute(f"INSERT INTO {entry['database']}.plain VALUES {','.join(tuples[:count])}", job=True)
        seconds = time.time() - started
        yield {
            "stage": f"{count} rows",
            "contender": "INSERT VALUES",
            "seconds": seconds,
            "rows_per_second": count / seconds,
        }


def recover(root: Path, systems: Connections) -> Results:
    database = fresh_database()
    folder = f"{systems.site.warehouse}/{database}"
    days = "\0".join(f"{folder}/n={FIRST_DAY + number}" for number in range(5000))
    systems.cluster.run("Making folders", "xargs -0 hadoop fs -mkdir -p", [days.encode()])
    systems.hive.execute(hiveql.create_database(database))
    ways = {
        "MSCK REPAIR": lambda table: ["sandbox", "sql", root, f"MSCK REPAIR TABLE {table}"],
        "bq2hive": lambda table: ["recover-partitions", table],
    }
    for number, (contender, arguments) in enumerate(ways.items()):
        table = f"{database}.t{number}"
        systems.hive.execute(f"CREATE EXTERNAL TABLE {table} (id int) PARTITIONED BY (n int) LOCATION '{folder}'")
        yield _result("5000 partitions", timed(root, ["-m", "bq2hive", *arguments(table)]), contender)
        assert len(analyst.query(root, f"SHOW PARTITIONS {table}")) == 5000


def wide(root: Path, systems: Connections) -> Results:
    yield _result("--help", timed(root, ["-m", "bq2hive", "--help"]))
    yield _result("7825 columns", _run(root, "wide.columns", ", ".join(f"c{n} FLOAT64" for n in range(7825)), 1000)[0])
    yield _result(
        "2M rows of text forms", _run(root, "wide.text", "a BIGNUMERIC, b BIGNUMERIC, t TIME, j JSON", 2_000_000)[0]
    )
    for file_format in ("orc", "parquet"):
        done, entry = _run(root, "wide.flat", workloads.FLAT, 2_000_000, format=file_format)
        yield _result(f"2M rows as {file_format}", done)
    done, (table,) = bq2hive(root, "verify", entry)
    yield _result("verify of 2M rows", done, bytes_to_read=table["bytes_to_read"], query_bytes=table["query_bytes"])
    for transfer in ("distcp", "gsutil", "sftp"):
        yield _result(f"2M rows by {transfer}", bq2hive(root, "run", entry, "--force", "--all", transfer=transfer)[0])


def exports(root: Path, systems: Connections) -> Results:
    numbers = np.random.default_rng(1).integers(0, 10**9, 100_000)
    rows = polars.DataFrame({"id": numbers, "price": numbers / 100, "name": numbers.astype(str)})
    for file_format in ("parquet", "avro"):
        for day in range(1, 21):
            getattr(rows, f"write_{file_format}")(content := io.BytesIO())
            upload = systems.store.create(f"{file_format}/202401{day:02}/000.{file_format}")
            upload.write(content.getvalue())
            upload.finish()
        table = f"{fresh_database()}.t"
        done = timed(root, ["-m", "bq2hive", "import", f"{systems.store.uri}/{file_format}", "--target", table])
        require_rows(root, {table: 20 * len(rows)})
        yield _result(f"2M rows from {file_format}", done)


def _released_code(root: Path) -> Path:
    """It needs a clone that has that commit."""
    (released := root / "released").mkdir(exist_ok=True)
    archive = subprocess.run(["git", "archive", _RELEASE, "bq2hive"], capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", released], input=archive.stdout, check=True)
    compileall.compile_dir(released, quiet=2)
    return released


def layouts(root: Path, systems: Connections) -> Results:
    """What ORC and sorting cost, taking turns with unsorted Parquet."""
    workloads.table(root, "layouts.t", workloads.FLAT, 5_000_000)
    for _ in range(3):
        for file_format in ("parquet", "orc"):
            for order in ([], ["account"]):
                entry = {"source": "layouts.t", "database": fresh_database(), "format": file_format, "sort_by": order}
                done, (table,) = bq2hive(root, "run", entry)
                yield _result(f"{file_format}, {'sorted' if order else 'unsorted'}", done, bytes=table["bytes_copied"])


def masks(root: Path, systems: Connections) -> Results:
    """One column of ten is hashed, and has a million distinct values."""
    fields, count = parse_fields(workloads.FLAT), 1_000_000
    rows = make_rows(SourceTable.from_api(TableName("sandbox", "masks", "t"), fields), fields, count)
    emails = pa.array([f"customer.{number}@example.com" for number in range(count)])
    load_table(root, "masks.t", fields, rows.set_column(rows.schema.get_field_index("name"), "name", emails))
    os.environ["BQ2HIVE_MASK_KEY"] = secrets.token_hex(32)
    for _ in range(3):
        for stage, mask in (("clear", {}), ("hashed", {"name": "hash"})):
            yield _result(
                stage, bq2hive(root, "run", {"source": "masks.t", "database": fresh_database(), "mask": mask})[0]
            )


def release(root: Path, systems: Connections) -> Results:
    """This code beside the last release's, taking turns."""
    released = _released_code(root)
    contest.prepare_bytes(systems, "many", workloads.load(root, "many", 1))
    contenders = [("release", released), ("bq2hive", None)]
    for round_number in range(6):
        for name, source in contenders[:: 1 if round_number % 2 else -1]:
            entry = {"source": "many.*", "database": fresh_database()}
            for stage, status in (("first load", "published"), ("unchanged", "unchanged")):
                done, tables = bq2hive(root, "run", entry, source=source, state_dir=f".state-{name}")
                assert {table["status"] for table in tables} == {status}
                if round_number:  # the first round has the probes, and warms Hive up
                    yield _result(stage, done, name)


FEATURES: dict[str, Callable[[Path, Connections], Results]] = {
    f.__name__: f for f in (memory, resync, jdbc, recover, exports, wide, layouts, masks, release)
}
