"""Which rows an erasure is about. Servers log their SQL, so it holds only salted hashes of the values."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from datetime import date

import pyarrow as pa

from bq2hive.core.errors import Refused
from bq2hive.core.model.schema import Field, paths_of, walk
from bq2hive.core.plan.rework import expression_for, has_its_text_in_hive
from bq2hive.core.sql import googlesql
from bq2hive.core.stored.ledger import Ledger, Load
from bq2hive.core.values import masking

_SPELLINGS: dict[str, Callable[[str], str]] = {
    "STRING": str,
    "INT64": lambda text: str(int(text)),
    "DATE": lambda text: date.fromisoformat(text).isoformat(),
}


@dataclass(frozen=True)
class Wanted:
    """`values` are by their line in the file."""

    path: str
    values: Mapping[int, str] = field(repr=False)
    salt: str = field(repr=False)

    def concerns(self, ledger: Ledger) -> bool:
        return any(self.path in paths_of(load.fields) for load in ledger.loads)

    def in_hive(self, load: Load, key: bytes | None) -> tuple[str, dict[str, list[int]]]:
        """An expression over the table's rows, and those of its values that mark a row, each with its lines."""
        found, rule = expression_for(load, self.path), masking.rule_for(load.masks, self.path)
        if not found or rule == masking.NULLIFY:
            cause = (
                f"Its rows cannot be found by {self.path}, which is excluded, nullified, or inside an array or a text."
            )
            raise Refused(cause, "Erase them by another column.", "bad_option")
        expression, column = found
        if not has_its_text_in_hive(column):
            cause = f"{self.path} is {column.source.type} in BigQuery and {column.hive_type()} in Hive."
            raise Refused(cause, "Erase by a STRING, INT64 or DATE column.", "bad_option")
        texts = self._spelt(column.source)
        if rule == masking.HASH:
            assert key
            texts = dict(zip(texts, masking.hashes(pa.array(list(texts.values())), key).to_pylist(), strict=True))
        return f"sha2(concat('{self.salt}', CAST({expression} AS STRING)), 256)", self._salted(texts)

    def in_bigquery(self, fields: tuple[Field, ...]) -> str | None:
        """A condition, if the table has the column."""
        source = next((one for path, one in walk(fields) if path.lower() == self.path), None)
        if source is None:
            return None
        value = ".".join(map(googlesql.quote, self.path.split(".")))
        return is_among(
            f"TO_HEX(SHA256(CONCAT('{self.salt}', CAST({value} AS STRING))))", self._salted(self._spelt(source))
        )

    def _spelt(self, source: Field) -> dict[int, str]:
        texts = {}
        for line, value in self.values.items():
            try:
                texts[line] = _SPELLINGS.get(source.type, str)(value)
            except ValueError:
                cause = f"Line {line} of the file of values is no {source.type}, which {self.path} is."
                example = "2024-01-31" if source.type == "DATE" else "42"
                raise Refused(cause, f"Write it like {example}, or remove that line.", "bad_file") from None
        return texts

    def _salted(self, texts: Mapping[int, str]) -> dict[str, list[int]]:
        lines: dict[str, list[int]] = {}
        for line, text in texts.items():
            lines.setdefault(hashlib.sha256((self.salt + text).encode()).hexdigest(), []).append(line)
        return lines


def is_among(expression: str, hashes: Collection[str]) -> str:
    return f"{expression} IN ({', '.join(map(repr, hashes))})"
