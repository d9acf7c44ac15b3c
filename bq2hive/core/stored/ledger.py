"""The ledger: what is published in a table, kept in that table's own properties.

This is a stored format. A change to a name or a default here needs a new VERSION and a migration.
"""

from __future__ import annotations

import base64
import getpass
import json
import lzma
import re
import secrets
import socket
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from bq2hive.core.errors import Refused
from bq2hive.core.model.definition import Definition
from bq2hive.core.model.names import Target, short_hash
from bq2hive.core.model.schema import Field, Partitioning
from bq2hive.core.sql.digest import Digest
from bq2hive.core.stored import migrations
from bq2hive.core.stored.json_records import from_json, to_json
from bq2hive.core.values.encodings import ENCODINGS
from bq2hive.core.values.hazards import Hazard
from bq2hive.core.values.partitions import Key, Values

VERSION = 2
HEADER = "bq2hive.ledger"
_CHUNK = 3900
# Spark hides any property whose value happens to spell url, secret, token or password, so these vowels are swapped out.
_HIDE_WORDS, _RESTORE = str.maketrans("uUeEoO", "-_.~!*"), str.maketrans("-_.~!*", "uUeEoO")
# Setting up the preset's own dictionary takes far longer than packing most ledgers.
_PACKING = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 1 << 16, "mf": lzma.MF_HC3}]


@dataclass(frozen=True)
class Unit:
    """A partition, a shard or a whole table of the source, as it was read.

    `rows` is None if they were never counted. With no fingerprint, the next run reads it again. A `retained` unit has
    gone from BigQuery and stays in Hive.
    """

    rows: int | None
    fingerprint: str | None = None
    snapshot_ms: int | None = None
    retained: bool = False
    reader: str = "arrow"


@dataclass(frozen=True)
class Partition:
    """A folder of files. `unit` is the unit that feeds it, where only one does.

    `files` and `digest` tell later whether someone has written to it. `files` is the signature of the files that
    bq2hive wrote, and `digest` is that of the rows that Hive wrote. `has_their_rows` remembers that someone had, from
    before Hive wrote the partition again.
    """

    values: Values
    location: str
    rows: int
    unit: str | None = None
    files: str | None = None
    digest: Digest | None = None
    has_their_rows: bool = False


@dataclass(frozen=True)
class Verdict:
    """What `verify` last found, and when, in Unix seconds."""

    status: Literal["verified", "differs"]
    time: float
    message: str = ""
    check: str = "verify"
    """The name of the check that passed, which says how much it covered."""


@dataclass(frozen=True)
class RunRecord:
    """The evidence of the run that made a load. Times are in Unix seconds."""

    by: str
    checks: dict[str, float]
    stages: dict[str, tuple[float, float]]
    rows_read: int | None
    bytes_copied: int
    accepted_policies: tuple[str, ...] = ()


@dataclass(frozen=True)
class Erasure:
    """`values` and `rows` are counts."""

    time: float
    by: str
    column: str
    values: int
    rows: int


@dataclass(frozen=True)
class Finish:
    """Until it is `complete`, only `finish` may go on with the table."""

    time: float
    by: str
    complete: bool = False


@dataclass(frozen=True)
class ViewRecord:
    """`reads` are the targets behind it, and `inputs_mark` stands for their columns. `withheld` is by its own entry."""

    sql: str
    reads: tuple[str, ...]
    inputs_mark: str
    withheld: tuple[str, ...] = ()
    not_proved: str = ""
    """Why not. It is empty for a view that is proved."""


