"""Refuses a change that would show in Hive what the published load withholds."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from bq2hive.core.errors import Refused
from bq2hive.core.model.schema import paths_of
from bq2hive.core.model.types import hive_columns_of
from bq2hive.core.plan.records import TablePlan
from bq2hive.core.sizes import a_few
from bq2hive.core.stored.ledger import Load
from bq2hive.core.values.masking import HASH, NULLIFY, Rules, rule_for

_NOTHING, _HASHED, _CLEAR = range(3)


def require_no_wider(plan: TablePlan) -> None:
    old = plan.published
    if not (old and plan.changes):
        return
    in_hive, masks = hive_columns_of(plan.layout.columns), plan.layout.masks
    in_source = {path for fields in {table.fields for table in plan.facts.tables} for path in paths_of(fields)}
    known = set(paths_of(old.fields))
    came = _outermost([path for path in in_hive if path not in known and _shown(path, in_hive, masks) == _CLEAR])
    if came and plan.request.options.new_columns == "refuse":
        remedy = "Add it to `exclude` or `mask`, or run once with `new_columns: add`."
        raise Refused(f"BigQuery's table has gained {a_few(came)}.", remedy, "new_columns")
    if plan.facts.force:
        return
    widened = list(
        _wider(old, [path for path in in_hive if path in in_source], masks, plan.request.options.where or "")
    )
    # A column that is renamed in BigQuery looks like one that left and one that came.
    had = set(old.source_paths or known) - set(paths_of(plan.facts.tables[-1].fields))
    if came and (left := _outermost([path for path in had if _shown(path, old.hive_columns, old.masks) < _CLEAR])):
        widened.append(f"{a_few(came)}, which may be the withheld {a_few(left)} under a new name")
    if widened:
        raise _would_expose(widened, "Put the manifest right, or if that is meant, run this table with --force.")


def require_no_wider_rollback(current: Load, previous: Load) -> None:
    if widened := list(_wider(current, previous.hive_columns, previous.masks, previous.where)):
        raise _would_expose(widened, "If that is meant, repeat this command with --force.")


def require_no_wider_view(old: Load, new: Load) -> None:
    """What its tables withhold is guarded there, so only its own entry counts."""
    assert new.view
    own = old.view.withheld if old.view else paths_of(old.fields)
    hidden = [path for path in own if path in new.hive_columns]
    if widened := list(_wider(old, hidden, new.masks, new.where)):
        raise _would_expose(widened, "Put the manifest right, or if that is meant, repeat this with --force.")


def newly_masked(plan: TablePlan, old: Load) -> dict[str, str]:
    """The masks that hide something which the published load shows."""
    masks = plan.layout.masks
    hiding = (path for path in masks if _shown(path, masks, masks) < _shown(path, old.hive_columns, old.masks))
    return {path: masks[path] for path in _outermost(list(hiding))}


def _would_expose(widened: Collection[str], remedy: str) -> Refused:
    return Refused(f"This would show what the table has withheld so far: {'; '.join(widened)}.", remedy, "would_expose")


def _wider(old: Load, in_hive: Collection[str], masks: Rules, where: str) -> Iterator[str]:
    there = set(in_hive)
    more = (p for p in paths_of(old.fields) if _shown(p, there, masks) > _shown(p, old.hive_columns, old.masks))
    if paths := _outermost(list(more)):
        yield a_few(paths)
    if old.where and where != old.where and not _conditions(old.where) <= _conditions(where):
        yield f"rows that fail `{old.where}`"


def _shown(path: str, in_hive: Collection[str], masks: Rules) -> int:
    return {HASH: _HASHED, NULLIFY: _NOTHING, None: _CLEAR}[rule_for(masks, path)] if path in in_hive else _NOTHING


def _outermost(paths: Collection[str]) -> list[str]:
    among = set(paths)
    return [path for path in paths if path.rpartition(".")[0] not in among]


def _conditions(where: str) -> set[str]:
    """Those that a filter joins by AND."""
    import sqlglot

    try:
        tree = sqlglot.parse_one(where, dialect="bigquery").unnest()
    except sqlglot.errors.SqlglotError:
        return {where}
    return {part.sql("bigquery") for part in (tree.flatten() if isinstance(tree, sqlglot.exp.And) else [tree])}
