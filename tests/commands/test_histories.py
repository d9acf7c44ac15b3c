"""No history loses or doubles a row. BQ2HIVE_HISTORIES sets how many are played."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from bq2hive.core.plan import guard
from bq2hive.systems.hive import Hive

from histories import real
from histories.play import History
from histories.simulated import SimulatedWorld

WANTED = int(os.environ.get("BQ2HIVE_HISTORIES", 0))


def simulate(seeds):
    return sum((History(seed, SimulatedWorld()).play(rounds=8) for seed in seeds), Counter())


@pytest.mark.timeout(400 + WANTED)
def test_simulated_histories():
    tally = simulate(range(WANTED or 150))
    print("HISTORIES", dict(tally))
    # Refusing everything would lose nothing either.
    assert tally["published"] > tally.total() / 3 and tally["killed"] and tally["rollback published"]
    assert tally["erase erased"] and tally["would_expose"]


@pytest.mark.parametrize("rule", guard.RULES, ids=lambda rule: rule.__name__.strip("_"))
def test_without_a_rule_of_the_guard_something_is_lost(rule, monkeypatch):
    monkeypatch.setattr(guard, "RULES", tuple(other for other in guard.RULES if other is not rule))
    with pytest.raises(AssertionError, match=r"^(lost|their columns are gone)"):
        simulate(range(2000))


@pytest.mark.hives("3.1")
@pytest.mark.timeout(900 + 60 * WANTED)
def test_histories_on_a_real_hive(rig, monkeypatch):
    monkeypatch.setattr(Hive, "execute", real.dying(Hive.execute))

    def play(seed):
        own = replace(rig, db=f"{rig.db}_{seed}_")
        tally = History(seed, real.RealWorld(own)).play(rounds=4)
        own.drop_databases()
        return tally

    with ThreadPoolExecutor(3) as pool:
        played = [pool.submit(play, seed) for seed in range(WANTED or 3)]
    if failures := [history.exception() for history in played if history.exception()]:
        raise ExceptionGroup("some histories failed", failures)
    print("HISTORIES", dict(sum((history.result() for history in played), Counter())))
