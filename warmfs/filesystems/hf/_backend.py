"""The backend. huggingface_hub says what a commit holds, and the HTTP backend brings the bytes."""

import errno
import hashlib
import math
import os
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

from warmfs.errors import FileChangedError, UnsupportedError
from warmfs.filesystems.hf._paths import HubPath, parse
from warmfs.filesystems.http import Downloader
from warmfs.plugins import Backend, Capability, FileStat, ListRequest, Page, ReadRequest, Sink
from warmfs.plugins.toolkit import RenewingToken, Transport, shielded

T = TypeVar("T")

# How soon a running program notices a login.
_TOKEN_SECONDS = 2.0
# The cache of stats and listings is emptied when it grows beyond this. One listing may exceed it.
_MAX_STATS = 100_000
_UNKNOWN = FileStat("", is_dir=True)

_commits: dict[tuple[str, str, str, str], str] = {}
"""The pinned commits, by endpoint, kind, repository and revision.

All filesystems in the process share them, and forked children inherit them.
"""


class _CommitCache(NamedTuple):
    """What commits hold, which never changes. Keys start with the commit and a path."""

    stats: dict[tuple[str, str], FileStat | None]
    listings: dict[tuple[str, str, bool], list[FileStat]]
    """The key also says whether it is recursive. Its entries are added to `stats` first."""


