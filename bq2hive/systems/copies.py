"""The ways in which the master brings staged files into the warehouse."""

from __future__ import annotations

import math
import re
import shlex
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from posixpath import basename, dirname

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed
from bq2hive.core.sizes import size_text
from bq2hive.systems.hadoop_commands import HadoopCommands, require_success
from bq2hive.systems.storage import Store
from bq2hive.systems.yarn_jobs import YarnJobs, with_process_id

# About what one machine copies while YARN would start a job.
MOST_WITHOUT_A_JOB, _MOST_FILES_WITHOUT_A_JOB = 2 << 30, 20_000
_DOWNLOADS = {"gsutil": "gsutil -q -m cp", "gcloud": "gcloud --quiet storage cp"}
_MEGABYTE = 1 << 20
_FILES_PER_MAP = 10


class Copies:
    def __init__(self, site: Site, hadoop: HadoopCommands, jobs: YarnJobs) -> None:
        self._site, self._hadoop, self._jobs = site, hadoop, jobs
        self._has_fast_options = True

    def need_no_job(self, files: int, size: int) -> bool:
        """Whether so much starts at once, which makes it pointless to wait for more."""
        is_small = size <= MOST_WITHOUT_A_JOB and files <= _MOST_FILES_WITHOUT_A_JOB
        return self._hadoop.starts_no_jvm and is_small and not self._site.bandwidth

    def get_ready(self) -> None:
        if self._hadoop.resident and not self._site.bandwidth:
            self._hadoop.resident.reach(str(self._site.staging))

    def distcp_command(self, source: str, files: int, size: int, fast: bool = True) -> str:
        settings = self._site.distcp
        # A map spends six round trips to the bucket on a small table's file and folders, one after the other.
        maps = max(1, min(settings.maps, files, max(size // (128 * _MEGABYTE), math.ceil(files / _FILES_PER_MAP))))
        per_map = 10_000.0
        if bandwidth := self._site.bandwidth:
            maps = max(1, min(maps, bandwidth // _MEGABYTE))
            per_map = bandwidth // maps // _MEGABYTE or bandwidth / _MEGABYTE
        # A single map runs in the application master, which saves waiting for a container.
        options = self._hadoop.distcp_defines({"mapreduce.job.ubertask.enable": "true"} if maps == 1 else {})
        # The sums are compared afterwards, by a check that does not take a missing sum for a match.
        options += ["-update", "-skipcrccheck", "-m", str(maps), "-bandwidth", f"{per_map:g}"]
        options += ["-direct", "-numListstatusThreads", "40"] if fast else []
        return shlex.join(["hadoop", "distcp", *options, source, str(self._site.warehouse)])

    def from_the_bucket(self, wave: str, source: str, sizes: Mapping[str, int], without_a_job: bool = False) -> None:
        """The files at these paths under `source`. Every way reaches the bucket with distcp's connector and login."""
        files, size, warehouse = len(sizes), sum(sizes.values()), str(self._site.warehouse)
        resident = self._hadoop.resident if without_a_job or self.need_no_job(files, size) else None
        if finished := resident and resident.copy(source, warehouse, sizes):
            return require_success("Copying", finished)
        if without_a_job:
            command = ["hadoop", "fs", *self._hadoop.distcp_defines({}), "-cp", "-f", f"{source}/*", warehouse]
            return self._copy("hadoop fs -cp", wave, lambda _: shlex.join(command), lambda: ())
        return self._copy(
            "distcp", wave, lambda fast: with_process_id(self.distcp_command(source, files, size, fast)), lambda: ()
        )

    def put_command(self, folder: str, fast: bool = True) -> str:
        options = [*self._hadoop.defines({}), "-put", "-f", *(["-d", "-t", "8"] if fast else [])]
        return f"{shlex.join(['hadoop', 'fs', *options])} {folder}/* {shlex.quote(str(self._site.warehouse))}"

    def download_command(self, folder: str) -> str:
        """Takes the objects' names on standard input. gsutil's own option for that reads only the first two."""
        return f"""xargs sh -c '{_DOWNLOADS[self._site.transfer]} "$@" {folder}' sh"""

    def put_through_disk(self, wave: str, store: Store, sizes: Mapping[str, int]) -> None:
        """Brings a wave's files to the master's disk, and from there into the warehouse."""
        temp, needed = shlex.quote(self._site.master.temp_dir), sum(sizes.values())
        free = int(self._hadoop.run("Measuring the master's disk", f"df -Pk {temp}").split()[-3]) * 1024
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

    def _copy(
        self, program: str, wave: str, script: Callable[[bool], str], given: Callable[[], Iterable[bytes]]
    ) -> None:
        # A copy that outlived a dropped connection holds the lock, so its successor waits instead of writing beside it.
        lock = f"{shlex.quote(self._site.master.temp_dir)}/bq2hive-{wave}.lock"
        while True:
            fast = self._has_fast_options
            locked = f"exec 9>{lock}; command -v flock >/dev/null && flock 9\n({script(fast)}\n); status=$?\n"
            finished = self._jobs.run(f"{locked}rm -f {lock}; exit $status", given())
            unknown_option = (
                r"Illegal option|Unrecognized option|(?<![\w-])-(direct|numListstatusThreads) doesn't exist"
            )
            if not (fast and finished.status and re.search(unknown_option, "\n".join(finished.errors))):
                return require_success(f"Copying with {program}", finished)
            self._has_fast_options = False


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
