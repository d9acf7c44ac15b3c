"""Beeline's jdbc:hive2:// URL, as the keys of the site's `hive` section."""

from __future__ import annotations

import re
from typing import Any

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


def address_in(url: str) -> str:
    """The hosts and ports of any driver's URL. The rest of it may hold secrets."""
    found = re.match(r"[\w:]*?:(?://|@)(?:[^/;?#]*@)?([\w.:,\[\]-]+)", url)
    return found[1] if found else "the host of `hive.jdbc.url`"


def without_secrets(text: str, url: str) -> str:
    """Drivers quote the URL in their messages, whole or in pieces."""
    text = text.replace(url, address_in(url)) if url else text
    secrets = re.findall(r"(?i)(?:password|pwd|secret|token|key)\w*=([^;&]+)", url) + re.findall(r":([^:/;@]+)@", url)
    for secret in sorted(secrets, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
    return text
