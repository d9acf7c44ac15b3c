"""Spark as a cluster such as Dataproc has it: Spark 3.5 on Python 3.11 and Java 17, with bq2hive's dependencies."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import requires
from pathlib import Path

from bq2hive.sandbox import toolchain


@dataclass(frozen=True)
class ClusterSpark:
    """`variables` go into the environment of a process that is started with `python`."""

    python: Path
    home: Path
    variables: dict[str, str]


def install(root: Path) -> ClusterSpark:
    """The environment is shared between sandboxes. Each links to the bq2hive that is running now."""
    with_extras = [re.sub(r"extra == .(spark|jdbc).", "os_name == 'posix'", line) for line in requires("bq2hive") or ()]
    wanted = ["pyspark==3.5.*", *(line for line in with_extras if "extra ==" not in line)]
    programs = toolchain.environment("spark-3.5", lambda: toolchain.python("3.11"), wanted)
    link = root / "master" / "python" / "bq2hive"
    link.parent.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(Path(__file__).resolve().parents[1])
    home = programs.parent / "lib/python3.11/site-packages/pyspark"
    variables = {
        "JAVA_HOME": (toolchain.jdk(17) / "java").resolve().parents[1],
        "PYSPARK_PYTHON": programs / "python",
        "PYTHONPATH": link.parent,
        "SPARK_HOME": home,
    }
    return ClusterSpark(programs / "python", home, {name: str(value) for name, value in variables.items()})
