"""Replaces columns and fields by keyed hashes or by NULL, before anything else looks at the rows."""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from bq2hive.core.model.schema import Field
from bq2hive.core.values.arrays import elements_of, is_collection, with_elements, with_fields
from bq2hive.core.values.shaping import single_array
from bq2hive.core.values.textforms import from_raw_bytes, to_json, to_text

HASH, NULLIFY = "hash", "nullify"
Rules = Mapping[str, str]
"""By lower-case dotted path."""


def rule_for(rules: Rules, path: str) -> str | None:
    """That of the path, or of a struct around it."""
    parts = path.lower().split(".")
    outermost_first = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
    return next((rules[one] for one in outermost_first if one in rules), None)


def masked_fields(fields: Sequence[Field], rules: Rules, parent: str = "") -> tuple[Field, ...]:
    """The schema of masked rows, in which whatever is hashed is a STRING."""

    def masked(one: Field, path: str) -> Field:
        if rules.get(path) == HASH:
            return Field(one.name, "STRING", one.repeated, description=one.description)
        return replace(one, fields=masked_fields(one.fields, rules, f"{path}."))

    return tuple(masked(one, parent + one.name.lower()) for one in fields) if rules else tuple(fields)


def fingerprint(key: bytes) -> str:
    """Tells two keys apart, and says no more of a key than any hash made with it."""
    return hmac.digest(key, b"\xffbq2hive", "sha256").hex()[:16]


def hashes(messages: pa.Array, key: bytes) -> pa.Array:
    """HMAC-SHA256 of each distinct text or bytes. Preparing the key once halves the time that `hmac` takes."""
    padded = (hashlib.sha256(key).digest() if len(key) > 64 else key).ljust(64, b"\0")
    new_inner, new_outer = (hashlib.sha256(bytes(byte ^ pad for byte in padded)).copy for pad in (0x36, 0x5C))

    def digest(message: bytes) -> bytes:
        inner, outer = new_inner(), new_outer()
        inner.update(message)
        outer.update(inner.digest())
        return outer.digest()

    distinct = messages.cast(pa.binary()).dictionary_encode()
    digits = b"".join(map(digest, distinct.dictionary.to_numpy(zero_copy_only=False))).hex().encode()
    return from_raw_bytes(np.arange(len(distinct.dictionary) + 1) * 64, digits).take(distinct.indices)


@dataclass(frozen=True)
class Masking:
    rules: Rules
    key: bytes = field(repr=False)

    def apply(self, rows: pa.Table, fields: Sequence[Field]) -> pa.Table:
        """`fields` describe the rows as they were read."""
        arrays = self._of_fields(rows.column_names, list(map(single_array, rows.columns)), fields, "")
        return pa.Table.from_arrays(arrays, rows.column_names)

    def _of_fields(
        self, names: Sequence[str], arrays: Sequence[pa.Array], fields: Sequence[Field], parent: str
    ) -> list[pa.Array]:
        by_name, masked = {one.name.lower(): one for one in fields}, []
        for name, values in zip(map(str.lower, names), arrays, strict=True):
            is_concerned = any(f"{path}.".startswith(f"{parent}{name}.") for path in self.rules)
            masked.append(self._masked(values, by_name[name], parent + name) if is_concerned else values)
        return masked

    def _masked(self, values: pa.Array, source: Field, path: str) -> pa.Array:
        values, rule = values.storage if isinstance(values, pa.ExtensionArray) else values, self.rules.get(path)
        if rule == NULLIFY:
            return pa.nulls(len(values), values.type)
        if is_collection(values.type):
            return with_elements(values, self._masked(elements_of(values), source, path))
        if rule == HASH and source.type == "BYTES":
            return hashes(values, self.key)
        if rule == HASH:
            return hashes((to_json if source.type == "STRUCT" else to_text)(values, source), self.key)
        if not pa.types.is_struct(values.type):
            return values  # a shard in which it is not a struct yet
        names = values.type.names
        return with_fields(values, self._of_fields(names, values.flatten(), source.fields, f"{path}."), names)
