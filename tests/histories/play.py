"""Plays one seeded history in a world, simulated or real, and holds each step against the model."""

import random
from collections import Counter
from itertools import count

from histories.model import FIRST_OF_THEIRS, Model, is_theirs
from histories.source import DAYS, Row, Source, edited
from personal_data import hashed

_REFUSALS = {"source_rows_missing", "kept_rows", "needs_force", "dropped_in_hive", "changed_in_hive"}


class History:
    def __init__(self, seed, world):
        self.chance, self.world, self.model = random.Random(seed), world, Model()
        self.source = Source(self.chance.choice(["column", "column", "ingestion", "shards"]))
        self.options, self.log, self.tally = {}, [f"seed {seed}: {self.source.kind}"], Counter()
        self._their_ids = count(FIRST_OF_THEIRS)

    def play(self, rounds):
        try:
            for day in (*DAYS[:3], *self.chance.choices(DAYS, k=2)):
                self.source.add(day)
            for _ in range(self.chance.randint(0, 3)):
                self.options = edited(self.options, self.chance)
            self._run()
            for _ in range(rounds):
                self._round()
            self._follow_the_last_remedy()
            self._finish()
        except Exception as error:
            error.add_note("\n".join(self.log))
            raise
        return self.tally

    def _round(self):
        chance = self.chance
        self.log += [self.source.happen(chance) for _ in range(chance.randint(0, 3))]
        if chance.random() < 0.4:
            self.options = edited(self.options, chance)
        if chance.random() < 0.3:
            self._edit_in_hive()
        if chance.random() < 0.12:
            self._roll_back()
        self._run(force=chance.random() < 0.12, kill=chance.randint(1, 14) if chance.random() < 0.25 else None)
        if chance.random() < 0.15:
            self._erase()
        if chance.random() < 0.3:
            self.log.append("cleanup")
            self.world.cleanup()
            self.model.check_unchanged(self._seen())

    def _run(self, force=False, kill=None):
        model, world, source, options = self.model, self.world, self.source, self.options
        world.load(source)
        if model.paused:
            world.release()
            model.paused = False
        self.log.append(f"run {options}, force {force}, kill {kill}, on {source.rows}, buffered {source.buffered}")
        status, reason = world.run(options, force, kill)
        killed = status == "killed"
        if killed:
            self.tally["killed"] += 1
            if world.exists():
                model.check_nothing_lost(self._seen(), source, options, force)
            status, reason = world.run(options, force, None)
        self.log.append(f"  {status} {reason or ''}: {sorted(self._seen())}")
        self.tally[reason or status] += 1
        if reason == "would_expose":
            assert not force and self._shows_more(), "nothing was withheld"
            model.check_unchanged(self._seen())
            if self.chance.random() < 0.7:
                self._run(force=True)
            return
        if status == "refused":
            assert reason in _REFUSALS and not (force and options.get("missing") == "drop" and not world.purges())
            model.check_unchanged(self._seen())
            world.stop_purging()
            return
        assert status in ("published", "unchanged"), reason
        arrived = model.after_run(self._seen(), source, options, force, published=killed or status == "published")
        assert force or not self._shows_more(), f"what {model.options} withheld is shown"
        if killed or _clearness(options) < _clearness(model.options):
            model.previous = None  # either attempt may have made a load, and a new mask leaves no earlier one
        if killed or status == "published":
            model.previous_options, model.options = model.options, options
        self._check_masks()
        if "columns" not in options:
            values = {Row(*row[:3]): row[3] for row in world.rows(source.value_column)}
            assert all(values[row] == row.id + 100 for row in arrived), f"wrong values in {values}"
        if force:
            model.their_columns = set()
        self._check_their_definition()

    def _roll_back(self):
        if not self.model.previous or not self.model.previous[1]:
            return
        status, reason = self.world.rollback()
        self.log.append(f"rollback: {status} {reason or ''}")
        self.tally[f"rollback {reason or status}"] += 1
        if status == "published":
            self.model.after_rollback(self._seen())
            self.model.options = self.model.previous_options
        else:
            assert reason in ("changed_in_hive", "no_previous_load", "would_expose")
            self.model.check_unchanged(self._seen())
        self._check_their_definition()

    def _shows_more(self):
        before, now = self.model.options, self.options
        if not self.model.loaded:
            return False
        hidden_before, hidden_now = (
            {
                name
                for name in self.source.schema
                if name in one.get("exclude", ()) or name not in one.get("columns", [name])
            }
            for one in (before, now)
        )
        rows = "where" in before and "where" not in now
        return rows or _clearness(now) > _clearness(before) or bool(hidden_before - hidden_now)

    def _check_masks(self):
        rule = self.options.get("mask", {}).get("m")
        for number, *_, shown in (row for row in self.world.rows("m") if not is_theirs(Row(*row[:3]))):
            assert shown == {None: f"clear {number}", "hash": hashed(f"clear {number}"), "nullify": None}[rule]
        assert not rule or not any(str(row.get("m")).startswith("clear") for row in self.world.stored_rows())

    def _erase(self):
        """One person's rows go from BigQuery and then from Hive, and no other row changes."""
        model, world = self.model, self.world
        if not (ours := sorted(row.id for row in model.rows if not is_theirs(row))) or model.paused:
            return
        number = self.chance.choice(ours)
        self.source.delete(number)
        world.load(self.source)
        kill = self.chance.randint(1, 10) if self.chance.random() < 0.3 else None
        self.log.append(f"erase {number}, kill {kill}")
        status, reason = world.erase(self.options, number, kill)
        if status == "killed":
            status, reason = world.erase(self.options, number, None)
        self.tally[f"erase {reason or status}"] += 1
        if status == "erased":
            model.rows, model.previous = {row for row in model.rows if row.id != number}, None
            assert all(row["id"] != number for row in world.stored_rows()), "an erased row is still stored"
        else:
            assert reason in ("changed_in_hive", "dropped_in_hive"), reason
        model.check_unchanged(self._seen())

    def _finish(self):
        kill = self.chance.randint(1, 8) if self.chance.random() < 0.5 else None
        self.log.append(f"finish, kill {kill}")
        if self.world.finish(self.options, kill) == ("killed", None):
            if self.world.exists():
                self.model.check_unchanged(self._seen())
            self.world.cleanup()
        assert self.world.finish(self.options, None) == ("finished", None)
        self.source.add(DAYS[0])
        self.world.load(self.source)
        assert self.world.run(self.options, True, None) == ("skipped", "finished")
        self.world.cleanup()
        self.model.check_unchanged(self._seen())

    def _edit_in_hive(self):
        chance, model, world = self.chance, self.model, self.world
        edit = chance.choice(["insert"] * 4 + ["drop partition"] * 2 + ["add column", "comment", "purge"])
        day, number = chance.choice([*DAYS, "2025-01-01"]), next(self._their_ids)
        self.log.append(f"in Hive: {edit} {day}")
        if edit == "insert" and not model.dropped:
            world.insert(row := Row(number, 0, day))
            # A partition that they add again finds the files that it had before a forced run.
            model.rows = model.rows | {row} | set(filter(is_theirs, self._seen()))
        elif edit == "drop partition" and not world.purges():
            world.drop_partition(day)
            gone = model.rows - set(self._seen())
            model.rows, model.dropped = model.rows - gone, model.dropped | {row for row in gone if not is_theirs(row)}
        elif edit == "add column":
            world.add_column(f"theirs{number}")
            model.their_columns.add(f"theirs{number}")
        elif edit == "comment":
            world.comment(f"theirs {number}")
            model.their_comment = f"theirs {number}"
        elif edit == "purge" and not model.loaded.managed:
            world.start_purging()

    def _follow_the_last_remedy(self):
        """Whatever went before, giving up what only Hive has must leave exactly BigQuery's rows."""
        self.world.stop_purging()
        self.options = {key: value for key, value in self.options.items() if key != "where"} | {"missing": "drop"}
        self.source.buffered = set()
        self._run(force=True)
        assert sorted(self._seen()) == sorted(self.source.rows)

    def _check_their_definition(self):
        columns, comment = self.world.definition()
        assert self.model.their_columns <= set(columns), f"their columns are gone from {columns}"
        assert self.model.their_comment in (None, comment), f"their comment is now {comment}"

    def _seen(self):
        return [Row(*row) for row in self.world.rows()]


def _clearness(options):
    return ["nullify", "hash", None].index(options.get("mask", {}).get("m"))
