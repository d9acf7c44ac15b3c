"""A plan as files for a change board, and the check that a run does no more than those files say."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from bq2hive.commands.resources import CommandResources
from bq2hive.core.config.hive_url import address_in, without_secrets
from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import read_text
from bq2hive.core.errors import Refused, UsageError
from bq2hive.core.model.names import Target
from bq2hive.core.sizes import size_text
from bq2hive.core.sql import hiveql
from bq2hive.core.stored.outcome import Outcome, Result
from bq2hive.systems.copies import MOST_WITHOUT_A_JOB

VERSION = 1
_FILES = ("plan.json", "hive.sql", "copy.sh")
# What a listed fallback may change: the file format, and the tables through which Hive rewrites the files.
_FORMAT = re.compile(r"STORED AS (PARQUET|ORC)")
# An append names its partitions for the old rows and again for the new. Plans of 0.1.0 do so only once.
_NARROWED = re.compile(r"SELECT \* FROM \((SELECT .*?)\) fresh WHERE .*?\) incoming")
_LEDGER_SIZE = re.compile(r"'bq2hive\.ledger'='[\d:]+'|'bq2hive\.load'='[^']*'")
# Neither is in a plan of 0.1.0, and neither changes a row.
_TRAITS_AND_ORDER = re.compile(r",\n  'bq2hive\.bigquery'='(?:[^'\\]|\\.)*'|\n(DISTRIBUTE|SORT) BY .*")
_NOT_A_CHANGE = re.compile(r"CREATE DATABASE|ALTER TABLE \S+ SET TBLPROPERTIES \(\n  'bq2hive\.source'")
_REWRITE_STEP = re.compile(
    r"(CREATE EXTERNAL TABLE|ALTER TABLE|DROP TABLE IF EXISTS|INSERT OVERWRITE TABLE) \S+__bq2hive_(in|out)`"
)


def write_plan(folder: Path, result: Result, resources: CommandResources) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        record = {"version": VERSION, "site": _identity(resources.site)} | result.to_json()
        texts = (json.dumps(record, indent=1) + "\n", _sql(result), _copy_commands(result, resources))
        for name, text in zip(_FILES, texts, strict=True):
            (folder / name).write_text(text, "utf-8")
        for outcome in result.tables:
            for suffix, text in outcome.files.items():
                (folder / "views").mkdir(exist_ok=True)
                # The user may have edited a draft where it lies.
                if not (path := folder / "views" / f"{outcome.target}.{suffix}").exists() or suffix != "draft.sql":
                    path.write_text(f"{text}\n", "utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from None


def read_plan(folder: Path, site: Site) -> Callable[[Outcome], None]:
    try:
        record = json.loads((folder / "plan.json").read_text())
        agreed = Result([Outcome(**table) for table in record["tables"]])
        if record["version"] != VERSION:
            raise ValueError
    except (OSError, ValueError, KeyError, TypeError):
        raise UsageError(
            f"{folder} holds no plan.json that this version can read.", "Write one with `plan --out`."
        ) from None
    if read_text(folder / "hive.sql", limit=1 << 30).replace("\r\n", "\n") != _sql(agreed):
        raise UsageError(
            f"{folder / 'hive.sql'} is not what was planned.", "Change the manifest and plan again instead."
        )
    _remove_url(folder, record)
    if record["site"] != _identity(site):
        raise UsageError(f"The plan in {folder} was made for another Hive or project.", "Plan again with this site.")
    by_target = {outcome.target: outcome for outcome in agreed.tables if outcome.status == "planned"}

    def approve(now: Outcome) -> None:
        then = by_target.get(now.target)
        if then is None or (then.source, then.where) != (now.source, now.where):
            change = "it had nothing to load then, and has now" if then is None else "its source or filter is another"
        elif now.encoding not in (then.encoding, *then.fallbacks) and not then.provisional:
            change = f"it needs the encoding {now.encoding}"
        else:
            before, after = (_comparable(outcome, now.encoding != then.encoding, site) for outcome in (then, now))
            if before == after:
                return
            lines = [line for line in after if line not in before] or [
                f"no longer {x}" for x in before if x not in after
            ]
            change = f"it would now run `{(lines or ['its statements in another order'])[0][:200]}`"
        raise Refused(f"This is not what the plan says: {change}.", "Plan again and have it approved.", "plan_changed")

    return approve


def _remove_url(folder: Path, record: dict[str, Any]) -> None:
    """Earlier releases named the site by its whole `jdbc.url`, which may hold a secret."""
    url = record["site"]["hive"]
    if url.startswith("jdbc:"):
        record["site"]["hive"] = address_in(url)
        for table in record["tables"]:
            table["error"] = table["error"] and without_secrets(table["error"], url)
        with suppress(OSError):  # a plan that may not be changed is still good
            (folder / "plan.json").write_text(json.dumps(record, indent=1) + "\n", "utf-8")
            (folder / "hive.sql").write_text(_sql(Result([Outcome(**table) for table in record["tables"]])), "utf-8")


def _comparable(outcome: Outcome, fell_back: bool, site: Site) -> list[str]:
    """Without bq2hive's notes to itself, and without `after_publish`, which is compared as part of the site."""
    name = hiveql.table_name(Target(*outcome.target.split(".")))
    afterwards = {template.replace("{table}", name) for template in site.hive.after_publish}
    changing = (s for s in outcome.ddl if s not in afterwards and not _NOT_A_CHANGE.match(s))
    changing = (statement for statement in changing if not statement.endswith(hiveql.FORGET_STATISTICS))
    statements = [_NARROWED.sub(r"\1) incoming", _LEDGER_SIZE.sub("", statement)) for statement in changing]
    statements = [_TRAITS_AND_ORDER.sub("", statement) for statement in statements]
    if fell_back:
        statements = [_FORMAT.sub("", statement) for statement in statements if not _REWRITE_STEP.match(statement)]
    return [line.strip() for statement in statements for line in statement.splitlines()]


