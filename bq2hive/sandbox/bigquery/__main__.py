import sys
from pathlib import Path

from bq2hive.sandbox.bigquery.jobs import JobsApi
from bq2hive.sandbox.bigquery.read_api import start_read_api
from bq2hive.sandbox.bigquery.rest import TablesApi
from bq2hive.sandbox.webserver import Faults, serve

root, rest_port, grpc_port = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
faults, token = Faults(), (root / "tls" / "token").read_text()
read_api = start_read_api(root, grpc_port, faults, token)
serve(root, rest_port, [*TablesApi(root).routes(), *JobsApi(root, faults).routes()], faults, token)
