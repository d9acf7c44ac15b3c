"""The SQL step that both routes share: new rows, alone or combined with the table's, written by Hive."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bq2hive.core.hiveql import in_partitions, names, quote, table_name
from bq2hive.core.layout import Definition
from bq2hive.core.names import Target
from bq2hive.core.partitions import Values


@dataclass(frozen=True)
class Rewrite:
    """`incoming` is a SELECT of the new rows with the definition's columns and keys, and `base` one of the old.

    `read_again` is a condition on the old rows whose source has been read again. With `latest_by`, those yield to any
    new row. The others compete, since BigQuery may still have them.
    """

    definition: Definition
    incoming: str
    base: str | None
    mode: str = "overwrite"
    merge_keys: tuple[str, ...] = ()
    latest_by: str | None = None
    read_again: str | None = None

    def result(self, touched: Collection[Values], only_new: bool = False) -> str:
        """All rows that the touched partitions must hold, or with `only_new` just those to add or to update from.

        Windows rather than joins or groups: they let NULL match NULL, take arrays as keys, and never alter a value.
        """
        if self.mode == "overwrite" or (self.base is None and not self.latest_by):
            return self.incoming
        everything = all_columns(self.definition)
        sides = f"SELECT {everything}, 1 AS bq2hive_new FROM ({self.incoming}) incoming"
        if self.base:
            old = in_partitions(self.definition.keys, touched)
            sides += f" UNION ALL SELECT {everything}, 0 AS bq2hive_new FROM ({self.base}) base WHERE {old}"
        if self.mode == "add":
            return f"SELECT {everything} FROM ({sides}) sides"
        if self.mode == "append":
            # Of equal rows, as many stay as the side with more of them has.
            group, order = everything, "bq2hive_new"
            new_wanted, old_wanted = "bq2hive_place <= bq2hive_news", "TRUE"
        else:
            group, order = names(self.merge_keys), f"{self._latest_first}bq2hive_new DESC"
            order = f"if(bq2hive_new = 0 AND {self.read_again}, 1, 0), {order}" if self.read_again else order
            new_wanted, old_wanted = "bq2hive_place = 1", "bq2hive_place = 1 OR bq2hive_news = 0"
        window = f"OVER (PARTITION BY {group} ORDER BY {order}"
        ranked = (
            f"SELECT {everything}, bq2hive_new, row_number() {window}) AS bq2hive_place, sum(bq2hive_new) {window} "
            f"ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING) AS bq2hive_news FROM ({sides}) sides"
        )
        wanted = f"(bq2hive_new = 1 AND {new_wanted})" + (
            "" if only_new else f" OR (bq2hive_new = 0 AND ({old_wanted}))"
        )
        return f"SELECT {everything} FROM ({ranked}) ranked WHERE {wanted}"

    def duplicate_key(self) -> str:
        keys, rows = names(self.merge_keys), f"({self.incoming}) incoming"
        if self.latest_by:
            rank = f"rank() OVER (PARTITION BY {keys} ORDER BY {self._latest_first.rstrip(', ')})"
            rows = f"(SELECT {keys}, {rank} AS bq2hive_place FROM {rows}) ranked WHERE bq2hive_place = 1"
        return f"SELECT {keys} FROM {rows} GROUP BY {keys} HAVING count(*) > 1 LIMIT 1"

    def partitions_matched(self) -> str:
        """The partitions that hold a row with one of the new rows' keys, since a row may move out of its partition."""
        assert self.base
        keys = ", ".join(f"CAST(old.{quote(key)} AS STRING)" for key in self.definition.key_names)
        rows = f"({self.base}) old JOIN ({self.incoming}) fresh ON {_same(self.merge_keys)}"
        return f"SELECT DISTINCT {keys} FROM {rows}"

    @property
    def takes_changes_only(self) -> bool:
        return self.definition.table_type == "acid" and self.mode != "overwrite"

    def apply_in_place(self, target: Target, delta: Target) -> str:
        """Hive cannot update a partition or bucket column, so a row that MERGE moves is deleted and inserted again."""
        definition = self.definition
        if not self.takes_changes_only or self.mode == "append":
            how = "INTO" if self.takes_changes_only else "OVERWRITE"
            return insert(target, definition, select_all(delta, definition), how)
        fixed = [*definition.key_names, *definition.bucket_by]
        stays = _same(fixed) or "TRUE"
        updated = [column.name for column in definition.columns if column.name not in (*fixed, *self.merge_keys)]
        source = f"SELECT {all_columns(definition)}, bq2hive_moved FROM {table_name(delta)} "
        source += f"LATERAL VIEW explode(array({'FALSE, TRUE' if fixed else 'FALSE'})) roles AS bq2hive_moved"
        values = ", ".join(f"fresh.{quote(column.name)}" for column in (*definition.columns, *definition.keys))
        assignments = ", ".join(f"{quote(name)} = fresh.{quote(name)}" for name in updated)
        return (
            f"MERGE INTO {table_name(target)} AS old USING ({source}) fresh\n"
            f"ON {_same(self.merge_keys)} AND fresh.bq2hive_moved != ({stays})\n"
            "WHEN MATCHED AND fresh.bq2hive_moved THEN DELETE\n"
            + f"WHEN MATCHED THEN UPDATE SET {assignments}\n" * bool(updated)
            + f"WHEN NOT MATCHED AND NOT fresh.bq2hive_moved THEN INSERT VALUES ({values})"
        )

    @property
    def _latest_first(self) -> str:
        return f"{quote(self.latest_by)} DESC NULLS LAST, " if self.latest_by else ""


def all_columns(definition: Definition) -> str:
    return names(column.name for column in (*definition.columns, *definition.keys))


def select_all(table: Target, definition: Definition) -> str:
    return f"SELECT {all_columns(definition)} FROM {table_name(table)}"


def insert(target: Target, definition: Definition, select: str, how: str = "OVERWRITE") -> str:
    partition = f" PARTITION ({names(definition.key_names)})" if definition.keys else ""
    return f"INSERT {how} TABLE {table_name(target)}{partition}\n{select}"


def _same(columns: Sequence[str]) -> str:
    return " AND ".join(f"old.{quote(name)} <=> fresh.{quote(name)}" for name in columns)
