"""fsspec's HTTP filesystem behind the cache."""

import gzip
import hashlib
import math
import pickle
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

import warmfs
from tests.support import KIB, MIB, content, run_script

DATA = content(3 * MIB)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        site = self.server
        site.log.append((self.command, self.path))
        site.before(self)
        if site.statuses:
            return self.reply(site.statuses.pop(0))
        below = {p[len(self.path) :] for p in site.files if p.startswith(self.path)} - {""}
        if self.path.endswith("/") and below:
            links = {re.sub("/.*", "/", name) for name in below} | {"../", "?C=M"}
            page = "".join(f'<a href="{link}">.</a>' for link in links)
            return self.reply(200, page.encode(), {"Content-Type": "text/html"})
        if any(name.startswith("/") for name in below):
            return self.reply(301, b"", {"Location": self.path + "/"})
        if self.path not in site.files:
            return self.reply(404)
        data = site.files[self.path]
        headers = {"ETag": f'"{hashlib.md5(data).hexdigest()}"'} if site.etags else {}
        if site.compresses and "gzip" in self.headers.get("Accept-Encoding", ""):
            data, headers["Content-Encoding"] = gzip.compress(data, 1), "gzip"
        if site.ranges and (
            wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        ):
            part = data[int(wanted[1]) : int(wanted[2]) + 1]
            return self.reply(206 if part else 416, part, headers)
        self.reply(200, data, headers)

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        if self.server.lengths:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body)
            self.wfile.write(body)


class Site(ThreadingHTTPServer):
    request_queue_size = 128
    etags = ranges = lengths = True
    compresses = False
    sent = 0

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.log, self.statuses = {"/a": DATA}, [], []
        self.before = lambda request: None

    def handle_error(self, request, address):
        """A client that wants only the headers hangs up."""


@pytest.fixture
def site():
    with Site() as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield site
        site.shutdown()


def wrapped(**options):
    return warmfs.wrap(fsspec.filesystem("http"), **options)


def test_a_file_crosses_the_wire_once(site):
    for fs in (wrapped(cache_timeout=0), wrapped(cache_timeout=0)):
        with fs.open(f"{site.url}/a") as file:
            assert file.read() == DATA
        assert fs.cat_file(f"{site.url}/a", -10) == DATA[-10:]
    assert site.sent == warmfs.stats().backends["wrapped-http"].bytes_fetched == len(DATA)


def test_an_immutable_file_needs_no_second_request(site):
    fs = wrapped(cache_timeout=math.inf)
    fs.cat_file(f"{site.url}/a")
    site.log.clear()
    assert fs.cat_file(f"{site.url}/a") == DATA
    assert site.log == []


@pytest.mark.parametrize("replacement", [content(3 * MIB, 1), b"short", None], ids=range(3))
def test_a_handle_never_mixes_versions(site, replacement):
    fs = wrapped()
    with fs.open(f"{site.url}/a") as file:
        assert file.read(10) == DATA[:10]

        def replace(request):  # At the last moment: after any look that comes before the fetch.
            if request.command == "GET":
                site.files = {"/a": replacement} if replacement else {}

        site.before = replace
        with pytest.raises(warmfs.FileChangedError):
            file.pread(2 * MIB, 10)
    if replacement:
        assert fs.cat_file(f"{site.url}/a") == replacement


def test_without_a_validator_staleness_is_still_bounded(site):
    site.etags = False
    fs = wrapped(cache_timeout=0)
    assert fs.cat_file(f"{site.url}/a") == DATA
    site.files["/a"] = DATA[::-1]
    assert fs.cat_file(f"{site.url}/a") == DATA[::-1]


@pytest.mark.parametrize(("quirk", "value"), [("ranges", 0), ("lengths", 0), ("compresses", 1)])
def test_an_awkward_server_gives_the_right_bytes(site, quirk, value):
    setattr(site, quirk, value)
    fs = wrapped()
    assert fs.cat_file(f"{site.url}/a", MIB + 5, MIB + 9) == DATA[MIB + 5 : MIB + 9]
    assert fs.cat_file(f"{site.url}/a") == DATA


@pytest.mark.parametrize(
    ("status", "error"), [(403, PermissionError), (503, TimeoutError), (400, OSError)]
)
@pytest.mark.parametrize("operation", ["exists", "isfile", "info", "cat_file", "ls"])
def test_an_error_is_not_absence(site, status, error, operation):
    site.statuses = [status] * 1000
    with pytest.raises(OSError) as caught:
        getattr(wrapped(timeout=0.1), operation)(f"{site.url}/a")
    assert type(caught.value) is error


def test_a_server_that_is_down_is_not_absence(site):
    site.shutdown()
    site.server_close()
    with pytest.raises(TimeoutError):
        wrapped(timeout=0.1).exists(f"{site.url}/a")


def test_absence_and_passing_errors(site):
    fs = wrapped()
    assert not fs.exists(f"{site.url}/b")
    with pytest.raises(FileNotFoundError):
        fs.open(f"{site.url}/b")
    site.statuses = [503] * 4
    assert fs.cat_file(f"{site.url}/a") == DATA


def test_index_pages_and_queries(site):
    site.files = {"/d/x.csv": b"x", "/d/e/y.csv": b"yy", "/d/z": b"", "/q?page=1": b"q"}
    fs, top = wrapped(), f"{site.url}/d"
    assert fs.ls(top) == [f"{top}/e", f"{top}/x.csv", f"{top}/z"]
    assert fs.cat(f"{top}/**/*.csv") == {f"{top}/e/y.csv": b"yy", f"{top}/x.csv": b"x"}
    assert fs.cat(f"{top}/z") == b""
    assert fs.cat(f"{site.url}/q?page=1") == b"q"


def test_the_wrapped_filesystems_headers_are_sent_and_its_bytes_are_its_own(site):
    site.before = lambda request: request.headers["Key"] or site.statuses.append(403)
    allowed = warmfs.wrap(fsspec.filesystem("http", headers={"Key": "k"}))
    assert allowed.cat_file(f"{site.url}/a", 0, KIB) == DATA[:KIB]
    with pytest.raises(PermissionError):
        wrapped().cat_file(f"{site.url}/a", 0, KIB)


def test_writing_is_refused(site):
    with pytest.raises(NotImplementedError, match="partial_writes"):
        wrapped().open(f"{site.url}/b", "wb")


def test_forked_and_unpickled_copies_read_and_share(site, tmp_path):
    script = """
        import hashlib, os, pickle, sys
        fs = pickle.loads(bytes.fromhex(sys.argv[1]))
        file = fs.open(sys.argv[2])
        head = file.read(10)
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        print(hashlib.md5(head + file.read()).hexdigest(), flush=True)
    """
    warmfs.configure(shared=True, shared_dir=tmp_path / "shared")
    pickled = pickle.dumps(wrapped()).hex()
    for _ in range(2):
        out = run_script(script, pickled, f"{site.url}/a", PYTHONWARNINGS="ignore")
        assert out.split() == [hashlib.md5(DATA).hexdigest()] * 2
    assert site.sent == len(DATA)
