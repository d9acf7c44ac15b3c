"""What is found out about one table before any of its data moves."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from bq2hive.core.errors import Failed, Refused
from bq2hive.core.model.definition import Definition, HiveColumn
from bq2hive.core.model.long_types import SAFE_LENGTH, too_long, type_of_length
from bq2hive.core.model.names import Target
from bq2hive.core.model.rights import Authoriser
from bq2hive.core.model.schema import SHARD_DATE, SourceTable, paths_of
from bq2hive.core.model.types import only_paths
from bq2hive.core.plan.choice import Choice
from bq2hive.core.plan.modes import AddFiles
from bq2hive.core.plan.records import TablePlan
from bq2hive.core.sql import googlesql, hiveql
from bq2hive.core.values.hazards import CLOCK_GAP, EVERY_PLACE, TIME_SPANS, Findings, Hazard
from bq2hive.core.values.masking import rule_for
from bq2hive.core.values.textforms import shown
from bq2hive.systems.bigquery import BigQuery
from bq2hive.systems.hive import Hive, QuerySettings

log = logging.getLogger(__name__)
_SHARDS_SEARCHED = 3
_DYNAMIC = "hive.exec.dynamic.partition.mode"


def require_true_rows(hive: Hive, plan: TablePlan) -> None:
    """Old rows that Hive combines with new ones are written again as this user sees them."""
    if plan.builds_on and plan.mode.keeps_old_rows:
        require_no_mask_in_hive(hive, plan.request.target)


def require_no_mask_in_hive(hive: Hive, target: Target) -> None:
    if hive.masks_or_filters(target):
        cause = f"Hive masks or filters {target} for this user, and its rows would be written back that way."
        raise Refused(cause, "Have the Hive user exempted from the table's masks and row filters.", "masked_in_hive")


def require_settings(hive: Hive, bigquery: Callable[[], BigQuery], plan: TablePlan) -> None:
    """Refuses a table that this Hive's settings would stop only after its rows were copied."""
    table_type, keys = plan.layout.table_type, plan.layout.keys
    if table_type == "managed" and hive.is_strict:
        cause = "With hive.strict.managed.tables on, a managed table must be transactional."
        raise Refused(cause, "Set `table_type: acid` or `external`.", "bad_option")
    if table_type == "acid" and not (hive.setting("hive.txn.manager") or "DbTxnManager").endswith("DbTxnManager"):
        raise Refused("This Hive's hive.txn.manager has no transactions.", "Set `table_type: external`.", "bad_option")
    if not keys or hive.authoriser is Authoriser.NONE:
        return
    if plan.needs_hive_to_write and hive.forbids(_DYNAMIC, QuerySettings.ROW_BY_ROW):
        raise _forbidden(_DYNAMIC, "Hive cannot write this table's partitions")
    if table_type == "external" and any(key.type != "string" for key in keys):
        for name in QuerySettings.NULL_PARTITION.value:
            if hive.forbids(name, QuerySettings.NULL_PARTITION) and _has_a_null_key(bigquery, plan):
                raise _forbidden(name, "The partition for the rows whose key is NULL cannot be added")


def _has_a_null_key(bigquery: Callable[[], BigQuery], plan: TablePlan) -> bool:
    """A query tells, where BigQuery's list of partitions does not."""
    layout = plan.layout
    sources = {column.name: column.source.name for column in (*layout.columns, *layout.inputs)}
    settled = layout.aligned and googlesql.REST not in plan.changed
    asked = (key for key in layout.keys[settled:] if key.type != "string" and sources[key.source] != SHARD_DATE)
    nulls = [googlesql.key_is_null(key, sources[key.source]) for key in asked]
    for table, condition in rows_to_search(plan) if nulls and not isinstance(plan.mode, AddFiles) else ():
        sql = googlesql.count(table, googlesql.all_of(condition, " OR ".join(nulls)), None)
        bigquery().require_affordable(sql, table, doing := f"Searching {table.name} for NULL keys")
        if bigquery().query(sql, table, doing)[0][0]:
            return True
    return False


def _forbidden(name: str, consequence: str) -> Refused:
    remedy = "Have it added to hive.security.authorization.sqlstd.confwhitelist.append, or partition by another column."
    return Refused(f"{consequence}, because Hive does not let this user set {name}.", remedy, "permission_denied")


def require_types_fit(hive: Hive, plan: TablePlan) -> None:
    """Asks the metastore to hold a type as long as the longest, and if it will not, finds its limit."""
    lengths = {column.source.name: len(column.hive_type()) for column in plan.layout.columns}
    longest, published = max(lengths.values()), plan.published.definition.columns if plan.published else ()
    if longest <= max([SAFE_LENGTH, *(len(column.type) for column in published)]):
        return
    trial = plan.request.target.working("trial")
    if _holds(hive, trial, longest):
        return
    if not _holds(hive, trial, 100):
        return  # the trouble is not the length, and creating the table will tell what it is
    fits, fails = 100, longest
    for guess in (4000, 4001, 2000, 2001):
        if fits < guess < fails:
            fits, fails = (guess, fails) if _holds(hive, trial, guess) else (fits, guess)
    while fails - fits > 1:
        middle = (fits + fails) // 2
        fits, fails = (middle, fails) if _holds(hive, trial, middle) else (fits, middle)
    raise too_long({name: length for name, length in lengths.items() if length > fits}, fits)


