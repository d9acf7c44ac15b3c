"""Maps BigQuery's names to names that every Hive, Parquet and ORC reader accepts."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

MAX_COLUMN = 128
# Leaves room for the suffixes of working tables within the oldest metastores' 128 characters.
MAX_TABLE = 100
_HIVES_OWN = re.compile(
    r"_col\d+|input__file__name|block__offset__inside__file|raw__data__size|grouping__id|snapshot__id|file__path"
    r"|row__(id|offset__inside__block|is__deleted|position)|partition__(spec__id|hash|projection)|bq2hive_.*"
)


@dataclass(frozen=True, order=True)
class Target:
    """`work_database` holds its working tables, where they may not stand beside it."""

    database: str
    table: str
    work_database: str = field(default="", compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.database}.{self.table}"

    @property
    def folder(self) -> str:
        """In the warehouse, and in a wave."""
        return f"{self.database}/{self.table}"

    def working(self, purpose: str) -> Target:
        """A table that bq2hive keeps for this one while it works."""
        return Target(self.work_database or self.database, f"{self.table}__bq2hive_{purpose}")

    def working_purposes(self, tables: Iterable[str]) -> set[str]:
        """Of those among these names that are its working tables. What was set aside for good is not one."""
        prefix = self.working("").table
        purposes = (name.removeprefix(prefix) for name in tables if name.startswith(prefix))
        return {purpose for purpose in purposes if not purpose.startswith(("before", "kept_"))}

    def with_suffix(self, suffix: str) -> Target:
        return replace(self, table=self.table + suffix)


def short_hash(text: str, length: int = 8) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def plain_name(name: str, limit: int) -> str:
    """Lower-case ASCII: accents are dropped, other letters spelt by code point, and punctuation becomes `_`."""
    letters = (c for c in unicodedata.normalize("NFKD", name).casefold() if not unicodedata.combining(c))
    plain = "".join((c if c.isascii() else f"u{ord(c):04x}") if c.isalnum() else "_" for c in letters) or "_"
    return plain if len(plain) <= limit else distinct(plain, name, limit)


def distinct(plain: str, original: str, limit: int) -> str:
    return f"{plain[: limit - 7]}_{short_hash(original, 6)}"


def column_names(names: Sequence[str], remembered: Mapping[str, str], in_struct: bool) -> list[str]:
    """Hive names for one level of a schema.

    A name that an earlier load used stays. Otherwise a name that needs no change keeps it, and one whose plain form
    would clash gets a suffix made from its own spelling, so that the order of columns does not matter.
    """

    def wanted(name: str) -> str:
        plain = plain_name(name, MAX_COLUMN - 1)
        if in_struct and plain[0].isdigit():
            return f"_{plain}"
        return f"{plain}_" if _HIVES_OWN.fullmatch(plain) else plain

    fresh = {name: wanted(name) for name in names if name.lower() not in remembered}
    taken, claims = set(remembered.values()), Counter(fresh.values())
    for name, plain in fresh.items():
        if plain in taken or (claims[plain] > 1 and plain != name.lower()):
            fresh[name] = distinct(plain, name.lower(), MAX_COLUMN)
    return [fresh.get(name) or remembered[name.lower()] for name in names]
