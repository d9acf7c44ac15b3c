"""The site file: where BigQuery, the bucket, the cluster and Hive are."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ByteSize, Field, model_validator

from bq2hive.core.config.hive_url import address_in, settings_from_url
from bq2hive.core.config.userfiles import AnyCase, LocalFile, LocalPath, OneOrMany, Section
from bq2hive.core.errors import UsageError


def _folder_uri(example: str, pattern: str) -> AfterValidator:
    def check(uri: str) -> str:
        if not re.fullmatch(pattern + r"(/[\w.=@+-]+)*/*", uri, re.ASCII) or "/.." in uri:
            raise ValueError(f"should look like {example}, with only letters, digits and . _ - = @ + in folder names")
        return uri.rstrip("/")

    return AfterValidator(check)


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise ValueError("should be the name of an environment variable, not the secret itself")
    return name


Engine = Annotated[Literal["arrow", "spark"], AnyCase]
Transfer = Annotated[Literal["auto", "distcp", "gsutil", "gcloud", "sftp"], AnyCase]
Reader = Annotated[Literal["hive", "spark", "trino", "impala"], AnyCase]
Port = Annotated[int, Field(ge=1, le=65535)]
Size = Annotated[ByteSize, Field(gt=0)]
Variable = Annotated[str, AfterValidator(_variable_name)]
Settings = dict[Annotated[str, Field(pattern=r"^[\w.:-]+$")], str | bool | int | float]
GIB = 1 << 30
_SHORTEST_MASK_KEY = 16


def secret(variable: str) -> str:
    if variable not in os.environ:
        # The name is left out: someone may have put the secret itself there.
        raise UsageError(
            "The variable named in `password_env` or `passphrase_env` is not set.",
            "Export it.",
        )
    return os.environ[variable]


def as_text(settings: Settings) -> dict[str, str]:
    return {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in settings.items()}


class BigQuery(Section):
    project: str = Field(pattern=r"^[\w.:-]+$")
    """The project of sources that name none."""
    billing_project: str | None = Field(None, pattern=r"^[\w.:-]+$")
    """The project that runs queries and read sessions. Without it, `project`."""
    temp_dataset: str | None = Field(None, pattern=r"^\w+$")
    """A dataset of the billing project for query results. Needed when a view's result is over 10 GB."""
    max_bytes_billed: Size = ByteSize(100 * GIB)
    """The cap on each query."""


class Google(Section):
    credentials_file: LocalFile | None = None
    """A service-account key. Without it, the application default credentials."""
    access_token_file: LocalFile | None = None
    impersonate: str | None = None
    """A service account to act as."""
    paying_project: str | None = Field(None, pattern=r"^[\w.:-]+$")
    """The project that pays when `import` reads a bucket whose requester pays."""
    proxy: str | None = Field(None, pattern=r"^http://[^@\s]+$")
    ca_file: LocalFile | None = None
    bigquery_endpoint: str | None = None
    read_api_endpoint: str | None = None
    storage_endpoint: str | None = None
    iam_endpoint: str | None = None


class Login(Section):
    host: str = Field(min_length=1)
    """A host name, or an alias from the SSH config file."""
    port: Port | None = None
    user: str | None = None
    key_file: LocalFile | None = None
    passphrase_env: Variable | None = None
    password_env: Variable | None = None

    @classmethod
    def from_text(cls, text: str) -> Any:
        match = re.fullmatch(r"(?:(?P<user>.+)@)?(?P<host>[^:]+)(?::(?P<port>\d+))?", text.strip())
        return match.groupdict() if match else {"host": text}


class Ssh(Login):
    jump: Annotated[list[Login], OneOrMany] = []
    """Bastions, nearest first. Without it, the config file's ProxyJump."""
    known_hosts: LocalFile | None = None
    config_file: LocalFile | None = None
    timeout: float = Field(60, gt=0)
    """Seconds of silence after which the connection counts as lost."""


class Keytab(Section):
    principal: str = Field(pattern=r"^[^-]")
    keytab: str


class Master(Section):
    local: bool = False
    """bq2hive runs on the master itself, with no SSH."""
    setup: str | None = None
    """Shell code to run before each command, such as `. /etc/profile`."""
    kinit: Keytab | None = None
    temp_dir: str = "/tmp"
    wave_bytes: Size = ByteSize(20 * GIB)
    """The most that gsutil, gcloud and sftp put on the master's disk at once."""


