"""Schema drift: one schema that holds every shard and every earlier load of a table."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bq2hive.core.errors import Refused
from bq2hive.core.model.schema import CONTAINERS, Field, walk
from bq2hive.core.model.types import Column

_WHOLE_DIGITS_OF_INT64 = 19
_EXACT_NUMBERS = ("INT64", "NUMERIC", "BIGNUMERIC")


@dataclass
class Merger:
    """`exempt` holds the lower-case paths that are left out or kept as text, whose types therefore need not agree."""

    exempt: set[str]
    conflicts: dict[str, str] = dataclasses.field(default_factory=dict)

    def merge(self, old: Sequence[Field], new: Sequence[Field], where: str, parent: str = "") -> tuple[Field, ...]:
        """Old fields keep their order and stay though removed; new ones follow."""
        newer = {one.name.lower(): one for one in new}
        merged = [self._merge_field(one, newer.pop(one.name.lower(), one), where, parent) for one in old]
        return (*merged, *newer.values())

    def require_no_conflict(self, other_remedy: str = "") -> None:
        if self.conflicts:
            cause = f"Types have changed, and neither holds all of the other: {'; '.join(self.conflicts.values())}."
            as_text = ", ".join(f"{path}: string" for path in self.conflicts)
            raise Refused(
                cause, f"Set `types: {{{as_text}}}`, or exclude them.{other_remedy}", "type_changed"
            ).unless_as_text(self.conflicts)

    def _merge_field(self, old: Field, new: Field, where: str, parent: str) -> Field:
        path = parent + old.name.lower()
        if old == new:
            return new
        if old.repeated == new.repeated and old.type == new.type and new.type in CONTAINERS:
            if path in self.exempt:
                self.exempt |= {inner.lower() for inner, _ in walk(new.fields, f"{path}.")}
            return replace(new, fields=self.merge(old.fields, new.fields, where, f"{path}."))
        if path in self.exempt or type_name(old) == type_name(new):
            return new
        if old.repeated == new.repeated and old.type in _EXACT_NUMBERS and new.type in _EXACT_NUMBERS:
            scale = max(old.scale, new.scale)
            whole = max(_WHOLE_DIGITS_OF_INT64 if f.type == "INT64" else f.precision - f.scale for f in (old, new))
            kind = "NUMERIC" if scale <= 9 and whole <= 29 else "BIGNUMERIC"
            return replace(new, type=kind, precision=whole + scale, scale=scale)
        self.conflicts.setdefault(path, f"{path} from {type_name(old)} to {type_name(new)} {where}")
        return new


def type_name(field: Field) -> str:
    name = field.type
    if field.type in ("NUMERIC", "BIGNUMERIC"):
        name += f"({field.precision},{field.scale})"
    elif field.picoseconds:
        name += f"({field.precision})"
    elif field.type == "RANGE":
        name += f"<{field.fields[0].type}>"
    return f"ARRAY<{name}>" if field.repeated and field.type != "MAP" else name


@dataclass(frozen=True)
class Difference:
    """A field's type before and after. It is None on the side that lacks the field."""

    path: str
    before: str | None
    after: str | None
    between_shards: bool


def differences(old: Sequence[Field], new: Sequence[Field], between_shards: bool) -> list[Difference]:
    """A struct that came or went is one difference."""
    before, after = ({path.lower(): type_name(field) for path, field in walk(fields)} for fields in (old, new))
    found = []
    for path in dict.fromkeys([*before, *after]):
        parent = path.rpartition(".")[0]
        if (not parent or (parent in before and parent in after)) and before.get(path) != after.get(path):
            found.append(Difference(path, before.get(path), after.get(path), between_shards))
    return found


def without_descriptions(fields: Sequence[Field]) -> tuple[Field, ...]:
    return tuple(replace(field, description="", fields=without_descriptions(field.fields)) for field in fields)


def as_in_shard(columns: Sequence[Column], fields: Sequence[Field]) -> tuple[Column, ...]:
    """Text is made from the type that a shard has, which need not be the merged one."""

    def own(merged: Field, siblings: Sequence[Field]) -> Field:
        actual = next((field for field in siblings if field.name.lower() == merged.name.lower()), merged)
        if actual.type == merged.type and merged.type in CONTAINERS:
            return replace(actual, fields=tuple(own(child, actual.fields) for child in merged.fields))
        return actual

    def rebound(column: Column, source: Field) -> Column:
        children = tuple(rebound(child, own(child.source, source.fields)) for child in column.fields)
        return replace(column, source=source, fields=children)

    return tuple(rebound(column, own(column.source, fields)) for column in columns)
