"""Whole runs against secured servers. No planted secret may appear in any output or file."""

import getpass
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import asyncssh
import psutil
import pytest
import trustme

from bq2hive.core.config.site import Site, Ssh
from bq2hive.core.config.userfiles import load_yaml
from bq2hive.core.errors import Failed
from bq2hive.sandbox import lifecycle, processes
from bq2hive.systems.connections import Connections
from bq2hive.systems.ssh import SshConnection

import locked_down
from hard_values import long_table
from rig import Rig, by_day, command, ids

pytestmark = pytest.mark.cluster


@pytest.fixture
def root():
    """Outside pytest's own folder, which other users such as PostgreSQL's may not enter."""
    with tempfile.TemporaryDirectory(prefix="bq2hive-") as name, locked_down.servers_in(Path(name)) as folder:
        folder.chmod(0o755)
        yield folder


def run(rig, site, *options, **env):
    done = command(
        "run", rig.manifest(), "--site", rig.site(**site), "--json", "--verbose", *options, env=os.environ | env
    )
    assert locked_down.PASSWORD not in done.stdout + done.stderr and "Traceback" not in done.stderr
    (table,) = json.loads(done.stdout)["tables"]
    print(table["error"])
    return table


def query(rig, site, sql):
    systems = Connections(load_yaml(rig.site(**site), Site))
    try:
        return systems.hive.query(sql)
    finally:
        systems.close()


def file_system(rig):
    return rig.settings["warehouse"].removesuffix("/data/bigquery")


def assert_only_on_loopback(root):
    listening = {
        link.laddr.ip
        for p in processes.running(root)
        for link in p.net_connections()
        if link.status == psutil.CONN_LISTEN
    }
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1"}


def assert_logins_outlive_their_tickets(rig, hive, login):
    """Tickets last four seconds here. One's own are renewed, and those from a keytab are fetched again."""
    config = Path(os.environ["KRB5_CONFIG"])
    brief = config.with_name("brief.conf")
    brief.write_text(config.read_text().replace("[libdefaults]", "[libdefaults]\n ticket_lifetime = 4s"))
    cases = {"keytab": (hive | {"kinit": login}, 99), "renewed": (hive, 1), "left to expire": (hive, 99)}
    children = {}
    for name, (settings, renewal) in cases.items():
        env = os.environ | {"KRB5_CONFIG": str(brief), "KRB5CCNAME": f"FILE:{brief}.{len(children)}"}
        command = [
            sys.executable,
            Path(__file__).parents[1] / "two_logins.py",
            rig.site(hive=settings),
            str(renewal),
            login["keytab"],
        ]
        children[name] = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)
    reached = {name: child.communicate()[0].split() for name, child in children.items()}
    assert reached == {"keytab": ["first", "second"], "renewed": ["first", "second"], "left to expire": ["first"]}


def kerberos_over_http(rig, root):
    port = processes.free_port()
    settings = locked_down.kerberos_settings(root) | {
        "hive.server2.transport.mode": "http",
        "hive.server2.thrift.http.port": port,
        "hive.server2.thrift.port": port,
        "hive.server2.authentication.spnego.principal": f"HTTP/localhost@{locked_down.REALM}",
        "hive.server2.authentication.spnego.keytab": root / "all.keytab",
    }
    locked_down.start_hive(root, "http", file_system(rig), settings).wait_until_listening()
    url = f"jdbc:hive2://localhost:{port}/;transportMode=http;httpPath=cliservice;principal=hive/_HOST@{locked_down.REALM}"
    return {"host": None, "port": None, "url": url}


