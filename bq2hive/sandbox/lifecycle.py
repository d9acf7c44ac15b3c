"""Brings a whole sandbox up in a folder, and down again."""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
import sys
import warnings
import zoneinfo
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import certifi
import trustme
from cryptography import x509
from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12
from ruamel.yaml import YAML

from bq2hive.core.errors import UsageError
from bq2hive.sandbox import hadoop, hiveserver, processes, production, sshd, toolchain, yarn
from bq2hive.sandbox.bigquery.store import Store
from bq2hive.sandbox.gcs import BUCKET
from bq2hive.sandbox.processes import LOOPBACK, Server, free_port, start, write_launcher
from bq2hive.sandbox.rules import TEMP_DATASET

PROJECT = "sandbox"
_REBUILT = ("bin", "gcs", "hadoop", "hive", "logs", "master", "pids", "ssh", "tls", "warehouse", ".bq2hive")
# In memory fake-gcs-server goes through the whole bucket for every request. On disk only a listing does, but slowly.
BUCKET_ON_DISK = {"sandbox.bucket.on.disk": "true"}


def up(
    root: Path,
    hive: str = "spark",
    timezone: str = "UTC",
    settings: Mapping[str, object] = {},
    as_in_production: bool = False,
) -> Path:
    """Starts every server and returns the site file. Only BigQuery's tables survive from an earlier start.

    `settings` are added to those of Hive, HDFS and YARN.
    """
    root = root.resolve()
    if re.search(r"[^\w/.@+=-]", str(root), re.ASCII):
        raise UsageError(f"Hadoop cannot work in {root}.", "Name a folder with no space or punctuation in its path.")
    if as_in_production and hive == "spark":
        raise UsageError("--production needs an Apache Hive.", "Leave out --hive, or name 2.3, 3.1 or 4.0.")
    _prepare(root, hive, timezone)
    try:
        site = _start_servers(root, hive, timezone, settings, as_in_production)
    except BaseException:
        processes.stop_all(root)
        raise
    with (root / "site.yaml").open("w") as file:
        YAML().dump(site, file)
    return root / "site.yaml"


def down(root: Path) -> None:
    processes.stop_all(existing(root))


def existing(root: Path) -> Path:
    if not (root / processes.MARKER).exists():
        raise UsageError(f"{root} is not a sandbox.", f"Start one with: bq2hive sandbox up {root}")
    return root.resolve()


def spark_settings(root: Path, fetch_connector: bool) -> dict[str, Any]:
    """The site's `spark` section. The default tier must not need Maven, so there Spark fetches the connector itself."""
    trust = f"-Djavax.net.ssl.trustStore={root}/tls/ca.p12 -Djavax.net.ssl.trustStoreType=PKCS12"
    settings = {
        "spark.driver.host": LOOPBACK,
        "spark.driver.bindAddress": LOOPBACK,
        "spark.driver.memory": "2g",
        "spark.ui.enabled": False,
        "spark.executorEnv.NO_GCE_CHECK": "true",
        "spark.driver.extraJavaOptions": trust,
        "spark.executor.extraJavaOptions": trust,
    }
    if not fetch_connector:
        return {"settings": settings}
    jar = toolchain.shaded_jar(toolchain.BIGQUERY_CONNECTOR)
    return {"connector": "provided", "jars": [str(jar)], "settings": settings}


