"""The permissions that bq2hive uses in Google Cloud, and the commands that grant each."""

from __future__ import annotations

import re
import shlex
from typing import NamedTuple

_CUSTOM_ROLE = "bq2hivePolicyLister"
# No predefined role short of an owner's or an administrator's holds this one.
LIST_ROW_POLICIES = "bigquery.rowAccessPolicies.list"
_ROLES = (
    (
        r"bigquery\.(tables\.(list|get|getData)|datasets\.get|routines\.(get|list)|models\.list)",
        "roles/bigquery.dataViewer",
    ),
    (r"bigquery\.tables\.(create|updateData|delete)", "roles/bigquery.dataEditor"),
    (r"bigquery\.jobs\.create", "roles/bigquery.jobUser"),
    (r"bigquery\.readsessions\.\w+", "roles/bigquery.readSessionUser"),
    (r"storage\.objects\.\w+", "roles/storage.objectAdmin"),
    (r"serviceusage\.services\.use", "roles/serviceusage.serviceUsageConsumer"),
)
_NAMED = re.compile(r"\b(?:bigquery|storage|serviceusage)\.(?!googleapis|cloud)[a-zA-Z]+\.[a-zA-Z]+\b")
_OF_THE_BILLING_PROJECT = ("bigquery.jobs.", "bigquery.readsessions.", "serviceusage.")


class Need(NamedTuple):
    """What a call needs: a permission on a project or on a gs:// bucket. Jobs and reads are the billing project's."""

    permission: str
    resource: str
    billing_project: str = ""

    def remedy(self, message: str) -> str:
        """A call needs several permissions, so the one in Google's message comes first."""
        permission = named[0] if (named := _NAMED.search(message)) else self.permission
        billed = permission.startswith(_OF_THE_BILLING_PROJECT) and self.billing_project
        commands = _granting(permission, billed or self.resource)
        if not commands:
            return f"The login needs {permission}."
        lines = "".join(f"\n  {shlex.join(command)}" for command in commands)
        if permission.startswith(("bigquery.tables.", "bigquery.rowAccessPolicies.")):
            lines += "\nTo grant no more than is needed, give that role on the dataset alone."
        member = "With MEMBER as user:ADDRESS or serviceAccount:ADDRESS"
        return f"The login needs {permission}. {member}, grant it by:{lines}"


def _granting(permission: str, resource: str) -> list[list[str]]:
    kind = ["storage", "buckets"] if resource.startswith("gs://") else ["projects"]
    bind = ["gcloud", *kind, "add-iam-policy-binding", resource, "--member=MEMBER"]
    if permission == LIST_ROW_POLICIES:
        create = ["gcloud", "iam", "roles", "create", _CUSTOM_ROLE, f"--project={resource}"]
        return [[*create, f"--permissions={permission}"], [*bind, f"--role=projects/{resource}/roles/{_CUSTOM_ROLE}"]]
    return [[*bind, f"--role={role}"] for pattern, role in _ROLES if re.fullmatch(pattern, permission)]
