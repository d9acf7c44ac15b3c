"""Why a query is not translated. This module is apart from SQLGlot, which most commands need not load."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sqlglot import exp


class Untranslatable(Exception):
    """`construct` reads on from "bq2hive has no sure translation of". `inside` names the function that it is in."""

    def __init__(self, construct: str, node: exp.Expr | None = None) -> None:
        super().__init__(construct)
        self.construct, self.inside = construct, ""
        self.line = line_of(node) if node else None


def line_of(node: exp.Expr) -> int:
    """SQLGlot notes the lines of names and literals only."""
    around: exp.Expr | None = node
    while around:
        if lines := [part.meta["line"] for part in around.walk() if "line" in part.meta]:
            return int(min(lines))
        around = around.parent
    return 1
