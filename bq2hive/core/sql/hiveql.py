"""Every HiveQL statement that defines or moves a table. Pure functions, shared by the preview and the run."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from bq2hive.core.model.definition import Definition, HiveColumn
from bq2hive.core.model.names import Target
from bq2hive.core.model.rights import Grant
from bq2hive.core.values.partitions import DEFAULT_PARTITION, Values

PARTITIONS_PER_STATEMENT = 500
FORGET_STATISTICS = "UPDATE STATISTICS SET ('numRows'='-1')"


def quote(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def table_name(target: Target) -> str:
    return f"{quote(target.database)}.{quote(target.table)}"


def literal(text: str) -> str:
    """Hive expands ${...} even inside a literal, and beeline may split a script at any semicolon."""
    escaped = text.replace("\\", "\\\\").replace("'", "\\'")
    return "'" + re.sub(r"[\x00-\x1f\x7f;]|\$(?=\{)", lambda found: f"\\u{ord(found[0]):04x}", escaped) + "'"


def quoted_type(hive_type: str) -> str:
    return re.sub(r"(\w+):", r"`\1`:", hive_type)


def create_database(database: str, location: str | None = None) -> str:
    return f"CREATE DATABASE IF NOT EXISTS {quote(database)}" + (f" LOCATION {literal(location)}" if location else "")


def create_table(
    target: Target, definition: Definition, location: str | None, properties: Mapping[str, str] | None = None
) -> str:
    if definition.external:
        kind, own = "EXTERNAL TABLE", {"discover.partitions": "false", "external.table.purge": "false"}
    else:
        kind, own = "TABLE", {"transactional": str(definition.table_type == "acid").lower()}
    lines = [f"CREATE {kind} {table_name(target)} ({_columns(definition.columns)})"]
    if definition.comment:
        lines.append(f"COMMENT {literal(definition.comment)}")
    if definition.keys:
        lines.append(f"PARTITIONED BY ({_columns(definition.keys)})")
    if definition.bucket_by:
        lines.append(f"CLUSTERED BY ({names(definition.bucket_by)}) INTO {definition.bucket_count} BUCKETS")
        # Hive 3.1 on MapReduce fills buckets by the first hash whichever version the table declares.
        own["bucketing_version"] = "1"
    lines.append(f"STORED AS {definition.format.upper()}")
    if location:
        lines.append(f"LOCATION {literal(location)}")
    lines.append(f"TBLPROPERTIES ({_properties(own | dict(properties or {}))})")
    return "\n".join(lines)


def create_view(target: Target, definition: Definition, query: str, properties: Mapping[str, str] | None = None) -> str:
    columns = (
        f"\n  {quote(c.name)}" + (f" COMMENT {literal(c.comment)}" if c.comment else "") for c in definition.columns
    )
    lines = [f"CREATE OR REPLACE VIEW {table_name(target)} ({','.join(columns)})"]
    lines += [f"COMMENT {literal(definition.comment)}"] if definition.comment else []
    lines += [f"TBLPROPERTIES ({_properties(properties)})"] if properties else []
    return "\n".join([*lines, f"AS {query}"])


def drop_view(target: Target) -> str:
    return f"DROP VIEW IF EXISTS {table_name(target)}"


def drop_table(target: Target, purge: bool = False) -> str:
    return f"DROP TABLE IF EXISTS {table_name(target)}{' PURGE' if purge else ''}"


def rename_table(old: Target, new: Target) -> str:
    return f"ALTER TABLE {table_name(old)} RENAME TO {table_name(new)}"


def set_properties(target: Target, properties: Mapping[str, str], of_a_view: bool = False) -> str:
    return (
        f"ALTER {'VIEW' if of_a_view else 'TABLE'} {table_name(target)} SET TBLPROPERTIES ({_properties(properties)})"
    )


def unset_properties(target: Target, keys: Iterable[str]) -> str:
    return f"ALTER TABLE {table_name(target)} UNSET TBLPROPERTIES IF EXISTS ({', '.join(map(literal, keys))})"


def add_columns(target: Target, columns: Sequence[HiveColumn]) -> str:
    return f"ALTER TABLE {table_name(target)} ADD COLUMNS ({_columns(columns)}) CASCADE"


def set_comment(target: Target, column: HiveColumn) -> str:
    declared = f"{quote(column.name)} {quote(column.name)} {quoted_type(column.type)}"
    return f"ALTER TABLE {table_name(target)} CHANGE COLUMN {declared} COMMENT {literal(column.comment)}"


def grant(target: Target, given: Grant) -> str:
    statement = f"GRANT {_privilege_on(target, given)} TO {given.kind} {quote(given.holder)}"
    return f"{statement} WITH GRANT OPTION" if given.may_be_passed_on else statement


def revoke(target: Target, given: Grant) -> str:
    return f"REVOKE {_privilege_on(target, given)} FROM {given.kind} {quote(given.holder)}"


def as_purged_external(create: str, location: str | None) -> str:
    """A managed table that is not transactional, in the form that strict Hive takes."""
    start, _, properties = create.replace("CREATE TABLE", "CREATE EXTERNAL TABLE", 1).rpartition("TBLPROPERTIES")
    properties = properties.replace("'transactional'='false'", "'external.table.purge'='true'")
    return f"{start}{f'LOCATION {literal(location)} ' if location else ''}TBLPROPERTIES{properties}"


def create_marker(target: Target, properties: Mapping[str, str]) -> str:
    """A table that exists only for its properties. Managed, so that its empty folder goes with it."""
    listed = _properties({"transactional": "false", **properties})
    return f"CREATE TABLE IF NOT EXISTS {table_name(target)} (unused int) STORED AS TEXTFILE TBLPROPERTIES ({listed})"


def add_partitions(target: Target, keys: Sequence[str], locations: Mapping[Values, str]) -> list[str]:
    statements = []
    for batch in _batches(list(locations), PARTITIONS_PER_STATEMENT):
        clauses = (f"\n  {partition_spec(keys, values)} LOCATION {literal(locations[values])}" for values in batch)
        statements.append(f"ALTER TABLE {table_name(target)} ADD IF NOT EXISTS{''.join(clauses)}")
    return statements


def drop_partitions(target: Target, keys: Sequence[str], partitions: Sequence[Values]) -> list[str]:
    return [
        f"ALTER TABLE {table_name(target)} DROP IF EXISTS {', '.join(partition_spec(keys, v) for v in batch)}"
        for batch in _batches(partitions, 50)
    ]


def set_location(target: Target, keys: Sequence[str], values: Values, location: str) -> str:
    partition = f" {partition_spec(keys, values)}" if keys else ""
    return f"ALTER TABLE {table_name(target)}{partition} SET LOCATION {literal(location)}"


def forget_statistics(target: Target, keys: Sequence[str], values: Values) -> str:
    """Hive still calls a partition's statistics accurate after SET LOCATION, and answers count(*) from them."""
    return f"ALTER TABLE {table_name(target)} {partition_spec(keys, values)} {FORGET_STATISTICS}"


