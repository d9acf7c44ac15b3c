"""What each command prints on standard output."""

from __future__ import annotations

import json
import re
import shlex
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from textwrap import indent
from typing import Any

from bq2hive.core.sizes import a_few, counted, duration_text, size_text
from bq2hive.core.stored.outcome import Outcome, Result

_LISTED_TABLES = 12
_PARTITIONS_SHOWN = 5
_STAGING_WORTH_A_WARNING = 100 << 30


def printable(text: str, keep_lines: bool = False) -> str:
    """Names and descriptions come from outside, and must not steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]" if keep_lines else r"[\x00-\x1f\x7f-\x9f]", " ", text)


def show(result: Result, as_json: bool, lines: Iterator[str]) -> None:
    """Ends the command, with the exit status that the result calls for."""
    if as_json:
        print(json.dumps(result.to_json(), indent=1))
        lines = problems(result.tables)
    for line in lines:
        print(printable(line, keep_lines=True), file=sys.stderr if as_json else sys.stdout)
    raise SystemExit(0 if result.ok else 1)


def one_line(outcome: Outcome) -> str:
    detail = "" if outcome.unhappy or outcome.rows is None else f", {counted(outcome.rows, 'row')}"
    copied = f", {size_text(outcome.bytes_copied)} copied" if outcome.bytes_copied else ""
    return printable(f"{outcome.source} -> {outcome.target}: {outcome.status}{detail}{copied}")


def columns(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> Iterator[str]:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.rjust(w) if n in right else cell.ljust(w) for n, (cell, w) in enumerate(zip(row, widths, strict=True))
        )
        yield "  ".join(cells).rstrip()


def problems(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """One message for each cause, however many tables it stopped."""
    causes = defaultdict(list)
    for outcome in outcomes:
        if outcome.unhappy:
            causes[outcome.status, outcome.error, outcome.examples].append(outcome.source)
    for (status, error, examples), sources in causes.items():
        yield f"\n{status.replace('_', ' ').upper()}: {a_few(sources)}\n{indent(str(error), '  ')}"
        if examples:
            yield f"  For example: {examples}"


def _notes(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """Each once, however many tables it is about. Of a table that was not just published, only the warnings."""
    targets = defaultdict(list)
    for outcome in outcomes:
        for note in outcome.notes if outcome.status == "published" else outcome.warnings:
            targets[note].append(outcome.target)
    if targets:
        yield ""
    yield from (printable(f"{a_few(names)}: {note}") for note, names in targets.items())


def tally(outcomes: Sequence[Outcome]) -> str:
    counts = Counter(outcome.status.replace("_", " ") for outcome in outcomes)
    return f"{counted(len(outcomes), 'table')}: " + ", ".join(f"{count:,} {status}" for status, count in counts.items())


def of_run(result: Result, seconds: float, rerun: Sequence[str]) -> Iterator[str]:
    tables = result.tables
    if len(tables) <= _LISTED_TABLES:
        yield from _table_of(tables)
    yield from _notes(tables)
    new = [outcome.source for outcome in tables if (outcome.status, outcome.action) == ("published", "create")]
    if new and any(outcome.action in ("none", "update", "reload") for outcome in tables):
        yield printable(f"New in Hive: {', '.join(new)}.")
    yield from problems(tables)
    yield f"\n{tally(tables)}. {_moved(tables)}, in {duration_text(seconds)}."
    failed = [outcome.source for outcome in tables if outcome.status in ("failed", "refused")]
    if failed and rerun and any(outcome.unhappy and outcome.reason != "plan_changed" for outcome in tables):
        narrowed = len(failed) < len(tables) or len(failed) <= _LISTED_TABLES or "--force" in rerun
        only_those = [word for name in failed for word in ("--table", name)] if narrowed else []
        yield "To try those again:\n  " + shlex.join([*rerun, *only_those])


def _moved(tables: Sequence[Outcome]) -> str:
    if compared := [outcome for outcome in tables if "verify" in outcome.stages]:
        rows, size = sum(one.rows_read or 0 for one in compared), sum(one.bytes_to_read for one in compared)
        return f"{counted(rows, 'row')} compared, {size_text(size)} downloaded"
    rows = sum(outcome.rows_read or 0 for outcome in tables if outcome.status in ("published", "verified"))
    copied = sum(outcome.bytes_copied for outcome in tables)
    return f"{counted(rows, 'row')} read" + (f", {size_text(copied)} copied" if copied else "")


def of_changes(result: Result, with_ddl: bool = False) -> Iterator[str]:
    for outcome in result.tables:
        yield from (f"{statement};" for statement in outcome.ddl if with_ddl)
        if not outcome.unhappy:
            yield f"{one_line(outcome)} ({outcome.why})" if outcome.why else one_line(outcome)
            yield from (f"  {printable(note)}" for note in outcome.notes)
    yield from problems(result.tables)


def of_erasure(result: Result) -> Iterator[str]:
    yield from of_changes(Result([replace(outcome, rows=None) for outcome in result.tables]))
    yield f"\n{tally(result.tables)}."
    if lines := result.totals["lines_without_a_row"]:
        where = f"line{'s' if len(lines) > 1 else ''} {a_few(list(map(str, lines)))}"
        yield f"No published row holds the value on {where} of the file. Letter case and spelling must match."
    yield result.totals["beyond_reach"]


def of_status(result: Result) -> Iterator[str]:
    rows = [("SOURCE", "TARGET", "ROWS LOADED", "AS OF", "STATE")]
    for outcome in result.tables:
        states = {"unchanged": "up to date", "planned": f"behind: {outcome.why}" if outcome.load else outcome.why}
        states["finished"] = outcome.why
        state = states.get(outcome.status) or ": ".join(dict.fromkeys((outcome.status, outcome.reason or outcome.why)))
        count = "" if outcome.rows is None else f"{outcome.rows:,}"
        rows.append((outcome.source, outcome.target, count, (outcome.snapshot or "")[:19], state))
    yield from columns(rows, right=[2])
    yield from _notes(result.tables)
    yield from problems(result.tables)


def of_plan(result: Result, whole: bool) -> Iterator[str]:
    """Each table's statements first, so that the summary is what stays on the screen."""
    moving = [outcome for outcome in result.tables if outcome.status == "planned"]
    for outcome in moving:
        yield from _details(outcome, whole)
    largest = sorted(result.tables, key=lambda outcome: (outcome.status != "planned", -outcome.bytes_to_read))
    yield from _table_of(largest[:_LISTED_TABLES])
    if len(largest) > _LISTED_TABLES:
        yield f"... and {len(largest) - _LISTED_TABLES:,} more; --json and --out list all."
    yield from _notes(result.tables)
    blocked = [outcome for outcome in result.tables if outcome.unhappy]
    yield from problems(blocked)
    yield f"\n{tally(result.tables)}."
    renamed, as_text = (sum(len(getattr(outcome, key)) for outcome in moving) for key in ("renames", "kept_as_text"))
    if renamed or as_text:
        yield f"Columns: {renamed:,} renamed, {as_text:,} kept as text."
    if any(outcome.provisional for outcome in moving):
        yield "The file formats are provisional: the first run tests which ones this Hive reads right."
    if moving:
        yield from _totals(result.totals)


