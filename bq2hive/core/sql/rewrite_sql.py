"""The SQL step that both routes share: new rows, alone or combined with the table's, written by Hive."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from bq2hive.core.model.definition import Definition
from bq2hive.core.model.names import Target
from bq2hive.core.model.types import Column
from bq2hive.core.sql.hiveql import in_partitions, names, quote, table_name
from bq2hive.core.values.partitions import Values


@dataclass(frozen=True)
class Sides:
    """`incoming` is a SELECT of the new rows with the definition's columns and keys, and `base` one of the old.

    They are combined by windows rather than joins or groups, which lets NULL match NULL, takes arrays as keys, and
    never alters a value. Each method gives all the rows that the `touched` partitions must hold, or with `only_new`
    just those to add or to update from.
    """

    definition: Definition
    incoming: str
    base: str | None

    def both(self, touched: Collection[Values]) -> str:
        return f"SELECT {all_columns(self.definition)} FROM ({self._labelled(touched)}) sides"

    def appended(self, touched: Collection[Values], compared: Sequence[Column], only_new: bool) -> str:
        """Of rows that are equal in the `compared` columns, as many stay as the side with more of them has."""
        parts = (part for column in compared for part in _compared_parts(column, quote(column.name), self.definition))
        group = ", ".join([*parts, *map(quote, self.definition.key_names)])
        # A partition in which every row that was read is there already is not touched.
        wanted = f"SELECT * FROM ({self.incoming}) fresh WHERE {in_partitions(self.definition.keys, touched)}"
        sides = replace(self, incoming=wanted) if self.definition.keys else self
        return sides._ranked(touched, group, "bq2hive_new", "bq2hive_place <= bq2hive_news", "TRUE", only_new)

    def merged(
        self, touched: Collection[Values], keys: Sequence[str], latest_by: str | None, yielding: str, only_new: bool
    ) -> str:
        """`yielding` is a condition on the old rows that give way to any new row, whatever `latest_by` says."""
        order = [f"if(bq2hive_new = 0 AND {yielding}, 1, 0)"] if yielding else []
        order += [*_latest_first(latest_by), "bq2hive_new DESC"]
        old_wanted = "bq2hive_place = 1 OR bq2hive_news = 0"
        return self._ranked(touched, names(keys), ", ".join(order), "bq2hive_place = 1", old_wanted, only_new)

    def duplicate_key(self, keys: Sequence[str], latest_by: str | None) -> str:
        listed, rows = names(keys), f"({self.incoming}) incoming"
        for order in _latest_first(latest_by):
            rank = f"rank() OVER (PARTITION BY {listed} ORDER BY {order})"
            rows = f"(SELECT {listed}, {rank} AS bq2hive_place FROM {rows}) ranked WHERE bq2hive_place = 1"
        return f"SELECT {listed} FROM {rows} GROUP BY {listed} HAVING count(*) > 1 LIMIT 1"

    def partitions_matched(self, keys: Sequence[str]) -> str:
        """The partitions that hold a row with one of the new rows' keys, since a row may move out of its partition."""
        items = ", ".join(f"CAST(old.{quote(key)} AS STRING)" for key in self.definition.key_names)
        return f"SELECT DISTINCT {items} FROM ({self.base}) old JOIN ({self.incoming}) fresh ON {_same(keys)}"

    def _labelled(self, touched: Collection[Values]) -> str:
        everything = all_columns(self.definition)
        new = f"SELECT {everything}, 1 AS bq2hive_new FROM ({self.incoming}) incoming"
        if not self.base:
            return new
        wanted = in_partitions(self.definition.keys, touched)
        return f"{new} UNION ALL SELECT {everything}, 0 AS bq2hive_new FROM ({self.base}) base WHERE {wanted}"

    def _ranked(
        self, touched: Collection[Values], group: str, order: str, new_wanted: str, old_wanted: str, only_new: bool
    ) -> str:
        everything, window = all_columns(self.definition), f"OVER (PARTITION BY {group} ORDER BY {order}"
        ranked = (
            f"SELECT {everything}, bq2hive_new, row_number() {window}) AS bq2hive_place, sum(bq2hive_new) {window} "
            "ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING) AS bq2hive_news "
            f"FROM ({self._labelled(touched)}) sides"
        )
        wanted = f"(bq2hive_new = 1 AND {new_wanted})"
        if not only_new:
            wanted += f" OR (bq2hive_new = 0 AND ({old_wanted}))"
        return f"SELECT {everything} FROM ({ranked}) ranked WHERE {wanted}"


