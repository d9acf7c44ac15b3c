"""The one Spark application of a run: its session, the BigQuery connector, and Spark as a way to run DDL."""

from __future__ import annotations

import base64
import logging
import os
import pickle
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from enum import Enum
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bq2hive.core.config.site import Site, as_text
from bq2hive.core.errors import Failed, Transient
from bq2hive.core.model.schema import PARTITION_TIME, TableName
from bq2hive.systems.hive_sessions import Rows, StatementError

log = logging.getLogger(__name__)
CONNECTOR_VERSIONS = {"3.5": "0.42.1", "4.0": "0.45.0", "4.1": "0.45.0"}
_NEWEST_CONNECTOR = "4.1"
_INSTALL = 'Install the extra: pip install "bq2hive[spark]"'
_SETTINGS = {
    "spark.scheduler.mode": "FAIR",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.datetime.java8API.enabled": "true",
    "spark.sql.execution.arrow.maxRecordsPerBatch": "20000",
    "spark.sql.ui.explainMode": "simple",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "OFF",
    "spark.redaction.regex": "(?i)secret|password|token|access[.]?key|credentials",
    # Otherwise a table that Spark has only read would gain properties in Spark's own format.
    "spark.sql.hive.caseSensitiveInferenceMode": "NEVER_INFER",
}
# On a run this small, the JVM's optimising compiler takes more time than it gives back.
_BRIEF_RUN_BYTES = 512 << 20


class CodeGeneration(Enum):
    """How much code Spark compiles for a read, as the settings of a session."""

    FULL = dict[str, str]()
    # Whole-stage code closes each batch, after which the connector cannot load a struct from the next.
    FOR_STRUCTS = {"spark.sql.codegen.wholeStage": "false"}
    # Compiling for a small table takes longer than reading it.
    NONE = FOR_STRUCTS | {"spark.sql.codegen.factoryMode": "NO_CODEGEN", "spark.sql.adaptive.enabled": "false"}


class BeyondTheConnector(Exception):
    """The connector cannot carry this read unchanged."""


def connector_coordinates(spark_version: str) -> str:
    series = ".".join(spark_version.split(".")[:2])
    if series not in CONNECTOR_VERSIONS and series.startswith("4."):
        series = _NEWEST_CONNECTOR  # Google's newest; it has none of its own for a later Spark 4
    if series not in CONNECTOR_VERSIONS:
        cause = f"Spark {spark_version} is not supported; bq2hive needs 3.5 or 4."
        raise Failed(cause, "Use such a Spark, or `engine: arrow`.", "unsupported_spark")
    return f"com.google.cloud.spark:spark-{series}-bigquery:{CONNECTOR_VERSIONS[series]}"


def _require_python_tasks_work(spark_version: str) -> None:
    from pyspark import cloudpickle

    if find_spec("pandas") is None:
        raise Failed("The Spark engine needs pandas.", _INSTALL, "missing_extra")
    try:
        cloudpickle.dumps(lambda: None)
    except (RecursionError, pickle.PicklingError):
        cause = f"pyspark {spark_version} does not work on Python {sys.version_info.major}.{sys.version_info.minor}."
        raise Failed(cause, "Use Python 3.11, a later Spark, or `engine: arrow`.", "unsupported_spark") from None


def _start_up_settings(site: Site, coordinates: str, run_bytes: int | None) -> dict[str, str]:
    """Also sets the variables that Spark reads from the environment."""
    settings = _SETTINGS | {"spark.app.name": "bq2hive"}
    if site.engine == "spark" and site.spark.connector == "maven":
        settings["spark.jars.packages"] = coordinates
    if site.spark.jars:
        settings["spark.jars"] = ",".join(map(str, site.spark.jars))
    if site.hive.executor == "spark":
        settings["spark.sql.catalogImplementation"] = "hive"
    if site.google.access_token_file or site.google.credentials_file:
        os.environ.setdefault("NO_GCE_CHECK", "true")  # with a login given, nothing need ask a metadata server
    submitted = "PYSPARK_GATEWAY_PORT" in os.environ
    if master := site.spark.master or (None if submitted else "local[*]"):
        settings["spark.master"] = master
        if master.startswith("local"):
            os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
            os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
            if run_bytes is not None and run_bytes < _BRIEF_RUN_BYTES:
                settings["spark.driver.defaultJavaOptions"] = "-XX:TieredStopAtLevel=1"
    return settings | as_text(site.spark.settings)


