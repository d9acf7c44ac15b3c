"""Hadoop's own client, kept running on the master, so that no copy, checksum or listing waits for a JVM to start."""

from __future__ import annotations

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from posixpath import dirname
from typing import Any

from py4j.java_gateway import set_field
from py4j.protocol import Py4JError

from bq2hive.core.errors import Transient
from bq2hive.systems.gateway import Gateway, NoGateway
from bq2hive.systems.pools import map_all
from bq2hive.systems.shell import Finished, Shell

log = logging.getLogger(__name__)
_HADOOP = "org.apache.hadoop"
_COPIES_AT_ONCE = 16
# A new JVM has a fresh Kerberos ticket, and none of the objects that calls have left in the old one.
_LONGEST_LIFE_SECONDS = 600


class _Jvm:
    """Hadoop's classes in one gateway."""

    def __init__(self, gateway: Gateway) -> None:
        self.gateway, self._settings = gateway, dict[str, str]()
        self._conf = gateway.java_class(f"{_HADOOP}.conf.Configuration")()
        self._path = gateway.java_class(f"{_HADOOP}.fs.Path")
        self._status = gateway.java_class(f"{_HADOOP}.fs.FileStatus")
        self._file_systems: dict[str, Any] = {}

    @property
    def is_worn(self) -> bool:
        return self.gateway.is_lost or time.monotonic() - self.gateway.started > _LONGEST_LIFE_SECONDS

    def has(self, settings: Mapping[str, str]) -> bool:
        return settings == self._settings

    def configure(self, settings: Mapping[str, str]) -> None:
        """A file system reads its settings when it is opened."""
        for name, value in settings.items() - self._settings.items():
            self._conf.set(name, value)
        self.gateway.java_class(f"{_HADOOP}.fs.FileSystem").closeAll()
        self._settings, self._file_systems = dict(settings), {}

    def fs(self, arguments: Sequence[str]) -> Finished:
        command, streams = self._commands.getInstance(arguments[0]), []
        for name in ("out", "err"):
            streams.append(self.gateway.java_class("java.io.ByteArrayOutputStream")())
            set_field(command, name, self.gateway.java_class("java.io.PrintStream")(streams[-1], True, "UTF-8"))
        status = command.run(self._separator.split("\0".join(arguments[1:])))
        errors = streams[1].toString("UTF-8").splitlines() if status else []
        return Finished(status, streams[0].toString("UTF-8"), tuple(errors))

    def copy(self, source: str, target: str, path: str, size: int) -> None:
        # Given a status, Hadoop spares the bucket two requests for it.
        old = self._status(size, False, 1, 0, 0, self._path(f"{source}/{path}"))
        new = self._path(f"{target}/{path}")
        delete_source, overwrite = False, True
        self._copy(self._open(source), old, self._open(target), new, delete_source, overwrite, self._conf)

    def write(self, uri: str, data: bytes) -> None:
        file = self._open(dirname(uri)).create(self._path(uri))
        file.write(data)
        file.close()

    def sha256(self, uri: str) -> str:
        new, path = self.gateway.java_class, self._path(uri)
        digest = new("java.security.MessageDigest").getInstance("SHA-256")
        hashed = new("java.security.DigestInputStream")(path.getFileSystem(self._conf).open(path), digest)
        new(f"{_HADOOP}.io.IOUtils").copyBytes(hashed, new(f"{_HADOOP}.io.IOUtils$NullOutputStream")(), self._conf)
        return str(digest.digest().hex())

    def _open(self, folder: str) -> Any:
        if folder not in self._file_systems:
            self._file_systems[folder] = self._path(folder).getFileSystem(self._conf)
        return self._file_systems[folder]

    @cached_property
    def _commands(self) -> Any:
        factory = self.gateway.java_class(f"{_HADOOP}.fs.shell.CommandFactory")(self._conf)
        self.gateway.java_class(f"{_HADOOP}.fs.shell.FsCommand").registerCommands(factory)
        return factory

    @cached_property
    def _copy(self) -> Any:
        return self.gateway.java_class(f"{_HADOOP}.fs.FileUtil").copy

    @cached_property
    def _separator(self) -> Any:
        """Java splits one text into an array. Filling an array would take a round trip for each element."""
        return self.gateway.java_class("java.util.regex.Pattern").compile(r"\x00")


