"""Under the stand-in for Ranger: the documented rights are enough and are all needed, and no mask is got round."""

import itertools
import re
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from bq2hive.commands import api
from bq2hive.commands.doctor import examine
from bq2hive.commands.doctor_hive import HiveLinks
from bq2hive.commands.resources import CommandResources
from bq2hive.core.errors import Failed
from bq2hive.sandbox import analyst
from bq2hive.sandbox.hadoop import WAREHOUSE
from bq2hive.sandbox.production import HIVE_LOGIN, POLICIES
from bq2hive.systems.hive import Hive

from rig import by_day, ids

pytestmark = [pytest.mark.hives("production-4.0"), pytest.mark.timeout(900)]
KILLED_RUN = Path(__file__).parents[1] / "killed_run.py"
DOCUMENTED = {
    name: re.findall(r"\w+", rights)
    for name, rights in re.findall(
        r"(?m)^\| `((?:DB|bq2hive_DB)\S*)` \| ([a-z, ]+) \|",
        (Path(__file__).parents[2] / "docs/security.md").read_text(),
    )
}
OF_OTHERS = [policy for policy in POLICIES if HIVE_LOGIN not in policy["users"]]
ON_THE_WAREHOUSE = {"users": [HIVE_LOGIN], "on": WAREHOUSE, "allow": ["all"]}
# Hive 4 needs no DROP on a target, and has no managed table here that it could UPDATE. A view has its own test.
ON_HIVE_4 = [
    (on, right)
    for on, rights in DOCUMENTED.items()
    for right in rights
    if (on, right) not in (("DB.TABLE", "drop"), ("DB.TABLE", "update"), ("DB.TABLE", "create"))
]


def grant_only_the_documented(rig, without=None, folder=True):
    policies = [
        {
            "users": [HIVE_LOGIN],
            "on": on.replace("DB", rig.db).replace("TABLE", "t"),
            "allow": [r for r in rights if (on, r) != without],
        }
        for on, rights in DOCUMENTED.items()
    ]
    rig.policies(*OF_OTHERS, *policies, *[ON_THE_WAREHOUSE] * folder)


def hive_links(rig, site, **defaults):
    """What `doctor` says of Hive and of the rights, without the links that start jobs."""
    manifest, settings = api.load(rig.manifest("t", **defaults), rig.site(**site or {}))
    told = []
    with CommandResources(settings, writes=True) as resources:
        links = HiveLinks(resources, None, manifest)
        for link in (links.server, links.rights):
            try:
                link()
            except Failed as error:
                told.append(str(error))
    return "\n".join(told)


def assert_stopped_before_reading(rig, words, site=None, force=False, **defaults):
    told = hive_links(rig, site, **defaults)
    assert re.search(words, told), (words, told)
    sessions, outcome = rig.calls("create_read_session"), rig.run("t", site=site, force=force, **defaults)["t"]
    assert outcome.reason == "permission_denied" and re.search(words, outcome.error), outcome.error
    assert rig.calls("create_read_session") == sessions
    return outcome.error


def test_the_sandboxs_login_has_the_documented_rights_and_no_other(rig):
    held = {policy["on"]: policy["allow"] for policy in POLICIES if HIVE_LOGIN in policy["users"]}
    documented = {re.sub("DB|TABLE", "*", on): rights for on, rights in DOCUMENTED.items()}
    assert held == documented | {WAREHOUSE: ["all"]}


@pytest.mark.long
def test_doctor_passes_with_the_documented_rights_and_then_so_does_the_run(rig):
    rig.load("t", "id INT64", ids(1))
    grant_only_the_documented(rig)
    manifest, site = api.load(rig.manifest("t", mode="append"), rig.site(transfer="distcp"))
    with closing(examine(site, None, manifest)) as findings:
        assert [finding for finding in findings if finding.status != "ok"] == []
    rig.publish("t", mode="append")
    rig.publish("t", mode="append", force=True)
    assert (rig.rows("t"), rig.tables(), rig.working_tables()) == ([(1,)], ["t"], [])


