"""A run's operations from start to end, with foreseen rows in the place of real ones."""

from __future__ import annotations

from collections.abc import Sequence

from bq2hive.core.plan import loads, statistics, switching
from bq2hive.core.plan.changes import ComputeStatistics, RunAfterPublish, UpdateLedger, find
from bq2hive.core.plan.choice import Choice
from bq2hive.core.plan.hive_table import HiveEdits
from bq2hive.core.plan.operations import Operation, Statement, drop_working_tables
from bq2hive.core.plan.publishing import Rewrite, Touched, publication_of_files, staged_rows, text_rows
from bq2hive.core.plan.records import StagedFile, TablePlan, Written
from bq2hive.core.plan.units import foreseen_partitions
from bq2hive.core.sql import textrows
from bq2hive.core.sql.digest import Digest
from bq2hive.core.values.partitions import Values, folder_name

LOAD_ID = "LOAD_ID"


def operations(plan: TablePlan, choice: Choice, edits: HiveEdits) -> list[Operation]:
    """Partitions that only the rows can tell of are left out: those of custom keys, and BigQuery's NULL one."""
    target, table, ledger, listed = plan.request.target, plan.facts.hive, plan.ledger, list[Operation]()
    properties = table.properties
    if find(plan.changes, UpdateLedger):
        partitions = foreseen_partitions([plan.units[key] for key in plan.changed], plan.layout)
        written, working_tables = Written(files=[_file("", values) for values in partitions]), list[str]()
        if choice.final.by_hive:
            listed, rewrite = _rewrite(plan, choice, written, edits)
            touched = _touched(rewrite, partitions)
            listed += [*rewrite.prepare(), *rewrite.write(touched)]
            publication, working_tables = rewrite.publication(touched), rewrite.working_tables(touched)
        else:
            publication = publication_of_files(plan, LOAD_ID, choice.final, written, verify=False)
        publication = publication.given(edits, plan.facts.force)
        listed += [*publication.build(table), *publication.switch(table), *drop_working_tables(target, working_tables)]
        ledger, properties = publication.ledger, {} if publication.swaps(table) else properties
    if ledger and find(plan.changes, ComputeStatistics):
        listed += statistics.compute(target, ledger, properties)
    if ledger and (due := find(plan.changes, RunAfterPublish)):
        listed += switching.after_publish(target, ledger, due.statements)
    return listed


def _rewrite(plan: TablePlan, choice: Choice, written: Written, edits: HiveEdits) -> tuple[list[Operation], Rewrite]:
    """With what the JDBC route sends while it reads."""
    sent: list[Operation] = []
    if choice.staged:
        incoming = staged_rows(plan, LOAD_ID, choice.staged, written)
    else:
        lines = plan.request.target.working("text_RUN")
        insert = textrows.insert_lines(lines, "CHUNK", b"").replace("unbase64('')", "unbase64('ROWS')")
        sent = [Statement(textrows.create_lines_table(lines)), Statement(insert)]
        definition = plan.layout.definition(choice.final.format, loads.keys_with_column(plan, written))
        incoming = text_rows(plan, "text_RUN", "TEXT_TABLE_FOLDER", definition, ["CHUNK"])
    return sent, Rewrite(plan, LOAD_ID, choice.final, written, incoming, edits, choice.converts)


def _touched(rewrite: Rewrite, partitions: Sequence[Values]) -> Touched:
    folders = {values: folder_name(rewrite.definition.key_names, values) for values in partitions}
    unforeseen = not partitions and bool(rewrite.plan.changed)
    return Touched(frozenset(partitions), dict.fromkeys(partitions, Digest()), {}, folders, unforeseen)


def _file(path: str, values: Values) -> StagedFile:
    return StagedFile(path, values, 0, 0, "", "", ())
