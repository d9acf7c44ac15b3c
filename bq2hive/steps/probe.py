"""Has this Hive read tiny files of hard values, to learn which encodings it gets right."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count

import pyarrow as pa

from bq2hive.core import hiveql, probe_rows, rewrite_sql, textrows
from bq2hive.core.encodings import ENCODINGS, Encoding, HiveProfile, Reading
from bq2hive.core.errors import Failed
from bq2hive.core.hazards import Hazard
from bq2hive.core.layout import Definition, HiveColumn
from bq2hive.core.ledger import new_id
from bq2hive.core.names import Target
from bq2hive.core.probe_rows import ID, ROWS, Trial
from bq2hive.core.readback import canonical, leaves
from bq2hive.core.types import Column
from bq2hive.steps.datafiles import DataFile
from bq2hive.steps.textsink import TextSink, TextSpec
from bq2hive.steps.transfer import Waves, best_effort
from bq2hive.systems.connections import Connections
from bq2hive.systems.hive import Mode

log = logging.getLogger(__name__)
FOLDER = "bq2hive-probe"
_FORMATS, _CODECS = ("parquet", "orc"), ("zstd", "snappy", "gzip")
_DIRECT = [encoding for encoding in ENCODINGS.values() if not encoding.by_hive]
_ESSENTIAL = {Hazard("bigint", "column"), Hazard("timestamp", "column")}
_table_numbers = count()


@dataclass(frozen=True)
class Probe:
    """`scratch` is the start of the names of its tables."""

    systems: Connections
    scratch: Target
    zone: str | None

    def of_our_files(self, waves: Waves) -> HiveProfile:
        trials = probe_rows.trials(self.zone)
        rows = probe_rows.stored_rows(trials)
        plain = {file_format: next(e for e in _DIRECT if e.format == file_format) for file_format in _FORMATS}
        files = {encoding.name: (rows, encoding, "none") for encoding in _DIRECT}
        files |= {f"{f}-{codec}": (rows.select([0, 1]), plain[f], codec) for f in _FORMATS for codec in _CODECS}
        readings: list[Reading] = []
        with self._delivered(waves, files) as folder:
            for encoding in _DIRECT:
                if _worth_trying(encoding, readings):
                    readings += self._examine(f"{folder}/{encoding.name}", encoding, trials)
            codecs = {
                f: tuple(codec for codec in _CODECS if self._reads(f"{folder}/{f}-{codec}", f, trials[:1]))
                for f in _FORMATS
            }
        return HiveProfile(_ranked(readings), codecs, self.zone)

    def of_hives_files(self, waves: Waves, ours: HiveProfile) -> HiveProfile:
        """What comes of having Hive rewrite our best Parquet."""
        staged = min(ours.candidates("parquet"), key=lambda reading: len(reading.misread_by_rows), default=None)
        if staged is None:
            return HiveProfile((), {}, self.zone)
        trials = probe_rows.trials(self.zone)
        usable = [trial for trial in trials if trial.hazard not in staged.misread_by_rows]
        definition = _definition(_stored(usable), "parquet")
        with (
            self._delivered(waves, {"rows": (probe_rows.stored_rows(usable), staged.encoding, "none")}) as folder,
            self._table(definition, f"{folder}/rows") as source,
        ):
            return self._rewritten(rewrite_sql.select_all(source, definition), usable, staged.misread_by_rows)

    def of_the_jdbc_route(self) -> HiveProfile:
        hive, trials = self.systems.hive, probe_rows.trials(self.zone)
        spec = TextSpec(self._new_name(), self.systems.site.hive.jdbc.statement_bytes * 8)
        hive.execute(textrows.create_lines_table(spec.table))
        try:
            sink = TextSink(spec, self.systems.hive_for_rows)
            sink.add([((), probe_rows.stored_rows(trials))], 0)
            columns = _stored(trials)
            location = hive.table_location(spec.table)
            statements, select = spec.typed_rows(location, columns, _definition(columns, "orc"), sink.finish().files)
            for statement in statements:
                hive.execute(statement)
            return self._rewritten(select, trials, frozenset())
        finally:
            with best_effort():
                hive.execute(hiveql.drop_table(spec.fields_table))
                hive.execute(hiveql.drop_table(spec.table))

    def _rewritten(self, select: str, trials: Sequence[Trial], lost: frozenset[Hazard]) -> HiveProfile:
        readings = []
        for encoding in (encoding for encoding in ENCODINGS.values() if encoding.by_hive):
            definition = replace(_definition(_stored(trials), encoding.format), table_type="managed")
            with self._table(definition, None) as table:
                self.systems.hive.execute_job(rewrite_sql.insert(table, definition, select))
                found = self._examine(self.systems.hive.table_location(table), encoding, trials)
            readings += [replace(reading, misread=reading.misread | lost) for reading in found]
        return HiveProfile(_ranked(readings), {}, self.zone)

    def _examine(self, location: str, encoding: Encoding, trials: Sequence[Trial]) -> list[Reading]:
        """Nothing, if not even ordinary values come back."""
        with self._table(_definition([ID, *(trial.declared for trial in trials)], encoding.format), location) as table:
            if self._misread(table, [trial for trial in trials if trial.hazard in _ESSENTIAL], job=False):
                return []
            by_rows = misread = self._misread(table, trials, job=False)
            # One column that cannot be vectorised keeps a whole job from it, so each place has its own.
            for place in ("column", "array", "struct", "nested"):
                # A failed job can leave Hive 2.3 unable to run another, so what is known to be wrong stays out.
                fit = [trial for trial in trials if trial.hazard.place == place and trial.hazard not in by_rows]
                misread = misread | self._misread(table, fit, job=True)
        log.debug("As %s, this Hive misreads %s", encoding.name, sorted(misread))
        return [Reading(encoding, misread, by_rows)]

    def _reads(self, location: str, file_format: str, trials: Sequence[Trial]) -> bool:
        with self._table(_definition([ID, *(trial.declared for trial in trials)], file_format), location) as table:
            return not self._misread(table, trials, job=False)

    def _misread(self, table: Target, trials: Sequence[Trial], job: bool) -> frozenset[Hazard]:
        if not trials:
            return frozenset()
        wanted = [(trial.hazard, leaf) for trial in trials for leaf in leaves(probe_rows.expected_rows(trial))]
        items = ", ".join(f"{leaf.expression} AS leaf_{number}" for number, (_, leaf) in enumerate(wanted))
        sql = f"SELECT id, {items} FROM {hiveql.table_name(table)}" + f" ORDER BY id LIMIT {ROWS}" * job
        try:
            rows = sorted(self.systems.hive.query(sql, Mode.ORDINARY, job), key=lambda row: row[0] or 0)
        except Failed as error:
            if error.reason != "hive_rejected":
                raise
            if len(trials) == 1:
                return frozenset([trials[0].hazard])
            half = len(trials) // 2
            return self._misread(table, trials[:half], job) | self._misread(table, trials[half:], job)
        if job and not rows:
            raise Failed(
                "Hive returned no rows from a job over a table that has some.", "Restart HiveServer2.", "hive_rejected"
            )
        return frozenset(
            hazard
            for number, (hazard, leaf) in enumerate(wanted, 1)
            if [canonical(row[number]) for row in rows] != list(map(canonical, leaf.values))
        )

    @contextmanager
    def _delivered(self, waves: Waves, files: dict[str, tuple[pa.Table, Encoding, str]]) -> Iterator[str]:
        folder, staged = f"{FOLDER}/{new_id()}", []
        waves.require_cluster()
        with waves.join(new_id()) as berth:
            try:
                for name, (rows, encoding, codec) in files.items():
                    path = f"{folder}/{name}/{name}.{encoding.format}"
                    file = DataFile(self.systems.store, berth.wave, path, (name,), rows.schema, encoding, codec)
                    file.write(rows)
                    staged.append(file.close())
                berth.deliver(staged)
            finally:
                waves.discard(berth.wave, staged)
        try:
            yield f"{self.systems.site.warehouse}/{folder}"
        finally:
            waves.remove_later(f"{self.systems.site.warehouse}/{folder}")

    @contextmanager
    def _table(self, definition: Definition, location: str | None) -> Iterator[Target]:
        name = self._new_name()
        self.systems.hive.execute(hiveql.create_table(name, definition, location))
        try:
            yield name
        finally:
            with best_effort():
                self.systems.hive.execute(hiveql.drop_table(name))

    def _new_name(self) -> Target:
        return self.scratch._replace(table=f"{self.scratch.table}_probe{next(_table_numbers)}")


def _worth_trying(encoding: Encoding, readings: Sequence[Reading]) -> bool:
    """Another encoding of a format differs only in how it stores time."""
    same_format = [reading for reading in readings if reading.encoding.format == encoding.format]
    could_mend = ("date_julian", "time_julian") if encoding.julian else ("time", "clock")
    return all(any(hazard.kind.startswith(could_mend) for hazard in reading.misread) for reading in same_format)


def _ranked(readings: Sequence[Reading]) -> tuple[Reading, ...]:
    """Parquet first: it is quicker to write, and bq2hive can convert from it."""
    return tuple(sorted(readings, key=lambda reading: (reading.encoding.format != "parquet", len(reading.misread))))


def _stored(trials: Sequence[Trial]) -> list[Column]:
    return [ID, *(trial.stored for trial in trials if trial.stored)]


def _definition(columns: Sequence[Column], file_format: str) -> Definition:
    return Definition(tuple(HiveColumn(column.name, column.hive_type()) for column in columns), (), file_format)
