"""Finds the live HiveServer2 instances that are registered in ZooKeeper."""

from __future__ import annotations

import random
import re
import socket
from collections.abc import Callable
from typing import Any

from kazoo.client import KazooClient
from kazoo.exceptions import KazooException, NoNodeError
from kazoo.handlers.threading import KazooTimeoutError, SequentialThreadingHandler
from kazoo.protocol.connection import ConnectionHandler

from bq2hive.core.errors import Transient


def find_servers(
    quorum: str, namespace: str, open_socket: Callable[[str, int], socket.socket]
) -> list[tuple[str, int]]:
    """In random order, to spread the load as Hive's own driver does."""

    class Handler(SequentialThreadingHandler):
        def create_connection(self, address: tuple[str, int], *args: Any, **options: Any) -> socket.socket:
            return open_socket(*address)

    client = KazooClient(quorum, handler=Handler(), read_only=True)
    # Behind a bastion only the master can resolve the names.
    connection: ConnectionHandler = client._connection
    connection._expand_client_hosts = lambda: [(host, host, port) for host, port in client.hosts]
    try:
        client.start(timeout=15)
        nodes = client.get_children(f"/{namespace.strip('/')}")
    except NoNodeError:
        nodes = []
    except (KazooException, KazooTimeoutError):
        raise Transient(f"Cannot reach ZooKeeper at {quorum}.", "Check `hive.zookeeper`.", "hive_unreachable") from None
    finally:
        client.stop()
        client.close()
    servers = [(found[1], int(found[2])) for node in nodes if (found := re.match(r"serverUri=([^:;]+):(\d+)", node))]
    if not servers:
        cause = f"No HiveServer2 is registered under /{namespace} in ZooKeeper."
        raise Transient(cause, "Check `hive.zookeeper_namespace`.", "hive_unreachable")
    return random.sample(servers, len(servers))
