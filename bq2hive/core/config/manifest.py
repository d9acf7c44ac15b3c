"""The manifest: which tables to move, and how."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from datetime import date
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, field_validator, model_validator
from pydantic_core import InitErrorDetails

from bq2hive.core.config.userfiles import AnyCase, LocalFile, OneOrMany, Section
from bq2hive.core.model.schema import TableName
from bq2hive.core.model.types import check_override

_SOURCE = re.compile(r"(?:(?P<project>[\w.:-]+)[.:])?(?P<dataset>\w+)\.(?P<table>[^.:`/\\$\x00-\x1f]+)")
_TEXT_OR_COMMENT = re.compile(r"""(?s)('''|\"\"\"|['"`])(?:\\.|(?!\1)[^\\])*\1|(?:--|#)[^\n]*|/\*.*?\*/""")


def hive_identifier(name: str) -> str:
    if not re.fullmatch(r"\w{1,100}", name, re.ASCII):
        raise ValueError(f"`{name}` is not a Hive name; use up to 100 ASCII letters, digits and underscores")
    return name.lower()


def _target(text: str) -> str:
    if re.search(r"(?i)__bq2hive_|(^|\.)bq2hive_run_", text):
        raise ValueError("is a name that bq2hive keeps for its working tables")
    return ".".join(map(hive_identifier, text.split(".", 1)))


ColumnNames = Annotated[list[str], OneOrMany]
TimeUnit = Annotated[Literal["hour", "day", "month", "year"], AnyCase]


class PartitionBy(Section):
    """A column, or a key derived from a column."""

    name: str
    column: str | None = Field(None, alias="from")
    unit: TimeUnit | None = None

    @classmethod
    def from_text(cls, text: str) -> Any:
        return {"name": text}

    @model_validator(mode="after")
    def _derived_needs_both(self) -> Self:
        if (self.column is None) != (self.unit is None):
            raise ValueError("a derived key needs both `from` and `unit`")
        if self.column:
            hive_identifier(self.name)
        return self


class Buckets(Section):
    by: ColumnNames = Field(min_length=1)
    count: int = Field(ge=1, le=4096)

    @model_validator(mode="before")
    @classmethod
    def _not_a_bare_count(cls, value: Any) -> Any:
        if isinstance(value, int | str):
            raise ValueError("should look like {by: [customer_id], count: 8}")
        return value


class Options(Section):
    """Every per-table key but source and target."""

    database: Annotated[str, AfterValidator(hive_identifier)] | None = None
    """The Hive database. Without it, the dataset's name."""
    skip: bool = False
    format: Annotated[Literal["auto", "parquet", "orc"], AnyCase] = "auto"
    columns: ColumnNames | None = Field(None, min_length=1)
    """Move only these columns."""
    exclude: ColumnNames = []
    """Columns, or dotted struct fields, to leave out."""
    mask: dict[str, Annotated[Literal["hash", "nullify"], AnyCase]] = {}
    """Columns, or dotted struct fields, to replace by a keyed hash or by NULL."""
    new_columns: Annotated[Literal["add", "refuse"], AnyCase] = "add"
    """What to do when the source has gained a column."""
    where: str | None = Field(None, min_length=1, max_length=100_000)
    """A BigQuery filter."""
    types: dict[str, Annotated[str, AfterValidator(check_override)]] = {}
    """Hive types for columns or dotted struct fields. `string` holds any value."""
    max_type_length: int | None = Field(None, ge=100)
    """Keep the largest subtrees as JSON text until no column's Hive type is longer than this."""
    partition_by: Annotated[list[PartitionBy], OneOrMany] | None = None
    """Without it, as in BigQuery. [] for none."""
    sort_by: ColumnNames | None = None
    """The order of the rows in each file. Without it, BigQuery's clustering. [] for none."""
    statistics: bool = False
    """Have Hive compute the table's and its columns' statistics after each load."""
    missing: Annotated[Literal["ask", "keep", "drop"], AnyCase] = "ask"
    """What to do with rows whose partition or shard has gone from BigQuery."""
    shards: Annotated[Literal["fold", "separate"], AnyCase] = "fold"
    shards_from: date | None = None
    shards_to: date | None = None
    accept_policies: bool | list[str] = False
    """The guarded columns to copy all the same, or true for every guarded column and for row policies."""
    take_over: bool = False
    """Replace a Hive table that bq2hive did not create. It is renamed, and keeps its files."""
    views: Annotated[Literal["copy", "auto", "translate"], AnyCase] = "copy"
    """What a view becomes: a table of its rows, a Hive view where that can be done, or a Hive view or nothing."""
    view_sql: LocalFile | None = None
    """A file with your own HiveQL SELECT for this view."""
    route: Annotated[Literal["files", "jdbc"], AnyCase] | None = None
    mode: Annotated[Literal["overwrite", "append", "merge"], AnyCase] = "overwrite"
    keys: ColumnNames = []
    latest_by: str | None = None
    """In a merge, the column whose highest value picks one of several source rows with the same keys."""
    watermark: str | None = None
    """Append and merge read only rows from the last published value of this column on."""
    lookback: Annotated[str, Field(pattern=r"^\d+ ?([smhd]|seconds?|minutes?|hours?|days?)?$")] | None = None
    """How far before the watermark to look for late rows: 3d, 12h, 30m, or a number for an integer column."""
    buckets: Buckets | None = None
    table_type: Annotated[Literal["external", "managed", "acid"], AnyCase] = "external"

    @field_validator("where", "columns", mode="before")
    @classmethod
    def _not_left_blank(cls, value: Any) -> Any:
        if value is None:
            raise ValueError("is blank, which would move everything; fill it in or remove it")
        return value

    @field_validator("where")
    @classmethod
    def _stands_alone(cls, where: str) -> str:
        """It is joined to the filters that share a table out between reads, and must not reach into them."""
        brackets = re.findall(r"[();]", _TEXT_OR_COMMENT.sub("", where))
        depths = list(accumulate({"(": 1, ")": -1, ";": -len(where)}[bracket] for bracket in brackets)) or [0]
        if min(depths) < 0 or depths[-1]:
            raise ValueError("should be one condition, with matching brackets and no semicolon")
        return where

    @field_validator("accept_policies", mode="wrap")
    @classmethod
    def _names_unless_yes_or_no(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:
            if not isinstance(value, str):
                raise ValueError("should be true, false or a list of columns") from None
            return [name.strip() for name in re.split(r"[,;\n]", value.strip("[]")) if name.strip()]

    @field_validator("lookback", mode="before")
    @classmethod
    def _number_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, int) else value

    @field_validator("mask")
    @classmethod
    def _in_lower_case(cls, mask: dict[str, str]) -> dict[str, str]:
        lowered = {path.lower(): rule for path, rule in mask.items()}
        if len(lowered) < len(mask):
            raise ValueError("names a column twice, in different letter case")
        return lowered

    @property
    def withheld(self) -> set[str]:
        return {*self.mask, *(path.lower() for path in self.exclude)}

    @property
    def may_make_a_view(self) -> bool:
        return self.views != "copy" or bool(self.view_sql)

    def check_together(self) -> None:
        """Rules that hold only once an entry and the defaults are combined."""
        if self.mode == "merge" and not self.keys:
            raise ValueError("`mode: merge` needs `keys`")
        if self.mode != "merge" and (self.keys or self.latest_by):
            raise ValueError("`keys` and `latest_by` need `mode: merge`")
        if self.mode == "overwrite" and self.watermark:
            raise ValueError("`watermark` needs `mode: append` or `mode: merge`")
        if self.lookback and not self.watermark:
            raise ValueError("`lookback` needs `watermark`")
        if self.table_type == "acid" and self.format == "parquet":
            raise ValueError("an ACID table is always ORC")
        if self.view_sql and getattr(self, "is_pattern", False):
            raise ValueError("`view_sql` is for one view, not a pattern")
        if self.shards_from and self.shards_to and self.shards_from > self.shards_to:
            raise ValueError("`shards_from` is after `shards_to`")


class Entry(Options):
    source: str
    """[project.]dataset.table. The table may be a pattern with * and ?."""
    target: Annotated[str, AfterValidator(_target)] | None = None
    """[database.]table in Hive."""
    _from_defaults: frozenset[str] = frozenset()

    @classmethod
    def from_text(cls, text: str) -> Any:
        return {"source": text}

    @field_validator("source")
    @classmethod
    def _well_formed(cls, source: str) -> str:
        if not _SOURCE.fullmatch(source.strip("`")):
            raise ValueError(f"`{source}` is not of the form dataset.table or project.dataset.table")
        return source.strip("`")

    def name(self, default_project: str) -> TableName:
        return parse_source(self.source, default_project)

    @property
    def is_pattern(self) -> bool:
        return "*" in self.source or "?" in self.source

    def specificity(self, default_project: str) -> tuple[bool, int]:
        return not self.is_pattern, len(self.name(default_project).table.replace("*", ""))

    def over(self, defaults: Options) -> Entry:
        """An entry's `mask` and `exclude` add to the defaults', unless they are given empty."""
        update = {key: getattr(defaults, key) for key in defaults.model_fields_set - self.model_fields_set}
        if self.mask and defaults.mask:
            update["mask"] = defaults.mask | self.mask
        if self.exclude and defaults.exclude:
            update["exclude"] = [*defaults.exclude, *self.exclude]
        entry = self.model_copy(update=update)
        entry._from_defaults = frozenset(defaults.withheld - self.withheld)
        return entry

    def its_own(self, paths: Iterable[str]) -> set[str]:
        """Those that the table must have. A name from the defaults applies only where there is such a column."""
        return set(paths) - self._from_defaults


class Manifest(Section):
    tables: list[Entry] = Field(min_length=1)
    defaults: Options = Field(default_factory=Options)

    @model_validator(mode="after")
    def _entries_make_sense(self) -> Self:
        mistakes: list[InitErrorDetails] = []
        for number, entry in enumerate(self.tables):
            try:
                entry.over(self.defaults).check_together()
            except ValueError as error:
                named = ValueError(f"{entry.source}: {error}")
                mistakes.append(
                    {"type": "value_error", "loc": ("tables", number), "input": None, "ctx": {"error": named}}
                )
        if mistakes:
            raise ValidationError.from_exception_data("Manifest", mistakes)
        return self


def parse_source(source: str, default_project: str) -> TableName:
    match = _SOURCE.fullmatch(source)
    assert match, source
    return TableName(match["project"] or default_project, match["dataset"], match["table"])


def matches(pattern: str, name: str) -> bool:
    """Only * and ? are special."""
    return fnmatchcase(name, pattern.replace("[", "[[]"))
