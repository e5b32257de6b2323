"""Everything that needs Google's libraries, which are slow to import."""

import errno
import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import google.auth
import requests
from google.auth import compute_engine, exceptions
from google.auth.compute_engine import _metadata
from google.auth.credentials import AnonymousCredentials, Signing
from google.auth.transport.requests import AuthorizedSession, Request
from google.oauth2 import credentials as user
from google.oauth2 import service_account

from warmfs.errors import TransientError, UnsupportedError
from warmfs.filesystems.gcs._options import Options
from warmfs.filesystems.gcs._principal import LOG_IN
from warmfs.plugins._http import Response

# google-auth looks for the metadata server for 12 s. Off Google Cloud, that is how long a user
# without credentials would wait to be told.
_PROBE_SECONDS = 2
_CLIENT_TOKEN_SECONDS = 30.0


class NoAccountError(PermissionError):
    """There is a metadata server, but it has no service account: on Colab, say."""


class _BoundedRequest(Request):
    seconds: float
    status = 0
    """Of the latest reply, or 0 if the latest request got none."""
    settings: dict[str, Any]
    """For `requests`, which lets the environment override those of a session."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kwargs["timeout"] = min(kwargs.get("timeout") or self.seconds, self.seconds)
        self.status = 0
        reply = super().__call__(*args, **kwargs | self.settings)  # type: ignore[no-untyped-call]
        self.status = reply.status
        return reply


def _bounded(session: requests.Session, options: Options, seconds: float) -> _BoundedRequest:
    request = _BoundedRequest(session)
    request.seconds = seconds
    request.settings = {
        "verify": options.ca_bundle,
        "proxies": {"https": options.proxy} if options.proxy else None,
    }
    return request


@contextmanager
def token_requests(options: Options, seconds: float) -> Iterator[Request]:
    """A transport for google-auth. Its errors leave the block as `OSError`s."""
    # A session of its own each time: refreshes are rare, and a kept one would cross a fork.
    with requests.Session() as session:
        request = _bounded(session, options, seconds)
        try:
            yield request
        except exceptions.GoogleAuthError as error:
            # Later arguments hold the token server's whole reply.
            message = f"could not get a Google access token: {error.args[0] if error.args else ''}"
            # The status decides: google-auth marks no failure of federation or impersonation as
            # retryable, and calls any refusal by the metadata server a TransportError.
            causes = (error, error.__cause__)
            in_transit = any(isinstance(cause, exceptions.TransportError) for cause in causes)
            if in_transit and request.status == 404:
                raise NoAccountError(f"no Google credentials were found. {LOG_IN}") from None
            unreachable = (
                in_transit and request.status < 400 and "CERTIFICATE_VERIFY_FAILED" not in message
            )
            if error.retryable or unreachable or Response(request.status, {}).transient:
                raise TransientError(message) from None
            raise PermissionError(f"{message.rstrip('.')}. {LOG_IN}") from None
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            if not request.status:
                raise
            # google-auth trusts the reply to have the right shape.
            message = f"the token server's reply is malformed ({type(error).__name__})"
            raise OSError(errno.EPROTO, message) from None


def load_credentials(options: Options, request: Request) -> Any:
    """The principal's Credentials, or None if there are none and that is allowed."""
    principal = options.principal
    if principal.kind == "object":
        credentials = principal.value
        if getattr(credentials, "requires_scopes", False):
            scoped = isinstance(credentials, service_account.Credentials)
            return credentials.with_scopes([options.scope]) if scoped else credentials
        return credentials
    credentials = None
    if principal.kind == "info":
        credentials = _from_info(principal.value, options, request)
    elif principal.kind == "saved":
        credentials = _from_gcsfs_cache(principal.value, options)
    if credentials is None and principal.ambient and _on_google(request, principal.kind):
        credentials = compute_engine.Credentials()
    if credentials is None and not principal.optional:
        raise PermissionError(f"no Google credentials were found. {LOG_IN}")
    if principal.ambient and hasattr(credentials, "with_quota_project_from_environment"):
        return credentials.with_quota_project_from_environment()
    return credentials


