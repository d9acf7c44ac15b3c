"""A site's first probe runs beside the first reads, and other machines then need none."""

import logging

import pyarrow.parquet as pq
import pytest

from bq2hive.commands import staging
from bq2hive.core.values.encodings import ENCODINGS, EncodingSupport, HiveProfile

from rig import ids

pytestmark = pytest.mark.hives("3.1")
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
