"""Runs Hadoop's commands on the master, with bq2hive's settings, and says why one failed."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, TYPE_CHECKING

from bq2hive.core.config.site import Site, as_text
from bq2hive.core.errors import Failed, Transient
from bq2hive.systems.shell import Finished, Shell

if TYPE_CHECKING:
    from bq2hive.systems.resident_client import ResidentClient

# By default a client sleeps 400 ms before it asks again whether a file that it closes is complete.
_QUICK_CLOSE = {
    "dfs.client.block.write.locateFollowingBlock.initial.delay.ms": "5",
    "dfs.client.block.write.locateFollowingBlock.retries": "13",
}
_COMPOSITE_CRC = {"dfs.checksum.combine.mode": "COMPOSITE_CRC"}
_QUICK_COPIES = {"io.file.buffer.size": "131072", "fs.gs.inputstream.fast.fail.on.not.found.enable": "false"}
_XARGS_COMMAND_FAILED = 123
QUEUE_REMEDY = "Have the SSH user added to the queue's acl_submit_applications, or name another `distcp.queue`."
_LASTING_TROUBLE = (
    (
        r"No space left|QuotaExceeded|quota .* exceeded|could only be (written|replicated)",
        "disk_full",
        "Free some space or raise the quota.",
    ),
    (
        r"does not have permission to submit|cannot submit applications to queue|to unknown queue",
        "permission_denied",
        QUEUE_REMEDY,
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


class HadoopCommands:
    """`umask` keeps new files as private as the warehouse. `resident` is there with `transfer: auto`."""

    def __init__(self, site: Site, shell: Shell) -> None:
        self._site, self.shell = site, shell
        self.umask: str | None = None
        self.resident: ResidentClient | None = None
        if site.transfer == "auto":
            from bq2hive.systems import resident_client

            self.resident = resident_client.ResidentClient(shell, site.master.temp_dir, self._resident_settings)

    @property
    def starts_no_jvm(self) -> bool:
        return bool(self.resident and self.resident.is_possible)

    def run(self, doing: str, script: str, given: Iterable[bytes] = (), into: IO[bytes] | None = None) -> str:
        finished = self.shell.run(script, given, into)
        require_success(doing, finished)
        return finished.output

    def fs(self, doing: str, command: Sequence[str], paths: Sequence[str], processes: int = 1) -> str:
        """The output of `hadoop fs`. A path may be absent, which the caller sees from that."""
        if not paths:
            return ""
        if finished := self.resident and self.resident.fs(command, paths, processes):
            has_run = bool(finished.errors)
        else:
            settings = {"-checksum": _COMPOSITE_CRC, "-mkdir": self._settings({})}.get(command[0], {})
            finished = self._in_new_jvms(["hadoop", "fs", *_as_defines(settings), *command], paths, processes)
            has_run = finished.status == _XARGS_COMMAND_FAILED
        if not (has_run and all("No such file" in line or " WARN " in line for line in finished.errors)):
            require_success(doing, finished)
        return finished.output

    def version(self) -> str:
        """What `hadoop version` prints, if anything."""
        return ((self.resident and self.resident.version()) or self.shell.run("hadoop version")).output

    def write(self, doing: str, uri: str, data: bytes) -> None:
        command = shlex.join(["hadoop", "fs", *self.defines({}), "-put", "-f", "-", uri])
        require_success(doing, (self.resident and self.resident.write(uri, data)) or self.shell.run(command, [data]))

    def close(self) -> None:
        if self.resident:
            self.resident.close()

    def _in_new_jvms(self, words: Sequence[str], paths: Sequence[str], processes: int) -> Finished:
        command = shlex.join(words)
        script = f"xargs -0 {command}"
        if processes > 1:
            # Hadoop prints a line in pieces, so processes that shared one output would garble each other's.
            each = shlex.quote(f'exec {command} "$@" >>"$0/$$"')
            script = "out=$(mktemp -d) || exit; trap 'rm -rf \"$out\"' EXIT\n"
            script += f'xargs -0 -P {processes} -n {math.ceil(len(paths) / processes)} sh -c {each} "$out"\n'
            script += 'status=$?; cat "$out"/*; exit $status'
        return self.shell.run(script, ["\0".join(paths).encode()])

    def distcp_defines(self, more: Mapping[str, str]) -> list[str]:
        return self.defines({**more, **self._of_distcp()})

    def defines(self, more: Mapping[str, str]) -> list[str]:
        return _as_defines(self._settings(more))

    def _resident_settings(self) -> dict[str, str]:
        return self._settings(_COMPOSITE_CRC | _QUICK_COPIES | self._of_distcp())

    def _of_distcp(self) -> dict[str, str]:
        settings = self._site.distcp
        named = {"mapreduce.job.queuename": settings.queue}
        named["hadoop.security.credential.provider.path"] = settings.credential_provider
        return {key: value for key, value in named.items() if value} | as_text(settings.settings)

    def _settings(self, more: Mapping[str, str]) -> dict[str, str]:
        return _QUICK_CLOSE | ({"fs.permissions.umask-mode": self.umask} if self.umask else {}) | dict(more)


def _as_defines(settings: Mapping[str, str]) -> list[str]:
    return [f"-D{key}={value}" for key, value in settings.items()]


def require_success(doing: str, finished: Finished) -> None:
    if finished.status:
        cause = f"{doing} failed on the master with exit status {finished.status}:\n{finished.telling_lines()}"
        for pattern, reason, remedy in _LASTING_TROUBLE:
            if re.search(pattern, "\n".join(finished.errors)):
                raise Failed(cause, remedy, reason)
        raise Transient(cause, "`bq2hive doctor` tries each link by itself.", "cluster_command")
