"""A table as Hive declares it."""

from __future__ import annotations

from dataclasses import dataclass, replace

VIEW = "view"
"""A `table_type`, and the purpose in the working name of a view that is being proved."""


@dataclass(frozen=True)
class HiveColumn:
    name: str
    type: str
    comment: str = ""


@dataclass(frozen=True)
class Definition:
    """Everything in a CREATE TABLE but its name and place."""

    columns: tuple[HiveColumn, ...]
    keys: tuple[HiveColumn, ...]
    format: str
    comment: str = ""
    bucket_by: tuple[str, ...] = ()
    bucket_count: int = 0
    table_type: str = "external"

    @property
    def key_names(self) -> list[str]:
        return [key.name for key in self.keys]

    @property
    def external(self) -> bool:
        """Hive deletes the files of any other table when it replaces or drops them."""
        return self.table_type == "external"

    def with_columns(self, added: tuple[HiveColumn, ...]) -> Definition:
        return replace(self, columns=self.columns + added)

    def extends(self, old: Definition) -> bool:
        """Whether files that were written for `old` read the same in this table."""

        def shapes(columns: tuple[HiveColumn, ...]) -> list[tuple[str, str]]:
            return [(column.name, column.type) for column in columns]

        same_columns = shapes(self.columns[: len(old.columns)]) == shapes(old.columns)
        same_buckets = (self.bucket_by, self.bucket_count) == (old.bucket_by, old.bucket_count)
        return same_columns and same_buckets and shapes(self.keys) == shapes(old.keys) and self.format == old.format
