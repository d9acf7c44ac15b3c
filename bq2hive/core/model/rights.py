"""Who decides what Hive's users may do, and what to ask its administrator for."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from bq2hive.core.errors import Bq2HiveError, Failed
from bq2hive.core.model.names import Target

# HDFS, Ranger and SQL standard authorisation all start so. HDFS names an inode, and the other two a URI.
_DENIAL = re.compile(r"Permission denied: .*")
_ABOUT_A_FOLDER = re.compile(r"inode=|type=DFS_URI|privilege on \[\w+:/")


class Authoriser(Enum):
    NONE = "no authorisation"
    RANGER = "Ranger"
    SQL_STANDARD = "SQL standard authorisation"
    OTHER = "another authoriser"

    def place(self, target: Target) -> Target:
        """Ranger's masks go by name, so a working table beside the target would show what the target hides."""
        return replace(target, work_database=f"bq2hive_{target.database}") if self is Authoriser.RANGER else target


class Grant(NamedTuple):
    """`kind` is USER, GROUP or ROLE. With no `column`, it is on the whole table."""

    privilege: str
    column: str
    kind: str
    holder: str
    may_be_passed_on: bool

    def __str__(self) -> str:
        return f"{self.privilege}{f' ({self.column})' if self.column else ''} of {self.kind.lower()} {self.holder}"


def advice(
    denials: Sequence[Bq2HiveError],
    authoriser: Authoriser,
    user: str,
    targets: Collection[Target],
    warehouse: str | None,
    all_tried: bool,
) -> Failed:
    """One error that names each denial and says what to ask for. Unless `all_tried`, it asks for everything."""
    causes = list(dict.fromkeys(_gist(error.cause) for error in denials))
    of_folders = [cause for cause in causes if _ABOUT_A_FOLDER.search(cause)]
    remedy = [error.remedy for error in denials if not _DENIAL.search(error.cause)]
    if not all_tried or any(_DENIAL.search(cause) and cause not in of_folders for cause in causes):
        remedy += _for_tables(authoriser, user, targets)
    if not all_tried or of_folders:
        remedy += _for_folder(authoriser, user, warehouse or "DATABASE_FOLDER", " ".join(of_folders))
    return Failed("\n".join([*causes, *dict.fromkeys(remedy)]), reason=denials[0].reason)


def _gist(cause: str) -> str:
    """The statement that was refused was only a trial."""
    found = _DENIAL.search(cause)
    return found[0] if found else cause


def _for_tables(authoriser: Authoriser, user: str, targets: Collection[Target]) -> list[str]:
    """All that the targets of one database need."""
    first, names = min(targets), sorted({target.table for target in targets})
    database, working = first.database, first.working("*")
    if authoriser is Authoriser.SQL_STANDARD:
        lines = [
            f"CREATE DATABASE IF NOT EXISTS `{database}`;",
            f"ALTER DATABASE `{database}` SET OWNER USER `{user}`;",
        ]
        for table in (f"TABLE `{database}`.`{name}`" for name in names):
            lines += [f"ALTER {table} SET OWNER USER `{user}`; GRANT ALL ON {table} TO USER `{user}`; -- if it exists"]
        return ["Have an administrator run:", *(f"  {line}" for line in lines)]
    pattern = (
        f"* (such as {working.table})" if first.work_database else working.table if len(names) == 1 else "*__bq2hive_*"
    )
    return [
        f"Ask for these policies for the user {user}, and that no other policy denies them:",
        f"  database {database}: create, alter, drop",
        f"  database {database}, table {', '.join(names)}: select, update, alter, drop (and create, for a view)",
        f"  database {database}, table bq2hive_run_*: create, select, alter, drop",
        f"  database {working.database}, table {pattern}: create, select, update, alter, drop",
    ]


def _for_folder(authoriser: Authoriser, user: str, folder: str, denials: str) -> list[str]:
    names = sorted(set(re.findall(r"\buser=([\w.-]+)", denials))) or ["SSH_USER", "hive"]
    entries = ",".join(f"{scope}user:{name}:rwx" for scope in ("", "default:") for name in names)
    lines = ["Have HDFS's administrator run:", f"  hadoop fs -setfacl -R -m {entries} {folder}"]
    if "inode=" in denials and "privilege" not in denials:
        return lines
    if denials and "inode=" not in denials:
        lines = []
    if authoriser is Authoriser.SQL_STANDARD:
        lines.append(f"{user} must also own the files. So be {user} on the master too, and if Hive writes the files,")
        lines.append("have hive.server2.enable.doAs turned on or set `table_type: managed`.")
    else:
        lines.append(f"Ask for an HDFS policy for the user {user}: read, write and execute on {folder}, recursive.")
    return lines
