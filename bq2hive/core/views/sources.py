"""A table or view in Hive, as a query in BigQuery knows it: by its old names and types, and with its pseudo-columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from bq2hive.core.model.names import Target
from bq2hive.core.model.schema import PARTITION_TIME, SHARD_DATE, Field
from bq2hive.core.model.types import Column
from bq2hive.core.sql import hiveql
from bq2hive.core.values.masking import Rules, rule_for
from bq2hive.core.views import typed
from bq2hive.core.views.refusal import Untranslatable
from bq2hive.core.views.rows import Relation, Rows, select
from bq2hive.core.views.typed import DATE, EXCLUDED, STRING, TIMESTAMP, Member, Named, Type, Value

SUFFIX = "_TABLE_SUFFIX"
_TO_A_WHOLE_TIME = {"day": " 00:00:00", "month": "-01 00:00:00", "year": "-01-01 00:00:00"}


@dataclass(frozen=True)
class InHive:
    """`stored` has every column's name. `time_key` is the key, and its unit, that stands for `pseudo_column`."""

    target: Target
    columns: tuple[Column, ...]
    stored: frozenset[str]
    masks: Rules = field(default_factory=dict)
    pseudo_column: str = ""
    time_key: tuple[str, str] | None = None


@dataclass(frozen=True)
class Part:
    """Of the tables that a name in a query stands for: `table` is the name in BigQuery of one that is in Hive.

    That of folded shards is their prefix, and `days` is then the start of the dates that are meant.
    """

    in_hive: InHive
    table: str
    days: str | None = None


def relation_of(name: str, fields: Sequence[Field], parts: Sequence[Part]) -> Relation:
    """`name` may end in a star. `fields` are those that BigQuery gives it."""
    relations = [_of_a_part(name, fields, part) for part in parts]
    if len(relations) == 1:
        return relations[0]
    rows, everything = Rows("", 0), [[*one.columns, *one.hidden[-1:]] for one in relations]
    columns = []
    for column in zip(*everything, strict=True):
        kinds = {value.type for _, value in column if value.sql != typed.null(value.type).sql} or {column[0][1].type}
        if len(kinds) > 1:
            raise Untranslatable(f"{name}, whose tables hold {column[0][0]} in different ways in Hive")
        columns.append((column[0][0], Value(rows.new_name(column[0][0]), *kinds)))
    selects = (
        select(
            [
                (new.sql, old if old.type == new.type else typed.null(new.type))
                for (_, new), (_, old) in zip(columns, own, strict=True)
            ],
            one.tail,
        )
        for own, one in zip(everything, relations, strict=True)
    )
    union = rows.bracketed("\nUNION ALL\n".join(selects))
    return Relation(tuple(columns[:-1]), f"FROM {union}", tuple(columns[-1:]))


def type_of(column: Column, masks: Rules, path: str) -> Type:
    source, withheld = column.source, rule_for(masks, path) or ""
    if column.as_json:
        return Type("ARRAY" if source.repeated else source.type, held_as="string", withheld=withheld)
    members = (
        Member(f.source.name, f.name, type_of(f, masks, f"{path}.{f.source.name.lower()}")) for f in column.fields
    )
    kind = Type("STRUCT", tuple(members)) if column.fields else Type(source.type)
    if not column.fields and column.type != kind.hive:
        kind = replace(kind, held_as=column.type)
    kind = replace(kind, withheld=withheld)
    return replace(typed.array_of(kind), withheld=withheld) if column.repeated else kind


def _of_a_part(name: str, fields: Sequence[Field], part: Part) -> Relation:
    table, hidden = part.in_hive, list[Named]()
    by_name = {column.source.name.lower(): column for column in table.columns}
    columns = tuple((one.name, _value_of(one, by_name, table)) for one in fields)
    tail, suffix = f"FROM {hiveql.table_name(table.target)} `t`", hiveql.literal(part.table[len(name) - 1 :])
    key = f"CAST({hiveql.quote(table.time_key[0])} AS string)" if table.time_key else ""
    if part.days is not None:
        if not (table.pseudo_column == SHARD_DATE and key):
            raise Untranslatable(f"{name}, since {table.target} is not partitioned by its shards' dates")
        day = f"regexp_replace({key}, '-', '')"
        tail += f"\nWHERE substr({day}, 1, {len(part.days)}) = {hiveql.literal(part.days)}" if part.days else ""
        suffix = f"concat({suffix}, substr({day}, {len(part.days) + 1}))"
    elif table.time_key and table.pseudo_column == PARTITION_TIME:
        whole = _TO_A_WHOLE_TIME.get(table.time_key[1])
        text = (
            f"concat({key}, '{whole}')" if whole else f"concat(substr({key}, 1, 10), ' ', substr({key}, 12), ':00:00')"
        )
        hidden.append((PARTITION_TIME, Value(f"CAST({text} AS timestamp)", TIMESTAMP)))
        hidden.append(("_PARTITIONDATE", Value(f"CAST(substr({text}, 1, 10) AS date)", DATE)))
    if name.endswith("*"):
        hidden.append((SUFFIX, Value(suffix, STRING)))
    return Relation(columns, tail, tuple(hidden))


def _value_of(wanted: Field, columns: Mapping[str, Column], table: InHive) -> Value:
    if column := columns.get(wanted.name.lower()):
        return typed.held(hiveql.quote(column.name), type_of(column, table.masks, wanted.name.lower()))
    return typed.null(Type("STRING", withheld=EXCLUDED))