def merge_into(target: Target, definition: Definition, changes: Target, keys: Sequence[str]) -> str:
    """Hive cannot update a partition or bucket column, so a row that MERGE moves is deleted and inserted again."""
    fixed = [*definition.key_names, *definition.bucket_by]
    updated = [column.name for column in definition.columns if column.name not in (*fixed, *keys)]
    source = f"SELECT {all_columns(definition)}, bq2hive_moved FROM {table_name(changes)} "
    source += f"LATERAL VIEW explode(array({'FALSE, TRUE' if fixed else 'FALSE'})) roles AS bq2hive_moved"
    values = ", ".join(f"fresh.{quote(column.name)}" for column in (*definition.columns, *definition.keys))
    lines = [
        f"MERGE INTO {table_name(target)} AS old USING ({source}) fresh",
        f"ON {_same(keys)} AND fresh.bq2hive_moved != ({_same(fixed) or 'TRUE'})",
        "WHEN MATCHED AND fresh.bq2hive_moved THEN DELETE",
    ]
    if updated:
        lines.append("WHEN MATCHED THEN UPDATE SET " + ", ".join(f"{quote(n)} = fresh.{quote(n)}" for n in updated))
    return "\n".join([*lines, f"WHEN NOT MATCHED AND NOT fresh.bq2hive_moved THEN INSERT VALUES ({values})"])


def all_columns(definition: Definition) -> str:
    return names(column.name for column in (*definition.columns, *definition.keys))


def select_all(table: Target, definition: Definition) -> str:
    return f"SELECT {all_columns(definition)} FROM {table_name(table)}"


def in_order(definition: Definition, sort_by: Sequence[str], is_a_union: bool = False) -> str:
    """What follows the SELECT of an insert. Buckets have an order of their own."""
    if sort_by and not definition.bucket_by:
        spread = f"\nDISTRIBUTE BY {names(definition.key_names)}" if definition.keys else ""
        return f"{spread}\nSORT BY {names([*definition.key_names, *sort_by])}"
    # On Tez each side of a bare UNION ALL gets a subfolder, whose rows Spark and Trino miss.
    return f"\nDISTRIBUTE BY hash({quote((*definition.keys, *definition.columns)[0].name)})" if is_a_union else ""


def insert(target: Target, definition: Definition, select: str, how: str = "OVERWRITE") -> str:
    partition = f" PARTITION ({names(definition.key_names)})" if definition.keys else ""
    return f"INSERT {how} TABLE {table_name(target)}{partition}\n{select}"


def _same(columns: Sequence[str]) -> str:
    return " AND ".join(f"old.{quote(name)} <=> fresh.{quote(name)}" for name in columns)


def _latest_first(latest_by: str | None) -> list[str]:
    return [f"{quote(latest_by)} DESC NULLS LAST"] if latest_by else []


def _compared_parts(column: Column, value: str, definition: Definition) -> list[str]:
    """A column is compared whole, or field by field if `column` has only some of the fields that Hive declares."""
    declared = next((one.type for one in definition.columns if one.name == column.name), None)
    if declared is None:
        return []  # it is a partition key
    return [value] if declared == column.hive_type() else _field_by_field(column, value, in_array=False)


def _field_by_field(column: Column, value: str, in_array: bool) -> list[str]:
    # Hive takes one field from each struct of an array, but cannot reach into an array within those.
    if not column.fields or (in_array and column.repeated):
        return [value] if len(column.fields) == len(column.source.fields) or column.as_json else []
    inner = in_array or column.repeated
    return [part for field in column.fields for part in _field_by_field(field, f"{value}.{quote(field.name)}", inner)]
