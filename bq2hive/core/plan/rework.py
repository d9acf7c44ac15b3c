"""Has Hive write a published table again from its own rows: without some, with some masked, or in another encoding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from bq2hive.core.errors import Refused
from bq2hive.core.model.names import Target
from bq2hive.core.model.types import INTEGERS, Column, columns_from
from bq2hive.core.plan.changes import CombinePartitions
from bq2hive.core.plan.hive_table import HiveEdits
from bq2hive.core.plan.operations import CheckDigests, Digests, Operation, Statement
from bq2hive.core.plan.switching import Publication, as_written
from bq2hive.core.sql import hiveql, rewrite_sql
from bq2hive.core.sql.digest import Digest
from bq2hive.core.stored.ledger import Ledger, Load, Partition, Unit
from bq2hive.core.values.encodings import ENCODINGS, Encoding, HiveProfile
from bq2hive.core.values.hazards import EVERY_PLACE, Hazard, possible_hazards
from bq2hive.core.values.masking import HASH, Rules
from bq2hive.core.values.partitions import Values, sort_key
from bq2hive.core.values.readers import Readers, mistakes
from bq2hive.core.values.shaping import arrow_schema

_FROM_NULLS = {
    Hazard(kind, place) for kind in ("null_array", "null_struct", "struct_of_nulls") for place in EVERY_PLACE
}


@dataclass(frozen=True)
class Rework:
    """`select` gives the rows of `partitions`. `ledger` has the new load, but still with the `old` one's partitions."""

    target: Target
    old: Load
    ledger: Ledger
    partitions: frozenset[Values]
    select: str
    sort_by: tuple[str, ...] = ()

    @property
    def columns(self) -> tuple[Column, ...]:
        return columns_of(self.ledger.current)

    @property
    def output(self) -> Target:
        return self.target.working("out" if self.old.definition.external else "new")

    def write(self, digests: Digests, edits: HiveEdits) -> list[Operation]:
        definition = self.ledger.current.definition
        rows = self.select + rewrite_sql.in_order(definition, self.sort_by)
        return [
            Statement(hiveql.create_table(self.output, edits.carried_into(definition), self._folder or None)),
            Statement(rewrite_sql.insert(self.output, definition, rows), starts_a_job=True),
            CheckDigests(self.output, definition, self.columns, digests),
        ]

    def publication(
        self,
        digests: Digests,
        rows_found: Mapping[Values, int],
        folders: Mapping[Values, str],
        theirs: Collection[Values],
    ) -> Publication:
        """`folders` has the name that Hive gave each partition. One that has no row left goes.

        Others have written to the partitions in `theirs`.
        """
        load, managed = self.ledger.current, not self.old.definition.external
        partitions = []
        for partition in load.partitions:
            values, digest = partition.values, digests.get(partition.values, Digest())
            if values not in self.partitions:
                partitions.append(partition)
            elif digest.rows or not values:
                place = f"{self._folder}/{folders[values]}" if values and not managed else self._folder
                partitions.append(Partition(values, place, digest.rows, partition.unit, None, digest, values in theirs))
        load = replace(load, partitions=tuple(partitions), units=_recounted(load, partitions))
        return Publication(
            self.target,
            replace(self.ledger, current=load, previous=None if managed else self.old),
            as_written([CombinePartitions()], self.old, load, self.partitions, rebuild=managed),
            rows_found=rows_found,
            shadow_is_filled=managed,
        )

    @property
    def _folder(self) -> str:
        return f"{self.old.root}/loads/{self.ledger.current.id}" if self.old.definition.external else ""


def columns_of(load: Load) -> tuple[Column, ...]:
    return columns_from(load.hive_columns, load.fields)


def rows_of(target: Target, load: Load, partitions: Collection[Values]) -> str:
    """What follows FROM. It ends in a condition."""
    everything = set(partitions) == load.locations.keys()
    wanted = "TRUE" if everything else hiveql.in_partitions(load.definition.keys, sorted(partitions, key=sort_key))
    return f"{hiveql.table_name(target)} WHERE {wanted}"


def in_encoding(load: Load, load_id: str, encoding: Encoding) -> Load:
    return replace(
        load, id=load_id, encoding=encoding.name, definition=replace(load.definition, format=encoding.format)
    )


def encodings_for(load: Load, by_hive: HiveProfile, readers: Readers, wanted_format: str) -> list[Encoding]:
    """Those in which Hive can write the load's values, the best first."""
    wanted = "orc" if load.definition.table_type == "acid" else wanted_format
    right = [one.encoding for one in by_hive.candidates(wanted) if one.misread.isdisjoint(load.hazards)]
    if not right:
        wrong = sorted(
            {str(hazard) for one in by_hive.candidates(wanted) for hazard in one.misread & set(load.hazards)}
        )
        cause = f"This Hive cannot write the table again without changing a value: it holds {', '.join(wrong)}."
        raise Refused(cause, "Keep such columns as text with `types`, and run the table first.", "unsupported_value")
    return sorted(right, key=lambda one: (mistakes(readers, one, load.hazards), one.format != load.definition.format))


def in_part(load: Load, encodings: Sequence[Encoding], readers: Readers) -> Encoding | None:
    """The encoding to record if Hive may write only some partitions, which it may unless a reader would mind."""
    old = ENCODINGS[load.encoding]
    hives = next((one for one in encodings if readers.read_alike(old, one, load.hazards)), None)
    # The next load looks at this name to know whether every file has its key's column.
    return hives and (hives if any(key.has_a_spare_column for key in load.keys) else old)


