"""The demo: the real commands, against a sandbox that lasts as long as it does."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from ruamel.yaml import YAML

from bq2hive.cli import summary, watch
from bq2hive.cli.options import load_site
from bq2hive.commands import api
from bq2hive.core.errors import Failed
from bq2hive.core.stored.outcome import Outcome, Result
from bq2hive.sandbox import analyst, cluster_spark, lifecycle, samples


def run_demo(engine: str | None, hive: str) -> None:
    watch.set_up_logging(verbose=False)
    with tempfile.TemporaryDirectory(prefix="bq2hive-demo-") as name:
        root = Path(name)
        print(
            "Starting a sandbox: stand-ins for BigQuery and GCS, a real SSH server and a real HiveServer2.", flush=True
        )
        site_file = lifecycle.up(root, hive)
        try:
            manifest, started = samples.load_samples(root), time.monotonic()
            print(f"\n$ bq2hive run manifest.yaml --verify{f' --engine {engine}' if engine else ''}", flush=True)
            if engine == "spark":
                result = _run_in_spark(root, manifest, site_file)
            else:
                with watch.watching() as progress:
                    result = api.run(manifest, load_site(site_file), verify=True, progress=progress)
            lines = list(summary.of_run(result, time.monotonic() - started, ()))
            for query in samples.QUERIES if result.ok else ():
                rows = [
                    ["NULL" if v is None else str(analyst.as_json(v)) for v in row]
                    for row in analyst.query(root, query)
                ]
                lines += [f"\nhive> {query};", *summary.columns(rows)]
        finally:
            lifecycle.down(root)
    summary.show(result, False, iter(lines))


def _run_in_spark(root: Path, manifest: Path, site_file: Path) -> Result:
    """The Spark engine runs inside a cluster's own Spark, with that cluster's Python and Java."""
    spark, yaml = cluster_spark.install(root), YAML(typ="safe")
    if shutil.which("mvn"):
        # Spark would fetch the connector's whole tree of dependencies, which its jar already holds.
        yaml.dump(yaml.load(site_file) | {"spark": lifecycle.spark_settings(root, fetch_connector=True)}, site_file)
    arguments = ["run", manifest, "--site", site_file, "--verify", "--engine", "spark", "--json"]
    command = [str(spark.python), "-m", "bq2hive", *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, cwd=root, env=os.environ | spark.variables)
    if not (tables := json.loads(done.stdout or "{}").get("tables")):
        raise Failed("The run in Spark ended without a result.", "Its message is above.", "spark_failed")
    return Result([Outcome(**table) for table in tables])
