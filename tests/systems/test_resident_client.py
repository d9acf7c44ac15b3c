"""`transfer: auto`: one JVM on the master serves a small run, and anything else goes as it would without it."""

import hashlib
import socket
from contextlib import closing

import psutil
import pytest

from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import load_yaml
from bq2hive.sandbox import toolchain
from bq2hive.systems import copies
from bq2hive.systems.cluster import path_of
from bq2hive.systems.connections import Connections
from bq2hive.systems.resident_client import ResidentClient

from rig import by_day, ids

pytestmark = pytest.mark.hives("3.1")
GATEWAY = "py4j.GatewayServer"


@pytest.fixture
def started(rig):
    """Gives the commands of Hadoop that the master has started since the probe."""
    rig.load("warm", "id INT64", ids(1))
    rig.publish("warm")
    log, temp = rig.folder / "calls", rig.folder / "temp"
    temp.mkdir()
    script = f'echo "$1" >>{log}; [ "$1" = {GATEWAY} ] && [ -e {rig.folder}/broken ] && exit 1; exec $REAL "$@"'
    rig.site_changes = rig.replace_program("hadoop", script) | {"transfer": "auto"}
    rig.site_changes["master"]["temp_dir"] = str(temp)
    yield lambda: log.read_text().split()
    assert psutil.wait_procs(gateways(rig), 10)[1] == []


def gateways(rig):
    def is_ours(process):
        words = process.info["cmdline"] or []
        return GATEWAY in words and str(rig.folder) in " ".join(words)

    return list(filter(is_ours, psutil.process_iter(["cmdline"])))


def load_three(rig):
    for number in range(3):
        rig.load(f"t{number}", "id INT64, d DATE", ids(number, d="2024-01-01") + ids(9), **by_day("d"))


def assert_three_arrived(rig):
    assert [rig.rows(f"t{number}", "id") for number in range(3)] == [[(number,), (9,)] for number in range(3)]
    assert rig.staged() == []


@pytest.mark.parametrize("master", [{}, {"local": True}], ids=["by SSH", "on the master"])
def test_a_small_run_starts_one_jvm_and_keeps_the_warehouse_private(rig, started, master):
    private = f"{rig.settings['warehouse']}/{rig.db}/private"
    rig.hadoop("fs", "-mkdir", private)
    rig.hadoop("fs", "-chmod", "750", private)
    load_three(rig)
    rig.publish("t*", site={"warehouse": private, "master": master})
    assert_three_arrived(rig)
    assert started() == [GATEWAY]
    assert {line[:10] for line in rig.hadoop("fs", "-ls", "-R", private).splitlines()} == {"drwxr-x---", "-rw-r-----"}


def test_a_large_wave_goes_by_distcp(rig, started, monkeypatch):
    monkeypatch.setattr(copies, "MOST_WITHOUT_A_JOB", 10)
    load_three(rig)
    rig.publish("t*")
    assert_three_arrived(rig)
    assert started() == [GATEWAY, "distcp"]


def test_without_a_resident_client_the_tables_share_one_distcp(rig, started):
    (rig.folder / "broken").touch()
    load_three(rig)
    rig.publish("t*")
    assert_three_arrived(rig)
    assert started() == [GATEWAY, "fs", "distcp", "fs"]


def test_a_damaged_file_is_copied_again_by_a_client_that_was_killed_meanwhile(rig, started, monkeypatch):
    real_copy, calls = ResidentClient.copy, []

    def copy(self, source, target, sizes):
        finished = real_copy(self, source, target, sizes)
        calls.append(sizes)
        if len(calls) == 1:
            ((path, size),) = sizes.items()
            (rig.folder / "other").write_bytes(bytes(size))
            rig.hadoop("fs", "-put", "-f", rig.folder / "other", f"{target}/{path}")
            for process in gateways(rig):
                process.kill()
        return finished

    monkeypatch.setattr(ResidentClient, "copy", copy)
    rig.load("t", "id INT64", ids(7))
    rig.publish("t")
    assert (rig.rows("t"), len(calls), started()) == ([(7,)], 2, [GATEWAY] * 2)


def test_files_with_no_checksum_that_compares_are_hashed_in_the_same_jvm(rig, started):
    load_three(rig)
    rig.publish("t*", site={"warehouse": f"file://{rig.folder}"})
    assert_three_arrived(rig)
    assert started() == [GATEWAY]


