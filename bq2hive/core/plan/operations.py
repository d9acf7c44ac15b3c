"""What is done to Hive, step by step: statements, and checks between them.

The preview prints these values and a run hands the same ones to `apply`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from bq2hive.core.model.definition import VIEW, Definition
from bq2hive.core.model.names import Target
from bq2hive.core.model.types import Column
from bq2hive.core.sql import hiveql
from bq2hive.core.sql.digest import Digest
from bq2hive.core.sql.readback import Sample
from bq2hive.core.stored.ledger import without_ledger
from bq2hive.core.values.partitions import Values

Digests = Mapping[Values, Digest]


@dataclass(frozen=True)
class Statement:
    sql: str
    starts_a_job: bool = False


@dataclass(frozen=True)
class UsersStatement(Statement):
    """One of `hive.after_publish`."""

    starts_a_job: bool = True


@dataclass(frozen=True, kw_only=True)
class DropOldTable(Statement):
    """Before Hive 4, partitions' column statistics stay under a renamed table's first name, and block its DROP.

    The published table then stands aside for a moment, so that the old one can be dropped under that name.
    One that Hive will not drop at all, as when a materialised view uses it, is kept under a name of its own.
    """

    target: Target
    take_its_name_back: tuple[str, str]
    drop_under_its_name: str
    give_up: str
    put_back: str


@dataclass(frozen=True)
class CarryGrants:
    """Grants in the metastore follow a table through a rename. Ranger's follow the name, and need nothing."""

    old: Target
    new: Target


@dataclass(frozen=True)
class CheckPartitions:
    table: Target
    definition: Definition
    wanted: Collection[Values]


@dataclass(frozen=True)
class CheckComments:
    """A MySQL metastore turns each letter outside Latin-1 into `?`."""

    table: Target
    definition: Definition


@dataclass(frozen=True)
class CheckSamples:
    table: Target
    definition: Definition
    samples: tuple[Sample, ...]


@dataclass(frozen=True)
class CheckDigests:
    """`expected` may be a SELECT. A table that `has_others` has more partitions than that, which are not looked at.

    `published` says that readers already see the rows.
    """

    table: Target
    definition: Definition
    columns: tuple[Column, ...]
    expected: Digests | str
    has_others: bool = False
    published: bool = False


@dataclass(frozen=True)
class CheckHasRows:
    table: Target


Operation = Statement | CarryGrants | CheckPartitions | CheckComments | CheckSamples | CheckDigests | CheckHasRows


def statements(texts: Iterable[str]) -> list[Operation]:
    return [Statement(sql) for sql in texts]


def drop_working_tables(target: Target, purposes: Collection[str]) -> list[Operation]:
    # A table that is laid over another's files has the longer name, and goes first.
    ordered = sorted(purposes, reverse=True)
    return statements(
        (hiveql.drop_view if name == VIEW else hiveql.drop_table)(target.working(name)) for name in ordered
    )


def shown(operations: Iterable[Operation]) -> list[str]:
    return [without_ledger(operation.sql) for operation in operations if isinstance(operation, Statement)]
