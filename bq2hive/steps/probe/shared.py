"""Keeps what the probe found in the warehouse, so that another machine, or a new container, need not ask again."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed
from bq2hive.core.model.names import short_hash
from bq2hive.core.stored.json_records import from_json, to_json
from bq2hive.core.values.encodings import HiveProfile
from bq2hive.systems.cluster import Cluster

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SharedProfiles:
    """It only saves time, so it fails no command. `metastore` tells apart the Hives that share a warehouse."""

    site: Site
    cluster: Callable[[], Cluster]
    metastore: Callable[[], str]

    def recall(self, key: str) -> HiveProfile | None:
        try:
            text = "" if self.site.lacks_for_files() else self.cluster().read_text(self._uri(key))
            return from_json(HiveProfile, text) if text else None
        except (Failed, ValueError) as error:
            log.debug("The warehouse has no usable answer of the probe: %s", error)
            return None

    def remember(self, key: str, profile: HiveProfile) -> None:
        try:
            if not self.site.lacks_for_files():
                self.cluster().write_text(self._uri(key), to_json(profile).decode())
        except Failed as error:
            log.debug("Only this machine knows what the probe found: %s", error)

    def _uri(self, key: str) -> str:
        name = short_hash(repr((key, self.metastore(), self.site.hive.executor == "spark")), 24)
        return f"{self.site.warehouse}/.bq2hive-profile-{name}.json"