def analyse(target: Target, keys: Sequence[str], values: Values | None, columns: Sequence[str]) -> list[str]:
    """Without `values`, of every partition. The first takes rows and sizes from the files' footers, with no job."""
    spec = "" if not keys else f" {partition_spec(keys, values)}" if values else f" PARTITION ({names(keys)})"
    basic = f"ANALYZE TABLE {table_name(target)}{spec} COMPUTE STATISTICS"
    return [basic, f"{basic} FOR COLUMNS {names(columns)}"] if columns else [basic]


def partition_spec(keys: Sequence[str], values: Values) -> str:
    pairs = (f"{quote(key)}={_partition_value(value)}" for key, value in zip(keys, values, strict=True))
    return f"PARTITION ({', '.join(pairs)})"


def names_null_partition(statement: str) -> bool:
    """Hive takes the NULL partition's name in DDL only from a session that calls that partition something else."""
    return f"`='{DEFAULT_PARTITION}'" in statement and "` DROP IF EXISTS " not in statement


def in_partitions(keys: Sequence[HiveColumn], partitions: Iterable[Values]) -> str:
    """A condition that Hive can prune by."""

    def is_value(key: HiveColumn, value: str | None) -> str:
        if value is not None:
            typed = literal(value) if key.type == "string" else f"CAST({literal(value)} AS {key.type})"
            return f"{quote(key.name)} = {typed}"
        shown = f" OR {quote(key.name)} = '{DEFAULT_PARTITION}'" if key.type == "string" else ""
        return f"({quote(key.name)} IS NULL{shown})"

    conditions = [" AND ".join(map(is_value, keys, values)) or "TRUE" for values in partitions]
    return any_of(conditions) if conditions else "FALSE"


def any_of(conditions: Sequence[str]) -> str:
    """Nested in halves, because parsers recurse on a long chain of ORs."""
    half = len(conditions) // 2
    return f"({any_of(conditions[:half])} OR {any_of(conditions[half:])})" if half else conditions[0]


def map_entry(value: str, index: str) -> tuple[str, str]:
    """The key and the value of one of a map's entries, counted in the order of their keys."""
    key = f"sort_array(map_keys({value}))[{index}]"
    return key, f"{value}[{key}]"


def names(columns: Iterable[str]) -> str:
    return ", ".join(map(quote, columns))


def _privilege_on(target: Target, given: Grant) -> str:
    return f"{given.privilege}{f' ({quote(given.column)})' if given.column else ''} ON TABLE {table_name(target)}"


def _partition_value(value: str | None) -> str:
    """Apache Hive strips a partition value's quotes without unescaping it, so nothing here may need an escape."""
    if value is not None and re.search(r'[\x00-\x1f"\\]|\$\{', value):
        raise ValueError(f"{value!r} cannot be written as a partition value")
    return f'"{value}"' if value and "'" in value else f"'{DEFAULT_PARTITION if value is None else value}'"


def _batches(partitions: Sequence[Values], size: int) -> list[list[Values]]:
    """Partitions with a NULL key go in statements of their own, which run in a session with other settings."""
    groups = ([values for values in partitions if (None in values) == has_null] for has_null in (False, True))
    return [group[start : start + size] for group in groups for start in range(0, len(group), size)]


def _columns(columns: Sequence[HiveColumn]) -> str:
    return ",".join(
        f"\n  {quote(column.name)} {quoted_type(column.type)}"
        + (f" COMMENT {literal(column.comment)}" if column.comment else "")
        for column in columns
    )


def _properties(properties: Mapping[str, str]) -> str:
    return ",".join(f"\n  {literal(key)}={literal(value)}" for key, value in properties.items())