class ResidentClient:
    """Each method gives None where the master can have no such client. `settings` are Hadoop's."""

    def __init__(self, shell: Shell, temp_dir: str, settings: Callable[[], Mapping[str, str]]) -> None:
        self._shell, self._temp_dir, self._settings = shell, temp_dir, settings
        self._changed, self._users = threading.Condition(), 0
        self._jvm: _Jvm | None = None
        self._copying = ThreadPoolExecutor(_COPIES_AT_ONCE, "copy")
        self.is_possible = True

    def fs(self, command: Sequence[str], paths: Sequence[str], threads: int = 1) -> Finished | None:
        """What `hadoop fs` makes of the command. Several `threads` share out the paths."""

        def shared_out(jvm: _Jvm) -> Finished:
            with ThreadPoolExecutor(threads) as pool:
                parts = list(pool.map(lambda number: jvm.fs([*command, *paths[number::threads]]), range(threads)))
            status, errors = max(abs(part.status) for part in parts), (line for part in parts for line in part.errors)
            return Finished(status, "".join(part.output for part in parts), tuple(errors))

        return self._call(shared_out)

    def version(self) -> Finished | None:
        """As `hadoop version` starts."""
        name = f"{_HADOOP}.util.VersionInfo"
        return self._call(lambda jvm: Finished(0, f"Hadoop {jvm.gateway.java_class(name).getVersion()}", ()))

    def reach(self, folder: str) -> None:
        """Loads what the folder's file system needs, which takes the GCS connector over a second."""
        self._call(lambda jvm: jvm.fs(["-test", "-e", folder]))

    def copy(self, source: str, target: str, sizes: Mapping[str, int]) -> Finished | None:
        """Copies the files at these paths from one folder to the other."""

        def copy_all(jvm: _Jvm) -> Finished:
            largest_first = sorted(sizes.items(), key=lambda pair: -pair[1])
            map_all(self._copying, lambda pair: jvm.copy(source, target, *pair), largest_first)
            return Finished(0, "", ())

        return self._call(copy_all)

    def write(self, uri: str, data: bytes) -> Finished | None:
        def write(jvm: _Jvm) -> Finished:
            jvm.write(uri, data)
            return Finished(0, "", ())

        return self._call(write)

    def sha256(self, uris: Sequence[str]) -> Finished | None:
        """A line for each file."""
        return self._call(lambda jvm: Finished(0, "\n".join(self._copying.map(jvm.sha256, uris)), ()))

    def close(self) -> None:
        if jvm := self._jvm:
            jvm.gateway.close()

    def _call(self, action: Callable[[_Jvm], Finished]) -> Finished | None:
        try:
            with self._using() as jvm:
                return action(jvm) if jvm else None
        except Py4JError as error:
            told = (line.removeprefix(": ") for line in str(error).splitlines())
            return Finished(1, "", tuple(line for line in told if not re.match(r"\s|An error occurred while", line)))

    @contextmanager
    def _using(self) -> Iterator[_Jvm | None]:
        """A JVM is replaced or reconfigured only while nobody uses it."""
        with self._changed:
            self._changed.wait_for(lambda: not self._users or self._is_fit())
            jvm = self._jvm if self._is_fit() else self._made_fit()
            self._users += 1
        try:
            yield jvm
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def _is_fit(self) -> bool:
        return not self.is_possible or bool(self._jvm and not self._jvm.is_worn and self._jvm.has(self._settings()))

    def _made_fit(self) -> _Jvm | None:
        if self._jvm is None or self._jvm.is_worn:
            self.close()
            try:
                self._jvm = _Jvm(Gateway(self._shell, self._temp_dir))
            except NoGateway as error:
                if self._jvm:  # the run has come to count on it
                    cause = f"Hadoop's client on the master did not start again: {error}"
                    raise Transient(cause, "Run again, or set `transfer: distcp`.", "cluster_command") from None
                log.debug("Each command on the master starts a JVM of its own: %s", error)
                self.is_possible = False
                return None
        self._jvm.configure(self._settings())
        return self._jvm
