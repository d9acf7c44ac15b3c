"""Finds the live HiveServer2 instances that are registered in ZooKeeper."""

from __future__ import annotations

import random
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kazoo.client import KazooClient
from kazoo.exceptions import KazooException, NoNodeError
from kazoo.handlers.threading import KazooTimeoutError, SequentialThreadingHandler
from kazoo.protocol.connection import ConnectionHandler

from bq2hive.core.config.site import Hive
from bq2hive.core.errors import Transient


def find_servers(settings: Hive, open_socket: Callable[[str, int], socket.socket]) -> list[Hive]:
    """The settings for each. In random order, to spread the load as Hive's own driver does."""
    quorum, namespace = settings.zookeeper, settings.zookeeper_namespace.strip("/")

    class Handler(SequentialThreadingHandler):
        def create_connection(self, address: tuple[str, int], *args: Any, **options: Any) -> socket.socket:
            return open_socket(*address)

    client = KazooClient(quorum, handler=Handler(), read_only=True)
    # Behind a bastion only the master can resolve the names.
    connection: ConnectionHandler = client._connection
    connection._expand_client_hosts = lambda: [(host, host, port) for host, port in client.hosts]
    try:
        client.start(timeout=15)
        servers = []
        with suppress(NoNodeError):
            for node in client.get_children(f"/{namespace}"):
                if found := re.match(r"serverUri=([^:;]+):(\d+)", node):
                    with suppress(NoNodeError):  # it has just left
                        published = client.get(f"/{namespace}/{node}")[0].decode(errors="replace")
                        servers.append(_as_published(settings, found[1], int(found[2]), published))
    except (KazooException, KazooTimeoutError):
        raise Transient(f"Cannot reach ZooKeeper at {quorum}.", "Check `hive.zookeeper`.", "hive_unreachable") from None
    finally:
        client.stop()
        client.close()
    if not servers:
        cause = f"No HiveServer2 is registered under /{namespace} in ZooKeeper."
        raise Transient(cause, "Check `hive.zookeeper_namespace`.", "hive_unreachable")
    return random.sample(servers, len(servers))


def _as_published(settings: Hive, host: str, port: int, node_data: str) -> Hive:
    """A server says how to reach it. What the site file states comes first, so that no node can turn TLS off."""
    said = dict(re.findall(r"hive\.server2\.([\w.]+)=([^;]*)", node_data))
    told = {
        "transport": {"http": "http"}.get(said.get("transport.mode", "").lower()),
        "http_path": said.get("thrift.http.path"),
        "tls": said.get("use.SSL", "").lower() == "true",
        "auth": {"kerberos": "kerberos", "nosasl": "nosasl"}.get(said.get("authentication", "").lower()),
        "service_principal": said.get("authentication.kerberos.principal"),
    }
    unstated = {key: value for key, value in told.items() if value and key not in settings.model_fields_set}
    return settings.model_copy(update=unstated | {"host": host, "port": port})
