"""Listings of objects, of their kept versions, and of buckets."""

import errno
from collections.abc import Iterator
from contextlib import suppress

from warmfs.filesystems.gcs._client import Client, Query
from warmfs.filesystems.gcs._resources import (
    Resource,
    bucket_route,
    bucket_stat,
    directory_details,
    is_text,
    malformed,
    object_stat,
    split,
)
from warmfs.plugins import FileStat, ListRequest, Page
from warmfs.plugins._http import Response
from warmfs.plugins._pages import all_entries

_LARGEST_PAGE = 1000
# The empty folders of a hierarchical bucket show only on request.
_ONE_LEVEL = {"delimiter": "/", "includeFoldersAsPrefixes": "true"}
_PAGE_FIELDS = "kind,nextPageToken,prefixes"
_FIELDS = {
    "all": None,
    "versions": f"{_PAGE_FIELDS},items(name,size,generation,crc32c,storageClass,timeFinalized)",
    "names": f"{_PAGE_FIELDS},items(name)",
}


def list_page(client: Client, request: ListRequest) -> Page:
    """Do `Backend.list`."""
    query: dict[str, str | int | None] = {
        "pageToken": request.token,
        "maxResults": request.limit and min(request.limit, _LARGEST_PAGE),
    }
    if not request.path:
        return _list_buckets(client, request, query)
    _, slash, key = request.path.partition("/")
    query["prefix"] = key + slash + request.prefix or None
    query["startOffset"] = split(request._after)[1] or None
    query["endOffset"] = f"{split(request._until)[1]}!" if request._until else None  # Exclusive.
    query["fields"] = _FIELDS[request._needs]
    response = _ask(client, request.path, query if request.recursive else query | _ONE_LEVEL)
    if response.status == 404 and request.token is None:
        return Page([])
    parse = _names if request._needs == "names" else _objects
    entries, token = parse(client, response, request.path, key + slash)
    if request._after:  # The offset is inclusive.
        entries = [stat for stat in entries if stat.path + "/" * stat.is_dir != request._after]
    return Page(entries, token)


def has_directory(client: Client, path: str) -> bool | None:
    """Whether there is a prefix, marker or folder at `path`, or None if this cannot tell.

    An empty folder shows only in its parent's listing. So this asks for that listing, narrowed to
    the one name, which costs the same single request as looking inside.
    """
    key = split(path)[1]
    # "0" is the character after "/".
    query = {"prefix": key, "startOffset": f"{key}/", "endOffset": f"{key}0"}

    def fetch(token: str | None) -> Page:
        asked: Query = {**query, **_ONE_LEVEL, "maxResults": 1, "pageToken": token}
        return _objects(client, client.retry.call(lambda: _ask(client, path, asked)), path, "")

    try:
        first = next(all_entries(fetch, path), None)
    except PermissionError:
        return None  # A grant on "d/" does not cover the prefix "d".
    if first is None:
        return False
    return True if first.is_dir and first.path == path else None  # Emulators ignore the offsets.


def list_versions(client: Client, path: str, recursive: bool) -> Iterator[FileStat]:
    """Every generation of the file `path`, and then of the files in the directory `path`."""
    bucket, slash, key = path.partition("/")
    if not bucket:
        raise OSError(errno.EINVAL, "name a bucket to list versions")

    def entries(query: Query, within: str) -> Iterator[FileStat]:
        def fetch(token: str | None) -> Page:
            asked = {**query, "versions": "true", "pageToken": token}
            response = client.retry.call(lambda: _ask(client, path, asked))
            return _objects(client, response, path, within, versions=True)

        return all_entries(fetch, path)

    if key:
        with suppress(PermissionError):  # A grant on "d/" does not cover the prefix "d".
            nearby = entries({"prefix": key, "delimiter": "/", "endOffset": f"{key}!"}, "")
            yield from (stat for stat in nearby if stat.path == path and not stat.is_dir)
    inside = {"prefix": key + slash or None, "delimiter": None if recursive else "/"}
    yield from entries(inside, key + slash)


def parse_page(
    client: Client, response: Response, path: str, kind: str, within: str
) -> tuple[list[Resource], list[str], str | None]:
    """The items, prefixes and next token of a listing, whose names must all start with `within`."""
    page = client.resource(response, path)
    if page.get("kind", kind) != kind or "error" in page:
        raise malformed(path, "it is not a listing")
    items, prefixes = page.get("items") or [], page.get("prefixes") or []
    token = page.get("nextPageToken") or None
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise malformed(path, "its items are not a list of objects")
    if not isinstance(prefixes, list) or not all(is_text(p) and p[-1] == "/" for p in prefixes):
        raise malformed(path, "its prefixes are not a list of directories")
    if token is not None and not is_text(token):
        raise malformed(path, "its page token is not text")
    for name in [*prefixes, *[item.get("name") for item in items]]:
        if not is_text(name):
            raise malformed(path, "an item has no name")
        if not name.startswith(within):
            raise malformed(path, f"it lists {name[:200]!r}, which lies elsewhere")
    return items, prefixes, token


def directories(bucket: str, names: list[str]) -> list[FileStat]:
    """The entries for prefixes, markers or folders, whose names end in "/"."""
    details = directory_details(bucket)
    return [
        FileStat(f"{bucket}/{name[:-1]}", is_dir=True, details=details)
        for name in dict.fromkeys(names)
    ]


def _ask(client: Client, path: str, query: Query) -> Response:
    return client.send("GET", f"{bucket_route(path)}/o", {**query, "prettyPrint": "false"})


def _objects(
    client: Client, response: Response, path: str, within: str, versions: bool = False
) -> Page:
    bucket = split(path)[0]
    items, prefixes, token = parse_page(client, response, path, "storage#objects", within)
    entries = []
    for item in items:
        if item["name"].endswith("/"):
            prefixes.append(item["name"])
            continue
        if versions:
            item["IsLatest"] = not item.get("timeDeleted")
        entries.append(object_stat(f"{bucket}/{item['name']}", item))
    return Page(entries + directories(bucket, prefixes), token)


def _names(client: Client, response: Response, path: str, within: str) -> Page:
    bucket, no_details = split(path)[0], dict[str, object]()
    items, prefixes, token = parse_page(client, response, path, "storage#objects", within)
    names = [item["name"] for item in items]
    files = [
        FileStat(f"{bucket}/{name}", details=no_details, partial=True)
        for name in names
        if name[-1] != "/"
    ]
    markers = [name for name in names if name[-1] == "/"]
    return Page(files + directories(bucket, prefixes + markers), token)


def _list_buckets(client: Client, request: ListRequest, query: Query) -> Page:
    if request.recursive:
        raise OSError(errno.EINVAL, "name a bucket to list recursively")
    project = client.project("listing buckets")
    query = {**query, "project": project, "prefix": request.prefix or None, "prettyPrint": "false"}
    response = client.send("GET", "/storage/v1/b", query)
    items, _, token = parse_page(client, response, "", "storage#buckets", "")
    return Page([bucket_stat(item["name"], item) for item in items], token)