def expression_for(load: Load, path: str, table: str = "") -> tuple[str, Column] | None:
    """A column or field in HiveQL. None if it is not there, or is inside an array or a JSON text."""
    level, steps = columns_of(load), [table] if table else []
    for number, name in enumerate(parts := path.lower().split("."), 1):
        column = next((column for column in level if column.source.name.lower() == name), None)
        if column is None or (column.repeated and number < len(parts)):
            return None
        level, steps = column.fields, [*steps, hiveql.quote(column.name)]
    assert column
    return ".".join(steps), column


def has_its_text_in_hive(column: Column) -> bool:
    """Whether a cast in Hive gives the very text that a cast in BigQuery does."""
    is_plain = column.source.type in ("STRING", "INT64", "DATE") and not column.source.repeated
    return is_plain and column.type in ("string", "date", *INTEGERS)


def can_mask(load: Load, masks: Rules) -> bool:
    fixed = {key.source.removeprefix("bq2hive_") for key in load.keys}
    for path, rule in masks.items():
        found = expression_for(load, path)
        if not found or load.hive_columns[path.partition(".")[0]][0] in fixed:
            return False
        if rule == HASH and not has_its_text_in_hive(found[1]):
            return False
    return True


def with_masks(load: Load, masks: Rules, key: str) -> Load:
    hashed = {path: (load.hive_columns[path][0], "string") for path, rule in masks.items() if rule == HASH}
    load = replace(load, hive_columns=load.hive_columns | hashed, masks=load.masks | dict(masks))
    columns = columns_of(load)
    types = {column.name: column.hive_type() for column in columns}
    declared = tuple(replace(column, type=types[column.name]) for column in load.definition.columns)
    nulls = possible_hazards(arrow_schema(columns), _FROM_NULLS) if len(hashed) < len(masks) else ()
    return replace(
        with_other_rows(load),
        definition=replace(load.definition, columns=declared),
        hazards=tuple(sorted({*load.hazards, *nulls})),
        mask_key=key if hashed else load.mask_key,
    )


def with_other_rows(load: Load) -> Load:
    """A difference that `verify` found stands, but no digest or proof of the whole does."""
    return replace(
        load, digest=None, verdict=load.verdict if load.verdict and load.verdict.status == "differs" else None
    )


def distinct_texts(target: Target, load: Load, masks: Rules) -> str:
    """Every value that is to be hashed, numbered from 1."""
    texts = ", ".join(_texts_to_hash(load, masks, "old").values())
    rows = f"SELECT DISTINCT clear FROM {hiveql.table_name(target)} old"
    rows += f" LATERAL VIEW explode(array({texts})) texts AS clear"
    return f"SELECT row_number() OVER (ORDER BY clear) AS place, clear FROM ({rows} WHERE clear IS NOT NULL) found"


def masked_rows(target: Target, load: Load, masks: Rules, hashes: str) -> str:
    """`hashes` is a SELECT of `clear` and `hashed`."""
    texts = _texts_to_hash(load, masks, "old")
    aliases = {path: f"hashes_{number}" for number, path in enumerate(texts)}

    def masked(column: Column, value: str, path: str) -> str:
        if path in aliases:
            return f"{aliases[path]}.hashed"
        if path in masks:
            return f"if(rand() < 0, {value}, NULL)"  # Hive cannot cast a NULL to an array or a struct
        if not any(inner.startswith(f"{path}.") for inner in masks):
            return value
        fields = ((one, f"{value}.{hiveql.quote(one.name)}") for one in column.fields)
        parts = (f"'{one.name}', {masked(one, inner, f'{path}.{one.source.name.lower()}')}" for one, inner in fields)
        return f"if({value} IS NULL, NULL, named_struct({', '.join(parts)}))"

    values = {c.name: masked(c, f"old.{hiveql.quote(c.name)}", c.source.name.lower()) for c in columns_of(load)}
    names = [column.name for column in (*load.definition.columns, *load.definition.keys)]
    items = (f"{values.get(name, f'old.{hiveql.quote(name)}')} AS {hiveql.quote(name)}" for name in names)
    joins = (f" LEFT JOIN ({hashes}) {aliases[path]} ON {text} = {aliases[path]}.clear" for path, text in texts.items())
    return f"SELECT * FROM (SELECT {', '.join(items)} FROM {hiveql.table_name(target)} old{''.join(joins)}) masked"


def _texts_to_hash(load: Load, masks: Rules, table: str) -> dict[str, str]:
    def texts() -> Iterator[tuple[str, str]]:
        for path in (path for path, rule in masks.items() if rule == HASH):
            found = expression_for(load, path, table)
            assert found
            yield path, f"CAST({found[0]} AS STRING)"

    return dict(texts())


def _recounted(load: Load, partitions: Sequence[Partition]) -> dict[str, Unit]:
    counts = Counter[str]()
    for partition in partitions:
        counts[partition.unit or next(iter(load.units), "")] += partition.rows
    feeds = {partition.unit for partition in load.partitions}
    settled = [key for key in load.units if key in feeds or len(load.units) == 1]
    units = load.units | {key: replace(load.units[key], rows=counts[key]) for key in settled}
    return {key: unit for key, unit in units.items() if unit.rows != 0 or not unit.retained}
