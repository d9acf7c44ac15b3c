"""Why two right answers of one query may differ."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sqlglot import exp

from bq2hive.core.views import syntax

_BY_THE_MOMENT = ("CURRENT_", "RAND", "GENERATE_UUID", "SESSION_USER")
_BY_THE_ORDER = (
    "ROW_NUMBER", "NTILE", "LAG", "LEAD", "FIRST_VALUE", "LAST_VALUE", "NTH_VALUE", "ANY_VALUE", "ARRAY_AGG",
    "STRING_AGG", "ARRAY_CONCAT_AGG", "MAX_BY", "MIN_BY",
)  # fmt: skip
_CLOCKS = (exp.CurrentDate, exp.CurrentDatetime, exp.CurrentTime, exp.CurrentTimestamp)


@dataclass(frozen=True)
class Doubts:
    """`moment` and `ties` each name a construct. Ties in the outermost SELECT alone change no count of rows."""

    moment: str = ""
    ties: str = ""
    ties_change_the_count: bool = False


def doubts_about(view: exp.Expr, behind: Sequence[exp.Expr]) -> Doubts:
    """`behind` are the views and functions that it uses."""
    nodes = [node for tree in (view, *behind) for node in tree.walk()]
    calls = [(node, call[0].upper()) for node in nodes if (call := syntax.call_in(node))]
    moments = [name for _, name in calls if name.startswith(_BY_THE_MOMENT)]
    moments += [node.sql("bigquery").removesuffix("()") for node in nodes if isinstance(node, _CLOCKS)]
    ties = [
        *((node, name) for node, name in calls if name in _BY_THE_ORDER or name.startswith("APPROX_")),
        *_cuts(nodes),
    ]
    is_inner = any(node.parent_select is not view or view.args.get("distinct") for node, _ in ties)
    return Doubts(moments[0] if moments else "", ties[0][1] if ties else "", is_inner)


def _cuts(nodes: Sequence[exp.Expr]) -> Iterator[tuple[exp.Expr, str]]:
    for node in nodes:
        if isinstance(node, exp.Limit):
            yield node, "LIMIT"
        elif isinstance(node, exp.WindowSpec) and str(node.args["kind"]).upper() == "ROWS":
            yield node, "a frame of ROWS"
