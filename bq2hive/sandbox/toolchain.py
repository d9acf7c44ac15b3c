"""Fetches the programs that the sandbox runs, once, into a cache folder."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bq2hive.core.errors import UsageError

GSUTIL = "gsutil==5.38"
JAVA_SOURCES = Path(__file__).with_name("java")
FAKE_GCS_SERVER = "github.com/fsouza/fake-gcs-server@v1.56.1"


@dataclass(frozen=True)
class JarSet:
    """Maven artifacts (group:name:version) and the jars to delete afterwards."""

    artifacts: tuple[str, ...]
    drop: tuple[str, ...] = ()


def _hadoop(version: str, *extra: str) -> tuple[str, ...]:
    clients = ("mapreduce-client-core", "mapreduce-client-common", "mapreduce-client-jobclient")
    names = ("common", "hdfs-client", *clients, *extra)
    return tuple(f"org.apache.hadoop:hadoop-{name}:{version}" for name in names)


def _hive(version: str, *extra: str) -> tuple[str, ...]:
    return tuple(f"org.apache.hive:hive-{name}:{version}" for name in ("service", "exec", *extra))


def _tez(version: str) -> tuple[str, ...]:
    return tuple(f"org.apache.tez:tez-{name}:{version}" for name in ("dag", "mapreduce", "runtime-library"))


_RIVAL_LOGGERS = ("slf4j-log4j12-*", "slf4j-reload4j-*", "logback-*")
HIVE_JARS = {
    "2.3": JarSet(_hadoop("2.10.2") + _hive("2.3.10"), _RIVAL_LOGGERS),
    "3.1": JarSet(_hadoop("3.1.0") + _hive("3.1.3"), (*_RIVAL_LOGGERS, "hadoop-hdfs-2.*")),
    "4.0": JarSet(
        _hadoop("3.3.6", "hdfs") + _hive("4.0.1", "standalone-metastore-server") + _tez("0.10.4"),
        (*_RIVAL_LOGGERS, "hadoop-client-api-*"),
    ),
}
HIVE_JARS_WITH_TEZ = {
    "3.1": JarSet(
        _hadoop("3.1.0", "yarn-client", "yarn-api", "yarn-common") + _hive("3.1.3") + _tez("0.9.1"),
        HIVE_JARS["3.1"].drop,
    ),
    "4.0": HIVE_JARS["4.0"],
}
HADOOP_JARS = JarSet(_hadoop("3.5.0", "hdfs", "distcp"))
_YARN = ("resourcemanager", "nodemanager", "timelineservice")
YARN_JARS = JarSet(
    _hadoop("3.5.0", "hdfs", "distcp", "mapreduce-client-app", "mapreduce-client-shuffle")
    + tuple(f"org.apache.hadoop:hadoop-yarn-server-{name}:3.5.0" for name in _YARN)
    + ("org.bouncycastle:bcpkix-jdk18on:1.82",)  # of the version that Hadoop has of its sister jar
)
ZETASQL_JARS = JarSet(
    tuple(f"com.google.zetasql:zetasql-{name}:2024.03.1" for name in ("client", "types", "jni-channel")),
    ("protobuf-javalite-*",),
)
JAVASSIST = "org.javassist:javassist:3.30.2-GA"
GCS_CONNECTOR = "com.google.cloud.bigdataoss:gcs-connector:4.0.4:jar:shaded"
BIGQUERY_CONNECTOR = "com.google.cloud.spark:spark-3.5-bigquery:0.42.1"
TRINO = "io.trino:trino-server:476:tar.gz"
_EXCLUDED = (
    "org.pentaho:*",
    "org.apache.hbase:*",
    "org.apache.spark:*",
    "org.apache.slider:*",
    "org.apache.twill:*",
    "co.cask.tephra:*",
    "org.pac4j:*",
    "*:javax.el",
    "*:jdk.tools",
    "*:hive-llap-server",
)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "bq2hive"
    return Path(os.environ.get("BQ2HIVE_CACHE", default))


def program(name: str, needed_for: str) -> str:
    if found := shutil.which(name):
        return found
    raise UsageError(f"`{name}` is not on the PATH, and {needed_for} needs it.", f"Install {name}.")


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """The cache's folder `name`, built by the first caller while the others wait."""
    folder = cache_folder() / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            print(f"Fetching {name} into {folder.parent} (first use only)", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
            (folder / ".complete").touch()
    return folder


def call(command: Sequence[str | Path], **env: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    if done.returncode:
        tail = "\n".join((done.stdout + done.stderr).splitlines()[-15:])
        raise UsageError(f"{Path(command[0]).name} failed while the sandbox was set up:\n{tail}")


def _dependency(coordinates: str) -> str:
    parts = zip(("groupId", "artifactId", "version"), coordinates.split(":"), strict=True)
    exclusions = "".join(
        "<exclusion><groupId>{}</groupId><artifactId>{}</artifactId></exclusion>".format(*item.split(":"))
        for item in _EXCLUDED
    )
    tags = "".join(f"<{tag}>{value}</{tag}>" for tag, value in parts)
    return f"<dependency>{tags}<exclusions>{exclusions}</exclusions></dependency>"


def jars(name: str, wanted: JarSet) -> Path:
    def build(folder: Path) -> None:
        folder.mkdir()
        pom = folder / "pom.xml"
        pom.write_text(
            "<project><modelVersion>4.0.0</modelVersion><groupId>sandbox</groupId>"
            "<artifactId>jars</artifactId><version>1</version><dependencies>"
            f"{''.join(map(_dependency, wanted.artifacts))}</dependencies></project>"
        )
        maven = program("mvn", "a sandbox with Apache Hive")
        options = (f"-DoutputDirectory={folder}", "-DincludeScope=runtime")
        call([maven, "-q", "-B", "-f", pom, "dependency:copy-dependencies", *options])
        for pattern in wanted.drop:
            for jar in folder.glob(pattern):
                jar.unlink()

    return cached(f"{name}-{_hash(wanted)}", build)


def shaded_jar(coordinates: str) -> Path:
    """A jar that holds all of its dependencies."""

    def build(folder: Path) -> None:
        maven = program("mvn", "fetching Google's connectors")
        call([maven, "-q", "-B", "dependency:copy", f"-Dartifact={coordinates}", f"-DoutputDirectory={folder}"])

    return next(cached("-".join(coordinates.split(":")[1:3]), build).glob("*.jar"))


def trino() -> Path:
    """Trino's server, with no plug-in but that for Hive."""

    def build(folder: Path) -> None:
        maven = program("mvn", "fetching Trino")
        call([maven, "-q", "-B", "dependency:copy", f"-Dartifact={TRINO}", f"-DoutputDirectory={folder}"])
        archive = next(folder.glob("*.tar.gz"))
        # Its plug-ins share jars by hard links, so one cannot be unpacked alone.
        call(["tar", "-x", "-f", archive, "-C", folder, "--strip-components=1"])
        archive.unlink()
        for plugin in set(folder.glob("plugin/*")) - {folder / "plugin/hive"}:
            shutil.rmtree(plugin)

    return cached("-".join(TRINO.split(":")[1:3]), build)


def jdk(version: int) -> Path:
    """The bin folder of an older JDK: Apache Hive up to 4.0 runs on 8, and Spark 3.5 on 17."""
    variable = f"BQ2HIVE_JAVA{version}_HOME"
    if home := os.environ.get(variable):
        return Path(home) / "bin"
    return _from_conda_forge(f"java{version}", f"openjdk={version}", f"Java {version} (unless {variable} is set)")


def python(*versions: str) -> Path:
    """The first of these Pythons that is installed and can make environments. Without any, the first is fetched."""
    for version in versions:
        if sys.version.startswith(f"{version}."):
            return Path(sys.executable)
        # Each is tried, because a version manager's stub is on the PATH whether or not it works.
        for found in filter(None, (shutil.which(f"python{version}", path=folder) for folder in os.get_exec_path())):
            if not subprocess.run([found, "-c", "import ensurepip"], capture_output=True).returncode:
                return Path(found)
    wanted = versions[0]
    return _from_conda_forge(f"python{wanted}", f"python={wanted}", f"Python {wanted}") / "python"


def environment(name: str, interpreter: Callable[[], Path], requirements: Sequence[str]) -> Path:
    """The bin folder of a Python environment with these packages."""

    def build(folder: Path) -> None:
        call([interpreter(), "-m", "venv", folder])
        call([folder / "bin/pip", "install", "-q", *requirements])

    return cached(f"{name}-{_hash(requirements)}", build) / "bin"


def gsutil() -> Path:
    """gsutil pins an old google-auth and has no build for Python 3.15, so it gets an environment of its own."""
    return environment("gsutil", lambda: python("3.14", "3.13", "3.12", "3.11"), [GSUTIL]) / "gsutil"


def _from_conda_forge(name: str, package: str, described: str) -> Path:
    def build(folder: Path) -> None:
        mamba = program("micromamba", f"fetching {described}")
        call([mamba, "create", "-q", "-y", "-p", folder, "-c", "conda-forge", package])

    return cached(name, build) / "bin"


def _hash(wanted: object) -> str:
    return hashlib.sha256(repr(wanted).encode()).hexdigest()[:8]


def fake_gcs_server() -> Path:
    def build(folder: Path) -> None:
        call([program("go", "a sandbox with Apache Hive"), "install", FAKE_GCS_SERVER], GOBIN=str(folder))

    return cached("fake-gcs-server", build) / "fake-gcs-server"
