"""Runs the benchmarks on a sandbox with Hive 3.1, HDFS and distcp, and prints the medians."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import contest, links, workloads
from benchmarks.features import FEATURES
from benchmarks.timing import bq2hive, fresh_database
from bq2hive.core.site import Site
from bq2hive.core.userfiles import load_yaml
from bq2hive.sandbox import lifecycle
from bq2hive.sandbox.hiveserver import WITHOUT_ACID
from bq2hive.systems.connections import Connections

CONTESTS = ("many", "large", "nested", "partitioned")


def measure(root: Path, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    systems = Connections(load_yaml(root / "site.yaml", Site))
    if arguments.latency is not None or arguments.bandwidth:
        links.slow_down(root, (arguments.latency or 0) / 1000, arguments.bandwidth and arguments.bandwidth * 10**6)
    # The probe runs once for each site, so it is timed apart.
    workloads.table(root, "warm.t", workloads.FLAT, 10)
    first, _ = bq2hive(root, "run", {"source": "warm.t", "database": fresh_database()})
    yield {"workload": "probe", "stage": "total", "contender": "bq2hive", "seconds": first.seconds}
    for workload in arguments.workload or CONTESTS:
        if workload in FEATURES:
            yield from ({"workload": workload} | result for result in FEATURES[workload](root, systems))
            continue
        tables = workloads.load(root, workload, arguments.scale)
        contest.prepare_bytes(systems, workload, tables)
        for _ in range(arguments.rounds):
            yield from contest.play(root, systems, workload, tables, arguments.contender or contest.CONTENDERS)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument(
        "--workload", action="append", choices=[*CONTESTS, *FEATURES], help="default: the four contests"
    )
    parser.add_argument("--contender", action="append", choices=contest.CONTENDERS, help="floor must follow bq2hive")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the rows, or for `many` the tables")
    parser.add_argument(
        "--latency", type=int, metavar="MS", help="added to each round trip; also counts each link's bytes"
    )
    parser.add_argument("--bandwidth", type=int, metavar="MB", help="a second, from the bucket to the cluster")
    parser.add_argument("--hive", choices=["2.3", "3.1", "4.0"], default="3.1")
    parser.add_argument("--acid", action="store_true", help="leave Hive 3.1's transaction manager on")
    parser.add_argument("--json", action="store_true")
    arguments, rounds = parser.parse_args(), defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="bq2hive-bench-") as name:
        lifecycle.up(Path(name), arguments.hive, settings={} if arguments.acid else WITHOUT_ACID)
        try:
            for result in measure(Path(name), arguments):
                print(json.dumps(result), file=sys.stderr, flush=True)
                rounds[result["workload"], result["stage"], result["contender"]].append(result)
        finally:
            lifecycle.down(Path(name))
    medians = [
        {
            key: value if isinstance(value, str) else round(statistics.median(r.get(key, 0) for r in same), 2)
            for key, value in same[0].items()
        }
        for same in rounds.values()
    ]
    lines = ("{workload:<12}{stage:<24}{contender:<15}{seconds:>8.1f} s".format(**result) for result in medians)
    print(json.dumps({"results": medians}, indent=1) if arguments.json else "\n".join(lines))


main()
