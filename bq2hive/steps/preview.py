"""The statements that a run would execute: its own publisher and rewriter, rehearsed on predicted rows."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from bq2hive.core import hiveql, loads, textrows
from bq2hive.core.choice import Choice
from bq2hive.core.digest import Digest
from bq2hive.core.googlesql import REST
from bq2hive.core.layout import Definition
from bq2hive.core.ledger import Load, without_ledger
from bq2hive.core.names import Target
from bq2hive.core.partitions import Values, folder_name
from bq2hive.core.records import StagedFile, TablePlan, Written
from bq2hive.core.rewrite_sql import Rewrite
from bq2hive.core.units import first_key_value
from bq2hive.steps.catalog import Existing
from bq2hive.steps.plan import Planned
from bq2hive.steps.publish import Publisher
from bq2hive.steps.rewrite import Digests, Rewriter, staged_rows
from bq2hive.steps.textsink import TextSpec
from bq2hive.systems.hive import Hive

LOAD_ID = "LOAD_ID"


def statements(hive: Hive, planned: Planned, choice: Choice) -> list[str]:
    """Partitions that only the rows can tell of are left out: those of custom keys, and BigQuery's NULL one."""
    plan, written = planned.plan, _predicted(planned.plan)
    publisher = _SilentPublisher(hive, plan.job.target, lambda: None)
    if choice.final.by_hive:
        preparation, incoming = _incoming(plan, choice, written)
        publisher.run(preparation)
        _SilentRewriter(plan, planned.existing, publisher, choice.final, written).publish(incoming, LOAD_ID)
        publisher.tidy_up()
    else:
        ledger = loads.next_ledger(plan, loads.load_of_files(plan, LOAD_ID, choice.final, written))
        publisher.publish(planned.existing, ledger, plan.full, lambda shadow: None)
    return publisher.executed


class _SilentPublisher(Publisher):
    """Notes each statement, and sends Hive none."""

    def run(self, statements: Iterable[str]) -> None:
        self.executed += map(without_ledger, statements)

    def run_job(self, statement: str) -> None:
        self.executed.append(statement)

    def listed(self, existing: Existing) -> Collection[Values]:
        return existing.partitions

    def check_partitions(self, table: Target, load: Load) -> None:
        pass

    def carry_grants(self, old: Target) -> None:
        pass

    def tidy_up(self) -> None:
        def created(name: str) -> bool:
            return any(f"TABLE {hiveql.table_name(self.target.working(name))} (" in sql for sql in self.executed)

        self.drop_working(list(filter(created, ("out", "in", "base", "text_RUN", "text_RUNf"))))


class _SilentRewriter(Rewriter):
    """Takes every check as passed, and every predicted partition as touched."""

    def _expected(self, rewrite: Rewrite, whole: bool) -> tuple[set[Values], Digests]:
        predicted = {file.partition: Digest() for file in self.written.files}
        return set(predicted), predicted

    def _to_write(self, touched: set[Values]) -> list[Values]:
        return [file.partition for file in self.written.files] or [(None,) * len(self.plan.layout.keys)]

    def _check_output(self, output: Target, definition: Definition, wanted: Digests | str) -> Mapping[Values, str]:
        predicted = (file.partition for file in self.written.files)
        return {(): ""} | {values: folder_name(definition.key_names, values) for values in predicted}

    def _check_applied(self, definition: Definition, touched: set[Values], expected: Digests) -> None:
        pass


def _incoming(plan: TablePlan, choice: Choice, written: Written) -> tuple[list[str], str]:
    if choice.staged:
        return staged_rows(plan, LOAD_ID, choice.staged, written)[1:]
    spec = TextSpec(plan.job.target.working("text_RUN"), 0)
    chunk = StagedFile("CHUNK", (), 0, 0, "", "", ())
    definition = plan.layout.definition(choice.final.format, loads.kept_keys(plan, written))
    overlay, select = spec.typed_rows("TEXT_TABLE_FOLDER", plan.layout.columns, definition, [chunk])
    insert = textrows.insert_lines(spec.table, chunk.path, b"").replace("unbase64('')", "unbase64('ROWS')")
    return [textrows.create_lines_table(spec.table), insert, *overlay], select


def _predicted(plan: TablePlan) -> Written:
    partitions: list[Values]
    if not plan.layout.keys:
        partitions = [()] if plan.changed else []
    elif plan.job.options.mode == "add":
        partitions = sorted({(read.shard_date.date().isoformat(),) for read in plan.reads if read.shard_date})
    elif plan.layout.aligned and len(plan.layout.keys) == 1:
        partitions = [(first_key_value(plan.table, unit),) for unit in sorted(plan.changed) if unit != REST]
    else:
        partitions = []
    return Written(files=[StagedFile("", values, 0, 0, "", "", ()) for values in partitions])
