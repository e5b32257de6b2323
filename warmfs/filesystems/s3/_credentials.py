"""The keys that sign requests: found at the first request, and renewed before they expire."""

import errno
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from botocore import exceptions
from botocore.credentials import Credentials, ReadOnlyCredentials, RefreshableCredentials

from warmfs._util.fork import reset_after_fork
from warmfs.errors import TransientError
from warmfs.filesystems.s3._errors import RefusalError
from warmfs.plugins._shield import shielded

_UNREACHABLE = (exceptions.ConnectionError, exceptions.HTTPClientError)
# botocore reports an outage of these as it does a helper program's refusal.
_METADATA_PROVIDERS = ("container-role", "iam-role")

Finder = Callable[[], Credentials | None]


class _Thread(threading.local):
    is_fetching = False
    latest: ReadOnlyCredentials | None = None
    """The keys of this thread's latest request."""


class KeySource:
    """Hands out keys to any thread, also to a signal handler or a finaliser.

    `find` searches for credentials. `find_afresh` does so with none of the locks of `find`, and is
    None if that is impossible. `known` are credentials that need no search.
    """

    def __init__(
        self, find: Finder, find_afresh: Finder | None, known: Credentials | None = None
    ) -> None:
        self._find, self._find_afresh = find, find_afresh
        self._credentials = known
        self._previous: ReadOnlyCredentials | None = None
        self._failure: tuple[float, OSError] | None = None
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._search_lock = threading.Lock()
        self._thread = _Thread()
        # The child keeps its parent's credentials, so that a hundred workers don't each ask anew.
        if self._credentials is not None and hasattr(self._credentials, "_refresh_lock"):
            self._credentials._refresh_lock = threading.Lock()

    def current(self) -> ReadOnlyCredentials:
        """Raises `PermissionError`, or `TransientError` if the issuer is out of reach."""
        found = self._credentials
        if found is None or (isinstance(found, RefreshableCredentials) and found.refresh_needed()):
            keys = shielded(self._fetch)
        else:
            keys = _freeze(found)
        self._thread.latest = self._previous = keys
        return keys

    def renew(self) -> bool:
        """Return whether there are newer keys than those of this thread's latest request."""
        refused, found = self._thread.latest, self._credentials
        if isinstance(found, RefreshableCredentials) and self.current() == refused:
            # botocore believes only their stated expiry.
            found._expiry_time = datetime.now(UTC)  # type: ignore[attr-defined]
        return self.current() != refused

    def sign_with_current(self, request: Any, **_: Any) -> None:
        """A handler for "before-sign", so that botocore itself never starts a refresh."""
        use_keys(request, self.current())

    def _fetch(self) -> ReadOnlyCredentials:
        thread = self._thread
        if thread.is_fetching:
            return self._fetch_for_finaliser()
        try:
            thread.is_fetching = True
            return _freeze(self._credentials or self._search())
        finally:
            thread.is_fetching = False

    def _search(self) -> Credentials:
        asked = time.monotonic()
        with self._search_lock:
            if self._credentials is None:
                # A search can take seconds to fail, so those who waited for it share its outcome.
                if self._failure and self._failure[0] > asked:
                    raise self._failure[1]
                try:
                    self._credentials = _found_by(self._find)
                except OSError as error:
                    self._failure = time.monotonic(), error
                    raise
            return self._credentials

    def _fetch_for_finaliser(self) -> ReadOnlyCredentials:
        """The garbage collector has interrupted a fetch on this thread, which holds its locks."""
        if self._find_afresh is not None:
            # Kept, since this call's worker threads must not wait for those locks either.
            self._credentials = _found_by(self._find_afresh)
            return _freeze(self._credentials)
        if self._previous is None:
            raise OSError(errno.EDEADLK, "S3 was used while its session was fetching credentials")
        return self._previous  # A refresh starts minutes before they expire.


def use_keys(request: Any, keys: ReadOnlyCredentials) -> None:
    """Make botocore sign `request` with these keys, in place of its client's."""
    credentials = Credentials(str(keys.access_key), str(keys.secret_key), keys.token)
    request.context.setdefault("signing", {})["request_credentials"] = credentials


def _found_by(find: Finder) -> Credentials:
    try:
        found = find()
    except Exception as error:
        raise _credential_error(error) from None
    if found is None:
        raise _credential_error(exceptions.NoCredentialsError())
    return found


def _freeze(credentials: Credentials) -> ReadOnlyCredentials:
    try:
        return credentials.get_frozen_credentials()
    except Exception as error:
        raise _credential_error(error) from None


def _credential_error(error: Exception) -> OSError:
    """Never `FileNotFoundError`, though the cause may be a missing token file."""
    if isinstance(error, exceptions.NoCredentialsError):
        return PermissionError(
            errno.EACCES,
            "No AWS credentials were found; give key and secret or a profile, "
            "or anon=True for a public bucket",
        )
    message = f"Could not get AWS credentials: {error}"
    if isinstance(error, exceptions.ClientError):
        may_pass = isinstance(RefusalError.of_parsed(error.response).error(""), TransientError)
    elif isinstance(error, exceptions.CredentialRetrievalError):
        may_pass = error.kwargs.get("provider") in _METADATA_PROVIDERS
    else:
        may_pass = isinstance(error, _UNREACHABLE)
    if not may_pass:
        return PermissionError(errno.EACCES, message)
    outage = TransientError(message)
    outage.sent = False  # The store has seen nothing of the request that needed the keys.
    return outage
