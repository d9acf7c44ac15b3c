"""Credentials, HTTP sessions and error messages for all of Google's services."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import google.auth
import requests
import urllib3
from google.api_core import exceptions
from google.auth import exceptions as auth_exceptions
from google.auth.credentials import Credentials
from google.auth.transport.requests import AuthorizedSession, Request

from bq2hive.core.config.site import Google
from bq2hive.core.errors import Failed, Transient

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_PASSING_REASONS = {"rateLimitExceeded", "backendError", "internalError", "jobBackendError", "jobRateLimitExceeded"}
_LOGIN = "Run `gcloud auth application-default login`, or set `google.credentials_file`."


class SnapshotGone(Transient):
    """The table cannot be read as of the run's snapshot time any more."""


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


@contextmanager
def errors(doing: str, permission: str = "") -> Iterator[None]:
    try:
        yield
    except (exceptions.Unauthorized, auth_exceptions.DefaultCredentialsError, auth_exceptions.RefreshError) as error:
        raise Failed(f"{doing}: Google did not accept the login ({_brief(error)}).", _LOGIN, "google_login") from error
    except exceptions.GoogleAPICallError as error:
        raise _from_api(doing, permission, error) from error
    except requests.exceptions.SSLError as error:
        remedy = "Behind a proxy that inspects TLS, name its CA in `google.ca_file`."
        raise Failed(f"{doing}: {_brief(error)}", remedy, "google_unreachable") from error
    except (requests.RequestException, urllib3.exceptions.HTTPError, auth_exceptions.TransportError) as error:
        cause = f"{doing}: cannot reach Google ({type(error).__name__})."
        raise Transient(cause, "Check the network and `google.proxy`.", "google_unreachable") from error


def _from_api(doing: str, permission: str, error: exceptions.GoogleAPICallError) -> Failed:
    details = [detail for detail in error.errors if isinstance(detail, dict)]
    message = f"{doing}: {(details[0].get('message') if details else None) or _brief(error.message)}"
    message = message.rstrip(".") + "."
    passing = (exceptions.TooManyRequests, exceptions.ServerError, exceptions.Aborted, exceptions.Cancelled)
    if isinstance(error, passing) or any(detail.get("reason") in _PASSING_REASONS for detail in details):
        return Transient(message, "Run again later.", "google_unavailable")
    if "snapshot time" in message.lower() or "time travel" in message.lower():
        return SnapshotGone(message, "Run again.", "snapshot_expired")
    if isinstance(error, exceptions.NotFound):
        return Failed(message, "Check the project, the dataset and the table, and their letter case.", "not_found")
    if isinstance(error, exceptions.Forbidden):
        return Failed(message, f"The login needs {permission}." if permission else "", "permission_denied")
    return Failed(message, reason="google_rejected")


def _brief(error: object) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:400]
