"""A table's shape in Hive, decided from its source and its manifest entry."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from bq2hive.core.config.manifest import Entry, Options, PartitionBy
from bq2hive.core.config.userfiles import nearest
from bq2hive.core.errors import Refused
from bq2hive.core.model.definition import Definition, HiveColumn
from bq2hive.core.model.names import MAX_COLUMN
from bq2hive.core.model.schema import PARTITION_TIME, SHARD_DATE, Field, Partitioning, SourceTable, paths_of, walk
from bq2hive.core.model.types import INTEGERS, Column, shorten, to_columns, walk_columns
from bq2hive.core.values.masking import HASH, masked_fields
from bq2hive.core.values.partitions import Key

_KEY_TYPES = {"hour": "string", "day": "date", "month": "string", "year": "int", "range": "bigint"}
_COLUMN_COMMENT_BYTES = 256
_TABLE_COMMENT_BYTES = 4000


@dataclass(frozen=True)
class Layout:
    """`columns` are all that are moved. Those that are partition keys come last.

    `inputs` are further columns that are read only to derive keys from. `aligned` says that every Hive partition is
    fed by exactly one of the source's partitions or shards. Each column's `source` is as masking leaves it.
    """

    columns: tuple[Column, ...]
    keys: tuple[Key, ...] = ()
    inputs: tuple[Column, ...] = ()
    aligned: bool = False
    comment: str = ""
    bucket_by: tuple[str, ...] = ()
    bucket_count: int = 0
    table_type: str = "external"
    sort_by: tuple[str, ...] = ()
    masks: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def has_hashes(self) -> bool:
        return HASH in self.masks.values()

    def key_columns(self, with_column: Collection[str] = ()) -> set[str]:
        """The columns that exist in Hive only as partition keys."""
        return {key.name for key in self.keys if key.rule == "column" and key.name not in with_column}

    @property
    def file_columns(self) -> list[Column]:
        """A string key is in the files too, unread, in case it turns out that its column must stay in the table."""
        return self.data_columns(with_column=[key.name for key in self.keys if key.type == "string"])

    def data_columns(self, with_column: Collection[str] = ()) -> list[Column]:
        only_keys = self.key_columns(with_column)
        return [column for column in self.columns if column.name not in only_keys]

    def definition(self, file_format: str, with_column: Collection[str] = ()) -> Definition:
        """`with_column` names keys with a value that a partition's name cannot hold. Their columns stay."""
        by_name = {column.name: column for column in (*self.columns, *self.inputs)}
        keys = []
        for key in self.keys:
            if key.rule == "column" and key.name not in with_column:
                keys.append(HiveColumn(key.name, key.type, _comment(by_name[key.name])))
            else:
                name = _unused(f"{key.name}_key", by_name) if key.rule == "column" else key.name
                origin = by_name[key.source].source.name
                comment = "The shard's date" if origin == SHARD_DATE else f"Derived from {origin}"
                keys.append(HiveColumn(name, key.type, _cut(comment, _COLUMN_COMMENT_BYTES)))
        columns = tuple(HiveColumn(c.name, c.hive_type(), _comment(c)) for c in self.data_columns(with_column))
        buckets = (self.bucket_by, self.bucket_count)
        return Definition(columns, tuple(keys), file_format, self.comment, *buckets, self.table_type)

    def column(self, source_name: str, option: str) -> Column:
        for column in self.columns:
            if column.source.name.lower() == source_name.lower():
                return column
        moved = [column.source.name for column in self.columns]
        raise _no_such_column(option, source_name, moved, "the columns that are moved")


