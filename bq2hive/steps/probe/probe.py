"""Has this Hive read tiny files of hard values, to learn which encodings it gets right."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count

import pyarrow as pa

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed
from bq2hive.core.model.definition import Definition, HiveColumn
from bq2hive.core.model.names import Target
from bq2hive.core.model.types import Column
from bq2hive.core.sql import hiveql, rewrite_sql, textrows
from bq2hive.core.sql.readback import canonical, leaves
from bq2hive.core.stored.ledger import new_id
from bq2hive.core.values import probe_rows
from bq2hive.core.values.encodings import CODECS, ENCODINGS, Encoding, EncodingSupport, HiveProfile
from bq2hive.core.values.hazards import ADDED_FIELD, MAP_KINDS, Hazard
from bq2hive.core.values.probe_rows import ID, ROWS, Trial
from bq2hive.steps.extract.datafiles import DataFile
from bq2hive.steps.extract.textsink import TextSink, TextSpec
from bq2hive.steps.transfer.transfer import Waves
from bq2hive.systems.hive import Hive, QuerySettings
from bq2hive.systems.hive_sessions import Rows

log = logging.getLogger(__name__)
FOLDER = "bq2hive-probe"
_FORMATS = ("parquet", "orc")
_DIRECT = [encoding for encoding in ENCODINGS.values() if not encoding.by_hive]
# The kinds on which some Hive's vectorised reader is known to fail. After a failure each is tried alone.
_SUSPECTS = (ADDED_FIELD, "timestamp", MAP_KINDS["timestamp"], MAP_KINDS["decimal"])
_table_numbers = count()

Trials = Mapping[str, Sequence[Trial]]


@dataclass(frozen=True)
class Probe:
    """`scratch` is the start of the names of its tables. With a `scope`, it tries only those hazards."""

    site: Site
    hive: Hive
    hive_for_rows: Hive
    scratch: Target
    zone: str | None
    scope: frozenset[Hazard] | None

    def of_our_files(self, waves: Waves) -> HiveProfile:
        waves.require_supported_hadoop()
        trials = probe_rows.trials(self.zone, scope=self.scope)
        rows, simplest = {place: probe_rows.stored_rows(trials[place]) for place in trials}, trials["column"][:1]
        files = {f"{e.name}-{place}": (rows[place], e, "none") for e in _DIRECT for place in trials}
        for codec in CODECS:
            files |= {f"{f}-{codec}": (probe_rows.stored_rows(simplest), Encoding("", f), codec) for f in _FORMATS}
        pairs = [(file_format, codec) for file_format in _FORMATS for codec in CODECS]
        with self._delivered(waves, files) as folder, ThreadPoolExecutor(len(_FORMATS) + len(pairs)) as pool:
            examined = pool.map(lambda file_format: self._of_format(folder, file_format, trials), _FORMATS)
            unpacked = {(f, c): pool.submit(self._unpacks, f"{folder}/{f}-{c}", f, c, simplest) for f, c in pairs}
            readings = [reading for of_one_format in examined for reading in of_one_format]
            codecs = {f: tuple(c for c in CODECS if unpacked[f, c].result()) for f in _FORMATS}
        return HiveProfile(_ranked(readings), codecs, self.zone)

    def _of_format(self, folder: str, file_format: str, trials: Trials) -> list[EncodingSupport]:
        readings: list[EncodingSupport] = []
        # Spark reads INT64 timestamps, which says nothing of the Hive that will read its tables.
        for encoding in _DIRECT[1:] if self.site.hive.executor == "spark" else _DIRECT:
            if encoding.format == file_format and _worth_trying(encoding, readings):
                readings += self._examine({p: f"{folder}/{encoding.name}-{p}" for p in trials}, encoding, trials)
        return readings

    def of_hives_files(self, waves: Waves, ours: HiveProfile) -> HiveProfile:
        """What comes of having Hive rewrite our best Parquet."""
        staged = min(ours.candidates("parquet"), key=lambda reading: len(reading.misread_by_rows), default=None)
        if staged is None:
            return HiveProfile((), {}, self.zone)
        lost, everything = staged.misread_by_rows, probe_rows.trials(self.zone, scope=self.scope)
        trials = {place: [trial for trial in everything[place] if trial.hazard not in lost] for place in everything}
        flat = [trial for place in trials for trial in trials[place]]
        with (
            self._delivered(waves, {"rows": (probe_rows.stored_rows(flat), staged.encoding, "none")}) as folder,
            self._table(_definition(_stored(flat), "parquet"), f"{folder}/rows") as source,
        ):
            return self._rewritten(hiveql.table_name(source), trials, lost)

    def of_the_jdbc_route(self) -> HiveProfile:
        hive, trials = self.hive, probe_rows.trials(self.zone, only_bigquerys=True, scope=self.scope)
        flat = [trial for place in trials for trial in trials[place]]
        spec, columns = TextSpec(self._new_name(), 1 << 20), _stored(flat)
        hive.scratch(textrows.create_lines_table(spec.table))
        try:
            sink = TextSink(spec, self.hive_for_rows)
            sink.add([((), probe_rows.stored_rows(flat))], 0)
            location, chunks = hive.describe(spec.table).location, [file.path for file in sink.finish().files]
            statements, select = textrows.typed_rows(spec.table, location, columns, _definition(columns, "orc"), chunks)
            for statement in statements:
                hive.scratch(statement)
            return self._rewritten(f"({select}) typed", trials, frozenset())
        finally:
            with suppress(Failed):
                hive.scratch(hiveql.drop_table(textrows.fields_table(spec.table)))
                hive.scratch(hiveql.drop_table(spec.table))

    def _rewritten(self, source: str, trials: Trials, lost: frozenset[Hazard]) -> HiveProfile:
        hive, readings = self.hive, []
        for encoding in (encoding for encoding in ENCODINGS.values() if encoding.by_hive):
            with ExitStack() as tables:
                locations, inserts = {}, []
                for place in trials:
                    definition = replace(_definition(_stored(trials[place]), encoding.format), table_type="managed")
                    table = tables.enter_context(self._table(definition, None))
                    inserts.append(
                        rewrite_sql.insert(table, definition, f"SELECT {rewrite_sql.all_columns(definition)}")
                    )
                    locations[place] = hive.describe(table).location
                hive.scratch(" ".join([f"FROM {source}", *inserts]), job=True)
                found = self._examine(locations, encoding, trials)
            readings += [replace(reading, misread=reading.misread | lost) for reading in found]
        return HiveProfile(_ranked(readings), {}, self.zone)

    def _examine(self, locations: Mapping[str, str], encoding: Encoding, trials: Trials) -> list[EncodingSupport]:
        """Nothing, if not even ordinary values come back."""

        def in_place(place: str, table: Target) -> tuple[frozenset[Hazard], frozenset[Hazard]]:
            by_rows = self._misread(table, trials[place], job=False)
            # Failed jobs are slow, and one can leave Hive 2.3 unable to run another, so few are risked.
            fit = [trial for trial in trials[place] if trial.hazard not in by_rows]
            return by_rows, self._misread(table, fit, job=True)

        def table_of(place: str) -> Target:
            return made.enter_context(self._table(_declared(trials[place], encoding.format), locations[place]))

        # INT64 timestamps are all that sets this encoding apart from the next, so without them it has no use.
        essential = Hazard("timestamp" if encoding == _DIRECT[0] else "bigint", "column")
        with ExitStack() as made, ThreadPoolExecutor(len(trials)) as pool:
            scalars = table_of("column")
            if self._misread(scalars, [trial for trial in trials["column"] if trial.hazard == essential], job=False):
                return []
            tables = [scalars if place == "column" else table_of(place) for place in trials]
            by_rows, by_jobs = (
                frozenset().union(*one) for one in zip(*pool.map(in_place, trials, tables), strict=True)
            )
        log.debug("As %s, this Hive misreads %s", encoding.name, sorted(by_rows | by_jobs))
        return [EncodingSupport(encoding, by_rows | by_jobs, by_rows)]

    def _unpacks(self, location: str, file_format: str, codec: str, trials: Sequence[Trial]) -> bool:
        with self._table(_declared(trials, file_format), location) as table:
            if self._misread(table, trials, job=False):
                return False
            if (file_format, codec) != ("parquet", "zstd"):
                return True
            # Hive 3.1 takes this codec from Hadoop's native library, which the server may have and a worker lack.
            try:
                return bool(self._query(f"SELECT id FROM {hiveql.table_name(table)} ORDER BY id", job=True))
            except Failed as error:
                if error.reason != "hive_rejected":
                    raise
                return False

    def _misread(self, table: Target, trials: Sequence[Trial], job: bool) -> frozenset[Hazard]:
        if not trials:
            return frozenset()
        wanted = [(t.hazard, leaf) for t in trials for leaf in leaves(probe_rows.expected_rows(t), widen_floats=False)]
        sql = _reading(table, [self.hive.leaf(leaf.expression) for _, leaf in wanted], trials, job)
        try:
            rows = sorted(self._query(sql, job), key=lambda row: row[0] or 0)
        except Failed as error:
            if error.reason != "hive_rejected":
                raise
            return self._narrowed_down(table, trials, job, error)
        if job and not rows:
            cause = "Hive returned no rows from a job over a table that has some."
            raise Failed(cause, "Restart HiveServer2.", "hive_broken")
        misread = set()
        for number, (hazard, leaf) in enumerate(wanted, 1):
            if (found := [canonical(row[number]) for row in rows]) != list(map(canonical, leaf.values)):
                log.debug("%s in %s (job: %s) came back as %s", hazard, leaf.expression, job, found)
                misread.add(hazard)
        return frozenset(misread)

    def _narrowed_down(self, table: Target, trials: Sequence[Trial], job: bool, error: Failed) -> frozenset[Hazard]:
        """Finds which of the trials made Hive fail, in as few further failures as may be."""
        if len({trial.hazard.kind for trial in trials}) == 1:
            log.debug("%s: %s", trials[0].hazard, error.cause)
            if job:
                # If this fails too, the trouble is the cluster's and must not be remembered as the file's.
                self._query(f"SELECT id FROM {hiveql.table_name(table)} ORDER BY id LIMIT 1", job=True)
            return frozenset(trial.hazard for trial in trials)
        kinds = list(dict.fromkeys(trial.hazard.kind for trial in trials))
        suspects = [[kind] for kind in _SUSPECTS if kind in kinds] or [kinds[: len(kinds) // 2]]
        found, rest = frozenset[Hazard](), trials
        for group in suspects:
            found |= self._misread(table, [trial for trial in rest if trial.hazard.kind in group], job)
            found |= {trial.hazard for trial in rest if trial.builds_on in found}
            rest = [trial for trial in rest if trial.hazard.kind not in group and trial.hazard not in found]
        return found | self._misread(table, rest, job)

    def _query(self, sql: str, job: bool) -> Rows:
        return self.hive.query(sql, QuerySettings.TRIAL if job else QuerySettings.ORDINARY, job)

    @contextmanager
    def _delivered(self, waves: Waves, files: dict[str, tuple[pa.Table, Encoding, str]]) -> Iterator[str]:
        folder, staged = f"{FOLDER}/{new_id()}", []
        with waves.join(new_id(), without_a_job=True) as member:
            try:
                for name, (rows, encoding, codec) in files.items():
                    path = f"{folder}/{name}/{name}.{encoding.format}"
                    file = DataFile(waves.store, member.wave, path, (name,), rows, encoding, codec)
                    file.write(rows)
                    staged.append(file.close())
                member.deliver(staged)
            finally:
                waves.discard(member.wave, staged)
        try:
            yield f"{self.site.warehouse}/{folder}"
        finally:
            waves.remove_later(f"{self.site.warehouse}/{folder}")

    @contextmanager
    def _table(self, definition: Definition, location: str | None) -> Iterator[Target]:
        name = self._new_name()
        self.hive.scratch(hiveql.create_table(name, definition, location))
        try:
            yield name
        finally:
            with suppress(Failed):
                self.hive.scratch(hiveql.drop_table(name))

    def _new_name(self) -> Target:
        return self.scratch.with_suffix(f"_probe{next(_table_numbers)}")


def _reading(table: Target, expressions: Sequence[str], trials: Sequence[Trial], job: bool) -> str:
    items = {f"leaf_{number}": f"{expression} AS leaf_{number}" for number, expression in enumerate(expressions)}
    if not job:
        return f"SELECT id, {', '.join(items.values())} FROM {hiveql.table_name(table)}"
    # Hive 3.1 fails on a vectorised index into a map's keys, whatever the file, so maps pass through the job whole.
    whole = [hiveql.quote(trial.declared.name) for trial in trials if "map<" in trial.declared.hive_type()]
    early = {name: item for name, item in items.items() if not any(column in item for column in whole)}
    inner = f"SELECT {', '.join(['id', *early.values(), *whole])} FROM {hiveql.table_name(table)}"
    outer = ", ".join(name if name in early else item for name, item in items.items())
    return f"SELECT id, {outer} FROM ({inner} ORDER BY id LIMIT {ROWS}) sorted"


def _worth_trying(encoding: Encoding, readings: Sequence[EncodingSupport]) -> bool:
    """It differs from those of the `readings` only in how it stores time."""
    could_mend = ("date_julian", "time_julian") if encoding.julian else ("time", "clock")
    return all(any(k.startswith(could_mend) and place == "column" for k, place in r.misread) for r in readings)


def _ranked(readings: Sequence[EncodingSupport]) -> tuple[EncodingSupport, ...]:
    """Parquet first: it is quicker to write, and bq2hive can convert from it."""
    return tuple(sorted(readings, key=lambda reading: (reading.encoding.format != "parquet", len(reading.misread))))


def _stored(trials: Sequence[Trial]) -> list[Column]:
    return [ID, *(trial.stored for trial in trials if trial.stored)]


def _declared(trials: Sequence[Trial], file_format: str) -> Definition:
    return _definition([ID, *(trial.declared for trial in trials)], file_format)


def _definition(columns: Sequence[Column], file_format: str) -> Definition:
    return Definition(tuple(HiveColumn(column.name, column.hive_type()) for column in columns), (), file_format)