def test_without_any_one_right_doctor_names_it_and_a_run_reads_nothing(rig):
    rig.load("t", "id INT64", ids(1))
    grant_only_the_documented(rig, ("DB", "create"))
    assert_stopped_before_reading(rig, rf"\[CREATE\] privilege on \[{rig.db}\]")
    grant_only_the_documented(rig)
    rig.publish("t")
    for on, right in ON_HIVE_4[1:]:
        grant_only_the_documented(rig, (on, right))
        resource = re.escape(on.replace("DB", rig.db).replace("TABLE", "t").replace(".", "/").removesuffix("*"))
        error = assert_stopped_before_reading(
            rig, rf"\[{right.upper()}\] privilege on \[{resource}", force=True, mode="append"
        )
        assert ("bq2hive_run_*" in error and "t__bq2hive_*" in error) or (on, right) == ("DB.TABLE", "select"), error


@pytest.mark.long
@pytest.mark.hives("production-3.1")
def test_an_acid_table_on_hive_3_needs_update_and_drop(rig):
    rig.load("t", "id INT64", ids(1))
    grant_only_the_documented(rig)
    rig.publish("t", table_type="acid", mode="append")
    rig.load("t", "id INT64", ids(2))
    for right in ("update", "drop"):
        grant_only_the_documented(rig, ("DB.TABLE", right))
        assert_stopped_before_reading(
            rig, rf"\[{right.upper()}\] privilege on \[{rig.db}/t", table_type="acid", mode="append"
        )
    grant_only_the_documented(rig)
    rig.publish("t", table_type="acid", mode="append")
    assert rig.rows("t") == [(1,), (2,)]


@contextmanager
def warehouse_closed_to(rig, user, rights):
    rig.hadoop("fs", "-setfacl", "-m", f"user:{user}:{rights},default:user:{user}:{rights}", WAREHOUSE)
    rig.hadoop("fs", "-rm", "-r", "-f", f"{WAREHOUSE}/bq2hive-probe")
    try:
        yield
    finally:
        rig.hadoop("fs", "-rm", "-r", "-f", f"{WAREHOUSE}/bq2hive-probe")
        rig.hadoop("fs", "-setfacl", "-m", f"user:{user}:rwx,default:user:{user}:rwx", WAREHOUSE)


def test_without_a_right_on_the_cluster_doctor_names_it_and_a_run_reads_nothing(rig):
    rig.load("t", "id INT64", ids(1))
    rig.publish("t")
    grant_only_the_documented(rig, folder=False)
    assert_stopped_before_reading(
        rig, rf"(?s)\[ALL\] privilege on \[hdfs:.*HDFS policy for the user {HIVE_LOGIN}", force=True
    )
    grant_only_the_documented(rig)
    for user, rights in (("etl", "r-x"), ("hive", "---"), ("hive", "r-x")):
        with warehouse_closed_to(rig, user, rights):
            assert_stopped_before_reading(rig, f"setfacl -R -m user:{user}:rwx,", force=True, mode="append")
    assert_stopped_before_reading(
        rig, "queue closed", {"transfer": "distcp", "distcp": {"queue": "closed"}}, force=True
    )


def test_a_mask_or_filter_on_our_user_stops_an_append_and_a_merge(rig):
    entries = [{"source": "appended", "mode": "append"}, {"source": "merged", "mode": "merge", "keys": ["id"]}]

    def load(number):
        for name in ("appended", "merged"):
            rig.load(name, "id INT64, email STRING", ids(number, email="a@b"))

    load(1)
    rig.publish(*entries)
    load(2)
    for guard in ({"mask": {"email": "mask(email)"}}, {"filter": "id > 1"}):
        rig.policies(*POLICIES, {"users": [HIVE_LOGIN], "on": f"{rig.db}.*", **guard})
        assert {outcome.reason for outcome in rig.run(*entries).values()} == {"masked_in_hive"}
    assert rig.rows("appended") == rig.rows("merged") == [(1, "a@b")]
    rig.policies(*POLICIES)
    rig.publish(*entries)
    assert rig.rows("appended") == rig.rows("merged") == [(1, "a@b"), (2, "a@b")]


def mask_for_the_analyst(rig):
    ours = [policy for policy in POLICIES if "analyst" not in policy["users"]]
    masked = {"users": ["analyst"], "on": f"{rig.db}.t", "mask": {"email": "mask(email)"}}
    rig.policies(*ours, masked, {"users": ["analyst"], "on": f"{rig.db}.*", "allow": ["select"]})


def seen_by_the_analyst(rig):
    """The rows of each table, by the last word of its name."""
    tables = [f"{rig.db}.{name}" for name in rig.tables()] + [f"bq2hive_{rig.db}.{n}" for n in rig.working_tables()]
    seen = {}
    for table in (table for table in tables if "bq2hive_run_" not in table):
        try:
            seen[table.rpartition("_")[2]] = analyst.query(rig.root, f"SELECT * FROM {table}", user="analyst")
        except Failed as error:
            assert "Permission denied: user [analyst]" in error.cause
            seen[table.rpartition("_")[2]] = []
    return seen


