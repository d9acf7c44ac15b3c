"""The demo: the real commands, against a sandbox that lasts as long as it does."""

from __future__ import annotations

import shutil
import tempfile
import time
from pathlib import Path

from bq2hive.cli import summary, watch
from bq2hive.cli.options import load_site
from bq2hive.core.site import Spark
from bq2hive.runner import api
from bq2hive.sandbox import analyst, lifecycle, samples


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
            print(f"\n$ bq2hive run manifest.yaml --verify{f' --engine {engine}' * bool(engine)}", flush=True)
            site = load_site(site_file, engine)
            if engine == "spark" and shutil.which("mvn"):
                # Spark would fetch the connector's whole tree of dependencies, which its jar already holds.
                site = site.model_copy(update={"spark": Spark(**lifecycle.spark_settings(root, fetch_connector=True))})
            with watch.watching() as progress:
                result = api.run(manifest, site, verify=True, progress=progress)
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
