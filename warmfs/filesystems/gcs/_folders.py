"""The folders of hierarchical buckets, which are resources of their own.

An upload creates the folders above its object, and they stay when the object goes. A recursive
listing of objects does not show them. Whether a bucket has folders takes a request to find out, so
that is asked only by the calls here, and once for each bucket.
"""

import errno
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from warmfs._util.memo import Memo
from warmfs.errors import not_found, os_error
from warmfs.filesystems.gcs import _changes
from warmfs.filesystems.gcs._client import Client, is_missing_bucket
from warmfs.filesystems.gcs._listing import directories, has_directory, list_page, parse_page
from warmfs.filesystems.gcs._replies import not_acknowledged
from warmfs.filesystems.gcs._resources import (
    Resource,
    bucket_route,
    escape,
    is_text,
    malformed,
    split,
)
from warmfs.plugins import FileStat, ListRequest, Page
from warmfs.plugins._http import Response
from warmfs.plugins._pages import all_entries
from warmfs.plugins.toolkit import repeat

# Most renames end within a second, but a large one can take minutes. gcsfs waits this long too.
_RENAME_SECONDS = 300.0
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 2.0


class Folders:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._hierarchical: Memo[str, bool] = Memo()

    def forget(self, bucket: str) -> None:
        """A bucket that is created anew may be of the other kind."""
        self._hierarchical.pop(bucket, None)

    def exist_in(self, path: str) -> bool:
        """Whether the bucket of `path` is hierarchical. Needs only the right to list `path`."""
        client, (bucket, key) = self._client, split(path)
        if (known := self._hierarchical.get(bucket)) is not None:
            return known
        route, query = f"{bucket_route(path)}/storageLayout", {"prefix": f"{key}/" if key else None}
        response = client.retry.call(lambda: client.send("GET", route, query))
        if response.status in (401, 403) or is_missing_bucket(response):
            return False  # Another path, or a later call, may get an answer.
        layout = client.resource(response, path) if response.ok else {}  # Emulators lack the call.
        namespace = layout.get("hierarchicalNamespace")
        enabled = isinstance(namespace, dict) and namespace.get("enabled") is True
        self._hierarchical[bucket] = enabled
        return enabled

    def find(self, path: str) -> list[FileStat]:
        """The folder `path` and those at any depth in it. A flat bucket has none."""
        if not self.exist_in(path):
            return []
        client, (bucket, slash, key) = self._client, path.partition("/")

        def fetch(token: str | None) -> Page:
            route = f"{bucket_route(path)}/folders"
            query = {"prefix": key + slash or None, "pageToken": token, "prettyPrint": "false"}
            response = client.retry.call(lambda: client.send("GET", route, query))
            items, _, token = parse_page(client, response, path, "storage#folders", key + slash)
            names = [item["name"].removesuffix("/") + "/" for item in items]
            return Page(directories(bucket, names), token)

        try:
            return list(all_entries(fetch, path))
        except (PermissionError, FileNotFoundError):
            return list(self._walk(path))

    def _walk(self, path: str) -> Iterator[FileStat]:
        """As `find`, for a caller who may list only objects, at one request for each folder."""
        client, (bucket, key) = self._client, split(path)
        if key and has_directory(client, path) is not False:
            yield from directories(bucket, [f"{key}/"])
        pending = [ListRequest(path)]

        def fetch(token: str | None) -> Page:
            return client.retry.call(lambda: list_page(client, replace(request, token=token)))

        while pending:
            request = pending.pop()
            for stat in all_entries(fetch, request.path):
                if stat.is_dir and stat.path != request.path:
                    pending.append(ListRequest(stat.path))
                    yield stat

    def remove(self, path: str) -> None:
        """Remove an empty folder, with the marker that may be in it."""
        client = self._client
        try:
            return _changes.delete_container(client, _route(path), path)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise
        with suppress(FileNotFoundError):
            _changes.delete(client, f"{path}/")
            return _changes.delete_container(client, _route(path), path)
        raise os_error(errno.ENOTEMPTY, path)

    def rename(self, source: str, target: str) -> bool:
        """Move a folder inside its bucket, atomically. False means that nothing has moved."""
        client, (bucket, key) = self._client, split(target)
        if "/" not in source or not self.exist_in(source):
            return False
        parent = key.rpartition("/")[0]
        if parent and not source.startswith(f"{bucket}/{parent}/"):
            # Unlike an upload, a rename does not create the folders above its target. If this is
            # refused, then so is the rename, unless the folder is already there.
            create = (
                f"{bucket_route(target)}/folders",
                {"recursive": "true"},
                {"name": f"{parent}/"},
            )
            client.retry.call(lambda: client.send("POST", *create))
        route = f"{_route(source)}/renameTo/folders/{escape(f'{key}/', target)}"
        response, in_doubt = repeat(client.retry, lambda: client.send("POST", route))
        if response.ok:
            return self._await(self._operation(response, source), source, target)
        if not in_doubt or response.status == 403:
            return False
        # The error may be due to an earlier attempt, which has ended or is still running.
        return self._await(None, source, target)

    def _operation(self, response: Response, path: str) -> Resource:
        operation = self._client.resource(response, path)
        if not is_text(name := operation.get("name")) or "operations/" not in name:
            raise not_acknowledged(self._client, path)
        if not isinstance(operation.get("done", False), bool):
            raise malformed(path, "an operation is neither done nor running")
        return operation

    def _await(self, operation: Resource | None, source: str, target: str) -> bool:
        """Wait for a rename to end. Without its operation, watch the two folders."""
        retry = self._client.retry
        give_up = retry.clock() + max(retry.deadline, _RENAME_SECONDS if operation else 0)
        pause = 0.0
        while not (operation and operation.get("done")):
            if operation is None and self._is_gone(source):
                if self._is_gone(target):
                    raise not_found(source)
                return True
            if retry.clock() >= give_up:
                raise TimeoutError(
                    f"the rename of {source!r} to {target!r} has not ended, and may yet succeed"
                )
            retry.sleep(pause)
            pause = min(2 * pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            if operation is not None:
                operation = self._poll(operation, source)
        return not operation.get("error")  # A rename that fails leaves everything as it was.

    def _poll(self, operation: Resource, path: str) -> Resource | None:
        """The operation's state, or None if the store does not say.

        Asking needs its own permission.
        """
        client, name = self._client, operation["name"].rpartition("operations/")[2]
        route = f"{bucket_route(path)}/operations/{escape(name, path)}"
        response = client.retry.call(lambda: client.send("GET", route))
        return self._operation(response, path) if response.ok else None

    def _is_gone(self, path: str) -> bool:
        client = self._client
        response = client.retry.call(lambda: client.send("GET", _route(path)))
        if response.ok or response.status == 404:
            return not response.ok
        return has_directory(client, path) is False


def _route(path: str) -> str:
    return f"{bucket_route(path)}/folders/{escape(f'{split(path)[1]}/', path)}"
