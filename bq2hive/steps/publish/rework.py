"""Carries out a rework, through the same guard and publisher as a load."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import pyarrow as pa

from bq2hive.core.errors import Failed
from bq2hive.core.model.definition import Definition, HiveColumn
from bq2hive.core.model.schema import Field
from bq2hive.core.model.types import Column
from bq2hive.core.plan import explain, rework
from bq2hive.core.plan.changes import CombinePartitions
from bq2hive.core.plan.guard import HiveOnlyRows
from bq2hive.core.plan.hive_table import HiveTable
from bq2hive.core.plan.operations import Statement, drop_working_tables, statements
from bq2hive.core.plan.rework import Rework
from bq2hive.core.sql import hiveql, rewrite_sql, textrows
from bq2hive.core.stored.ledger import Ledger, Load
from bq2hive.core.values import masking
from bq2hive.steps.check import totals
from bq2hive.steps.extract.textsink import TextSink, TextSpec
from bq2hive.steps.publish.publish import Publisher
from bq2hive.steps.survey.preflight import require_no_mask_in_hive

_CLEAR_TEXTS = Definition((HiveColumn("place", "bigint"), HiveColumn("clear", "string")), (), "orc")
_HASHES = Definition((HiveColumn("place", "bigint"), HiveColumn("hashed", "string")), (), "orc")
_TEXTS_AT_ONCE = 1_000_000


def carry_out(work: Rework, table: HiveTable, publisher: Publisher) -> Ledger:
    hive, old, keys = publisher.hive, work.old, work.old.definition.key_names
    require_no_mask_in_hive(hive, work.target)
    edits = publisher.examiner.edits(work.target, table, [CombinePartitions(partitions=work.partitions)], False, False)
    if changed := [*(column.name for column in edits.added_columns), *edits.altered_columns]:
        raise explain.not_ours_to_rework(f"added or changed the column {changed[0]}", "Undo it with ALTER TABLE.")
    if added := work.partitions - old.locations.keys():
        raise explain.not_ours_to_rework(f"added {explain.partition_names(old, added)}", "Drop it, with its files.")
    rows, source = old.rows_in(work.partitions), rework.rows_of(work.target, old, work.partitions)
    found = dict.fromkeys(work.partitions, 0) | totals.row_counts(hive, source, keys, rows)
    digests = totals.digests(hive, f"({work.select}) reworked", keys, work.columns, rows)
    try:
        publisher.apply(work.write(digests, edits))
        folders = hive.listed_partitions(work.output) if keys else {}
        publication = work.publication(digests, found, folders, edits.written_to | edits.pointed_elsewhere)
        # Their rows are written again with the others, so none is at stake.
        edits = replace(edits, written_to=frozenset(), pointed_elsewhere=frozenset())
        publisher.publish(publication, table, HiveOnlyRows(work.target, old, edits=edits))
    except Exception:
        publisher.tidy_up()
        raise
    with suppress(Failed):  # the next command drops it
        publisher.apply(drop_working_tables(work.target, ["out"]))
    return publication.ledger


@contextmanager
def hashes_in_hive(
    publisher: Publisher, load: Load, masks: masking.Rules, key: bytes, folder: str, statement_bytes: int
) -> Iterator[str]:
    """A SELECT of each clear value with its hash.

    The key must not reach the cluster. So Hive numbers its values, and is sent only each number's hash.
    """
    hive, target, purpose = publisher.hive, publisher.target, f"text_{secrets.token_hex(4)}"
    clear, lines = target.working("clear"), target.working(purpose)
    numbering = rewrite_sql.insert(clear, _CLEAR_TEXTS, rework.distinct_texts(target, load, masks))
    publisher.apply(statements([hiveql.create_table(clear, _CLEAR_TEXTS, folder), textrows.create_lines_table(lines)]))
    publisher.apply([Statement(numbering, starts_a_job=True)])
    sink, last = TextSink(TextSpec(lines, statement_bytes), hive), 0
    while rows := hive.query(
        f"SELECT * FROM {hiveql.table_name(clear)} WHERE place > {last} AND place <= {last + _TEXTS_AT_ONCE}"
    ):
        places, texts = zip(*rows, strict=True)
        sink.add([((), pa.table({"place": places, "hashed": masking.hashes(pa.array(texts), key)}))], 0)
        last += _TEXTS_AT_ONCE
    columns = [Column(column.name, Field(column.name, ""), column.type) for column in _HASHES.columns]
    chunks = [chunk.path for chunk in sink.finish().files]
    set_up, select = textrows.typed_rows(lines, hive.describe(lines).location, columns, _HASHES, chunks)
    publisher.apply(statements(set_up))
    yield f"SELECT clear, hashed FROM {hiveql.table_name(clear)} texts JOIN ({select}) sent ON texts.place = sent.place"
    publisher.apply(drop_working_tables(target, ["clear", purpose, f"{purpose}f"]))
