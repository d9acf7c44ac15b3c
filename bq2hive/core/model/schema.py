"""BigQuery's side of a table: its name, its tree of fields and how it is partitioned."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from bq2hive.core.model.traits import primary_key_of, traits_of

_STANDARD_NAMES = {
    "INTEGER": "INT64",
    "FLOAT": "FLOAT64",
    "BOOLEAN": "BOOL",
    "RECORD": "STRUCT",
    "DECIMAL": "NUMERIC",
    "BIGDECIMAL": "BIGNUMERIC",
}
_DEFAULT_DIGITS = {"NUMERIC": (38, 9), "BIGNUMERIC": (76, 38)}
CONTAINERS = ("STRUCT", "MAP", "ARRAY")
ELEMENT = "element"
PARTITION_TIME = "_PARTITIONTIME"
SHARD_DATE = "_SHARD_DATE"
PSEUDO_COLUMNS = {PARTITION_TIME: "TIMESTAMP", SHARD_DATE: "DATE"}


class TableName(NamedTuple):
    project: str
    dataset: str
    table: str

    def __str__(self) -> str:
        return ".".join(self)


def imported_source(table: str) -> TableName:
    """A table may be fed from a new folder each day, so its identity is only that it is imported."""
    return TableName("gs", "import", table)


@dataclass(frozen=True, slots=True)
class Field:
    """`precision` is a decimal's digits, or the digits of a timestamp's fraction. A RANGE has two `fields`.

    Only imported files have a MAP or an ARRAY, and both are `repeated`. A MAP's fields are `key` and `value`. An ARRAY
    is an array of arrays or of maps, and its one field, ELEMENT, describes those.
    """

    name: str
    type: str
    repeated: bool = False
    fields: tuple[Field, ...] = ()
    description: str = ""
    precision: int = 0
    scale: int = 0
    policy_tags: bool = False

    @classmethod
    def from_api(cls, resource: Mapping[str, Any]) -> Field:
        kind = resource["type"].upper()
        kind = _STANDARD_NAMES.get(kind, kind)
        precision, scale = _DEFAULT_DIGITS.get(kind, (int(resource.get("timestampPrecision") or 0), 0))
        if resource.get("precision"):
            precision, scale = int(resource["precision"]), int(resource.get("scale") or 0)
        children = tuple(map(cls.from_api, resource.get("fields") or ()))
        if kind == "RANGE":
            children = tuple(cls(bound, resource["rangeElementType"]["type"].upper()) for bound in ("start", "end"))
        return cls(
            name=resource["name"],
            type=kind,
            repeated=(resource.get("mode") or "").upper() == "REPEATED",
            fields=children,
            description=resource.get("description") or "",
            precision=precision,
            scale=scale,
            policy_tags=_is_guarded(resource),
        )

    @property
    def picoseconds(self) -> bool:
        return self.type == "TIMESTAMP" and self.precision > 6


def _is_guarded(field: Mapping[str, Any]) -> bool:
    """BigQuery has four ways to restrict or mask a column."""
    lists = {"policyTags": "names", "dataPolicyList": "dataPolicies", "dataGovernanceTagsInfo": "dataGovernanceTags"}
    return bool(field.get("dataPolicies")) or any((field.get(key) or {}).get(inner) for key, inner in lists.items())


def walk(fields: Sequence[Field], parent: str = "") -> Iterator[tuple[str, Field]]:
    """Every field at every depth, with its dotted path."""
    for field in fields:
        yield parent + field.name, field
        yield from walk(field.fields, f"{parent}{field.name}.")


def paths_of(fields: Sequence[Field]) -> tuple[str, ...]:
    return tuple(path.lower() for path, _ in walk(fields))


@dataclass(frozen=True)
class Routine:
    """Types are spelt in GoogleSQL. An empty one is ANY TYPE, or for the result is left to the body."""

    name: TableName
    is_sql: bool
    parameters: tuple[tuple[str, str], ...]
    returns: str
    body: str

    @classmethod
    def from_api(cls, name: TableName, resource: Mapping[str, Any]) -> Routine:
        is_sql = (resource.get("routineType"), resource.get("language", "SQL")) == ("SCALAR_FUNCTION", "SQL")
        parameters = tuple((one.get("name", ""), _spelt(one.get("dataType"))) for one in resource.get("arguments", ()))
        is_sql = is_sql and "remoteFunctionOptions" not in resource
        return cls(name, is_sql, parameters, _spelt(resource.get("returnType")), resource.get("definitionBody", ""))


def _spelt(kind: Mapping[str, Any] | None) -> str:
    """A StandardSqlDataType."""
    if not kind:
        return ""
    if kind["typeKind"] == "STRUCT":
        fields = (
            f"{'`' + one['name'] + '` ' if one.get('name') else ''}{_spelt(one['type'])}"
            for one in kind["structType"]["fields"]
        )
        return f"STRUCT<{', '.join(fields)}>"
    return f"ARRAY<{_spelt(kind['arrayElementType'])}>" if kind["typeKind"] == "ARRAY" else str(kind["typeKind"])


@dataclass(frozen=True)
class Partitioning:
    """`unit` is hour, day, month, year or range. `column` may be one of the PSEUDO_COLUMNS."""

    column: str
    unit: str
    start: int = 0
    end: int = 0
    interval: int = 1


@dataclass(frozen=True)
class SourceTable:
    """`streaming` says that it has rows that its metadata does not count. `staleness` is how old an answer may be.

    `row_policies` are looked for only where the user accepts them, and are unknown if the login may not list them.
    """

    name: TableName
    fields: tuple[Field, ...]
    kind: str = "TABLE"
    description: str = ""
    partitioning: Partitioning | None = None
    requires_filter: bool = False
    rows: int = 0
    bytes: int = 0
    created_ms: int = 0
    modified_ms: int = 0
    streaming: bool = False
    view_sql: str = ""
    location: str | None = None
    staleness: str = ""
    biglake: bool = False
    row_policies: Literal["none", "some", "unknown"] = "none"
    clustering: tuple[str, ...] = ()
    primary_key: tuple[str, ...] = ()
    traits: tuple[tuple[str, str], ...] = ()
    is_legacy_sql: bool = False

    @classmethod
    def from_api(cls, name: TableName, resource: Mapping[str, Any] | Sequence[Any]) -> SourceTable:
        """Takes a Table resource, or the bare list of fields that `bq show --schema` prints."""
        table: Mapping[str, Any] = resource if isinstance(resource, Mapping) else {"schema": {"fields": resource}}
        by_time, by_range = table.get("timePartitioning"), table.get("rangePartitioning")
        partitioning = None
        if by_time is not None:
            partitioning = Partitioning(by_time.get("field") or PARTITION_TIME, by_time.get("type", "DAY").lower())
        elif by_range:
            bounds = (int(by_range["range"][key]) for key in ("start", "end", "interval"))
            partitioning = Partitioning(by_range["field"], "range", *bounds)
        return cls(
            name=name,
            fields=tuple(map(Field.from_api, table.get("schema", {}).get("fields", ()))),
            kind=table.get("type", "TABLE"),
            description=table.get("description") or "",
            partitioning=partitioning,
            requires_filter=bool(table.get("requirePartitionFilter") or (by_time or {}).get("requirePartitionFilter")),
            rows=int(table.get("numRows", 0)),
            bytes=int(table.get("numBytes", 0)),
            created_ms=int(table.get("creationTime", 0)),
            modified_ms=int(table.get("lastModifiedTime", 0)),
            streaming="streamingBuffer" in table,
            view_sql=(table.get("view") or table.get("materializedView") or {}).get("query", ""),
            location=table.get("location"),
            staleness=staleness if re.search("[1-9]", staleness := table.get("maxStaleness") or "") else "",
            biglake="connectionId" in table.get("externalDataConfiguration", ()),
            clustering=tuple((table.get("clustering") or {}).get("fields", ())),
            primary_key=tuple(primary_key_of(table)),
            traits=traits_of(table),
            is_legacy_sql=bool((table.get("view") or {}).get("useLegacySql")),
        )

    @property
    def stored(self) -> bool:
        """Whether BigQuery holds the rows itself, so that they can be read directly and at a past time."""
        return self.kind in ("TABLE", "SNAPSHOT")

    @property
    def only_by_query(self) -> bool:
        """Whether its metadata says nothing certain about the rows that this login gets."""
        return not self.stored or bool(self.staleness) or self.row_policies == "some"

    @property
    def can_have_row_policies(self) -> bool:
        return self.stored or self.biglake

    def field(self, name: str) -> Field | None:
        if name.upper() in PSEUDO_COLUMNS and self.partitioning and self.partitioning.column == name.upper():
            return Field(name.upper(), PSEUDO_COLUMNS[name.upper()])
        return next((field for field in self.fields if field.name.lower() == name.lower()), None)
