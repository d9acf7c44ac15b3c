"""One site's outside systems. Each is imported and connected on first use, since most commands need only a few."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Transient
from bq2hive.systems.hive import Hive
from bq2hive.systems.hive_sessions import IDLE_JOB_SECONDS, Session, SessionPool
from bq2hive.systems.once import once
from bq2hive.systems.shell import Shell

if TYPE_CHECKING:
    from google.auth.credentials import Credentials

    from bq2hive.systems.bigquery import BigQuery
    from bq2hive.systems.cluster import Cluster
    from bq2hive.systems.read_api import ReadApi
    from bq2hive.systems.spark import SparkApplication
    from bq2hive.systems.ssh import SshConnection
    from bq2hive.systems.storage import Store

# Google's packages import each other in circles, which is not safe from two threads at once.
_importing = threading.RLock()


class Connections:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.run_bytes: int | None = None  # how much the run will read, once that is known
        self._jobs = SessionPool(site.hive.parallel_jobs, IDLE_JOB_SECONDS, self._is_copying)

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
        return Hive(self.site, lambda: self._hive_session(self._executor), self._jobs)

    @once
    def hive_for_lease(self) -> Hive:
        """With a session of its own, a renewal never waits behind the statements of 2,000 tables."""
        return Hive(self.site, lambda: self._hive_session(self._executor))

    @once
    def hive_for_rows(self) -> Hive:
        """Takes the JDBC route's rows. With sessions of its own, long inserts hold up no other statement."""
        return Hive(self.site, lambda: self._hive_session(self.site.hive.executor or "jdbc"), self._jobs)

    def interrupt(self) -> None:
        """Ends the waits that could last hours, and the cluster's jobs behind them."""
        if "spark" in vars(self):
            self.spark.cancel()
        self._jobs.cancel()  # other statements go on, since they tidy up
        if "cluster" in vars(self):
            self.cluster.jobs.interrupt()
            self.cluster.close()
        if "shell" in vars(self):
            self.shell.interrupt()

    def close(self) -> None:
        for name in ("bigquery", "hive", "hive_for_lease", "hive_for_rows", "cluster", "ssh"):
            if name in vars(self):
                getattr(self, name).close()
        if "spark" in vars(self):
            self.spark.stop()

    def _is_copying(self) -> bool:
        return "cluster" in vars(self) and self.cluster.jobs.running

    @property
    def _executor(self) -> str:
        by_driver = self.site.route == "jdbc" or self.site.hive.jdbc.url
        return self.site.hive.executor or ("jdbc" if by_driver else "pyhive")

    def _hive_session(self, executor: str) -> Session:
        settings = self.site.hive
        if executor == "spark":
            return self.spark
        if executor == "jdbc":
            from bq2hive.systems.hive_jdbc import JdbcSession

            return JdbcSession(settings)
        from bq2hive.systems.hive_thrift import ThriftSession, direct_socket

        open_socket = self.ssh.connect_to if settings.via_ssh else direct_socket
        servers = [settings]
        if settings.zookeeper:
            from bq2hive.systems.zookeeper import find_servers

            servers = find_servers(settings, open_socket)
        for server in servers[:-1]:
            try:
                return ThriftSession(server, open_socket)
            except Transient:
                continue
        return ThriftSession(servers[-1], open_socket)
