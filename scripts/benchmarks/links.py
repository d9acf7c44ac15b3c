"""Slow links for the sandbox: a relay before each server, which delays, caps and counts what passes."""

from __future__ import annotations

import contextlib
import queue
import re
import socket
import threading
import time
from collections import Counter
from pathlib import Path

from ruamel.yaml import YAML

from bq2hive.sandbox.processes import LOOPBACK

bytes_by_link: Counter[str] = Counter()
_BLOCK, _BLOCKS_IN_FLIGHT = 1 << 20, 64


def slow_down(root: Path, round_trip: float, bandwidth: int | None) -> None:
    """Points the sandbox's site and its master at relays. `bandwidth` caps the link from the bucket to the cluster."""

    def relayed(name: str, address: object, cap: int | None = None) -> str:
        return re.sub(
            r"\d+(?=/?$)", lambda port: str(_Link(name, int(port[0]), round_trip / 2, cap).port), str(address)
        )

    site = YAML().load(root / "site.yaml")
    for name in ("bigquery", "read_api", "storage"):
        site["google"][f"{name}_endpoint"] = relayed(name, site["google"][f"{name}_endpoint"])
    ssh_port, known_hosts = site["ssh"]["port"], root / site["ssh"]["known_hosts"]
    for name in ("ssh", "hive"):
        site[name]["port"] = int(relayed(name, site[name]["port"]))
    known_hosts.write_text(
        known_hosts.read_text() + "\n" + known_hosts.read_text().replace(f":{ssh_port} ", f":{site['ssh']['port']} ")
    )
    core_site = root / "hadoop/core-site.xml"
    (bucket,) = re.findall(r"root\.url</name><value>([^<]+)", core_site.read_text())
    core_site.write_text(core_site.read_text().replace(bucket, relayed("bucket_to_cluster", bucket, bandwidth)))
    site["spark"]["settings"]["spark.hadoop.fs.gs.storage.root.url"] = relayed("storage", bucket)
    YAML().dump(site, root / "site.yaml")


class _Link:
    def __init__(self, name: str, server_port: int, delay: float, cap: int | None) -> None:
        self._name, self._server_port, self._delay, self._cap = name, server_port, delay, cap
        self._lock, self._free_at = threading.Lock(), 0.0
        self._listener = socket.create_server((LOOPBACK, 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            client, server = self._listener.accept()[0], socket.create_connection((LOOPBACK, self._server_port))
            for source, sink in ((client, server), (server, client)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                in_flight: queue.Queue[tuple[float, bytes]] = queue.Queue(_BLOCKS_IN_FLIGHT)
                threading.Thread(target=self._receive, args=(source, in_flight), daemon=True).start()
                threading.Thread(target=_send, args=(sink, in_flight), daemon=True).start()

    def _receive(self, source: socket.socket, in_flight: queue.Queue[tuple[float, bytes]]) -> None:
        with contextlib.suppress(OSError):
            while block := source.recv(_BLOCK):
                with self._lock:
                    bytes_by_link[self._name] += len(block)
                    self._free_at = max(self._free_at, time.monotonic()) + (len(block) / self._cap if self._cap else 0)
                    due = self._free_at + self._delay
                in_flight.put((due, block))
        in_flight.put((0, b""))


def _send(sink: socket.socket, in_flight: queue.Queue[tuple[float, bytes]]) -> None:
    for due, block in iter(in_flight.get, (0, b"")):
        time.sleep(max(0, due - time.monotonic()))
        with contextlib.suppress(OSError):
            sink.sendall(block)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
