"""Hive partition keys: how they are derived from rows, and what their folders are called."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bq2hive.core.errors import Refused
from bq2hive.core.model.names import short_hash
from bq2hive.core.values.arrays import numbers
from bq2hive.core.values.hazards import CALENDAR_GAP_DAYS, DAY_MICROS

DEFAULT_PARTITION = "__HIVE_DEFAULT_PARTITION__"
MAX_PARTITIONS = 100_000
TIME_UNITS = {"hour": "h", "day": "D", "month": "M", "year": "Y"}
# Hive and Spark read backslashes in a partition spec differently, and both expand ${...}. MySQL metastores hold
# only Latin-1. 80 characters stay within every length limit even when each is escaped.
_AWKWARD_CHARACTER = r'[^ -~\xa1-\xff]|["\\$]'
_LONGEST_VALUE = 80

Values = tuple[str | None, ...]
"""One partition's key values as text. An unpartitioned table has the single partition ()."""


@dataclass(frozen=True)
class Key:
    """`rule` is `column` (the column itself), `value` (its text), `range`, or a unit of time.

    `source` is the Hive name of the column that it comes from.
    """

    name: str
    type: str
    source: str
    rule: str
    start: int = 0
    end: int = 0
    interval: int = 1

    @property
    def has_a_spare_column(self) -> bool:
        """Files that bq2hive writes hold a string key too, after the table's columns. Those of Hive do not."""
        return self.rule == "column" and self.type == "string"


def derive(key: Key, source: pa.Array) -> tuple[pa.Array, bool]:
    """The key for each row, and whether the key tells every value of the source apart."""
    if key.rule == "range":
        inside = pc.and_(pc.greater_equal(source, key.start), pc.less(source, key.end))
        offsets = pc.subtract(pc.if_else(inside, source, None), key.start).view(pa.uint64())
        step = pa.scalar(key.interval, pa.uint64())
        return pc.add(pc.multiply(pc.divide(offsets, step), step).view(pa.int64()), key.start), False
    if key.rule in TIME_UNITS or pa.types.is_date(source.type):
        micros = numbers(source).astype(np.int64) * (DAY_MICROS if pa.types.is_date(source.type) else 1)
        unit = TIME_UNITS.get(key.rule, "D")
        periods = micros.view("datetime64[us]").astype(f"datetime64[{unit}]").view(np.int64)
        # Hive 2.3 would turn a day that its calendar lacks into another one, so no derived key is such a day.
        lacking = (periods >= CALENDAR_GAP_DAYS.start) & (periods < CALENDAR_GAP_DAYS.stop) & (key.rule == "day")
        return pa.array(periods, mask=np.asarray(source.is_null()) | lacking), True
    if not pa.types.is_string(source.type):
        return source, True
    encoded = source.dictionary_encode()
    plain = pc.replace_substring_regex(encoded.dictionary, _AWKWARD_CHARACTER, "_")
    plain = pc.utf8_slice_codeunits(pc.replace_substring(plain, DEFAULT_PARTITION, "_"), 0, _LONGEST_VALUE)
    plain = pc.if_else(pc.equal(pc.utf8_trim_whitespace(plain), ""), None, pc.utf8_trim_whitespace(plain))
    # Apache Hive shows the name of the default partition, not NULL, for a string key.
    return plain.take(encoded.indices), not source.null_count and plain.equals(encoded.dictionary)


def split(rows: pa.Table, keys: Sequence[Key], derived: Sequence[pa.Array]) -> Iterator[tuple[Values, pa.Table]]:
    """The rows of each partition, in their order."""
    if not keys:
        yield (), rows
        return
    codes = np.zeros(len(rows), np.int64)
    for array in derived:
        encoded = array.dictionary_encode(null_encoding="encode")
        combined = pa.array(codes * len(encoded.dictionary) + np.asarray(encoded.indices))
        codes = np.asarray(combined.dictionary_encode().indices).astype(np.int64)
    sizes = np.bincount(codes)
    if len(sizes) > MAX_PARTITIONS:
        raise too_many_partitions()
    starts = first_rows = np.cumsum(sizes) - sizes
    if (np.diff(codes) < 0).any():
        order = pc.sort_indices(pa.array(codes))
        rows, first_rows = rows.take(order), np.asarray(order)[starts]
    texts = [_texts(key, array.take(first_rows)) for key, array in zip(keys, derived, strict=True)]
    for start, size, *values in zip(starts.tolist(), sizes.tolist(), *texts, strict=True):
        yield tuple(values), rows.slice(start, size)


def _texts(key: Key, derived: pa.Array) -> list[str | None]:
    if key.rule not in TIME_UNITS and key.type != "date":
        return list(derived.cast(pa.string()).to_pylist())
    periods = np.asarray(derived.fill_null(0)).view(f"datetime64[{TIME_UNITS.get(key.rule, 'D')}]")
    texts = (str(period).replace("T", "-") for period in periods)
    return [
        (text.lstrip("0") if key.rule == "year" else text) if valid else None
        for text, valid in zip(texts, derived.is_valid().to_pylist(), strict=True)
    ]


def folder_name(names: Sequence[str], values: Values) -> str:
    """`key=value/...`, in characters that no shell, glob or URI treats specially, and never hidden from Hive."""
    parts = []
    for name, value in zip(names, values, strict=True):
        plain = DEFAULT_PARTITION if value is None else re.sub(r"[^A-Za-z0-9_.-]", "_", value)
        suffix = "" if value in (None, plain) else f"-{short_hash(str(value), 12)}"
        parts.append(f"{name.lstrip('_') or 'key'}={plain}{suffix}")
    return "/".join(parts)


def parse_name(name: str) -> dict[str, str | None]:
    """A partition as SHOW PARTITIONS prints it, which is also the folder that Hive gives it."""
    pairs = (part.partition("=") for part in name.split("/"))
    return {unquote(key).lower(): None if value == DEFAULT_PARTITION else unquote(value) for key, _, value in pairs}


def describe(names: Sequence[str], values: Values) -> str:
    return "/".join(f"{name}={'NULL' if value is None else value}" for name, value in zip(names, values, strict=True))


def sort_key(values: Values) -> tuple[tuple[bool, str], ...]:
    return tuple((value is None, value or "") for value in values)


def too_many_partitions() -> Refused:
    cause = f"The table would have more than {MAX_PARTITIONS:,} partitions."
    return Refused(cause, "Choose a coarser `partition_by`.", "too_many_partitions")
