"""Manifests as people have them: YAML, a spreadsheet's CSV, or a plain list of names."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bq2hive.core.config.manifest import Entry, Manifest
from bq2hive.core.config.userfiles import load_yaml, nearest, read_text, validate
from bq2hive.core.errors import UsageError

MAX_ROWS = 50_000
_DELIMITERS = (",", ";", "\t", "|")
_NAME_PARTS = ("project", "dataset", "table")
_LISTS = ("columns", "exclude", "keys", "partition_by", "sort_by")
_REMARKS = ("comment", "comments", "note", "notes", "owner", "remarks")
_TITLE_LINES = 20


def load_manifest(path: Path) -> Manifest:
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        return load_yaml(path, Manifest)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UsageError(f"{path} is a workbook.", "Save its sheet as CSV UTF-8.")
    lines, entries = [], []
    try:
        for line, entry in _entries(path, read_text(path)):
            lines.append(line)
            entries.append(entry)
            if len(entries) > MAX_ROWS:
                raise UsageError(f"{path} has more than the limit of {MAX_ROWS:,} rows.", "Use patterns, or split it.")
    except csv.Error as error:
        raise UsageError(f"{path}: not valid CSV: {error}.", "Save it again as CSV UTF-8.") from None
    if not entries:
        raise UsageError(f"{path} names no table.", "Put one dataset.table on each line.")
    return validate(path, Manifest, {"tables": entries}, lambda: lambda at: lines[int(at[1])] if len(at) > 1 else 1)


def _entries(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text.", "Save it as CSV UTF-8.")
    delimiter, header_line, header = _header(text)
    for name in header:
        if name and name not in (*Entry.model_fields, *_NAME_PARTS, *_REMARKS) and not name.startswith("#"):
            meant = name.replace("hive_table", "target").replace("hive_", "")
            remedy = f"{nearest(meant, [*Entry.model_fields, *_NAME_PARTS])} Start a column's name with # to ignore it."
            raise UsageError(f"{path}:{header_line}: unknown column `{name}`.", remedy)
        if name and header.count(name) > 1:
            raise UsageError(f"{path}:{header_line}: the column `{name}` is there twice.", "Remove one.")
    for line, cells in _rows(text, delimiter):
        if line <= header_line or not any(cells) or list(map(_key, cells)) == header:
            continue
        if cells[0].startswith("#"):
            row = dict(zip(header, cells, strict=False))
            if header[0] in ("source", *_NAME_PARTS) or not (row.get("source") or row.get("table")):
                continue
            cause = f"{path}:{line}: this row starts with # and names a table, so it may or may not be a comment."
            raise UsageError(cause, "Take the # away to move the table, or delete the row.")
        if any(cell for number, cell in enumerate(cells) if number >= len(header) or not header[number]):
            remedy = "Quote a cell that holds the separator, and head each column, one of them with `source`."
            raise UsageError(f"{path}:{line}: a value stands under no heading.", remedy)
        yield line, _entry(dict(zip(header, cells, strict=False)))


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    for cells in reader:
        yield reader.line_num, [cell.strip() for cell in cells]


def _header(text: str) -> tuple[str, int, list[str]]:
    """The first row that heads a column with `source` or `table`. Without one, the file is a plain list."""
    for line, row in enumerate(io.StringIO(text[:100_000], newline=""), 1):
        for delimiter in sorted(_DELIMITERS, key=row.count, reverse=True) if line <= _TITLE_LINES else ():
            names = list(map(_key, next(csv.reader([row], delimiter=delimiter, skipinitialspace=True), [])))
            if "source" in names or "table" in names:
                return delimiter, line, names
    return max(_DELIMITERS, key=text.count), 0, ["source"]


def _key(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def _entry(cells: dict[str, str]) -> dict[str, Any]:
    entry: dict[str, Any] = {key: value for key, value in cells.items() if value and key in Entry.model_fields}
    if name := ".".join(filter(None, (cells.get(part) for part in _NAME_PARTS))):
        entry["source"] = name if "source" not in entry else f"{entry['source']} or {name}:"
    for key in set(_LISTS) & set(entry):
        entry[key] = [item.strip() for item in re.split(r"[,;\n]", entry[key].strip("[]")) if item.strip()]
    for key in {"types", "mask"} & set(entry):
        pairs = (pair.rpartition(":") for pair in re.split(r"[;\n]|,(?!\s*\d+\s*\))", entry[key].strip("{}")))
        entry[key] = {column.strip(): kind for column, _, kind in pairs}
    return entry
