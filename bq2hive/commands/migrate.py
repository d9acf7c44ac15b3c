"""One table's way from its admitted plan to Hive. Start here to follow the whole flow."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import replace

from bq2hive.commands import evidence
from bq2hive.commands.admission import Admitted
from bq2hive.commands.outcomes import add_load
from bq2hive.commands.resources import CommandResources
from bq2hive.commands.staging import ReadRows, Staging
from bq2hive.core.errors import Failed, NeedsNewPlan
from bq2hive.core.plan import analysts, explain, guard, loads, publishing, resync, switching
from bq2hive.core.plan.changes import ComputeStatistics, RunAfterPublish, UpdateLedger, find
from bq2hive.core.plan.choice import Choice, NeedsReload, choose
from bq2hive.core.plan.modes import Merge
from bq2hive.core.plan.operations import Statement, drop_working_tables
from bq2hive.core.plan.reasons import Why
from bq2hive.core.plan.records import Written
from bq2hive.core.plan.switching import Publication
from bq2hive.core.sql import textrows
from bq2hive.core.stored.ledger import Ledger
from bq2hive.core.stored.outcome import Outcome
from bq2hive.steps.check import check
from bq2hive.steps.extract.textsink import TextSpec
from bq2hive.steps.publish.rewrite import have_hive_write
from bq2hive.steps.survey import preflight


class Migration:
    """`read_rows` replaces the plan's reads of BigQuery, for `import`."""

    def __init__(
        self,
        resources: CommandResources,
        admitted: Admitted,
        outcome: Outcome,
        verify: bool = False,
        read_rows: ReadRows | None = None,
    ) -> None:
        self._resources, self._admitted, self._outcome, self._verify = resources, admitted, outcome, verify
        self._plan, self._rows = admitted.plan, admitted.rows
        self._staging = Staging(resources, self._plan, outcome, read_rows)
        self._publisher = resources.publisher(self._plan.request.target, guard.consent_of(self._plan.facts))
        outcome.ddl = self._publisher.executed

    def run(self) -> None:
        plan, outcome = self._plan, self._outcome
        ledger = self._load() if find(plan.changes, UpdateLedger) else plan.ledger
        assert ledger
        outcome.status, outcome.notes = "published", [*explain.notes(plan, ledger.current), *analysts.for_impala(plan)]
        outcome.warn(analysts.wrong_in_a_load(plan, ledger.current))
        add_load(outcome, ledger.current)
        if find(plan.changes, ComputeStatistics):
            self._publisher.compute_statistics(ledger)
        if due := find(plan.changes, RunAfterPublish):
            self._publisher.apply(switching.after_publish(plan.request.target, ledger, due.statements))

    def _load(self) -> Ledger:
        try:
            with self._resources.stage(self._outcome, "prepare"):
                choice = self._prepare()
            return self._by_jdbc(choice) if self._plan.route == "jdbc" else self._by_files(choice)
        except Exception:
            self._publisher.tidy_up()
            raise

    def _prepare(self) -> Choice:
        """Everything that can refuse the table before its data is paid for."""
        plan, systems = self._plan, self._resources.systems
        preflight.require_settings(systems.hive, lambda: systems.bigquery, plan)
        preflight.require_types_fit(systems.hive, plan)
        if plan.needs_hive_to_write:
            preflight.require_true_rows(systems.hive, plan)
        if isinstance(plan.mode, Merge):
            preflight.require_unique_keys(systems.bigquery, plan)
        profile_of = self._staging.profile_to_begin_with()
        choice, old = choose(plan, profile_of, {}), plan.builds_on
        # The plan may have been made before this Hive was probed.
        if old and choice.staged and resync.misreads_additions(plan, old, profile_of(False)):
            raise NeedsNewPlan(
                "This Hive would misread the added columns in the older files.", "Run again.", "schema_mismatch"
            )
        if self._staging.large and plan.facts.snapshot_ms:
            found = preflight.search_hazards(systems.bigquery, plan, choice, self._resources.profiles.server[1])
            choice = choose(plan, profile_of, found)
        return choice

    def _by_files(self, choice: Choice) -> Ledger:
        plan, staging, stage = self._plan, self._staging, self._resources.stage
        with staging.in_wave(choice, self._verify) as member:
            with stage(self._outcome, "extract"):
                choice, written = staging.write_files(member, choice, self._verify)
                check.check_footers(plan.layout, written)
                self._require_no_loss(choice, written)
                self._passed("counts")
            with stage(self._outcome, "transfer"):
                staging.deliver(member, written)
                self._passed("checksums")
            with stage(self._outcome, "publish"):
                assert choice.staged
                if choice.final.by_hive:
                    incoming = publishing.staged_rows(plan, staging.load_id, choice.staged, written)
                    ledger = self._have_hive_write(choice, written, incoming, "read_back")
                    staging.remove_from_the_cluster()
                    return ledger
                publication = publishing.publication_of_files(
                    plan, staging.load_id, choice.final, written, self._verify
                )
                return self._publish(publication, "read_back", *([self._digests] if self._verify else []))

    def _by_jdbc(self, choice: Choice) -> Ledger:
        plan, resources, purpose = self._plan, self._resources, f"text_{self._resources.id[-8:]}"
        spec = TextSpec(plan.request.target.working(purpose), resources.site.hive.jdbc.statement_bytes)
        with resources.stage(self._outcome, "extract"):
            textrows.require_shallow(plan.layout.columns)
            self._publisher.apply([Statement(textrows.create_lines_table(spec.table))])
            written = self._staging.extract(spec, digests=True)
            choice = choose(plan, resources.profile_of(plan), loads.findings_that_matter(plan, written))
            self._require_no_loss(choice, written)
            self._outcome.bytes_copied += sum(chunk.bytes for chunk in written.files)
            self._passed("counts")
        with resources.stage(self._outcome, "publish"):
            definition = plan.layout.definition(choice.final.format, loads.keys_with_column(plan, written))
            location, chunks = resources.systems.hive.describe(spec.table).location, [f.path for f in written.files]
            incoming = publishing.text_rows(plan, purpose, location, definition, chunks)
            return self._have_hive_write(choice, written, incoming)

    def _require_no_loss(self, choice: Choice, written: Written) -> None:
        """The guard again, with the counts that only reading could tell, before any copy is paid for."""
        plan, rows = self._plan, guard.hive_only_rows(self._plan.facts, written)
        self._rows = rows and replace(rows, edits=self._admitted.edits)
        guard.require_no_loss(plan.changes, self._rows, guard.consent_of(plan.facts))
        old = plan.builds_on
        new_key_column = old and loads.keys_with_column(plan, written) != old.keys_with_column
        if new_key_column and choice.final.by_hive and not plan.mode.keeps_old_rows:
            raise NeedsReload(Why.NEEDS_KEY_COLUMN)

    def _have_hive_write(self, choice: Choice, written: Written, incoming: publishing.Incoming, *checks: str) -> Ledger:
        load_id, edits = self._resources.new_load_id(), self._admitted.edits
        rewrite = publishing.Rewrite(self._plan, load_id, choice.final, written, incoming, edits, choice.converts)
        touched = have_hive_write(rewrite, self._publisher)
        ledger = self._publish(rewrite.publication(touched), *checks, self._digests)
        with suppress(Failed):  # the next run drops them
            self._publisher.apply(drop_working_tables(self._plan.request.target, rewrite.working_tables(touched)))
        return ledger

    def _publish(self, publication: Publication, *checks: str) -> Ledger:
        """`checks` are those that it has passed if it is published."""

        def before_switch() -> None:
            self._resources.stop_if_interrupted()
            self._staging.stop_resuming()

        record = evidence.run_record(self._outcome, self._plan.request.options, checks)
        ledger = replace(publication.ledger, current=replace(publication.ledger.current, run=record))
        self._publisher.publish(replace(publication, ledger=ledger), self._plan.facts.hive, self._rows, before_switch)
        self._outcome.checks = dict(record.checks)
        return ledger

    @property
    def _digests(self) -> str:
        return "digests" if self._plan.builds_on is None else "digests_of_new_rows"

    def _passed(self, name: str) -> None:
        self._outcome.checks[name] = time.time()
