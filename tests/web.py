"""A web server on 127.0.0.1 whose every habit a test can set."""

import hashlib
import re
import ssl
import sys
import threading
from dataclasses import dataclass
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


@dataclass
class Seen:
    method: str
    target: str
    headers: dict
    body: bytes
    status: int = 0
    sent: int = 0

    @property
    def path(self):
        return unquote(self.target.partition("?")[0])

    @property
    def query(self):
        return self.target.partition("?")[2]


class Server(ThreadingHTTPServer):
    """Logs each request, and sends the status, headers and body that `answer` returns.

    A body is bytes, or an iterable of them, which is sent in chunks unless the headers give a
    length. If `answer` returns None, or the body raises `ConnectionError`, the connection ends.
    """

    request_queue_size = 256

    def __init__(self, authority=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if authority:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if authority else 'http'}://{self.host}"
        self.log = []
        self.hook = lambda seen: None
        """Is asked first, and may return an answer."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, address)

    def answer(self, seen):
        return 404, {}, b""

    @property
    def sent(self):
        return sum(seen.sent for seen in self.log if seen.status in (200, 206))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.log.append(seen := Seen(self.command, self.path, headers, body))
        if (answer := self.server.hook(seen) or self.server.answer(seen)) is None:
            raise ConnectionError
        seen.status, headers, body = answer
        if isinstance(body, bytes):
            headers, body = {"Content-Length": len(body)} | headers, [body]
        chunked = "Content-Length" not in headers
        self.send_response(seen.status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        if chunked:
            self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        if self.command == "HEAD":
            return
        for piece in filter(None, body):
            seen.sent += len(piece)
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece) if chunked else piece)
        self.wfile.write(b"0\r\n\r\n" * chunked)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def log_message(self, *arguments):
        pass


def ranged(seen, data, headers):
    """The answer to a GET of `data` from a server that honours ranges."""
    asked = re.fullmatch(r"bytes=(\d+)-(\d*)", seen.headers.get("range", ""))
    if not asked:
        return 200, headers, data
    start, stop = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
    if start >= len(data):
        return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
    return (
        206,
        headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"},
        data[start:stop],
    )


class Site(Server):
    """Serves files, and only to GET, as a signed URL does."""

    def __init__(self, authority=None, ranges=True, length=True, etag="strong", modified=True):
        super().__init__(authority)
        self.ranges, self.length, self.etag, self.modified = ranges, length, etag, modified
        self.files = {}
        self._clock = 1_700_000_000

    def put(self, name, data):
        self._clock += 1
        self.files[f"/{name}"] = data, hashlib.md5(data).hexdigest(), self._clock
        return f"{self.url}/{name}"

    def answer(self, seen):
        if seen.method != "GET":
            return 403, {}, b""
        if seen.path not in self.files:
            return 404, {}, f"No {seen.target}".encode()
        data, digest, time = self.files[seen.path]
        headers = {"Content-Type": "application/x-test; charset=binary"}
        if self.etag:
            headers["ETag"] = f'"{digest}"' if self.etag == "strong" else 'W/"same"'
        if self.modified:
            headers["Last-Modified"] = formatdate(time, usegmt=True)
        status, headers, body = ranged(seen, data, headers) if self.ranges else (200, headers, data)
        return status, headers, body if self.length else iter([body])


KINDS_OF_SITE = {
    "etag": {},
    "modified": {"etag": "weak"},
    "chunked-ranges": {"length": False},
    "no-validator": {"etag": None, "modified": False},
    "no-ranges": {"ranges": False},
    "no-length": {"ranges": False, "length": False},
    "nothing": {"ranges": False, "length": False, "etag": None, "modified": False},
}
