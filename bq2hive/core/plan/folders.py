"""Reads `key=value` folders that others wrote, as Hive partitions."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date

from bq2hive.core.model.definition import HiveColumn
from bq2hive.core.model.types import INTEGERS
from bq2hive.core.values.partitions import Values, parse_name

_UNWRITABLE = re.compile(r'[\x00-\x1f"\\]|\$\{')


@dataclass
class Folders:
    """Paths are relative to the table's folder. `strays` gives the reason for each that is not a partition."""

    partitions: dict[Values, str] = field(default_factory=dict)
    strays: dict[str, str] = field(default_factory=dict)


def hidden(path: str) -> bool:
    return any(part.startswith(("_", ".")) for part in path.split("/"))


def sort_out(folders: Iterable[str], keys: Sequence[HiveColumn]) -> Folders:
    """A folder with fewer levels than there are keys is only on the way to a partition."""
    found = Folders()
    for folder in sorted(folder for folder in folders if not hidden(folder)):
        pairs = parse_name(folder) if all("=" in part for part in folder.split("/")) else {}
        values = tuple(pairs.values())
        if any(parent in found.strays for parent in _parents(folder)):
            continue
        if not pairs or list(pairs) != [key.name for key in keys][: folder.count("/") + 1]:
            found.strays[folder] = f"it is not {'/'.join(f'{key.name}=...' for key in keys) or 'part of this table'}"
        elif wrong := [key for key, value in zip(keys, values, strict=False) if not _is_a(key.type, value)]:
            found.strays[folder] = f"its {wrong[0].name} is not a plain {wrong[0].type}"
        elif len(values) == len(keys) and found.partitions.setdefault(values, folder) != folder:
            found.strays[folder] = f"{found.partitions[values]} is the same partition"
    return found


def infer_keys(folders: Collection[str]) -> list[HiveColumn]:
    """The commonest run of keys, each with the narrowest type that leaves all its values as they are written."""
    named = [parse_name(folder) for folder in folders if folder and all("=" in part for part in folder.split("/"))]
    runs = [tuple(pairs) for pairs in named]
    names = max(set(runs), key=lambda run: (runs.count(run), run), default=())

    def type_of(name: str) -> str:
        values = {pairs[name] for pairs in named if tuple(pairs) == names}
        return next(
            kind for kind in ("date", "bigint", "string") if kind == "string" or all(_is_a(kind, v) for v in values)
        )

    return [HiveColumn(name, type_of(name)) for name in names]


def _parents(folder: str) -> list[str]:
    return [folder[:end] for end, character in enumerate(folder) if character == "/"]


def _is_a(kind: str, value: str | None) -> bool:
    if value is None:
        return True
    try:
        if kind in INTEGERS:
            return str(int(value)) == value and abs(int(value)) < 2 ** (8 * 2 ** INTEGERS.index(kind) - 1)
        return (
            date.fromisoformat(value).isoformat() == value
            if kind == "date"
            else bool(value) and not _UNWRITABLE.search(value)
        )
    except ValueError:
        return False
