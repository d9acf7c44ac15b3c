"""What a BigQuery table declares that has no place in a Hive table, in words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bq2hive.core.sizes import time_text

Resource = Mapping[str, Any]
_DAY_MS = 86_400_000


def traits_of(table: Resource) -> tuple[tuple[str, str], ...]:
    by_time, fields = table.get("timePartitioning") or {}, dict(_fields(table.get("schema", {}).get("fields", ())))
    expiry, end = by_time.get("expirationMs"), table.get("expirationTime")
    needs_filter = table.get("requirePartitionFilter") or by_time.get("requirePartitionFilter")

    def declared(key: str) -> list[str]:
        return [f"{path} = {field[key]}" for path, field in fields.items() if field.get(key)]

    found = {
        "partition expiry": [f"{int(expiry) / _DAY_MS:g} days"] if expiry else [],
        "table expiry": [time_text(int(end))] if end else [],
        "required filter": ["on the partition column"] if needs_filter else [],
        "primary key": primary_key_of(table),
        "foreign keys": [_foreign_key(key) for key in (table.get("tableConstraints") or {}).get("foreignKeys", ())],
        "defaults": declared("defaultValueExpression"),
        "NOT NULL": [path for path, field in fields.items() if (field.get("mode") or "").upper() == "REQUIRED"],
        "collation": declared("collation"),
        "maximum length": declared("maxLength"),
        "labels": [f"{key} = {value}" for key, value in (table.get("labels") or {}).items()],
    }
    return tuple((name, ", ".join(parts)) for name, parts in found.items() if parts)


def primary_key_of(table: Resource) -> list[str]:
    return list(((table.get("tableConstraints") or {}).get("primaryKey") or {}).get("columns", ()))


def _fields(fields: Sequence[Resource], parent: str = "") -> Iterator[tuple[str, Resource]]:
    for field in fields:
        yield parent + field["name"], field
        yield from _fields(field.get("fields") or (), f"{parent}{field['name']}.")


def _foreign_key(key: Resource) -> str:
    pairs, other = key.get("columnReferences", ()), key.get("referencedTable", {})
    own, theirs = (" and ".join(pair[side] for pair in pairs) for side in ("referencingColumn", "referencedColumn"))
    return f"{own} to {theirs} of {other.get('datasetId')}.{other.get('tableId')}"
