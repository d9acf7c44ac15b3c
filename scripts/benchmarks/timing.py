"""Times a whole process, with the CPU and memory of everything that it starts."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from ruamel.yaml import YAML

from benchmarks.links import bytes_by_link
from bq2hive.sandbox import analyst, cluster_spark


@dataclass(frozen=True)
class Timed:
    started: float
    seconds: float
    output: str
    usage: dict[str, float]


def timed(root: Path, arguments: Sequence[object], in_spark: bool = False, source: Path | None = None) -> Timed:
    """Runs Python with these arguments: this one, or that of a cluster's Spark. `source` holds another bq2hive."""
    spark = cluster_spark.install(root) if in_spark else None
    command = [spark.python if spark else sys.executable, *arguments]
    env = os.environ | (spark.variables if spark else {}) | ({"PYTHONPATH": str(source)} if source else {})

    def stand_ins_cpu() -> float:
        pids = (int((root / "pids" / name).read_text().split()[0]) for name in ("bigquery", "gcs"))
        relays = time.process_time() - time.thread_time()
        return relays + sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)

    bytes_by_link.clear()
    cpu_by_process, peak, before, started = {}, 0, stand_ins_cpu(), time.time()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        child = psutil.Popen(list(map(str, command)), stdout=output, stderr=errors, cwd=root, env=env)
        while child.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [child, *child.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in family))
                cpu_by_process |= {process.pid: sum(process.cpu_times()[:2]) for process in family}
            with contextlib.suppress(psutil.TimeoutExpired):
                child.wait(0.1)
        seconds = time.time() - started
        output.seek(0), errors.seek(0)
        if child.returncode:
            raise subprocess.SubprocessError(f"{command} failed:\n{errors.read()[-800:]}")
        usage = {"cpu_seconds": sum(cpu_by_process.values()), "stand_in_cpu_seconds": stand_ins_cpu() - before}
        usage["stand_in_share_of_cores"] = usage["stand_in_cpu_seconds"] / seconds / (os.process_cpu_count() or 1)
        usage |= {f"bytes_{name}": count for name, count in bytes_by_link.items()}
        return Timed(started, seconds, output.read(), usage | {"peak_memory_bytes": peak})


def fresh_database() -> str:
    return f"b{uuid.uuid4().hex[:10]}"


def bq2hive(
    root: Path, command: str, entry: dict[str, Any], *options: str, source: Path | None = None, **site: Any
) -> tuple[Timed, list[dict[str, Any]]]:
    """Runs one command on a manifest of one entry. `site` replaces sections of the sandbox's site."""
    (root / "bench_manifest.yaml").write_text(json.dumps({"tables": [entry]}))
    (root / "bench_site.yaml").write_text(json.dumps(YAML(typ="safe").load(root / "site.yaml") | site))
    arguments = [command, "bench_manifest.yaml", "--site", "bench_site.yaml", "--json", *options]
    done = timed(root, ["-m", "bq2hive", *arguments], in_spark=site.get("engine") == "spark", source=source)
    return done, json.loads(done.output)["tables"]


def require_rows(root: Path, expected: Mapping[str, int]) -> None:
    """By table. One session counts them all, since on Tez each new one waits for a master."""
    answers = analyst.query_each(root, *(f"SELECT count(*) FROM {table}" for table in expected))
    for (table, count), ((found,),) in zip(expected.items(), answers, strict=True):
        if found != count:
            raise AssertionError(f"{table} holds {found} rows in Hive, not {count}")
