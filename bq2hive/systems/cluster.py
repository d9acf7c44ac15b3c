"""What bq2hive has the master do with the warehouse's files: check them, read them, list, move and remove them."""

from __future__ import annotations

import base64
import math
import re
import shlex
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from pathlib import PurePosixPath
from posixpath import basename, dirname, normpath
from typing import IO
from urllib.parse import unquote

import pyarrow as pa

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed
from bq2hive.systems.copies import Copies
from bq2hive.systems.hadoop_commands import QUEUE_REMEDY, HadoopCommands, require_success
from bq2hive.systems.shell import Shell
from bq2hive.systems.yarn_jobs import YarnJobs

_OLDEST_HADOOP = (2, 7)
_PATHS_PER_THREAD, _PATHS_PER_JVM = 100, 2000
_TAIL_BYTES, _TAILS_PER_CALL = 1 << 20, 300
_FOLDERS_PER_MOVE, _MOVES_AT_ONCE = 200, 4
_BYTES_PER_FETCH = 1 << 30
_LISTED = re.compile(r"(?m)^([d-])([rwxtT-]{9})\S*\s+\S+\s.*?\s(\d+) \d{4}-\d\d-\d\d \d\d:\d\d (.+)$")


class Cluster:
    def __init__(self, site: Site, shell: Shell) -> None:
        self._site, self._hadoop, self.jobs = site, HadoopCommands(site, shell), YarnJobs(shell)
        self.copies, self.run = Copies(site, self._hadoop, self.jobs), self._hadoop.run

    def close(self) -> None:
        self._hadoop.close()

    def prepare(self) -> None:
        """Fails early if a program is missing, and learns how private the warehouse is."""
        site, warehouse = self._site, shlex.quote(str(self._site.warehouse))
        programs = ["hadoop", *([] if site.may_use_distcp else ["tar" if site.transfer == "sftp" else site.transfer])]
        script = "".join(f"command -v {name} >/dev/null || {{ echo missing {name}; exit 0; }}\n" for name in programs)
        listing = f"hadoop fs -ls -d {warehouse}"
        script += f"{listing} || {{ hadoop fs -mkdir -p {warehouse} && {listing}; }}"
        found = self._hadoop.resident and self._hadoop.resident.fs(["-ls", "-d"], [str(site.warehouse)])
        output = found.output if found and not found.status else self.run("Opening the warehouse", script)
        if missing := re.search(r"(?m)^missing (\w+)$", output):
            remedy = "Put it on the PATH of a non-interactive login, for instance with `master.setup: . /etc/profile`."
            raise Failed(f"`{missing[1]}` was not found on the master.", remedy, "missing_program")
        listed = _LISTED.search(output)
        if not listed or listed[1] != "d":
            raise Failed(f"{self._site.warehouse} is not a folder.", "Check `warehouse`.", "cluster_command")
        denied = int("".join("1" if flag in "-T" else "0" for flag in listed[2]), 2)
        self._hadoop.umask = f"{denied & 0o077 | 0o002:03o}"

    def require_supported_hadoop(self) -> None:
        found = re.search(r"(?m)^Hadoop (\d+)\.(\d+)", self._hadoop.version())
        if found and (int(found[1]), int(found[2])) < _OLDEST_HADOOP:
            oldest = ".".join(map(str, _OLDEST_HADOOP))
            raise Failed(f"The master has {found[0]}, and bq2hive needs {oldest}.", "Set `route: jdbc`.", "too_old")

    def require_queue(self, queue: str) -> None:
        """Passes if the master cannot tell."""
        lines = (line.split() for line in self._hadoop.shell.run("mapred queue -showacls").output.splitlines())
        rights = [line[1:] for line in lines if line and line[0].removeprefix("root.") == queue.removeprefix("root.")]
        if rights and "SUBMIT_APPLICATIONS" not in str(rights):
            raise Failed(f"The SSH user may not submit to the YARN queue {queue}.", QUEUE_REMEDY, "permission_denied")

    def touch(self, uri: str) -> None:
        """Makes an empty file, and the folders above it."""
        self.run(
            "Writing to the warehouse",
            shlex.join(["hadoop", "fs", *self._hadoop.defines({}), "-appendToFile", "-", uri]),
        )

    def write_text(self, uri: str, text: str) -> None:
        self._hadoop.write("Writing to the warehouse", uri, text.encode())

    def read_text(self, uri: str) -> str:
        """Empty if there is no such file."""
        return self._hadoop.fs("Reading from the warehouse", ["-cat"], [escape_glob(uri)])

    def crc32c(self, patterns: Sequence[str], files: int) -> dict[str, str | None]:
        """Each matching file's CRC32C as the file system reports it, or None where it offers none that compares."""
        per_checker = _PATHS_PER_THREAD if self._hadoop.starts_no_jvm else _PATHS_PER_JVM
        checkers = min(8, len(patterns), math.ceil(files / per_checker))
        output = self._hadoop.fs("Checking the copied files", ["-checksum"], patterns, checkers)
        lines = (line.split("\t") for line in output.splitlines())
        return {
            path_of(line[0]): line[2].strip()[-8:].zfill(8) if line[1] == "COMPOSITE-CRC32C" else None
            for line in lines
            if len(line) >= 2
        }

    def sha256(self, sizes: Mapping[str, int]) -> dict[str, str]:
        if finished := self._hadoop.resident and self._hadoop.resident.sha256(list(sizes)):
            require_success("Hashing the copied files", finished)
            return dict(zip(map(path_of, sizes), finished.output.split(), strict=True))
        found = self._through("Hashing the copied files", sizes, "sha256sum")
        return {path_of(uri): line.split()[0] for uri, line in found}

    def tails(self, sizes: Mapping[str, int]) -> Iterator[tuple[str, bytes]]:
        """The end of each file, a batch at a time."""
        uris = list(sizes)
        for start in range(0, len(uris), _TAILS_PER_CALL):
            batch = {uri: sizes[uri] for uri in uris[start : start + _TAILS_PER_CALL]}
            for uri, line in self._through("Reading footers", batch, f"tail -c {_TAIL_BYTES} | base64 -w 0"):
                yield uri, base64.b64decode(line)

    def contents(self, sizes: Mapping[str, int]) -> Iterator[tuple[str, IO[bytes]]]:
        """Each whole file, by way of this machine's temporary folder, which holds one batch at a time."""
        batches: dict[int, list[str]] = defaultdict(list)
        for uri, total in zip(sizes, accumulate(sizes.values()), strict=True):
            batches[total // _BYTES_PER_FETCH].append(uri)
        for uris in batches.values():
            with tempfile.NamedTemporaryFile(prefix="bq2hive-") as fetched:
                names = "".join(f"{escape_glob(uri)}\0" for uri in uris)
                self.run("Reading files", "xargs -0 hadoop fs -cat", [names.encode()], fetched)
                fetched.flush()
                if fetched.tell() != sum(sizes[uri] for uri in uris):
                    raise Failed(f"{uris[0]} or a file near it is being written to.", "Run again.", "cluster_command")
                with pa.memory_map(fetched.name) as joined:
                    for uri in uris:
                        yield uri, pa.BufferReader(joined.read_buffer(sizes[uri]))

    def _through(self, doing: str, sizes: Mapping[str, int], command: str) -> Iterator[tuple[str, str]]:
        """Pipes each file through a command on the master. One JVM prints them all, and their sizes part them."""
        script = (
            'list=$(mktemp) || exit; trap \'rm -f "$list"\' EXIT; cat >"$list"\n'
            "cut -d ' ' -f 2- \"$list\" | tr '\\n' '\\0' | xargs -0 hadoop fs -cat | "
            f'while read -r size path <&3; do echo "file: $(head -c "$size" | {command})"; done 3<"$list"'
        )
        listing = "".join(f"{size} {escape_glob(uri)}\n" for uri, size in sizes.items())
        return zip(sizes, re.findall(r"(?m)^file: (.*)$", self.run(doing, script, [listing.encode()])), strict=True)

    def listing(self, patterns: Sequence[str], options: str = "-d") -> dict[str, int | None]:
        """Each match's size by its path, with None for a folder. What does not exist is left out."""
        return parse_listing(self._hadoop.fs("Listing the warehouse", ["-ls", options], patterns))

    def remove(self, uris: Sequence[str]) -> None:
        self._hadoop.fs("Removing files", ["-rm", "-r", "-f", "-skipTrash"], [escape_glob(uri) for uri in uris])

    def move(self, moves: Mapping[str, str]) -> None:
        """Renames folders. Those that keep their last name and share a parent go in one command."""
        together, commands = defaultdict(list), []
        for old, new in moves.items():
            if basename(old) == basename(new):
                together[dirname(new)].append(escape_glob(old))
            else:
                commands.append([escape_glob(old), new])
        for parent, folders in together.items():
            starts = range(0, len(folders), _FOLDERS_PER_MOVE)
            commands += [[*folders[start : start + _FOLDERS_PER_MOVE], parent] for start in starts]
        self._hadoop.fs("Making folders", ["-mkdir", "-p"], sorted({dirname(new) for new in moves.values()}))
        with ThreadPoolExecutor(_MOVES_AT_ONCE) as pool:
            list(pool.map(lambda paths: self._hadoop.fs("Moving folders", ["-mv"], paths), commands))

    def remove_if_empty(self, uris: Sequence[str]) -> None:
        self._hadoop.fs("Removing folders", ["-rmdir", "--ignore-fail-on-non-empty"], uris)

    def space_left(self) -> int | None:
        """The smaller of the warehouse's remaining quota and the file system's free space, before replication."""
        doing, warehouse = "Measuring the warehouse", str(self._site.warehouse)
        path, counted = PurePosixPath(path_of(warehouse)), ""
        for nearest in (path, *path.parents):  # the warehouse may not have been made yet
            folder = uri_like(warehouse, str(nearest))
            with suppress(Failed):
                # Counting the root would go through the whole file system.
                counted = self._hadoop.fs(doing, ["-count", "-q"], [folder]) if nearest.name else ""
            if counted:
                break
        lines = [line.split() for line in (counted + self._hadoop.fs(doing, ["-df"], [folder])).splitlines()]
        limits = [int(line[3]) for line in lines if len(line) in (5, 8) and line[3].lstrip("-").isdigit()]
        return min(limits, default=None)


def path_of(uri: str) -> str:
    """Without the scheme and host, which Hadoop spells in its own way."""
    return re.sub(r"^[a-z0-9]+:(//[^/]*)?", "", uri)


def plain_path(uri: str) -> str:
    """The same for every spelling of one folder. Servers differ in how often they escape a `%`."""
    return normpath(unquote(unquote(path_of(uri))))


def uri_like(other: str, path: str) -> str:
    """`path` on the file system of another URI."""
    return other.removesuffix(path_of(other)) + path


def parse_listing(output: str) -> dict[str, int | None]:
    return {path_of(path): None if kind == "d" else int(size) for kind, _, size, path in _LISTED.findall(output)}


def escape_glob(uri: str) -> str:
    return re.sub(r"([*?\[\]{}\\])", r"\\\1", uri)
