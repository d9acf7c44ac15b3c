"""A one-node YARN whose queue has room for two application masters, with MapReduce and Tez set up for it."""

from __future__ import annotations

import getpass
from collections.abc import Mapping, Sequence
from pathlib import Path

from bq2hive.sandbox import toolchain
from bq2hive.sandbox.hadoop import JVM_OPTIONS, QUICK_JVM, Hadoop, write_configuration
from bq2hive.sandbox.processes import LOOPBACK, Server, free_port, start

_CONTAINER_MB, _NODE_MB, _MASTERS = 1024, 8192, 2
_QUEUES = "yarn.scheduler.capacity.root"


def new_addresses() -> dict[str, object]:
    """The settings that YARN's servers and all their clients share."""
    services = ("", "scheduler.", "resource-tracker.", "admin.", "webapp.")
    return {f"yarn.resourcemanager.{service}address": f"{LOOPBACK}:{free_port()}" for service in services}


def start_yarn(root: Path, hadoop: Hadoop, users: Sequence[str], more: Mapping[str, object]) -> list[Server]:
    """`more` has the addresses. Only the `users` may submit, and nobody to the queue `closed`."""
    conf, node_port, agent = root / "hadoop", free_port(), f"-javaagent:{_loopback_agent(root)}"
    class_path = ",".join(hadoop.class_path)
    settings = {
        "yarn.nodemanager.hostname": LOOPBACK,
        "yarn.nodemanager.address": f"{LOOPBACK}:{node_port}",
        "yarn.nodemanager.localizer.address": f"{LOOPBACK}:{free_port()}",
        "yarn.nodemanager.webapp.address": f"{LOOPBACK}:{free_port()}",
        "yarn.nodemanager.aux-services": "mapreduce_shuffle",
        "yarn.nodemanager.admin-env.JAVA_TOOL_OPTIONS": agent,
        "yarn.nodemanager.local-dirs": conf / "containers",
        "yarn.nodemanager.log-dirs": root / "logs" / "containers",
        "yarn.nodemanager.resource.memory-mb": _NODE_MB,
        "yarn.nodemanager.container-monitor.enabled": "false",
        "yarn.nodemanager.disk-health-checker.enable": "false",
        "yarn.resourcemanager.nodemanagers.heartbeat-interval-ms": 200,
        "yarn.resourcemanager.connect.retry-interval.ms": 500,
        "yarn.application.classpath": class_path,
        "yarn.acl.enable": "true",
        "yarn.admin.acl": getpass.getuser(),
        "yarn.scheduler.capacity.maximum-am-resource-percent": _MASTERS * _CONTAINER_MB / _NODE_MB,
        f"{_QUEUES}.queues": "default,closed",
        f"{_QUEUES}.acl_submit_applications": getpass.getuser(),
        f"{_QUEUES}.acl_administer_queue": getpass.getuser(),
        f"{_QUEUES}.default.capacity": 100,
        f"{_QUEUES}.default.acl_submit_applications": ",".join(users),
        f"{_QUEUES}.closed.capacity": 0,
    }
    write_configuration(conf / "yarn-site.xml", settings | dict(more))
    write_configuration(conf / "capacity-scheduler.xml", {})
    options = " ".join([*JVM_OPTIONS, "-Xmx800m"])
    write_configuration(
        conf / "mapred-site.xml",
        {
            "mapreduce.framework.name": "yarn",
            "mapreduce.shuffle.port": free_port(),
            "mapreduce.application.classpath": class_path,
            "mapreduce.jobhistory.address": "",
            "mapreduce.jobhistory.intermediate-done-dir": "/tmp/history",
            # On Java 25 a new thread no longer inherits Hadoop's user, and would act as whoever started the sandbox.
            "mapreduce.map.env": "HADOOP_USER_NAME={{USER}}",
            "yarn.app.mapreduce.am.env": "HADOOP_USER_NAME={{USER}}",
            "mapreduce.map.memory.mb": _CONTAINER_MB,
            "mapreduce.map.java.opts": options,
            "yarn.app.mapreduce.am.resource.mb": _CONTAINER_MB,
            "yarn.app.mapreduce.am.command-opts": options,
            "yarn.app.mapreduce.am.staging-dir": "/user",
            **more,
        },
    )
    for name in ("cluster", "node", "mapreduce"):
        (conf / "webapps" / name).mkdir(exist_ok=True)
    java, package = [*hadoop.java, agent, "-Xmx1g"], "org.apache.hadoop.yarn.server"
    env = {"JAVA_HOME": str(Path(hadoop.java[0]).resolve().parents[1]), "HADOOP_HOME": str(conf)}
    port = int(str(more["yarn.resourcemanager.address"]).rpartition(":")[2])
    return [
        start(root, "resourcemanager", port, [*java, f"{package}.resourcemanager.ResourceManager"], **env),
        start(root, "nodemanager", node_port, [*java, f"{package}.nodemanager.NodeManager"], **env),
    ]


def tez_settings(hive_jars: Path, timezone: str) -> dict[str, object]:
    """Tez takes its classes from this machine's disk, in place of an archive in HDFS."""
    options, java_home = " ".join([*QUICK_JVM, f"-Duser.timezone={timezone}", "-Xmx800m"]), toolchain.jdk(8).parent
    # Several jars hold the same classes, so the order is fixed. Tez needs Log4j 1 itself, not Hive's bridge to 2.
    jars = [*hive_jars.glob("hive-exec-*"), *sorted({*hive_jars.glob("*.jar")} - {*hive_jars.glob("log4j-1.2-api-*")})]
    return {
        "hive.execution.engine": "tez",
        "hive.tez.container.size": _CONTAINER_MB,
        "hive.tez.java.opts": options,
        "tez.ignore.lib.uris": "true",
        "tez.use.cluster.hadoop-libs": "false",
        "tez.cluster.additional.classpath.prefix": ":".join(map(str, jars)),
        "tez.am.launch.env": f"JAVA_HOME={java_home}",
        "tez.am.launch.cmd-opts": options,
        "tez.am.resource.memory.mb": _CONTAINER_MB,
        "tez.am.tez-ui.webservice.enable": "false",
        "tez.task.launch.env": f"JAVA_HOME={java_home}",
        "tez.task.launch.cmd-opts": "",
        "tez.runtime.io.sort.mb": 32,
    }


def _loopback_agent(root: Path) -> Path:
    folder, library, jdk = root / "hadoop" / "agent", toolchain.shaded_jar(toolchain.JAVASSIST), toolchain.jdk(8)
    folder.mkdir()
    (folder / "manifest").write_text(f"Premain-Class: OnLoopback\nCan-Redefine-Classes: true\nClass-Path: {library}\n")
    toolchain.call([jdk / "javac", "-cp", library, "-d", folder, toolchain.JAVA_SOURCES / "OnLoopback.java"])
    toolchain.call([jdk / "jar", "cfm", folder / "agent.jar", folder / "manifest", "-C", folder, "OnLoopback.class"])
    return folder / "agent.jar"