def test_kerberos_on_hdfs_and_hive(root, monkeypatch):
    env = locked_down.start_kdc(root)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    lifecycle.up(root / "sandbox", "3.1", "UTC", locked_down.kerberos_settings(root))
    try:
        rig, login = (
            Rig(root / "sandbox", "3.1", "secure", root),
            {"principal": "etl", "keytab": str(root / "all.keytab")},
        )
        rig.site_changes = {"transfer": "distcp"}
        rig.load("t", "id INT64, d DATE", ids(*range(3000), d="2024-01-01"), **by_day("d"))
        hive = {
            "host": None,
            "port": None,
            "url": f"jdbc:hive2://localhost:{rig.settings['hive']['port']}/;principal=hive/_HOST@{locked_down.REALM}",
        }
        master = {"setup": "export " + " ".join(f"{name}={value}" for name, value in env.items())}
        assert run(rig, {"hive": hive, "master": master})["reason"] == "kerberos"
        assert run(rig, {"hive": hive | {"kinit": login}, "master": master, "transfer": "auto"})["reason"] == "kerberos"
        assert run(rig, {"hive": hive | {"kinit": login}, "master": master})["reason"] == "kerberos"
        site = {"hive": hive | {"kinit": login}, "master": master | {"kinit": login}}
        table = run(rig, site, "--verify")
        assert (table["status"], table["rows"], table["error"]) == ("published", 3000, None)
        site |= {"hive": hive | {"executor": "jdbc"}, "transfer": "auto"}
        monkeypatch.setenv("KRB5CCNAME", f"FILE:{root}/tickets")
        locked_down.toolchain.call(["kinit", "-kt", root / "all.keytab", "etl"])
        table = run(rig, site, "--force", "--all", "--verify")
        assert (table["status"], table["error"]) == ("published", None)
        assert_only_on_loopback(root / "sandbox")
        assert_logins_outlive_their_tickets(rig, hive, login)
        over_http = kerberos_over_http(rig, root) | {"kinit": login}
        assert run(rig, site | {"hive": over_http}, KRB5CCNAME=env["KRB5CCNAME"])["status"] == "published"
    finally:
        lifecycle.down(root / "sandbox")


@pytest.mark.hives("3.1")
def test_tls_http_passwords_and_zookeeper(rig, root, monkeypatch):
    quorum, http_port = locked_down.start_zookeeper(root), processes.free_port()
    guarded = locked_down.tls_settings(root)
    guarded |= {"hive.server2.authentication": "CUSTOM", "hive.server2.custom.authentication.class": "FixedPassword"}
    found = {
        "hive.server2.support.dynamic.service.discovery": "true",
        "hive.zookeeper.quorum": quorum,
        "hive.server2.thrift.bind.host": "localhost",
    }
    over_http = {"hive.server2.transport.mode": "http", "hive.server2.thrift.http.path": "gateway/default/hive"}
    over_http |= dict.fromkeys(("hive.server2.thrift.http.port", "hive.server2.thrift.port"), http_port)
    binary = locked_down.start_hive(root, "binary", file_system(rig), guarded | found)
    locked_down.start_hive(root, "http", file_system(rig), guarded | over_http).wait_until_listening()
    binary.wait_until_listening()
    assert_only_on_loopback(root)
    monkeypatch.setenv("HIVE_PASSWORD", locked_down.PASSWORD)
    login = {
        "host": None,
        "port": None,
        "user": "etl",
        "password_env": "HIVE_PASSWORD",
        "ca_file": str(root / "ca.pem"),
    }
    by_zookeeper = login | {
        "url": f"jdbc:hive2://{quorum}/;serviceDiscoveryMode=zooKeeper;zooKeeperNamespace=hiveserver2"
    }
    by_http = login | {
        "url": f"jdbc:hive2://localhost:{http_port}/default;transportMode=http;httpPath=gateway/default/hive;ssl=true"
    }
    rig.load("t", "id INT64", ids(1, 2))
    rig.site_changes = {"state_dir": str(root / "state")}
    for hive in (by_zookeeper, by_http):
        assert run(rig, {"hive": hive})["error"] is None
        assert query(rig, {"hive": hive}, f"SELECT sum(id) FROM {rig.db}.t") == [(3,)]
        assert run(rig, {"hive": hive}, HIVE_PASSWORD="wrong")["reason"] == "hive_login"
    assert run(rig, {"hive": by_http | {"executor": "jdbc"}})["status"] == "unchanged"
    trustme.CA().cert_pem.write_to_path(root / "other.pem")
    for wrong in (
        {"ca_file": str(root / "other.pem")},
        {"ca_file": None},
        {"url": by_http["url"].replace("localhost", "127.0.0.1")},
    ):
        assert (
            run(rig, {"hive": {k: v for k, v in (by_http | wrong).items() if v or k != "ca_file"}})["reason"]
            == "hive_tls"
        )
    assert "hive.transport: http" in run(rig, {"hive": by_http | {"transport": "binary", "timeout": 1}})["error"]
    token = (rig.root / "tls/token").read_bytes()
    assert not [
        f
        for f in (root / "state").rglob("*.db")
        if locked_down.PASSWORD.encode() in f.read_bytes() or token in f.read_bytes()
    ]


