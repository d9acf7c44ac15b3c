"""Brings the JSON of a released ledger up to today's version."""

from __future__ import annotations

from typing import Any

Record = dict[str, Any]
_RENAMED_IN_VERSION_2 = {"held": "paused", "kept": "retained", "kept_keys": "keys_with_column", "moved": "hive_columns"}


def ledger_from_version_1(ledger: Record) -> Record:
    loads = {name: _load_from_version_1(ledger[name]) for name in ("current", "previous", "pending") if name in ledger}
    return _renamed(ledger) | loads


def _load_from_version_1(load: Record) -> Record:
    units = {key: _renamed(unit) for key, unit in load.get("units", {}).items()}
    appends = load.get("mode") in ("append", "merge")
    rows_in_hive: dict[str, int] = {}
    for partition in load.get("partitions", ()):
        if "unit" in partition:
            rows_in_hive[partition["unit"]] = rows_in_hive.get(partition["unit"], 0) + partition["rows"]
    for unit in units.values():
        # Version 1 wrote 0 for a unit that it had not counted, or to which it had appended nothing.
        if unit["rows"] == 0 and not rows_in_hive and (appends or "fingerprint" not in unit):
            unit["rows"] = None if any(partition["rows"] for partition in load.get("partitions", ())) else 0
    if appends:
        # It also forgot the units that had gone from BigQuery, though their partitions stayed.
        units |= {key: units.get(key, {"retained": True}) | {"rows": rows} for key, rows in rows_in_hive.items()}
    return _renamed(load) | {"units": units}


def _renamed(record: Record) -> Record:
    return {_RENAMED_IN_VERSION_2.get(key, key): value for key, value in record.items()}
