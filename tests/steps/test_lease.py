"""A run with no rival never loses its lease, and one that has lost it changes nothing more."""

import time

import pytest

from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import load_yaml
from bq2hive.core.errors import Failed, Transient
from bq2hive.core.model.names import Target
from bq2hive.core.stored.ledger import new_id
from bq2hive.sandbox import analyst
from bq2hive.steps.publish.lease import Lease
from bq2hive.systems.connections import Connections
from bq2hive.systems.hive import Hive

SECONDS = 3


class Run:
    """A lease whose link to Hive can be cut."""

    def __init__(self, rig, table):
        self.systems, self.cut, self.target = Connections(load_yaml(rig.site(), Site)), False, Target(rig.db, table)
        hive = self.systems.hive_for_lease

        def run(*arguments, **options):
            if self.cut:
                raise Transient("Hive is out of reach.", reason="hive_unreachable")
            return Hive._run(hive, *arguments, **options)

        hive._run = run
        self.lease = Lease(hive, new_id(), SECONDS)
        self.leased_elsewhere = self.lease.take([self.target])

    def end(self):
        self.lease.release()
        self.systems.close()


@pytest.fixture
def late(rig):
    """A run on the table `t` that has been out of reach for longer than its lease."""
    analyst.query(rig.root, f"CREATE DATABASE {rig.db}")
    run = Run(rig, "t")
    run.cut = True
    time.sleep(SECONDS + 1.5)
    yield run
    run.end()


def test_it_outlasts_an_outage_and_a_run_on_other_tables(rig, late):
    Run(rig, "other").end()
    with pytest.raises(Failed, match="out of reach"):
        late.lease.require(late.target)
    late.cut = False
    late.lease.require(late.target)
    rival = Run(rig, "t")
    rival.end()
    assert rival.leased_elsewhere[late.target].reason == "locked"


def test_it_is_lost_to_a_rival_that_came_and_went(rig, late):
    rival = Run(rig, "t")
    rival.end()
    late.cut = False
    with pytest.raises(Failed) as caught:
        late.lease.require(late.target)
    assert (rival.leased_elsewhere, caught.value.reason) == ({}, "lease_lost")
