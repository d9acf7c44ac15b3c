"""The demo's tables: a dozen that between them have every type, and each kind of partitioning and of table."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from bq2hive.sandbox.loading import Rows, load_table, parse_fields

MANIFEST = """\
tables:
  - shop.*
  - web.*
  - {source: shop.products, format: orc}
  - {source: shop.payments, exclude: [card_number]}
  - {source: shop.scratch_*, skip: true}
"""
QUERIES = (
    "SELECT id, amount, huge, opened, updated_at, note FROM shop.hard_values ORDER BY id",
    "SELECT created_at_day, count(*), sum(total) FROM shop.orders GROUP BY created_at_day ORDER BY 1 LIMIT 3",
    "SELECT shard_date, count(*) FROM web.events LATERAL VIEW explode(params) p AS param "
    "GROUP BY shard_date ORDER BY 1",
)
_HARD_VALUES = [
    {
        "id": 1,
        "amount": "12345678901234567890.123456789",
        "huge": "1e-38",
        "opened": "0001-01-01",
        "updated_at": "9999-12-31 23:59:59.999999",
        "note": "it's 50% ${env:HOME}",
    },
    {
        "id": 2,
        "amount": "-0.5",
        "huge": "1e38",
        "opened": "2024-02-29",
        "updated_at": "1960-01-01 00:00:00.25",
        "note": "東京",
    },
]
_EVENT = "name STRING, happened TIMESTAMP, params ARRAY<STRUCT<key STRING, value STRUCT<text STRING, number INT64>>>"
_BY_DAY = {"type": "DAY", "field": "created_at"}
_TABLES: dict[str, tuple[str, Rows, dict[str, Any]]] = {
    "shop.customers": (
        "id INT64, name STRING, active BOOL, born DATE, address STRUCT<city STRING, zipCode STRING>",
        2000,
        {},
    ),
    "shop.orders": (
        "id INT64, created_at TIMESTAMP, total NUMERIC(12, 2), tags ARRAY<STRING>",
        50_000,
        {"timePartitioning": _BY_DAY},
    ),
    "shop.products": ("sku STRING, weight FLOAT64, photo BYTES, attributes JSON", 500, {}),
    "shop.payments": ("id INT64, card_number STRING, paid DATETIME, amount NUMERIC", 8000, {}),
    "shop.stock": (
        "store INT64, sku STRING, units INT64",
        3000,
        {"rangePartitioning": {"field": "store", "range": {"start": "0", "end": "100", "interval": "10"}}},
    ),
    "shop.stores": ("id INT64, place GEOGRAPHY, opens TIME, lease RANGE<DATE>, notice INTERVAL", 40, {}),
    "shop.hard_values": (
        "id INT64, amount NUMERIC, huge BIGNUMERIC, opened DATE, updated_at TIMESTAMP, note STRING",
        _HARD_VALUES,
        {},
    ),
    "shop.returns": ("id INT64, reason STRING", 0, {}),
    "shop.survey-2024": ("`Respondent ID` INT64, `größe` FLOAT64, `timestamp` TIMESTAMP", 300, {}),
    "shop.active_customers": (
        "id INT64, name STRING",
        0,
        {"type": "VIEW", "view": {"query": "SELECT id, name FROM shop.customers WHERE active"}},
    ),
    "shop.scratch_1": ("id INT64", 1, {}),
    "web.requests": ("path STRING, status INT64", 20_000, {"timePartitioning": {"type": "MONTH"}}),
    "web.events_20240101": (_EVENT, 4000, {}),
    "web.events_20240102": (f"{_EVENT}, consent BOOL", 4000, {}),
}


def load_samples(root: Path) -> Path:
    """Returns the manifest that moves them."""
    for source, (columns, rows, more) in _TABLES.items():
        load_table(root, source, {"schema": {"fields": parse_fields(columns)}} | more, rows)
    (root / "manifest.yaml").write_text(MANIFEST)
    return root / "manifest.yaml"
