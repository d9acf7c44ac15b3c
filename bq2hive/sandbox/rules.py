"""Google's rules as the stand-ins enforce them. A sandbox's `google.json` changes them while it runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError, with_config

from bq2hive.core.model.schema import TableName
from bq2hive.sandbox.webserver import ApiError

FILE = "google.json"
TEMP_DATASET = "bq2hive_temp"
RESULTS_DATASET = "_query_results"
_VIEWER = (
    "datasets.get",
    "tables.list",
    "tables.get",
    "tables.getData",
    "routines.list",
    "routines.get",
    "models.list",
)
# Those of each role's permissions that the stand-ins ask for. The login has the roles of docs/security.md.
ROLES = {
    "roles/bigquery.dataViewer": [f"bigquery.{name}" for name in _VIEWER],
    "roles/bigquery.dataEditor": [f"bigquery.tables.{name}" for name in ("create", "updateData", "delete")],
    "roles/bigquery.jobUser": ["bigquery.jobs.create"],
    "roles/bigquery.readSessionUser": ["bigquery.readsessions.create", "bigquery.readsessions.getData"],
    "roles/storage.objectAdmin": [f"storage.objects.{name}" for name in ("create", "get", "list", "delete")],
    "bq2hivePolicyLister": ["bigquery.rowAccessPolicies.list"],
}


@with_config(extra="forbid")
@dataclass(frozen=True)
class Rules:
    """`without` and `also` hold permissions, each by itself or as `PERMISSION on DATASET`.

    `datasets` may give a dataset `linked` and `maxTimeTravelHours`. `broken` names assumptions of the canary.
    """

    without: list[str] = field(default_factory=list)
    also: list[str] = field(default_factory=list)
    time_zone: str = "UTC"
    datasets: dict[str, dict[str, Any]] = field(default_factory=dict)
    open_streams: int = 400
    anonymous_result_bytes: int = 10 * 10**9
    requester_pays: bool = False
    customer_managed_key: bool = False
    broken: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        """A mistyped permission would make a rehearsal pass."""
        held = {permission for permissions in ROLES.values() for permission in permissions}
        if unknown := [one for one in self.without if one.partition(" on ")[0] not in held]:
            raise ValueError(f"`without` has {unknown[0]}, which the login does not hold")

    @classmethod
    def of(cls, root: Path) -> Rules:
        try:
            return _FORM.validate_json((root / FILE).read_text("utf-8-sig"))
        except FileNotFoundError:
            return cls()
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            words = first["msg"].replace("Unexpected keyword argument", "is not a key").removeprefix("Value error, ")
            raise ApiError(400, f"The stand-in cannot use its {FILE}: {where} {words}") from None

    def holds(self, permission: str, dataset: str = "") -> bool:
        spellings = {permission, f"{permission} on {dataset}"}
        by_role = any(permission in held for held in ROLES.values())
        return spellings.isdisjoint(self.without) and (by_role or not spellings.isdisjoint(self.also))

    def require_on_table(self, permission: str, name: TableName) -> None:
        # Any dataset may serve as the temp dataset, but the login changes no table that is not bq2hive's own.
        theirs = permission in ROLES["roles/bigquery.dataEditor"] and not name.table.startswith("bq2hive_")
        if not name.dataset.startswith(RESULTS_DATASET) and (theirs or not self.holds(permission, name.dataset)):
            raise _denied(permission, "table", f"{name.project}:{name.dataset}.{name.table}")

    def require_on_dataset(self, permission: str, project: str, dataset: str) -> None:
        if not self.holds(permission, dataset):
            raise _denied(permission, "dataset", f"{project}:{dataset}")

    def require_jobs(self, project: str) -> None:
        if not self.holds("bigquery.jobs.create"):
            lacking = f"User does not have bigquery.jobs.create permission in project {project}."
            raise ApiError(403, f"Access Denied: Project {project}: {lacking}")

    def require_reading(self, permission: str, parent: str) -> None:
        if not self.holds(permission):
            raise ApiError(403, f"request failed: the user does not have '{permission}' permission for '{parent}'")

    def require_on_objects(self, verb: str) -> None:
        if not self.holds(permission := f"storage.objects.{verb}"):
            raise ApiError(
                403,
                f"Caller does not have {permission} access to the Google Cloud Storage object. "
                f"Permission '{permission}' denied on resource (or it may not exist).",
                "forbidden",
            )


_FORM = TypeAdapter(Rules)


def _denied(permission: str, kind: str, name: str) -> ApiError:
    denied = f"Permission {permission} denied on {kind} {name} (or it may not exist)."
    return ApiError(403, f"Access Denied: {kind.title()} {name}: {denied}")
