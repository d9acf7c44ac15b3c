"""Queries the sandbox's Hive as an analyst would: in a plain session, with every setting at its default."""

from __future__ import annotations

import base64
import re
from contextlib import closing, suppress
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import load_yaml
from bq2hive.core.errors import Failed
from bq2hive.sandbox import processes
from bq2hive.sandbox.production import ADMINISTRATOR
from bq2hive.systems.hive_sessions import Rows, StatementError
from bq2hive.systems.hive_thrift import ThriftSession, direct_socket

_HAS_ROWS = re.compile(r"(?is)\s*(--[^\n]*\n\s*)*(\(|select|with|from|show|desc|explain|set\b[^=]*$)")


def query(root: Path, *statements: str, user: str | None = None) -> Rows:
    """Returns the rows of the last statement."""
    return query_each(root, *statements, user=user)[-1]


def query_each(root: Path, *statements: str, user: str | None = None) -> list[Rows]:
    """Without a `user`, as one who may do everything."""
    settings = load_yaml(root / "site.yaml", Site).hive
    is_administrator = bool(settings.user) and user in (None, ADMINISTRATOR)
    settings = settings.model_copy(update={"user": ADMINISTRATOR if is_administrator else user})
    processes.require_up(root)
    results = []
    with closing(ThriftSession(settings, direct_socket)) as session:
        if is_administrator:
            with suppress(StatementError):  # only SQL standard authorisation has the role
                session.run("SET ROLE admin", False, False)
        for statement in statements:
            try:
                results.append(
                    session.run(statement.strip().removesuffix(";"), bool(_HAS_ROWS.match(statement)), False)
                )
            except StatementError as error:
                raise Failed(str(error).partition("\n\tat ")[0][:2000], reason="hive_rejected") from None
    return results


def as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Decimal):
        return f"{value:f}"
    return value.isoformat(" ") if isinstance(value, datetime) else value
