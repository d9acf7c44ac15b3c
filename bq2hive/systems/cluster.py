"""What bq2hive has the master do: copy files into the warehouse, check them, list them and remove them."""

from __future__ import annotations

import base64
import math
import re
import shlex
import tarfile
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from posixpath import basename, dirname, normpath
from typing import IO, TYPE_CHECKING
from urllib.parse import unquote

import pyarrow as pa

from bq2hive.core.config.site import Site, as_text
from bq2hive.core.errors import Failed, Transient
from bq2hive.core.sizes import size_text
from bq2hive.systems.shell import Finished, Shell
from bq2hive.systems.storage import Store
from bq2hive.systems.yarn_jobs import YarnJobs, with_process_id

if TYPE_CHECKING:
    from bq2hive.systems.resident_client import ResidentClient

# By default a client sleeps 400 ms before it asks again whether a file that it closes is complete.
_QUICK_CLOSE = {
    "dfs.client.block.write.locateFollowingBlock.initial.delay.ms": "5",
    "dfs.client.block.write.locateFollowingBlock.retries": "13",
}
_COMPOSITE_CRC = {"dfs.checksum.combine.mode": "COMPOSITE_CRC"}
_QUICK_COPIES = {"io.file.buffer.size": "131072", "fs.gs.inputstream.fast.fail.on.not.found.enable": "false"}
# About what one machine copies while YARN would start a job.
MOST_WITHOUT_A_JOB, _MOST_FILES_WITHOUT_A_JOB = 2 << 30, 20_000
_DOWNLOADS = {"gsutil": "gsutil -q -m cp", "gcloud": "gcloud --quiet storage cp"}
_OLDEST_HADOOP = (2, 7)
_MEGABYTE = 1 << 20
_FILES_PER_MAP, _PATHS_PER_THREAD, _PATHS_PER_JVM = 10, 100, 2000
_TAIL_BYTES, _TAILS_PER_CALL = 1 << 20, 300
_FOLDERS_PER_MOVE, _MOVES_AT_ONCE = 200, 4
_XARGS_COMMAND_FAILED = 123
_BYTES_PER_FETCH = 1 << 30
_LISTED = re.compile(r"(?m)^([d-])([rwxtT-]{9})\S*\s+\S+\s.*?\s(\d+) \d{4}-\d\d-\d\d \d\d:\d\d (.+)$")
_QUEUE_REMEDY = "Have the SSH user added to the queue's acl_submit_applications, or name another `distcp.queue`."
_LASTING_TROUBLE = (
    (
        r"No space left|QuotaExceeded|quota .* exceeded|could only be (written|replicated)",
        "disk_full",
        "Free some space or raise the quota.",
    ),
    (
        r"does not have permission to submit|cannot submit applications to queue|to unknown queue",
        "permission_denied",
        _QUEUE_REMEDY,
    ),
    (r"Permission denied|AccessControlException: Perm", "permission_denied", "Let the SSH user write to `warehouse`."),
    (r"kinit|GSS|Kerberos|KERBEROS", "kerberos", "Get a ticket on the master, or set `master.kinit`."),
    (
        r'No FileSystem for scheme:? "?gs|ClassNotFoundException.*Google',
        "gcs_connector",
        "Install the GCS connector on the master and on every worker, or use another `transfer`.",
    ),
    (
        r"\b40[13]\b.*(Unauthorized|Forbidden|Anonymous|access)|metadata server",
        "gcs_login",
        "The master and the workers need read access to the bucket; see `distcp.credential_provider`.",
    ),
)


