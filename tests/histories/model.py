"""Which rows Hive must and may hold. It is written from docs/resync.md, and imports nothing of the product."""

from collections import Counter
from dataclasses import dataclass, field

FIRST_OF_THEIRS = 1000


def is_theirs(row):
    return row.id >= FIRST_OF_THEIRS


@dataclass(frozen=True)
class Loaded:
    """What is known of the published table.

    `retained` has the period and unit of each row that outlived its unit. `waived` rows were dropped in Hive for good.
    """

    mode: str = "overwrite"
    period: str = "DAY"
    managed: bool = False
    retained: dict = field(default_factory=dict)
    buffered: frozenset = frozenset()
    waived: frozenset = frozenset()


@dataclass
class Model:
    """`rows` are those that Hive holds, and `dropped` those whose partition someone dropped."""

    rows: set = field(default_factory=set)
    dropped: set = field(default_factory=set)
    loaded: Loaded | None = None
    previous: tuple | None = None
    paused: bool = False
    their_columns: set = field(default_factory=set)
    their_comment: str | None = None
    options: dict = field(default_factory=dict)
    previous_options: dict = field(default_factory=dict)

    def protected(self, source, options, force):
        """The rows that a run with these options may not take away."""
        return {row for row in self.rows | self.dropped if self._is_protected(row, source, options, force)}

    def check_nothing_lost(self, seen, source, options, force):
        """After a kill."""
        lost = (self.protected(source, options, force) & self.rows) - set(seen)
        assert not lost, f"lost by a killed run: {sorted(lost)}"

    def check_unchanged(self, seen):
        assert Counter(seen) == Counter(self.rows), f"the table changed from {sorted(self.rows)} to {sorted(seen)}"

    def after_run(self, seen, source, options, force, published):
        mode, before = options.get("mode", "overwrite"), self.loaded or Loaded()
        _check_no_doubles(seen)
        waived = set(before.waived)
        if mode != "overwrite" and (before.managed or options.get("missing") == "drop"):
            waived |= self.dropped
        wanted = {row for row in source.rows if "where" not in options or row.id > 2}
        if mode == "append" and source.kind == "ingestion" and "partition_by" not in options:
            wanted -= source.buffered
        lost = (self.protected(source, options, force) | (wanted - waived)) - set(seen)
        assert not lost, f"lost: {sorted(lost)}"
        assert set(seen) <= self.rows | self.dropped | set(source.rows), f"came from nowhere: {sorted(seen)}"
        left_over = {row for row in seen if row not in source.rows and not is_theirs(row)}
        if mode == "overwrite":
            stale = left_over if options.get("missing") != "keep" else {r for r in left_over if self._lives(r, source)}
            assert not stale, f"still there although deleted: {sorted(stale)}"
        elif mode == "merge":
            stale = {row for row in left_over if row.id in {one.id for one in wanted - waived}}
            assert not stale, f"not replaced by the newer version: {sorted(stale)}"
        if published:
            self.previous = (self.rows, self.loaded)
            retained = {row: before.retained[row] for row in left_over if row in before.retained}
            if mode == "overwrite" or before.period == source.period:
                gone = (row for row in left_over if self._lives(row, source) is False)
                retained = {row: (before.period, source.unit(row, before.period)) for row in gone} | retained
            managed = options.get("table_type", "external") != "external"
            buffered = frozenset(source.buffered | (before.buffered & left_over))
            self.loaded = Loaded(mode, source.period, managed, retained, buffered, frozenset(waived - set(seen)))
        self.rows, self.dropped = set(seen), set()
        return wanted - waived

    def after_rollback(self, seen):
        _check_no_doubles(seen)
        rows, loaded = self.previous
        needed = {row for row in rows if not is_theirs(row)} | {row for row in self.rows if is_theirs(row)}
        assert needed <= set(seen), f"lost by a rollback: {sorted(needed - set(seen))}"
        self.rows, self.dropped, self.loaded, self.previous, self.paused = set(seen), set(), loaded, None, True

    def _is_protected(self, row, source, options, force):
        loaded, missing, mode = self.loaded, options.get("missing", "ask"), options.get("mode", "overwrite")
        if row in self.dropped and (loaded.managed or missing == "drop" or force):
            return False
        if is_theirs(row):
            return not force
        if row in source.rows or (mode == "merge" and any(one.id == row.id for one in source.rows)):
            return False  # BigQuery has it, or a newer version that replaces it
        keeps_old_rows = mode != "overwrite" or loaded.mode != "overwrite"
        if row in loaded.retained:
            period, unit = loaded.retained[row]
            came_back = any(source.unit(one, period) == unit for one in source.rows)
            return missing != "drop" and not (came_back and force)
        if source.period != loaded.period and source.rows:  # of an empty table, every partition has gone
            ours = [one for one in self.rows if not is_theirs(one) and one not in loaded.retained]
            if len(source.rows) < len(ours) and missing != "drop" and (not force or missing == "keep"):
                return True
        elif self._lives(row, source) is False:
            return missing != "drop"
        return keeps_old_rows and not force

    def _lives(self, row, source):
        """Whether BigQuery still has the row's partition or shard."""
        loaded = self.loaded or Loaded()
        if row in loaded.retained:
            return False
        if source.kind == "ingestion" and row in loaded.buffered:
            return None  # Hive never learned which partition it went to
        dated = (one for one in source.rows if source.kind != "ingestion" or one not in source.buffered)
        return any(source.unit(one, loaded.period) == source.unit(row, loaded.period) for one in dated)


def _check_no_doubles(seen):
    assert len(seen) == len(set(seen)), f"doubled: {sorted(seen)}"
