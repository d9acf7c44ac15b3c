"""This process's Kerberos tickets: the user's own, or ones from a keytab. Either are kept fresh through a long run."""

from __future__ import annotations

import atexit
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from bq2hive.core.config.site import Keytab
from bq2hive.core.errors import Failed

_REMEDY = "Run `kinit`, or set `hive.kinit`; check `hive.service_principal`."
_RENEW_SECONDS = 1800
_lock = threading.Lock()


def log_in(keytab: Keytab | None) -> None:
    """Called before each new connection. An open connection outlives the ticket that opened it."""
    with _lock:
        if keytab is None:
            _keep_renewing()
            return
        os.environ["KRB5CCNAME"] = _private_cache()
        if _run("klist", "-s").returncode:
            done = _run("kinit", "-kt", os.path.expanduser(keytab.keytab), keytab.principal)
            if done.returncode:
                raise Failed(f"Kerberos login failed: {done.stderr.strip()}.", "Check `hive.kinit`.", "kerberos")


def negotiate_token(service: str) -> str:
    with errors():
        gssapi = _gssapi()
        _, context = gssapi.authGSSClientInit(service)
        gssapi.authGSSClientStep(context, "")
        return str(gssapi.authGSSClientResponse(context))


def require_package() -> None:
    _gssapi()


@contextmanager
def errors(*others: type[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, others) and type(error).__module__ != "kerberos":
            raise
        causes = [part[0] for part in error.args if isinstance(part, tuple)] or [str(error)]
        raise Failed(f"Kerberos login failed: {causes[-1]}.", _REMEDY, "kerberos") from None


def _gssapi() -> Any:
    try:
        import kerberos
    except ImportError:
        remedy = 'Install the extra, which needs the krb5 headers and a compiler: pip install "bq2hive[kerberos]"'
        raise Failed("`auth: kerberos` needs the Python package `kerberos`.", remedy, "missing_extra") from None
    return kerberos


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    if not shutil.which(command[0]):
        raise Failed(f"`{command[0]}` is not on the PATH.", "Install the MIT Kerberos client tools.", "kerberos")
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


@cache
def _private_cache() -> str:
    folder = tempfile.mkdtemp(prefix="bq2hive-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return f"FILE:{folder}/tickets"


@cache
def _keep_renewing() -> None:
    def renew() -> None:
        while shutil.which("kinit"):
            time.sleep(_RENEW_SECONDS)
            _run("kinit", "-R")

    threading.Thread(target=renew, daemon=True).start()
