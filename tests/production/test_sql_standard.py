"""Hive's own authoriser, for real: a Hive 3.1 whose login is the user who owns the files."""

import getpass
import re
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from bq2hive.commands import api
from bq2hive.commands.resources import CommandResources
from bq2hive.core.config.site import Hive
from bq2hive.core.model.names import Target
from bq2hive.sandbox.production import HIVE_SETTINGS
from bq2hive.systems.hive_thrift import ThriftSession, direct_socket

import locked_down
from rig import by_day, ids

pytestmark = pytest.mark.hives("3.1")
ME = getpass.getuser()
AUTHORISER = "org.apache.hadoop.hive.ql.security.authorization.plugin.sqlstd.SQLStdHiveAuthorizerFactory"
SETTINGS = HIVE_SETTINGS | {
    "hive.security.authorization.manager": AUTHORISER,
    "hive.users.in.admin.role": f"admin,{ME}",
    "hive.strict.managed.tables": "true",
}


@pytest.fixture(scope="module")
def ports():
    with tempfile.TemporaryDirectory(prefix="bq2hive-") as name, locked_down.servers_in(Path(name)) as root:
        yield {"root": root}


@pytest.fixture
def as_admin(rig, ports):
    if "hive" not in ports:
        file_system = rig.settings["warehouse"].removesuffix("/data/bigquery")
        server = locked_down.start_hive(ports["root"], "standard", file_system, SETTINGS)
        server.wait_until_listening()
        ports["hive"] = server.port
    rig.site_changes = {"state_dir": str(ports["root"] / "state"), "hive": {"port": ports["hive"], "user": ME}}
    with closing(ThriftSession(Hive(host="127.0.0.1", port=ports["hive"], user="admin"), direct_socket)) as session:
        session.run("SET ROLE admin", False, False)
        yield lambda sql: session.run(sql, sql.startswith("SHOW"), False)


def test_the_statements_that_an_error_prints_give_the_rights_and_a_reload_keeps_the_grants(rig, as_admin):
    def holders():
        return {(row[4], row[6]) for row in as_admin(f"SHOW GRANT ON TABLE {rig.db}.t") if row[4] != ME}

    rig.load("t", "id INT64", ids(1))
    as_admin(f"CREATE DATABASE {rig.db}")
    sessions, error = rig.calls("create_read_session"), rig.run()["t"].error
    assert "OBJECT OWNERSHIP" in error and rig.calls("create_read_session") == sessions
    for statement in re.findall(r"(?m)^  (\w+ DATABASE .*);$", error):
        as_admin(statement)
    rig.publish()
    as_admin(f"GRANT SELECT ON TABLE {rig.db}.t TO USER carol")
    rig.load("t", "id INT64, more INT64", ids(2))
    assert "grants that this user is not shown" in str(rig.plan()["t"].notes)
    assert "grant" not in str(rig.publish(site={"hive": {"role": "admin"}}).notes)
    assert holders() == {("carol", "SELECT")}
    rig.load("t", "id INT64, more INT64, most INT64", ids(3))
    assert "t: A new table takes this one's place, without any grants" in rig.cli("run", rig.manifest()).stdout
    assert holders() == set()


def test_another_users_run_yields_while_one_lives_and_names_a_marker_that_it_may_not_drop(rig, as_admin, monkeypatch):
    def lease(user):
        return CommandResources(api.load(rig.manifest("t"), rig.site(hive={"user": user}))[1], writes=True)

    for sql in (
        "CREATE ROLE {0}",
        "GRANT {0} TO USER alice, USER bob",
        "CREATE DATABASE {0}",
        "ALTER DATABASE {0} SET OWNER ROLE {0}",
    ):
        as_admin(sql.format(rig.db))
    table, other = Target(rig.db, "t"), Target(rig.db, "other")
    with lease("alice") as hers:
        assert hers.take_lease([table]) == {}
        marker = f"{rig.db}.{hers.lease.name}"
        with lease("bob") as his:
            assert {name: error.reason for name, error in his.take_lease([table, other]).items()} == {table: "locked"}
        as_admin(f"ALTER TABLE {marker} SET TBLPROPERTIES ('expires'='1')")
        with lease("bob") as his:
            assert f"Have {marker} dropped" in his.take_lease([table])[table].remedy
        # This Hive shows anyone a table's properties. It refuses DESCRIBE as a stricter one would refuse those.
        monkeypatch.setattr("bq2hive.systems.hive.Hive.properties", lambda hive, target: hive.describe(target))
        with lease("bob") as his:
            assert f"have {marker} dropped" in his.take_lease([table])[table].remedy


def test_a_login_that_does_not_own_the_files_is_told_so_before_reading(rig, as_admin):
    rig.load("t", "id INT64", ids(1))
    sessions, outcome = rig.calls("create_read_session"), rig.run(site={"hive": {"user": "stranger"}})["t"]
    assert "stranger must also own the files" in outcome.error and rig.calls("create_read_session") == sessions


@pytest.mark.parametrize("route", ["files", "jdbc"])
def test_an_append_under_strict_managed_tables_leaves_no_file_behind(rig, as_admin, route):
    def every_file():
        return {
            line.split()[-1] for line in rig.hadoop("fs", "-ls", "-R", "/user", "/data").splitlines() if line[0] == "-"
        }

    before = every_file()
    for number in (1, 2):
        rig.load("t", "id INT64", ids(number))
        assert rig.publish(mode="append", route=route).rows == number
    assert as_admin(f"SHOW TABLES IN {rig.db}") == [("t",)]
    meant_to_stay = (f"/{rig.db}/t/loads/", "/.bq2hive-profile-")  # the rows, and what the probe found
    assert [path for path in every_file() - before if not any(part in path for part in meant_to_stay)] == []


@pytest.mark.long
def test_a_null_partition_needs_a_setting(rig, as_admin, ports):
    rig.load("t", "id INT64, d DATE", [*ids(1, d="2024-01-01"), *ids(2, d=None)], **by_day("d"))
    whitelist = re.search(r"added to ([\w.]+\w)", rig.run()["t"].error)[1]
    file_system = rig.settings["warehouse"].removesuffix("/data/bigquery")
    allowed = SETTINGS | {whitelist: "hive.typecheck.on.insert"}
    (server := locked_down.start_hive(ports["root"], "allowing", file_system, allowed)).wait_until_listening()
    assert rig.publish(site={"hive": {"port": server.port}}).rows == 2
