"""`discover`: a commented manifest of what some datasets hold."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from bq2hive.core.config.site import Site
from bq2hive.core.errors import UsageError
from bq2hive.core.model.schema import PARTITION_TIME, SourceTable, TableName, walk
from bq2hive.core.sizes import counted, size_text
from bq2hive.steps.survey.select import UNFINISHED_DAY, shard_of
from bq2hive.systems.connections import Connections

_HEADER = """\
# A bq2hive manifest. Delete what should stay behind, then: bq2hive plan THIS_FILE
# To set options, write an entry as {source: NAME, format: orc, exclude: [COLUMN]}; see docs/manifest.md.
defaults:
  views: auto                                # a Hive view where that can be made, or else a copy of its rows
tables:"""


def discover(site: Site, datasets: Sequence[str]) -> str:
    """With no `datasets`, every one of the project."""
    bigquery, lines = Connections(site).bigquery, [_HEADER]
    datasets = datasets or sorted(
        set(bigquery.list_datasets(site.bigquery.project)) - {site.bigquery.temp_dataset or ""}
    )
    for written in dict.fromkeys(datasets):
        found = re.fullmatch(r"(?:([\w.:-]+)[.:])?(\w+)", written)
        if not found:
            raise UsageError(f"`{written}` is not of the form dataset or project.dataset.")
        project, dataset = found[1] or site.bigquery.project, found[2]
        names = [TableName(project, dataset, table) for table in sorted(bigquery.list_tables(project, dataset))]
        with ThreadPoolExecutor(24) as pool:
            tables = list(pool.map(bigquery.table, names))
        lines += [f"  # {written}: {counted(len(tables), 'table')}, {size_text(sum(table.bytes for table in tables))}"]
        lines += _entries(written, tables)
    return "\n".join([*lines, ""])


def _entries(dataset: str, tables: Sequence[SourceTable]) -> Iterator[str]:
    families = defaultdict(list)
    for table in tables:
        shard = shard_of(table.name.table)
        families[f"{shard[0]}*" if shard else table.name.table].append(table)
    for name, members in families.items():
        source = f"{dataset}.{name}"
        entry = source if re.fullmatch(r"[\w.*-]+", source, re.ASCII) else json.dumps(source, ensure_ascii=False)
        remarks = list(_remarks(members, name.endswith("*")))
        if name.endswith("*") and UNFINISHED_DAY.search(name[:-1]):
            entry, remarks = f"{{source: {entry}, skip: true}}", [*remarks, "days that are not final yet"]
        yield f"  - {entry:<40} # {'; '.join(remarks)}"


def _remarks(members: Sequence[SourceTable], sharded: bool) -> Iterator[str]:
    table = members[-1]
    if not table.stored:
        yield table.kind.replace("_", " ") + ("" if table.view_sql else ": copied by a billed query on every run")
        return
    yield f"{counted(sum(member.rows for member in members), 'row')}, {size_text(sum(m.bytes for m in members))}"
    if sharded:
        yield f"{counted(len(members), 'shard')} from {members[0].name.table[-8:]} to {table.name.table[-8:]}, folded"
    elif by := table.partitioning:
        column = "ingestion time" if by.column == PARTITION_TIME else " ".join(by.column.split())
        yield f"partitioned on {column}, by {by.unit}"
    if table.kind == "SNAPSHOT":
        yield "SNAPSHOT"
    if table.streaming:
        yield "has a streaming buffer"
    if any(field.policy_tags for _, field in walk(table.fields)):
        yield "has policy tags"
