"""What is known about this Hive. It is probed once, and again whenever its version, zone or reader settings change."""

from __future__ import annotations

import logging
import re
import zoneinfo
from collections.abc import Callable

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed
from bq2hive.core.model.names import Target, short_hash
from bq2hive.core.plan.choice import ProfileOf
from bq2hive.core.stored.json_records import from_json, to_json
from bq2hive.core.values.encodings import ENCODINGS, EncodingSupport, HiveProfile, for_any_hive
from bq2hive.core.values.hazards import PLACES
from bq2hive.steps.probe.probe import Probe
from bq2hive.steps.transfer.transfer import Waves
from bq2hive.systems.hive import Hive
from bq2hive.systems.once import Once, once
from bq2hive.systems.retries import retried
from bq2hive.systems.state import State

log = logging.getLogger(__name__)
# Raise this when the probe asks new questions, so that every site is asked them.
_PROBE_VERSION = 3
_OLDEST_HIVE = (2, 3)
_FLAT = "-flat"
_QUESTIONS = {"ours": "reads hard values", "hives": "writes hard values", "jdbc": "takes hard values as text"}
_READER_SETTINGS = (
    "hive.execution.engine",
    "hive.local.time.zone",
    "hive.parquet.date.proleptic.gregorian.default",
    "hive.parquet.timestamp.legacy.conversion.enabled",
    "hive.parquet.timestamp.skip.conversion",
    "hive.vectorized.execution.enabled",
    "hive.vectorized.input.format.excludes",
    "orc.force.positional.evolution",
    "orc.proleptic.gregorian.default",
    "parquet.column.index.access",
    "spark.sql.session.timeZone",
)


def _assumed(*names: str) -> HiveProfile:
    return HiveProfile(tuple(EncodingSupport(ENCODINGS[name]) for name in names), {"parquet": (), "orc": ()})


_ASSUMED = {False: _assumed("parquet-int96", "orc"), True: _assumed("parquet-by-hive", "orc-by-hive")}


class Profiles:
    def __init__(self, site: Site, hive: Hive, hive_for_rows: Hive, state: State) -> None:
        self._site, self._hive, self._hive_for_rows, self._state = site, hive, hive_for_rows, state
        self._probes = {(kind, flat): Once[HiveProfile]() for kind in _QUESTIONS for flat in (False, True)}
        self._found: dict[str, HiveProfile | None] = {}

    @once
    def server(self) -> tuple[str, str | None, str]:
        """Hive's version, its zone, and a fingerprint of everything that affects reading."""
        hive = self._hive
        # One after the other, since opening a further session takes as many round trips as all of these.
        zone, *settings = map(hive.setting, ("system:user.timezone", *_READER_SETTINGS))
        version = _supported_version(hive)
        zone = self._site.hive.timezone or zone
        return version.split()[0], _known_zone(zone), short_hash(repr((_PROBE_VERSION, version, zone, settings)), 16)

    @property
    def version(self) -> tuple[int, ...]:
        return _numbers_in(self.server[0])

    def known(self, kind: str = "ours", flat: bool = False) -> HiveProfile | None:
        """With `flat`, one that is only of scalar columns will do."""
        return self._recalled(kind) or (self._recalled(kind + _FLAT) if flat else None)

    def known_or_assumed(self, route: str, flat: bool) -> ProfileOf:
        return lambda by_hive: self.known(kind_of(route, by_hive), flat) or _ASSUMED[by_hive]

    def probing(self, route: str, scratch: Target, waves: Callable[[], Waves], flat: bool = False) -> ProfileOf:
        """Arrays and structs take most of the probe's jobs, so a `flat` table does not wait for those."""
        return lambda by_hive: self._get(kind_of(route, by_hive), flat, scratch, waves)

    def forget(self) -> None:
        self._state.forget("profile/")
        self._found.clear()

    def _recalled(self, name: str) -> HiveProfile | None:
        if name not in self._found:
            text = self._state.recall(f"profile/{name}/{self.server[2]}")
            self._found.setdefault(name, from_json(HiveProfile, text) if text else None)
        return self._found[name]

    def _get(self, kind: str, flat: bool, scratch: Target, waves: Callable[[], Waves]) -> HiveProfile:
        def with_retries() -> HiveProfile:
            return retried(self._site.tuning, lambda: self._probe(kind, flat, scratch, waves))

        return self.known(kind, flat) or self._probes[kind, flat].get(with_retries)

    def _probe(self, kind: str, flat: bool, scratch: Target, waves: Callable[[], Waves]) -> HiveProfile:
        (_, zone, fingerprint), name = self.server, kind + _FLAT * flat
        log.info("Testing how this Hive %s%s (once for this site)", _QUESTIONS[kind], " in scalar columns" * flat)
        probe = Probe(self._site, self._hive, self._hive_for_rows, scratch, zone, PLACES[:1] if flat else PLACES)
        if kind == "hives":
            profile = probe.of_hives_files(waves(), self._get("ours", flat, scratch, waves))
        else:
            profile = probe.of_our_files(waves()) if kind == "ours" else probe.of_the_jdbc_route()
        self._found[name] = profile = for_any_hive(profile) if self._site.hive.executor == "spark" else profile
        if profile.readings:
            self._state.remember(f"profile/{name}/{fingerprint}", to_json(profile).decode())
        return profile


def kind_of(route: str, by_hive: bool) -> str:
    return "jdbc" if route == "jdbc" else "hives" if by_hive else "ours"


def _supported_version(hive: Hive) -> str:
    try:
        version = str(hive.query("SELECT version()")[0][0])
    except Failed as error:
        if "Invalid function" not in error.cause:
            raise
        version = "2.0 or older"
    if _numbers_in(version) < _OLDEST_HIVE:
        cause = (
            f"This is Hive {version.partition(' r')[0]}, and bq2hive needs {'.'.join(map(str, _OLDEST_HIVE))} or later."
        )
        raise Failed(cause, "Name a newer HiveServer2 of the same metastore, or set `hive.executor: spark`.", "too_old")
    return version


def _numbers_in(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _known_zone(name: str | None) -> str | None:
    try:
        return zoneinfo.ZoneInfo(name or "").key
    except (ValueError, OSError, zoneinfo.ZoneInfoNotFoundError):
        return "UTC" if name and name.startswith("GMT") else None  # a fixed offset skips no times either
