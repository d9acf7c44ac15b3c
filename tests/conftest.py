"""Starts each sandbox once, when a test first needs it.

Hive and the BigQuery project are in Los Angeles, and the tests and the stand-ins' processes in Kathmandu.
"""

import os
import time
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from bq2hive.sandbox import lifecycle, processes, production

pytest.register_assert_rewrite("expected", "other_readers", "rig")
import personal_data  # noqa: E402
import warm_shell  # noqa: E402
from rig import Rig  # noqa: E402

os.environ |= {
    "TZ": "Asia/Kathmandu",
    "GRPC_VERBOSITY": "NONE",
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "NO_GCE_CHECK": "true",
    "BQ2HIVE_MASK_KEY": personal_data.KEY,
}
time.tzset()
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
STRICT = {"hive.strict.managed.tables": "true"}


def pytest_addoption(parser):
    parser.addoption("--cluster", action="store_true", help="add the tests on Apache Hive, HDFS, distcp and Spark")
    parser.addoption("--long", action="store_true", help="add the tests at scale, and some more Hive versions")
    parser.addoption("--sandboxes", type=Path, help="keep the sandboxes running in this folder, and reuse them")


def pytest_generate_tests(metafunc):
    """`@pytest.mark.hives("3.1", "4.0")` runs a test on each. Without it, the test runs on the default tier."""
    if "rig" in metafunc.fixturenames and (marker := metafunc.definition.get_closest_marker("hives")):
        hives = [pytest.param(hive, marks=[pytest.mark.cluster] * (hive != "spark")) for hive in marker.args]
        metafunc.parametrize("rig", hives, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    wanted = []
    for item in items:
        cases = item.callspec.params if hasattr(item, "callspec") else {}
        # With --cluster two workers share the tests about evenly, and each sandbox belongs to one of them.
        first_worker = cases.get("rig") in ("2.3", "3.1") or "rig" not in item.fixturenames
        item.add_marker(pytest.mark.xdist_group("older_hives" if first_worker else "others"))
        long = item.get_closest_marker("long")
        is_long = long and (not long.args or any(case in cases.values() for case in long.args))
        needs = ["--cluster"] * bool(item.get_closest_marker("cluster")) + ["--long"] * bool(is_long)
        wanted += [item] * all(map(config.getoption, needs))
    config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
    items[:] = wanted


@pytest.fixture(scope="session")
def sandboxes(request, tmp_path_factory):
    kept, started = request.config.getoption("--sandboxes"), {}

    def get(hive):
        if hive not in started:
            started[hive] = (kept or tmp_path_factory.mktemp("sandboxes")) / f"sb{hive}"
            if not processes.running(started[hive]) and hive.startswith("production"):
                lifecycle.up(started[hive], hive[-3:], "America/Los_Angeles", STRICT, as_in_production=True)
            elif not processes.running(started[hive]):
                lifecycle.up(started[hive], hive, "America/Los_Angeles")
                warm_shell.install(started[hive])
        return started[hive]

    yield get
    for root in () if kept else started.values():
        lifecycle.down(root)


@pytest.fixture
def rig(request, sandboxes, tmp_path):
    hive = getattr(request, "param", "spark")
    made = Rig(sandboxes(hive), hive.removeprefix("production-"), f"t{uuid.uuid4().hex[:8]}", tmp_path)
    made.google_rules()
    yield made
    made.clear_faults()
    made.policies(*production.POLICIES)
    made.drop_databases()
