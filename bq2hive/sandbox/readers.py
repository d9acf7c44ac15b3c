"""Spark and Trino as readers of the sandbox's tables. Each starts on first use, in the sandbox's time zone.

No setting here affects how either reads a file.
"""

from __future__ import annotations

import fcntl
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import requests
import tenacity

from bq2hive.core.errors import Failed, UsageError
from bq2hive.sandbox import processes, toolchain
from bq2hive.sandbox.hadoop import JVM_OPTIONS, spark_home
from bq2hive.sandbox.hiveserver import METASTORE_URI
from bq2hive.sandbox.processes import LOOPBACK, Server, free_port, start
from bq2hive.systems.hive_sessions import Rows

Reply = dict[str, Any]


def query(root: Path, reader: str, sql: str) -> Rows:
    """Dates, times and decimals come as the text that the reader prints, and bytes as base64."""
    sql = sql.strip().removesuffix(";")
    replies = ask_trino(root, sql) if reader == "trino" else [_post(f"{_address(root, 'spark')}/sql", sql)]
    return [tuple(row) for reply in replies for row in reply.get("data", ())]


def ask_trino(root: Path, sql: str, session: str = "") -> list[Reply]:
    """Every reply to the statement. The last has Trino's own count of what it read."""
    headers = {"X-Trino-User": "analyst", "X-Trino-Catalog": "hive", "X-Trino-Schema": "default"}
    headers |= {"X-Trino-Client-Capabilities": "PARAMETRIC_DATETIME", "X-Trino-Session": session}
    url = f"{_address(root, 'trino')}/v1/statement"
    # A Trino that has just started takes some seconds to find its own node.
    is_too_early = tenacity.retry_if_exception_message(match="No nodes available")

    @tenacity.retry(retry=is_too_early, wait=tenacity.wait_fixed(0.5), stop=tenacity.stop_after_delay(30), reraise=True)
    def attempt() -> list[Reply]:
        replies = [_post(url, sql, headers)]
        while "nextUri" in replies[-1]:
            replies.append(_checked(requests.get(replies[-1]["nextUri"], headers=headers)))
        return replies

    return attempt()


def _post(url: str, sql: str, headers: Mapping[str, str] = {}) -> Reply:
    return _checked(requests.post(url, sql.encode(), headers=headers))


def _checked(response: requests.Response) -> Reply:
    reply: Reply = response.json()
    if "error" in reply:
        raise Failed(reply["error"]["message"].partition("\n\tat ")[0][:2000], reason="hive_rejected")
    return reply


def _address(root: Path, reader: str) -> str:
    hive, timezone = processes.started_with(root)
    if hive == "spark":
        raise UsageError("--reader needs the metastore of an Apache Hive.", "Start the sandbox with --hive 3.1 or 4.0.")
    processes.require_up(root)
    home = root / "hive" / reader
    home.mkdir(exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not processes.running(root, reader):
            metastore = (root / "hive" / METASTORE_URI).read_text()
            server = (_start_trino if reader == "trino" else _start_spark)(root, home, metastore, hive, timezone)
            server.wait_until_listening()
            if reader == "trino":
                server.wait_until_logged("SERVER STARTED")
            (home / "address").write_text(f"http://{LOOPBACK}:{server.port}")
    return (home / "address").read_text()


def _start_trino(root: Path, home: Path, metastore: str, hive: str, timezone: str) -> Server:
    port, installed = free_port(), toolchain.trino()
    (home / "catalog").mkdir(exist_ok=True)
    catalog = {"connector.name": "hive", "hive.metastore.uri": metastore, "fs.hadoop.enabled": "true"}
    settings = {
        "node.environment": "sandbox",
        "node.bind-ip": LOOPBACK,
        "node.internal-address": LOOPBACK,
        "http-server.http.port": port,
        "http-server.log.enabled": "false",
        "discovery.uri": f"http://{LOOPBACK}:{port}",
        "plugin.dir": installed / "plugin",
        "catalog.config-dir": home / "catalog",
        "web-ui.enabled": "false",
    }
    for name, values in (("catalog/hive", catalog), ("config", settings)):
        (home / f"{name}.properties").write_text("".join(f"{key}={value}\n" for key, value in values.items()))
    java = [toolchain.program("java", "Trino"), *JVM_OPTIONS, "-Xmx3g", "-XX:ReservedCodeCacheSize=256m"]
    java += ["-Djdk.attach.allowAttachSelf=true", f"-Duser.timezone={timezone}", f"-Dconfig={home}/config.properties"]
    return start(root, "trino", port, [*java, "-cp", f"{installed}/lib/*", "io.trino.server.TrinoServer"])


def _start_spark(root: Path, home: Path, metastore: str, hive: str, timezone: str) -> Server:
    settings = {
        "spark.driver.host": LOOPBACK,
        "spark.driver.bindAddress": LOOPBACK,
        "spark.driver.extraJavaOptions": f"-XX:TieredStopAtLevel=1 -Duser.timezone={timezone}",
        "spark.ui.enabled": "false",
        "spark.local.dir": home,
        "spark.sql.warehouse.dir": home / "warehouse",
        "spark.hadoop.hive.metastore.uris": metastore,
        "spark.hadoop.hive.exec.scratchdir": home / "scratch",
    }
    if hive == "4.0":  # its metastore lacks calls that Spark's own client makes
        jars = toolchain.jars("hive-4.0", toolchain.HIVE_JARS["4.0"])
        settings |= {"spark.sql.hive.metastore.version": "4.0.1", "spark.sql.hive.metastore.jars": f"{jars}/*"}
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "bq2hive.sandbox.spark_reader",
        str(port),
        *map("{0[0]}={0[1]}".format, settings.items()),
    ]
    env = {"SPARK_HOME": os.fspath(spark_home()), "SPARK_LOCAL_IP": LOOPBACK, "TZ": timezone}
    return start(root, "spark", port, command, PYSPARK_PYTHON=sys.executable, **env)
