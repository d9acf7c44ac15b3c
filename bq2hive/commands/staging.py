"""Gets one table's rows into staged files that this Hive reads right, and those files onto the cluster."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from bq2hive.commands.resources import CommandResources
from bq2hive.core.errors import Failed, Refused
from bq2hive.core.plan import loads
from bq2hive.core.plan.choice import Choice, ProfileOf, choose, for_first_rows, hazards_to_expect
from bq2hive.core.plan.records import StagedFile, TablePlan, Written
from bq2hive.core.stored.ledger import load_folder
from bq2hive.core.stored.outcome import Outcome
from bq2hive.core.values.encodings import Encoding
from bq2hive.core.values.hazards import Findings
from bq2hive.core.values.shaping import arrow_schema
from bq2hive.steps.extract import convert
from bq2hive.steps.extract.checkpoints import Checkpoints, forget_load
from bq2hive.steps.extract.datafiles import DataFile
from bq2hive.steps.extract.extract import Extraction
from bq2hive.steps.extract.filesink import FileSpec
from bq2hive.steps.extract.textsink import TextSpec
from bq2hive.steps.extract.write import WriteSpec
from bq2hive.steps.probe.profiles import assumed
from bq2hive.steps.transfer.transfer import WaveMember
from bq2hive.systems.once import Once

log = logging.getLogger(__name__)
_MOST_READ_ON_A_GUESS = 4 << 30
ReadRows = Callable[[Extraction], Written]


class Staging:
    """`read_rows` replaces the plan's reads of BigQuery, for `import`."""

    def __init__(
        self, resources: CommandResources, plan: TablePlan, outcome: Outcome, read_rows: ReadRows | None = None
    ) -> None:
        self._resources, self._plan, self._outcome = resources, plan, outcome
        self._read_rows = read_rows or (lambda extraction: resources.extractor.extract(plan.reads, extraction))
        self.large = plan.bytes >= resources.site.tuning.large_table_bytes
        self.load_id, self._lease = resources.new_load_id(), resources.lease_on(plan.request.target)
        self._checkpoints: Checkpoints | None = None
        self._staged: list[StagedFile] | None = None
        self._guess: ProfileOf | None = None
        self._reads_bigquery = read_rows is None

    def profile_to_begin_with(self) -> ProfileOf:
        """A small run does not wait for a site's first probe: a wrong guess only has its few files written again."""
        plan, resources = self._plan, self._resources
        profile_of = resources.profile_of(plan)
        is_plain = self._reads_bigquery and plan.route == "files" and not (plan.published or plan.needs_hive_to_write)
        # A large table is searched for what this Hive misreads before it is paid for, so it waits.
        is_small = not self.large and (resources.systems.run_bytes or 0) <= _MOST_READ_ON_A_GUESS
        if not (is_plain and is_small) or resources.profiles.known("ours", hazards_to_expect(plan)):
            return profile_of
        resources.waves.require_supported_hadoop()
        resources.profiles.start(profile_of)
        self._guess = partial(assumed, version=resources.profiles.version[0])
        return self._guess

    def extract(
        self, output: FileSpec | TextSpec, digests: bool, output_for: Callable[[Findings], FileSpec] | None = None
    ) -> Written:
        plan, resources, watermark = self._plan, self._resources, self._plan.mode.watermark
        spec = WriteSpec(
            plan.layout.columns,
            plan.layout.inputs,
            plan.layout.keys,
            zone=resources.profiles.server[1],
            digests="rows" if digests else "",
            watermark=plan.layout.column(watermark, "watermark").name if watermark else None,
            masking=resources.masking(plan),
        )
        on_rows = partial(resources.advance, self._outcome)
        written = self._read_rows(
            Extraction(spec, output, plan.facts.snapshot_ms, on_rows, self._checkpoints, output_for)
        )
        self._outcome.rows_read, self._outcome.readers = written.rows, sorted(set(written.readers.values()))
        return written

    @contextmanager
    def in_wave(self, choice: Choice, verify: bool) -> Iterator[WaveMember]:
        """A large load that fails for a passing reason keeps its staged files, and the next run goes on from them."""
        resources, plan, waves = self._resources, self._plan, self._resources.waves
        if self.large:
            waves.require_cluster()
            settings = (
                plan.layout,
                plan.facts.mask_key,
                plan.mode.watermark,
                choice.staged,
                self._takes_digests(choice, verify),
            )
            self._checkpoints = Checkpoints(resources.state, waves.store, plan, repr(settings), self.load_id)
            self.load_id = self._checkpoints.load_id
            if self._checkpoints.abandoned:
                waves.sweep(self._checkpoints.abandoned, "", self._lease)
        with waves.join(self.load_id if self.large else None, self._lease) as member:
            if self._checkpoints:
                self._checkpoints.on_files = member.send_ahead
            try:
                yield member
            except Exception as error:
                damaged = getattr(error, "reason", "") in ("checksum_mismatch", "count_mismatch")
                if isinstance(error, Refused) or not self.large or damaged:
                    self._abandon(member)
                raise
        if self.large:
            self._discard(member)

    def stop_resuming(self) -> None:
        """A folder that may have been published is never written to again."""
        forget_load(self._resources.state, self._plan.request.target)

    def remove_from_the_cluster(self) -> None:
        """For files that are not published themselves."""
        folder = load_folder(self._plan.request.target, self.load_id)
        self._resources.waves.remove_later(f"{self._resources.site.warehouse}/{folder}", self._lease)

    def _discard(self, member: WaveMember) -> None:
        if not self._resources.site.keep_staging:
            self._resources.waves.discard(member.wave, self._staged or [], self._lease)

    def _abandon(self, member: WaveMember) -> None:
        self.stop_resuming()
        if self.large and not member.delivered:  # only files that were sent ahead can be there
            self.remove_from_the_cluster()
        with suppress(Failed):  # `cleanup` finds what is left
            self._resources.waves.sweep(member.wave, f"{self._plan.request.target.folder}/", self._lease)

    def write_files(self, member: WaveMember, first: Choice, verify: bool) -> tuple[Choice, Written]:
        """Writes in the first choice, and again in another if the rows turn out to hold what that one gets wrong."""
        plan, resources = self._plan, self._resources
        profile_of, digests = resources.profile_of(plan), self._takes_digests(first, verify)
        first, first_spec, written = self._write_first(member, first, digests)
        assert first.staged
        begun = choose(plan, profile_of, {}) if self._guess else first
        choice = choose(plan, profile_of, loads.findings_that_matter(plan, written), begun)
        assert choice.staged
        spec = self._file_spec(member, choice.staged, profile_of)
        rewritten = choice.final != first.final or spec != first_spec
        if rewritten:
            log.info("%s needs the encoding %s", plan.request.target, choice.final.name)
            self._checkpoints = None
            if (choice.final.by_hive and not digests) or not convert.can_convert(first.staged, written.findings):
                written = self.extract(spec, self._takes_digests(choice, verify))
            elif spec != first_spec:
                written = convert.convert_files(resources.systems.store, written, spec, resources.site.tuning.workers)
        if not written.files and not plan.layout.keys and (plan.full or choice.final.by_hive):
            written.files.append(self._empty_file(spec))
        # On Spark the whole wave is swept before it is copied.
        if (rewritten or self.large or written.restarted) and resources.site.engine != "spark":
            resources.waves.sweep(
                member.wave, f"{spec.folder}/", self._lease, keep={file.path for file in written.files}
            )
        return choice, written

    def _write_first(self, member: WaveMember, planned: Choice, digests: bool) -> tuple[Choice, FileSpec, Written]:
        """The first rows often show that the planned encoding will not do, which spares converting its files."""
        plan, profile_of, settled = self._plan, self._guess or self._resources.profile_of(self._plan), Once[Choice]()

        def spec_of(choice: Choice) -> FileSpec:
            assert choice.staged
            return self._file_spec(member, choice.staged, profile_of)

        def spec_for(found: Findings) -> FileSpec:
            in_files = loads.findings_that_matter(plan, Written(findings=found))
            return spec_of(settled.get(lambda: for_first_rows(plan, profile_of, in_files, planned)))

        # Each piece of a load that may be resumed must be written alike, whichever rows come first.
        may_change = self._reads_bigquery and not (self.large or plan.builds_on)
        written = self.extract(spec_of(planned), digests, spec_for if may_change else None)
        return (choice := settled.get(lambda: planned)), spec_of(choice), written

    def deliver(self, member: WaveMember, written: Written) -> None:
        files = list(written.files)
        if self._plan.layout.keys and self._plan.full:
            files.append(self._anchor(member))
        self._staged = files
        member.deliver(files)
        if not self.large:  # no later run would go on from them
            self._discard(member)
        self._outcome.bytes_copied += sum(file.bytes for file in written.files)

    def _takes_digests(self, choice: Choice, verify: bool) -> bool:
        """Where no fingerprint can tell later whether the source changed, its digest lets `verify` tell."""
        return verify or choice.final.by_hive or self._plan.table.only_by_query

    def _file_spec(self, member: WaveMember, encoding: Encoding, profile_of: ProfileOf) -> FileSpec:
        plan, tuning = self._plan, self._resources.site.tuning
        codec = profile_of(False).codec(encoding.format, tuning.compression)
        folder, keys = load_folder(plan.request.target, self.load_id), tuple(key.name for key in plan.layout.keys)
        columns, only_keys = tuple(c.name for c in plan.layout.file_columns), frozenset(plan.layout.key_columns())
        return FileSpec(
            member.wave, folder, keys, columns, only_keys, encoding, codec, tuning.file_bytes, plan.layout.sort_by
        )

    def _empty_file(self, spec: FileSpec) -> StagedFile:
        rows = arrow_schema(self._plan.layout.columns).empty_table()
        path = f"{spec.folder}/part-{self.load_id}.{spec.encoding.format}"
        file = DataFile(self._resources.systems.store, spec.wave, path, (), rows, spec.encoding, spec.codec)
        file.write(rows)
        return file.close()

    def _anchor(self, member: WaveMember) -> StagedFile:
        """A hidden file, so that the table's own folder exists even where Hive's user may not create it."""
        path = f"{self._plan.request.target.folder}/anchor/_{self.load_id}"
        upload = self._resources.systems.store.create(f"{member.wave}/{path}")
        upload.write(b"\n")
        _, crc32c, sha256 = upload.finish()
        return StagedFile(path, (), 0, 1, crc32c, sha256, ())