def _prepare(root: Path, hive: str, timezone: str) -> None:
    if timezone not in zoneinfo.available_timezones():
        raise UsageError(f"{timezone} is not a time zone.", "Use a name such as America/Los_Angeles.")
    if processes.running(root):
        raise UsageError(f"The sandbox in {root} is already up.", f"Stop it with: bq2hive sandbox down {root}")
    if not (root / processes.MARKER).exists() and (
        taken := [n for n in (*_REBUILT, "site.yaml", "policies.json") if (root / n).exists()]
    ):
        raise UsageError(f"{root} holds {taken[0]}, which the sandbox would overwrite.", "Name a new folder.")
    for name in _REBUILT:
        shutil.rmtree(root / name, ignore_errors=True)
        (root / name).mkdir(parents=True)
    (root / processes.MARKER).write_text(json.dumps({"hive": hive, "timezone": timezone}))
    authority = trustme.CA()
    authority.cert_pem.write_to_path(root / "tls" / "ca.pem")
    authority.issue_cert("localhost", LOOPBACK).private_key_and_cert_chain_pem.write_to_path(root / "tls/server.pem")
    # Spark trusts the usual authorities too, or it could not fetch the connector.
    usual = Path(os.environ.get("SSL_CERT_FILE") or certifi.where()).read_bytes()
    with warnings.catch_warnings(action="ignore"):  # some old roots have a serial number that is frowned on
        certificates = x509.load_pem_x509_certificates(usual + b"\n" + authority.cert_pem.bytes())
    trusted = [pkcs12.PKCS12Certificate(one, str(number).encode()) for number, one in enumerate(certificates)]
    (root / "tls" / "ca.p12").write_bytes(pkcs12.serialize_java_truststore(trusted, NoEncryption()))
    (root / "tls" / "token").write_text(f"sandbox-{secrets.token_hex(16)}")
    (root / "tls").chmod(0o700)


def _start_servers(
    root: Path, hive: str, timezone: str, settings: Mapping[str, object], as_in_production: bool
) -> dict[str, Any]:
    rest_port, grpc_port, gcs_port, ssh_port = (free_port() for _ in range(4))
    Store(root).add_dataset(PROJECT, TEMP_DATASET)
    sshd.write_keys(root / "ssh", ssh_port)
    as_ssh_user = {"HADOOP_USER_NAME": production.SSH_USER} if as_in_production else {}
    servers = [_python(root, "bigquery", rest_port, grpc_port), _python(root, "sshd", ssh_port, **as_ssh_user)]
    if hive == "spark":
        warehouse = f"file://{root}/warehouse"
        hadoop.install_local_commands(root)
        servers += [_python(root, "gcs", gcs_port), hiveserver.start_spark_thrift_server(root, timezone, settings)]
    else:
        plain_port = free_port()
        servers.append(_fake_gcs_server(root, gcs_port, plain_port, BUCKET_ON_DISK.items() <= settings.items()))
        start_cluster = _start_production_cluster if as_in_production else _start_cluster
        file_system, cluster = start_cluster(root, hive, timezone, f"http://{LOOPBACK}:{plain_port}", settings)
        warehouse, servers = f"{file_system}{hadoop.WAREHOUSE}", [*servers, *cluster]
    _install_google_commands(root, gcs_port)
    for server in servers:
        server.wait_until_listening()
    # Hive 2.3 runs local jobs inside the server, where they share static state.
    one_at_a_time = {"parallel_jobs": 1} if hive == "2.3" else {}
    login = {"user": production.HIVE_LOGIN} if as_in_production else {}
    return {
        "bigquery": {"project": PROJECT, "temp_dataset": TEMP_DATASET},
        "google": {
            "access_token_file": "tls/token",
            "ca_file": "tls/ca.pem",
            "bigquery_endpoint": f"https://localhost:{rest_port}",
            "read_api_endpoint": f"localhost:{grpc_port}",
            "storage_endpoint": f"https://localhost:{gcs_port}",
        },
        "spark": spark_settings(root, fetch_connector=hive != "spark"),
        "staging": f"gs://{BUCKET}/bq2hive",
        "ssh": {
            "host": LOOPBACK,
            "port": ssh_port,
            "user": production.SSH_USER,
            "key_file": "ssh/user_key",
            "known_hosts": "ssh/known_hosts",
        },
        **({"transfer": "gsutil"} if hive == "spark" else {}),
        "warehouse": warehouse,
        "hive": {"host": LOOPBACK, "port": servers[-1].port} | login | one_at_a_time,
    }


