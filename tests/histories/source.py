"""The table in BigQuery and its manifest entry, and what can happen to them."""

from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

DAYS = ("2024-01-01", "2024-01-02", "2024-01-03", "2024-02-01")


class Row(NamedTuple):
    """`ver` is never used twice, so two equal rows are one row that was doubled."""

    id: int
    ver: int
    d: str


@dataclass
class Source:
    """`kind` is `column`, `ingestion` or `shards`. The rows in `buffered` are in the streaming buffer."""

    kind: str
    period: str = "DAY"
    rows: list = field(default_factory=list)
    buffered: set = field(default_factory=set)
    empty_shards: set = field(default_factory=set)
    columns: dict = field(default_factory=lambda: {"v": "INT64", "x": "INT64", "n": "INT64"})
    numbers: count = field(default_factory=lambda: count(1))

    @property
    def value_column(self):
        """It holds the row's id plus 100, under either name."""
        return "v" if "v" in self.columns else "w"

    @property
    def schema(self):
        return {"id": "INT64", "ver": "INT64", "d": "DATE", "m": "STRING"} | self.columns

    def unit(self, row, period=None):
        return row.d if (period or self.period) == "DAY" else row.d[:7]

    def values(self, row):
        filled = {name: row.id + 100 if name in ("v", "w", "x", "n") else None for name in self.columns}
        return row._asdict() | {"m": f"clear {row.id}"} | filled

    def add(self, day):
        number = next(self.numbers)
        self.rows.append(Row(number, number, day))
        self.empty_shards.discard(day)
        return self.rows[-1]

    def delete(self, number):
        days = {row.d for row in self.rows if row.id == number}
        self.rows = [row for row in self.rows if row.id != number]
        self.empty_shards |= days - {row.d for row in self.rows}
        self.buffered &= set(self.rows)

    def happen(self, chance):
        """One random event. Returns its name."""
        events = [_add] * 4 + [_change, _delete, _expire] * 3 + [_stream, _flush] * 2 + [_empty_all]
        event = chance.choice([*events, _add_column, _drop_column, _rename, _widen, _repartition, _repartition])
        event(self, chance)
        self.buffered &= set(self.rows)
        if self.kind == "shards" and not (self.rows or self.empty_shards):
            self.add(DAYS[-1])  # a pattern must match something
        return event.__name__.strip("_")


def _add(source, chance):
    source.add(chance.choice(DAYS))


def _change(source, chance):
    if source.rows:
        row = source.rows.pop(chance.randrange(len(source.rows)))
        day = chance.choice([row.d, row.d, chance.choice(DAYS)])
        source.rows.append(Row(row.id, next(source.numbers), day))
        source.empty_shards.discard(day)


def _delete(source, chance):
    if source.rows:
        row = source.rows.pop(chance.randrange(len(source.rows)))
        if not any(other.d == row.d for other in source.rows):
            source.empty_shards.add(row.d)


def _expire(source, chance):
    day = chance.choice(DAYS)
    source.rows = [row for row in source.rows if row.d != day]
    source.empty_shards.discard(day)


def _empty_all(source, chance):
    if chance.random() < 0.3:
        source.rows = []


def _stream(source, chance):
    source.buffered.add(source.add(chance.choice(DAYS[-2:])))


def _flush(source, chance):
    source.buffered = set()


def _add_column(source, chance):
    source.columns[f"extra{next(source.numbers)}"] = "STRING"


def _drop_column(source, chance):
    source.columns.pop("x", None)


def _rename(source, chance):
    source.columns = {{"v": "w", "w": "v"}.get(name, name): kind for name, kind in source.columns.items()}


def _widen(source, chance):
    source.columns["n"] = "NUMERIC"


def _repartition(source, chance):
    if source.kind == "column":
        source.period = {"DAY": "MONTH", "MONTH": "DAY"}[source.period]


_MODES = (
    *[{"mode": "overwrite"}] * 3,
    {"mode": "append"},
    {"mode": "append", "watermark": "ver"},
    {"mode": "append", "watermark": "ver", "lookback": 2},
    {"mode": "merge", "keys": ["id"]},
    {"mode": "merge", "keys": ["id"], "latest_by": "ver"},
    {"mode": "merge", "keys": ["id"], "watermark": "ver"},
)
_OTHER_OPTIONS = {
    "missing": ("ask", "keep", "keep", "drop"),
    "format": ("auto", "orc", "parquet"),
    "exclude": ([], ["n"]),
    "mask": (None, None, {"m": "hash"}, {"m": "nullify"}),
    "types": ({}, {"n": "string"}),
    "columns": (None, None, ["id", "ver", "d", "m", "n"]),
    "where": (None, "id > 2"),
    "partition_by": (None, [], [], [{"name": "month", "from": "d", "unit": "month"}]),
    "table_type": ("external", "external", "managed", "acid"),
    "buckets": (None, None, {"by": ["id"], "count": 2}),
    "route": ("files", "files", "jdbc"),
    "max_type_length": (None, 100),
    "accept_policies": (False, True),
}


def edited(options, chance):
    """The manifest's entry with one option changed."""
    name = chance.choice([*_OTHER_OPTIONS, *["missing", "mode"] * 4, "partition_by"])
    if name == "mode":
        options = {key: value for key, value in options.items() if key in _OTHER_OPTIONS} | chance.choice(_MODES)
    else:
        options = options | {name: chance.choice(_OTHER_OPTIONS[name])}
    if options.get("table_type") == "acid":
        options["format"] = "auto"
    return {key: value for key, value in options.items() if value is not None}
