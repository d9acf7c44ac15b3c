"""A one-node HDFS, and the `hadoop` and `hdfs` commands of the sandbox's master."""

from __future__ import annotations

import getpass
import os
import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from xml.sax.saxutils import escape

from bq2hive.core.errors import UsageError
from bq2hive.sandbox import toolchain
from bq2hive.sandbox.processes import LOOPBACK, Server, free_port, start

# Short-lived JVMs on a small machine start sooner without the optimising compiler.
QUICK_JVM = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Djava.net.preferIPv4Stack=true")
JVM_OPTIONS = (
    *QUICK_JVM,
    "--add-opens=java.base/java.lang=ALL-UNNAMED",
    "--enable-native-access=ALL-UNNAMED",
    "--sun-misc-unsafe-memory-access=allow",
)
WAREHOUSE = "/data/bigquery"
_ARCHIVE = "classes.jsa"
_LOG4J = """log4j.rootLogger=WARN,console
log4j.appender.console=org.apache.log4j.ConsoleAppender
log4j.appender.console.target=System.err
log4j.appender.console.layout=org.apache.log4j.PatternLayout
log4j.appender.console.layout.ConversionPattern=%d %p %c{1}: %m%n
log4j.logger.org.apache.hadoop.util.NativeCodeLoader=ERROR
log4j.logger.org.apache.hadoop.yarn.client.api.impl.YarnClientImpl=INFO
"""


@dataclass(frozen=True)
class Hadoop:
    """`java` is the start of a command that runs one of its classes."""

    java: list[str]
    class_path: list[str]