def build_layout(table: SourceTable, options: Entry, names: Mapping[str, Mapping[str, str]]) -> Layout:
    overrides = {path.lower(): kind for path, kind in options.types.items()}
    _require_paths("types", overrides, table.fields)
    _require_paths("mask", options.its_own(options.mask), table.fields)
    masks: dict[str, str] = (
        {path: options.mask[path] for path in paths_of(table.fields) if path in options.mask} if options.mask else {}
    )
    fields = masked_fields(select_fields(table.fields, options), masks)
    if masks:
        hidden = table.partitioning and table.partitioning.column.lower() in masks
        table = replace(
            table, fields=masked_fields(table.fields, masks), partitioning=None if hidden else table.partitioning
        )
    columns = to_columns(fields, overrides, names)
    if options.max_type_length:
        columns = tuple(shorten(column, options.max_type_length) for column in columns)
    layout = Layout(columns, comment=_table_comment(table), table_type=options.table_type, masks=masks)
    default = _default_key(table, layout)
    if options.partition_by is None:
        chosen = [default] if default else []
    else:
        chosen = [_chosen_key(table, layout, wanted) for wanted in options.partition_by]
    keys = tuple(key for key, _ in chosen)
    taken = [*(column.name for column in columns), *(key.name for key in keys if key.rule != "column")]
    if len(set(taken)) < len(taken) or len({key.name for key in keys}) < len(keys):
        raise Refused("`partition_by` repeats the name of a column or key.", "Give the key its own name.", "bad_option")
    layout = replace(
        layout,
        keys=keys,
        inputs=tuple(dict.fromkeys(column for _, column in chosen if column not in columns)),
        aligned=bool(keys and default and replace(keys[0], name="") == replace(default[0], name="")),
    )
    if len(layout.key_columns()) == len(columns):
        layout = replace(layout, keys=tuple(_beside_its_column(key, taken) for key in keys))
    only_keys = layout.key_columns()
    layout = replace(
        layout,
        columns=tuple(sorted(columns, key=lambda c: (c.name in only_keys, c.name in only_keys and c.type != "string"))),
    )
    return replace(_with_buckets(layout, options), sort_by=_sort_columns(table, layout, options))


def select_fields(fields: Sequence[Field], options: Entry) -> tuple[Field, ...]:
    excluded = {path.lower() for path in options.exclude}
    _require_paths("exclude", options.its_own(excluded), fields)
    if options.columns:
        wanted = {name.lower() for name in options.columns}
        _require_paths("columns", wanted, [replace(field, fields=()) for field in fields])
        fields = [field for field in fields if field.name.lower() in wanted]

    def without(level: Sequence[Field], parent: str) -> tuple[Field, ...]:
        remaining = (
            replace(field, fields=without(field.fields, f"{path}.")) if field.type == "STRUCT" else field
            for field in level
            if (path := parent + field.name.lower()) not in excluded
        )
        return tuple(field for field in remaining if field.fields or field.type != "STRUCT")

    if selected := without(fields, ""):
        return selected
    raise Refused("No column is left to move.", "Check `columns` and `exclude`, or set `skip: true`.", "no_columns")


def _require_paths(option: str, paths: Collection[str], fields: Sequence[Field]) -> None:
    if paths:
        known = [path.lower() for path, _ in walk(fields)]
        for path in sorted(set(paths) - set(known)):
            raise _no_such_column(option, path, known)


def _no_such_column(option: str, name: str, known: Sequence[str], among: str = "the table's columns") -> Refused:
    return Refused(f"`{option}` names {name}, which is not among {among}.", nearest(name, known), "bad_option")


def _key_source(table: SourceTable, layout: Layout, name: str) -> Column:
    """The column to derive a key from: the table's own where it is moved as it is, or else one read for the purpose."""
    field = table.field(name)
    if field is None:
        raise _no_such_column("partition_by", name, [column.source.name for column in layout.columns])
    (plain,) = to_columns([replace(field, precision=0) if field.picoseconds else field], {}, {})
    moved = next((column for column in layout.columns if column.source.name == field.name), None)
    if moved and (moved.type == plain.type or {moved.type, plain.type} <= set(INTEGERS)) and not moved.as_json:
        return moved
    return replace(plain, name=f"bq2hive_{plain.name}")


