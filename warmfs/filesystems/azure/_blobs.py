"""Stats, with adlfs's keys, from a reply's headers and from listings. No I/O."""

from collections.abc import Iterator, Mapping
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from warmfs.plugins import FileStat
from warmfs.plugins.toolkit import Response

SETTINGS = (
    "content_type", "content_encoding", "content_language", "content_disposition", "cache_control",
)  # fmt: skip
META = "x-ms-meta-"

# A listing's properties, where their headers have other names.
_AS_HEADERS = {
    "archivestatus": "x-ms-archive-status",
    "creation-time": "x-ms-creation-time",
    "iscurrentversion": "x-ms-is-current-version",
    "lastaccesstime": "x-ms-last-access-time",
    "tagcount": "x-ms-tag-count",
    "versionid": "x-ms-version-id",
}


def quoted(etag: str) -> str:
    """A listing's ETag lacks the quotes that a header's has."""
    return '"{}"'.format(etag.strip('"')) if etag else ""


def describe(path: str, reply: Response, size: int) -> FileStat:
    """A blob, or the directory that it marks. The version is empty if the reply has no ETag."""
    headers = reply.headers
    metadata = {name[len(META) :]: v for name, v in headers.items() if name.startswith(META)}
    if not size and _marks_folder(metadata):
        return FileStat(path, is_dir=True, details={"metadata": metadata})
    modified = reply.date("last-modified")
    settings = {name: headers.get(name.replace("_", "-")) or None for name in SETTINGS}
    # In the reply to a range, Content-MD5 is that of the range.
    md5 = headers.get("x-ms-blob-content-md5" if reply.status == 206 else "content-md5")
    details = {
        "metadata": metadata,
        "creation_time": reply.date("x-ms-creation-time"),
        "last_modified": modified,
        "last_accessed_on": reply.date("x-ms-last-access-time"),
        "content_settings": settings | {"content_md5": md5 or None},
        "archive_status": headers.get("x-ms-archive-status"),
        "tag_count": int(count) if (count := headers.get("x-ms-tag-count")) else None,
        **dict.fromkeys(("deleted", "deleted_time", "remaining_retention_days", "tags")),
    }
    if version_id := headers.get("x-ms-version-id"):
        details["version_id"] = version_id
        details["is_current_version"] = headers.get("x-ms-is-current-version") == "true"
    mtime_ns = int(modified.timestamp()) * 10**9 if modified else None
    return FileStat(path, size, quoted(headers.get("etag", "")), mtime_ns, details=details)


def listed(container: str, page: Element) -> Iterator[FileStat]:
    """The entries of one page. A directory that has both a marker and blobs comes once."""
    markers = set()
    for blob in page.iterfind("Blobs/Blob"):
        path = f"{container}/{_name(blob)}"
        fields = {e.tag.lower(): e.text or "" for e in (*blob, *blob.iterfind("Properties/*"))}
        headers = {_AS_HEADERS.get(name, name): text for name, text in fields.items()}
        headers |= {META + e.tag.lower(): e.text or "" for e in blob.iterfind("Metadata/*")}
        stat = describe(path, Response(200, headers), int(headers["content-length"]))
        if path.endswith("/"):  # As tools for S3 and GCS mark a directory.
            stat = FileStat(path[:-1], is_dir=True)
        if stat.is_dir:
            markers.add(stat.path)
        yield stat
    for prefix in page.iterfind("Blobs/BlobPrefix"):
        if (path := f"{container}/{_name(prefix)}".removesuffix("/")) not in markers:
            yield FileStat(path, is_dir=True, partial=True)


def _marks_folder(metadata: Mapping[str, str]) -> bool:
    """Hierarchical accounts mark a directory with the first key, and adlfs with the second."""
    return any(metadata.get(key, "").lower() == "true" for key in ("hdi_isfolder", "is_directory"))


def _name(entry: Element) -> str:
    name = entry.find("Name")
    if name is None or name.text is None:
        raise ValueError("an entry has no name")
    # A name that XML cannot hold is percent-encoded.
    return unquote(name.text) if name.get("Encoded") == "true" else name.text