def _from_info(info: Mapping[str, Any], options: Options, request: Request) -> Any:
    try:
        kind = info.get("type") or ("service_account" if "private_key" in info else None)
        if kind == "service_account":
            return service_account.Credentials.from_service_account_info(
                info, scopes=[options.scope]
            )
        if kind in ("authorized_user", None):
            # No scopes: asking for others than the user granted is refused.
            return user.Credentials(
                None,
                refresh_token=info["refresh_token"],
                client_id=info["client_id"],
                client_secret=info["client_secret"],
                token_uri=info.get("token_uri", "https://oauth2.googleapis.com/token"),
                quota_project_id=info.get("quota_project_id")
                if options.principal.ambient
                else None,
            )
        # Signing a URL through IAM needs the wide scope.
        scopes = ["https://www.googleapis.com/auth/cloud-platform"]
        if options.access != "full_control":
            scopes = [options.scope]
        return google.auth.load_credentials_from_dict(dict(info), scopes, request=request)[0]
    except KeyError as error:
        raise PermissionError(f"the Google credentials lack the field {error}") from None
    except (ValueError, TypeError) as error:
        # Only google-auth's own message is known not to quote the key.
        reason = error if isinstance(error, exceptions.MalformedError) else "a field is invalid"
        raise PermissionError(f"the Google credentials cannot be used: {reason}") from None


def _from_gcsfs_cache(saved: bytes, options: Options) -> Any:
    try:
        return pickle.loads(saved).get((options.project, options.access))
    except Exception:
        return None


def _on_google(request: Request, kind: str) -> bool:
    if os.environ.get("NO_GCE_CHECK") == "true" and kind != "cloud":
        return False
    return bool(compute_engine.detect_gce_residency_linux()) or any(
        _metadata.ping(request, timeout=_PROBE_SECONDS, retry_count=1) for _ in range(2)
    )


def default_project(request: Request) -> str | None:
    """The project that gcloud is set to, or that this machine belongs to."""
    try:
        project: str | None = google.auth.default(request=request)[1]
    except exceptions.DefaultCredentialsError:
        return None
    return project


class _Session(AuthorizedSession):
    settings: dict[str, Any]
    """For `requests`, which lets the environment override those of a session."""

    def request(self, *args: Any, **kwargs: Any) -> Any:
        return super().request(*args, **self.settings | kwargs)  # type: ignore[no-untyped-call]


def fixed_credentials(options: Options) -> Any:
    """Credentials for a caller who is anonymous, or who gave an access token."""
    if options.principal.kind == "bearer":
        return user.Credentials(options.principal.value)
    return AnonymousCredentials()


def storage_client(options: Options, credentials: Any, project: str, payer: str | None) -> Any:
    from google.cloud import storage  # type: ignore[attr-defined,unused-ignore]

    session = None
    if options.ca_bundle or options.proxy:
        token_request = _bounded(requests.Session(), options, _CLIENT_TOKEN_SECONDS)
        session = _Session(credentials, auth_request=token_request)  # type: ignore[no-untyped-call]
        proxies = dict.fromkeys(("http", "https"), options.proxy) if options.proxy else None
        session.settings = {"verify": options.ca_bundle, "proxies": proxies}
    return storage.Client(
        project=project or None,
        credentials=credentials,
        _http=session,
        client_options={
            "api_endpoint": options.endpoint,
            "universe_domain": credentials.universe_domain,
        },
        extra_headers={"x-goog-user-project": payer} if payer else {},
    )


def signed_url(
    credentials: Any, endpoint: str, bucket: str, key: str, seconds: int, extra: dict[str, Any]
) -> str:
    """`extra` holds keywords for google-cloud-storage's `generate_signed_url`."""
    from google.cloud import storage  # type: ignore[attr-defined,unused-ignore]

    if not {"credentials", "client", "access_token"} & extra.keys():
        account = getattr(credentials, "service_account_email", None)
        if isinstance(credentials, Signing):
            extra["credentials"] = credentials
        elif account:  # Without the key at hand, the IAM service signs.
            extra |= {"service_account_email": account, "access_token": credentials.token}
        else:
            raise UnsupportedError("signing a URL needs the credentials of a service account")
    blob = storage.Client.create_anonymous_client().bucket(bucket).blob(key)
    extra.setdefault("api_access_endpoint", endpoint)
    try:
        return str(blob.generate_signed_url(timedelta(seconds=seconds), **extra))
    except exceptions.GoogleAuthError as error:
        raise OSError(f"could not sign a URL for {bucket}/{key}: {error}") from None