@dataclass(frozen=True)
class Load:
    """The whole table after one load, including the partitions that the load did not touch."""

    id: str
    root: str
    definition: Definition
    encoding: str
    fields: tuple[Field, ...] = ()
    """The source's schema, with the fields that have since been removed."""
    source_paths: tuple[str, ...] | None = None
    """The paths that the source had at this load, in its own order. Version 1 did not record them."""
    hive_columns: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The name and type in Hive of each path that is there."""
    partitioning: Partitioning | None = None
    keys: tuple[Key, ...] = ()
    keys_with_column: tuple[str, ...] = ()
    """The keys whose column stays in the table beside them."""
    where: str = ""
    sort_by: tuple[str, ...] = ()
    masks: dict[str, str] = field(default_factory=dict)
    mask_key: str = ""
    """The fingerprint of the key of its hashes."""
    mode: str = "overwrite"
    has_history: bool = False
    """Rows were appended or merged since the last full load."""
    hazards: tuple[Hazard, ...] = ()
    odd_times: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each unusual kind of date or time, the paths that hold it."""
    units: dict[str, Unit] = field(default_factory=dict)
    partitions: tuple[Partition, ...] = ()
    fingerprint: str | None = None
    snapshot_ms: int | None = None
    watermark: tuple[str, int] | None = None
    lookback: str = ""
    digest: Digest | None = None
    """That of all the source's rows, where a full load took it."""
    view_sql: str = ""
    traits: dict[str, str] = field(default_factory=dict)
    verdict: Verdict | None = None
    run: RunRecord | None = None
    view: ViewRecord | None = None
    """Only a view in Hive has one. It has no encoding, units or partitions."""

    @property
    def rows(self) -> int:
        return sum(partition.rows for partition in self.partitions)

    @property
    def row_counts(self) -> dict[Values, int]:
        return {partition.values: partition.rows for partition in self.partitions}

    def rows_in(self, partitions: Collection[Values]) -> int:
        return sum(partition.rows for partition in self.partitions if partition.values in partitions)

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
    """`pending` is a checked load whose partitions are being switched. `paused` is set by a rollback.

    While `purge_due` names loads, earlier loads still hold what must go.
    """

    source: str
    target: str
    current: Load
    previous: Load | None = None
    pending: Load | None = None
    paused: bool = False
    after_publish_due: bool = False
    purge_due: tuple[str, ...] = ()
    erasures: tuple[Erasure, ...] = ()
    finished: Finish | None = None

    def with_purge_due(self) -> Ledger:
        places = " ".join(place for load in self.loads for place in load.locations.values())
        known = {*self.purge_due, *(load.id for load in self.loads), *re.findall(ID_PATTERN, places)}
        return replace(self, purge_due=tuple(sorted(known)))

    @property
    def loads(self) -> list[Load]:
        return [load for load in (self.current, self.previous, self.pending) if load]

    def to_properties(self) -> dict[str, str]:
        packed = lzma.compress(to_json(self, exclude_defaults=True), filters=_PACKING)
        chunks = in_chunks(HEADER, base64.b64encode(packed).decode().translate(_HIDE_WORDS))
        for_people = {"bq2hive.source": self.source, "bq2hive.load": self.current.id}
        if any(load.traits for load in self.loads):
            for_people["bq2hive.bigquery"] = _as_one_property(self.current.traits)
        if self.current.view_sql and not self.current.view:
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
            record = lzma.decompress(base64.b64decode(text.translate(_RESTORE)))
            if int(version) == 1:
                record = json.dumps(migrations.ledger_from_version_1(json.loads(record))).encode()
            return from_json(Ledger, record)
        except (KeyError, TypeError, ValueError, lzma.LZMAError):
            remedy = "Restore its bq2hive.ledger properties, or drop the table (its files stay) and run again."
            raise Refused(f"The ledger of {target} is damaged.", remedy, "damaged_ledger") from None


def stale_chunks(properties: Mapping[str, str]) -> list[str]:
    """Those of an earlier and longer ledger."""
    count = int(properties[HEADER].partition(":")[2])
    return [key for key in properties if (found := re.fullmatch(rf"{HEADER}\.(\d+)", key)) and int(found[1]) >= count]


def _as_one_property(texts: Mapping[str, str]) -> str:
    """As JSON. The ledger has in full whatever is cut here."""
    longest = _CHUNK
    while len(text := json.dumps({name: value[:longest] for name, value in texts.items()})) > _CHUNK:
        longest //= 2
    return text


def without_ledger(statement: str) -> str:
    """A statement as it is shown to people."""
    return re.sub(rf",\n  '{re.escape(HEADER)}\.\d+'='[^']*'", "", statement)


def in_chunks(key: str, text: str, size: int = _CHUNK) -> dict[str, str]:
    """Some metastores stop a property at 4,000 bytes."""
    return {f"{key}.{start // size}": text[start : start + size] for start in range(0, len(text), size)}


def this_user() -> str:
    return f"{getpass.getuser()}@{socket.gethostname()}"


def new_id() -> str:
    """Names a wave or a run. It sorts by time and is never used twice."""
    return f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"


def new_load_id(metastore_mark: str) -> str:
    """Two metastores may share a warehouse, so a load's name says which of them it was made for."""
    return f"{new_id()}-{metastore_mark}"


ID_PATTERN = r"\d{8}T\d{6}-[0-9a-f]{8}(?:-[0-9a-f]{8})?"


def files_signature(files: Iterable[tuple[str, int]]) -> str:
    """Of the names and sizes of the files in one folder."""
    return short_hash(";".join(f"{name}:{size}" for name, size in sorted(files)), 10)


def load_folder(target: Target, load_id: str) -> str:
    """Relative to the warehouse, and to a wave's folder in staging."""
    return f"{target.database}/{target.table}/loads/{load_id}"
