import sys
from pathlib import Path

from bq2hive.sandbox.bigquery.read_api import start_read_api
from bq2hive.sandbox.bigquery.rest import RestApi
from bq2hive.sandbox.bigquery.store import Store
from bq2hive.sandbox.webserver import Faults, serve

root, rest_port, grpc_port = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
store, faults, token = Store(root), Faults(), (root / "tls" / "token").read_text()
read_api = start_read_api(root, grpc_port, store, faults, token)
serve(root, rest_port, RestApi(store).routes(), faults, token)
