"""The master's SSH server. It accepts the sandbox's own key and runs commands with the sandbox's tools."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import asyncssh

from bq2hive.sandbox.processes import LOOPBACK


def write_keys(folder: Path, port: int) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    for name in ("host_key", "user_key"):
        key = asyncssh.generate_private_key("ssh-ed25519")
        key.write_private_key(folder / name)
        key.write_public_key(folder / f"{name}.pub")
        (folder / name).chmod(0o600)
    (folder / "known_hosts").write_text(f"[{LOOPBACK}]:{port} {(folder / 'host_key.pub').read_text()}")


class _Server(asyncssh.SSHServer):
    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> bool:
        return dest_host == LOOPBACK


async def _pump(source: Any, sink: Any) -> None:
    with contextlib.suppress(OSError, asyncssh.Error):
        while chunk := await source.read(1 << 16):
            sink.write(chunk)
            await sink.drain()


async def _serve(root: Path, port: int) -> None:
    home = root / "master"
    env = {"PATH": f"{root / 'bin'}{os.pathsep}{os.defpath}", "HOME": str(home), "LANG": "C.UTF-8"}
    env |= {name: value for name, value in os.environ.items() if name == "HADOOP_USER_NAME"}

    async def run(session: asyncssh.SSHServerProcess[bytes]) -> None:
        pipe = asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_shell(
            session.command or "sh", stdin=pipe, stdout=pipe, stderr=pipe, cwd=home, env=env
        )

        async def feed() -> None:
            assert child.stdin
            await _pump(session.stdin, child.stdin)
            child.stdin.close()

        feeding = asyncio.create_task(feed())
        await asyncio.gather(_pump(child.stdout, session.stdout), _pump(child.stderr, session.stderr))
        session.exit(await child.wait())
        feeding.cancel()

    server = await asyncssh.listen(
        LOOPBACK,
        port,
        server_host_keys=[root / "ssh" / "host_key"],
        authorized_client_keys=str(root / "ssh" / "user_key.pub"),
        server_factory=_Server,
        process_factory=run,
        encoding=None,
        gss_host=None,
    )
    await server.wait_closed()


if __name__ == "__main__":
    asyncio.run(_serve(Path(sys.argv[1]), int(sys.argv[2])))