@pytest.mark.hives("3.1")
def test_two_openssh_hops_with_hive_through_the_same_tunnel(rig, root):
    ports = {name: locked_down.start_openssh(root, name) for name in ("outer", "inner", "master")}
    key = asyncssh.read_private_key(root / "master/user_key")
    key.write_private_key(
        root / "master/user_key",
        "pkcs1-pem" if key.algorithm == b"ssh-rsa" else "openssh",
        passphrase=locked_down.PASSWORD,
    )
    (root / "known_hosts").write_text(
        "@cert-authority * ssh-ed25519 AAAA\n" + "".join((root / name / "known_hosts").read_text() for name in ports)
    )
    hosts = "".join(
        f"Host {name}\n Port {port}\n IdentityFile {root}/{name}/user_key\n" for name, port in ports.items()
    )
    common = f"Host *\n HostName 127.0.0.1\n User {getpass.getuser()}\n UserKnownHostsFile {root}/known_hosts\n"
    (root / "ssh_config").write_text(f"{hosts} ProxyJump outer,inner\n{common}")
    ssh = dict.fromkeys(rig.settings["ssh"]) | {
        "host": "master",
        "config_file": str(root / "ssh_config"),
        "passphrase_env": "PHRASE",
    }
    site = {
        "ssh": ssh,
        "master": {"setup": f"PATH={rig.root}/bin:$PATH"},
        "hive": {"via_ssh": True},
        "transfer": "auto",
    }
    rig.load("t", "id INT64", ids(1))
    assert run(rig, site, PHRASE=locked_down.PASSWORD)["error"] is None and rig.rows("t") == [(1,)]
    logs = {name: (root / f"logs/{name}.log").read_text() for name in ports}
    assert f"port {ports['master']}" in logs["inner"] and f"port {rig.settings['hive']['port']}" in logs["master"]
    assert len(set(re.findall(r"target 127.0.0.1 port (\d+)", logs["master"]))) == 2  # Hadoop's client is the other
    changed = (
        (root / "known_hosts")
        .read_text()
        .replace(*((root / name / "host_key.pub").read_text().split()[1] for name in ("inner", "outer")))
    )
    (root / "known_hosts").write_text(changed)
    assert run(rig, site, PHRASE=locked_down.PASSWORD)["reason"] == "ssh_host_key"


@pytest.mark.hives("3.1")
def test_a_master_that_forwards_no_port_copies_by_distcp(rig, root):
    port, log = locked_down.start_openssh(root, "master", "AllowTcpForwarding no"), root / "calls"
    ssh = {"port": port, "user": getpass.getuser(), "key_file": str(root / "master/user_key")}
    site = rig.replace_program("hadoop", f'echo "$1" >>{log}; exec $REAL "$@"') | {"transfer": "auto"}
    rig.load("t", "id INT64", ids(1))
    done = rig.cli("run", rig.manifest(), site=site | {"ssh": ssh | {"known_hosts": str(root / "master/known_hosts")}})
    assert rig.rows("t") == [(1,)] and "distcp" in log.read_text().split() and "prohibited" not in done.stderr


@pytest.mark.hives("3.1")
@pytest.mark.long
def test_a_narrow_postgresql_metastore_and_both_remedies(rig, root):
    settings, psql = locked_down.start_postgres_metastore(root)
    psql('ALTER TABLE "COLUMNS_V2" ALTER COLUMN "TYPE_NAME" TYPE varchar(4000)')
    server = locked_down.start_hive(root, "narrow", file_system(rig), settings)
    server.wait_until_listening()
    rig.site_changes = {"hive": {"port": server.port}}
    for name in ("as_json", "native"):
        rig.load(name, *long_table())
    sessions = rig.calls("create_read_session")
    refused = rig.run()["native"]
    assert (refused.reason, rig.calls("create_read_session")) == ("type_too_long", sessions)
    assert "up to 4,000 characters, and hits needs" in refused.error
    rig.publish("as_json", max_type_length=int(re.search(r"max_type_length: (\d+)", refused.error)[1]))
    psql(refused.error.partition("-- PostgreSQL")[2].partition("-- MySQL")[0])
    assert rig.publish("native").kept_as_text == {}
    assert query(rig, {}, f"SELECT hits[0].g1.a_rather_long_field_name_7 FROM {rig.db}.native") == [(1,)]
    assert query(
        rig, {}, f"SELECT get_json_object(hits[0].g1, '$.a_rather_long_field_name_7') FROM {rig.db}.as_json"
    ) == [("1",)]


def test_a_master_that_allows_only_gssapi(root):
    port = locked_down.start_openssh(
        root, "master", "PubkeyAuthentication no\nKbdInteractiveAuthentication no\nGSSAPIAuthentication yes"
    )
    login = {"key_file": root / "master/user_key", "known_hosts": root / "master/known_hosts"}
    with pytest.raises(Failed, match=r"only GSSAPI.*`master\.local: true`"):
        SshConnection(Ssh(host="127.0.0.1", port=port, **login)).start("true")
