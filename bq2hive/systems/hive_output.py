"""Reads what Hive and Spark print for DESCRIBE FORMATTED and EXPLAIN EXTENDED."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from bq2hive.core.model.definition import HiveColumn

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}


@dataclass(frozen=True)
class Description:
    """Of a table or of one partition. A view has no location."""

    columns: tuple[HiveColumn, ...]
    keys: tuple[HiveColumn, ...]
    location: str
    input_format: str
    external: bool
    comment: str
    has_constraints: bool = False


def parse_description(rows: Iterable[Sequence[Any]], escaped: bool) -> Description:
    """`escaped` says that comments are printed with Java's escapes."""
    columns, keys, details = list[HiveColumn](), list[HiveColumn](), dict[str, str]()
    section: list[HiveColumn] | None = columns
    for row in rows:
        name, value, comment = (str(cell or "") for cell in (*row, None, None)[:3])
        name = name.strip()
        if name.startswith("#"):
            details[name] = ""
            section = {"# col_name": section, "# Partition Information": keys}.get(name)
        elif section is None and not name and value.strip() == "comment":
            details["Comment"] = _unescaped(comment.strip())  # Apache Hive has it among the parameters
        elif section is None:
            details.setdefault(name.removesuffix(":"), value)
        elif name and value.strip():
            section.append(HiveColumn(name.lower(), value.strip(), _unescaped(comment.strip()) if escaped else comment))
    # Spark lists the keys among the columns too.
    key_names, location = {key.name for key in keys}, details.get("Location", "").strip()
    return Description(
        tuple(column for column in columns if column.name not in key_names),
        tuple(keys),
        location if "/" in location else "",
        details.get("InputFormat", "").strip(),
        "EXTERNAL" in details.get("Table Type", details.get("Type", "")),
        details.get("Comment", ""),
        "# Constraints" in details,
    )


def locations_in_plan(rows: Iterable[Sequence[Any]]) -> list[str]:
    """Each partition's own properties come first after its values, and those of its table after them."""
    found, in_partition = [], False
    for line in (str(row[0]).strip() for row in rows):
        if line == "partition values:":
            in_partition = True
        elif in_partition and line.startswith("location "):
            found.append(line.removeprefix("location "))
            in_partition = False
    return found


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        return chr(int(escape[1][1:], 16)) if len(escape[1]) > 1 else _ESCAPES.get(escape[1], escape[1])

    halves = re.sub(r"\\(u[0-9a-fA-F]{4}|[nrtbf\\\"'])", character, text)
    return halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
