"""Schema drift: one schema that holds every shard and every earlier load of a table."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from bq2hive.core.errors import Refused
from bq2hive.core.schema import Field, walk
from bq2hive.core.types import Column

_WHOLE_DIGITS_OF_INT64 = 19
_EXACT_NUMBERS = ("INT64", "NUMERIC", "BIGNUMERIC")


def merge(old: Sequence[Field], new: Sequence[Field], exempt: Collection[str], parent: str = "") -> tuple[Field, ...]:
    """Old fields keep their order and stay though removed; new ones follow.

    `exempt` holds the lower-case paths that are left out or kept as text, whose types therefore need not agree.
    """
    newer = {field.name.lower(): field for field in new}
    merged = [_merge_field(field, newer.pop(field.name.lower(), field), exempt, parent) for field in old]
    return (*merged, *newer.values())


def _merge_field(old: Field, new: Field, exempt: Collection[str], parent: str) -> Field:
    path = parent + old.name.lower()
    if old == new:
        return new
    if old.repeated == new.repeated and old.type == new.type == "STRUCT":
        inner = {inner_path.lower() for inner_path, _ in walk(new.fields, f"{path}.")} if path in exempt else exempt
        return replace(new, fields=merge(old.fields, new.fields, inner, f"{path}."))
    if path in exempt or type_name(old) == type_name(new):
        return new
    if old.repeated == new.repeated and old.type in _EXACT_NUMBERS and new.type in _EXACT_NUMBERS:
        scale = max(old.scale, new.scale)
        whole = max(
            field.precision - field.scale or _WHOLE_DIGITS_OF_INT64 * (field.type == "INT64") for field in (old, new)
        )
        kind = "NUMERIC" if scale <= 9 and whole <= 29 else "BIGNUMERIC"
        return replace(new, type=kind, precision=whole + scale, scale=scale)
    raise Refused(
        f"Column {path} has changed from {type_name(old)} to {type_name(new)}, and neither holds all of the other.",
        f"Set `types: {{{path}: string}}`, or exclude it.",
        "type_changed",
    )


def type_name(field: Field) -> str:
    name = field.type
    if field.type in ("NUMERIC", "BIGNUMERIC"):
        name += f"({field.precision},{field.scale})"
    elif field.picoseconds:
        name += f"({field.precision})"
    elif field.type == "RANGE":
        name += f"<{field.fields[0].type}>"
    return f"ARRAY<{name}>" if field.repeated else name


def differences(old: Sequence[Field], new: Sequence[Field]) -> list[str]:
    """What changed, for people. A struct that came or went is one line."""
    before, after = ({path.lower(): field for path, field in walk(fields)} for fields in (old, new))
    lines = []
    for path in dict.fromkeys([*before, *after]):
        parent = path.rpartition(".")[0]
        if parent and not (parent in before and parent in after):
            continue
        if path not in before:
            lines.append(f"{path} was added")
        elif path not in after:
            lines.append(f"{path} was removed, and stays in Hive")
        elif type_name(before[path]) != type_name(after[path]):
            lines.append(f"{path} was {type_name(before[path])} and is {type_name(after[path])}")
    return lines


def without_descriptions(fields: Sequence[Field]) -> tuple[Field, ...]:
    return tuple(replace(field, description="", fields=without_descriptions(field.fields)) for field in fields)


def as_in_shard(columns: Sequence[Column], fields: Sequence[Field]) -> tuple[Column, ...]:
    """Text is made from the type that a shard has, which need not be the merged one."""

    def own(merged: Field, siblings: Sequence[Field]) -> Field:
        actual = next((field for field in siblings if field.name.lower() == merged.name.lower()), merged)
        if actual.type == merged.type == "STRUCT":
            return replace(actual, fields=tuple(own(child, actual.fields) for child in merged.fields))
        return actual

    def rebound(column: Column, source: Field) -> Column:
        children = tuple(rebound(child, own(child.source, source.fields)) for child in column.fields)
        return replace(column, source=source, fields=children)

    return tuple(rebound(column, own(column.source, fields)) for column in columns)
