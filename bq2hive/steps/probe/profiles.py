"""What is known about this Hive. It is probed once, and again whenever its version, zone or reader settings change."""

from __future__ import annotations

import logging
import re
import zoneinfo
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed
from bq2hive.core.model.names import Target, short_hash
from bq2hive.core.plan.choice import ProfileOf
from bq2hive.core.stored.json_records import from_json, to_json
from bq2hive.core.values.encodings import CODECS, ENCODINGS, EncodingSupport, HiveProfile, for_any_hive
from bq2hive.core.values.hazards import Hazard
from bq2hive.core.values.readers import Readers
from bq2hive.steps.probe.probe import Probe
from bq2hive.steps.probe.shared import SharedProfiles
from bq2hive.steps.transfer.transfer import Waves
from bq2hive.systems.hive import Hive
from bq2hive.systems.once import Once, once
from bq2hive.systems.retries import retried
from bq2hive.systems.state import State

log = logging.getLogger(__name__)
# Raise this when the probe asks new questions, so that every site is asked them.
_PROBE_VERSION = 4
_OLDEST_HIVE = (2, 3)
_IN_PART = "-part"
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


def assumed(by_hive: bool, version: int) -> HiveProfile:
    """What a Hive of this major version most likely reads."""
    ours = ("parquet-int64" if version >= 4 else "parquet-int96", "orc")
    names, codecs = ("parquet-by-hive", "orc-by-hive") if by_hive else ours, CODECS if version >= 4 else CODECS[1:]
    return HiveProfile(tuple(EncodingSupport(ENCODINGS[name]) for name in names), {"parquet": codecs, "orc": codecs})


class Profiles:
    def __init__(self, site: Site, hive: Hive, hive_for_rows: Hive, state: State, shared: SharedProfiles) -> None:
        self._site, self._hive, self._hive_for_rows, self._state = site, hive, hive_for_rows, state
        self._shared, self._trusts_shared = shared, True
        self._beside, self._saving = ThreadPoolExecutor(1, "probe"), ThreadPoolExecutor(1, "save-probe")
        self._probes = {kind + part: Once[HiveProfile]() for kind in _QUESTIONS for part in ("", _IN_PART)}
        self._found: dict[str, HiveProfile | None] = {}
        self.expected: set[Hazard] = set()  # in any table of this run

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

    @property
    def readers(self) -> Readers:
        return Readers(tuple(self._site.readers), self.server[1], self.version[0])

    def known(self, kind: str = "ours", needed: Collection[Hazard] | None = None) -> HiveProfile | None:
        """One that covers the `needed` hazards, or else all."""
        found = (self._recalled(name) for name in (kind, kind + _IN_PART))
        return next((profile for profile in found if profile and profile.covers(needed)), None)

    def known_or_assumed(self, route: str, needed: Collection[Hazard]) -> ProfileOf:
        return lambda by_hive: self.known(kind_of(route, by_hive), needed) or assumed(by_hive, self.version[0])

    def probing(
        self, route: str, scratch: Target, waves: Callable[[], Waves], needed: Collection[Hazard] | None = None
    ) -> ProfileOf:
        return lambda by_hive: self._get(kind_of(route, by_hive), needed, scratch, waves)

    def start(self, profile_of: ProfileOf) -> None:
        """Probes in the background. A failure goes to whoever asks for the profile."""
        self._beside.submit(profile_of, False)

    def close(self) -> None:
        self._beside.shutdown(cancel_futures=True)
        self._saving.shutdown()

    def forget(self) -> None:
        self._trusts_shared = False
        self._state.forget("profile/")
        self._found.clear()

    def _recalled(self, name: str) -> HiveProfile | None:
        if name not in self._found:
            text = self._state.recall(self._key(name))
            self._found.setdefault(name, from_json(HiveProfile, text) if text else None)
        return self._found[name]

    def _get(
        self, kind: str, needed: Collection[Hazard] | None, scratch: Target, waves: Callable[[], Waves]
    ) -> HiveProfile:
        """Rare kinds of value take most of the jobs, so a probe tries only what the site's tables can hold so far."""

        def probed(name: str, scope: frozenset[Hazard] | None) -> HiveProfile:
            probe = partial(self._probe, kind, scope, scratch, waves)
            return self._probes[name].get(lambda: retried(self._site.tuning, probe))

        if needed is not None and not self.known(kind, needed):
            earlier = self.known(kind, ())
            probed(kind + _IN_PART, frozenset({*needed, *self.expected, *((earlier and earlier.scope) or ())}))
        return self.known(kind, needed) or probed(kind, None)

    def _probe(
        self, kind: str, scope: frozenset[Hazard] | None, scratch: Target, waves: Callable[[], Waves]
    ) -> HiveProfile:
        name = kind if scope is None else kind + _IN_PART
        shared = (self._shared.recall(self._key(one)) for one in dict.fromkeys((kind, name)) if self._trusts_shared)
        profile = next((profile for profile in shared if profile and profile.covers(scope)), None)
        if profile is None:
            profile = self._ask_hive(kind, scope, scratch, waves)
            if profile.readings:
                self._saving.submit(self._shared.remember, self._key(name), profile)
        self._found[name] = profile
        if profile.readings:
            self._state.remember(self._key(name), to_json(profile).decode())
        return profile

    def _ask_hive(
        self, kind: str, scope: frozenset[Hazard] | None, scratch: Target, waves: Callable[[], Waves]
    ) -> HiveProfile:
        log.info("Testing how this Hive %s (once for this site)", _QUESTIONS[kind])
        probe = Probe(self._site, self._hive, self._hive_for_rows, scratch, self.server[1], scope)
        if kind == "hives":
            profile = probe.of_hives_files(waves(), self._get("ours", scope, scratch, waves))
        else:
            profile = probe.of_our_files(waves()) if kind == "ours" else probe.of_the_jdbc_route()
        return replace(for_any_hive(profile) if self._site.hive.executor == "spark" else profile, scope=scope)

    def _key(self, name: str) -> str:
        return f"profile/{name}/{self.server[2]}"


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
    if hours := re.fullmatch(r"GMT([+-]\d\d):00", name or ""):
        name = f"Etc/GMT{-int(hours[1]):+}"  # Java's name for a fixed offset, and the time zone database's
    try:
        return zoneinfo.ZoneInfo(name or "").key
    except (ValueError, OSError, zoneinfo.ZoneInfoNotFoundError):
        return None
