"""The audit report, as one self-contained page and as JSON and CSV."""

from __future__ import annotations

import csv
import io
import json
import re
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from bq2hive.core.config.site import Site
from bq2hive.core.errors import UsageError
from bq2hive.core.sizes import duration_text, size_text, time_text
from bq2hive.core.stored.outcome import Outcome, Result

_CHART_STEPS = 60


def write_report(result: Result, site: Site, page: Path, never: Path) -> list[Path]:
    """`never` is the manifest, which may itself be a CSV of the same name."""
    page = page / "report.html" if page.is_dir() or not page.suffix else page
    paths = [page.with_suffix(suffix) for suffix in (".html", ".json", ".csv")]
    if never.resolve() in [path.resolve() for path in paths]:
        raise UsageError(f"The report would overwrite the manifest {never}.", "Name another file with --out.")
    records = [_record(outcome) for outcome in result.tables]
    about = {"written": time_text(time.time() * 1000), "project": site.bigquery.project, "hive": site.hive.address}
    as_json = json.dumps(about | {"tables": records} | result.totals, indent=1)
    texts = (_harmless(_page(about, records, result)), as_json, _harmless(_csv(records)))
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text, "utf-8-sig" if path.suffix == ".csv" else "utf-8", newline="")
    except OSError as error:
        raise UsageError(f"Cannot write {page}: {error.strerror}.") from None
    return paths


def proof_of(outcome: Outcome) -> str:
    """Only a digest of every row earns the word verified."""
    if outcome.status == "differs" or not outcome.load:
        return "differs" if outcome.load else "not in Hive"
    if outcome.kind == "view":
        return "verified" if outcome.proved else "not proved"
    if "verify" in outcome.checks or "digests" in outcome.checks:
        return "verified"
    if "verify_except_kept" in outcome.checks:
        return "proved but for kept rows"
    if "digests_of_new_rows" in outcome.checks:
        return "new rows proved"
    return "counted only" if outcome.checks else "no record"


def switch_off_answer(result: Result) -> str:
    if not (project := result.totals):
        return ""
    counts = ", ".join(f"{count:,} {state}" for state, count in project["states"].items() if count)
    answer = "Yes, as far as bq2hive can see" if project["all_finished"] else "Not yet"
    next_step = " What is migrated still needs `finish`." if project["states"]["migrated"] else ""
    return f"{answer}: {counts or 'nothing was found'}.{next_step}"


def frozen_copies(result: Result) -> list[str]:
    return [outcome.source for outcome in result.tables if outcome.frozen_copy]


def _harmless(text: str) -> str:
    """A description may hold characters that steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def _record(outcome: Outcome) -> dict[str, Any]:
    states = {"unchanged": "up to date", "planned": "behind" if outcome.load else "not started"}
    return {
        "source": outcome.source,
        "target": outcome.target,
        "state": states.get(outcome.status, outcome.status),
        "kind": outcome.kind,
        "frozen_copy": outcome.frozen_copy,
        "proof": proof_of(outcome),
        "proved": outcome.proved,
        "snapshot": outcome.snapshot,
        "rows": outcome.rows,
        "rows_read": outcome.rows_read if outcome.stages else None,
        "bytes_copied": outcome.bytes_copied,
        "load": outcome.load,
        "encoding": outcome.encoding,
        "filter": outcome.where,
        "checks": {name: time_text(moment * 1000) for name, moment in outcome.checks.items()},
        "renames": outcome.renames,
        "kept_as_text": outcome.kept_as_text,
        "masked": outcome.masked,
        "accepted_policies": outcome.accepted_policies,
        "run_by": outcome.run_by,
        "erasures": outcome.erasures,
        "description": outcome.description,
        "notes": [outcome.why, *outcome.notes]
        if outcome.status in ("planned", "skipped", "finished")
        else outcome.notes,
        "warnings": outcome.warnings,
        "reason": outcome.reason,
        "error": outcome.error,
    }


def _csv(records: Sequence[dict[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, dict):
            value = "; ".join(f"{key}: {item}" for key, item in value.items())
        elif isinstance(value, list):
            value = "; ".join(item if isinstance(item, str) else f"({cell(item)})" for item in value)
        # A spreadsheet would run text that starts like a formula.
        return f"'{value}" if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@") else value

    text = io.StringIO()
    csv.writer(text).writerows(
        [list(records[0]), *(map(cell, record.values()) for record in records)] if records else []
    )
    return text.getvalue()


def _page(about: dict[str, str], records: Sequence[dict[str, Any]], result: Result) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "size": size_text,
        "duration": duration_text,
        "number": lambda n: "" if n is None else f"{n:,}",
    }
    environment.filters["time"] = lambda text: (text or "")[:19].replace("T", " ")
    template = environment.from_string(Path(__file__).with_name("report.html").read_text())
    proofs, states = (Counter(record[key] for record in records) for key in ("proof", "state"))
    return template.render(
        about=about,
        records=records,
        proofs=proofs,
        states=states,
        project=result.totals,
        frozen_copies=frozen_copies(result),
        answer=switch_off_answer(result),
        **_charts(result.tables),
    )


def _charts(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Loads may be days apart, so the stretches in which no stage ran are cut out of the time axis."""
    timed = sorted((outcome for outcome in outcomes if outcome.stages), key=lambda o: min(o.stages.values()))
    idle_before, idle, reached = {}, 0.0, 0.0
    for outcome in timed:
        first, last = min(outcome.stages.values())[0], max(end for _, end in outcome.stages.values())
        idle += max(0, first - reached)
        idle_before[outcome.target], reached = idle, max(reached, last)
    span = max(reached - idle, 0.001)
    timeline, rates = [], {stage: [0.0] * _CHART_STEPS for stage in ("extract", "transfer")}
    for outcome in timed:
        offset = idle_before[outcome.target]
        shares = {name: ((a - offset) / span, (b - offset) / span) for name, (a, b) in outcome.stages.items()}
        timeline.append(
            (outcome.target, [(name, 100 * a, 100 * (b - a), (b - a) * span) for name, (a, b) in shares.items()])
        )
        for stage in set(rates) & set(shares):
            start, end = (share * _CHART_STEPS for share in shares[stage])
            for step in range(int(start), min(int(end) + 1, _CHART_STEPS)):
                part = (min(end, step + 1) - max(start, step)) / max(end - start, 1e-9)
                rates[stage][step] += outcome.bytes_copied * part * _CHART_STEPS / span
    peak = max(max(series) for series in rates.values()) or 1
    return {"timeline": timeline, "span": span, "rates": rates, "peak": peak}
