"""The statements that a run would execute, built by the run's own functions from predicted rows."""

from __future__ import annotations

from dataclasses import replace

from bq2hive.core import hiveql, loads, rewrite_sql, switching, textrows
from bq2hive.core.choice import Choice
from bq2hive.core.encodings import Encoding
from bq2hive.core.googlesql import REST
from bq2hive.core.ledger import Load, without_ledger
from bq2hive.core.partitions import Values
from bq2hive.core.records import StagedFile, TablePlan, Written
from bq2hive.core.units import first_key_value
from bq2hive.steps import rewrite
from bq2hive.steps.plan import Planned
from bq2hive.steps.textsink import TextSpec

LOAD_ID = "LOAD_ID"


def statements(planned: Planned, choice: Choice) -> list[str]:
    """Partitions that only the rows can tell of are left out: those of custom keys, and BigQuery's NULL one."""
    plan, existing, target = planned.plan, planned.existing, planned.plan.job.target
    written = _predicted(plan)
    load = loads.next_load(plan, LOAD_ID, choice.final, written, loads.partitions_of_files(plan, LOAD_ID, written))
    ledger, definition, found = loads.next_ledger(plan, load), load.definition, list[str]()
    if choice.final.by_hive:
        found, incoming = _incoming(plan, choice, written, load)
        preparation, step = rewrite.plan_rewrite(plan, definition, incoming)
        in_place = definition.table_type != "external" and plan.builds_on is not None
        output, create = rewrite.output_table(plan, definition, LOAD_ID, plan.builds_on is None)
        touched = [file.partition for file in written.files] or [(None,) * len(definition.keys)]
        select = step.result(touched, only_new=in_place and rewrite.takes_changes_only(step))
        found += [*preparation, create, rewrite_sql.insert(output, definition, select)]
        if in_place:
            found += [
                rewrite.apply_in_place(step, target, output),
                hiveql.set_properties(target, ledger.to_properties()),
            ]
        elif definition.table_type != "external":
            found += [hiveql.set_properties(output, existing.carried | ledger.to_properties())]
            found += switching.swap(target, bool(plan.ledger), plan.foreign)
            found += [hiveql.drop_table(target.working("old"))] * bool(plan.ledger)
    if definition.table_type == "external":
        switch = switching.plan_switch(target, plan.ledger, ledger, plan.full, plan.foreign, existing.carried)
        found += [*switch.build, *switch.publish]
        found += [hiveql.drop_table(target.working("old"))] * bool(switch.swaps and plan.ledger)
    if choice.final.by_hive:
        created = {f"{target.table}__bq2hive_{name}" for name in ("out", "in", "base", "text_RUN", "text_RUNf")}
        for name in sorted(created, reverse=True):
            if any(f"TABLE {hiveql.table_name(target._replace(table=name))} (" in statement for statement in found):
                found.append(hiveql.drop_table(target._replace(table=name)))
    return [without_ledger(statement) for statement in found]


def staged_rows(plan: TablePlan, load_id: str, encoding: Encoding, written: Written) -> tuple[Load, list[str], str]:
    """A table over files that Hive is to rewrite: its record, its statements, and a SELECT of its rows."""
    alone = replace(plan, action="create", ledger=None, kept=frozenset())
    load = loads.next_load(alone, load_id, encoding, written, loads.partitions_of_files(plan, load_id, written))
    definition = plan.layout.definition(encoding.format, loads.kept_keys(plan, written))
    load = replace(load, definition=replace(definition, table_type="external", bucket_by=(), bucket_count=0))
    table = plan.job.target.working("in")
    return load, switching.external_table(table, load), rewrite_sql.select_all(table, load.definition)


def _incoming(plan: TablePlan, choice: Choice, written: Written, load: Load) -> tuple[list[str], str]:
    if choice.staged:
        return staged_rows(plan, LOAD_ID, choice.staged, written)[1:]
    spec = TextSpec(plan.job.target.working("text_RUN"), 0)
    chunk = StagedFile("CHUNK", (), 0, 0, "", "", ())
    overlay, select = spec.typed_rows("TEXT_TABLE_FOLDER", plan.layout.columns, load.definition, [chunk])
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
