"""Access tokens, from google-auth."""

import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from datetime import UTC
from typing import Any

from warmfs._util.fork import late_import
from warmfs.filesystems.gcs._options import Options
from warmfs.plugins.toolkit import RenewingToken

_log = logging.getLogger("warmfs.gcs")

_Token = tuple[Mapping[str, str], float]
"""Headers, and when they expire."""


def _anonymous() -> _Token:
    _log.info("no Google credentials were found, so requests are anonymous")
    return {}, math.inf


class Authorizer:
    """Supplies the authorisation headers and the project. `seconds` is the timeout of a request."""

    def __init__(self, options: Options, clock: Callable[[], float] = time.time) -> None:
        self._options = options
        self._project = options.project
        self.credentials: Any = None
        """google-auth's `Credentials`, once `headers` has been called."""
        principal = options.principal
        self._is_fixed = principal.kind in ("anonymous", "bearer")
        self._latest: Mapping[str, str] = {}
        if principal.kind == "bearer":
            self._latest = {"authorization": f"Bearer {principal.value}"}
        self._seconds = 0.0
        """The timeout of the latest caller, which the requests for a token keep to."""
        self._token = RenewingToken(self._renew, "Google access token", clock)

    def headers(self, seconds: float) -> Mapping[str, str]:
        """What a request must carry. Empty if it is anonymous."""
        self._seconds = seconds
        return self._latest if self._is_fixed else self._token.get(seconds)

    def replace(self, rejected: Mapping[str, str], seconds: float) -> Mapping[str, str] | None:
        """Headers to use instead of those that got a 401, if there can be any."""
        return None if self.credentials is None else self._token.replace(rejected, seconds)

    def refresh(self, seconds: float) -> None:
        """Fetch a new token now, unless the caller is anonymous or gave the token itself."""
        self._seconds = seconds
        if not self._is_fixed:
            self._token.replace(self._latest, seconds)

    @property
    def fell_back_to_anonymous(self) -> bool:
        return self._options.principal.optional and not self._latest

    def project(self, seconds: float) -> str:
        """The project to bill or to keep buckets in, or "" if none is known."""
        if not self._project:
            principal = self._options.principal
            info = principal.value if principal.kind == "info" else {}
            self._project = (
                os.environ.get("GOOGLE_CLOUD_PROJECT")
                or os.environ.get("GCLOUD_PROJECT")
                or info.get("project_id")
                or getattr(principal.value, "project_id", None)
                or (self._ambient_project(seconds) if principal.ambient else None)
                or info.get("quota_project_id")
                or ""
            )
        return self._project

    def _ambient_project(self, seconds: float) -> str | None:
        if not self.headers(seconds):
            return None
        with late_import():
            from warmfs.filesystems.gcs import _google_auth

        with _google_auth.token_requests(self._options, seconds) as request:
            return _google_auth.default_project(request)

    def _renew(self, rejected: bool) -> _Token:
        token = self._fetch(self._latest, self._seconds, rejected)
        self._latest = token[0]
        return token

    def _fetch(self, old: Mapping[str, str], seconds: float, rejected: bool) -> _Token:
        with late_import():
            from warmfs.filesystems.gcs import _google_auth

        try:
            with _google_auth.token_requests(self._options, seconds) as request:
                # A signal handler's renewal may replace `self.credentials` meanwhile, so read it
                # only once.
                if (credentials := self.credentials) is None:
                    credentials = _google_auth.load_credentials(self._options, request)
                    self.credentials = credentials
                if credentials is None:
                    return _anonymous()
                # The user's own object may have been refreshed elsewhere.
                if not credentials.valid or (_headers_of(credentials) == old if old else rejected):
                    credentials.refresh(request)
        except _google_auth.NoAccountError:
            if old or not self._options.principal.optional:
                raise
            return _anonymous()  # The credentials are kept, so a 401 makes them ask again.
        headers, expiry = _headers_of(credentials), credentials.expiry
        return headers, expiry.replace(tzinfo=UTC).timestamp() if expiry else math.inf


def _headers_of(credentials: Any) -> dict[str, str]:
    headers: dict[str, str] = {}
    credentials.apply(headers)
    return headers
