"""Drops the columns that nothing uses. Hive stores a view with its stars spelt out, and Derby takes 32,700 bytes.

It reads only what `rows.py` writes: one item on each line, and each subquery indented between lines of its own.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

_NAME = re.compile(r"`\w+`")
_INDENT, _UNION = "  ", "UNION ALL"


def pruned(sql: str) -> str:
    return "\n".join(_query(sql.split("\n"), None))


def _query(lines: Sequence[str], needed: Collection[str] | None) -> Iterator[str]:
    for is_between, branch in groupby(lines, key=_UNION.__eq__):
        yield from [_UNION] if is_between else _select(list(branch), needed)


def _select(lines: Sequence[str], needed: Collection[str] | None) -> list[str]:
    start = next(number for number, line in enumerate(lines) if line.startswith("FROM "))
    word, items, tail = lines[0].removesuffix(","), [line.removesuffix(",") for line in lines[1:start]], lines[start:]
    has_a_star = word.endswith("*")
    if needed is not None and not word.endswith("DISTINCT"):
        items = [item for item in items if _NAME.findall(item)[-1] in needed] or items[: not has_a_star]
    own = [*items, *(line for line in tail if not line.startswith(_INDENT))]
    used = {name for line in own for name in _NAME.findall(line)}.union(needed or () if has_a_star else ())
    rest: list[str] = []
    for is_a_subquery, part in groupby(tail, key=lambda line: line.startswith(_INDENT)):
        inner = list(part)
        rest += (
            (_INDENT + line for line in _query([line[len(_INDENT) :] for line in inner], used))
            if is_a_subquery
            else inner
        )
    head = [word + ("," if has_a_star and items else ""), *(f"{item}," for item in items[:-1]), *items[-1:]]
    return head + (rest if has_a_star else _without_a_needless_subquery(rest))


def _without_a_needless_subquery(tail: Sequence[str]) -> list[str]:
    """One that only lists a table's columns, and is joined to nothing."""
    found = re.fullmatch(
        r"(?s)FROM \(\n  SELECT\n(?:    `\w+`,?\n)+  (FROM `[^\n]*)\n\) `\w+`(\n(?:WHERE|GROUP) .*)?", "\n".join(tail)
    )
    return (found[1] + (found[2] or "")).split("\n") if found else list(tail)
