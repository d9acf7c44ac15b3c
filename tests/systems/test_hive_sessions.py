"""How many sessions hold a master, for how long, and what a Hive says about itself."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from bq2hive.core.config.site import Hive as HiveSettings
from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import load_yaml
from bq2hive.core.errors import Failed
from bq2hive.core.model.names import Target
from bq2hive.core.plan.operations import CarryGrants
from bq2hive.steps.probe.profiles import Profiles
from bq2hive.steps.publish.apply import apply
from bq2hive.systems.connections import Connections
from bq2hive.systems.hive import Hive, QuerySettings
from bq2hive.systems.hive_sessions import SessionPool, StatementError
from bq2hive.systems.zookeeper import _as_published

from rig import ids

SITE = Site.model_validate({"bigquery": {"project": "p"}, "hive": {"host": "h", "parallel_jobs": 2}, "route": "jdbc"})


class Server:
    """`answers` has the rows, or the error, for each start of a statement."""

    def __init__(self, answers=()):
        self.answers, self.masters, self.most, self.statements = dict(answers), set(), 0, []

    def connect(self):
        return Session(self)


class Session:
    def __init__(self, server):
        self.server, self.cancelled = server, threading.Event()

    def run(self, sql, fetch, long):
        self.server.statements.append(sql)
        if long:
            self.server.masters.add(self)
            self.server.most = max(self.server.most, len(self.server.masters))
            if self.cancelled.wait(30 if sql == "endless" else 0.002):
                raise StatementError("the statement was cancelled")
        answer = next((rows for start, rows in self.server.answers.items() if sql.startswith(start)), [])
        if isinstance(answer, str):
            raise StatementError(answer)
        return answer

    def cancel(self):
        self.cancelled.set()

    def close(self):
        self.server.masters.discard(self)


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_jobs_of_every_kind_hold_no_more_masters_than_parallel_jobs_and_none_for_long():
    server, jobs = Server(), SessionPool(2, 0.05)
    clients = [Hive(SITE, server.connect, jobs), Hive(SITE, lambda: server.connect(), jobs)]
    modes = [QuerySettings.TRIAL, QuerySettings.ROW_BY_ROW, QuerySettings.MERGE]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: clients[n % 2].query("job", modes[n % 3], job=True), range(120)))
    assert server.most == 2
    wait_for(lambda: not server.masters)


def test_an_idle_master_makes_way_for_a_copy_and_not_before():
    server, answers = Server(), [True, False, False]
    Hive(SITE, server.connect, SessionPool(2, 0.01, answers.pop)).query("job", job=True)
    wait_for(lambda: not server.masters)
    assert answers == []


def test_an_interrupt_cancels_the_jobs_and_lets_other_statements_tidy_up():
    server = Server({"SHOW DATABASES": [("default",)]})
    client = Hive(SITE, server.connect, sessions := SessionPool(2))
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(client.query, "endless", job=True) for _ in range(3)]
        wait_for(lambda: len(server.masters) == 2)
        sessions.cancel()
    assert [job.exception().reason for job in jobs] == ["interrupted"] * 3
    assert (server.statements.count("endless"), server.masters, client.databases()) == (2, set(), {"default"})


@pytest.mark.parametrize(
    "answer",
    [
        [("2.1.1 r1af77bbf8356e86cabbed92cfa8cc2e1470a1d5c",)],
        "SemanticException [Error 10011]: Invalid function version",
    ],
)
def test_an_older_hive_is_refused(answer):
    client = Hive(SITE, Server({"SELECT version()": answer}).connect)
    with pytest.raises(Failed, match=r"This is Hive 2\.[01].*needs 2\.3"):
        Profiles(SITE, client, client, None, None).version  # noqa: B018


def test_a_node_in_zookeeper_supplies_what_the_site_leaves_out():
    """The keys are those of HiveServer2.addConfsToPublish."""
    published = {"transport.mode": "http", "thrift.http.path": "hs2", "use.SSL": "false", "authentication": "KERBEROS"}
    node = ";".join(f"hive.server2.{key}={value}" for key, value in published.items())
    node += ";hive.server2.authentication.kerberos.principal=hs/_HOST@R"
    found = _as_published(HiveSettings(zookeeper="zk:2181", tls=True), "h", 10001, node)
    assert (found.transport, found.http_path, found.tls) == ("http", "hs2", True)
    assert (found.auth, found.service_principal) == ("kerberos", "hs/_HOST@R")


def test_a_column_grant_of_any_role_is_carried_and_a_refused_one_is_reported():
    """In the columns of Hive's SHOW GRANT, from a server that lists grants only by role."""
    server = Server(
        {
            "SHOW GRANT ON": "refused",
            "SHOW ROLES": [("clerks",), ("auditors",)],
            "SHOW GRANT ROLE `clerks` ON TABLE `d`.`old`": [("d", "old", "", "id", "clerks", "ROLE", "select", False)],
            "SHOW GRANT ROLE `auditors` ON TABLE `d`.`old`": [("d", "old", "", "", "auditors", "ROLE", "*", False)],
            "SHOW GRANT ROLE `clerks` ON TABLE `d`.`t`": [("d", "t", "", "", "clerks", "ROLE", "select", False)],
            "SELECT current_user()": [("etl",)],
            "GRANT ALL": "refused",
        }
    )
    notes = []
    apply([CarryGrants(Target("d", "old"), Target("d", "t"))], Hive(SITE, server.connect), lambda: None, None, notes)
    assert "GRANT SELECT (`id`) ON TABLE `d`.`t` TO ROLE `clerks`" in server.statements
    assert "REVOKE SELECT ON TABLE `d`.`t` FROM ROLE `clerks`" in server.statements
    (note,) = notes
    assert "lost the grant ALL of role auditors" in note and "GRANT ALL ON TABLE `d`.`t` TO ROLE `auditors`" in note


@pytest.mark.hives("3.1")
def test_a_job_that_ends_early_inside_hiveserver2_does_not_cut_another_short(rig):
    rig.load("t", "id INT64", ids(*range(100)))
    rig.publish()
    slow = f"SELECT count(*) FROM {rig.db}.t WHERE reflect('java.lang.Thread', 'sleep', id % 2 + 30) IS NOT NULL"
    with closing(Connections(load_yaml(rig.site(), Site))) as systems, ThreadPoolExecutor(1) as beside:
        counted = beside.submit(systems.hive.query, slow, QuerySettings.ROW_BY_ROW, job=True)
        while not counted.done():
            systems.hive.query("SELECT count(*) FROM (SELECT 1) one", QuerySettings.ROW_BY_ROW, job=True)
    assert counted.result() == [(100,)]
