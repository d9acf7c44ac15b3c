"""Tables that share a copy to the cluster."""

import threading
from types import SimpleNamespace

from bq2hive.core.config.site import Site
from bq2hive.core.plan.records import StagedFile
from bq2hive.core.stored.ledger import new_id
from bq2hive.steps.transfer import transfer

SITE = Site.model_validate(
    {"bigquery": {"project": "p"}, "hive": {"host": "h"}, "ssh": "m", "transfer": "sftp", "warehouse": "hdfs:///w"}
)


def test_a_table_that_is_still_writing_can_use_the_link_for_the_probe(monkeypatch):
    """With sftp there is one copy at a time, and the table that finished first must not wait with the link in hand."""
    shipped = []
    monkeypatch.setattr(transfer, "_LINGER_SECONDS", 0)
    monkeypatch.setattr(transfer.Shipper, "ship", lambda self, wave, files, *_: shipped.append(files) or set())
    waves = transfer.Waves(
        SITE,
        SimpleNamespace(prepare=lambda: None, copies=SimpleNamespace(get_ready=lambda: None)),
        None,
        lambda *_: None,
    )

    def deliver(path, own_wave=None):
        with waves.join(own_wave) as member:
            member.deliver([StagedFile(path, (), 0, 0, "", "", ())])

    quick, probe = (
        threading.Thread(target=deliver, args=args, daemon=True) for args in (["quick"], ["probe", new_id()])
    )
    with waves.join():
        quick.start()
        quick.join(0.3)
        probe.start()
        probe.join(10)
        assert [files[0].path for files in shipped] == ["probe"]
    quick.join(10)
    assert len(shipped) == 2