class SparkApplication:
    def __init__(self, site: Site, run_bytes: int | None = None) -> None:
        try:
            import pyspark
        except ImportError:
            raise Failed("Spark needs pyspark.", _INSTALL, "missing_extra") from None
        self._site = site
        self._folder = tempfile.TemporaryDirectory(prefix="bq2hive-spark-")
        coordinates = connector_coordinates(pyspark.__version__)
        if site.engine == "spark":
            _require_python_tasks_work(pyspark.__version__)
        log.info("Starting Spark %s", pyspark.__version__)
        builder = pyspark.sql.SparkSession.builder.config(map=dict(_start_up_settings(site, coordinates, run_bytes)))
        try:
            self.session = builder.getOrCreate()
        except Exception as error:
            cause = f"Spark did not start: {_first_line(error)}"
            raise Failed(
                cause, "Check Java, `spark.master`, and that the connector can be fetched.", "spark_failed"
            ) from None
        self._readers = {kind: self.session.newSession() for kind in CodeGeneration}
        for kind, reader in self._readers.items():
            for name, value in kind.value.items():
                reader.conf.set(name, value)

    def ship_package(self) -> None:
        """So that executors run the very code that the driver does."""
        package, archive = Path(__file__).parents[1], Path(self._folder.name) / "bq2hive.zip"
        with zipfile.ZipFile(archive, "w") as zipped:
            for file in package.rglob("*.py"):
                zipped.write(file, file.relative_to(package.parent))
        self.session.sparkContext.addPyFile(str(archive))

    def table(
        self,
        name: TableName,
        columns: Sequence[str],
        condition: str,
        snapshot_ms: int | None,
        streams: int,
        code: CodeGeneration,
    ) -> Any:
        site = self._site
        options = {
            "parentProject": site.bigquery.billing_project or site.bigquery.project,
            "project": name.project,
            "dataset": name.dataset,
            "table": name.table,
            "filter": condition,
            "snapshotTimeMillis": snapshot_ms,
            "maxParallelism": streams,
            "preferredMinParallelism": streams,
            "arrowCompressionCodec": "LZ4_FRAME" if site.prices.reader_in_google else "ZSTD",
            "allowMapTypeConversion": "false",
            "enableArrowTimestampRebase": "false",
            "enableReadSessionCaching": "false",
            "cacheExpirationTimeInMinutes": "0",
            "bigQueryHttpEndpoint": site.google.bigquery_endpoint,
            "bigQueryStorageGrpcEndpoint": site.google.read_api_endpoint,
            "proxyAddress": site.google.proxy,
        }
        given = {key: str(value) for key, value in (options | self._credential_options()).items() if value}
        frame = self._readers[code].read.format("bigquery").options(**given).load()
        if PARTITION_TIME in columns and PARTITION_TIME not in frame.columns:
            raise BeyondTheConnector  # some versions add this column, but 0.42.1 has no way to read it
        whole = not columns or list(columns) == frame.columns
        return frame if whole else frame.selectExpr(*(f"`{column}`" for column in columns))

    def run(self, sql: str, fetch: bool, long: bool) -> Rows:
        """As a Hive session. Spark's sessions share one set of settings, and need none of Hive's."""
        if sql.startswith("SET hive.exec.default.partition.name="):
            return []
        try:
            frame = self.session.sql(sql)
            if not fetch:
                return []
            # Python's side would turn a timestamp into this machine's zone, and fails on the year 1.
            kinds, frame = frame.dtypes, frame.toDF(*(f"c{number}" for number in range(len(frame.columns))))
            items = [
                f"CAST(c{n} AS STRING)" if kind in ("timestamp", "date") else f"c{n}"
                for n, (_, kind) in enumerate(kinds)
            ]
            rows = frame.selectExpr(*items).collect()
        except Exception as error:
            raise StatementError(_first_line(error)) from None
        return [tuple(_as_pyhive(value, kind) for value, (_, kind) in zip(row, kinds, strict=True)) for row in rows]

    def cancel(self) -> None:
        self.session.sparkContext.cancelAllJobs()

    def close(self) -> None:
        """As a session it has nothing to close; `stop` ends the application."""

    def stop(self) -> None:
        self.session.stop()
        self._folder.cleanup()

    def _credential_options(self) -> dict[str, str]:
        """As options of the read, which Spark hides, and never as settings or arguments, which it shows."""
        google = self._site.google
        options = {"gcpImpersonationServiceAccount": google.impersonate or ""}
        if google.access_token_file:
            options["gcpAccessToken"] = google.access_token_file.read_text().strip()
        elif google.credentials_file:
            options["credentials"] = base64.b64encode(google.credentials_file.read_bytes()).decode()
        return options


@contextmanager
def errors(doing: str) -> Iterator[None]:
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException

    try:
        yield
    except (Py4JError, PySparkException) as error:
        text = str(error)
        if "DATA_SOURCE_NOT_FOUND" in text:
            remedy = "Set `spark.connector: maven`, or put its jar in `spark.jars`."
            raise Failed("Spark does not have the BigQuery connector.", remedy, "spark_failed") from None
        cause = f"{doing}: Spark failed: {_first_line(error)}"
        if "PKIX" in text:
            remedy = "Name a trust store with -Djavax.net.ssl.trustStore in Spark's extraJavaOptions."
            raise Failed(cause, remedy, "spark_failed") from None
        if any(word in text for word in ("PERMISSION_DENIED", "UNAUTHENTICATED", "INVALID_ARGUMENT", "Access Denied")):
            raise Failed(cause, "Check what the executors' login may read.", "spark_failed") from None
        raise Transient(cause, "The executors' logs have the detail.", "spark_failed") from None


def _first_line(error: Exception) -> str:
    java = getattr(error, "java_exception", None)
    lines = (str(java.toString()) if java is not None else str(error)).strip().splitlines()
    return (lines or [type(error).__name__])[0][:400]


def _as_pyhive(value: Any, kind: str) -> Any:
    if value is not None and kind == "timestamp":
        return datetime.fromisoformat(value)
    return bytes(value) if isinstance(value, bytearray) else value
