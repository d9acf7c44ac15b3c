"""A session through a real JDBC driver, in a JVM inside this process."""

from __future__ import annotations

import atexit
import getpass
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bq2hive.core.config.hive_url import without_secrets
from bq2hive.core.config.site import Hive, secret
from bq2hive.core.errors import Failed, Transient
from bq2hive.systems import kerberos
from bq2hive.systems.hive_sessions import Rows, StatementError

_INSTALL = 'Install the extra with pip install "bq2hive[jdbc]", or set `hive.executor: pyhive`, which needs no Java.'
_APACHE_DRIVER = (
    "hive-*", "spark-hive-thriftserver*", "libthrift-*", "libfb303-*", "hadoop-client-*",
    "slf4j-api-*", "jcl-over-slf4j-*", "commons-*",
    "httpc*", "curator-*", "zookeeper-*", "guava-*", "netty-*", "log4j-1.2-api-*", "log4j-api-*", "log4j-core-*",
    "log4j-slf4j*", "spark-common-utils*", "scala-library-*",
)  # fmt: skip
_JVM_OPTIONS = (
    # In UTC no time falls in a gap. -Xrs leaves Ctrl-C to Python.
    "-Duser.timezone=UTC", "-Xrs", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1",
    "-Djavax.security.auth.useSubjectCredsOnly=false", "-Dorg.apache.logging.log4j.level=OFF",
    "-XX:+IgnoreUnrecognizedVMOptions", "--enable-native-access=ALL-UNNAMED",
)  # fmt: skip
# The JVM fills whatever heap it is given before it collects, so it is given what the statements in flight need.
_LEAST_HEAP_BYTES, _COPIES_OF_A_STATEMENT = 384 << 20, 12
_starting = threading.Lock()


class JdbcSession:
    def __init__(self, settings: Hive) -> None:
        if settings.via_ssh:
            raise Failed("A JDBC driver cannot use `hive.via_ssh`.", "Set `hive.executor: pyhive`.", "bad_option")
        if settings.auth == "kerberos":
            kerberos.log_in(settings.kinit)
        self._jpype, self._address = _start_jvm(settings), settings.address
        java = self._jpype.JClass
        java("java.lang.Thread").attachAsDaemon()
        login = java("java.util.Properties")()
        login.setProperty("user", settings.user or getpass.getuser())
        login.setProperty("password", secret(settings.password_env) if settings.password_env else "none")
        try:
            driver = java(settings.jdbc.driver)()
        except (TypeError, ImportError, self._jpype.JException):
            cause = f"The JDBC driver {settings.jdbc.driver} could not be loaded."
            raise Failed(cause, "Name its jars in `hive.jdbc.jars`.", "jdbc_driver") from None
        try:
            self._connection = driver.connect(settings.jdbc.url or url_from_settings(settings), login)
        except self._jpype.JException as error:
            raise _connect_error(
                self._address, without_secrets(str(error.getMessage()), settings.jdbc.url or "")
            ) from None
        if self._connection is None:
            raise Failed(f"{settings.jdbc.driver} does not take this URL.", "Check `hive.jdbc.url`.", "jdbc_driver")
        self._timeout = int(settings.timeout)
        self._statement: Any = None

    def run(self, sql: str, fetch: bool, long: bool) -> Rows:
        self._jpype.JClass("java.lang.Thread").attachAsDaemon()
        try:
            statement = self._statement = self._connection.createStatement()
            try:
                with suppress(self._jpype.JException):
                    statement.setQueryTimeout(self._timeout)
                return _rows(statement.getResultSet()) if statement.execute(sql) and fetch else []
            finally:
                statement.close()
        except self._jpype.JException as error:
            # Hive uses the state for a broken link on its own failed jobs too, so the text decides.
            if any(word in str(error) for word in ("TTransportException", "SocketException", "Connection is closed")):
                raise Transient(
                    f"Hive at {self._address} closed the connection.", "Run again.", "hive_unreachable"
                ) from None
            raise StatementError(str(error.getMessage())) from None

    def cancel(self) -> None:
        with suppress(self._jpype.JException):
            if self._statement:
                self._statement.cancel()

    def close(self) -> None:
        self._jpype.JClass("java.lang.Thread").attachAsDaemon()
        with suppress(self._jpype.JException):
            self._connection.close()


def url_from_settings(hive: Hive) -> str:
    """For Apache's driver. The password is passed beside the URL, never in it."""
    session: dict[str, str] = {}
    if hive.zookeeper:
        session |= {"serviceDiscoveryMode": "zooKeeper", "zooKeeperNamespace": hive.zookeeper_namespace}
    if hive.transport == "http":
        session |= {"transportMode": "http", "httpPath": hive.http_path}
    if hive.auth == "kerberos":
        # The driver insists on a realm, and then takes the right one from the Kerberos configuration.
        principal = hive.service_principal if "@" in hive.service_principal else f"{hive.service_principal}@REALM"
        session |= {"principal": principal.replace("_HOST", hive.host or "_HOST"), "kerberosAuthType": "fromSubject"}
    if hive.auth == "nosasl":
        session["auth"] = "noSasl"
    if hive.tls:
        session["ssl"] = "true"
    return f"jdbc:hive2://{hive.address}/default" + "".join(f";{key}={value}" for key, value in session.items())


