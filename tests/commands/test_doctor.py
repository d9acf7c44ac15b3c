"""`doctor` names each missing permission, and its canary each broken assumption."""

import json
import re
from contextlib import closing
from itertools import islice
from pathlib import Path

import pytest

from bq2hive.commands import api
from bq2hive.commands.canary import assumptions, canary
from bq2hive.commands.doctor import examine
from bq2hive.sandbox.rules import ROLES

from rig import by_day, ids

# A run does without the one that tells a dataset's location.
# The roles hold these too, but a run does without them.
SPARE = {"bigquery.datasets.get", "bigquery.routines.list", "bigquery.routines.get", "bigquery.models.list"}
NEEDED = sorted({permission for held in ROLES.values() for permission in held} - SPARE)


def google_links(rig, with_manifest=True):
    manifest, site = api.load(rig.manifest("t"), rig.site(transfer="gsutil"))
    with closing(examine(site, rig.db, manifest if with_manifest else None)) as links:
        return {finding.link: finding for finding in islice(links, 4)}


def test_the_sandboxs_login_has_the_documented_roles_and_no_other():
    page = (Path(__file__).parents[2] / "docs/security.md").read_text().partition("## The cluster")[0]
    documented = set(re.findall(r"(?m)^\| `([\w./]+)`", page))
    of_other_logins = {"roles/storage.objectViewer", "roles/iam.serviceAccountTokenCreator"}
    assert documented - of_other_logins == set(ROLES)


@pytest.mark.parametrize("permission", NEEDED)
def test_without_a_permission_doctor_names_it_and_how_to_grant_it(rig, permission):
    rig.load("t", "id INT64, d DATE", ids(1, d="2024-01-01"), **by_day("d"))
    rig.google_rules(without=[permission])
    told = " ".join(finding.detail for finding in google_links(rig).values() if finding.status == "failed")
    role = next(role for role, held in ROLES.items() if permission in held)
    assert f"The login needs {permission}." in told and re.search(f"gcloud .*add-iam-policy-binding .*{role}", told)


def test_doctor_names_all_that_a_table_lacks_in_one_go_and_needs_no_manifest_for_it(rig):
    rig.load("t", "id INT64", ids(1))
    assert {finding.status for finding in google_links(rig).values()} == {"ok"}
    lacking = ["bigquery.rowAccessPolicies.list", "bigquery.tables.getData"]
    rig.google_rules(without=lacking)
    for with_manifest in (True, False):
        told = google_links(rig, with_manifest)["tables"].detail
        assert all(f"needs {permission}." in told for permission in lacking) and "gcloud iam roles create" in told


def test_the_canary_holds_in_the_sandbox_for_under_a_cent_and_leaves_nothing(rig):
    billed, staged = rig.calls("billed bytes"), rig.calls("insert_object", "storage")
    left_by_others = rig.staged("bq2hive-probe")
    done = rig.cli("doctor", "--canary", "--json", site={"transfer": "gsutil"})
    found = {link["link"]: link["status"] for link in json.loads(done.stdout)["links"]}
    expected = {trial.__name__: "held" for trial in assumptions.TRIALS}
    assert (done.returncode, found) == (0, expected | dict.fromkeys(assumptions.BEYOND_THE_CANARY, "not tried"))
    stated = float(re.search(r"at most \$([\d.]+\d)", done.stderr)[1])
    assert 0 < (rig.calls("billed bytes") - billed) / 2**40 * 6.25 <= stated < 0.01
    assert rig.calls("insert_object", "storage") > staged and rig.staged("bq2hive-probe") == left_by_others
    assert not list((rig.root / "bigquery/sandbox/bq2hive_temp").glob("bq2hive_canary*"))


@pytest.mark.parametrize("assumption", [trial.__name__ for trial in assumptions.TRIALS])
def test_the_canary_finds_the_assumption_that_is_broken(rig, assumption):
    rig.google_rules(broken=[assumption])
    _, site = api.load(rig.manifest(), rig.site())
    broken = {finding.link: finding.detail for finding in canary.try_assumptions(site) if finding.status == "broken"}
    # Every reading is checked against the row count, so without that the others fail too.
    assert assumption in broken and (len(broken) == 1 or assumption == "row_count"), broken
    assert not re.search("sandbox|bq2hive_temp", str(broken))


def test_a_canary_that_may_not_make_tables_blames_no_assumption(rig):
    rig.google_rules(without=["bigquery.tables.create"])
    done = rig.cli("doctor", "--canary")
    assert done.returncode == 1 and "BROKEN" not in done.stdout and "roles/bigquery.dataEditor" in done.stdout
