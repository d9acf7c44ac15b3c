"""Masked columns reach Hive masked, and nothing that was withheld comes back by accident."""

import pytest

from bq2hive.core.errors import UsageError
from bq2hive.sandbox.loading import parse_fields

from personal_data import hashed, stored_bytes
from rig import by_day, ids

COLUMNS = "id INT64, d DATE, email STRING, phone STRING, home STRUCT<street STRING, zip INT64>, aliases ARRAY<STRING>"
MASK = {"id": "hash", "email": "hash", "phone": "nullify", "home.street": "hash", "aliases": "hash"}
pytestmark = pytest.mark.cluster


def person(number, day="2024-01-01"):
    home = {"street": f"clear-street-{number}", "zip": number}
    return {
        "id": number,
        "d": day,
        "email": f"clear{number}@x",
        "phone": "clear-phone",
        "home": home,
        "aliases": ["clear-a"],
    }


@pytest.mark.hives("4.0")
@pytest.mark.parametrize("route", ["files", "jdbc"])
def test_hashes_are_those_of_hmac_and_verify_covers_them(rig, route):
    fields = parse_fields(COLUMNS)
    fields[2]["policyTags"] = fields[3]["policyTags"] = {"names": ["personal"]}
    rig.load("t", fields, [person(7), {"id": 8, "aliases": ["clear-b"]}])
    rig.publish(mask=MASK, route=route)
    assert rig.rows("t", "home.zip, id, email, phone, home.street, aliases[0]") == [
        (7, hashed(7), hashed("clear7@x"), None, hashed("clear-street-7"), hashed("clear-a")),
        (None, hashed(8), None, None, None, hashed("clear-b")),
    ]
    assert rig.verify(mask=MASK, route=route)["t"].status == "verified"
    stored = stored_bytes(rig)
    assert b"clear" not in stored and hashed("clear7@x").encode() in stored


def test_a_masked_partition_column_names_no_partition_and_no_unit(rig):
    rig.load("t", "id INT64, born DATE", ids(1, born="1980-05-17"), requirePartitionFilter=True, **by_day("born"))
    outcome = rig.publish(mask={"born": "hash"})
    assert rig.rows("t") == [(1, hashed("1980-05-17"))] and "1980" not in str(outcome.to_json()["notes"])
    assert "PARTITION" not in "".join(outcome.ddl) and rig.run(mask={"born": "hash"})["t"].status == "unchanged"


def test_defaults_apply_where_the_column_is_and_a_typo_stops_everything(rig, monkeypatch):
    rig.load("with", "id INT64, Email STRING, ssn STRING", ids(1, Email="a@b", ssn="1"))
    rig.load("without", "id INT64", ids(1))
    with pytest.raises(UsageError, match="Did you mean `email`"):
        rig.run(mask={"emial": "hash"})
    monkeypatch.setenv("BQ2HIVE_MASK_KEY", "too short")
    with pytest.raises(UsageError, match="16 bytes"):
        rig.run(mask={"email": "hash"})
    monkeypatch.undo()
    options = {"mask": {"email": "hash"}, "exclude": ["ssn"]}
    assert rig.cli("run", rig.manifest(**options), "--table", "without").returncode == 0
    assert f"New in Hive: {rig.db}.with." in rig.cli("run", rig.manifest(**options)).stdout
    assert (rig.rows("`with`"), rig.rows("without")) == ([(1, hashed("a@b"))], [(1,)])


def test_whatever_was_withheld_stays_so(rig):
    withholding = {"exclude": ["ssn"], "where": "id > 1", "mask": {"email": "hash"}}
    rig.load("t", "id INT64, email STRING, ssn STRING", ids(1, 2, email="a@b", ssn="1"))
    rig.publish(**withholding)
    for key in withholding:
        forgetful = {name: value for name, value in withholding.items() if name != key}
        assert rig.run(**forgetful)["t"].reason == "would_expose"
    assert rig.plan(**withholding | {"where": "id > 1 OR id < 0"})["t"].reason == "would_expose"
    assert rig.plan(**withholding | {"where": "id > 1 AND id < 9"})["t"].status == "planned"
    rig.load("t", "id INT64, mail STRING, ssn STRING", ids(1, 2, mail="a@b", ssn="1"))
    assert "under a new name" in rig.run(**withholding)["t"].error
    assert rig.rows("t") == [(2, hashed("a@b"))]
    rig.publish(force=True)
    rig.publish(exclude=["ssn"])
    assert rig.cli_json("rollback", rig.manifest(), "--all")[1]["t"]["reason"] == "would_expose"


@pytest.mark.hives("3.1", "4.0", "spark")
@pytest.mark.long("spark", "3.1")
def test_a_new_mask_reaches_the_rows_that_only_hive_has_and_leaves_no_clear_copy(rig):
    for rows in ([person(1), person(2, "2024-01-02"), {"id": 3, "d": "2024-01-01"}], [person(2, "2024-01-02")]):
        rig.load("t", COLUMNS, rows, **by_day("d"))
        rig.publish(missing="keep")
    refusal = rig.run(missing="keep", mask=MASK)["t"]
    assert refusal.reason == "kept_rows" and "outside arrays" in refusal.error
    rig.load("t", COLUMNS, [person(2, "2024-01-02"), person(4, "2024-01-03")], **by_day("d"))
    options = {"missing": "keep", "mask": MASK | {"aliases": "nullify"}}
    assert any("INSERT OVERWRITE" in sql for sql in rig.plan(**options)["t"].ddl)
    rig.publish(**options)
    assert rig.rows("t", "home.zip, id, email, phone, home.street, aliases") == [
        *((n, hashed(n), hashed(f"clear{n}@x"), None, hashed(f"clear-street-{n}"), None) for n in (1, 2, 4)),
        (None, hashed(3), None, None, None, None),
    ]
    assert rig.hive == "spark" or b"clear" not in stored_bytes(rig).replace(b"__bq2hive_clear", b"")
    assert (rig.tables(), rig.run(**options)["t"].status, rig.verify(**options)["t"].status) == (
        ["t"],
        "unchanged",
        "verified",
    )
    assert rig.cli_json("rollback", rig.manifest(), "--all")[1]["t"]["reason"] == "no_previous_load"
