"""Logins and a proxy, through Google's real clients. The token services and the proxy are stand-ins."""

import json
import socket
import socketserver
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import pytest

from bq2hive.sandbox import processes, webserver
from bq2hive.sandbox.processes import LOOPBACK

from rig import ids

ACCOUNT = "migrator@sandbox.iam.gserviceaccount.com"


@pytest.fixture
def proxy():
    """Tunnels to this machine alone. `asked` collects the addresses."""

    def pump(source, sink):
        with suppress(OSError):
            while block := source.recv(1 << 16):
                sink.sendall(block)
            sink.shutdown(socket.SHUT_WR)

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            address = self.rfile.readline().split()[1].decode()
            while self.rfile.readline().strip():
                pass
            server.asked.add(address)
            far = socket.create_connection((LOOPBACK, int(address.removeprefix("localhost:"))))
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=pump, args=(far, self.connection), daemon=True).start()
            pump(self.connection, far)

    with socketserver.ThreadingTCPServer((LOOPBACK, 0), Tunnel) as server:
        server.asked, server.daemon_threads, server.block_on_close = set(), True, False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def start_iam(rig, accepted_token):
    def generate_access_token(request):
        return {"accessToken": (rig.root / "tls/token").read_text(), "expireTime": "2999-01-01T00:00:00Z"}

    port = processes.free_port()
    routes = [("POST", f"/v1/projects/-/serviceAccounts/{ACCOUNT}:generateAccessToken", generate_access_token)]
    arguments = (rig.root, port, routes, webserver.Faults(), accepted_token)
    threading.Thread(target=webserver.serve, args=arguments, daemon=True).start()
    return f"https://localhost:{port}"


def test_a_run_as_another_account_through_a_proxy(rig, proxy):
    rig.load("t", "id INT64", ids(1, 2))
    (rig.folder / "token").write_text("planted-own-token")
    google = rig.settings["google"] | {
        "access_token_file": str(rig.folder / "token"),
        "iam_endpoint": start_iam(rig, "planted-own-token"),
        "proxy": f"http://{LOOPBACK}:{proxy.server_address[1]}",
    }
    assert rig.cli("run", rig.manifest("t"), site={"google": google}).returncode == 1
    done = rig.cli(
        "run", rig.manifest("t"), "--verbose", site={"google": google | {"impersonate": ACCOUNT}, "transfer": "gsutil"}
    )
    assert done.returncode == 0 and rig.rows("t") == [(1,), (2,)]
    assert "planted-own-token" not in done.stdout + done.stderr
    assert proxy.asked == {value.removeprefix("https://") for key, value in google.items() if key.endswith("endpoint")}


@pytest.fixture
def token_service():
    """`asked` collects the forms that were posted to it."""

    class Tokens(BaseHTTPRequestHandler):
        def do_POST(self):
            server.asked.append(dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode())))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"access_token": "granted", "expires_in": 3600}).encode())

    with ThreadingHTTPServer((LOOPBACK, 0), Tokens) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.hives("3.1")
@pytest.mark.parametrize("transfer", ["distcp", "auto"])
def test_the_copy_logs_in_with_secrets_from_a_credential_provider(rig, token_service, transfer):
    provider = f"jceks://hdfs/tmp/{rig.db}.jceks"
    secrets = {"fs.gs.auth.client.secret": "planted-secret", "fs.gs.auth.refresh.token": "planted-refresh"}
    for name, value in secrets.items():
        rig.hadoop("credential", "create", name, "-value", value, "-provider", provider)
    settings = {
        "fs.gs.auth.type": "USER_CREDENTIALS",
        "fs.gs.auth.client.id": "migration",
        "fs.gs.token.server.url": f"http://{LOOPBACK}:{token_service.server_address[1]}/token",
    }
    commands = rig.folder / "commands"
    site = rig.replace_program("hadoop", f'echo "$@" >>{commands}; exec $REAL "$@"')
    site["transfer"], site["distcp"] = transfer, {"credential_provider": provider, "settings": settings}
    rig.load("t", "id INT64", ids(1, 2))
    done = rig.cli("run", rig.manifest("t"), "--verbose", site=site)
    assert done.returncode == 0 and rig.rows("t") == [(1,), (2,)]
    assert {(form["client_secret"], form["refresh_token"]) for form in token_service.asked} == {tuple(secrets.values())}
    assert "planted" not in commands.read_text() + done.stdout + done.stderr
