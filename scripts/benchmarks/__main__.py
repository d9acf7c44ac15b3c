"""Runs the benchmarks on a sandbox with Hive, HDFS and distcp, and prints the medians."""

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

from benchmarks import contest, links, width, workloads
from benchmarks.features import FEATURES
from benchmarks.timing import bq2hive, fresh_database
from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import load_yaml
from bq2hive.sandbox import lifecycle
from bq2hive.sandbox.hiveserver import WITHOUT_ACID
from bq2hive.systems.connections import Connections

CONTESTS = ("many", "large", "nested", "partitioned", "real")
# So that a contender which leaves its sessions open is not timed on waiting for them.
ROOMY_QUEUE = {
    "yarn.scheduler.capacity.maximum-am-resource-percent": "1",
    "yarn.nodemanager.resource.memory-mb": "16384",
}


def measure(root: Path, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    systems = Connections(load_yaml(root / "site.yaml", Site))
    if arguments.latency is not None or arguments.bandwidth:
        links.slow_down(root, (arguments.latency or 0) / 1000, arguments.bandwidth and arguments.bandwidth * 10**6)
    # This also wakes Hive up, which would otherwise cost whoever came first.
    workloads.table(root, "warm.t", workloads.FLAT, 10)
    first, _ = bq2hive(root, "run", {"source": "warm.t", "database": fresh_database()})
    yield {"workload": "probe", "stage": "total", "contender": "bq2hive", "seconds": first.seconds}
    for workload in arguments.workload or CONTESTS:
        if workload in FEATURES:
            yield from ({"workload": workload} | result for result in FEATURES[workload](root, systems))
            continue
        if workload in width.SIZES:
            for size in arguments.size or width.SIZES[workload]:
                results = width.sweep(root, systems, workload, size, arguments.command or width.COMMANDS)
                yield from ({"workload": workload} | result for result in results)
            continue
        tables = workloads.load(root, workload, arguments.scale)
        contest.prepare_bytes(systems, workload, tables)
        for number in range(1 + arguments.rounds):
            yield from contest.play(root, systems, workload, tables, arguments.contender, is_first=not number)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__, epilog="docs/speed.md describes each.")
    add = parser.add_argument
    add(
        "--workload",
        action="append",
        choices=[*CONTESTS, *width.SIZES, *FEATURES],
        help="may repeat; default: the first five",
    )
    add("--contender", action="append", choices=contest.CONTENDERS, help="in those five; may repeat; default: all")
    add("--rounds", type=int, default=3, help="of each contest, after its first run; default: 3")
    add("--size", type=int, action="append", help="how many `tables` or `partitions`; may repeat")
    add("--command", action="append", choices=width.COMMANDS, help="to time on those; may repeat; default: all")
    add("--scale", type=float, default=1, help="multiplies a contest's rows, or for `many` its tables")
    add("--latency", type=int, metavar="MS", help="adds this to each round trip to Google, SSH and Hive")
    add("--bandwidth", type=int, metavar="MB", help="caps the link from the bucket to the cluster, in MB a second")
    add("--site", choices=["local", "production"], default="local", help="production has YARN and Tez, outside UTC")
    add("--hive", choices=["2.3", "3.1", "4.0"], help="default: 3.1, or on the production site 4.0")
    add("--acid", action="store_true", help="leaves Hive 3.1's transaction manager on")
    add("--json", action="store_true", help="prints every figure of the medians, not just the seconds")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.scale < 0.005 or min(arguments.latency or 0, arguments.bandwidth or 0) < 0:
        parser.error("--rounds starts at 1, --scale at 0.005, and --latency and --bandwidth at 0")
    if min(arguments.size or [1]) < 1:
        parser.error("--size starts at 1")
    arguments.contender = [name for name in contest.CONTENDERS if name in (arguments.contender or [name])]
    if "floor" in arguments.contender and "bq2hive" not in arguments.contender:
        parser.error("floor copies the files that bq2hive staged, so add --contender bq2hive")
    return arguments


def main() -> None:
    arguments, rounds = parse_arguments(), defaultdict(list)
    print("Starting the servers. Each result follows as JSON, and the medians at the end.", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="bq2hive-bench-") as name:
        settings = {} if arguments.acid else WITHOUT_ACID
        if set(arguments.workload or CONTESTS) <= width.SIZES.keys():
            settings = settings | lifecycle.BUCKET_ON_DISK
        if arguments.site == "production":
            lifecycle.up(Path(name), arguments.hive or "4.0", "Europe/Berlin", settings | ROOMY_QUEUE, True)
        else:
            lifecycle.up(Path(name), arguments.hive or "3.1", settings=settings)
        try:
            for result in measure(Path(name), arguments):
                result["site"] = arguments.site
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
    lines = ("{workload:<12}{stage:<30}{contender:<15}{seconds:>8.1f} s".format(**result) for result in medians)
    print(json.dumps({"results": medians}, indent=1) if arguments.json else "\n".join(lines))


try:
    main()
except KeyboardInterrupt:
    sys.exit(130)
