"""Takes the digests of a read inside BigQuery, where its types allow that and a download would cost more."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed, Refused, Transient
from bq2hive.core.model import drift
from bq2hive.core.model.schema import SHARD_DATE
from bq2hive.core.model.types import Column
from bq2hive.core.plan.costs import query_is_cheaper
from bq2hive.core.plan.layout import Layout
from bq2hive.core.plan.units import Read
from bq2hive.core.sql import googlesql
from bq2hive.core.sql.digest import Digest
from bq2hive.core.sql.source_digest import can_digest, source_digests, stands_for_partition
from bq2hive.core.values import partitions
from bq2hive.core.values.partitions import Values
from bq2hive.core.values.shaping import arrow_type
from bq2hive.systems.bigquery import BigQuery

log = logging.getLogger(__name__)
# BigQuery takes a statement of up to a megabyte.
_LONGEST_QUERY = 900_000


@dataclass(frozen=True)
class DigestQuery:
    """`compared` are those of the layout's columns that the digests cover."""

    read: Read
    layout: Layout
    compared: tuple[Column, ...]

    @property
    def is_possible(self) -> bool:
        readable = not self.layout.masks and can_digest([*self._columns, *self._key_columns])
        return readable and len(self.sql(None)) <= _LONGEST_QUERY

    def is_worthwhile(self, site: Site) -> bool:
        size = self.read.bytes
        return size <= site.bigquery.max_bytes_billed and query_is_cheaper(size, site.prices) and self.is_possible

    def sql(self, snapshot_ms: int | None) -> str:
        keys = [
            f"DATE '{self.read.shard_date:%Y-%m-%d}'"
            if column.source.name == SHARD_DATE
            else stands_for_partition(key, column.source)
            for key, column in zip(self.layout.keys, self._key_columns, strict=True)
        ]
        rows = googlesql.rows_of(self.read.table, self.read.condition, snapshot_ms)
        return source_digests(rows, self.read.fields, self._columns, keys)

    def run(self, bigquery: BigQuery, snapshot_ms: int | None) -> dict[Values, Digest]:
        table, doing = self.read.table, f"Taking the digests of {self.read.table.name}"

        def ask(pinned_ms: int | None) -> list[tuple[object, ...]]:
            bigquery.require_affordable(sql := self.sql(pinned_ms), table, doing)
            return bigquery.query(sql, table, doing)

        return self.by_partition(bigquery.at_snapshot(table, snapshot_ms, ask))

    def run_unless_refused(self, bigquery: BigQuery, snapshot_ms: int | None) -> dict[Values, Digest] | None:
        try:
            return self.run(bigquery, snapshot_ms)
        except (Failed, Refused) as error:
            if isinstance(error, Transient) or error.reason not in ("google_rejected", "query_too_costly"):
                raise
            log.info("%s is downloaded instead. %s", self.read.table.name, error.cause)
            return None

    def by_partition(self, answer: Sequence[Sequence[object]]) -> dict[Values, Digest]:
        """The keys are derived from the answer's values as they are from rows."""
        keys, answer = self.layout.keys, [row for row in answer if row[-3]]
        derived = [
            partitions.derive(key, pa.array([row[place] for row in answer], arrow_type(column)))[0]
            for place, (key, column) in enumerate(zip(keys, self._key_columns, strict=True))
        ]
        sums = pa.table({name: [row[place - 3] for row in answer] for place, name in enumerate(Digest._fields)})
        return {
            values: Digest(*(sum(column.to_pylist()) for column in part.columns))
            for values, part in (partitions.split(sums, keys, derived) if answer else ())
        }

    @cached_property
    def _columns(self) -> tuple[Column, ...]:
        return drift.as_in_shard(self.compared, self.read.table.fields)

    @cached_property
    def _key_columns(self) -> tuple[Column, ...]:
        by_name = {column.name: column for column in (*self.layout.columns, *self.layout.inputs)}
        return drift.as_in_shard([by_name[key.source] for key in self.layout.keys], self.read.table.fields)
