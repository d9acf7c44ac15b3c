"""What the sandbox's Spark and Trino make of a table, and of the probe's dates and times in every encoding."""

import base64
import re
from datetime import date, datetime

from bq2hive.core.errors import Failed
from bq2hive.core.sql.readback import with_safe_indexes
from bq2hive.core.values import probe_rows
from bq2hive.core.values.encodings import ENCODINGS
from bq2hive.core.values.hazards import CLOCK_GAP, TIME_SPANS
from bq2hive.sandbox import readers
from bq2hive.steps.extract.datafiles import DataFile
from bq2hive.systems.storage import LocalFolder

from expected import leaves, same

TIME_KINDS = ("date", "timestamp", CLOCK_GAP, *TIME_SPANS)


def ask(rig, reader, sql):
    """Trino rounds to the millisecond unless it is asked for more."""
    if reader == "spark":
        return readers.query(rig.root, reader, sql)
    replies = readers.ask_trino(rig.root, sql, "hive.timestamp_precision=MICROSECONDS")
    return [tuple(row) for reply in replies for row in reply.get("data", ())]


def wrong_columns(rig, table, fields, rows, as_text=()):
    """Each reader with each dotted path in which it shows another value than was loaded. Every row has an `id`."""
    wanted = {
        int(row["id"]): {
            expression: value
            for field in fields
            for expression, value in leaves(field, row.get(field["name"]), f"`{field['name'].lower()}`", as_text)
        }
        for row in rows
    }
    expressions, wrong = list(dict.fromkeys(key for row in wanted.values() for key in row)), set()
    for reader, spelt in (("spark", with_safe_indexes), ("trino", _for_trino)):
        found = ask(rig, reader, f"SELECT id, {', '.join(map(spelt, expressions))} FROM {rig.db}.{table}")
        assert sorted(row[0] for row in found) == sorted(wanted)
        for row_id, *values in found:
            cells = dict(zip(expressions, values, strict=True))
            differing = (key for key, value in wanted[row_id].items() if not _equal(cells[key], value))
            wrong |= {(reader, ".".join(re.findall(r"`(\w+)`", key))) for key in differing}
    return wrong


def named_in(warnings):
    found = (re.match(r"(\w+) shows wrong values in (.*?): ", line) for line in warnings)
    return {(line[1].lower(), path) for line in found if line for path in line[2].split(", ")}


def _for_trino(expression):
    from_one = re.sub(r"\[(\d+)\]", lambda index: f"[{int(index[1]) + 1}]", expression)
    return f"TRY({from_one.replace('size(', 'cardinality(').replace('`', chr(34))})"


def _equal(shown, value):
    if shown is None or value is None:
        return shown is value
    parse = {bytes: base64.b64decode, datetime: datetime.fromisoformat}.get(type(value), type(value))
    try:
        return same(parse(shown)) == same(value)
    except ValueError:
        return False


def misread_kinds(rig, zone):
    """By reader and encoding, with Hive as one of the readers."""
    by_place = probe_rows.trials(zone)
    trials = [t for t in (*by_place["column"], *by_place["nested"]) if t.hazard.kind in TIME_KINDS]
    rows, folder = probe_rows.stored_rows(trials), f"{rig.settings['warehouse']}/{rig.db}"
    declared = ", ".join(f"{trial.declared.name} {trial.declared.hive_type()}" for trial in trials)
    ours = [encoding for encoding in ENCODINGS.values() if not encoding.by_hive]
    for encoding in ours:
        file = DataFile(LocalFolder(rig.folder), "files", f"{_table(encoding.name)}/a", (), rows, encoding, "snappy")
        file.write(rows)
        file.close()
    rig.hadoop("fs", "-mkdir", "-p", folder)
    rig.hadoop("fs", "-put", *(rig.folder / "files").iterdir(), folder)
    found = {}
    for name, encoding in ENCODINGS.items():
        table = f"{rig.db}.{_table(name)}"
        place = f"STORED AS {encoding.format} LOCATION '{folder}/{_table(name)}'"
        rig.sql(f"CREATE EXTERNAL TABLE {table} (id bigint, {declared}) {place}")
        if encoding.by_hive:
            rig.sql(f"INSERT OVERWRITE TABLE {table} SELECT * FROM parquet_int96")
        for reader in ("hive", "spark", "trino"):
            found[reader, name] = _misread(rig, reader, table, trials)
    return found


def _table(encoding):
    return encoding.replace("-", "_")


def _misread(rig, reader, table, trials):
    kinds = list(dict.fromkeys(trial.hazard.kind for trial in trials))
    sql = f"SELECT id, {', '.join(trial.declared.name for trial in trials)} FROM {table}"
    try:
        rows = sorted(rig.sql(sql) if reader == "hive" else ask(rig, reader, sql))
    except Failed:
        halves = (kinds[: len(kinds) // 2], kinds[len(kinds) // 2 :])
        parts = ([trial for trial in trials if trial.hazard.kind in half] for half in halves)
        return set(kinds) if len(kinds) == 1 else set().union(*(_misread(rig, reader, table, part) for part in parts))
    shown = ((trial, [row[number] for row in rows]) for number, trial in enumerate(trials, 1))
    return {trial.hazard.kind for trial, values in shown if _times(values) != _times(trial.values)}


def _times(value):
    """Every date and time in a value or in its text, in order."""
    if isinstance(value, dict | list | tuple):
        return [time for inner in (value.values() if isinstance(value, dict) else value) for time in _times(inner)]
    text = (
        value.isoformat(" ") if isinstance(value, datetime) else value.isoformat() if isinstance(value, date) else value
    )
    found = re.findall(r"([+-]?\d{4,}-\d\d-\d\d(?: \d\d:\d\d:\d\d)?)(\.\d+)?", str(text))
    return [whole + fraction.rstrip("0").rstrip(".") for whole, fraction in found]
