"""The tables that the benchmarks move. Their rows are made up from fixed seeds."""

from __future__ import annotations

import random
from pathlib import Path

from bq2hive.sandbox.loading import load_table, parse_fields

FLAT = (
    "id INT64, account INT64, kind STRING, name STRING, note STRING, price FLOAT64, total NUMERIC(18, 2), "
    "ok BOOL, d DATE, ts TIMESTAMP"
)
FLAT_ROWS_PER_GB = 12_000_000
_PARAMS = "ARRAY<STRUCT<key STRING, value STRUCT<string_value STRING, int_value INT64, double_value FLOAT64>>>"
_GA4 = (
    f"event_date STRING, event_timestamp INT64, event_name STRING, event_params {_PARAMS}, user_pseudo_id STRING, "
    f"user_properties {_PARAMS}, device STRUCT<category STRING, language STRING, web_info STRUCT<browser STRING, "
    "version STRING>>, geo STRUCT<country STRING, region STRING, city STRING>, "
    "items ARRAY<STRUCT<item_id STRING, item_name STRING, price FLOAT64, quantity INT64>>"
)
_KINDS = ("INT64", "INT64", "STRING", "STRING", "FLOAT64", "NUMERIC", "BOOL", "DATE", "TIMESTAMP", "ARRAY<STRING>")


def table(root: Path, source: str, columns: str, rows: int, days: int = 0) -> None:
    by_day = {"timePartitioning": {"type": "DAY", "field": "d"}, "sandbox": {"partitions_to_fill": days}}
    load_table(root, source, {"schema": {"fields": parse_fields(columns)}} | (by_day if days else {}), rows)


def load(root: Path, workload: str, scale: float) -> list[str]:
    """Loads the dataset of this name and returns its tables."""
    if workload == "many":
        chance, names = random.Random(1), [f"t{number}" for number in range(int(200 * scale))]
        for name in names:
            columns = ", ".join(f"c{n} {chance.choice(_KINDS)}" for n in range(chance.randint(3, 20)))
            table(root, f"many.{name}", columns, chance.choice([100, 1000, 5000, 20_000]))
        return names
    columns, rows, days = {
        "large": (FLAT, 2.1 * FLAT_ROWS_PER_GB, 0),
        "nested": (_GA4, 1_000_000, 0),
        "partitioned": (FLAT, 3_650_000, 365),
    }[workload]
    table(root, f"{workload}.t", columns, int(rows * scale), days)
    return ["t"]