def _identity(site: Site) -> dict[str, object]:
    return {"hive": site.hive.address, "project": site.bigquery.project, "after_publish": site.hive.after_publish}


def _sql(result: Result) -> str:
    lines = ["-- For reading: `bq2hive run --plan` executes these, with a new name in place of LOAD_ID.\n"]
    for outcome in result.tables:
        remarks = [
            f"{outcome.source} -> {outcome.target}: {outcome.status}; {outcome.error or outcome.why}",
            *outcome.notes,
        ]
        if outcome.fallbacks:
            remarks.append(f"Encoding {outcome.encoding}; if the rows need it, {', '.join(outcome.fallbacks)}.")
        lines += [f"-- {line}" for remark in remarks for line in remark.splitlines()]
        lines += [*(f"{statement};" for statement in outcome.ddl), ""]
    return "\n".join(lines)


def _copy_commands(result: Result, resources: CommandResources) -> str:
    site, lines = resources.site, ["# For reading: bq2hive runs these on the master, once for each WAVE of tables."]
    if site.lacks_for_files():
        return "# Nothing is copied: on the JDBC route the rows travel in the INSERT statements of hive.sql.\n"
    cluster, size = resources.systems.cluster, result.totals["bytes_to_read"]
    if site.transfer == "auto":
        lines += _about_the_resident_client(site)
    if site.may_use_distcp:
        lines.append(cluster.copies.distcp_command(f"{site.staging}/WAVE", site.distcp.maps, size))
    else:
        fetch = (
            "tar -x -f - -C TEMP"
            if site.transfer == "sftp"
            else f"{cluster.copies.download_command('TEMP')} < WAVE_FILES"
        )
        lines += [fetch, cluster.copies.put_command("TEMP")]
    lines.append("# Then it checks every file in these folders:")
    for outcome in result.tables:
        folder = f"{site.warehouse}/{outcome.target.replace('.', '/')}/loads/LOAD_ID"
        if outcome.status == "planned" and outcome.kind == "table":
            lines.append(f"hadoop fs -Ddfs.checksum.combine.mode=COMPOSITE_CRC -checksum '{folder}/*'")
    return "\n".join([*lines, ""])


def _about_the_resident_client(site: Site) -> list[str]:
    from bq2hive.systems.gateway import COMMAND

    small = "" if site.bandwidth else f" It also copies each wave of up to {size_text(MOST_WITHOUT_A_JOB)}."
    return [
        f"# One JVM stays up, on loopback, with Py4J's jar from a private folder in {site.master.temp_dir}:",
        COMMAND,
        f"# It does the work of `hadoop fs` below.{small} Otherwise:",
    ]
