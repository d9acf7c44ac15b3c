"""The ledger: what is published in a table, kept in that table's own properties.

This is a stored format. A change to a name or a default here needs a new VERSION and a migration.
"""

from __future__ import annotations

import base64
import lzma
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from bq2hive.core.digest import Digest
from bq2hive.core.encodings import ENCODINGS
from bq2hive.core.errors import Refused
from bq2hive.core.hazards import Hazard
from bq2hive.core.json_records import from_json, to_json
from bq2hive.core.layout import Definition
from bq2hive.core.names import Target
from bq2hive.core.partitions import Key, Values
from bq2hive.core.schema import Field, Partitioning

VERSION = 1
HEADER = "bq2hive.ledger"
_CHUNK = 3900
# Spark hides any property whose value happens to spell url, secret, token or password, so these vowels are swapped out.
_HIDE_WORDS, _RESTORE = str.maketrans("uUeEoO", "-_.~!*"), str.maketrans("-_.~!*", "uUeEoO")
_PACKING = [{"id": lzma.FILTER_LZMA2, "preset": 1}]


@dataclass(frozen=True)
class Unit:
    """A partition, a shard or a whole table as it was read. With no fingerprint, the next run reads it again."""

    rows: int
    fingerprint: str | None = None
    snapshot_ms: int | None = None
    kept: bool = False
    reader: str = "arrow"


@dataclass(frozen=True)
class Partition:
    """A folder of files. `unit` is the unit that feeds it, where only one does."""

    values: Values
    location: str
    rows: int
    unit: str | None = None


@dataclass(frozen=True)
class Load:
    """The whole table after one load, including the partitions that the load did not touch.

    `fields` is the source's schema, with the fields that have since been removed. `moved` maps each path that is in
    Hive to its name and type there. `has_history` says that rows were appended or merged since the last full load.
    `digest` is that of all the source's rows, where a full load took it. `lookback` is None if it is not known.
    """

    id: str
    root: str
    definition: Definition
    encoding: str
    fields: tuple[Field, ...] = ()
    moved: dict[str, tuple[str, str]] = field(default_factory=dict)
    partitioning: Partitioning | None = None
    keys: tuple[Key, ...] = ()
    kept_keys: tuple[str, ...] = ()
    where: str = ""
    mode: str = "overwrite"
    has_history: bool = False
    hazards: tuple[Hazard, ...] = ()
    units: dict[str, Unit] = field(default_factory=dict)
    partitions: tuple[Partition, ...] = ()
    fingerprint: str | None = None
    snapshot_ms: int | None = None
    watermark: tuple[str, int] | None = None
    digest: Digest | None = None
    view_sql: str = ""
    lookback: str | None = None

    @property
    def rows(self) -> int:
        return sum(partition.rows for partition in self.partitions)

    @property
    def written_by_hive(self) -> bool:
        return ENCODINGS[self.encoding].by_hive

    @property
    def location(self) -> str:
        """A partitioned table points at an empty folder, so that MSCK finds nothing to revive."""
        return f"{self.root}/anchor" if self.definition.keys else self.partitions[0].location

    @property
    def locations(self) -> dict[Values, str]:
        return {partition.values: partition.location for partition in self.partitions}


@dataclass(frozen=True)
class Ledger:
    """`pending` is a checked load whose partitions are being switched. `held` is set by a rollback."""

    source: str
    target: str
    current: Load
    previous: Load | None = None
    pending: Load | None = None
    held: bool = False

    @property
    def loads(self) -> list[Load]:
        return [load for load in (self.current, self.previous, self.pending) if load]

    def to_properties(self) -> dict[str, str]:
        packed = lzma.compress(to_json(self, exclude_defaults=True), filters=_PACKING)
        chunks = in_chunks(HEADER, base64.b64encode(packed).decode().translate(_HIDE_WORDS))
        for_people = {"bq2hive.source": self.source, "bq2hive.load": self.current.id}
        if self.current.view_sql:
            sql = in_chunks("bq2hive.view_sql", self.current.view_sql, _CHUNK // 4)
            for_people |= {"bq2hive.view_sql.parts": str(len(sql))} | sql
        return for_people | {HEADER: f"{VERSION}:{len(chunks)}"} | chunks

    @classmethod
    def from_properties(cls, target: Target, properties: Mapping[str, str]) -> Ledger | None:
        """None for a table that is not ours. That includes one that someone copied or renamed."""
        ledger = cls.decode(target, properties)
        return ledger if ledger and ledger.target == str(target) else None

    @staticmethod
    def decode(target: Target, properties: Mapping[str, str]) -> Ledger | None:
        if HEADER not in properties:
            return None
        version, _, count = properties[HEADER].partition(":")
        if version.isdigit() and int(version) > VERSION:
            raise Refused(f"A newer bq2hive wrote {target} (ledger version {version}).", "Upgrade.", "newer_ledger")
        try:
            text = "".join(properties[f"{HEADER}.{number}"] for number in range(int(count)))
            return from_json(Ledger, lzma.decompress(base64.b64decode(text.translate(_RESTORE))))
        except (KeyError, ValueError, lzma.LZMAError):
            remedy = "Restore its bq2hive.ledger properties, or drop the table (its files stay) and run again."
            raise Refused(f"The ledger of {target} is damaged.", remedy, "damaged_ledger") from None


def without_ledger(statement: str) -> str:
    """A statement as it is shown to people."""
    return re.sub(rf",\n  '{re.escape(HEADER)}\.\d+'='[^']*'", "", statement)


def in_chunks(key: str, text: str, size: int = _CHUNK) -> dict[str, str]:
    """Some metastores stop a property at 4,000 bytes."""
    return {f"{key}.{start // size}": text[start : start + size] for start in range(0, len(text), size)}


def new_id() -> str:
    """Names a load, a wave or a run. It sorts by time and is never used twice."""
    return f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"


ID_PATTERN = r"\d{8}T\d{6}-[0-9a-f]{8}"


def load_folder(target: Target, load_id: str) -> str:
    """Relative to the warehouse, and to a wave's folder in staging."""
    return f"{target.database}/{target.table}/loads/{load_id}"
