"""What a released version stored must open whole in every later one. The files in stored/ are never rewritten."""

import json
import sqlite3
from pathlib import Path

import pytest

from bq2hive.core.errors import Refused, UsageError
from bq2hive.core.model.names import Target
from bq2hive.core.stored.ledger import Ledger
from bq2hive.core.stored.migrations import ledger_from_version_1
from bq2hive.core.values.partitions import folder_name
from bq2hive.systems.state import State

STORED = Path(__file__).parents[1] / "stored"
TARGET = Target("shop", "orders")


def test_a_version_1_ledger():
    ledger = Ledger.from_properties(TARGET, json.loads((STORED / "ledger_1.json").read_text()))
    load = ledger.current
    assert (ledger.source, load.rows, load.definition.key_names) == ("sandbox.shop.orders", 50_000, ["created_at_day"])
    assert sorted(load.units) == [f"2024010{day}" for day in range(1, 6)] and ledger.previous.id != load.id
    assert load.locations["2024-01-03",].endswith(f"/shop/orders/loads/{load.id}/created_at_day=2024-01-03")
    assert Ledger.from_properties(TARGET, ledger.to_properties()) == ledger
    assert Ledger.from_properties(Target("shop", "a_copy"), ledger.to_properties()) is None


@pytest.mark.parametrize(("header", "reason"), [("3:1", "newer_ledger"), ("1:9", "damaged_ledger")])
def test_a_ledger_that_cannot_be_read_is_never_taken_for_none(header, reason):
    with pytest.raises(Refused) as caught:
        Ledger.from_properties(TARGET, json.loads((STORED / "ledger_1.json").read_text()) | {"bq2hive.ledger": header})
    assert caught.value.reason == reason


def test_a_version_1_state_file(tmp_path):
    database = sqlite3.connect(tmp_path / "state.db")
    database.executescript((STORED / "state_1.sql").read_text())
    ((command, _, outcome),) = State(tmp_path, "hive:10000", writable=True).history("shop.orders")
    assert (command, outcome.status, outcome.rows, sorted(outcome.checks)) == (
        "run",
        "published",
        50_000,
        ["checksums", "counts", "read_back"],
    )
    database.execute("PRAGMA user_version = 2")
    with pytest.raises(UsageError, match="newer"):
        State(tmp_path, "hive:10000", writable=False)


def test_folder_names():
    assert folder_name(["d", "_k"], ("2024-01-01", None)) == "d=2024-01-01/k=__HIVE_DEFAULT_PARTITION__"
    assert folder_name(["k"], ("a/b",)) == "k=a_b-c14cddc033f6"


def migrated(mode, units, partitions):
    load = {"mode": mode, "units": units, "partitions": partitions, "kept_keys": ["k"], "moved": {"k": ["k", "string"]}}
    return ledger_from_version_1({"held": True, "current": load})


def test_version_1_names_and_uncounted_units():
    units = {"streaming": {"rows": 0}, "empty": {"rows": 0, "fingerprint": "f"}, "gone": {"rows": 2, "kept": True}}
    ledger = migrated("overwrite", units, [{"rows": 5}])
    assert ledger["paused"] and {"keys_with_column", "hive_columns"} <= ledger["current"].keys()
    assert ledger["current"]["units"] == units | {"streaming": {"rows": None}, "gone": {"rows": 2, "retained": True}}


def test_version_1_appends_get_back_the_units_that_they_forgot():
    partitions = [{"rows": 3, "unit": "20240101"}, {"rows": 4, "unit": "20240102"}]
    units = migrated("append", {"20240102": {"rows": 0, "fingerprint": "f"}}, partitions)["current"]["units"]
    assert units == {"20240101": {"rows": 3, "retained": True}, "20240102": {"rows": 4, "fingerprint": "f"}}
