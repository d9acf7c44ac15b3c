"""Metastores that stop a column's type at a few thousand characters, and the two ways past them."""

from __future__ import annotations

from collections.abc import Mapping

from bq2hive.core.errors import Refused

SAFE_LENGTH = 2000
"""No known metastore stops below this."""
_NARROW_COLUMNS = (
    ("COLUMNS_V2", "TYPE_NAME"),
    *((t, "PARAM_VALUE") for t in ("TABLE_PARAMS", "SERDE_PARAMS", "SD_PARAMS")),
)
_WIDEN = {
    "PostgreSQL": 'ALTER TABLE "{table}" ALTER COLUMN "{column}" TYPE text;',
    "MySQL": "ALTER TABLE {table} MODIFY {column} MEDIUMTEXT;",
    # Oracle cannot turn a VARCHAR2 into a CLOB in place.
    "Oracle": "ALTER TABLE {table} ADD (WIDER CLOB); UPDATE {table} SET WIDER = {column}; "
    "ALTER TABLE {table} DROP COLUMN {column}; ALTER TABLE {table} RENAME COLUMN WIDER TO {column};",
}


def type_of_length(length: int) -> str:
    count, spare = divmod(length - len("struct<>") + 1, len("f0000000:int,"))
    fields = [f"f{number:07}:int" for number in range(count)]
    return f"struct<{'f' * spare}{','.join(fields)}>"


def too_long(lengths: Mapping[str, int], limit: int) -> Refused:
    columns = ", ".join(f"{name} needs {length:,}" for name, length in lengths.items())
    lines = [
        f"Either set `max_type_length: {limit}`, which keeps the largest subtrees as JSON text and loses nothing,",
        "or have the metastore's administrator back up its database and run:",
    ]
    for database, statement in _WIDEN.items():
        lines += [f"  -- {database}", *(f"  {statement.format(table=t, column=c)}" for t, c in _NARROW_COLUMNS)]
    lines.append("If those columns are wide already, the limit is the service's hive.metastore.max.typename.length.")
    cause = f"This metastore holds types of up to {limit:,} characters, and {columns}."
    return Refused(cause, "\n".join(lines), "type_too_long").unless_as_text(lengths)
