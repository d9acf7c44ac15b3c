"""Parses GoogleSQL with SQLGlot, and answers what the tree alone can tell."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile

import sqlglot
from sqlglot import exp
from sqlglot.parsers.bigquery import BigQueryParser

from bq2hive.core.model.schema import TableName
from bq2hive.core.views.refusal import Untranslatable

_DIALECT = sqlglot.Dialect.get_or_raise("bigquery")
_BUILT_IN_FAMILIES = ("SAFE", "NET", "HLL_COUNT", "KLL_QUANTILES", "KEYS", "AEAD", "ML", "AI")
_PREFIXES: dict[type, str] = {exp.SafeFunc: "SAFE", exp.NetFunc: "NET"}


class _Parser(BigQueryParser):
    """It keeps each call under its GoogleSQL name, so that only our own rules decide what that means."""

    FUNCTIONS = {"STRUCT": BigQueryParser.FUNCTIONS["STRUCT"]}
    FUNCTION_PARSERS = {
        name: BigQueryParser.FUNCTION_PARSERS[name] for name in ("CAST", "SAFE_CAST", "EXTRACT", "ARRAY")
    }


@lru_cache(maxsize=1024)
def parse(sql: str) -> exp.Expr:
    """The tree is shared, and must not be changed."""
    try:
        parsed = _Parser(dialect=_DIALECT).parse(_DIALECT.tokenize(sql), sql)
    except sqlglot.errors.SqlglotError as error:
        first = (getattr(error, "errors", None) or [{}])[0]
        refusal = Untranslatable(f"the syntax near `{first.get('highlight', '')}`, which SQLGlot cannot read")
        refusal.line = first.get("line")
        raise refusal from None
    trees = [tree for tree in parsed if tree and not isinstance(tree, exp.Semicolon)]
    if len(trees) != 1:
        raise Untranslatable("a text that is not one statement")
    return trees[0]


def spelt(node: exp.Expr) -> str:
    text = " ".join(node.sql("bigquery", comments=False).split())
    return f"`{text if len(text) <= 60 else text[:57] + '...'}`"


def only(node: exp.Expr, *known: str) -> None:
    """Refuses a node with any other clause, so that none is passed over in silence."""
    for name, value in node.args.items():
        if value and name not in known:
            clause = value[0] if isinstance(value, list) else value
            raise Untranslatable(spelt(clause if isinstance(clause, exp.Expr) else node), node)


def path_of(node: exp.Expr) -> list[str] | None:
    """The parts of a dotted name. None for any other expression."""
    if isinstance(node, exp.Identifier):
        return [node.name]
    if isinstance(node, exp.Column | exp.Table):
        return [part.name for part in node.parts] if isinstance(node.this, exp.Identifier | exp.Dot) else None
    if isinstance(node, exp.Dot) and isinstance(node.expression, exp.Identifier) and (start := path_of(node.this)):
        return [*start, node.expression.name]
    return None


def call_in(node: exp.Expr) -> tuple[str, list[exp.Expr]] | None:
    """A call's dotted name and its arguments."""
    if isinstance(node, exp.Anonymous):
        return node.name, node.expressions
    if type(node) in _PREFIXES and (inner := call_in(node.this)):
        return f"{_PREFIXES[type(node)]}.{inner[0]}", inner[1]
    if isinstance(node, exp.Dot) and isinstance(node.expression, exp.Anonymous) and (start := path_of(node.this)):
        return ".".join([*start, node.expression.name]), node.expression.expressions
    return None


def full_name(dotted: str, project: str) -> TableName | None:
    """A project's own name may have dots, as in `example.com:shop`."""
    parts = dotted.rsplit(".", 2)
    return TableName(*[project, *parts][-3:]) if len(parts) > 1 else None


def tables_in(tree: exp.Expr, project: str) -> Iterator[tuple[exp.Table, TableName]]:
    for table in tree.find_all(exp.Table):
        path = path_of(table)
        if path and not starts_at_a_row(table) and (name := full_name(".".join(path), project)):
            yield table, name


def starts_at_a_row(table: exp.Table) -> bool:
    """Whether `a.b` in a FROM is the array `b` of a row `a` of an enclosing query, and not a table."""
    path, select = path_of(table) or [], table.parent_select
    while select and len(path) > 1 and not table.meta.get("quoted_table"):
        items = (clause.this for clause in (select.args.get("from_"), *select.args.get("joins", ())) if clause)
        earlier = takewhile(lambda item: item is not table, items)
        if any(alias_of(item).lower() == path[0].lower() for item in earlier):
            return True
        select = select.parent_select
    return False


def alias_of(item: exp.Expr) -> str:
    """The name by which a query knows an item of its FROM."""
    if isinstance(item, exp.Unnest):
        return "".join(item.alias_column_names[:1]) or item.alias
    return item.alias or (item.name.rpartition(".")[2] if isinstance(item, exp.Table) else "")


def functions_in(tree: exp.Expr, project: str) -> set[TableName]:
    calls = (call[0] for node in tree.walk() if (call := call_in(node)))
    return {name for dotted in calls if (name := own_function(dotted, project))}


def own_function(dotted: str, project: str) -> TableName | None:
    """None for one of BigQuery's."""
    return None if dotted.partition(".")[0].upper() in _BUILT_IN_FAMILIES else full_name(dotted, project)
