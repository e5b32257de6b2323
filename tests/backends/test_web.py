"""http:// and https://, against servers of every habit."""

import base64
import functools
import logging
import pickle
import shutil
import threading
import time
import traceback
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
import trustme

import warmfs
from tests.backends.everywhere import DATA, Everywhere, Remote
from tests.checkpoint.builders import assert_same, sharded_safetensors, weights
from tests.support import MIB, content, in_threads
from tests.web import KINDS_OF_SITE, Site
from warmfs.errors import FileChangedError, UnsupportedError

SECRET = "hunter2/"
OTHER = content(len(DATA), seed=1)


@pytest.fixture
def site():
    with Site() as site:
        yield site


@pytest.fixture
def cdn():
    with Site() as site:
        yield site


@pytest.fixture
def fs():
    return warmfs.filesystem("http", timeout=5)


def redirect(location, status=302):
    return status, {"Location": location}, b""


@pytest.mark.slow
class TestEverywhere(Everywhere):
    @pytest.fixture
    def remote(self, site):
        return Remote(site.url, {}, site.put, lambda: site.sent, may_list=False)


def test_a_large_file_comes_in_parallel_ranges(site, fs):
    together = threading.Barrier(2, timeout=10)
    url = site.put("f", DATA)

    def meet(seen):
        if seen in site.log[1:3]:
            together.wait()

    site.hook = meet
    assert fs.cat_file(url) == DATA
    assert {(seen.method, seen.status) for seen in site.log} == {("GET", 206)}
    assert {seen.headers["accept-encoding"] for seen in site.log} == {"identity"}
    assert site.sent == len(DATA)


@pytest.mark.parametrize("kind", KINDS_OF_SITE)
def test_a_handle_never_mixes_versions(kind, fs):
    with Site(**KINDS_OF_SITE[kind]) as site:
        file = fs.open(url := site.put("f", DATA))
        assert file.read(10) == DATA[:10]
        elsewhere = pickle.dumps(file)
        site.put("f", OTHER)
        if site.ranges and site.modified:
            with pytest.raises(FileChangedError):
                file.pread(5 * MIB, 10)
        else:
            assert file.pread(5 * MIB, 10) == DATA[5 * MIB :][:10]
        warmfs.clear_cache()
        fs.clear_instance_cache()
        with pytest.raises(FileChangedError):
            pickle.loads(elsewhere).read()
        assert fs.cat_file(url) == OTHER


@pytest.mark.parametrize("kind", ["no-ranges", "no-length", "nothing"])
def test_without_ranges_one_request_serves_all(kind, fs):
    with Site(**KINDS_OF_SITE[kind]) as site:
        url = site.put("f", DATA)
        found = in_threads(6, lambda n: fs.cat_file(url, n * MIB, n * MIB + 100))
        assert found == [DATA[n * MIB :][:100] for n in range(6)]
        assert (fs.cat_file(url), fs.size(url)) == (DATA, len(DATA))
        assert (len(site.log), site.sent) == (1, len(DATA))


