"""`erase`: removes the rows that hold the given values, and every earlier copy of the table."""

from __future__ import annotations

import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from bq2hive.commands import reworking
from bq2hive.commands.outcomes import add_ledger, not_started, outcome_for
from bq2hive.commands.purging import beyond_reach, purge
from bq2hive.commands.resources import CommandResources
from bq2hive.commands.rollback import our_ledger
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import nearest
from bq2hive.core.errors import Failed, Refused, UsageError
from bq2hive.core.model.schema import TableName, paths_of
from bq2hive.core.plan import explain, rework
from bq2hive.core.plan.erasure import Wanted, is_among
from bq2hive.core.plan.hive_table import HiveTable
from bq2hive.core.plan.planning import no_mask_key
from bq2hive.core.plan.records import TableRequest
from bq2hive.core.sizes import a_few, counted
from bq2hive.core.sql import googlesql, rewrite_sql
from bq2hive.core.sql.sums import Sums, as_texts
from bq2hive.core.stored.ledger import Erasure, Ledger, Load, this_user
from bq2hive.core.stored.outcome import Outcome, Result
from bq2hive.core.values import masking
from bq2hive.core.values.partitions import Values
from bq2hive.steps.check import totals
from bq2hive.steps.survey.preflight import require_no_mask_in_hive


@dataclass(frozen=True)
class _Found:
    """In one table. `lines` are those of the file whose value some row holds."""

    request: TableRequest
    table: HiveTable
    condition: str
    rows: Counter[Values]
    lines: set[int]


def erase(
    manifest: Manifest,
    site: Site,
    column: str,
    values: Mapping[int, str],
    tables: Sequence[str],
    dry_run: bool,
    ask: Callable[[Result], bool] | None = None,
) -> Result:
    """With `ask`, nothing is changed unless it returns True for what was found."""
    wanted, found = Wanted(column.lower(), values, secrets.token_hex(16)), list[tuple[Outcome, _Found]]()
    with CommandResources(site, writes=not dry_run) as resources:
        selection = resources.select(manifest, tables, also_published=True)
        outcomes = {request.target: outcome_for(request) for request in selection.requests}
        result, in_hive = Result([*outcomes.values(), *not_started(selection)]), resources.leased_tables(outcomes)
        _require_the_column(wanted, [table.ledger for table in in_hive.values() if table.ledger], result)

        def search(outcome: Outcome, request: TableRequest) -> None:
            table = in_hive[request.target]
            if table.ledger and table.ledger.current.view:
                outcome.status, outcome.why = "skipped", "a view holds no row"
            elif table.ledger and wanted.concerns(table.ledger):
                found.append((outcome, one := _search(resources, wanted, request, table)))
                outcome.why = f"{counted(one.rows.total(), 'row')} to erase, and its earlier loads"
            else:
                outcome.status, outcome.why = "skipped", f"it has no {column}" if table.ledger else "not in Hive"

        resources.for_each(
            [(outcomes[r.target], r) for r in selection.requests if r.target in in_hive], search, "erase"
        )
        result.totals = _totals(resources, wanted, [one for _, one in found])
        if dry_run or not found or (ask and not ask(result)):
            return result
        resources.for_each(found, lambda outcome, one: _erase(resources, wanted, outcome, one), "erase")
        # A first load that was killed may have left rows in staging, and a view may once have been a copy.
        unpublished = {
            target: outcomes[target]
            for target, table in in_hive.items()
            if not table.exists or (table.ledger and table.ledger.current.view and not table.ledger.finished)
        }
        purge(resources, {one.request.target: outcome for outcome, one in found if not outcome.unhappy} | unpublished)
        return result


def _require_the_column(wanted: Wanted, ledgers: Sequence[Ledger], result: Result) -> None:
    if result.ok and not any(map(wanted.concerns, ledgers)):
        known = sorted({path for ledger in ledgers for path in paths_of(ledger.current.fields)})
        raise UsageError(
            f"No published table has the column {wanted.path}.", nearest(wanted.path, known) if known else ""
        )