@pytest.mark.parametrize(
    "options", [{"force": True}, pytest.param({"mode": "append", "route": "jdbc"}, marks=pytest.mark.long)], ids=str
)
def test_at_no_point_of_a_load_does_any_table_show_an_analyst_a_masked_value(rig, monkeypatch, options):
    """A kill leaves what stands after some statement, so the analyst looks after each."""
    rig.load("t", "id INT64, email STRING", ids(1, email="secret"))
    rig.publish(**options)
    mask_for_the_analyst(rig)
    real_run, looks = Hive._run, []

    def run(hive, sql, *arguments, **more):
        rows = real_run(hive, sql, *arguments, **more)
        if sql.startswith(("CREATE", "ALTER", "INSERT")) and "__bq2hive_" in sql[:200]:
            looks.append(seen_by_the_analyst(rig))
        return rows

    monkeypatch.setattr(Hive, "_run", run)
    rig.load("t", "id INT64, email STRING, more INT64", ids(2, email="secret"))
    rig.publish(**options)
    assert {"new", "old"} <= {name for look in looks for name in look}
    assert {row[1] for look in looks for rows in look.values() for row in rows} == {"xxxxxx"}


@pytest.mark.long
def test_after_no_kill_does_any_table_show_an_analyst_a_masked_value(rig):
    rig.load("t", "id INT64, email STRING, d DATE", ids(1, email="secret", d="2024-01-01"), **by_day("d"))
    rig.publish()
    mask_for_the_analyst(rig)
    arguments, looks = ["run", rig.manifest(), "--force", "--all", "--site", rig.site()], []
    # Points come in pairs, before and after each call. A run that ends by itself has passed them all.
    for point in itertools.count(2, 2):
        if not subprocess.run([sys.executable, KILLED_RUN, "SIGKILL", str(point), *arguments]).returncode:
            break
        looks.append(seen_by_the_analyst(rig))
        rig.run()
    print("KILLS", len(looks))
    assert {"new", "old"} <= {name for look in looks for name in look}
    assert {row[1] for look in looks for rows in look.values() for row in rows} == {"xxxxxx"}


def test_a_reload_writes_no_policy_and_finishes_a_swap_begun_beside_the_table(rig):
    rig.load("t", "id INT64", ids(1))
    rig.publish()
    interns = [{"users": ["intern"], "on": "*.*__bq2hive_*", "deny": ["select"]}]
    rig.policies(*POLICIES, *interns, {"users": [HIVE_LOGIN], "on": f"{rig.db}.*", "allow": ["all"]})
    before = (rig.root / "policies.json").read_text()
    assert [row[4] for row in rig.sql("SHOW GRANT ON TABLE t")].count("intern") == 0
    rig.sql("ALTER TABLE t RENAME TO t__bq2hive_old")
    assert [row[4] for row in rig.sql("SHOW GRANT ON TABLE t__bq2hive_old")].count("intern") == 1
    rig.publish(force=True)
    assert ((rig.root / "policies.json").read_text(), rig.tables(), rig.rows("t")) == (before, ["t"], [(1,)])


def test_what_the_settings_forbid_is_refused_before_reading(rig):
    rig.load("nulls", "id INT64, d DATE", [*ids(1, d="2024-01-01"), *ids(2, d=None)], **by_day("d"))
    rig.load("managed", "id INT64", ids(1))
    rig.load("acid", "id INT64", ids(1))
    entries = ["nulls", {"source": "managed", "table_type": "managed"}, {"source": "acid", "table_type": "acid"}]
    named = {"nulls": "hive.typecheck.on.insert", "managed": "hive.strict.managed.tables", "acid": "hive.txn.manager"}
    sessions, outcomes = rig.calls("create_read_session"), rig.run(*entries)
    assert all(named[name] in str(outcome.error) for name, outcome in outcomes.items()), outcomes
    assert rig.calls("create_read_session") == sessions
    manifest, site = api.load(rig.manifest(*entries), rig.site())
    with CommandResources(site, writes=True) as resources, pytest.raises(Failed) as told:
        HiveLinks(resources, None, manifest).settings()
    assert all(setting in str(told.value) for setting in named.values())
