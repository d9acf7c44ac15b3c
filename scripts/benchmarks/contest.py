"""One round of one workload: each contender moves the same tables, and its result is counted in Hive."""

from __future__ import annotations

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.timing import Timed, bq2hive, fresh_database, require_rows, timed
from bq2hive.core.model.schema import TableName
from bq2hive.sandbox.lifecycle import PROJECT
from bq2hive.systems.cluster import uri_like
from bq2hive.systems.connections import Connections

CONTENDERS = ("bq2hive", "floor", "tuned-spark", "bq2hive-spark", "plain-spark", "recipe")
_ONLY_ON = {"recipe": ["many"], "plain-spark": ["many", "large"]}
_ON_A_FIRST_RUN = ("bq2hive", "tuned-spark")
_RECIPE_TABLES = _TABLES_COUNTED = 5


def prepare_bytes(systems: Connections, workload: str, tables: Sequence[str]) -> None:
    """A first read leaves the stand-in with every batch serialised, for all contenders alike."""
    for name in tables:
        session = systems.read_api.open(TableName(PROJECT, workload, name), [], "", None, 1)
        for stream in session.streams:
            sum(map(len, systems.read_api.batches(session, stream)))


def play(
    root: Path, systems: Connections, workload: str, tables: Sequence[str], contenders: Sequence[str], is_first: bool
) -> Iterator[dict[str, Any]]:
    """Before a first run, bq2hive forgets all that it knows of the site."""
    for contender in contenders:
        if workload not in _ONLY_ON.get(contender, [workload]) or (is_first and contender not in _ON_A_FIRST_RUN):
            continue
        if is_first and contender == "bq2hive":
            shutil.rmtree(systems.site.state_dir)
            answers = systems.cluster.listing([f"{systems.site.warehouse}/.bq2hive-profile-*"])
            systems.cluster.remove([uri_like(str(systems.site.warehouse), path) for path in answers])
        database, names = fresh_database(), tables[:_RECIPE_TABLES] if contender == "recipe" else tables
        done, extracted = (_ours if contender.startswith("bq2hive") else _rival)(
            root, systems, contender, workload, database, names
        )
        counted = (TableName(PROJECT, workload, name) for name in names[:: max(1, len(names) // _TABLES_COUNTED)])
        require_rows(root, {f"{database}.{name.table}": systems.bigquery.table(name).rows for name in counted})
        folder = f"{systems.site.warehouse}/{database}"
        copied = sum(size or 0 for size in systems.cluster.listing([folder], "-R").values())
        result = {"workload": workload, "contender": contender}
        if contender == "recipe":
            scaled = extracted + (done.seconds - extracted) * len(tables) / len(names)
            yield result | {"stage": "total", "seconds": scaled, "scaled_from_tables": len(names)}
        elif is_first:
            yield result | {"stage": "first run", "seconds": done.seconds}
        else:
            yield (
                result
                | {"stage": "total", "seconds": done.seconds, "bytes": copied, "bytes_copied": copied}
                | done.usage
            )
            yield from [result | {"stage": "extract", "seconds": extracted}] * (contender != "floor")
        if (workload, contender, is_first) == ("many", "bq2hive", False):
            again, unchanged = bq2hive(root, "run", {"source": f"{workload}.*", "database": database})
            assert {table["status"] for table in unchanged} == {"unchanged"}
            yield result | {"stage": "unchanged", "seconds": again.seconds}
        systems.cluster.remove([folder])
        if contender != "bq2hive" or "floor" not in contenders or is_first:
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(systems.store.delete, systems.store.sizes("")))


def _ours(
    root: Path, systems: Connections, contender: str, workload: str, database: str, names: Sequence[str]
) -> tuple[Timed, float]:
    engine = "spark" if contender.endswith("spark") else "arrow"
    done, tables = bq2hive(
        root, "run", {"source": f"{workload}.*", "database": database}, engine=engine, keep_staging=True
    )
    by_connector = engine == "spark" and len(tables) <= 50  # beyond that, its executors read small tables with Arrow
    assert {reader for table in tables for reader in table["readers"]} == {"connector" if by_connector else "arrow"}
    waves: dict[str, dict[str, int]] = defaultdict(dict)
    for path, size in systems.store.sizes("").items():
        wave, _, inside = path.partition("/")
        waves[wave][inside] = size
    (root / "last_run.json").write_text(json.dumps({"waves": waves, "tables": tables}))
    return done, max(table["stages"]["extract"][1] for table in tables) - done.started


def _rival(
    root: Path, systems: Connections, contender: str, workload: str, database: str, names: Sequence[str]
) -> tuple[Timed, float]:
    arguments = [Path(__file__).with_name("rivals.py"), contender, root / "site.yaml", workload, database, *names]
    done = timed(root, arguments, in_spark=contender != "floor")
    return done, float(done.output.split()[-1]) - done.started
