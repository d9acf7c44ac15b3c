"""The file of values that `erase` takes: a plain list, or a spreadsheet's CSV with a column of that name."""

from __future__ import annotations

import csv
import io
from pathlib import Path

from bq2hive.core.config.userfiles import read_text
from bq2hive.core.errors import UsageError

MAX_VALUES = 10_000
_DELIMITERS = ",;\t"
_TITLE_LINES = 20


def load_values(path: Path, column: str) -> dict[int, str]:
    """By line. No message quotes a value."""
    text = read_text(path)
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text.", "Save it as CSV UTF-8.")
    lines, names = (
        io.StringIO(text, newline=None).read().split("\n"),
        {column.lower(), column.lower().rpartition(".")[2]},
    )
    try:
        values = _under_a_heading(lines, names)
        if values is None:
            values = {number: _alone(path, number, line, column) for number, line in enumerate(lines, 1)}
    except csv.Error:
        raise UsageError(f"{path} is not valid CSV.", "Save it again as CSV UTF-8.") from None
    values = {number: value for number, value in values.items() if value and value.lower() not in names}
    if not values:
        raise UsageError(f"{path} holds no value.", "Put one on each line.")
    if len(values) > MAX_VALUES:
        raise UsageError(f"{path} has more than the limit of {MAX_VALUES:,} values.", "Split it.")
    return values


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _under_a_heading(lines: list[str], names: set[str]) -> dict[int, str] | None:
    for heading, line in enumerate(lines[:_TITLE_LINES], 1):
        for delimiter in (delimiter for delimiter in _DELIMITERS if delimiter in line):
            if places := [place for place, cell in enumerate(_cells(line, delimiter)) if cell.lower() in names]:
                # One reader for all lines, since another column's cell may have a line break.
                rows = csv.reader(
                    (f"{row}\n" for row in lines[heading:]), delimiter=delimiter, skipinitialspace=True, strict=True
                )
                cells = [(rows.line_num, row[places[0] :][:1]) for row in rows]
                return {heading + number: "".join(cell).strip() for number, cell in cells}
        if line.strip().strip('"').lower() in names:
            return {number: _unquoted(row.strip()) for number, row in enumerate(lines[heading:], heading + 1)}
    return None


def _alone(path: Path, number: int, line: str, column: str) -> str:
    value = line.strip().strip(_DELIMITERS).strip()
    if _unquoted(value) == value and any(delimiter in value for delimiter in _DELIMITERS):
        remedy = f"No heading is `{column}`: check --column, or add one. If it is one value, put it in quotes."
        raise UsageError(f"{path}:{number}: this line may hold one value or several.", remedy)
    return _unquoted(value)


def _unquoted(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] == '"' and '"' not in text[1:-1].replace('""', "")
    return text[1:-1].replace('""', '"') if is_quoted else text
