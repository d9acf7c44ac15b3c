"""Starts each sandbox once, when a test first needs it. Servers run in Los Angeles and the tests in London."""

import os
import time
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from bq2hive.sandbox import lifecycle, processes

pytest.register_assert_rewrite("expected", "rig")
from rig import Rig  # noqa: E402

os.environ |= {"TZ": "Europe/London", "GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0", "NO_GCE_CHECK": "true"}
time.tzset()
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cluster", action="store_true", help="add the tests on Apache Hive, HDFS, distcp and Spark")
    parser.addoption("--sandboxes", type=Path, help="keep the sandboxes running in this folder, and reuse them")


def pytest_generate_tests(metafunc):
    """`@pytest.mark.hives("3.1", "4.0")` runs a test on each. Without it, the test runs on the default tier."""
    if "rig" in metafunc.fixturenames and (marker := metafunc.definition.get_closest_marker("hives")):
        hives = [pytest.param(hive, marks=[pytest.mark.cluster] * (hive != "spark")) for hive in marker.args]
        metafunc.parametrize("rig", hives, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        # With --cluster two workers share the tests, and each sandbox belongs to one of them.
        hive = getattr(item, "callspec", None) and item.callspec.params.get("rig")
        item.add_marker(pytest.mark.xdist_group("hive3" if hive == "3.1" else "others"))
    if not config.getoption("--cluster"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("cluster")])
        items[:] = [item for item in items if not item.get_closest_marker("cluster")]


@pytest.fixture(scope="session")
def sandboxes(request, tmp_path_factory):
    kept, started = request.config.getoption("--sandboxes"), {}

    def get(hive):
        if hive not in started:
            started[hive] = (kept or tmp_path_factory.mktemp("sandboxes")) / f"sb{hive}"
            if not processes.running(started[hive]):
                lifecycle.up(started[hive], hive, "America/Los_Angeles")
        return started[hive]

    yield get
    for root in () if kept else started.values():
        lifecycle.down(root)


@pytest.fixture
def rig(request, sandboxes, tmp_path):
    hive = getattr(request, "param", "spark")
    made = Rig(sandboxes(hive), hive, f"t{uuid.uuid4().hex[:8]}", tmp_path)
    yield made
    made.clear_faults()
