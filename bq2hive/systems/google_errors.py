"""Each of Google's errors as a cause, a remedy and whether trying again can help."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

import requests
import urllib3
from google.api_core import exceptions
from google.auth import exceptions as auth_exceptions

from bq2hive.core.errors import Failed, NeedsNewPlan, Throttled, Transient
from bq2hive.systems.google_permissions import Need

Meaning = tuple[type[Failed], str, str]
"""The kind of failure, our reason code, and the remedy."""
_LOGIN = "Run `gcloud auth application-default login`, or set `google.credentials_file`."
_PASSING: Meaning = (Transient, "google_unavailable", "Run again later.")
_THROTTLED: Meaning = (Throttled, "google_unavailable", "Run again later, or lower `tuning.workers`.")
_BILLING: Meaning = (
    Failed,
    "google_billing",
    "Link a billing account to that project, or name another in `bigquery.billing_project`.",
)
_PERIMETER: Meaning = (
    Failed,
    "google_perimeter",
    "No role will help: run inside the VPC Service Controls perimeter, or ask its owner for an ingress or egress rule.",
)
_NOT_FOUND: Meaning = (Failed, "not_found", "Check the project, the dataset and the table, and their letter case.")
# A job's reason comes before its status, since the client gives 500 to every reason that it does not know.
_BY_REASON: dict[str, Meaning] = {
    "SERVICE_DISABLED": (Failed, "google_api_disabled", "Enable that API with `gcloud services enable`."),
    "BILLING_DISABLED": _BILLING,
    "SECURITY_POLICY_VIOLATED": _PERIMETER,
    "billingNotEnabled": _BILLING,
    "policyViolation": _PERIMETER,
    "vpcServiceControls": _PERIMETER,
    "quotaExceeded": (Failed, "google_quota", "Have that quota raised, or run again once it has been replenished."),
    "responseTooLarge": (Failed, "result_too_large", "Set `bigquery.temp_dataset`."),
    "bytesBilledLimitExceeded": (Failed, "query_too_costly", "Raise `bigquery.max_bytes_billed` in the site file."),
    "resourcesExceeded": (Failed, "google_rejected", "Save the query's result as a table, and move that instead."),
    "invalidQuery": (Failed, "google_rejected", "Check the entry's `where`, or the view's own SQL."),
    "rateLimitExceeded": _THROTTLED,
    "jobRateLimitExceeded": _THROTTLED,
    **dict.fromkeys(("backendError", "internalError", "jobBackendError", "jobInternalError"), _PASSING),
    "tableUnavailable": _PASSING,
    "notFound": _NOT_FOUND,
}
# These have no reason of their own.
_BY_WORDS: dict[str, Meaning] = {
    r"Invalid (snapshot time|time travel timestamp)": (NeedsNewPlan, "snapshot_expired", "Run again."),
    r"Drive credentials": (
        Failed,
        "permission_denied",
        "Share the file with the login, and give a user's login the scope "
        "https://www.googleapis.com/auth/drive.readonly with `gcloud auth application-default login --scopes`.",
    ),
    r"requester pays": (Failed, "google_billing", "To pay for reading it, set `google.paying_project`."),
    r"was not found in location": (
        Failed,
        "not_found",
        "Check the dataset's name, and that every dataset of the query and `bigquery.temp_dataset` share a location.",
    ),
}


@contextmanager
def errors(doing: str, need: Need | None = None) -> Iterator[None]:
    try:
        yield
    except (exceptions.Unauthorized, auth_exceptions.DefaultCredentialsError, auth_exceptions.RefreshError) as error:
        raise Failed(f"{doing}: Google did not accept the login ({_brief(error)}).", _LOGIN, "google_login") from error
    except exceptions.GoogleAPICallError as error:
        raise _from_api(doing, need, error) from error
    except requests.exceptions.SSLError as error:
        remedy = "Behind a proxy that inspects TLS, name its CA in `google.ca_file`."
        raise Failed(f"{doing}: {_brief(error)}", remedy, "google_unreachable") from error
    except (
        ConnectionError,
        requests.RequestException,
        urllib3.exceptions.HTTPError,
        auth_exceptions.TransportError,
    ) as error:
        cause = f"{doing}: cannot reach Google ({type(error).__name__})."
        raise Transient(cause, "Check the network and `google.proxy`.", "google_unreachable") from error


def _from_api(doing: str, need: Need | None, error: exceptions.GoogleAPICallError) -> Failed:
    details = [detail for detail in error.errors if isinstance(detail, dict)]
    message = _brief((details[0].get("message") if details else None) or error.message)
    reasons = [str(error.reason), *(str(detail.get("reason")) for detail in details)]
    meanings = [meaning for words, meaning in _BY_WORDS.items() if re.search(words, message)]
    meanings += [_BY_REASON[reason] for reason in reasons if reason in _BY_REASON]
    kind, reason, remedy = meanings[0] if meanings else _by_status(error, need.remedy(message) if need else "")
    failure = kind(f"{doing}: {message.rstrip('.')}.", remedy, reason)
    if isinstance(failure, Throttled):
        asked = [detail.retry_delay for detail in error.details if hasattr(detail, "retry_delay")]
        failure.delay = asked[0].ToMilliseconds() / 1000 if asked else None
    return failure


def _by_status(error: exceptions.GoogleAPICallError, granting: str) -> Meaning:
    if isinstance(error, exceptions.TooManyRequests):
        return _THROTTLED
    if isinstance(error, exceptions.ServerError | exceptions.Aborted | exceptions.Cancelled) or error.code == 408:
        return _PASSING
    if isinstance(error, exceptions.NotFound):
        return _NOT_FOUND
    if isinstance(error, exceptions.Forbidden):
        return Failed, "permission_denied", granting
    return Failed, "google_rejected", "`bq2hive doctor --canary` shows whether Google behaves as bq2hive expects."


def _brief(error: object) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:400]
