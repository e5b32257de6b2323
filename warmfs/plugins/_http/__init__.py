"""HTTP/1.1 for the object stores, on libcurl. docs/transport.md describes the parts."""

from warmfs.plugins._http.batch import PlainGet, open_batch
from warmfs.plugins._http.reply import Response, parse_date
from warmfs.plugins._http.transport import Body, Transport

__all__ = ["Body", "PlainGet", "Response", "Transport", "open_batch", "parse_date"]
