"""Only one function changes a table in Hive, and only one removes files."""

import ast
from pathlib import Path

import pytest

import bq2hive
from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed
from bq2hive.steps.deletion import NEVER_PUBLISHED, Files, FilesInUse
from bq2hive.systems.hive import Hive

PACKAGE = Path(bq2hive.__file__).parent
LOAD = "20270102T095115-0684e3fc"
SITE = Site.model_validate(
    {
        "bigquery": {"project": "p"},
        "hive": {"host": "h"},
        "ssh": "m",
        "staging": "gs://bucket/s",
        "warehouse": "hdfs:///w",
    }
)


def users_of(*methods, leaving_out=()):
    """The top-level functions and the methods, outside `systems` and the sandbox, that name one of these methods."""
    found = set()
    for path in (path for part in ("cli", "commands", "steps", "core") for path in (PACKAGE / part).rglob("*.py")):
        tree = ast.parse(path.read_text())
        classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
        for function in (node for scope in (tree, *classes) for node in scope.body if node not in classes):
            for node in ast.walk(function):
                if isinstance(node, ast.Attribute) and node.attr in methods and ast.unparse(node) not in leaving_out:
                    found.add(f"{path.stem}.{getattr(function, 'name', '')}")
    return found


def test_only_apply_executes_changes():
    # On a site with no login on the master, files are removed and moved by statements.
    assert users_of("execute", "_run") == {"apply.apply", "deletion.delete", "deletion.move"}


def test_only_delete_removes_files():
    not_files = ("gone.remove", "self._idle.remove", "self.delete")
    calls_of_it = tuple(f"{owner}.files.delete" for owner in ("self", "resources", "self.resources", "self._resources"))
    assert users_of("remove", "delete", leaving_out=not_files + calls_of_it) == {"deletion.delete"}


@pytest.mark.parametrize(
    "sql", ["DROP TABLE `shop`.`orders`", "DROP TABLE IF EXISTS `shop`.`orders__bq2hive_old`", "DROP DATABASE `shop`"]
)
def test_the_way_for_scratch_tables_takes_no_other(sql):
    with pytest.raises(ValueError, match="not scratch tables"):
        Hive(SITE, connect=None).scratch(sql)


class Recorder:
    uri = "gs://bucket/s"

    def __init__(self):
        self.removed = []
        self.remove, self.delete = self.removed.extend, self.removed.append
        self.files = Files(SITE, None, lambda: self, lambda: self)


@pytest.mark.parametrize(
    "uri",
    [
        "hdfs:///data/other",
        "hdfs:///w",
        "hdfs:///w/shop/orders/loads",
        "hdfs:///w/shop/orders/anchor/d=2024-01-01",
        f"hdfs:///w/shop/orders/loads/{LOAD}/../..",
        f"hdfs:///elsewhere/shop/orders/loads/{LOAD}",
        f"gs://bucket/exports/{LOAD}/a.avro",
        "gs://bucket/s/theirs.csv",
    ],
)
def test_delete_refuses_what_is_not_ours_and_then_removes_nothing(uri):
    recorder = Recorder()
    with pytest.raises(Failed, match="not its own"):
        recorder.files.delete([f"hdfs:///w/shop/orders/loads/{LOAD}", uri], NEVER_PUBLISHED, lambda: None)
    assert recorder.removed == []


def test_delete_spares_what_is_in_use_and_asks_for_the_lease():
    def lost():
        raise Failed("", reason="lease_lost")

    recorder, load = Recorder(), f"hdfs:///w/shop/orders/loads/{LOAD}"
    candidates, in_use = [load, f"{load}/d=1/file", f"{load}/d=2"], FilesInUse.at([f"hdfs://name:8020{load[7:]}/d=1"])
    with pytest.raises(Failed):
        recorder.files.delete(candidates, in_use, lost)
    recorder.files.delete(candidates, in_use, lambda: None)
    assert recorder.removed == [f"{load}/d=2"]