def _start_jvm(settings: Hive) -> Any:
    try:
        import jpype
    except ImportError:
        raise Failed("A JDBC driver needs the Python package JPype1.", _INSTALL, "missing_extra") from None
    with _starting:
        if not jpype.isJVMStarted():
            heap = _COPIES_OF_A_STATEMENT * settings.jdbc.statement_bytes * settings.parallel_jobs
            options = [*_JVM_OPTIONS, f"-Xmx{max(heap, _LEAST_HEAP_BYTES) >> 20}m"]
            if "KRB5_CONFIG" in os.environ:
                options.append(f"-Djava.security.krb5.conf={os.environ['KRB5_CONFIG']}")
            try:
                jpype.startJVM(*options, classpath=_jars(settings.jdbc.jars), convertStrings=True, interrupt=False)
            except (jpype.JVMNotFoundException, OSError):
                raise Failed(
                    "A JDBC driver needs Java, and none was found.", "Set JAVA_HOME.", "missing_program"
                ) from None
            if settings.ca_file:
                _trust(jpype, settings.ca_file)
    return jpype


def _jars(named: Sequence[Path]) -> list[str]:
    if absent := [path for path in named if not path.exists()]:
        raise Failed(f"There is no {absent[0]}.", "Check `hive.jdbc.jars`.", "jdbc_driver")
    if named:
        return [str(jar) for path in named for jar in (sorted(path.glob("*.jar")) if path.is_dir() else [path])]
    # On an executor pyspark is a zip, and the jars are under SPARK_HOME.
    spec = find_spec("pyspark")
    homes = [Path(spec.origin).parent] if spec and spec.origin else []
    for home in (*homes, *map(Path, filter(None, [os.environ.get("SPARK_HOME")]))):
        if any(home.glob("jars/hive-jdbc-*")):
            return [str(jar) for pattern in _APACHE_DRIVER for jar in home.glob(f"jars/{pattern}")]
    raise Failed("No JDBC driver is named in `hive.jdbc.jars`, and Spark has none to lend.", _INSTALL, "missing_extra")


def _trust(jpype: Any, ca_file: Path) -> None:
    """Makes the site's CA the JVM's, so that the user needs no Java trust store."""
    java = jpype.JClass
    store = java("java.security.KeyStore").getInstance("JKS")
    store.load(None, None)
    pem = java("java.io.ByteArrayInputStream")(ca_file.read_bytes())
    for number, certificate in enumerate(
        java("java.security.cert.CertificateFactory").getInstance("X.509").generateCertificates(pem)
    ):
        store.setCertificateEntry(str(number), certificate)
    file = java("java.io.File").createTempFile("bq2hive-", ".jks")
    atexit.register(os.unlink, file.getPath())
    with java("java.io.FileOutputStream")(file) as output:
        store.store(output, jpype.JArray(jpype.JChar)("public"))
    java("java.lang.System").setProperty("javax.net.ssl.trustStore", file.getPath())


def _connect_error(address: str, message: str) -> Failed:
    cause = f"The JDBC driver cannot connect to Hive at {address}: {message.rpartition(': ')[2].splitlines()[0][:300]}."
    if any(word in message for word in ("PKIX", "certificate", "SSLHandshake")):
        return Failed(cause, "Name its CA in `hive.ca_file`, and use the host name in the certificate.", "hive_tls")
    if any(word in message for word in ("validating the login", "Unsupported mechanism", "GSS", "code: 401")):
        return Failed(cause, "Check `hive.auth`, `hive.user`, the password and `hive.service_principal`.", "hive_login")
    return Transient(cause, "Check the host, the port and `hive.transport`.", "hive_unreachable")


def _rows(results: Any) -> Rows:
    """With the same Python types that PyHive gives."""
    described = results.getMetaData()
    columns = [(n, _reader(described.getColumnTypeName(n).lower())) for n in range(1, described.getColumnCount() + 1)]
    rows = []
    while results.next():
        rows.append(tuple(None if results.getObject(n) is None else read(results, n) for n, read in columns))
    return rows


def _reader(type_name: str) -> Callable[[Any, int], Any]:
    if type_name == "binary":
        return lambda results, column: bytes(results.getObject(column))
    parse = _PARSERS.get(type_name, int if type_name.endswith("int") else str)
    return lambda results, column: parse(results.getString(column))


_PARSERS: dict[str, Callable[[str], Any]] = {
    "boolean": lambda text: text.lower() in ("true", "1"),
    "float": float,
    "double": float,
    "decimal": Decimal,
    "timestamp": datetime.fromisoformat,
}
