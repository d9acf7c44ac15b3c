"""Dataclasses to JSON and back, with their types checked."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

Record = TypeVar("Record")
_adapter: Callable[[Any], TypeAdapter] = cache(TypeAdapter)


def to_json(record: Any, exclude_defaults: bool = False) -> bytes:
    return _adapter(type(record)).dump_json(record, exclude_defaults=exclude_defaults)


def from_json(kind: type[Record], text: str | bytes) -> Record:
    record: Record = _adapter(kind).validate_json(text)
    return record
