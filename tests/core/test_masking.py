"""Masks, the files of values that people save, and what counts as showing more."""

import hmac
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bq2hive.core.config.manifest import Manifest
from bq2hive.core.config.value_files import load_values
from bq2hive.core.errors import UsageError
from bq2hive.core.model.schema import Field
from bq2hive.core.values.masking import Masking, hashes
from bq2hive.sandbox.loading import parse_fields

KEY = b"sixteen bytes ok"


def hashed(text):
    return hmac.new(KEY, text if isinstance(text, bytes) else text.encode(), "sha256").hexdigest()


@given(st.lists(st.none() | st.binary(max_size=200), max_size=8), st.binary(min_size=16, max_size=150))
def test_hashes_are_those_of_hmac(messages, key):
    expected = [None if message is None else hmac.new(key, message, "sha256").hexdigest() for message in messages]
    assert hashes(pa.array(messages, pa.binary()), key).to_pylist() == expected


def test_every_type_is_hashed_by_its_text():
    cases = {
        "n INT64": (7, hashed("7")),
        "b BYTES": (b"\0\xff", hashed(b"\0\xff")),
        "d DATE": (date(1980, 1, 2), hashed("1980-01-02")),
        "m NUMERIC": (Decimal("1.500"), hashed("1.5")),
        "t TIMESTAMP": (datetime(2024, 1, 15, 12, tzinfo=UTC), hashed("2024-01-15 12:00:00+00")),
        "a ARRAY<STRING>": (["x", "é"], [hashed("x"), hashed("é")]),
        "s STRUCT<k INT64>": ({"k": 1}, hashed('{"k":1}')),
    }
    fields, names = tuple(map(Field.from_api, parse_fields(", ".join(cases)))), [name[0] for name in cases]
    rows = pa.table({name: [value, None] for name, (value, _) in zip(names, cases.values(), strict=True)})
    masked = Masking(dict.fromkeys(names, "hash"), KEY).apply(rows, fields).to_pylist()
    assert masked == [dict(zip(names, (wanted for _, wanted in cases.values()), strict=True)), dict.fromkeys(names)]


def test_an_entrys_masks_add_to_the_defaults():
    defaults = {"mask": {"Email": "hash"}, "exclude": "ssn"}
    entries = [
        {"source": "a.b", "mask": {"phone": "NULLIFY"}, "exclude": ["x"]},
        {"source": "a.c", "mask": {}, "exclude": []},
    ]
    manifest = Manifest.model_validate({"defaults": defaults, "tables": entries})
    adding, opting_out = (entry.over(manifest.defaults) for entry in manifest.tables)
    assert (adding.mask, adding.exclude) == ({"email": "hash", "phone": "nullify"}, ["ssn", "x"])
    assert adding.its_own(adding.withheld) == {"phone", "x"} and not opting_out.withheld


@pytest.mark.parametrize(
    "saved",
    [
        "a@x.de\nO'Neil, Pat\n".replace("O'Neil, Pat", '"O\'Neil, Pat"'),
        "\ufeffEmail\r\n a@x.de \r\n\r\nO'Neil, Pat\r\n",
        "Requests of May;;\n;;\nticket;EMAIL;note\n1;a@x.de;\n2;O'Neil, Pat;urgent\n;;\n",
        'id,email\r1,a@x.de\r2,"O\'Neil, Pat"',
        'email,note\na@x.de,"asked by\nother@x.de"\n"O\'Neil, Pat",\n',
        'a@x.de;;\n"O\'Neil, Pat";;\n',
    ],
)
def test_a_file_of_values_as_people_save_it(tmp_path, saved):
    (tmp_path / "values").write_bytes(saved.encode())
    assert list(load_values(tmp_path / "values", "contact.email").values()) == ["a@x.de", "O'Neil, Pat"]


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (b"secret@x.de,other@x.de\n", ":1: this line may hold one value or several"),
        ("secret".encode("utf-16"), "not UTF-8"),
        (b"email\n\n", "holds no value"),
        (b"".join(b"secret%d\n" % n for n in range(10_001)), "limit of 10,000"),
    ],
    ids=lambda case: case[:12] if isinstance(case, str) else "",
)
def test_a_doubtful_file_of_values_is_refused_without_quoting_it(tmp_path, saved, words):
    (tmp_path / "values").write_bytes(saved)
    with pytest.raises(UsageError, match=words) as caught:
        load_values(tmp_path / "values", "email")
    assert "secret" not in str(caught.value)
