"""A table is begun before all is known of Hive or of its rows, and ends in the right encoding all the same."""

import logging

import pyarrow.parquet as pq
import pytest

from bq2hive.commands import staging
from bq2hive.core.values.encodings import ENCODINGS, EncodingSupport, HiveProfile

from rig import by_day, ids

pytestmark = pytest.mark.hives("3.1")
COLUMNS = "d DATE, s STRUCT<n INT64>"
NOON = "2024-01-15 12:00:00"


def test_a_wrong_guess_is_mended_without_reading_again_and_the_answer_stays_with_the_cluster(rig, monkeypatch, caplog):
    """Hive 3.1 reads neither timestamps as INT64 nor ZSTD."""
    wrong = HiveProfile((EncodingSupport(ENCODINGS["parquet-int64"]),), {"parquet": ("zstd",)})
    monkeypatch.setattr(staging, "assumed", lambda by_hive, version: wrong)
    caplog.set_level(logging.INFO, "bq2hive")
    site = {"warehouse": f"{rig.settings['warehouse']}/{rig.db}/own", "readers": ["hive"], "transfer": "auto"}
    for machine in ("first", "second"):
        rig.load(machine, "id INT64, seen TIMESTAMP", ids(1, seen=NOON))
        sessions = rig.calls("create_read_session")
        outcome = rig.publish(machine, site=site | {"state_dir": str(rig.folder / machine)})
        assert (outcome.encoding, rig.calls("create_read_session")) == ("parquet-int96", sessions + 1)
        assert rig.rows(machine, "CAST(seen AS STRING)") == [(NOON,)]
        assert caplog.text.count("Testing how this Hive") == 1
    rig.hadoop("fs", "-get", *rig.published_files("second"), rig.folder / "file")
    assert pq.read_metadata(rig.folder / "file").row_group(0).column(0).compression == "SNAPPY"


def test_what_the_first_rows_hold_decides_the_encoding_and_later_rows_have_the_files_converted(rig, caplog):
    """Hive 3.1's jobs read a Parquet struct whose fields are all NULL as NULL."""
    caplog.set_level(logging.INFO, "bq2hive")
    rig.load("warm", COLUMNS, [])
    rig.publish()
    plain, odd = {"s": {"n": 1}}, {"s": {}}
    site = {"tuning": {"read_bytes": 1}}
    for table, days in (("early", [odd, odd]), ("late", [plain] * 30 + [odd])):
        rig.load(table, COLUMNS, [row | {"d": f"2024-01-{day:02}"} for day, row in enumerate(days, 1)], **by_day("d"))
        assert rig.publish(table, site=site).encoding == "orc"
        assert {name[-4:] for name in rig.files(table)} == {".orc"} and len(rig.rows(table)) == len(days)
        assert (f"{table} needs the encoding" in caplog.text) == (table == "late")
