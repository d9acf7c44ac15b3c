"""Beeline's jdbc:hive2:// URL, to and from the keys of the site's `hive` section."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bq2hive.core.site import Hive

_URL = re.compile(r"jdbc:hive2://(?P<hosts>[^/;?#]+)(?:/[^;?#]*)?(?P<session>;[^?#]*)?(?:\?(?P<conf>[^#]*))?(?:#.*)?")
_SAME_MEANING = {
    "transportmode": "transport",
    "httppath": "http_path",
    "ssl": "tls",
    "user": "user",
    "principal": "service_principal",
    "zookeepernamespace": "zookeeper_namespace",
}


def settings_from_url(url: str) -> dict[str, Any]:
    match = _URL.fullmatch(url.strip())
    if not match:
        raise ValueError("`url` should look like jdbc:hive2://host:10000/default;key=value")
    session = {key.lower(): value for key, value in _pairs(match["session"]).items()}
    if any("password" in key for key in session):
        raise ValueError("take the password out of `url`; name its variable in `password_env`")
    settings: dict[str, Any] = {_SAME_MEANING[key]: value for key, value in session.items() if key in _SAME_MEANING}
    if session.get("servicediscoverymode", "").lower() == "zookeeper":
        settings["zookeeper"] = match["hosts"]
    else:
        host, _, port = match["hosts"].partition(":")
        settings |= {"host": host, "port": port or 10000}
    if "principal" in session:
        settings["auth"] = "kerberos"
    elif session.get("auth", "").lower() == "nosasl":
        settings["auth"] = "nosasl"
    return settings | {"settings": _pairs(match["conf"])}


def _pairs(text: str | None) -> dict[str, str]:
    return {key: value for key, _, value in (item.partition("=") for item in (text or "").split(";") if item)}


def url_from_settings(hive: Hive) -> str:
    """For Apache's driver. The password is passed beside the URL, never in it."""
    session = (
        {"serviceDiscoveryMode": "zooKeeper", "zooKeeperNamespace": hive.zookeeper_namespace} if hive.zookeeper else {}
    )
    if hive.transport == "http":
        session |= {"transportMode": "http", "httpPath": hive.http_path}
    if hive.auth == "kerberos":
        # The driver insists on a realm, and then takes the right one from the Kerberos configuration.
        principal = hive.service_principal + "@REALM" * ("@" not in hive.service_principal)
        principal = principal.replace("_HOST", hive.host or "_HOST")
        session |= {"principal": principal, "kerberosAuthType": "fromSubject"}
    session |= {"auth": "noSasl"} if hive.auth == "nosasl" else {}
    session |= {"ssl": "true"} if hive.tls else {}
    return f"jdbc:hive2://{hive.zookeeper or hive.address}/default" + "".join(f";{k}={v}" for k, v in session.items())
