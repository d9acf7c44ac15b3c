"""Has Hive compute the statistics that a table lacks.

A property names the load whose statistics are complete. A swap leaves it behind, together with the statistics.
"""

from __future__ import annotations

from collections.abc import Mapping

from bq2hive.core.model.names import Target
from bq2hive.core.plan.operations import Operation, Statement
from bq2hive.core.sql import hiveql
from bq2hive.core.stored.ledger import Ledger, Load
from bq2hive.core.values.partitions import Values

_ANALYSED_LOAD = "bq2hive.statistics"


def are_due(ledger: Ledger, properties: Mapping[str, str]) -> bool:
    return properties.get(_ANALYSED_LOAD) != ledger.current.id


def compute(target: Target, ledger: Ledger, properties: Mapping[str, str]) -> list[Operation]:
    load, definition = ledger.current, ledger.current.definition
    # Hive has no statistics for arrays and structs, and a metastore's database may hold no NaN.
    skipped = ("double", "float") if any(hazard.kind == "special_float" for hazard in load.hazards) else ()
    columns = [column.name for column in definition.columns if "<" not in column.type and column.type not in skipped]
    analyses = [
        Statement(sql, starts_a_job=True)
        for values in _partitions(load, ledger.previous, properties.get(_ANALYSED_LOAD))
        for sql in hiveql.analyse(target, definition.key_names, values, columns)
    ]
    return [*analyses, Statement(hiveql.set_properties(target, {_ANALYSED_LOAD: load.id}))]


def _partitions(load: Load, previous: Load | None, analysed: str | None) -> list[Values | None]:
    """None stands for all at once."""
    if analysed == load.id or not load.partitions:
        return []
    before = previous.locations if previous and previous.id == analysed else {}
    changed: list[Values | None] = [values for values, place in load.locations.items() if before.get(values) != place]
    # No statement can name the NULL partition alone.
    return [None] if len(changed) == len(load.partitions) or any(None in (v or ()) for v in changed) else changed
