"""Asks Hive what a rewrite will touch, has it write those partitions, and returns them ready to publish."""

from __future__ import annotations

from dataclasses import replace

from bq2hive.core.plan.modes import Append, Merge
from bq2hive.core.plan.publishing import Rewrite, Touched
from bq2hive.core.sql import hiveql
from bq2hive.core.values.partitions import Values
from bq2hive.steps.check import check, totals
from bq2hive.steps.publish.publish import Publisher
from bq2hive.steps.survey.preflight import duplicate_keys, require_true_rows
from bq2hive.systems.hive import Hive, QuerySettings


def have_hive_write(rewrite: Rewrite, publisher: Publisher) -> Touched:
    require_true_rows(publisher.hive, rewrite.plan)
    publisher.apply(rewrite.prepare())
    touched = _touched(rewrite, publisher.hive)
    writing = rewrite.write(touched)
    publisher.apply(writing)
    if writing and rewrite.definition.keys and rewrite.definition.external:
        return replace(touched, folders=publisher.hive.listed_partitions(rewrite.output))
    return touched


def _touched(rewrite: Rewrite, hive: Hive) -> Touched:
    plan, given, source = rewrite.plan, rewrite.combining, rewrite.written.digests
    definition, columns, old = rewrite.definition, plan.layout.columns, plan.builds_on
    partitions = {*source, *(old.locations if old and rewrite.whole else ())}
    if plan.changed and not definition.keys and not plan.mode.keeps_old_rows:
        partitions.add(())
    if isinstance(plan.mode, Merge) and source:
        partitions |= _partitions_with_the_same_keys(rewrite, plan.mode, hive)
    if not partitions or plan.mode.rows(given, partitions) == given.sides.incoming:
        return Touched(frozenset(partitions), source)
    keys, found = definition.key_names, {}
    incoming = totals.digests(hive, f"({given.sides.incoming}) incoming", keys, columns, rewrite.written.rows)
    check.require_same_digests(keys, source, incoming)
    if old and (existing := partitions.intersection(old.locations)):
        base = f"({given.sides.base}) base WHERE {hiveql.in_partitions(definition.keys, existing)}"
        found = dict.fromkeys(existing, 0) | totals.row_counts(hive, base, keys, old.rows_in(existing))
    digests = totals.digests(hive, f"({plan.mode.rows(given, partitions)}) combined", keys, columns)
    if isinstance(plan.mode, Append) and not rewrite.whole:
        digests = {values: digest for values, digest in digests.items() if digest.rows != found.get(values)}
        partitions = set(digests)
    return Touched(frozenset(partitions), digests, found)


def _partitions_with_the_same_keys(rewrite: Rewrite, mode: Merge, hive: Hive) -> set[Values]:
    layout, sides = rewrite.plan.layout, rewrite.combining.sides
    keys = mode.hive_keys(layout)
    duplicate = sides.duplicate_key(keys, mode.hive_latest_by(layout))
    for example in hive.query(duplicate, QuerySettings.ROW_BY_ROW, job=True):
        raise duplicate_keys(rewrite.plan, example)
    if not sides.base or {key.source for key in layout.keys} <= set(keys):
        return set()
    return set(map(totals.key_values, hive.query(sides.partitions_matched(keys), QuerySettings.ROW_BY_ROW, job=True)))
