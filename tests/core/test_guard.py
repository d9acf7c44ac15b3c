"""Rows that only Hive has, case by case, without servers."""

import pytest

from histories.simulated import SimulatedWorld
from histories.source import DAYS, Row, Source

KEEP, MERGE = {"missing": "keep"}, {"mode": "merge", "keys": ["id"]}


class Table:
    """Three days of one row each."""

    def __init__(self, kind="column"):
        self.source, self.world = Source(kind), SimulatedWorld()
        for day in DAYS[:3]:
            self.source.add(day)

    def run(self, options, force=False, kill=None):
        self.world.load(self.source)
        status, reason = self.world.run(options, force, kill)
        return reason or status

    def expire(self, day):
        self.source.rows = [row for row in self.source.rows if row.d != day]

    @property
    def ids(self):
        return sorted(row[0] for row in self.world.rows())


def with_a_retained_day(kind="column", **options):
    table = Table(kind)
    table.run(options)
    table.expire(DAYS[0])
    assert table.run(options | KEEP) == "published"
    return table


def test_a_retained_day_stays_when_the_mode_becomes_merge():
    table = with_a_retained_day()
    assert (table.run(KEEP | MERGE), table.ids) == ("published", [1, 2, 3])


@pytest.mark.parametrize("force", [False, True])
def test_a_retained_day_stays_when_the_source_is_partitioned_anew(force):
    table = with_a_retained_day()
    table.source.period = "MONTH"
    assert (table.run(KEEP, force), table.ids) == ("kept_rows", [1, 2, 3])
    assert (table.run({"missing": "drop"}), table.ids) == ("published", [2, 3])


def test_a_source_that_is_partitioned_anew_and_has_fewer_rows_needs_force():
    table = Table()
    table.run({})
    table.expire(DAYS[0])
    table.source.period = "MONTH"
    assert [table.run({}), table.run(KEEP, force=True), table.ids] == ["needs_force", "kept_rows", [1, 2, 3]]
    assert (table.run({}, force=True), table.ids) == ("published", [2, 3])


@pytest.mark.parametrize("mode", [{"mode": "append"}, MERGE], ids=["append", "merge"])
@pytest.mark.parametrize(
    "change", [{}, {"types": {"n": "string"}}, {"exclude": ["n"]}, {"format": "orc"}, {"mode": "overwrite", "keys": []}]
)
def test_a_day_that_expired_after_a_first_append_or_merge_survives_any_reload(mode, change):
    table = Table()
    table.run(mode)
    table.expire(DAYS[0])
    if not change:
        table.source.columns["n"] = "NUMERIC"
    outcomes = [table.run(mode | change), table.run(mode | change, force=True), table.run(mode | change | KEEP, True)]
    assert (outcomes, table.ids) == (["source_rows_missing", "source_rows_missing", "kept_rows"], [1, 2, 3])
    assert (table.run(mode | change | {"missing": "drop"}), table.ids) == ("published", [2, 3])


def test_a_row_deleted_after_a_first_append_needs_force():
    table = Table()
    extra = table.source.add(DAYS[0])
    table.run({"mode": "append"})
    table.source.rows.remove(extra)
    assert (table.run({"mode": "append", "format": "orc"}), table.ids) == ("needs_force", [1, 2, 3, 4])


def test_a_shard_that_was_streaming_is_not_taken_for_empty():
    table, flat = Table("shards"), {"partition_by": []}
    table.source.buffered = {table.source.rows[0]}
    table.run(flat)
    table.expire(DAYS[0])
    assert (table.run(flat), table.ids) == ("source_rows_missing", [1, 2, 3])


def test_a_retained_shard_stays_when_an_empty_one_is_deleted():
    table, flat = Table("shards"), {"partition_by": []} | KEEP
    table.source.empty_shards = {DAYS[3]}
    table.run(flat)
    table.expire(DAYS[0])
    table.run(flat)
    table.source.empty_shards = set()
    assert (table.run(flat), table.ids) == ("published", [1, 2, 3])


def test_a_renamed_column_has_its_values_in_every_partition():
    table = with_a_retained_day()
    table.source.columns = {"w": "INT64", "x": "INT64", "n": "INT64"}
    assert table.run(KEEP) == "published"
    assert sorted((row[0], *row[3:]) for row in table.world.rows("v", "w")) == [
        (1, 101, None),
        (2, None, 102),
        (3, None, 103),
    ]


def test_a_buffered_row_is_appended_once_and_the_watermark_waits_for_it():
    table, options = Table("ingestion"), {"mode": "append", "watermark": "ver"}
    table.source.buffered = {table.source.rows[0]}
    assert (table.run(options), table.ids) == ("published", [2, 3])
    table.source.buffered = set()
    assert (table.run(options), table.ids) == ("published", [1, 2, 3])


def test_a_managed_table_keeps_its_retained_day_through_a_forced_run():
    table = with_a_retained_day(table_type="managed")
    assert (table.run(KEEP | {"table_type": "managed"}, force=True), table.ids) == ("published", [1, 2, 3])


@pytest.mark.parametrize("kill", range(1, 9))
def test_a_managed_table_that_gains_a_column_recovers_from_a_kill_anywhere(kill):
    table, managed = Table(), {"table_type": "managed"}
    table.run(managed)
    table.source.columns["extra"] = "STRING"
    table.source.add(DAYS[0])
    table.run(managed, kill=kill)
    assert table.run(managed) in ("published", "unchanged") and table.ids == [1, 2, 3, 4]


def test_a_row_written_to_a_half_switched_table_is_not_lost_by_finishing_the_switch():
    table = Table()
    table.run({})
    for day in DAYS[:3]:
        table.source.add(day)
    assert (table.run({}, kill=6), table.ids) == ("killed", [1, 2, 3, 4])
    table.world.insert(Row(1000, 0, DAYS[2]))
    assert (table.run({}), table.ids) == ("changed_in_hive", [1, 2, 3, 4, 1000])
    assert (table.run({}, force=True), table.ids) == ("published", [1, 2, 3, 4, 5, 6])