class Distcp(Section):
    maps: int = Field(20, ge=1)
    queue: str | None = None
    credential_provider: str | None = None
    """A Hadoop credential provider that holds the workers' GCS key, such as jceks://hdfs/user/etl/gcs.jceks."""
    settings: Settings = {}


class Jdbc(Section):
    driver: str = "org.apache.hive.jdbc.HiveDriver"
    jars: Annotated[list[LocalPath], OneOrMany] = []
    """Jars, or folders of jars. Without them, Apache's driver from the pyspark wheel."""
    url: str | None = None
    """Without it, a URL for Apache's driver is built from the other keys."""
    statement_bytes: Size = ByteSize(8 << 20)


class Hive(Section):
    host: str | None = None
    port: Port = 10000
    url: str | None = None
    """The jdbc:hive2:// URL that beeline uses, in place of the keys that it implies."""
    zookeeper: str | None = None
    zookeeper_namespace: str = "hiveserver2"
    auth: Annotated[Literal["none", "nosasl", "ldap", "kerberos"], AnyCase] = "none"
    user: str | None = None
    password_env: Variable | None = None
    service_principal: str = "hive/_HOST"
    kinit: Keytab | None = None
    role: str | None = Field(None, pattern=r"^\w+$")
    """A role to take. Under SQL standard authorisation, only `admin` can carry every grant over a reload."""
    transport: Annotated[Literal["binary", "http"], AnyCase] = "binary"
    http_path: str = "cliservice"
    tls: bool = False
    ca_file: LocalFile | None = None
    via_ssh: bool = False
    """Reach Hive through the SSH connection to the master."""
    timeout: float = Field(3600, gt=0)
    """Seconds to wait for one statement."""
    connections: int = Field(8, ge=1, le=64)
    parallel_jobs: int = Field(4, ge=1, le=64)
    """How many statements that start a Hive job may run at once."""
    timezone: str | None = None
    """HiveServer2's zone, for a server that does not tell."""
    settings: Settings = {}
    executor: Annotated[Literal["pyhive", "jdbc", "spark"], AnyCase] | None = None
    """What runs the statements. Without it, the JDBC driver for the JDBC route and PyHive for the rest."""
    jdbc: Jdbc = Field(default_factory=Jdbc)
    after_publish: Annotated[list[str], OneOrMany] = []
    """Statements to run after a table is published. {table} stands for its quoted name."""

    @model_validator(mode="before")
    @classmethod
    def _expand_url(cls, value: Any) -> Any:
        value = {"url": value} if isinstance(value, str) else value
        if isinstance(value, dict) and isinstance(value.get("url"), str):
            return settings_from_url(value["url"]) | ({"auth": "ldap"} if "password_env" in value else {}) | value
        return value

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not (self.host or self.zookeeper or self.jdbc.url or self.executor == "spark"):
            raise ValueError("needs `host`, `url` or `zookeeper`")
        if self.auth == "ldap" and not (self.user and self.password_env):
            raise ValueError("`auth: ldap` needs `user` and `password_env`")
        if re.search(r"(?i)\b(password|pwd)=", self.jdbc.url or ""):
            raise ValueError("take the password out of `jdbc.url` and name its variable in `password_env`")
        return self

    @property
    def address(self) -> str:
        if self.zookeeper or self.host:
            return self.zookeeper or f"{self.host}:{self.port}"
        return address_in(self.jdbc.url) if self.jdbc.url else "Spark's metastore"


class Spark(Section):
    master: str | None = None
    """Without it, what spark-submit says, or else local[*]."""
    settings: Settings = {}
    jars: Annotated[list[LocalFile], OneOrMany] = []
    connector: str = "maven"
    """`maven` to fetch the BigQuery connector, or `provided` when it is in `jars` or on the cluster."""


class Prices(Section):
    """US dollars."""

    read_per_tib: float = Field(1.10, ge=0)
    query_per_tib: float = Field(6.25, ge=0)
    egress_per_gib: float = Field(0.12, ge=0)
    hdfs_replication: int = Field(3, ge=1)
    reader_in_google: bool = False
    """bq2hive, or its Spark executors, run in the data's Google region."""