def _details(outcome: Outcome, whole: bool) -> Iterator[str]:
    remarks = [f"{outcome.source} -> {outcome.target}: {outcome.action} ({outcome.why})"]
    remarks += [note for note in outcome.notes if note not in outcome.warnings]
    remarks += [f"Renamed: {path} is {name} in Hive." for path, name in outcome.renames.items()]
    remarks += [f"Kept as text: {path} ({kind})." for path, kind in outcome.kept_as_text.items()]
    fallbacks = f"; if the rows need it, {' or '.join(outcome.fallbacks)}" if outcome.fallbacks else ""
    if outcome.encoding:
        remarks += [f"Encoding: {outcome.encoding}{' (provisional)' if outcome.provisional else ''}{fallbacks}."]
    yield from (f"-- {printable(remark)}" for remark in remarks)
    for statement in outcome.ddl:
        first, *partitions = statement.split("\n  PARTITION ")
        if len(partitions) > _PARTITIONS_SHOWN and not whole:
            shown = "\n  PARTITION ".join([first, *partitions[:_PARTITIONS_SHOWN]])
            statement = (
                f"{shown}\n  -- and {len(partitions) - _PARTITIONS_SHOWN:,} more partitions; --verbose shows all\n"
            )
        yield f"{statement};"
    yield ""


def _table_of(outcomes: Sequence[Outcome]) -> Iterator[str]:
    rows = [("SOURCE", "TARGET", "ROWS", "BYTES", "STATUS")]
    for outcome in outcomes:
        planned = outcome.status == "planned"
        count, size = (outcome.rows_read, outcome.bytes_to_read) if planned else (outcome.rows, outcome.bytes_copied)
        status = outcome.action if planned else outcome.status
        if outcome.why and outcome.status in ("planned", "skipped", "verified"):
            status += f": {outcome.why}"
        elif outcome.status == "published" and outcome.kind == "view":
            status += f" as a view, {'proved' if outcome.proved else 'not proved'}"
        elif outcome.status == "published" and "digests" in outcome.checks:
            status += " and verified"
        elif outcome.status == "published" and "digests_of_new_rows" in outcome.checks:
            status += ", new rows proved"
        figures = (
            ("", "") if outcome.unhappy else ("" if count is None else f"{count:,}", size_text(size) if size else "")
        )
        if planned and outcome.cost_unknown:
            figures = (figures[0], "unknown")
        rows.append((outcome.source, outcome.target, *figures, status))
    yield from columns(rows, right=[2, 3])


def _totals(totals: dict[str, Any]) -> Iterator[str]:
    hours = f", at most {duration_text(totals['hours'] * 3600)} at the site's bandwidth" if "hours" in totals else ""
    rows, size = counted(totals["rows_to_read"], "row"), size_text(totals["bytes_to_read"])
    rows += " and those that only a query can count" if totals["some_rows_uncounted"] else ""
    yield f"To read: {rows}, {size} uncompressed{hours}."
    left = totals["hdfs_bytes_left"]
    room = "the free space needs a login on the master" if left is None else f"{size_text(max(left, 0))} left"
    warning = " THIS MAY NOT FIT." if left is not None and left < totals["hdfs_bytes_needed"] else ""
    yield f"HDFS: at most {size_text(totals['hdfs_bytes_needed'])} with replication; {room}.{warning}"
    parts = "Read API ${read_api_usd:,.2f}, queries ${query_usd:,.2f}, egress ${egress_usd:,.2f}".format(**totals)
    unknown = totals["cost_unknown"]
    if len(unknown) < totals["tables_to_move"]:
        yield f"Google's bill: an estimate of ${totals['google_usd']:,.2f} ({parts})."
    if unknown:
        yield f"The size and cost of {a_few(unknown)} are unknown: BigQuery does not tell what a query will scan."
    if totals["bytes_staged"] >= _STAGING_WORTH_A_WARNING:
        yield "If the staging bucket has soft delete, the staged files stay billed and restorable for seven days."
    if totals["egress_counted_twice"]:
        yield "Egress is counted twice: out to this machine, then from the bucket to the cluster. To pay it once,"
        yield "run bq2hive in the data's region and set `prices.reader_in_google: true`, or use `transfer: sftp`."
