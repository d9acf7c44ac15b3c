"""What a plan will cost: bytes, hours and Google's bill. All are estimates, from uncompressed sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bq2hive.core.config.site import GIB, Prices, Site
from bq2hive.core.stored.outcome import Outcome

_TIB = 1024 * GIB
LEAST_BILLED = 10 << 20
"""For each table of a query."""
_USUAL_COMPRESSION = 5


def estimate(outcome: Outcome, site: Site, route: str) -> dict[str, float]:
    prices, size = site.prices, outcome.bytes_to_read
    # A reader outside Google pays to get the rows out, and the cluster pays again to fetch the files from the bucket.
    crossings = 2 if route == "files" and site.needs_bucket and not prices.reader_in_google else 1
    cost = {
        "read_api_usd": size / _TIB * prices.read_per_tib,
        "query_usd": outcome.query_bytes / _TIB * prices.query_per_tib,
        "egress_usd": size * crossings / GIB * prices.egress_per_gib,
        "egress_bytes": size * crossings,
    }
    return cost | ({"hours": size / site.bandwidth / 3600} if site.bandwidth else {})


def totals(outcomes: Sequence[Outcome], site: Site, space_left: int | None) -> dict[str, Any]:
    moving = [outcome for outcome in outcomes if outcome.status == "planned"]
    size = sum(outcome.bytes_to_read for outcome in moving)
    kinds = dict.fromkeys(key for outcome in moving for key in outcome.cost)
    summed = {key: sum(outcome.cost.get(key, 0) for outcome in moving) for key in kinds}
    return summed | {
        "tables_to_move": len(moving),
        "rows_to_read": sum(outcome.rows_read or 0 for outcome in moving),
        "some_rows_uncounted": any(outcome.rows_read is None and outcome.kind == "table" for outcome in moving),
        "bytes_to_read": size,
        "google_usd": sum(value for key, value in summed.items() if key.endswith("_usd")),
        "cost_unknown": [outcome.source for outcome in moving if outcome.cost_unknown],
        "bytes_staged": size if site.needs_bucket and site.route == "files" else 0,
        "egress_counted_twice": summed.get("egress_bytes", 0) > size,
        "hdfs_bytes_needed": size * site.prices.hdfs_replication,
        "hdfs_bytes_left": space_left,
    }


def query_is_cheaper(size: int, prices: Prices) -> bool:
    """Whether a query over so many bytes costs less than downloading them."""
    egress = 0 if prices.reader_in_google else size / _USUAL_COMPRESSION / GIB * prices.egress_per_gib
    return max(size, LEAST_BILLED) / _TIB * prices.query_per_tib < size / _TIB * prices.read_per_tib + egress
