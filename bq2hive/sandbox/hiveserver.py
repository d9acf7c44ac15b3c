"""HiveServer2: Apache's on HDFS, or Spark's Thrift Server on the local disk.

No setting here affects how Apache Hive reads a file, so what the tests see is what a user's Hive does.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from bq2hive.sandbox import production, toolchain, yarn
from bq2hive.sandbox.hadoop import QUICK_JVM, spark_home, write_configuration
from bq2hive.sandbox.processes import LOOPBACK, Server, free_port, start

METASTORE_URI = "metastore.uri"
# Hive's own defaults. With ACID on, Derby compiles a class for each lock, and every statement takes twice as long.
WITHOUT_ACID = {
    "hive.support.concurrency": "false",
    "hive.txn.manager": "org.apache.hadoop.hive.ql.lockmgr.DummyTxnManager",
}
_LOG4J2 = """rootLogger.level=warn
rootLogger.appenderRef.console.ref=console
appender.console.type=Console
appender.console.name=console
appender.console.layout.type=PatternLayout
appender.console.layout.pattern=%d %p %c{1}: %m%n
"""


def start_apache_hive(
    root: Path, version: str, timezone: str, file_system: str, more: Mapping[str, object] = {}, on_yarn: bool = False
) -> Server:
    """On YARN it is a user of its own, and runs its jobs with Tez where the jars allow."""
    home, port = root / "hive", free_port()
    on_tez = on_yarn and version in toolchain.HIVE_JARS_WITH_TEZ
    jars = toolchain.jars(f"hive-{version}", (toolchain.HIVE_JARS_WITH_TEZ if on_tez else toolchain.HIVE_JARS)[version])
    settings = _common_settings(home, port) | {
        "fs.defaultFS": file_system,
        "hadoop.tmp.dir": home / "tmp",
        "hadoop.bin.path": root / "bin" / "hadoop",
        "hive.metastore.warehouse.dir": f"{file_system}/user/hive/warehouse",
        "hive.exec.scratchdir": "/tmp/hive",
        "dfs.replication": 1,
        "dfs.client.block.write.locateFollowingBlock.initial.delay.ms": 5,
        "dfs.client.block.write.locateFollowingBlock.retries": 12,
        "datanucleus.schema.autoCreateAll": "true",
        "hive.metastore.schema.verification": "false",
        "mapreduce.framework.name": "local",
        "mapreduce.jobtracker.staging.root.dir": home / "staging",
        "mapreduce.task.io.sort.mb": 16,
        "hive.execution.engine": "mr",
        "hive.exec.submitviachild": "false",
        "hive.exec.submit.local.task.via.child": "false",
        "hive.auto.convert.join": "false",
        "hive.async.log.enabled": "false",
        "hive.server2.webui.port": 0,
        "hive.notification.event.poll.interval": "0s",
        "hive.metastore.event.db.notification.api.auth": "false",
        "hive.scheduled.queries.executor.enabled": "false",
        "hive.server2.materializedviews.registry.impl": "DUMMY",
        "hive.exec.counters.pull.interval": 50,
        "sandbox.metastore.port": free_port(),
    }
    if version == "3.1":
        # Only this version's jars hold the code that creates the tables for ACID.
        settings |= {
            "hive.support.concurrency": "true",
            "hive.txn.manager": "org.apache.hadoop.hive.ql.lockmgr.DbTxnManager",
            "hive.lock.sleep.between.retries": "1s",
        }
    settings |= (yarn.tez_settings(jars, timezone) if on_tez else {}) | dict(more)
    write_configuration(home / "hive-site.xml", settings)
    write_configuration(home / "core-site.xml", more)
    (home / METASTORE_URI).write_text(f"thrift://{LOOPBACK}:{settings['sandbox.metastore.port']}")
    java_bin, extra = toolchain.jdk(8), filter(None, [settings.pop("sandbox.class.path", None)])
    class_path = os.pathsep.join(map(str, [home, *extra, *jars.glob("hive-exec-*.jar"), *sorted(jars.glob("*.jar"))]))
    sources = [toolchain.JAVA_SOURCES / f"{name}.java" for name in ("LoopbackHiveServer", "RangerStandIn", "Policies")]
    toolchain.call([java_bin / "javac", "-proc:none", "-cp", class_path, "-d", home, *sources])
    command: list[str | Path] = [
        java_bin / "java",
        "-Xmx3g",
        *_jvm_options(home, timezone),
        f"-Dsandbox.policies={root / 'policies.json'}",
        "-cp",
        class_path,
        "LoopbackHiveServer",
    ]
    env = {"HADOOP_USER_NAME": production.SERVICE_USER} if on_yarn else {}
    return start(root, "hive", int(str(settings["hive.server2.thrift.port"])), command, **env)


def start_spark_thrift_server(root: Path, timezone: str, more: Mapping[str, object]) -> Server:
    home, port = root / "hive", free_port()
    write_configuration(
        home / "hive-site.xml", {**_common_settings(home, port), "hive.exec.scratchdir": home / "tmp", **more}
    )
    (home / "java-opts").write_text("\n".join(f'"{option}"' for option in _jvm_options(home, timezone)))
    settings = {
        "spark.driver.host": LOOPBACK,
        "spark.driver.bindAddress": LOOPBACK,
        "spark.driver.memory": "2g",
        "spark.ui.enabled": "false",
        "spark.local.dir": home / "local",
        "spark.sql.warehouse.dir": home / "warehouse",
        "spark.sql.shuffle.partitions": 2,
        # On a rehearsal's tables, compiling and describing a query takes longer than running it.
        "spark.sql.adaptive.enabled": "false",
        "spark.sql.codegen.factoryMode": "NO_CODEGEN",
        "spark.sql.codegen.wholeStage": "false",
        "spark.sql.ui.explainMode": "simple",
        # Unlike Hive, Spark prints a timestamp in the session's zone and refuses old dates until told their calendar.
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.datetime.java8API.enabled": "true",
        "spark.sql.parquet.datetimeRebaseModeInRead": "CORRECTED",
        "spark.sql.parquet.int96RebaseModeInRead": "CORRECTED",
        "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
        "spark.sql.parquet.int96RebaseModeInWrite": "CORRECTED",
    }
    command: list[str | Path] = [spark_home() / "bin" / "spark-submit", "--master", "local[*]"]
    command += [f"--conf={name}={value}" for name, value in settings.items()]
    command += [f"--conf={name}={value}" for name, value in more.items() if name.startswith("spark.")]
    command += ["--class", "org.apache.spark.sql.hive.thriftserver.HiveThriftServer2", "spark-internal"]
    env = {"SPARK_HOME": str(spark_home()), "SPARK_CONF_DIR": str(home), "SPARK_LOCAL_IP": LOOPBACK}
    return start(root, "hive", port, command, PYSPARK_PYTHON=sys.executable, **env)


def _common_settings(home: Path, port: int) -> dict[str, object]:
    return {
        "javax.jdo.option.ConnectionURL": f"jdbc:derby:{home}/metastore;create=true",
        "hive.server2.thrift.port": port,
        "hive.server2.thrift.bind.host": LOOPBACK,
        "hive.server2.enable.doAs": "false",
        "hive.hmshandler.retry.interval": "200ms",
        "hive.exec.local.scratchdir": home / "scratch",
        "hive.downloaded.resources.dir": home / "resources" / "${hive.session.id}",
        "hive.querylog.location": home / "queries",
        "hive.server2.logging.operation.enabled": "false",
    }


def _jvm_options(home: Path, timezone: str) -> list[str]:
    (home / "log4j2.properties").write_text(_LOG4J2)
    return [
        *QUICK_JVM,
        "-XX:ReservedCodeCacheSize=256m",
        "-XX:+ExitOnOutOfMemoryError",
        f"-Duser.timezone={timezone}",
        "-Dfile.encoding=UTF-8",
        "-Dderby.system.durability=test",
        # Concurrent DDL can deadlock Derby on its table of sequences. Hive then tries again, but only after this wait.
        "-Dderby.locks.deadlockTimeout=1",
        f"-Dlog4j.configurationFile={home / 'log4j2.properties'}",
    ]
