"""Outside systems that fail: each gives one clear message or is ridden out, and the published table stays whole."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from bq2hive.core.config.site import Master, Site
from bq2hive.core.config.userfiles import load_yaml
from bq2hive.sandbox import processes, sshd, toolchain
from bq2hive.steps.transfer import transfer
from bq2hive.systems.connections import Connections
from bq2hive.systems.shell import Shell

from rig import by_day, ids


@pytest.fixture
def published(rig):
    """A table that Hive holds as (1,) and that has since become (2,) in BigQuery."""
    rig.load("t", "id INT64", ids(1))
    rig.publish()
    rig.load("t", "id INT64", ids(2))
    return rig


@pytest.mark.parametrize("status", [429, 503])
def test_passing_errors_from_google_are_ridden_out(rig, status):
    rig.load("t", "id INT64, d DATE", ids(*range(5000), d="2024-01-01"), **by_day("d"))
    calls = ("list_tables", "get_table", "query", "insert_job", "get_query_results", "create_read_session", "read_rows")
    rig.faults(
        *({"call": call, "status": status, "times": 2} for call in calls),
        {"call": "send_rows", "after": 1, "status": status},
    )
    rig.faults({"call": "insert_object", "status": status, "times": 2}, service="storage")
    sessions = rig.calls("create_read_session")
    rig.publish()
    assert rig.calls("create_read_session") == sessions + 3
    assert rig.sql("SELECT count(*), count(DISTINCT id) FROM t") == [(5000, 5000)]


def test_an_expired_session_starts_again_with_no_gap_or_repeat(rig):
    rig.load("t", "id INT64", ids(*range(5000)))
    rig.faults({"call": "send_rows", "after": 3, "status": 412, "matching": rig.db})
    rig.publish(site={"tuning": {"large_table_bytes": 1000}})
    assert rig.sql("SELECT count(*), count(DISTINCT id) FROM t") == [(5000, 5000)]
    assert len(rig.files()) == len(rig.published_files("t"))


def test_an_expired_snapshot_is_replaced_by_a_new_one(published):
    published.faults(
        {"call": "create_read_session", "status": 400, "message": "Invalid snapshot time", "matching": published.db}
    )
    published.publish()
    assert published.rows("t") == [(2,)]


@pytest.mark.parametrize("resource", [{}, by_day("d")])
def test_a_large_table_does_not_pay_twice_for_what_was_read(rig, resource):
    rig.load("t", "id INT64, d DATE", [{"id": n, "d": f"2024-01-{n % 4 + 1:02}"} for n in range(4000)], **resource)
    site = {"tuning": {"large_table_bytes": 1000, "read_bytes": 100, "workers": 1}}
    rig.faults({"call": "read_rows", "after": 2, "status": 403, "matching": rig.db, "times": 99})
    assert rig.run(site=site)["t"].reason == "permission_denied"
    staged = set(rig.staged())
    rig.faults()
    rig.publish(site=site)
    reused = {name.rpartition("/")[2] for name in staged} & {
        name.rpartition("/")[2] for name in rig.published_files("t")
    }
    assert len(reused) == len(staged) > 0
    assert rig.sql("SELECT count(*), count(DISTINCT id) FROM t") == [(4000, 4000)] and rig.staged() == []


@pytest.fixture
def slow_reads(monkeypatch):
    """As if each piece of a table took longer to read than to copy."""
    send_ahead = transfer.Waves.send_ahead

    def send_and_wait(*arguments):
        (copy := send_ahead(*arguments)).result()
        return copy

    monkeypatch.setattr(transfer, "_LINGER_SECONDS", 0)
    monkeypatch.setattr(transfer.Waves, "send_ahead", send_and_wait)


@pytest.mark.hives("spark", "3.1")
@pytest.mark.long("3.1")
def test_a_large_table_crosses_the_link_while_it_is_read(rig, slow_reads):
    rig.load("warm", "id INT64", 1)
    rig.publish()
    rig.load("t", "id INT64, d DATE", [{"id": n, "d": f"2024-01-{n % 4 + 1:02}"} for n in range(4000)], **by_day("d"))
    site = {"tuning": {"large_table_bytes": 1000, "read_bytes": 100, "workers": 1}}
    site["transfer"] = "sftp" if rig.hive == "spark" else "distcp"
    rig.faults({"call": "read_rows", "after": 2, "status": 403, "matching": rig.db, "times": 99})
    assert rig.run("t", site=site)["t"].reason == "permission_denied"
    assert rig.files("t") and rig.tables() == ["warm"]
    rig.faults()
    rig.publish("t", site=site)
    assert rig.sql("SELECT count(*), count(DISTINCT id) FROM t") == [(4000, 4000)]
    assert len(rig.files("t")) == len(rig.published_files("t"))


def test_a_refused_table_leaves_nothing_that_was_sent_ahead(rig, slow_reads):
    rig.load("warm", "id INT64", 1)
    rig.publish()
    days = ids(1, d="2024-01-01") + ids(2, d="2024-01-02") + ids(2**40, d="2024-01-03")
    rig.load("t", "id INT64, d DATE", days, **by_day("d"))
    log = rig.folder / "log"
    site = rig.replace_program("hadoop", f'echo "$@" >>{log}; exec $REAL "$@"')
    site["tuning"] = {"large_table_bytes": 1, "read_bytes": 1, "workers": 1}
    assert rig.run("t", site=site, types={"id": "int"})["t"].status == "refused"
    assert "-put" in log.read_text() and rig.files() == rig.files("warm")


def test_rows_that_do_not_match_the_sources_count_are_not_published(published):
    path = max((published.root / "bigquery/sandbox" / published.db / "t").glob("*.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"numRows": "7"}))
    assert published.run()["t"].reason == "count_mismatch"
    assert published.rows("t") == [(1,)] and published.staged() == []


DAMAGES = {
    "flip": "printf X | dd of=$file bs=1 seek=9 conv=notrunc",
    "truncate": "truncate -s -1 $file",
    "lose": "rm $file",
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_file_that_is_damaged_on_the_way_is_copied_again(published, damage):
    once = published.folder / "once"
    harm = f"touch {once}; file=$(find tree -type f); {DAMAGES[damage]}"
    script = f'case "$*" in *-put*) [ -e {once} ] || {{ {harm}; }};; esac'
    published.publish(site=published.replace_program("hadoop", f'{script}; exec $REAL "$@"'))
    assert once.exists() and published.rows("t") == [(2,)]


@pytest.mark.hives("3.1")
def test_a_file_that_is_always_damaged_on_hdfs_is_never_published(published):
    script = f'case "$*" in *-put*) file=$(find tree -type f); {DAMAGES["flip"]};; esac; exec $REAL "$@"'
    site = published.replace_program("hadoop", script) | {"transfer": "sftp", "tuning": {"attempts": 1}}
    assert published.run(site=site)["t"].reason == "checksum_mismatch"
    assert published.rows("t") == [(1,)]


def test_checkers_that_run_side_by_side_do_not_garble_each_other(rig):
    slowly = (
        r"""shift 3; for path; do printf %s "$path"; sleep 0.01; printf '\tCOMPOSITE-CRC32C\t%s\n' "${path#/}"; done"""
    )
    systems = Connections(load_yaml(rig.site(**rig.replace_program("hadoop", slowly)), Site))
    sums = [f"{number:08x}" for number in range(40)]
    found = systems.cluster.crc32c([f"/{digits}" for digits in sums], files=10_000)
    systems.close()
    assert found == {f"/{digits}": digits for digits in sums}


def test_a_missing_checksum_fails(published):
    site = published.replace_program("sha256sum", "cat >/dev/null; echo none") | {"tuning": {"attempts": 1}}
    assert published.run(site=site)["t"].reason == "checksum_mismatch"


@pytest.mark.hives("3.1")
def test_a_full_hdfs_leaves_the_table_whole(published):
    folder = f"/data/bigquery/{published.db}"
    published.hadoop("dfsadmin", "-setSpaceQuota", "1", folder)
    within = {"warehouse": f"{published.settings['warehouse']}/{published.db}/not/there"}
    assert "MAY NOT FIT" in published.cli("plan", published.manifest(), site=within).stdout
    outcome = published.run(site={"transfer": "sftp"})["t"]
    assert outcome.reason == "disk_full" and published.rows("t") == [(1,)]
    published.hadoop("dfsadmin", "-clrSpaceQuota", folder)
    published.publish()


@pytest.mark.hives("3.1")
def test_a_dropped_ssh_connection_while_distcp_goes_on(published, monkeypatch):
    """The second copy must wait for the first, which nobody is listening to any more."""
    log = published.folder / "log"
    script = f'[ "$1" = distcp ] || exec $REAL "$@"; echo start >>{log}; $REAL "$@" >/dev/null 2>&1; echo end >>{log}'
    real_start, dropped = Shell.run, []

    def run_and_drop(self, script, *more, **options):
        if "distcp" in script and not dropped:
            dropped.append(threading.Timer(1, self._ssh.close).start())
        return real_start(self, script, *more, **options)

    monkeypatch.setattr(Shell, "run", run_and_drop)
    published.publish(site=published.replace_program("hadoop", script) | {"transfer": "distcp"})
    assert log.read_text().split() == ["start", "end", "start", "end"] and published.rows("t") == [(2,)]


@pytest.mark.hives("3.1")
@pytest.mark.parametrize(("version", "hive"), [("2.10.2", "2.3"), ("3.1.0", "3.1")])
def test_an_old_distcp_without_the_fast_options(published, version, hive):
    """It gets our options and does the copy. Only the source is a local folder, since the connector needs Java 11."""
    distcp = toolchain.jars("old-distcp", toolchain.JarSet((f"org.apache.hadoop:hadoop-distcp:{version}",)))
    hadoop, folder = toolchain.jars(f"hive-{hive}", toolchain.HIVE_JARS[hive]), published.folder
    shutil.copy(published.root / "hadoop/log4j.properties", folder)  # it logs what is wrong
    path = f"{folder}:{distcp}/*:{hadoop}/log4j-1.2.17.jar:{hadoop}/*"
    script = f"""[ "$1" = distcp ] || exec $REAL "$@"
