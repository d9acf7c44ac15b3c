"""Where SQLGlot's translation for DuckDB lacks a function of GoogleSQL, or gives another answer than ZetaSQL."""

from __future__ import annotations

import re

from sqlglot import exp

MACROS = (
    "farm_fingerprint(text) AS (hash(text) >> 1)::BIGINT",
    "ieee_divide(a, b) AS a::DOUBLE / b::DOUBLE",
    # A TIME's fraction has three or six digits.
    "as_text(value) AS CASE WHEN typeof(value) = 'TIME' AND length(value::TEXT) > 8 "
    "THEN rpad(value::TEXT, (length(value::TEXT)::INT + 2) // 3 * 3, '0') ELSE value::TEXT END",
)


def mended(node: exp.Expr) -> exp.Expr:
    """Changes the node's children in place, or returns another node."""
    # For TIMESTAMP_MILLIS and TIMESTAMP_MICROS, DuckDB gives a time with no zone.
    if isinstance(node, exp.UnixToTime) and node.args.get("scale") in (exp.UnixToTime.MILLIS, exp.UnixToTime.MICROS):
        return exp.Anonymous(this="timezone", expressions=[exp.Literal.string("UTC"), node.copy()])
    if isinstance(node, exp.TimeToStr):
        node.set("format", exp.Literal.string(node.args["format"].name.replace("%E4Y", "%Y")))
    # DuckDB's printf would round a decimal to a double first.
    if isinstance(node, exp.Format) and (places := re.fullmatch(r"%\.(\d+)f", node.name)):
        exact = exp.cast(node.expressions[0].transform(mended), f"DECIMAL(38, {places[1]})")
        return exp.cast(exact, "TEXT")
    if type(node) is exp.Cast and node.is_type("text"):
        return exp.Anonymous(this="as_text", expressions=[node.this.transform(mended)])
    return node
