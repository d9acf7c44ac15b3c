"""Whether queries may read a column. In doubt, they may."""

from __future__ import annotations

from collections.abc import Sequence

from sqlglot import exp

from bq2hive.core.config.manifest import matches
from bq2hive.core.model.schema import TableName
from bq2hive.core.views import syntax


def may_read(trees: Sequence[tuple[exp.Expr, str]], table: TableName, path: str) -> bool:
    """Each tree comes with its project. `path` is a column of the table, or a dotted field."""
    uses = [
        node
        for tree, project in trees
        for node, name in syntax.tables_in(tree, project)
        if name[:2] == table[:2] and matches(name.table, table.table)
    ]
    return not uses or any(_reads(node, path.lower().split(".")) for node in uses)


def _reads(table: exp.Table, path: Sequence[str]) -> bool:
    select, alias = table.parent_select, syntax.alias_of(table).lower()
    if not select or table.args.get("pivots"):
        return True
    for node in select.walk():
        if isinstance(node, exp.Star) and not isinstance(node.parent, exp.Anonymous):
            if path[0] not in (column.name.lower() for column in node.args.get("except_") or ()):
                return True
        elif isinstance(node, exp.Join) and path[0] in (key.name.lower() for key in node.args.get("using") or ()):
            return True
        elif isinstance(node, exp.Column | exp.Table) and node is not table and node.arg_key != "except_":
            names = [name.lower() for name in syntax.path_of(node) or ()]
            spellings = [names, names[1:]] if names[:1] == [alias] else [names] * bool(names)
            if any(all(one == other for one, other in zip(spelt, path, strict=False)) for spelt in spellings):
                return True
    return False