def test_the_plan_shows_the_process_and_what_it_copies(rig, started):
    for site, copies_by_itself in (({}, True), ({"bandwidth": "1MB"}, False)):
        rig.cli("plan", rig.manifest(), "--out", out := rig.folder / f"plan{copies_by_itself}", site=site)
        script = (out / "copy.sh").read_text()
        assert GATEWAY in script and ("It also copies" in script) == copies_by_itself


def test_a_full_hdfs_is_named(rig, started):
    rig.hadoop("dfsadmin", "-setSpaceQuota", "1", f"/data/bigquery/{rig.db}")
    rig.load("t", "id INT64", ids(7))
    assert (
        "MAY NOT FIT"
        in rig.cli("plan", rig.manifest(), site={"warehouse": f"{rig.settings['warehouse']}/{rig.db}/new"}).stdout
    )
    outcome = rig.run("t")["t"]
    assert outcome.reason == "disk_full" and "\tat " not in outcome.error and rig.tables() == ["warm"]


def test_it_answers_nobody_without_its_token_and_leaves_nothing(rig, started):
    systems = Connections(load_yaml(rig.site(), Site))
    assert systems.cluster.listing(["/", "/no such $(file)"]) == {"/": None}
    (jvm,) = (process for process in gateways(rig) if process.name() == "java")
    (address,) = (link.laddr for link in jvm.net_connections() if link.status == psutil.CONN_LISTEN)
    with socket.create_connection(address) as stranger:
        stranger.sendall(b"c\nz:java.lang.System\ngetProperty\nsuser.name\ne\n")
        assert address.ip.endswith("127.0.0.1") and b"Authentication error" in stranger.recv(1000)
    shell = jvm.parent().parent()
    systems.close()
    assert psutil.wait_procs([shell], 10)[1] == [] and list((rig.folder / "temp").iterdir()) == []


@pytest.mark.parametrize("hive", ["2.3", "3.1"], ids=["Hadoop 2.10.2", "Hadoop 3.1.0"])
def test_an_old_hadoop_on_java_8_does_all_that_is_asked_of_it(rig, hive):
    """The source is a local folder, since the GCS connector needs Java 11."""
    jars, log = toolchain.jars(f"hive-{hive}", toolchain.HIVE_JARS[hive]), rig.folder / "calls"
    java = f'{toolchain.jdk(8)}/java -cp "{rig.root}/hadoop:{jars}/*:$HADOOP_CLASSPATH"'
    site = rig.replace_program("hadoop", f'echo "$1" >>{log}; exec {java} "$@"')
    warehouse, content = f"{rig.settings['warehouse']}/{rig.db}", b"rows" * 1000
    rig.hadoop("fs", "-mkdir", "-p", warehouse)
    (rig.folder / "wave/d=a%3Ab").mkdir(parents=True)
    (rig.folder / "wave/d=a%3Ab/file").write_bytes(content)
    site = load_yaml(rig.site(**site, transfer="auto", warehouse=warehouse), Site)
    with closing(Connections(site)) as systems:
        cluster, copy = systems.cluster, f"{warehouse}/d=a%3Ab/file"
        cluster.prepare()
        cluster.require_supported_hadoop()
        cluster.copies.from_the_bucket("wave", f"file://{rig.folder}/wave", {"d=a%3Ab/file": len(content)})
        assert cluster.crc32c([copy], 1) == {path_of(copy): None}  # it came with Hadoop 3.1.1
        assert cluster.sha256({copy: len(content)}) == {path_of(copy): hashlib.sha256(content).hexdigest()}
        cluster.write_text(f"{warehouse}/note", "\N{EURO SIGN}")
        assert cluster.read_text(f"{warehouse}/note") == "\N{EURO SIGN}" and cluster.space_left() > 0
        cluster.move({copy: f"{warehouse}/new/file"})
        cluster.remove([f"{warehouse}/note", f"{warehouse}/absent"])
        cluster.remove_if_empty([f"{warehouse}/d=a%3Ab", f"{warehouse}/new"])
        inside = path_of(warehouse)
        assert cluster.listing([warehouse], "-R") == {f"{inside}/new": None, f"{inside}/new/file": len(content)}
    assert log.read_text().split() == [GATEWAY]
