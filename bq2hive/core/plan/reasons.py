"""Why a plan does what it does. `explain.py` has the words."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Why(Enum):
    NEW = auto()
    FORCED = auto()

    # The manifest or the site asks for other files.
    WHERE_CHANGED = auto()
    FORMAT_CHANGED = auto()
    KEYS_CHANGED = auto()
    COLUMNS_CHANGED = auto()
    MASKS_CHANGED = auto()
    MASK_KEY_CHANGED = auto()
    BUCKETS_CHANGED = auto()
    TABLE_TYPE_CHANGED = auto()
    MODE_CHANGED = auto()
    ROOT_CHANGED = auto()
    NOW_MISREAD = auto()

    # The source's shape has changed.
    WIDENED = auto()
    ADDITION_MISREAD = auto()
    REPARTITIONED = auto()
    RENAMED = auto()
    ROWS_WITHOUT_A_DAY = auto()

    # Only the rows could tell.
    NEEDS_OTHER_ENCODING = auto()
    NEEDS_KEY_COLUMN = auto()

    # Rows have changed.
    SOURCE_CHANGED = auto()
    SOURCE_CHANGED_UNALIGNED = auto()
    MAY_HAVE_CHANGED = auto()
    WATERMARK_CHANGED = auto()
    UNITS_CHANGED = auto()
    NEW_FILES = auto()
    UNITS_DROPPED = auto()
    UNITS_RETAINED = auto()
    MISSING_IN_HIVE = auto()
    DROPPED_IN_HIVE = auto()
    LEFT_DROPPED = auto()

    DEFINITION_CHANGED = auto()
    PURGE_DUE = auto()
    STATISTICS_DUE = auto()
    AFTER_PUBLISH_DUE = auto()


@dataclass(frozen=True)
class Reason:
    """`about` holds what the reason concerns: columns, units, or a setting's earlier value."""

    why: Why
    about: tuple[str, ...] = ()