@pytest.mark.slow
def test_a_pass_is_read_while_it_arrives_and_may_outlast_the_timeout(site):
    started = threading.Event()

    def slowly():
        yield DATA[: 2 * MIB]
        assert started.wait(10)
        for start in range(2 * MIB, len(DATA), MIB // 2):
            time.sleep(0.15)
            yield DATA[start : start + MIB // 2]

    site.hook = lambda seen: (200, {"Content-Length": len(DATA), "ETag": '"1"'}, slowly())
    with warmfs.open(f"{site.url}/f", timeout=0.6) as file:
        assert file.read(10) == DATA[:10]
        started.set()
        assert file.pread(len(DATA) - 10, 10) == DATA[-10:]
    assert len(site.log) == 1


@pytest.mark.parametrize("headers", [{"Content-Length": len(DATA), "ETag": '"1"'}, {}])
def test_a_pass_that_breaks_off_starts_again(site, fs, headers):
    def body():
        yield DATA[: 3 * MIB]
        if len(site.log) == 1:
            raise ConnectionError
        yield DATA[3 * MIB :]

    site.hook = lambda seen: (200, headers, body())
    assert fs.cat_file(f"{site.url}/f") == DATA


def test_a_full_disk_ends_a_pass(fs, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with Site(ranges=False) as site, pytest.raises(OSError, match="set TMPDIR"):
        fs.cat_file(site.put("f", DATA))


def test_without_a_validator_unchanged_content_keeps_its_blocks():
    with Site(etag=None, modified=False) as site:
        fs, url = warmfs.filesystem("http", cache_timeout=0), site.put("f", DATA)
        assert [fs.cat_file(url), fs.cat_file(url)] == [DATA, DATA]
        assert warmfs.stats().bytes_fetched == len(DATA)
        assert fs.cat_file(site.put("f", OTHER)) == OTHER


def test_without_a_length_an_etag_spares_a_second_copy(site):
    fs, rest = warmfs.filesystem("http", cache_timeout=0), [DATA[MIB:]]

    def body():
        yield DATA[:MIB]
        yield rest.pop() if rest else b"never read"

    site.hook = lambda seen: (200, {"ETag": '"1"'}, body())
    assert [fs.cat_file(f"{site.url}/f") for _ in range(2)] == [DATA, DATA]
    assert len(site.log) == 2


def test_pythons_own_server(tmp_path, fs):
    (tmp_path / "é f").write_bytes(DATA)
    (tmp_path / "empty").write_bytes(b"")
    log = []
    logging_handler = type(
        "H", (SimpleHTTPRequestHandler,), {"log_message": lambda *a: log.append(a)}
    )
    handler = functools.partial(logging_handler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        top = f"http://127.0.0.1:{server.server_port}"
        try:
            with fs.open(f"{top}/é f") as file:
                assert file.pread(5 * MIB, 9) + file.read() == DATA[5 * MIB :][:9] + DATA
            assert len(log) == 1
            assert fs.cat_file(f"{top}/empty") == b""
            assert not fs.exists(f"{top}/missing")
        finally:
            server.shutdown()


def test_info_has_fsspecs_keys(site, fs):
    url = site.put("f", b"data")
    theirs = fsspec.filesystem("http")
    site.hook = lambda seen: (405, {}, b"") if seen.method == "HEAD" else None
    info, expected = fs.info(url), theirs.info(url)
    for key in ("size", "type", "mimetype", "ETag"):
        assert info[key] == expected[key]
    assert fs.modified(url).timestamp() == 1_700_000_001


@pytest.mark.parametrize("spelling", ["headers", "client_kwargs"])
def test_headers_are_sent_and_are_the_identity(site, spelling):
    url = site.put("f", b"data")
    site.hook = lambda seen: None if seen.headers.get("x-key") == SECRET else (401, {}, b"")
    headers = {"X-Key": SECRET}
    options = {"headers": headers} if spelling == "headers" else {spelling: {"headers": headers}}
    fs = warmfs.filesystem("http", **options)
    assert fs.cat_file(url) == b"data"
    assert SECRET not in fs.to_json(include_password=False)
    with pytest.raises(PermissionError):
        warmfs.open(url).read()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"headers": {"Range": "bytes=0-1"}}, "'range' cannot be set"),
        ({"headers": {"Accept-Encoding": "gzip"}}, "'accept-encoding' cannot be set"),
        ({"headers": {"a": "b\r\nc: d"}}, "line break"),
        ({"headers": ["a"]}, "must be a dict"),
        ({"ssl": False}, "no option 'ssl'"),
        ({"client_kwargs": {"auth": ("a", "b")}}, "no option 'auth'"),
    ],
)
def test_options_are_honoured_or_refused(site, options, message):
    with pytest.raises(ValueError, match=message):
        warmfs.open(site.put("f", b""), **options)
    assert site.log == []


@pytest.mark.parametrize(
    "url", ["http://", "http:///f", "http://a b/f", "http://127.0.0.1:99999/f"]
)
def test_a_url_needs_a_host(url):
    with pytest.raises(ValueError, match="needs a host"):
        warmfs.open(url)


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("a b/é#part", "/a%20b/%C3%A9"),
        ("a%2Fb%7E?s=a%2Bb+c&t=[*]/", "/a%2Fb%7E?s=a%2Bb+c&t=[*]/"),
        ("100%/", "/100%25/"),
        ("a//b\r\nX: y", "/a//b%0D%0AX:%20y"),
        ("f?next=https://x/y", "/f?next=https://x/y"),
    ],
)
def test_what_is_sent_for_a_url(site, fs, typed, sent):
    site.hook = lambda seen: (200, {"ETag": '"1"'}, seen.target.encode())
    url = f"{site.url}/{typed}"
    assert fs.cat(url) == sent.encode()
    assert fs.isfile(url)
    with fsspec.open(f"warm{url}") as file:
        assert file.read() == sent.encode()


