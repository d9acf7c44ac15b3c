"""One table's way from its plan to Hive. Start here to follow the whole flow."""

from __future__ import annotations

import time
from dataclasses import dataclass

from bq2hive.core import hiveql, loads, textrows
from bq2hive.core.choice import Choice, NeedsReload, choose
from bq2hive.core.errors import Refused
from bq2hive.core.ledger import Load, new_id
from bq2hive.core.names import Target
from bq2hive.core.outcome import Outcome
from bq2hive.core.planning import gone_from_source
from bq2hive.core.records import Written
from bq2hive.core.units import WHOLE
from bq2hive.runner.session import Session
from bq2hive.runner.staging import Staging
from bq2hive.steps import check, preflight
from bq2hive.steps.plan import Planned
from bq2hive.steps.rewrite import Rewriter, staged_rows
from bq2hive.steps.textsink import TextSpec


@dataclass
class Migration:
    session: Session
    planned: Planned
    outcome: Outcome
    staging: Staging
    verify: bool = False

    def __post_init__(self) -> None:
        self.plan, self.hive = self.planned.plan, self.session.systems.hive
        self.publisher = self.session.publisher(self.plan.job.target)
        self.outcome.ddl = self.publisher.executed

    def run(self) -> Load:
        try:
            with self.session.stage(self.outcome, "prepare"):
                choice = self._prepare()
            load = self._by_jdbc(choice) if self.plan.route == "jdbc" else self._by_files(choice)
        except Exception:
            self.publisher.tidy_up()
            raise
        if load.written_by_hive:
            self.publisher.tidy_up()
        return load

    def _prepare(self) -> Choice:
        """Everything that can refuse the table before its data is paid for."""
        plan, systems, profile_of = self.plan, self.session.systems, self.session.profile_of(self.plan)
        preflight.require_types_fit(self.hive, plan)
        if plan.job.options.mode == "merge":
            preflight.require_unique_keys(systems.bigquery, plan)
        choice = choose(plan, profile_of, {})
        if self.staging.large and plan.snapshot_ms:
            found = preflight.search_hazards(systems.bigquery, plan, choice, self.session.profiles.server[1])
            choice = choose(plan, profile_of, found)
        return choice

    def _by_files(self, choice: Choice) -> Load:
        plan = self.plan
        with self.staging.in_wave(choice, self.verify) as berth:
            with self.session.stage(self.outcome, "extract"):
                choice, written = self.staging.write_files(berth, choice, self.verify)
                check.check_footers(plan.layout, written)
                self._require_safe_to_replace(choice, written)
                self._passed("counts")
            with self.session.stage(self.outcome, "transfer"):
                self.staging.deliver(berth, written)
                self._passed("checksums")
            with self.session.stage(self.outcome, "publish"):
                if not choice.final.by_hive:
                    return self._publish_files(choice, written)
                assert choice.staged
                staged, statements, incoming = staged_rows(plan, self.staging.load_id, choice.staged, written)
                self.publisher.run(statements)
                self._read_back(plan.job.target.working("in"), staged, written)
                load = self._have_hive_write(choice, written, incoming)
                self.session.waves.remove_later(f"{plan.root}/loads/{self.staging.load_id}")
                return load

    def _publish_files(self, choice: Choice, written: Written) -> Load:
        plan, load = self.plan, loads.load_of_files(self.plan, self.staging.load_id, choice.final, written)

        def check_shadow(shadow: Target) -> None:
            self._read_back(shadow, load, written)
            if self.verify:
                self._require_same_digests(shadow, load, written)

        self.publisher.publish(self.planned.existing, loads.next_ledger(plan, load), plan.full, check_shadow)
        return load

    def _by_jdbc(self, choice: Choice) -> Load:
        plan, site = self.plan, self.session.site
        spec = TextSpec(plan.job.target.working(f"text_{self.session.id[-8:]}"), site.hive.jdbc.statement_bytes)
        with self.session.stage(self.outcome, "extract"):
            textrows.require_shallow(plan.layout.columns)
            self.publisher.run([textrows.create_lines_table(spec.table)])
            written = self.staging.extract(spec, digests=True)
            choice = choose(plan, self.session.profile_of(plan), loads.findings_that_matter(plan, written))
            self._require_safe_to_replace(choice, written)
            self.outcome.bytes_copied += sum(chunk.bytes for chunk in written.files)
            self._passed("counts")
        with self.session.stage(self.outcome, "publish"):
            definition = plan.layout.definition(choice.final.format, loads.kept_keys(plan, written))
            location = self.hive.table_location(spec.table)
            statements, incoming = spec.typed_rows(location, plan.layout.columns, definition, written.files)
            self.publisher.run(statements)
            return self._have_hive_write(choice, written, incoming)

    def _have_hive_write(self, choice: Choice, written: Written, incoming: str) -> Load:
        rewriter = Rewriter(self.plan, self.planned.existing, self.publisher, choice.final, written)
        load = rewriter.publish(incoming, new_id())
        self._passed("digests" if self.plan.builds_on is None else "digests_of_new_rows")
        return load

    def _require_safe_to_replace(self, choice: Choice, written: Written) -> None:
        """Two things that only the rows can tell."""
        plan, old, options = self.plan, self.plan.published, self.plan.job.options
        if not old or options.mode != "overwrite":
            return
        uncounted = any(unit.rows is None for unit in plan.units.values())
        if plan.full and old.rows and not written.rows and uncounted and options.missing != "drop":
            raise gone_from_source([WHOLE], old.rows)
        if plan.builds_on and choice.final.by_hive and loads.kept_keys(plan, written) != old.kept_keys:
            raise NeedsReload("a partition key holds a new kind of value", reason="unsupported_value")

    def _read_back(self, table: Target, load: Load, written: Written) -> None:
        check.read_back(self.hive, table, load.definition, written.samples)
        self._passed("read_back")

    def _require_same_digests(self, shadow: Target, load: Load, written: Written) -> None:
        fresh = {partition.values for partition in load.partitions if f"/{self.staging.load_id}" in partition.location}
        rows = hiveql.table_name(shadow)
        if self.plan.builds_on:
            rows += f" WHERE {hiveql.in_partitions(load.definition.keys, fresh)}"
        found = check.hive_digests(self.hive, rows, load.definition.key_names, self.plan.layout.columns)
        if check.differing(written.digests, found):
            remedy = "Try the other `format`, or keep unusual columns as text with `types`."
            raise Refused("The digests of the rows in Hive are not those of the source's.", remedy, "digest_mismatch")
        self._passed("digests" if self.plan.builds_on is None else "digests_of_new_rows")

    def _passed(self, name: str) -> None:
        self.outcome.checks[name] = time.time()