def _default_key(table: SourceTable, layout: Layout) -> tuple[Key, Column] | None:
    by: Partitioning | None = table.partitioning
    if by is None or not table.stored:
        return None
    column = _key_source(table, layout, by.column)
    if column.type == "date" and by.unit == "day" and column in layout.columns:
        return Key(column.name, "date", column.name, "column"), column
    stem = "ingestion" if by.column == PARTITION_TIME else column.name.removeprefix("bq2hive_")
    name = "shard_date" if by.column == SHARD_DATE else f"{stem[: MAX_COLUMN - 10]}_{by.unit}"
    name = _unused(name, {column.name for column in layout.columns})
    return Key(name, _KEY_TYPES[by.unit], column.name, by.unit, by.start, by.end, by.interval), column


def _chosen_key(table: SourceTable, layout: Layout, wanted: PartitionBy) -> tuple[Key, Column]:
    default = _default_key(table, layout)
    if default and not wanted.column and wanted.name.lower() == default[0].name:
        return default
    column = _key_source(table, layout, wanted.column or wanted.name)
    described = f"`partition_by` names {column.source.name}, which is {column.hive_type()}."
    if wanted.unit:
        if column.hive_type() not in ("date", "timestamp"):
            raise Refused(described, "A key with a `unit` needs a DATE, DATETIME or TIMESTAMP.", "bad_option")
        return Key(wanted.name.lower(), _KEY_TYPES[wanted.unit], column.name, wanted.unit), column
    if column.hive_type() not in ("string", "date", "boolean", *INTEGERS):
        remedy = "Partition by a STRING, INT64, BOOL or DATE, or derive a key: {name: day, from: COLUMN, unit: day}."
        raise Refused(described, remedy, "bad_option")
    key = Key(column.name, column.type, column.name, "column")
    # Hive reads a NULL boolean key as true, and Hive 2.3 reads false as true too.
    if column.type == "boolean" or column not in layout.columns:
        key = replace(key, type=key.type.replace("boolean", "string"))
        return _beside_its_column(key, [moved.name for moved in layout.columns]), column
    return key, column


def _beside_its_column(key: Key, taken: Collection[str]) -> Key:
    if key.rule != "column":
        return key
    return replace(key, name=_unused(f"{key.name.removeprefix('bq2hive_')}_key", taken), rule="value")


def _with_buckets(layout: Layout, options: Options) -> Layout:
    if not options.buckets:
        return layout
    columns = [layout.column(name, "buckets") for name in options.buckets.by]
    for column in columns:
        if column.repeated or column.fields or column.name in layout.key_columns():
            cause = f"`buckets` names {column.source.name}, which is an array, a struct or a partition key."
            raise Refused(cause, "Choose another column.", "bad_option")
    return replace(layout, bucket_by=tuple(column.name for column in columns), bucket_count=options.buckets.count)


def _sort_columns(table: SourceTable, layout: Layout, options: Options) -> tuple[str, ...]:
    """A clustering column that is not moved is passed over, and so is one that is the same throughout a partition."""
    if options.sort_by is None:
        moved = {column.source.name.lower(): column for column in layout.columns if not column.fields}
        columns = [moved[name.lower()] for name in table.clustering if name.lower() in moved]
    else:
        columns = [layout.column(name, "sort_by") for name in options.sort_by]
    for column in columns:
        if column.repeated or column.fields:
            cause = f"`sort_by` names {column.source.name}, which is an array or a struct."
            raise Refused(cause, "Choose another column.", "bad_option")
    return tuple(dict.fromkeys(column.name for column in columns if column.name not in layout.key_columns()))


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _comment(column: Column) -> str:
    renames = [f"{inner.name} is {path}" for path, inner in walk_columns([column]) if inner.renamed]
    note = f"[In BigQuery {', '.join(renames)}] " if renames else ""
    return _cut((note + column.source.description).strip(), _COLUMN_COMMENT_BYTES)


def _table_comment(table: SourceTable) -> str:
    kind = table.kind.lower().replace("_", " ")
    label = f"[A copy of the BigQuery {kind} {table.name}] " if "VIEW" in table.kind else ""
    return comment_of(label + table.description)


def comment_of(description: str) -> str:
    return _cut(description.strip(), _TABLE_COMMENT_BYTES)


def _cut(text: str, limit: int) -> str:
    encoded = text.encode()
    return text if len(encoded) <= limit else encoded[: limit - 3].decode(errors="ignore") + "..."