class HubBackend(Backend):
    """The files of Hugging Face repositories, each revision pinned to a commit until `refresh`."""

    capabilities = Capability.RECURSIVE_LIST | Capability.SNAPSHOT

    def __init__(
        self, token: bool | str | None = None, endpoint: str | None = None, **unknown: Any
    ) -> None:
        if unknown:
            raise ValueError(
                f"hf:// has no option {min(unknown)!r}; it takes token and endpoint, "
                "and a revision goes in the path, as in owner/name@revision/file"
            )
        if not isinstance(token, bool | str | None):
            raise ValueError("token must be text, True, False or None")
        shielded(lambda: self._set_up(token, endpoint))
        self._downloader = Downloader(Transport(obey_retry_after=True))
        self._cache = _CommitCache({}, {})
        self._asking: dict[Hashable, RenewingToken[Any]] = {}

    def _set_up(self, token: bool | str | None, endpoint: str | None) -> None:
        try:
            from warmfs.filesystems.hf import _hub
        except ModuleNotFoundError as error:
            if error.name != "huggingface_hub":
                raise
            message = "hf:// needs huggingface_hub: pip install 'warmfs[hf]'"
            raise ModuleNotFoundError(message, name=error.name) from None
        self._hub = hub = _hub.Hub(endpoint, token)
        self._is_commit = _hub.COMMIT.fullmatch
        self._first_token = hub.find_token()
        lifetime = math.inf if isinstance(token, str) or token is False else _TOKEN_SECONDS
        self._tokens = RenewingToken(lambda _: (hub.find_token(), time.time() + lifetime))

    def endpoint(self) -> str:
        return self._hub.endpoint

    def identity(self) -> str:
        return self._first_token

    @classmethod
    def normalize(cls, path: str) -> str:
        """As in git, no name is empty."""
        return "/".join(filter(None, path.split("/")))

    def refresh(self, path: str) -> None:
        try:
            repository = parse(path)[1:3]
        except UnsupportedError:  # It lies above the repositories.
            repository = None
        for key in list(_commits):
            if key[0] == self._hub.endpoint and repository in (None, key[1:3]):
                _commits.pop(key, None)

    def stat(self, path: str, revision: str | None = None) -> FileStat:
        where = parse(path)
        return self._for_this_token(self._stat(where, self._commit(where)))

    def list(self, request: ListRequest) -> Page:
        where = parse(request.path)
        commit, hub = self._commit(where), self._hub
        key = (commit, request.path, request.recursive)
        top = self._cache.stats.get(key[:2], _UNKNOWN)
        if top is None or not top.is_dir:
            return Page([])

        def ask() -> list[FileStat]:
            found = hub.entries(where, commit, request.recursive, self._token, self.retry.deadline)
            cache = self._cache_with_room()
            cache.stats.update(((commit, stat.path), stat) for stat in found)
            cache.listings[key] = found
            return found

        entries = self._cache.listings.get(key)
        entries = self._once(key, ask) if entries is None else entries
        return Page([self._for_this_token(stat) for stat in entries])

    def read(self, request: ReadRequest, sink: Sink) -> None:
        where, path = parse(request.path), request.path
        commit = self._commit(where)
        try:
            stat = self._for_this_token(self._stat(where, commit))
            if stat.is_dir:
                raise _missing(path)
        except FileNotFoundError:
            if request.version is None:
                raise
            raise _changed(path) from None
        if request.version is not None:
            if request.version.partition(":")[0] != stat.details["blob_id"]:
                raise _changed(path)
            stat = replace(stat, version=request.version)
        if request.start >= stat.size:
            return sink.begin(stat)
        url = self._hub.endpoint + where.download_route(commit)
        headers = {"authorization": f"Bearer {token}"} if (token := self._token) else {}
        pinned, seconds = replace(request, version=stat.version), self.retry.deadline
        if error_response := self._downloader.read(url, headers, pinned, sink, seconds, stat):
            raise self._hub.error(error_response, where)

    @property
    def _token(self) -> str:
        return self._tokens.get(self.retry.deadline)

    def _for_this_token(self, stat: FileStat) -> FileStat:
        """Give the stat a distinct version if the token has changed since the backend was built.

        The cache's identity is the first token, so bytes that a later token fetches must not be
        stored under the versions that the first one reads.
        """
        if stat.is_dir or (token := self._token) == self._first_token:
            return stat
        digest = hashlib.sha256(token.encode()).hexdigest()[:32]
        return replace(stat, version=f"{stat.version}:{digest}")

    def _commit(self, where: HubPath) -> str:
        if self._is_commit(where.revision):
            return where.revision
        key = (self._hub.endpoint, where.kind, where.repository, where.revision)

        def ask() -> str:
            commit = self._hub.commit(where, self._token, self.retry.deadline)
            return _commits.setdefault(key, commit)

        return _commits.get(key) or self._once(key, ask)

    def _stat(self, where: HubPath, commit: str) -> FileStat:
        path = where.path
        key, parent = (commit, path), (commit, path.rpartition("/")[0])

        def ask() -> FileStat | None:
            hub, seconds = self._hub, self.retry.deadline
            found: FileStat | None
            if where.name:
                found = hub.stat(where, commit, self._token, seconds)
            else:  # A commit in the path has not been looked at yet, and may not exist.
                hub.commit(where._replace(revision=commit), self._token, seconds)
                found = FileStat(path, is_dir=True, details={"commit": commit})
            self._cache_with_room().stats[key] = found
            return found

        stats, listings = self._cache
        is_listed = (*parent, False) in listings or (*parent, True) in listings
        if (stat := stats.get(key, _UNKNOWN)) is _UNKNOWN:
            stat = None if is_listed else self._once(key, ask)
        if stat is None:
            raise _missing(path)
        return stat

    def _once(self, key: Hashable, ask: Callable[[], T]) -> T:
        """Threads that want the same answer share one request, which spares the rate limit."""
        cell = self._asking.setdefault(key, RenewingToken(lambda _: (ask(), math.inf)))
        try:
            return cast(T, cell.get(math.inf))
        finally:
            self._asking.pop(key, None)

    def _cache_with_room(self) -> _CommitCache:
        if len(self._cache.stats) + len(self._cache.listings) > _MAX_STATS:
            self._cache = _CommitCache({}, {})
        return self._cache


def _missing(path: str) -> OSError:
    return OSError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def _changed(path: str) -> OSError:
    return FileChangedError(f"{path!r} is another file in the commit now in use; open it again")
