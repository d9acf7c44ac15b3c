"""The one publisher. Whatever happens to the process, `settle` can finish or undo what was begun."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from bq2hive.core import hiveql, switching
from bq2hive.core.errors import Failed, Refused
from bq2hive.core.ledger import Ledger, Load, without_ledger
from bq2hive.core.names import Target
from bq2hive.core.partitions import Values
from bq2hive.steps.catalog import Existing, describe, partitions_of
from bq2hive.steps.check import check_partitions
from bq2hive.systems.hive import Hive
from bq2hive.systems.retries import retried


@dataclass
class Publisher:
    """`still_ours` raises if the lease on the table has been lost. `executed` collects the statements, for people."""

    hive: Hive
    target: Target
    still_ours: Callable[[], None]
    executed: list[str] = field(default_factory=list)

    def run(self, statements: Iterable[str]) -> None:
        for statement in statements:
            self.hive.execute(statement)
            self.executed.append(without_ledger(statement))

    def run_job(self, statement: str) -> None:
        self.hive.execute_job(statement)
        self.executed.append(statement)

    def publish(self, existing: Existing, ledger: Ledger, full: bool, check: Callable[[Target], None]) -> None:
        """Publishes folders that are already in the warehouse, after `check` has passed on a shadow table."""

        def attempt(now: Existing) -> None:
            foreign = now.exists and not now.ledger
            switch = switching.plan_switch(
                self.target, now.ledger, ledger, full, foreign, now.carried, self.listed(now)
            )
            shadow = self.target.working("new")
            self.run(switch.build)
            if switch.build:
                self.check_partitions(shadow, switch.shadow)
                check(shadow)
            self.still_ours()
            self.run(switch.publish)
            if switch.swaps and now.ledger:
                self.retire_old()

        self._repeat_until_published(existing, ledger.current, attempt)

    def swap_in(self, existing: Existing, ledger: Ledger) -> None:
        """Publishes a checked shadow table whose files Hive owns."""
        foreign = existing.exists and not existing.ledger
        self.run([hiveql.set_properties(self.target.working("new"), existing.carried | ledger.to_properties())])
        self.still_ours()
        self.run(switching.swap(self.target, bool(existing.ledger), foreign))
        if existing.ledger:
            self.retire_old()

    def listed(self, existing: Existing) -> Collection[Values]:
        """Asked again, since hours may have passed, and adding a partition that exists would change nothing."""
        return partitions_of(self.hive, self.target, existing.ledger)

    def check_partitions(self, table: Target, load: Load) -> None:
        check_partitions(self.hive, table, load.definition, load.locations)

    def _repeat_until_published(self, existing: Existing, load: Load, attempt: Callable[[Existing], None]) -> None:
        """After a lost connection a statement's fate is unknown, so the next attempt looks at the table afresh."""
        first = True

        def look_and_attempt() -> None:
            nonlocal first
            now, first = existing if first else self.settle(self.hive.tables(self.target.database)), False
            if not (now.ledger and now.ledger.current.id == load.id):
                attempt(now)

        retried(self.hive.tuning, look_and_attempt)

    def tidy_up(self) -> None:
        """Drops this table's working tables. If that fails, the next run does the same."""
        with suppress(Failed, Refused):
            self.still_ours()
            self.settle(self.hive.tables(self.target.database))

    def settle(self, tables: Collection[str]) -> Existing:
        """Finishes an interrupted swap or switch, drops working tables, and says what is published."""
        target, prefix = self.target, self.target.working("").table
        working = {name.removeprefix(prefix) for name in tables if name.startswith(prefix)} - {"before"}
        exists = target.table in tables
        if "old" in working:
            if not exists:
                # The old table steps aside only after the shadow has passed its checks.
                successor = "new" if "new" in working else "old"
                self.run([hiveql.rename_table(target.working(successor), target)])
                working, exists = working - {successor}, True
            if "old" in working:
                self.retire_old()
        self.drop_working(working - {"old"})
        existing = describe(self.hive, target, target) if exists else Existing()
        ledger = existing.ledger
        if not (ledger and ledger.pending):
            return existing
        finished = replace(ledger, current=ledger.pending, previous=ledger.current, pending=None)
        self.run(switching.switch_in_place(target, ledger.current, finished, existing.partitions))
        return describe(self.hive, target, target)

    def drop_working(self, names: Collection[str]) -> None:
        # A table that is laid over another's files has the longer name, and goes first.
        self.run(hiveql.drop_table(self.target.working(name)) for name in sorted(names, reverse=True))

    def retire_old(self) -> None:
        old = self.target.working("old")
        self.carry_grants(old)
        self.run([hiveql.drop_table(old)])

    def carry_grants(self, old: Target) -> None:
        """Grants in the metastore follow a table through a rename. Ranger's follow the name, and need nothing."""
        if grants := self.hive.grants(old):
            self.run(hiveql.grant(self.target, *grant) for grant in sorted(grants - self.hive.grants(self.target)))
