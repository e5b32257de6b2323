"""S3's ListObjectsV2 over a folder. nginx passes the requests for its bucket here."""

import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit
from xml.sax.saxutils import escape

_PAGE = 1000


def _elements(**values: Any) -> str:
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in values.items())


def _page(folder: Path, query: dict[str, str]) -> str:
    prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
    after = query.get("continuation-token") or query.get("start-after", "")
    entries: dict[str, Path | None] = {}  # None stands for a common prefix.
    for path in (folder / prefix.rpartition("/")[0]).rglob("*"):
        if (name := str(path.relative_to(folder))).startswith(prefix) and path.is_file():
            if delimiter and (end := name.find(delimiter, len(prefix))) >= 0:
                entries[name[: end + len(delimiter)]] = None
            else:
                entries[name] = path
    remaining = sorted(name for name in entries if name > after)
    names = remaining[: min(int(query.get("max-keys", _PAGE)), _PAGE)]
    is_truncated = 0 < len(names) < len(remaining)
    text = _elements(Prefix=prefix, KeyCount=len(names), IsTruncated=str(is_truncated).lower())
    if is_truncated:
        text += _elements(NextContinuationToken=names[-1])
    for name in names:
        if not (file := entries[name]):
            text += f"<CommonPrefixes>{_elements(Prefix=name)}</CommonPrefixes>"
            continue
        size, modified = file.stat().st_size, int(file.stat().st_mtime)
        fields = _elements(
            Key=name,
            Size=size,
            ETag=f'"{modified:x}-{size:x}"',  # As nginx makes it.
            LastModified=f"{datetime.fromtimestamp(modified, UTC):%Y-%m-%dT%H:%M:%S.000Z}",
        )
        text += f"<Contents>{fields}</Contents>"
    return f"<ListBucketResult>{text}</ListBucketResult>"


class ListingServer(HTTPServer):
    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.port = folder, self.server_address[1]

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: ListingServer

    def do_HEAD(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "application/xml")
        self.end_headers()

    def do_GET(self) -> None:
        page = _page(self.server.folder, dict(parse_qsl(urlsplit(self.path).query)))
        self.do_HEAD()
        self.wfile.write(page.encode())

    def log_message(self, *_: Any) -> None:
        """nginx has logged the request."""