class Tuning(Section):
    workers: int = Field(default_factory=lambda: len(_cores()), ge=1, le=512)
    file_bytes: Size = ByteSize(256 << 20)
    compression: Annotated[Literal["auto", "snappy", "gzip", "zstd"], AnyCase] = "auto"
    large_table_bytes: Size = ByteSize(GIB)
    """From this size on a table resumes after a crash, and is searched for values that Hive cannot hold first."""
    read_bytes: Size = ByteSize(4 * GIB)
    """Partitions share one read up to this size."""
    slice_bytes: Size = ByteSize(1024 * GIB)
    """A larger table or partition is read in slices, so that each ends within a read session's six hours."""
    force_above_bytes: Size = ByteSize(50 * GIB)
    """A change of the manifest that reloads more than this needs --force."""
    attempts: int = Field(5, ge=1, le=20)
    first_retry_seconds: float = Field(1, ge=0)
    lease_seconds: int = Field(300, ge=3)
    finish_pause_seconds: float = Field(10, ge=0)
    """How long `finish` lets queries that have begun find their files, before it moves those."""


def _cores() -> Any:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


class Site(Section):
    bigquery: BigQuery
    hive: Hive
    google: Google = Field(default_factory=Google)
    engine: Engine = "arrow"
    spark: Spark = Field(default_factory=Spark)
    route: Annotated[Literal["files", "jdbc"], AnyCase] = "files"
    staging: Annotated[str, _folder_uri("gs://bucket/folder", r"gs://[a-z0-9][\w.-]+")] | None = None
    keep_staging: bool = False
    ssh: Ssh | None = None
    master: Master = Field(default_factory=Master)
    transfer: Transfer = "auto"
    distcp: Distcp = Field(default_factory=Distcp)
    bandwidth: Size | None = None
    """Bytes a second for all copies to the cluster together."""
    warehouse: Annotated[str, _folder_uri("hdfs:///data/bigquery", r"[a-z0-9]+://[\w.:@-]*/[\w.=@+-]+")] | None = None
    readers: Annotated[list[Reader], OneOrMany] = ["hive", "spark", "trino"]
    """The engines that will query the tables. Hive is always one."""
    mask_key_env: Variable = "BQ2HIVE_MASK_KEY"
    """The environment variable that holds the key for `mask: hash`."""
    prices: Prices = Field(default_factory=Prices)
    tuning: Tuning = Field(default_factory=Tuning)
    state_dir: LocalPath = Field(Path(".bq2hive"), validate_default=True)

    @model_validator(mode="after")
    def _default_route_is_complete(self) -> Self:
        if self.route == "files" and (lacking := self.lacks_for_files()):
            raise ValueError(f"the files route needs {lacking}; with only a Hive URL, set `route: jdbc`")
        if self.bandwidth and self.transfer in ("gsutil", "gcloud"):
            raise ValueError(f"{self.transfer} cannot keep to `bandwidth`; use `transfer: distcp` or `sftp`")
        if self.hive.via_ssh and not self.ssh:
            raise ValueError("`hive.via_ssh` needs `ssh`")
        return self

    def mask_key(self) -> bytes | None:
        key = os.environb.get(self.mask_key_env.encode())
        if key is not None and len(key) < _SHORTEST_MASK_KEY:
            cause = f"The key in the variable that `mask_key_env` names is shorter than {_SHORTEST_MASK_KEY} bytes."
            raise UsageError(cause, "Make one with `openssl rand -hex 32`, and keep it safe.")
        return key

    @property
    def needs_bucket(self) -> bool:
        return self.transfer != "sftp" or self.engine == "spark"

    @property
    def may_use_distcp(self) -> bool:
        return self.transfer in ("auto", "distcp")

    @property
    def reaches_the_master(self) -> bool:
        return bool(self.ssh or self.master.local)

    def lacks_for_files(self) -> str:
        present = {
            "staging": self.staging or not self.needs_bucket,
            "ssh": self.reaches_the_master,
            "warehouse": self.warehouse,
        }
        return " and ".join(f"`{key}`" for key, value in present.items() if not value)