def _holds(hive: Hive, trial: Target, length: int) -> bool:
    kind = type_of_length(length)
    try:
        hive.scratch(
            hiveql.create_table(trial, Definition((HiveColumn("c", kind),), (), "orc", table_type="managed"), None)
        )
        # A lenient MySQL cuts the type instead of failing.
        described = "".join(str(row[1] or "") for row in hive.query(f"DESCRIBE {hiveql.table_name(trial)}"))
        return kind in described.replace(" ", "") or "more fields" in described
    except Failed as error:
        if error.reason != "hive_rejected":
            raise
        return False
    finally:
        with suppress(Failed):
            hive.scratch(hiveql.drop_table(trial))


def search_hazards(bigquery: BigQuery, plan: TablePlan, first_choice: Choice, zone: str | None) -> Findings:
    """Looks by query for the dates and times that the best encoding gets wrong, which costs less than moving them."""
    elsewhere = (kind for one in plan.facts.readers.misreadings(first_choice.final) for kind in one.kinds)
    doubted = first_choice.misread | {Hazard(kind, place) for kind in elsewhere for place in EVERY_PLACE}
    # A skipped time is the one thing that no other encoding would mend for them.
    wanted = {h for h in doubted if h.kind in TIME_SPANS or (h.kind == CLOCK_GAP and h in first_choice.misread)}
    found: Findings = {}
    clear = [path for path in paths_of(plan.table.fields) if not rule_for(plan.layout.masks, path)]
    columns = only_paths(plan.layout.data_columns(), set(clear))

    def search(table: SourceTable, condition: str, pinned_ms: int | None) -> None:
        sql, searched = googlesql.search_hazards(table, columns, wanted, zone, condition, pinned_ms)
        doing = f"Searching {table.name} for values that Hive would misread"
        if searched and bigquery.require_affordable(sql, table, doing):
            for (hazard, path), example in zip(searched, bigquery.query(sql, table, doing)[0], strict=True):
                if example is not None:
                    found.setdefault(hazard, {})[path] = example

    for table, condition in rows_to_search(plan):
        try:
            bigquery.at_snapshot(table, plan.facts.snapshot_ms, partial(search, table, condition))
        except Refused as error:
            log.info("%s The rows will be searched as they are read.", error.cause)
    return found


def rows_to_search(plan: TablePlan) -> Iterator[tuple[SourceTable, str]]:
    """Each table that is searched for hazards, with the condition for its rows."""
    tables = {read.table.name: read for read in plan.reads if read.table.stored}
    for read in list(tables.values())[-_SHARDS_SEARCHED:]:
        table, whole = read.table, plan.request.sharded or len(plan.changed) == len(plan.units)
        units = googlesql.any_partition(table) if whole else googlesql.in_units(table, plan.changed)
        yield (
            table,
            read.condition if len(plan.reads) == 1 else googlesql.all_of(units, plan.request.options.where or ""),
        )


def require_unique_keys(bigquery: BigQuery, plan: TablePlan) -> None:
    def ask(pinned_ms: int | None) -> None:
        if sql := duplicate_key_query(plan, pinned_ms):
            doing = f"Checking the keys of {plan.table.name}"
            bigquery.require_affordable(sql, plan.table, doing)
            if rows := bigquery.query(sql, plan.table, doing):
                raise duplicate_keys(plan, rows[0])

    bigquery.at_snapshot(plan.table, plan.facts.snapshot_ms, ask)


def duplicate_key_query(plan: TablePlan, pinned_ms: int | None) -> str | None:
    """Hive sees only the rows that are read, so a merge that reads part of a table asks BigQuery about the whole."""
    options = plan.request.options
    if options.latest_by or plan.full or plan.request.sharded:
        return None
    keys = [plan.layout.column(name, "keys").source for name in options.keys]
    condition = googlesql.all_of(googlesql.any_partition(plan.table), options.where or "")
    return googlesql.duplicate_key(plan.table, keys, condition, pinned_ms)


def duplicate_keys(plan: TablePlan, example: tuple[object, ...]) -> Refused:
    options = plan.request.options
    tie = f" and the same {options.latest_by}" if options.latest_by else ""
    pairs = zip(options.keys, example, strict=True)
    return Refused(
        f"Several source rows have the same {', '.join(options.keys)}{tie}.",
        "Add to `keys`, or name in `latest_by` a column whose highest value picks one of them.",
        "duplicate_keys",
        examples=", ".join(f"{key} = {shown(value)}" for key, value in pairs if key.lower() not in plan.layout.masks),
    )
