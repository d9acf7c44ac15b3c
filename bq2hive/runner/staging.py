"""Gets one table's rows into staged files that this Hive reads right, and those files onto the cluster."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

from bq2hive.core import loads
from bq2hive.core.choice import Choice, choose
from bq2hive.core.encodings import Encoding
from bq2hive.core.errors import Failed, Refused
from bq2hive.core.ledger import load_folder, new_id
from bq2hive.core.outcome import Outcome
from bq2hive.core.records import StagedFile, TablePlan, Written
from bq2hive.core.shaping import empty_table
from bq2hive.runner.session import Session
from bq2hive.steps import convert
from bq2hive.steps.checkpoints import Checkpoints, forget_load
from bq2hive.steps.datafiles import DataFile
from bq2hive.steps.extract import Extraction, map_all
from bq2hive.steps.filesink import FileSpec
from bq2hive.steps.textsink import TextSpec
from bq2hive.steps.transfer import Berth
from bq2hive.steps.write import WriteSpec

log = logging.getLogger(__name__)
ReadRows = Callable[[Extraction], Written]


class Staging:
    """`read_rows` replaces the plan's reads of BigQuery, for `import`."""

    def __init__(self, session: Session, plan: TablePlan, outcome: Outcome, read_rows: ReadRows | None = None) -> None:
        self._session, self._plan, self._outcome = session, plan, outcome
        self._read_rows = read_rows or (lambda extraction: session.extractor.extract(plan.reads, extraction))
        self.large = plan.bytes >= session.site.tuning.large_table_bytes
        self.load_id = new_id()
        self._checkpoints: Checkpoints | None = None
        self._staged: list[StagedFile] | None = None

    def extract(self, output: FileSpec | TextSpec, digests: bool) -> Written:
        plan, session, watermark = self._plan, self._session, self._plan.job.options.watermark
        spec = WriteSpec(
            plan.layout.columns,
            plan.layout.inputs,
            plan.layout.keys,
            zone=session.profile_of(plan)(plan.route == "jdbc").zone_to_search,
            digests="rows" if digests else "",
            watermark=plan.layout.column(watermark, "watermark").name if watermark else None,
        )
        on_rows = partial(session.advance, self._outcome)
        written = self._read_rows(Extraction(spec, output, plan.snapshot_ms, on_rows, self._checkpoints))
        self._outcome.rows_read, self._outcome.readers = written.rows, sorted(set(written.readers.values()))
        return written

    @contextmanager
    def in_wave(self, choice: Choice, verify: bool) -> Iterator[Berth]:
        """A large load that fails for a passing reason keeps its staged files, and the next run goes on from them."""
        session, target = self._session, self._plan.job.target
        if self.large:
            session.waves.require_cluster()
            settings = repr(
                (
                    self._plan.layout,
                    self._plan.job.options.watermark,
                    choice.staged,
                    self._takes_digests(choice, verify),
                )
            )
            self._checkpoints = Checkpoints(session.state, session.systems.store, self._plan, settings)
            self.load_id = self._checkpoints.load_id
            if self._checkpoints.abandoned:
                session.waves.sweep(self._checkpoints.abandoned, "")
        with session.waves.join(self.load_id if self.large else None) as berth:
            if self._checkpoints:
                self._checkpoints.on_files = berth.send_ahead
            try:
                yield berth
            except Exception as error:
                if isinstance(error, Refused) or not self.large or getattr(error, "reason", "") == "checksum_mismatch":
                    forget_load(session.state, target)
                    session.waves.discard(berth.wave, self._staged or [])
                    if self.large and not berth.delivered:  # only files that were sent ahead can be there
                        session.waves.remove_later(f"{session.site.warehouse}/{load_folder(target, self.load_id)}")
                    with suppress(Failed):  # `cleanup` finds what is left
                        session.waves.sweep(berth.wave, f"{load_folder(target, self.load_id)}/")
                raise
        forget_load(session.state, target)
        if not session.site.keep_staging:
            session.waves.discard(berth.wave, self._staged or [])

    def write_files(self, berth: Berth, first: Choice, verify: bool) -> tuple[Choice, Written]:
        """Writes in the first choice, and again in another if the rows turn out to hold what that one gets wrong."""
        plan, session = self._plan, self._session
        assert first.staged
        digests = self._takes_digests(first, verify)
        written = self.extract(self._file_spec(berth, first.staged), digests)
        choice = choose(plan, session.profile_of(plan), loads.findings_that_matter(plan, written), first)
        assert choice.staged
        spec, rewritten = self._file_spec(berth, choice.staged), choice != first
        if rewritten:
            log.info("%s needs the encoding %s", plan.job.target, choice.final.name)
            self._checkpoints = None
            if (choice.final.by_hive and not digests) or not convert.can_convert(first.staged, written.findings):
                written = self.extract(spec, self._takes_digests(choice, verify))
            elif choice.staged != first.staged:
                with ThreadPoolExecutor(session.site.tuning.workers) as pool:
                    parts = map_all(
                        pool, lambda file: convert.convert_file(session.systems.store, file, spec), written.files
                    )
                written = convert.with_files_of(written, Written.total(parts))
        if not written.files and not plan.layout.keys and (plan.full or choice.final.by_hive):
            written.files.append(self._empty_file(spec))
        # On Spark the whole wave is swept before it is copied.
        if (rewritten or self.large or written.restarted) and session.site.engine != "spark":
            session.waves.sweep(berth.wave, f"{spec.folder}/", keep={file.path for file in written.files})
        return choice, written

    def deliver(self, berth: Berth, written: Written) -> None:
        files = list(written.files)
        if self._plan.layout.keys and self._plan.full:
            files.append(self._anchor(berth))
        self._staged = files
        berth.deliver(files)
        self._outcome.bytes_copied += sum(file.bytes for file in written.files)

    def _takes_digests(self, choice: Choice, verify: bool) -> bool:
        """Where no fingerprint can tell later whether the source changed, its digest lets `verify` tell."""
        return verify or choice.final.by_hive or not self._plan.table.stored

    def _file_spec(self, berth: Berth, encoding: Encoding) -> FileSpec:
        plan, tuning = self._plan, self._session.site.tuning
        codec = self._session.profile_of(plan)(False).codec(encoding.format, tuning.compression)
        folder, keys = load_folder(plan.job.target, self.load_id), tuple(key.name for key in plan.layout.keys)
        columns, only_keys = tuple(c.name for c in plan.layout.file_columns), frozenset(plan.layout.key_columns())
        return FileSpec(berth.wave, folder, keys, columns, only_keys, encoding, codec, tuning.file_bytes)

    def _empty_file(self, spec: FileSpec) -> StagedFile:
        rows, path = empty_table(self._plan.layout.columns), f"{spec.folder}/part-{self.load_id}.{spec.encoding.format}"
        file = DataFile(self._session.systems.store, spec.wave, path, (), rows, spec.encoding, spec.codec)
        file.write(rows)
        return file.close()

    def _anchor(self, berth: Berth) -> StagedFile:
        """A hidden file, so that the table's own folder exists even where Hive's user may not create it."""
        path = f"{'/'.join(self._plan.job.target)}/anchor/_{self.load_id}"
        upload = self._session.systems.store.create(f"{berth.wave}/{path}")
        upload.write(b"\n")
        _, crc32c, sha256 = upload.finish()
        return StagedFile(path, (), 0, 1, crc32c, sha256, ())
