"""How new rows meet those that Hive has. Each mode owns its options, the units that it reads, and its SQL."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar

from bq2hive.core.config.manifest import Options
from bq2hive.core.errors import Refused
from bq2hive.core.model.schema import PARTITION_TIME
from bq2hive.core.model.types import Column
from bq2hive.core.plan import watermarks
from bq2hive.core.plan.layout import Layout
from bq2hive.core.plan.units import SourceUnit
from bq2hive.core.sql.googlesql import REST
from bq2hive.core.sql.rewrite_sql import Sides
from bq2hive.core.values.masking import NULLIFY
from bq2hive.core.values.partitions import Values


@dataclass(frozen=True)
class Combining:
    """What a mode's SQL is made from.

    `compared` are the columns that the source still has. `read_again` is a condition on the old rows whose source has
    been read again.
    """

    sides: Sides
    layout: Layout
    compared: tuple[Column, ...]
    read_again: str


@dataclass(frozen=True)
class LoadMode:
    name: ClassVar[str]
    """As the ledger records it."""
    keeps_old_rows: ClassVar[bool] = True

    watermark: str | None = None
    lookback: str | None = None

    def check(self, layout: Layout) -> None:
        if self.watermark:
            _require_unmasked(layout, "watermark", self.watermark)
            watermarks.lookback(layout.column(self.watermark, "watermark"), self.lookback)

    def readable(self, units: Mapping[str, SourceUnit], layout: Layout) -> dict[str, SourceUnit]:
        """The units whose rows may go to Hive."""
        return dict(units)

    def units_to_read(self, changed: frozenset[str], readable: frozenset[str], layout: Layout) -> frozenset[str]:
        return changed

    def rows(self, given: Combining, touched: Collection[Values], only_new: bool = False) -> str:
        """A SELECT of what the touched partitions must hold."""
        return given.sides.incoming


@dataclass(frozen=True)
class Overwrite(LoadMode):
    name = "overwrite"
    keeps_old_rows = False


@dataclass(frozen=True)
class Append(LoadMode):
    name = "append"

    def readable(self, units: Mapping[str, SourceUnit], layout: Layout) -> dict[str, SourceUnit]:
        return {key: unit for key, unit in units.items() if key != REST or not self.waits_for_the_day(layout)}

    def waits_for_the_day(self, layout: Layout) -> bool:
        """A buffered row has no ingestion time yet. With one, it would look like another row and be added again."""
        return any(column.source.name == PARTITION_TIME for column in layout.inputs)

    def units_to_read(self, changed: frozenset[str], readable: frozenset[str], layout: Layout) -> frozenset[str]:
        # Rows are matched within their Hive partition, so all the units that feed one must be read together.
        return readable if changed and not layout.aligned else changed

    def rows(self, given: Combining, touched: Collection[Values], only_new: bool = False) -> str:
        sides = given.sides
        return sides.appended(touched, given.compared, only_new) if sides.base else sides.incoming


@dataclass(frozen=True)
class Merge(LoadMode):
    name = "merge"

    keys: tuple[str, ...] = ()
    latest_by: str | None = None

    def check(self, layout: Layout) -> None:
        for option, names in (("keys", self.keys), ("latest_by", filter(None, [self.latest_by]))):
            for name in names:
                column = layout.column(name, option)
                if column.repeated or column.fields:
                    cause = f"`{option}` names {name}, which is an array or a struct."
                    raise Refused(cause, "Name another.", "bad_option")
                if option == "latest_by" or layout.masks.get(name.lower()) == NULLIFY:
                    _require_unmasked(layout, option, name)
        super().check(layout)

    def hive_keys(self, layout: Layout) -> list[str]:
        return [layout.column(name, "keys").name for name in self.keys]

    def hive_latest_by(self, layout: Layout) -> str | None:
        return self.latest_by and layout.column(self.latest_by, "latest_by").name

    def rows(self, given: Combining, touched: Collection[Values], only_new: bool = False) -> str:
        sides, layout = given.sides, given.layout
        if not sides.base and not self.latest_by:
            return sides.incoming
        # An old row whose source was not read again may still be in BigQuery, so it competes by `latest_by`.
        yielding = given.read_again if self.latest_by and not self.watermark else ""
        return sides.merged(touched, self.hive_keys(layout), self.hive_latest_by(layout), yielding, only_new)


@dataclass(frozen=True)
class AddFiles(LoadMode):
    """The mode of `import`. Each file is a unit, and equal rows are never taken for the same row."""

    name = "add"

    def rows(self, given: Combining, touched: Collection[Values], only_new: bool = False) -> str:
        return given.sides.both(touched) if given.sides.base else given.sides.incoming


def _require_unmasked(layout: Layout, option: str, name: str) -> None:
    if rule := layout.masks.get(name.lower()):
        raise Refused(f"`{option}` names {name}, which has the mask `{rule}`.", "Name another column.", "bad_option")


def mode_of(options: Options) -> LoadMode:
    if options.mode == "merge":
        return Merge(options.watermark, options.lookback, tuple(options.keys), options.latest_by)
    return Append(options.watermark, options.lookback) if options.mode == "append" else Overwrite()
