"""Who is who in a production sandbox, and what each may do: bq2hive's users hold what docs/security.md lists."""

from __future__ import annotations

import json
from pathlib import Path

from bq2hive.sandbox import toolchain
from bq2hive.sandbox.hadoop import WAREHOUSE

SSH_USER, SERVICE_USER, HIVE_LOGIN, ANALYST, ADMINISTRATOR = "etl", "hive", "bq2hive", "analyst", "admin"
_TABLE_RIGHTS = ["create", "select", "update", "alter", "drop"]
POLICIES = [
    {"users": [HIVE_LOGIN], "on": "*", "allow": ["create", "alter", "drop"]},
    {"users": [HIVE_LOGIN], "on": "*.*", "allow": _TABLE_RIGHTS},
    {"users": [HIVE_LOGIN], "on": "*.bq2hive_run_*", "allow": ["create", "select", "alter", "drop"]},
    {"users": [HIVE_LOGIN], "on": "bq2hive_*.*", "allow": _TABLE_RIGHTS},
    {"users": [HIVE_LOGIN], "on": WAREHOUSE, "allow": ["all"]},
    {"users": [ANALYST], "on": "*.*", "allow": ["select"]},
    {"users": [ANALYST], "on": "bq2hive_*.*", "deny": ["all"]},
    {"users": [ADMINISTRATOR], "on": "*.*", "allow": ["all"]},
    {"users": [ADMINISTRATOR], "on": "/", "allow": ["all"]},
]
HDFS_SETTINGS = {
    f"hadoop.proxyuser.{SERVICE_USER}.hosts": "*",
    f"hadoop.proxyuser.{SERVICE_USER}.groups": "*",
    # None of them is a user of this machine, which Hadoop would ask for their groups.
    "hadoop.user.group.static.mapping.overrides": "".join(
        f"{user}={user};" for user in (SSH_USER, SERVICE_USER, HIVE_LOGIN, ANALYST, ADMINISTRATOR)
    ),
}
HIVE_SETTINGS = {
    "hive.security.authorization.enabled": "true",
    "hive.security.authorization.manager": "RangerStandIn",
    "hive.security.authenticator.manager": "org.apache.hadoop.hive.ql.security.SessionStateUserAuthenticator",
    "hive.users.in.admin.role": ADMINISTRATOR,
}


def write_policies(root: Path) -> None:
    lines = ",\n".join(f"  {json.dumps(policy)}" for policy in POLICIES)
    (root / "policies.json").write_text(f"[\n{lines}\n]\n")


def make_folders(root: Path) -> None:
    """As HDFS's superuser, which is whoever started the sandbox."""
    shared = ",".join(f"{scope}user:{user}:rwx" for scope in ("", "default:") for user in (SSH_USER, SERVICE_USER))
    for arguments in (
        ["-mkdir", "-p", "/tmp", f"/user/{SSH_USER}", f"/user/{SERVICE_USER}/warehouse", WAREHOUSE],
        ["-chmod", "1777", "/tmp"],
        ["-chown", SSH_USER, f"/user/{SSH_USER}"],
        ["-chown", "-R", SERVICE_USER, f"/user/{SERVICE_USER}"],
        ["-chmod", "700", WAREHOUSE, f"/user/{SERVICE_USER}/warehouse"],
        ["-setfacl", "-m", shared, WAREHOUSE],
    ):
        toolchain.call([root / "bin" / "hadoop", "fs", *arguments])