def _start_cluster(
    root: Path, hive: str, timezone: str, gcs_url: str, settings: Mapping[str, object]
) -> tuple[str, list[Server]]:
    """The file system's URI, and the servers that are still starting, with Hive last."""
    file_system, hdfs = hadoop.start_hdfs(root, hadoop.install_commands(root, with_yarn=False), gcs_url, settings)
    for server in hdfs:
        server.wait_until_listening()
    hive_server = hiveserver.start_apache_hive(root, hive, timezone, file_system, settings)
    hadoop.rehearse(root, "distcp", f"gs://{BUCKET}/", (root / "tls" / "ca.pem").as_uri(), "/tmp/rehearsal")
    return file_system, [hive_server]


def _start_production_cluster(
    root: Path, hive: str, timezone: str, gcs_url: str, settings: Mapping[str, object]
) -> tuple[str, list[Server]]:
    installed, shared = hadoop.install_commands(root, with_yarn=True), yarn.new_addresses() | dict(settings)
    file_system, hdfs = hadoop.start_hdfs(root, installed, gcs_url, {**production.HDFS_SETTINGS, **settings})
    servers = yarn.start_yarn(root, installed, [production.SSH_USER, production.SERVICE_USER], shared)
    for server in hdfs:
        server.wait_until_listening()
    hadoop.rehearse(root, "fs", "-ls", f"gs://{BUCKET}/", "/")
    production.make_folders(root)
    production.write_policies(root)
    secured = {**production.HDFS_SETTINGS, **production.HIVE_SETTINGS, **shared}
    return file_system, [
        *servers,
        hiveserver.start_apache_hive(root, hive, timezone, file_system, secured, on_yarn=True),
    ]


def _python(root: Path, module: str, *ports: int, **env: str) -> Server:
    command = [sys.executable, "-m", f"bq2hive.sandbox.{module}", str(root), *map(str, ports)]
    return start(root, module, ports[0], command, **env)


def _fake_gcs_server(root: Path, tls_port: int, plain_port: int, on_disk: bool) -> Server:
    (root / "gcs" / "seed" / BUCKET).mkdir(parents=True)
    options = {
        "scheme": "both",
        "host": LOOPBACK,
        "port": tls_port,
        "port-http": plain_port,
        "backend": "filesystem" if on_disk else "memory",
        "filesystem-root": root / "gcs" / "objects",
        "data": root / "gcs" / "seed",
        "external-url": f"https://localhost:{tls_port}",
        "public-host": f"localhost:{tls_port}",
        "cert-location": root / "tls" / "server.pem",
        "private-key-location": root / "tls" / "server.pem",
        "log-level": "error",
    }
    return start(root, "gcs", tls_port, [toolchain.fake_gcs_server(), *(f"-{k}={v}" for k, v in options.items())])


def _install_google_commands(root: Path, port: int) -> None:
    """The master's gsutil and gcloud reach the stand-in and nothing else."""
    ca_file, boto = root / "tls" / "ca.pem", root / "master" / "boto"
    boto.write_text(
        f"[Credentials]\ngs_json_host = localhost\ngs_json_port = {port}\ngs_host = localhost\ngs_port = {port}\n"
        f"[Boto]\nca_certificates_file = {ca_file}\n"
        "[GSUtil]\nsoftware_update_check_period = 0\ncheck_hashes = if_fast_else_skip\n"
    )
    write_launcher(root / "bin" / "gsutil", [toolchain.gsutil()], BOTO_CONFIG=str(boto), NO_GCE_CHECK="true")
    if gcloud := shutil.which("gcloud"):
        write_launcher(
            root / "bin" / "gcloud",
            [gcloud],
            CLOUDSDK_CONFIG=str(root / "master" / "gcloud"),
            CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE=f"https://localhost:{port}/storage/v1/",
            CLOUDSDK_AUTH_DISABLE_CREDENTIALS="true",
            CLOUDSDK_CORE_CHECK_GCE_METADATA="false",
            CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE=str(ca_file),
            CLOUDSDK_CORE_DISABLE_USAGE_REPORTING="true",
            CLOUDSDK_CORE_PROJECT=PROJECT,
            CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK="true",
            NO_GCE_CHECK="true",
        )
