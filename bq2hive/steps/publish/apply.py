"""The one function that changes a table in Hive."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from bq2hive.core.errors import Failed, Refused
from bq2hive.core.plan.operations import (
    CarryGrants,
    CheckComments,
    CheckDigests,
    CheckHasRows,
    CheckPartitions,
    CheckSamples,
    DropOldTable,
    Operation,
    Statement,
    UsersStatement,
)
from bq2hive.core.sql import hiveql
from bq2hive.core.stored.ledger import new_id, without_ledger
from bq2hive.steps.check import check
from bq2hive.steps.publish.grants import carry_grants
from bq2hive.systems.hive import Hive

_BLOCKED_BY_STATISTICS = r"Cannot read fields from a deleted object|PART_COL_STATS"
RequireLease = Callable[[], None]
"""Raises if another run may have the table."""


def apply(
    operations: Iterable[Operation],
    hive: Hive,
    lease: RequireLease,
    executed: list[str] | None = None,
    notes: list[str] | None = None,
) -> None:
    """The lease is asked before every statement. `executed` collects them, and `notes` what people must know."""
    notes = [] if notes is None else notes

    def execute(statement: Statement) -> None:
        hive.execute(statement.sql, statement.starts_a_job, just_before=lease)
        if executed is not None:
            executed.append(without_ledger(statement.sql))

    for operation in operations:
        match operation:
            case UsersStatement():
                try:
                    execute(operation)
                except Failed as error:
                    raise _after_publish_failed(error) from error
            case DropOldTable():
                notes += _drop_old_table(operation, execute)
            case Statement():
                execute(operation)
            case CarryGrants():
                notes += carry_grants(operation, hive, execute)
            case CheckComments(table, definition):
                notes += check.lost_comments(hive, table, definition)
            case CheckPartitions(table, definition, wanted):
                check.check_partitions(hive, table, definition, wanted)
            case CheckSamples(table, definition, samples):
                check.read_back(hive, table, definition, samples)
            case CheckDigests():
                check.check_digests(hive, operation)
            case CheckHasRows(table):
                if not hive.query(f"SELECT * FROM {hiveql.table_name(table)} LIMIT 1"):
                    remedy = "Reload the table from BigQuery."
                    raise Refused("The previous load's files are gone.", remedy, "no_previous_load")


def _drop_old_table(drop: DropOldTable, execute: Callable[[Statement], None]) -> list[str]:
    try:
        execute(drop)
    except Failed as error:
        if re.search(_BLOCKED_BY_STATISTICS, error.cause):
            _drop_under_its_name(drop, execute)
        elif error.reason in ("hive_rejected", "permission_denied"):
            kept = drop.target.working(f"kept_{new_id()[-8:]}")
            execute(Statement(hiveql.rename_table(drop.target.working("old"), kept)))
            remedy = "If a materialised view uses it, create that view again. Then drop it."
            return [f"The table as it was is kept as {kept}. {error.cause} {remedy}"]
        else:
            raise
    return []


def _drop_under_its_name(drop: DropOldTable, execute: Callable[[Statement], None]) -> None:
    for rename in drop.take_its_name_back:
        execute(Statement(rename))
    try:
        execute(Statement(drop.drop_under_its_name))
    except Failed as error:
        if error.reason == "hive_rejected":
            execute(Statement(drop.give_up))
            execute(Statement(drop.put_back))
        raise
    execute(Statement(drop.put_back))


def _after_publish_failed(error: Failed) -> Failed:
    if error.reason == "lease_lost":
        return error
    cause = f"The table is published, but a statement of `hive.after_publish` failed. {error.cause}"
    return Failed(cause, "Mend that statement. The next run tries it again.", "after_publish")