def test_nothing_lists_or_writes(site, fs):
    url = site.put("d/f", b"data")
    assert fs.ls(url) == fs.find(url) == fs.glob(url) == [f"{site.host}/d/f"]
    for call in (
        fs.ls,
        fs.find,
        lambda path: fs.glob(f"{path}/*"),
        lambda path: fs.cat(f"{path}/*"),
    ):
        with pytest.raises(UnsupportedError, match="cannot list"):
            call(f"{site.url}/d")
    with pytest.raises(UnsupportedError, match="writing"):
        fs.open(url, "wb")


@pytest.mark.parametrize(
    ("status", "error"),
    [(410, FileNotFoundError), (403, PermissionError), (204, OSError), (503, TimeoutError)],
)
def test_an_error_is_not_absence(site, status, error):
    site.hook = lambda seen: (status, {}, b"")
    with pytest.raises(error) as caught:
        warmfs.filesystem("http", timeout=0.2).info(f"{site.url}/f")
    assert type(caught.value) is error


def test_a_pause_that_the_server_asks_for_is_kept(site, fs):
    url, pauses = site.put("f", b"data"), []
    backend = fs._store.backend
    backend.retry = warmfs.plugins.Retry(60, sleep=pauses.append)
    site.hook = lambda seen: (429, {"Retry-After": 30}, b"") if len(site.log) == 1 else None
    assert (fs.cat_file(url), pauses) == (b"data", [30])
    site.hook = lambda seen: (429, {"Retry-After": 300}, b"")
    with pytest.raises(TimeoutError, match="pause of 300 s"):
        fs.cat_file(url + "2")
    assert len(site.log) == 3


def test_a_redirect_is_followed_once_and_again_when_its_target_expires(site, cdn, fs):
    cdn.put("blob", DATA)
    key = ["one"]
    site.hook = lambda seen: redirect(f"{cdn.url}/blob?key={key[0]}")
    cdn.hook = lambda seen: None if seen.query == f"key={key[0]}" else (403, {}, b"")
    with fs.open(f"{site.url}/f") as file:
        assert file.pread(3 * MIB, 9) == DATA[3 * MIB :][:9]
        assert len(site.log) == 1
        key[0] = "two"
        assert file.read() == DATA
    assert len(site.log) == 2


def test_a_target_that_fails_is_given_up(site, cdn, fs):
    site.put("blob", DATA), cdn.put("blob", DATA)
    site.hook = lambda seen: redirect(f"{cdn.url}/blob") if seen.path == "/f" else None
    with fs.open(f"{site.url}/f") as file:
        site.hook = lambda seen: redirect("/blob") if seen.path == "/f" else None
        cdn.hook = lambda seen: (502, {}, b"")
        assert file.read() == DATA


def test_a_redirect_to_another_file_is_another_version(site):
    fs, latest = warmfs.filesystem("http", cache_timeout=0), ["/1"]
    site.hook = lambda seen: (
        redirect(latest[0]) if seen.path == "/f" else (200, {"ETag": '"x"'}, seen.path.encode())
    )
    assert fs.cat_file(f"{site.url}/f") == b"/1"
    latest[0] = "/2"
    assert fs.cat_file(f"{site.url}/f") == b"/2"


def test_credentials_stay_with_their_origin(site, cdn):
    site.put("back", b"data")
    hops = {"/f": "/same", "/same": f"{cdn.url}/away"}
    site.hook = lambda seen: redirect(hops[seen.path]) if seen.path in hops else None
    cdn.hook = lambda seen: redirect(f"http://a:b@{site.host}/back", 307)
    headers = {"X-Key": "k", "Cookie": "c", "User-Agent": "mine"}
    assert warmfs.open(f"http://me:p%40ss@{site.host}/f?q=1", headers=headers).read() == b"data"
    for seen in site.log[:2]:
        assert seen.headers["authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
        assert seen.headers["x-key"] == "k"
    for seen in (*cdn.log, site.log[2]):
        assert {"authorization", "cookie", "x-key", "referer"}.isdisjoint(seen.headers)
        assert (seen.headers["user-agent"], seen.query) == ("mine", "")


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("/f", "more than 10 redirects"),
        ("file:///dev/null", "not an HTTP URL"),
        ("ftp://127.0.0.1/f", "not an HTTP URL"),
        ("http://[/f", "not an HTTP URL"),
    ],
)
def test_redirects_are_bounded(site, fs, location, message):
    site.hook = lambda seen: redirect(location)
    with pytest.raises(OSError, match=message):
        fs.cat_file(f"{site.url}/f")
    assert len(site.log) == (11 if location == "/f" else 1)


