"""A table as Hive has it now, and what people have done to it since bq2hive published it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from bq2hive.core.errors import Refused
from bq2hive.core.model.definition import Definition, HiveColumn
from bq2hive.core.sizes import time_text
from bq2hive.core.stored.ledger import Ledger
from bq2hive.core.values.partitions import Values

# Properties that describe one table's files or history, and would be wrong on its successor.
_NOT_CARRIED = (
    "bq2hive.", "spark.sql.", "option.", "impala.", "last_modified_", "transient_", "transactional", "external",
    "comment", "bucketing_version", "discover.partitions", "column_stats_accurate", "numfiles", "numrows",
    "numpartitions", "rawdatasize", "totalsize", "translated_to_external", "objcapabilities", "orc.", "parquet.",
)  # fmt: skip


@dataclass(frozen=True)
class HiveTable:
    """`partitions` are those that Hive lists for a table of ours. A table with no keys is its own one partition."""

    exists: bool = False
    ledger: Ledger | None = None
    properties: Mapping[str, str] = field(default_factory=dict)
    partitions: frozenset[Values] = frozenset()

    @property
    def foreign(self) -> bool:
        return self.exists and not self.ledger

    @property
    def folder_follows_its_name(self) -> bool:
        """A managed table's does, and that of one which Hive 4 made external in its place."""
        flags = {key.upper() for key, value in self.properties.items() if value.upper() == "TRUE"}
        return "EXTERNAL" not in flags or "TRANSLATED_TO_EXTERNAL" in flags

    @property
    def dropped_partitions(self) -> frozenset[Values]:
        """Those of the ledger that someone has dropped. A switch that is half done may have dropped some itself."""
        published = self.ledger.current.locations if self.ledger and not self.ledger.pending else ()
        return frozenset(published) - self.partitions

    @property
    def carried_properties(self) -> dict[str, str]:
        """The properties that others put on our table."""
        if not self.ledger:
            return {}
        # Hive prints a line with a tab, in a comment or in a view's SQL, as if it were a property of its own.
        text = f"{self.ledger.current.definition.comment}\n{self.ledger.current.view_sql}"
        lines = {line.partition("\t")[0] for line in text.splitlines() if "\t" in line}
        theirs = (key for key in self.properties if key not in lines and not key.lower().startswith(_NOT_CARRIED))
        return {key: self.properties[key] for key in theirs}


class Finished(Refused):
    def __init__(self, ledger: Ledger) -> None:
        assert ledger.finished
        when = f"{time_text(ledger.finished.time * 1000)[:10]} by {ledger.finished.by}"
        if ledger.finished.complete:
            super().__init__(
                f"It was finished on {when}.",
                "It is an ordinary Hive table now: change it with Hive's own SQL.",
                "finished",
            )
        else:
            super().__init__(f"`finish` was begun on {when}, and did not end.", "Run `finish` again.", "finished")
        self.ledger, self.complete = ledger, ledger.finished.complete


def is_set_to_purge(properties: Mapping[str, str]) -> bool:
    return properties.get("external.table.purge", "").lower() == "true"


def require_unfinished(table: HiveTable) -> None:
    if table.ledger and table.ledger.finished:
        raise Finished(table.ledger)


@dataclass(frozen=True)
class AddedPartition:
    """`has_rows` is False only where it was seen to have none."""

    location: str
    in_the_tables_format: bool
    has_rows: bool = True


class Tied(Enum):
    """What belongs to a table and not to its name, and cannot be given to its successor."""

    CONSTRAINTS = auto()
    ATLAS_TAGS = auto()
    UNSEEN_GRANTS = auto()


@dataclass(frozen=True)
class HiveEdits:
    """Partitions are examined only where a change would reach them, so these are the edits that matter to it."""

    added_partitions: Mapping[Values, AddedPartition] = field(default_factory=dict)
    written_to: frozenset[Values] = frozenset()
    pointed_elsewhere: frozenset[Values] = frozenset()
    added_columns: tuple[HiveColumn, ...] = ()
    altered_columns: tuple[str, ...] = ()
    """Ours that were renamed, retyped, moved or dropped."""
    comments: Mapping[str, str] = field(default_factory=dict)
    """By column. The table's own has the key ''."""
    deletes_files_on_drop: bool = False
    tied_to_it: frozenset[Tied] = frozenset()

    def columns_beyond(self, definition: Definition) -> tuple[HiveColumn, ...]:
        """An added column that the definition has too is no longer theirs alone."""
        ours = {(column.name, column.type) for column in definition.columns}
        return tuple(column for column in self.added_columns if (column.name, column.type) not in ours)

    def carried_into(self, definition: Definition) -> Definition:
        def commented(columns: tuple[HiveColumn, ...]) -> tuple[HiveColumn, ...]:
            return tuple(replace(column, comment=self.comments.get(column.name, column.comment)) for column in columns)

        return replace(
            definition,
            columns=commented(definition.columns) + self.columns_beyond(definition),
            keys=commented(definition.keys),
            comment=self.comments.get("", definition.comment),
        )
