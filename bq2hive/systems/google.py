"""Credentials and HTTP sessions for all of Google's services."""

from __future__ import annotations

from typing import Any

import google.auth
import requests
from google.auth.credentials import Credentials
from google.auth.transport.requests import AuthorizedSession, Request

from bq2hive.core.config.site import Google
from bq2hive.core.errors import Failed
from bq2hive.systems.google_errors import errors

# BigQuery reads a table over Google Sheets with the caller's own token.
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform", "https://www.googleapis.com/auth/drive.readonly"]


def credentials(settings: Google) -> Credentials:
    from google.oauth2 import credentials as tokens
    from google.oauth2 import service_account

    found: Any
    with errors("Loading Google credentials"):
        if settings.access_token_file:
            found = tokens.Credentials(settings.access_token_file.read_text().strip())
        elif settings.credentials_file:
            try:
                found = service_account.Credentials.from_service_account_file(settings.credentials_file, scopes=_SCOPES)
            except ValueError:
                remedy = "For any other kind of credentials, set GOOGLE_APPLICATION_CREDENTIALS instead."
                raise Failed(
                    f"{settings.credentials_file} is not a service-account key.", remedy, "google_login"
                ) from None
        else:
            found, _ = google.auth.default(_SCOPES)
    if not settings.impersonate:
        return found
    from google.auth import impersonated_credentials

    path = f"/v1/projects/-/serviceAccounts/{settings.impersonate}:generateAccessToken"
    endpoint = settings.iam_endpoint and settings.iam_endpoint + path
    return impersonated_credentials.Credentials(found, settings.impersonate, _SCOPES, iam_endpoint_override=endpoint)


class _Adapter(requests.adapters.HTTPAdapter):
    """Puts the site's CA and proxy above the environment's, which a session's own settings are not."""

    def __init__(self, settings: Google) -> None:
        super().__init__(pool_maxsize=256)
        self._settings = settings

    def send(self, request: Any, **options: Any) -> Any:
        if self._settings.ca_file:
            options["verify"] = str(self._settings.ca_file)
        if self._settings.proxy:
            options["proxies"] = {"https": self._settings.proxy}
        return super().send(request, **options)


def token_request(settings: Google) -> Request:
    plain = requests.Session()
    plain.mount("https://", _Adapter(settings))
    return Request(plain)


def session(settings: Google, login: Credentials) -> AuthorizedSession:
    authorized = AuthorizedSession(login, auth_request=token_request(settings))
    authorized.mount("https://", _Adapter(settings))
    return authorized
