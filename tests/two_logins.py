"""two_logins.py SITE RENEWAL_SECONDS KEYTAB: logs in to Hive, and again once a four-second ticket has run out."""

import subprocess
import sys
import time
from pathlib import Path

from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import load_yaml
from bq2hive.systems import hive_thrift, kerberos  # noqa: F401  (imported now, so as not to use up the ticket)
from bq2hive.systems.connections import Connections

site, renewal, keytab = sys.argv[1:]
kerberos._RENEW_SECONDS = float(renewal)
hive = Connections(load_yaml(Path(site), Site)).hive
subprocess.run(["kinit", "-r", "1h", "-kt", keytab, "etl"], check=True)
for login, pause in (("first", 7), ("second", 0)):
    hive.databases()
    print(login, flush=True)
    hive.close()
    time.sleep(pause)
