"""What a table's successor must be given, and what it must not keep, to be open to just the same people."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from bq2hive.core.errors import Failed
from bq2hive.core.model.rights import Authoriser
from bq2hive.core.plan.operations import CarryGrants, Statement
from bq2hive.core.sql import hiveql
from bq2hive.systems.hive import Hive


def carry_grants(tables: CarryGrants, hive: Hive, execute: Callable[[Statement], None]) -> Iterator[str]:
    """Yields a note for each that Hive would not have. The table is published by now, so none may stop the swap."""
    if hive.authoriser is Authoriser.RANGER:
        return  # its policies follow the name, it lists a denial as a grant, and a GRANT would write a lasting policy
    old = hive.grants(tables.old)
    if not old and hive.authoriser is Authoriser.NONE:
        return
    new = hive.grants(tables.new)
    # A site may grant every new table to everyone, and have revoked that on this one.
    extra = sorted(grant for grant in new - old if (grant.kind, grant.holder) != ("USER", hive.user))
    steps = [(hiveql.revoke(tables.new, grant), f"The reload added the grant {grant}.") for grant in extra]
    steps += [(hiveql.grant(tables.new, grant), f"The reload lost the grant {grant}.") for grant in sorted(old - new)]
    for sql, unless_done in steps:
        try:
            execute(Statement(sql))
        except Failed as error:
            if error.reason not in ("hive_rejected", "permission_denied"):
                raise
            yield f"{unless_done} Have an administrator run: {sql}"
