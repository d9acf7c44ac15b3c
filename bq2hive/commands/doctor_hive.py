"""What `doctor` tries in Hive for a manifest: the questions that a run asks before it reads, for all tables at once."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

from bq2hive.commands.resources import CommandResources
from bq2hive.commands.rights import Need, denials
from bq2hive.commands.viewing import Views
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.errors import Bq2HiveError, Failed
from bq2hive.core.model.names import Target
from bq2hive.core.model.rights import Authoriser
from bq2hive.core.plan.records import TablePlan, TableRequest, hive_always_writes
from bq2hive.core.sizes import a_few, counted
from bq2hive.steps.survey import preflight


class HiveLinks:
    """`database` is for the test tables. It leases none of the manifest's tables, so a run may go on meanwhile."""

    def __init__(self, resources: CommandResources, database: str | None, manifest: Manifest | None) -> None:
        self._resources, self._hive, self._manifest, self._database = (
            resources,
            resources.systems.hive,
            manifest,
            database,
        )

    @cached_property
    def scratch(self) -> Target:
        return self._resources.scratch(self._own_marker)

    def server(self) -> str:
        version, zone, _ = self._resources.profiles.server
        if errors := self._not_leased.get(self._own_marker):
            database = self._own_marker.database
            targets = [request.target for request in self._guarded if request.target.database == database]
            raise self._resources.with_advice(errors, targets or [Target(database, "TABLE")], all_tried=False)
        return f"version {version}, time zone {zone or 'unknown'}; may create tables in {self.scratch.database}"

    def rights(self) -> str:
        if not (self._guarded and self._manifest):
            return f"nothing to try, with {self._hive.authoriser.value}"
        resources, closed = self._resources, {marker.database: found for marker, found in self._not_leased.items()}
        open_to_us = [request for request in self._guarded if request.target.database not in closed]
        tables, views = Views(resources, self._manifest).split(open_to_us)
        needs = [Need(one, hive_always_writes(one, resources.site)) for one in tables]
        denied = denials(resources, needs + [Need(one, hive_writes=False, as_a_view=True) for one in views])
        denied |= {one.target: closed[one.target.database] for one in self._guarded if one.target.database in closed}
        troubles = []
        for database in sorted({target.database for target in denied}):
            targets = [target for target in denied if target.database == database]
            errors = [error for target in targets for error in denied[target]]
            troubles.append(resources.with_advice(errors, targets, all_tried=database not in closed))
        if troubles:
            raise Failed("\n".join(dict.fromkeys(map(str, troubles))), reason=troubles[0].reason)
        return f"{self._hive.authoriser.value} lets {self._hive.user} load {counted(len(self._guarded), 'table')}"

    def settings(self) -> str:
        systems, troubles = self._resources.systems, defaultdict(list)
        doubtful = self._guarded or [one for one in self._requests if one.options.table_type != "external"]
        for plan in self._resources.planner(None).plan_all(doubtful) if doubtful else ():
            try:
                if isinstance(plan, TablePlan) and plan.changes:
                    preflight.require_settings(self._hive, lambda: systems.bigquery, plan)
                    preflight.require_true_rows(self._hive, plan)
            except Bq2HiveError as error:
                assert isinstance(plan, TablePlan)
                troubles[str(error), error.reason].append(str(plan.request.target))
        if troubles:
            lines = (f"{a_few(tables)}: {words}" for (words, _), tables in troubles.items())
            raise Failed("\n".join(lines), reason=next(iter(troubles))[1])
        return "none stands in the way of these tables"

    @cached_property
    def _requests(self) -> list[TableRequest]:
        return self._resources.select(self._manifest, ()).requests if self._manifest else []

    @cached_property
    def _guarded(self) -> list[TableRequest]:
        return [] if self._hive.authoriser is Authoriser.NONE else self._requests

    @cached_property
    def _own_marker(self) -> Target:
        """Under an authoriser, the user may have no rights outside the manifest's databases."""
        database = self._database or next((request.target.database for request in self._guarded), "default")
        return Target(database, self._resources.lease.name)

    @cached_property
    def _not_leased(self) -> dict[Target, list[Bq2HiveError]]:
        markers = {Target(request.target.database, self._resources.lease.name) for request in self._guarded}
        return self._resources.try_to_lease({self._own_marker, *markers})
