"""Every function and operator that is translated. One that has no rule here is refused."""

from __future__ import annotations

from collections.abc import Sequence

from bq2hive.core.views.rows import Rows
from bq2hive.core.views.rules import formats, logic, numbers, texts, times
from bq2hive.core.views.rules.rule import Rule, apply_one_of
from bq2hive.core.views.typed import Value

RULES: tuple[Rule, ...] = (*logic.RULES, *numbers.RULES, *texts.RULES, *times.RULES, *formats.RULES)
_BY_NAME = {name: [rule for rule in RULES if name in rule.names] for rule in RULES for name in rule.names}


def apply(rows: Rows, name: str, arguments: Sequence[Value]) -> Value:
    """Where BigQuery would stop with an error, a rule gives NULL. So SAFE changes nothing."""
    name = name.upper().removeprefix("SAFE.")
    return apply_one_of(_BY_NAME.get(name, ()), rows, name, arguments)


def is_known(name: str) -> bool:
    return name.upper().removeprefix("SAFE.") in _BY_NAME
