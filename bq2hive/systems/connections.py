"""One site's outside systems. Each is imported and connected on first use, since most commands need only a few."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from bq2hive.core.errors import Failed, Transient
from bq2hive.core.site import Site
from bq2hive.systems.hive import Hive, Session
from bq2hive.systems.shell import Shell

if TYPE_CHECKING:
    from google.auth.credentials import Credentials

    from bq2hive.systems.bigquery import BigQuery
    from bq2hive.systems.cluster import Cluster
    from bq2hive.systems.read_api import ReadApi
    from bq2hive.systems.spark import SparkApplication
    from bq2hive.systems.ssh import SshConnection
    from bq2hive.systems.storage import Store

Value = TypeVar("Value")
# Google's packages import each other in circles, which is not safe from two threads at once.
_importing = threading.RLock()


class once(Generic[Value]):
    """Like functools.cached_property, but made only once however many threads ask."""

    def __init__(self, make: Callable[[Any], Value]) -> None:
        self._make, self._lock = make, threading.RLock()

    def __get__(self, owner: Any, kind: type | None = None) -> Value:
        with self._lock:
            if self._make.__name__ not in vars(owner):
                # A failure is kept too, or each of 200 waiting tables would try to start Spark in turn.
                failures = vars(owner).setdefault("_failures", {})
                if self._make.__name__ in failures:
                    raise failures[self._make.__name__]
                try:
                    vars(owner)[self._make.__name__] = self._make(owner)
                except Failed as error:
                    failures[self._make.__name__] = error
                    raise
        value: Value = vars(owner)[self._make.__name__]
        return value


class Connections:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.run_bytes: int | None = None  # how much the run will read, once that is known

    @once
    def login(self) -> Credentials:
        with _importing:
            from bq2hive.systems import google
        return google.credentials(self.site.google)

    @once
    def bigquery(self) -> BigQuery:
        login = self.login
        with _importing:
            from bq2hive.systems.bigquery import BigQuery

            return BigQuery(self.site, login)

    @once
    def read_api(self) -> ReadApi:
        login = self.login
        with _importing:
            from bq2hive.systems.read_api import ReadApi

            return ReadApi(self.site, login)

    @once
    def store(self) -> Store:
        login = self.login
        with _importing:
            from bq2hive.systems.storage import Bucket, LocalFolder

            if self.site.needs_bucket:
                return Bucket(self.site, login, str(self.site.staging))
            return LocalFolder(self.site.state_dir / "staging")

    @once
    def ssh(self) -> SshConnection:
        from bq2hive.systems.ssh import SshConnection

        assert self.site.ssh
        return SshConnection(self.site.ssh)

    @once
    def shell(self) -> Shell:
        return Shell(self.site.master, None if self.site.master.local else self.ssh)

    @once
    def cluster(self) -> Cluster:
        with _importing:
            from bq2hive.systems.cluster import Cluster
        return Cluster(self.site, self.shell)

    @once
    def spark(self) -> SparkApplication:
        from bq2hive.systems.spark import SparkApplication

        return SparkApplication(self.site, self.run_bytes)

    @once
    def hive(self) -> Hive:
        by_driver = self.site.route == "jdbc" or self.site.hive.jdbc.url
        executor = self.site.hive.executor or ("jdbc" if by_driver else "pyhive")
        return Hive(self.site, lambda: self._hive_session(executor))

    @once
    def hive_for_rows(self) -> Hive:
        """Takes the JDBC route's rows. With sessions of its own, long inserts hold up no other statement."""
        return Hive(
            self.site, lambda: self._hive_session(self.site.hive.executor or "jdbc"), sharing_jobs_with=self.hive
        )

    def interrupt(self) -> None:
        """Ends the waits that could last hours. A copy on the cluster goes on, and the next run waits for it."""
        for name in ("shell", "spark"):
            if name in vars(self):
                getattr(self, name).interrupt()

    def close(self) -> None:
        for name in ("hive", "hive_for_rows", "ssh"):
            if name in vars(self):
                getattr(self, name).close()
        if "spark" in vars(self):
            self.spark.stop()

    def _hive_session(self, executor: str) -> Session:
        settings = self.site.hive
        if executor == "spark":
            return self.spark
        if executor == "jdbc":
            from bq2hive.systems.hive_jdbc import JdbcSession

            return JdbcSession(settings)
        from bq2hive.systems.hive_thrift import ThriftSession, direct_socket

        open_socket = self.ssh.connect_to if settings.via_ssh else direct_socket
        servers = [(str(settings.host), settings.port)]
        if settings.zookeeper:
            from bq2hive.systems.zookeeper import find_servers

            servers = find_servers(settings.zookeeper, settings.zookeeper_namespace, open_socket)
        for host, port in servers[:-1]:
            try:
                return ThriftSession(settings, host, port, open_socket)
            except Transient:
                continue
        return ThriftSession(settings, *servers[-1], open_socket)
