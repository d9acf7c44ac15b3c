"""Dates in others' files that are not what they seem: counted in the Julian calendar, or in the wrong unit."""

from __future__ import annotations

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from bq2hive.core.errors import Refused
from bq2hive.core.values.arrays import leaf_arrays
from bq2hive.core.values.hazards import CALENDAR_GAP_DAYS, DAY_MICROS

# Such writers also move a time before 1900 by their zone's local mean time.
_FIRST_SAFE_MICROS = -25_566 * DAY_MICROS
_DAYS_OF_THE_YEARS_1_TO_9999 = range(-719_162, 2_932_897)


def may_be_julian(keys: Mapping[str, bytes], by_java: bool) -> bool:
    """`keys` are those of the file's footer or header. Spark before 3.0 and Hive before 4.0 leave none about it."""
    if any(key.startswith("org.apache.spark.legacy") for key in keys):
        return True
    if proleptic := keys.get("writer.date.proleptic", keys.get("writer.proleptic")):
        return proleptic != b"true"
    if spark := keys.get("org.apache.spark.version"):
        return spark < b"3"
    return by_java


def require_true_times(path: str, rows: pa.RecordBatch, maybe_julian: bool) -> None:
    for name, column in zip(rows.schema.names, rows.columns, strict=True):
        for leaf in leaf_arrays(column):
            is_date = pa.types.is_date32(leaf.type)
            if not (is_date or pa.types.is_timestamp(leaf.type)):
                continue
            ends = pc.min_max(leaf.view(pa.int32() if is_date else pa.int64())).as_py()
            per_micro = 1000 if not is_date and leaf.type.unit == "ns" else 1
            lowest, highest = (ends["min"] or 0) // per_micro, (ends["max"] or 0) // per_micro
            if any(
                end // (1 if is_date else DAY_MICROS) not in _DAYS_OF_THE_YEARS_1_TO_9999 for end in (lowest, highest)
            ):
                cause = f"The column {name} of {path} holds a time outside the years 1 to 9999."
                raise Refused(cause, "Its writer may have named the wrong unit. Write the file again.", "bad_file")
            if maybe_julian and lowest < (CALENDAR_GAP_DAYS.stop if is_date else _FIRST_SAFE_MICROS):
                what = "dates before 1582" if is_date else "times before 1900"
                cause = f"{path} may count in the Julian calendar, and its column {name} holds {what}."
                remedy = "Have Spark 3 or later write it as Parquet, with its rebase modes set to CORRECTED."
                raise Refused(cause, remedy, "bad_file")