def test_a_redirect_steps_up_to_https_and_never_down(site, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(bundle := tmp_path / "ca.pem")
    with Site(authority) as secure:
        url = secure.put("f", b"data")
        with pytest.raises(OSError, match="certificate"):
            warmfs.open(url)
        site.hook = lambda seen: redirect(url, 301)
        assert warmfs.open(f"{site.url}/f", ca_bundle=bundle).read() == b"data"
        secure.hook = lambda seen: redirect(f"{site.url}/g")
        with pytest.raises(OSError, match="from HTTPS to HTTP"):
            warmfs.open(url, ca_bundle=bundle)
    assert len(site.log) == 1


@pytest.mark.slow
@pytest.mark.parametrize("query", [f"sig={SECRET}", SECRET, "hunter2=="])
def test_a_query_stays_out_of_messages_and_cache_files(site, tmp_path, caplog, query):
    caplog.set_level(logging.DEBUG, "warmfs")
    warmfs.configure(shared=True, shared_dir=tmp_path / "shared")
    fs, shown = warmfs.filesystem("http", timeout=0.3), []
    url = f"{site.put('f', DATA)}?{query}".replace("//", "//me:hunter2@")

    def fails(call, *arguments):
        with pytest.raises((OSError, ValueError)) as caught:
            call(*arguments)
        shown.extend([*traceback.format_exception(caught.value), repr(caught.value)])

    file = fs.open(url)
    assert file.read(10) == DATA[:10]
    shown.append(repr(file))
    site.put("f", OTHER)
    fails(file.pread, 5 * MIB, 10)
    fails(warmfs.checkpoint.load, url)
    fails(warmfs.filesystem("https").open, url)
    for answer in [(status, {}, url.encode()) for status in (403, 404, 500)] + [redirect(url)]:
        site.hook = lambda seen, answer=answer: answer
        fs.invalidate_cache()
        for call in (fs.cat, fs.info, fs.ls, lambda url: fs.get(url, str(tmp_path))):
            fails(call, url)
    stored = [path for path in (tmp_path / "shared").rglob("*") if path.is_file()]
    assert stored and f"{site.url}/f?" in caplog.text
    assert "hunter2" not in "".join([*shown, caplog.text, *map(str, stored)])
    assert not any(b"hunter2" in path.read_bytes() for path in stored)


@pytest.mark.slow
def test_a_signed_url_on_the_command_line(site, tmp_path):
    url = f"{site.put('f.bin', DATA)}?sig={SECRET}"
    site.hook = lambda seen: None if seen.query == f"sig={SECRET}" else (403, {}, b"")
    remote = Remote(site.url, {}, None, None)
    remote.command("cp", url, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["f.bin"]
    error = remote.command("cat", url + "x", status=1).decode()
    assert error.startswith(f"warmfs: {site.url}/f.bin?sig=...: HTTP 403: if the URL is signed")
    assert b"hunter2" not in remote.command("--debug", "cat", url + "x", status=1)


def test_urls_that_differ_only_in_their_query_are_two_files(site, tmp_path):
    warmfs.configure(shared=True, shared_dir=tmp_path / "shared")
    site.hook = lambda seen: (200, {"ETag": '"1"'}, seen.query.encode())
    url = f"{site.url}/f.txt?id="
    with warmfs.local_path(url + "1") as one, warmfs.local_path(url + "2") as two:
        found = [(Path(path).name, Path(path).read_bytes()) for path in (one, two)]
    assert found == [("f.txt", b"id=1"), ("f.txt", b"id=2")]


def test_a_checkpoints_files_are_all_asked_for_with_its_query(site):
    tensors = weights(2)
    for name, data in sharded_safetensors(tensors, 2).items():
        site.put(f"m/{name}", data)
    site.hook = lambda seen: None if seen.query == f"sig={SECRET}" else (403, {}, b"")
    for name in ("m", "m/model.safetensors.index.json"):
        checkpoint = warmfs.checkpoint.open(f"{site.url}/{name}?sig={SECRET}")
        assert_same(checkpoint.load(), tensors)
        assert SECRET not in repr(checkpoint)


def test_register_leaves_http_to_fsspec():
    before = fsspec.get_filesystem_class("https")
    warmfs.register()
    assert fsspec.get_filesystem_class("https") is before