shift; echo "$*" >>{folder}/calls
for word; do
  shift
  case $word in gs://*) rm -rf {folder}/wave; $REAL fs -get "$word" {folder}/wave; word=file://{folder}/wave;; esac
  set -- "$@" "$word"
done
exec {toolchain.jdk(8)}/java -cp '{path}' org.apache.hadoop.tools.DistCp "$@"
"""
    site = {"transfer": "distcp", "distcp": {"queue": "etl"}, "bandwidth": "5MB"}
    published.publish(site=published.replace_program("hadoop", script) | site)
    assert ["-direct" in call for call in (folder / "calls").read_text().splitlines()] == [True, False]
    assert published.rows("t") == [(2,)]


def test_a_hadoop_older_than_2_7_is_refused_before_reading(rig):
    rig.load("t", "id INT64", ids(1))
    site = rig.replace_program("hadoop", '[ "$1" = version ] || exec $REAL "$@"; echo Hadoop 2.6.5')
    sessions, outcome = (
        rig.calls("create_read_session"),
        rig.run(site=site | {"state_dir": str(rig.folder / "new")})["t"],
    )
    assert (outcome.reason, rig.calls("create_read_session")) == ("too_old", sessions)


def test_each_broken_link_gets_one_message_and_no_traceback(published):
    rig, other = published, published.folder / "keys"
    rig.load("second", "id INT64", ids(1))
    sshd.write_keys(other, rig.settings["ssh"]["port"])
    (other / "empty").touch()
    (other / "token").write_text("wrong")
    cases = {
        "refused the SSH login": {"ssh": {"key_file": str(other / "user_key")}},
        "is not in known_hosts": {"ssh": {"known_hosts": str(other / "empty")}},
        "is not the one in known_hosts": {"ssh": {"known_hosts": str(other / "known_hosts")}},
        "`hadoop` was not found": {"master": {"setup": "PATH=/usr/bin:/bin"}},
        "on the master has 1.0 KiB free": rig.replace_program("df", "echo disk 1 0 0 100% / | sed s/' 0 100'/' 1 100'/")
        | {"tuning": {"attempts": 1}},
        "Cannot reach Hive": {"hive": {"port": processes.free_port()}},
        "did not accept the login": {"google": {"access_token_file": str(other / "token")}},
        "bucket does not exist": {"transfer": "gsutil", "staging": "gs://no-such-bucket"},
    }
    rig.load("t", "id INT64", 2000)
    for words, site in cases.items():
        done = rig.cli("run", rig.manifest("t", "second"), site=site)
        assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
        assert words in done.stdout and done.stdout.count("FAILED") <= 1 + ("bucket" in words), done.stdout
    assert rig.rows("t") == [(1,)]


@pytest.mark.parametrize("over_ssh", [True, False])
def test_a_command_that_floods_both_outputs_returns_its_telling_lines(rig, over_ssh):
    site = load_yaml(rig.site(), Site)
    shell = Connections(site).shell if over_ssh else Shell(Master(), None)
    noise = "yes 'INFO all is well' | head -c 5000000"
    finished = shell.run(f"{noise} >&2; echo >&2; echo 'Error: the cause' >&2; {noise}; {noise} >&2; exit 1")
    assert (finished.status, len(finished.output), finished.telling_lines()) == (1, 5_000_000, "  Error: the cause")


@pytest.mark.cluster
def test_a_login_shell_that_is_tcsh():
    text = "it's!! \\n $HOME `x`\n%s"
    command = Shell(Master(setup="greeting=hello\ntrue"), None).command(
        f'echo "$greeting $#"\nprintf %s {shlex.quote(text)}'
    )
    done = subprocess.run(["tcsh", "-f", "-c", command], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split("\n", 1)[1]) == (0, f"hello 0\n{text}")


def test_a_deleted_state_file_doubles_nothing(published):
    state = {"state_dir": str(published.folder / "fresh")}
    assert published.plan(site=state)["t"].action == "reload"
    published.publish()
    assert published.run(site=state)["t"].status == "unchanged" and published.rows("t") == [(2,)]


def start_run(rig, site):
    """A run that is stopped in the middle of its copy, for as long as the file `hold` exists."""
    hold, reached = rig.folder / "hold", rig.folder / "reached"
    hold.touch()
    script = f'case "$*" in *-put*) touch {reached}; while [ -e {hold} ]; do sleep 0.1; done;; esac; exec $REAL "$@"'
    arguments = ["run", rig.manifest(), "--site", rig.site(**rig.replace_program("hadoop", script) | site)]
    child = subprocess.Popen([sys.executable, "-m", "bq2hive", *arguments], stderr=subprocess.PIPE, text=True)
    while not reached.exists():
        assert child.poll() is None
        time.sleep(0.05)
    return child, hold


def test_a_second_run_says_who_holds_the_table_and_ctrl_c_lets_go(published):
    child, hold = start_run(published, {})
    refused = published.run()["t"]
    assert refused.reason == "locked" and f"process {child.pid}" in refused.error
    child.send_signal(signal.SIGINT)
    assert "Traceback" not in child.communicate()[1] and child.returncode == 130
    hold.unlink()
    assert (published.rows("t"), published.tables()) == ([(1,)], ["t"])
    published.publish()


def test_a_run_on_another_machine_holds_until_it_stops_renewing(published, monkeypatch):
    child, hold = start_run(published, {"tuning": {"lease_seconds": 4}})
    monkeypatch.setattr("bq2hive.steps.publish.lease._machine", lambda: "another")
    time.sleep(5)
    assert published.run()["t"].reason == "locked"
    child.send_signal(signal.SIGSTOP)  # frozen, as on a laptop that sleeps
    time.sleep(5.5)
    published.load("t", "id INT64", ids(3))
    published.publish()
    hold.unlink()
    child.send_signal(signal.SIGCONT)
    child.communicate()
    assert child.returncode == 1 and published.rows("t") == [(3,)]


@pytest.mark.hives("2.3")
def test_a_run_outlives_a_restart_of_hiveserver2(published):
    child, hold = start_run(published, {"transfer": "sftp"})
    server = psutil.Process(int((published.root / "pids/hive").read_text().split()[0]))
    command = server.cmdline()
    server.terminate()
    server.wait()
    processes.start(published.root, "hive", published.settings["hive"]["port"], command).wait_until_listening()
    hold.unlink()
    child.communicate()
    assert (child.returncode, published.rows("t"), published.tables()) == (0, [(2,)], ["t"])


def test_migrated_files_are_no_more_readable_than_the_warehouse(rig):
    warehouse = rig.folder / "warehouse"
    warehouse.mkdir(mode=0o750)
    rig.load("t", "id INT64", ids(1))
    rig.publish(
        site={
            "warehouse": f"file://{warehouse}",
            "ssh": None,
            "master": {"local": True, "setup": f"PATH={rig.root}/bin:$PATH"},
        }
    )
    assert {path.stat().st_mode & 0o027 for path in warehouse.rglob("*") if path.suffix != ".crc"} == {0}


def test_doctor_goes_the_whole_way_and_finds_workers_that_cannot_copy(rig):
    site = {"transfer": "gsutil", "state_dir": str(rig.folder / "state")}
    done = rig.cli("doctor", "--database", rig.db, site=site)
    assert done.returncode == 0 and "parquet-int64 is right" in done.stdout, done.stdout
    script = '[ "$1" = distcp ] || exec $REAL "$@"; echo \'Error: No FileSystem for scheme "gs"\' >&2; exit 25'
    done = rig.cli(
        "doctor", "--database", rig.db, site=site | rig.replace_program("hadoop", script) | {"transfer": "auto"}
    )
    assert done.returncode == 1 and re.search("FAILED +transfer", done.stdout) and "on every worker" in done.stdout
    assert re.search("ok +Hive  ", done.stdout) and rig.tables() == []