def write_configuration(path: Path, settings: Mapping[str, object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    properties = "".join(
        f"<property><name>{name}</name><value>{escape(str(value))}</value></property>\n"
        for name, value in settings.items()
    )
    path.write_text(f"<configuration>\n{properties}</configuration>\n")


def spark_home() -> Path:
    spec = find_spec("pyspark")
    if spec is None or spec.origin is None:
        raise UsageError("The sandbox needs pyspark.", 'Install the extra: pip install "bq2hive[sandbox]"')
    return Path(spec.origin).parent


def install_local_commands(root: Path) -> None:
    """`hadoop fs` on the local file system, from the jars in the pyspark wheel."""
    write_configuration(root / "hadoop" / "core-site.xml", {})
    jars = spark_home() / "jars"
    wanted = ("hadoop-client-*", "slf4j-api-*", "jcl-over-slf4j-*", "commons-logging-*", "log4j-*")
    _install_commands(root, [str(jar) for pattern in wanted for jar in jars.glob(pattern)])
    rehearse(root, "fs", "-put", root / "hadoop" / "core-site.xml", root / "hadoop" / "rehearsal")


def rehearse(root: Path, *arguments: str | Path) -> None:
    """Archives the classes that this command loads, which halves the start-up of later ones. It may fail."""
    record = f"-XX:ArchiveClassesAtExit={root / 'hadoop' / _ARCHIVE}"
    subprocess.run(
        [root / "bin" / "hadoop", *arguments], capture_output=True, env=os.environ | {"HADOOP_CLASS_SHARING": record}
    )


def install_commands(root: Path, with_yarn: bool) -> Hadoop:
    conf = root / "hadoop"
    jars = toolchain.jars("hadoop", toolchain.YARN_JARS if with_yarn else toolchain.HADOOP_JARS)
    class_path = [f"{jars}/*", str(toolchain.shaded_jar(toolchain.GCS_CONNECTOR))]
    if with_yarn:
        return _install_commands(root, class_path)
    javac, jar = (toolchain.program(name, "a sandbox with Apache Hive") for name in ("javac", "jar"))
    toolchain.call([javac, "-proc:none", "-cp", f"{jars}/*", "-d", conf, toolchain.JAVA_SOURCES / "SplitAsOnYarn.java"])
    own_jar = conf / "splitter.jar"  # Java archives no class that comes from a folder
    toolchain.call([jar, "cf", own_jar, "-C", conf, "SplitAsOnYarn.class"])
    return _install_commands(root, [*class_path, str(own_jar)], "-Ddistcp.uniformsize.strategy.impl=SplitAsOnYarn")


def start_hdfs(root: Path, hadoop: Hadoop, gcs_url: str, more: Mapping[str, object]) -> tuple[str, list[Server]]:
    """Returns the file system's URI and its servers."""
    conf, port, data_port = root / "hadoop", free_port(), free_port()
    uri = f"hdfs://{LOOPBACK}:{port}"
    write_configuration(
        conf / "core-site.xml",
        {
            "fs.defaultFS": uri,
            "hadoop.tmp.dir": conf / "tmp",
            # Hive's authorisers ask what its users may do with a folder.
            f"hadoop.proxyuser.{getpass.getuser()}.hosts": "*",
            f"hadoop.proxyuser.{getpass.getuser()}.users": "*",
            "fs.gs.impl": "com.google.cloud.hadoop.fs.gcs.GoogleHadoopFileSystem",
            "fs.gs.auth.type": "UNAUTHENTICATED",
            # Hadoop 3.5's own default is `64m`, which Google's connector cannot parse.
            "fs.gs.block.size": 64 << 20,
            "fs.gs.project.id": "sandbox",
            "fs.gs.storage.root.url": f"{gcs_url}/",
            "fs.gs.storage.service.path": "storage/v1/",
            **more,
        },
    )
    write_configuration(
        conf / "hdfs-site.xml",
        {
            "dfs.replication": 1,
            "dfs.namenode.name.dir": (conf / "name").as_uri(),
            "dfs.datanode.data.dir": (conf / "data").as_uri(),
            "dfs.namenode.http-address": f"{LOOPBACK}:0",
            "dfs.datanode.address": f"{LOOPBACK}:{data_port}",
            "dfs.datanode.http.address": f"{LOOPBACK}:0",
            "dfs.datanode.ipc.address": f"{LOOPBACK}:0",
            "dfs.datanode.hostname": LOOPBACK,
            "dfs.namenode.safemode.extension": 0,
            **more,
        },
    )
    write_configuration(
        conf / "mapred-site.xml",
        {
            "mapreduce.framework.name": "local",
            "mapreduce.jobtracker.staging.root.dir": conf / "staging",
            "mapreduce.local.map.tasks.maximum": 20,
            "mapreduce.client.completion.pollinterval": 50,
            "mapreduce.client.progressmonitor.pollinterval": 50,
        },
    )
    for name in ("hdfs", "datanode", "static"):
        (conf / "webapps" / name).mkdir(parents=True, exist_ok=True)
    name_node = [*hadoop.java, "-Xmx1g", "org.apache.hadoop.hdfs.server.namenode.NameNode"]
    data_node = [*hadoop.java, "-Xmx1g", "org.apache.hadoop.hdfs.server.datanode.DataNode"]
    toolchain.call([*name_node, "-format", "-force"])
    return uri, [start(root, "namenode", port, name_node), start(root, "datanode", data_port, data_node)]


def _install_commands(root: Path, class_path: list[str], distcp_option: str = "") -> Hadoop:
    conf = root / "hadoop"
    (conf / "log4j.properties").write_text(_LOG4J)
    class_path = [*class_path, str(conf)]
    java = [toolchain.program("java", "the sandbox"), *JVM_OPTIONS, "-cp", os.pathsep.join(class_path)]
    script = f"""#!/bin/sh
case "$1" in
  fs|dfs) main=org.apache.hadoop.fs.FsShell ;;
  distcp) main="org.apache.hadoop.tools.DistCp {distcp_option}" ;;
  dfsadmin) main=org.apache.hadoop.hdfs.tools.DFSAdmin ;;
  credential) main=org.apache.hadoop.security.alias.CredentialShell ;;
  version) main=org.apache.hadoop.util.VersionInfo ;;
  queue) main=org.apache.hadoop.mapred.JobQueueClient ;;
  application) main="org.apache.hadoop.yarn.client.cli.ApplicationCLI application" ;;
  *.*) main=$1 ;;
  *) echo "The sandbox has no command $1" >&2; exit 1 ;;
esac
shift
archive={shlex.quote(f"-XX:SharedArchiveFile={conf / _ARCHIVE}")}
more=${{HADOOP_CLASSPATH:+:$HADOOP_CLASSPATH}}
exec {shlex.join(java)}"$more" "${{HADOOP_CLASS_SHARING:-$archive}}" -Xlog:disable -Xmx1g $main "$@"
"""
    for name in ("hadoop", "hdfs", "mapred", "yarn"):
        (root / "bin" / name).write_text(script)
        (root / "bin" / name).chmod(0o755)
    return Hadoop(java, class_path)