def _search(resources: CommandResources, wanted: Wanted, request: TableRequest, table: HiveTable) -> _Found:
    hive, load = resources.systems.hive, our_ledger(request, table).current
    expression, lines = wanted.in_hive(load, _key_of(load, wanted, resources.site))
    if dropped := table.dropped_partitions:
        raise explain.dropped_in_hive(request.target, load, dropped)
    require_no_mask_in_hive(hive, request.target)
    if table.ledger and table.ledger.source == str(request.source):
        _require_gone_from_the_source(resources, wanted, request)
    found = _Found(request, table, is_among(expression, lines), Counter(), set())
    keys = [expression, *as_texts(load.definition.key_names)]
    for batch, rows in totals.in_batches(hive, request.target, load.definition, load.row_counts):
        query = Sums(f"{batch} AND {found.condition}", keys)
        for (salted, *values), (count,) in totals.added_up(hive, query, rows).items():
            found.rows[tuple(values)] += count
            found.lines.update(lines[str(salted)])
    return found


def _key_of(load: Load, wanted: Wanted, site: Site) -> bytes | None:
    if masking.rule_for(load.masks, wanted.path) != masking.HASH:
        return None
    if not (key := site.mask_key()):
        raise no_mask_key(site)
    if masking.fingerprint(key) != load.mask_key:
        raise explain.mask_key_changed()
    return key


def _require_gone_from_the_source(resources: CommandResources, wanted: Wanted, request: TableRequest) -> None:
    bigquery = resources.systems.bigquery

    def rows_in(name: TableName) -> int:
        try:
            table = bigquery.table(name)
        except Failed as error:
            if error.reason != "not_found":
                raise
            return 0
        if not (condition := wanted.in_bigquery(table.fields)):
            return 0
        condition = googlesql.all_of(googlesql.any_partition(table), request.options.where or "", condition)
        sql, doing = googlesql.count(table, condition, None), f"Searching {name} for the values"
        bigquery.require_affordable(sql, table, doing)
        return int(bigquery.query(sql, table, doing)[0][0])

    with ThreadPoolExecutor(min(16, len(request.tables))) as pool:
        counts = dict(zip(request.tables, pool.map(rows_in, request.tables), strict=True))
    if holders := [name.table for name, count in counts.items() if count]:
        rows = counted(sum(counts.values()), "such row")
        cause = f"BigQuery still has {rows} in {a_few(holders)}, and a run would bring them back."
        raise Refused(cause, "Delete them there first.", "still_in_source")


def _erase(resources: CommandResources, wanted: Wanted, outcome: Outcome, found: _Found) -> None:
    request, table, rows = found.request, found.table, found.rows.total()
    assert table.ledger
    record, old = Erasure(time.time(), this_user(), wanted.path, len(wanted.values), rows), table.ledger.current
    ledger = replace(table.ledger.with_purge_due(), erasures=(*table.ledger.erasures, record))
    if rows:
        encodings, partitions = reworking.encodings_for(resources, request, old), frozenset(found.rows)
        # A managed table is written whole, or its old files would go to the trash, or stay as an ACID table's deltas.
        encoding = rework.in_part(old, encodings, resources.profiles.readers) if old.definition.external else None
        partitions = partitions if encoding else table.partitions
        new = rework.in_encoding(rework.with_other_rows(old), resources.new_load_id(), encoding or encodings[0])
        others = f"{rework.rows_of(request.target, old, partitions)} AND NOT coalesce({found.condition}, FALSE)"
        select = f"SELECT {rewrite_sql.all_columns(old.definition)} FROM {others}"
        work = reworking.whole(resources, request, table, replace(ledger, current=new), select)
        ledger = reworking.publish(resources, outcome, table, replace(work, partitions=partitions))
    else:
        resources.publisher(request.target).record(ledger)
    add_ledger(outcome, ledger)
    outcome.status, outcome.why = "erased", f"{counted(rows, 'row')} and its earlier loads are gone"


def _totals(resources: CommandResources, wanted: Wanted, found: Sequence[_Found]) -> dict[str, object]:
    return {
        "rows": sum(one.rows.total() for one in found),
        "lines_without_a_row": sorted(set(wanted.values).difference(*(one.lines for one in found))) if found else [],
        "beyond_reach": beyond_reach(resources),
    }