class Cluster:
    def __init__(self, site: Site, shell: Shell) -> None:
        self._site, self._shell, self.jobs = site, shell, YarnJobs(shell)
        self._umask: str | None = None
        self._has_fast_options = True
        self._resident: ResidentClient | None = None
        if site.transfer == "auto":
            from bq2hive.systems import resident_client

            self._resident = resident_client.ResidentClient(shell, site.master.temp_dir, self._resident_settings)

    def close(self) -> None:
        if self._resident:
            self._resident.close()

    def copies_without_a_job(self, files: int, size: int) -> bool:
        """Whether so much starts at once, which makes it pointless to wait for more."""
        is_small = size <= MOST_WITHOUT_A_JOB and files <= _MOST_FILES_WITHOUT_A_JOB
        return bool(self._resident and self._resident.is_possible and is_small and not self._site.bandwidth)

    def prepare(self) -> None:
        """Fails early if a program is missing, and learns how private the warehouse is."""
        site, warehouse = self._site, shlex.quote(str(self._site.warehouse))
        programs = ["hadoop", *([] if site.may_use_distcp else ["tar" if site.transfer == "sftp" else site.transfer])]
        script = "".join(f"command -v {name} >/dev/null || {{ echo missing {name}; exit 0; }}\n" for name in programs)
        listing = f"hadoop fs -ls -d {warehouse}"
        script += f"{listing} || {{ hadoop fs -mkdir -p {warehouse} && {listing}; }}"
        found = self._resident and self._resident.fs(["-ls", "-d"], [str(site.warehouse)])
        output = found.output if found and not found.status else self.run("Opening the warehouse", script)
        if missing := re.search(r"(?m)^missing (\w+)$", output):
            remedy = "Put it on the PATH of a non-interactive login, for instance with `master.setup: . /etc/profile`."
            raise Failed(f"`{missing[1]}` was not found on the master.", remedy, "missing_program")
        listed = _LISTED.search(output)
        if not listed or listed[1] != "d":
            raise Failed(f"{self._site.warehouse} is not a folder.", "Check `warehouse`.", "cluster_command")
        denied = int("".join("1" if flag in "-T" else "0" for flag in listed[2]), 2)
        self._umask = f"{denied & 0o077 | 0o002:03o}"

    def get_ready_to_copy(self) -> None:
        if self._resident and not self._site.bandwidth:
            self._resident.reach(str(self._site.staging))

    def require_supported_hadoop(self) -> None:
        told = (self._resident and self._resident.version()) or self._shell.run("hadoop version")
        found = re.search(r"(?m)^Hadoop (\d+)\.(\d+)", told.output)
        if found and (int(found[1]), int(found[2])) < _OLDEST_HADOOP:
            oldest = ".".join(map(str, _OLDEST_HADOOP))
            raise Failed(f"The master has {found[0]}, and bq2hive needs {oldest}.", "Set `route: jdbc`.", "too_old")

    def require_queue(self, queue: str) -> None:
        """Passes if the master cannot tell."""
        lines = (line.split() for line in self._shell.run("mapred queue -showacls").output.splitlines())
        rights = [line[1:] for line in lines if line and line[0].removeprefix("root.") == queue.removeprefix("root.")]
        if rights and "SUBMIT_APPLICATIONS" not in str(rights):
            raise Failed(f"The SSH user may not submit to the YARN queue {queue}.", _QUEUE_REMEDY, "permission_denied")

    def touch(self, uri: str) -> None:
        """Makes an empty file, and the folders above it."""
        self.run(
            "Writing to the warehouse", shlex.join(["hadoop", "fs", *self._defines({}), "-appendToFile", "-", uri])
        )

    def write_text(self, uri: str, text: str) -> None:
        command = shlex.join(["hadoop", "fs", *self._defines({}), "-put", "-f", "-", uri])
        finished = (self._resident and self._resident.write(uri, text.encode())) or self._shell.run(
            command, [text.encode()]
        )
        _require_success("Writing to the warehouse", finished)

    def read_text(self, uri: str) -> str:
        """Empty if there is no such file."""
        return self._fs("Reading from the warehouse", ["-cat"], [escape_glob(uri)])

    def distcp_command(self, source: str, files: int, size: int, fast: bool = True) -> str:
        settings = self._site.distcp
        # A map spends six round trips to the bucket on a small table's file and folders, one after the other.
        maps = max(1, min(settings.maps, files, max(size // (128 * _MEGABYTE), math.ceil(files / _FILES_PER_MAP))))
        per_map = 10_000.0
        if bandwidth := self._site.bandwidth:
            maps = max(1, min(maps, bandwidth // _MEGABYTE))
            per_map = bandwidth // maps // _MEGABYTE or bandwidth / _MEGABYTE
        # A single map runs in the application master, which saves waiting for a container.
        options = self._distcp_defines({"mapreduce.job.ubertask.enable": "true"} if maps == 1 else {})
        # The sums are compared afterwards, by a check that does not take a missing sum for a match.
        options += ["-update", "-skipcrccheck", "-m", str(maps), "-bandwidth", f"{per_map:g}"]
        options += ["-direct", "-numListstatusThreads", "40"] if fast else []
        return shlex.join(["hadoop", "distcp", *options, source, str(self._site.warehouse)])

    def copy_from_the_bucket(
        self, wave: str, source: str, sizes: Mapping[str, int], without_a_job: bool = False
    ) -> None:
        """The files at these paths under `source`. Every way reaches the bucket with distcp's connector and login."""
        files, size, warehouse = len(sizes), sum(sizes.values()), str(self._site.warehouse)
        resident = self._resident if without_a_job or self.copies_without_a_job(files, size) else None
        if finished := resident and resident.copy(source, warehouse, sizes):
            return _require_success("Copying", finished)
        if without_a_job:
            command = ["hadoop", "fs", *self._distcp_defines({}), "-cp", "-f", f"{source}/*", warehouse]
            return self._copy("hadoop fs -cp", wave, lambda _: shlex.join(command), lambda: ())
        return self._copy(
            "distcp", wave, lambda fast: with_process_id(self.distcp_command(source, files, size, fast)), lambda: ()
        )

    def put_command(self, folder: str, fast: bool = True) -> str:
        options = [*self._defines({}), "-put", "-f", *(["-d", "-t", "8"] if fast else [])]
        return f"{shlex.join(['hadoop', 'fs', *options])} {folder}/* {shlex.quote(str(self._site.warehouse))}"

    def download_command(self, folder: str) -> str:
        """Takes the objects' names on standard input. gsutil's own option for that reads only the first two."""
        return f"""xargs sh -c '{_DOWNLOADS[self._site.transfer]} "$@" {folder}' sh"""

    def put_through_disk(self, wave: str, store: Store, sizes: Mapping[str, int]) -> None:
        """Brings a wave's files to the master's disk, and from there into the warehouse."""
        temp, needed = shlex.quote(self._site.master.temp_dir), sum(sizes.values())
        free = int(self.run("Measuring the master's disk", f"df -Pk {temp}").split()[-3]) * 1024
        if free < needed * 1.05:
            cause = (
                f"{self._site.master.temp_dir} on the master has {size_text(free)} free and needs {size_text(needed)}."
            )
            raise Failed(cause, "Lower `master.wave_bytes`, or name another `master.temp_dir`.", "disk_full")
        # The folder is named for the wave, so a repeated copy clears what a killed one left.
        start = f'work={temp}/bq2hive-{wave}; rm -rf "$work"; mkdir -m 700 "$work" && cd "$work" || exit\n'
        start += "trap 'rm -rf \"$work\"' EXIT; set -e; mkdir flat tree\n"
        if self._site.transfer == "sftp":
            fetch = "tar -x -f - -C tree\n"
        else:
            # Listed objects land side by side, so a script from standard input moves each into its folder.
            fetch = f"cat >list; grep '^gs://' list | {self.download_command('flat')}; grep -v '^gs://' list | sh -e\n"

        def given() -> Iterable[bytes]:
            if self._site.transfer == "sftp":
                return _paced(_as_tar(store, wave, sizes), self._site.bandwidth)
            lines = [f"{store.uri}/{wave}/{path}" for path in sizes]
            folders = sorted({f"tree/{dirname(path)}" for path in sizes})
            lines += [shlex.join(["mkdir", "-p", *folders[n : n + 200]]) for n in range(0, len(folders), 200)]
            lines += [shlex.join(["mv", f"flat/{basename(path)}", f"tree/{path}"]) for path in sizes]
            return ["\n".join([*lines, ""]).encode()]

        self._copy(self._site.transfer, wave, lambda fast: start + fetch + self.put_command("tree", fast), given)

    def crc32c(self, patterns: Sequence[str], files: int) -> dict[str, str | None]:
        """Each matching file's CRC32C as the file system reports it, or None where it offers none that compares."""
        per_checker = _PATHS_PER_THREAD if self._resident and self._resident.is_possible else _PATHS_PER_JVM
        checkers = min(8, len(patterns), math.ceil(files / per_checker))
        output = self._fs("Checking the copied files", ["-checksum"], patterns, checkers)
        lines = (line.split("\t") for line in output.splitlines())
        return {
            path_of(line[0]): line[2].strip()[-8:].zfill(8) if line[1] == "COMPOSITE-CRC32C" else None
            for line in lines
            if len(line) >= 2
        }

    def sha256(self, sizes: Mapping[str, int]) -> dict[str, str]:
        if finished := self._resident and self._resident.sha256(list(sizes)):
            _require_success("Hashing the copied files", finished)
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
        return parse_listing(self._fs("Listing the warehouse", ["-ls", options], patterns))

    def remove(self, uris: Sequence[str]) -> None:
        self._fs("Removing files", ["-rm", "-r", "-f", "-skipTrash"], [escape_glob(uri) for uri in uris])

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
        self._fs("Making folders", ["-mkdir", "-p"], sorted({dirname(new) for new in moves.values()}))
        with ThreadPoolExecutor(_MOVES_AT_ONCE) as pool:
            list(pool.map(lambda paths: self._fs("Moving folders", ["-mv"], paths), commands))

    def remove_if_empty(self, uris: Sequence[str]) -> None:
        self._fs("Removing folders", ["-rmdir", "--ignore-fail-on-non-empty"], uris)

    def space_left(self) -> int | None:
        """The smaller of the warehouse's remaining quota and the file system's free space, before replication."""
        folder = shlex.quote(str(self._site.warehouse))
        script = f'd={folder}; until hadoop fs -count -q "$d" 2>/dev/null; do d=${{d%/*}}; case $d in *://*/*) ;; '
        script += '*) d=$d/; break ;; esac; done; hadoop fs -df "$d"'
        lines = [line.split() for line in self.run("Measuring the warehouse", script).splitlines()]
        limits = [int(line[3]) for line in lines if len(line) in (5, 8) and line[3].lstrip("-").isdigit()]
        return min(limits, default=None)

    def _resident_settings(self) -> dict[str, str]:
        return self._settings(_COMPOSITE_CRC | _QUICK_COPIES | self._of_distcp())

    def _of_distcp(self) -> dict[str, str]:
        settings = self._site.distcp
        named = {"mapreduce.job.queuename": settings.queue}
        named["hadoop.security.credential.provider.path"] = settings.credential_provider
        return {key: value for key, value in named.items() if value} | as_text(settings.settings)

    def _settings(self, more: Mapping[str, str]) -> dict[str, str]:
        return _QUICK_CLOSE | ({"fs.permissions.umask-mode": self._umask} if self._umask else {}) | dict(more)

    def _distcp_defines(self, more: Mapping[str, str]) -> list[str]:
        return self._defines({**more, **self._of_distcp()})

    def _defines(self, more: Mapping[str, str]) -> list[str]:
        return _as_defines(self._settings(more))

    def _copy(
        self, program: str, wave: str, script: Callable[[bool], str], given: Callable[[], Iterable[bytes]]
    ) -> None:
        # A copy that outlived a dropped connection holds the lock, so its successor waits instead of writing beside it.
        lock = f"{shlex.quote(self._site.master.temp_dir)}/bq2hive-{wave}.lock"
        while True:
            fast = self._has_fast_options
            locked = f"exec 9>{lock}; command -v flock >/dev/null && flock 9\n({script(fast)}\n); status=$?\n"
            finished = self.jobs.run(f"{locked}rm -f {lock}; exit $status", given())
            unknown_option = (
                r"Illegal option|Unrecognized option|(?<![\w-])-(direct|numListstatusThreads) doesn't exist"
            )
            if not (fast and finished.status and re.search(unknown_option, "\n".join(finished.errors))):
                return _require_success(f"Copying with {program}", finished)
            self._has_fast_options = False

    def _fs(self, doing: str, command: Sequence[str], paths: Sequence[str], processes: int = 1) -> str:
        """The output of `hadoop fs`. A path may be absent, which the caller sees from that."""
        if not paths:
            return ""
        if finished := self._resident and self._resident.fs(command, paths, processes):
            has_run = bool(finished.errors)
        else:
            settings = {"-checksum": _COMPOSITE_CRC, "-mkdir": self._settings({})}.get(command[0], {})
            finished = self._in_new_jvms(["hadoop", "fs", *_as_defines(settings), *command], paths, processes)
            has_run = finished.status == _XARGS_COMMAND_FAILED
        if not (has_run and all("No such file" in line or " WARN " in line for line in finished.errors)):
            _require_success(doing, finished)
        return finished.output

    def _in_new_jvms(self, words: Sequence[str], paths: Sequence[str], processes: int) -> Finished:
        command = shlex.join(words)
        script = f"xargs -0 {command}"
        if processes > 1:
            # Hadoop prints a line in pieces, so processes that shared one output would garble each other's.
            each = shlex.quote(f'exec {command} "$@" >>"$0/$$"')
            script = "out=$(mktemp -d) || exit; trap 'rm -rf \"$out\"' EXIT\n"
            script += f'xargs -0 -P {processes} -n {math.ceil(len(paths) / processes)} sh -c {each} "$out"\n'
            script += 'status=$?; cat "$out"/*; exit $status'
        return self._shell.run(script, ["\0".join(paths).encode()])

    def run(self, doing: str, script: str, given: Iterable[bytes] = (), into: IO[bytes] | None = None) -> str:
        finished = self._shell.run(script, given, into)
        _require_success(doing, finished)
        return finished.output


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


def _as_defines(settings: Mapping[str, str]) -> list[str]:
    return [f"-D{key}={value}" for key, value in settings.items()]


def _require_success(doing: str, finished: Finished) -> None:
    if finished.status:
        cause = f"{doing} failed on the master with exit status {finished.status}:\n{finished.telling_lines()}"
        for pattern, reason, remedy in _LASTING_TROUBLE:
            if re.search(pattern, "\n".join(finished.errors)):
                raise Failed(cause, remedy, reason)
        raise Transient(cause, "`bq2hive doctor` tries each link by itself.", "cluster_command")


def _as_tar(store: Store, wave: str, sizes: Mapping[str, int]) -> Iterator[bytes]:
    for path in sizes:
        with store.open(f"{wave}/{path}") as file:
            entry = tarfile.TarInfo(path)
            entry.size, entry.mtime = file.seek(0, 2), 1
            file.seek(0)
            yield entry.tobuf()
            yield from iter(lambda: file.read(_MEGABYTE // 4), b"")
            yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(tarfile.RECORDSIZE)


def _paced(blocks: Iterable[bytes], bytes_per_second: int | None) -> Iterator[bytes]:
    for block in blocks:
        due = time.monotonic() + (len(block) / bytes_per_second if bytes_per_second else 0)
        yield block
        time.sleep(max(0, due - time.monotonic()))
