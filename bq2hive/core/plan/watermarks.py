"""Watermarks as plain numbers: an integer itself, a date's days or a timestamp's microseconds since 1970."""

from __future__ import annotations

import re
from datetime import datetime, timedelta

from bq2hive.core.errors import Refused
from bq2hive.core.model.types import INTEGERS, Column
from bq2hive.core.values.hazards import DAY_MICROS, EPOCH, SECOND_MICROS

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_EARLIEST = (datetime.min - EPOCH) // timedelta(microseconds=1)


def lookback(column: Column, wanted: str | None) -> int:
    integer = column.hive_type() in INTEGERS and column.source.type == "INT64"
    if not integer and column.hive_type() not in ("date", "timestamp"):
        cause = f"`watermark` names {column.source.name}, which is {column.hive_type()} in Hive."
        raise Refused(cause, "Name an INT64, DATE, DATETIME or TIMESTAMP column.", "bad_option")
    amount, unit = re.findall(r"(\d+) ?(\w?)", wanted or "0")[0]
    if wanted and integer == bool(unit):
        remedy = "Give a plain number." if integer else "Give it a unit: 3d, 12h, 30m or 10s."
        raise Refused(f"`lookback: {wanted}` does not suit the column {column.source.name}.", remedy, "bad_option")
    return int(amount) if not unit else -(-int(amount) * _SECONDS[unit] * SECOND_MICROS // _micros_per_step(column))


def capped(column: Column, highest: int, snapshot_ms: int) -> int:
    """One row dated 9999-12-31 must not hide every later one."""
    return highest if column.type in INTEGERS else min(highest, snapshot_ms * 1000 // _micros_per_step(column))


def text(column: Column, mark: int) -> str:
    if column.type in INTEGERS:
        return str(max(mark, -(2**63)))
    moment = EPOCH + timedelta(microseconds=max(mark * _micros_per_step(column), _EARLIEST))
    return moment.date().isoformat() if column.source.type == "DATE" else moment.isoformat(" ")


def _micros_per_step(column: Column) -> int:
    return DAY_MICROS if column.type == "date" else 1
