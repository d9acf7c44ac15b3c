"""Times every command as the tables, or one table's partitions, grow in number."""

from __future__ import annotations

import io
import json
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.timing import Timed, bq2hive, fresh_database, timed
from bq2hive.core.model.schema import SourceTable, TableName
from bq2hive.sandbox.lifecycle import PROJECT
from bq2hive.sandbox.loading import load_table, parse_fields
from bq2hive.sandbox.made_up import FIRST_DAY, make_rows
from bq2hive.systems.connections import Connections

SIZES = {"tables": (20, 200, 2000), "partitions": (100, 10_000)}
COMMANDS = (
    "plan",
    "run",
    "status",
    "report",
    "verify",
    "cleanup",
    "views",
    "erase",
    "finish",
    "jdbc",
    "import",
    "register",
)
_KINDS = ("INT64", "STRING", "FLOAT64", "NUMERIC", "BOOL", "DATE", "DATETIME", "BYTES", "STRUCT<a INT64, b STRING>")
_IN_PYTHON = """
import sys, bq2hive
assert getattr(bq2hive, sys.argv[1])("bench_manifest.yaml", "bench_site.yaml").ok
"""
Steps = Iterator[tuple[str, Timed]]


@dataclass(frozen=True)
class _Sweep:
    root: Path
    systems: Connections
    dataset: str
    tables: int
    days: int
    database: str

    def load(self, number: int, first_id: int = 0) -> None:
        chance, name = random.Random(number), TableName(PROJECT, self.dataset, f"t{number}")
        columns = ", ".join(f"c{place} {chance.choice(_KINDS)}" for place in range(chance.randint(2, 12)))
        resource = {"schema": {"fields": parse_fields(f"id INT64, d DATE, {columns}")}}
        resource |= {"timePartitioning": {"field": "d"}} if self.days else {}
        count = 20 * self.days or chance.choice([10, 300, 3000])
        rows = make_rows(SourceTable.from_api(name, resource), resource["schema"]["fields"], count, self.days or 1)
        # Only every tenth table has the id that is erased.
        rows = rows.set_column(0, "id", pa.array(range(number % 10, count + number % 10))).slice(first_id)
        load_table(self.root, f"{self.dataset}.{name.table}", resource, rows)

    def command(self, name: str, *options: str, **entry: Any) -> Timed:
        return bq2hive(self.root, name, {"source": f"{self.dataset}.*", "database": self.database} | entry, *options)[0]

    def both_ways(self, name: str) -> Steps:
        yield name, self.command(name)
        yield f"{name} in Python", timed(self.root, ["-c", _IN_PYTHON, name])

    def run(self) -> Steps:
        yield "run", self.command("run")
        yield from ((stage.replace("run", "run again"), done) for stage, done in self.both_ways("run"))

    def cleanup(self) -> Steps:
        yield "cleanup", self.command("cleanup", "--yes")

    def views(self) -> Steps:
        """One for every tenth table."""
        for number in range(0, self.tables, 10):
            view = {
                "query": f"SELECT id * 2 AS doubled FROM {self.dataset}.t{number} WHERE id < 5",
                "useLegacySql": False,
            }
            load_table(self.root, f"{self.dataset}_views.v{number}", {"type": "VIEW", "view": view}, 0)
        entries = [
            {"source": f"{name}.*", "database": self.database} for name in (self.dataset, f"{self.dataset}_views")
        ]
        (self.root / "views.yaml").write_text(json.dumps({"defaults": {"views": "translate"}, "tables": entries}))
        yield "views", timed(self.root, ["-m", "bq2hive", "run", "views.yaml"])

    def erase(self) -> Steps:
        for number in range(0, self.tables, 10):
            self.load(number, first_id=1)
        (self.root / "ids.txt").write_text("0\n")
        yield "erase", self.command("erase", "--column", "id", "--values", "ids.txt", "--yes")
        self.command("run")

    def files(self, wanted: Collection[str]) -> Steps:
        """A file for each table or partition. `register` takes those that `import` has written."""
        for number in range(self.days or self.tables):
            pq.write_table(pa.table({"id": range(number, number + 20)}), content := io.BytesIO())
            day = pa.scalar(FIRST_DAY + number, pa.date32()).as_py()
            upload = self.systems.store.create(f"{self.dataset}/{day}/000.parquet")
            upload.write(content.getvalue())
            upload.finish()
        source, database = f"{self.systems.store.uri}/{self.dataset}", fresh_database()
        yield "import", timed(self.root, ["-m", "bq2hive", "import", source, "--target", f"{database}.t"])
        if "register" in wanted:
            (load,) = self.systems.cluster.listing([f"{self.systems.site.warehouse}/{database}/t/loads/*"])
            yield (
                "register",
                timed(self.root, ["-m", "bq2hive", "register", f"hdfs://{load}", "--target", f"{database}.r"]),
            )


def sweep(
    root: Path, systems: Connections, kind: str, size: int, commands: Collection[str]
) -> Iterator[dict[str, Any]]:
    """`kind` is `tables` or `partitions`. The commands that need a published table bring `run` with them."""
    tables, days = (size, 0) if kind == "tables" else (1, size)
    one = _Sweep(root, systems, f"{kind}{size}", tables, days, fresh_database())
    for number in range(tables):
        one.load(number)
    steps: dict[str, Callable[[], Steps]] = {
        "plan": lambda: one.both_ways("plan"),
        "run": one.run,
        "status": lambda: iter([("status", one.command("status"))]),
        "report": lambda: iter([("report", one.command("report"))]),
        "verify": lambda: one.both_ways("verify"),
        "cleanup": one.cleanup,
        "views": one.views,
        "erase": one.erase,
        "finish": lambda: iter([("finish", one.command("finish", "--yes"))]),
        "jdbc": lambda: iter([("run by JDBC", one.command("run", route="jdbc", database=fresh_database()))]),
        "import": lambda: one.files(commands),
    }
    needs = {"run": set(commands) - {"plan", "jdbc", "import", "register"}, "import": "register" in commands}
    for name in (name for name in steps if name in commands or needs.get(name)):
        for stage, done in steps[name]():
            yield {"stage": f"{stage}, {size}", "contender": "bq2hive", "seconds": done.seconds} | done.usage
