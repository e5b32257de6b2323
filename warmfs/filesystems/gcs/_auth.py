"""Access tokens: fetched on first use, and renewed once for all threads.

A refresh runs on a thread of its own, and callers only wait for it. So a signal handler never finds
its own thread in the middle of one, or of importing Google's libraries, and an interrupt leaves
nothing locked.
"""

import copy
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Mapping
from datetime import UTC
from functools import partial
from typing import Any, NamedTuple

from warmfs._util.fork import reset_after_fork
from warmfs._util.pool import Task, start_thread
from warmfs._util.reentry import entry_point, is_reentered
from warmfs.errors import TransientError
from warmfs.filesystems.gcs._options import Options

_log = logging.getLogger("warmfs.gcs")

# The metadata server hands out the same token until 300 s before its end.
_EARLY_SECONDS = 225.0
_PAUSE_SECONDS = 10.0
# A refresh makes several requests, each with its own timeout, after an import that may be slow.
_REFRESH_TIMEOUTS = 4
_SHORTEST_WAIT_SECONDS = 30.0


class _Token(NamedTuple):
    headers: Mapping[str, str]
    renew_at: float = math.inf
    expires_at: float = math.inf


def _anonymous() -> _Token:
    _log.info("no Google credentials were found, so requests are anonymous")
    return _Token({})


class Authorizer:
    def __init__(self, options: Options, clock: Callable[[], float] = time.time) -> None:
        self._options = options
        self._clock = clock
        self._project = options.project
        self.credentials: Any = None
        """google-auth's, once `headers` has been called."""
        match options.principal.kind:
            case "anonymous":
                self._token = _Token({})
            case "bearer":
                self._token = _Token({"authorization": f"Bearer {options.principal.value}"})
            case _:
                self._token = _Token({}, -math.inf, -math.inf)
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        # The refreshes under way, by the `id` of the token that each replaces.
        self._refreshes: dict[int, Task[_Token | OSError]] = {}

    def headers(self, seconds: float) -> Mapping[str, str]:
        """What a request must carry. Empty if it is anonymous."""
        token = self._token
        now = self._clock()
        if now < token.renew_at or (now < token.expires_at and id(token) in self._refreshes):
            return token.headers
        return self._renew(token, seconds, rejected=False)

    def replace(self, rejected: Mapping[str, str], seconds: float) -> Mapping[str, str] | None:
        """Headers to use instead of those that got a 401, if there can be any."""
        token = self._token
        if self.credentials is None:
            return None
        if token.headers is not rejected:
            return token.headers
        return self._renew(token, seconds, rejected=True)

    def refresh(self, seconds: float) -> None:
        """Fetch a new token now, unless the caller is anonymous or gave the token itself."""
        if self._options.principal.kind not in ("anonymous", "bearer"):
            self._renew(self._token, seconds, rejected=True)

    @property
    def fell_back_to_anonymous(self) -> bool:
        return self._options.principal.optional and not self._token.headers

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
        from warmfs.filesystems.gcs import _google_auth

        with _google_auth.token_requests(self._options, seconds) as request:
            return _google_auth.default_project(request)

    def _renew(self, old: _Token, seconds: float, rejected: bool) -> Mapping[str, str]:
        task = Task(partial(self._replace, old, seconds, rejected))
        if not is_reentered():  # A finaliser may have interrupted the very refresh.
            task = self._refreshes.setdefault(id(old), task)
        # A task runs only once. Every waiter starts it, in case the first was interrupted before.
        if sys.is_finalizing() or not start_thread("warmfs-token", task.run):
            task.run()
        if not task.wait(max(_REFRESH_TIMEOUTS * seconds, _SHORTEST_WAIT_SECONDS)):
            outcome: _Token | OSError = TransientError("no Google access token came in time")
        else:
            outcome = task.result()
        if isinstance(outcome, _Token):
            return outcome.headers
        error = copy.copy(outcome)  # Each waiter needs a traceback of its own.
        if isinstance(error, TransientError):
            error.sent = False  # The request that needed the token has not gone out.
        raise error

    @entry_point
    def _replace(self, old: _Token, seconds: float, rejected: bool) -> _Token | OSError:
        try:
            if self._token is old:
                self._token = self._fetch(old, seconds, rejected)
        except OSError as error:
            now = self._clock()
            if rejected or now >= old.expires_at:
                return error
            _log.warning("going on with the old token: %s", error)
            self._token = old._replace(renew_at=min(now + _PAUSE_SECONDS, old.expires_at))
        finally:
            self._refreshes.pop(id(old), None)
        return self._token

    def _fetch(self, old: _Token, seconds: float, rejected: bool) -> _Token:
        from warmfs.filesystems.gcs import _google_auth

        try:
            with _google_auth.token_requests(self._options, seconds) as request:
                if self.credentials is None:
                    self.credentials = _google_auth.load_credentials(self._options, request)
                if self.credentials is None:
                    return _anonymous()
                # The user's own object may have been refreshed elsewhere.
                if not self.credentials.valid or (
                    self._applied() == old.headers if old.headers else rejected
                ):
                    self.credentials.refresh(request)
        except _google_auth.NoAccountError:
            if old.headers or not self._options.principal.optional:
                raise
            return _anonymous()  # The credentials are kept, so a 401 makes them ask again.
        expiry = self.credentials.expiry
        if expiry is None:
            return _Token(self._applied())
        end = expiry.replace(tzinfo=UTC).timestamp()
        early = min(_EARLY_SECONDS, (end - self._clock()) / 2)
        return _Token(self._applied(), end - early, end)

    def _applied(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        self.credentials.apply(headers)
        return headers
