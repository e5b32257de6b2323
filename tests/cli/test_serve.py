"""`warmfs serve`, as a user runs it: in one process, with its clients in others."""

import json
import os
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import pytest

from tests.cli.processes import started
from tests.support import ROOT
from warmfs.cli import _serve
from warmfs.cli._signals import Stopped
from warmfs.testing import GCSServer, Link
from warmfs.testing._server import _call

CLIENTS = """
import fsspec, gcsfs
with fsspec.open("warmgs://bucket/a") as file:
    print(file.read())
fs = gcsfs.GCSFileSystem()
fs.pipe("bucket/b", b"from gcsfs")
print(fs.credentials.token, fs.ls("bucket"))
"""


@pytest.fixture
def serve(cli, monkeypatch):
    """Runs the command here, stops it once it is ready, and gives its result and its server."""
    servers = []

    class Server(GCSServer):
        def __init__(self, link, **options):
            super().__init__(link, **options)
            self.link = link
            servers.append(self)

    def announce(url, *rest, original=_serve._announce):
        original(url, *rest)
        urlopen(f"{url}/storage/v1/b?project=any").close()
        raise Stopped(signal.SIGINT)

    monkeypatch.setattr("warmfs.testing.GCSServer", Server)
    monkeypatch.setattr(_serve, "_announce", announce)
    return lambda *words: (cli("serve", *words), servers[-1])


@pytest.mark.slow
def test_the_printed_lines_are_all_that_a_shell_needs():
    environment = os.environ | {"PYTHON": sys.executable, "CLIENTS": CLIENTS}
    environment.pop("PYTHONUNBUFFERED", None)
    with started("serve", env=environment, text=True) as process:
        lines = "".join(process.stdout.readline() for _ in range(3))
        assert lines.startswith("export STORAGE_EMULATOR_HOST=http://127.0.0.1:")
        script = """
            printf hello | "$PYTHON" -m warmfs cp - gs://bucket/a
            "$PYTHON" -c "$CLIENTS"
            "$PYTHON" -m warmfs cat gs://bucket/b
        """
        output = subprocess.check_output(
            ["sh", "-ec", lines + script], env=environment, cwd=ROOT, text=True, timeout=120
        )
        assert output == "b'hello'\nanon ['bucket/a', 'bucket/b']\nfrom gcsfs"
        process.send_signal(signal.SIGINT)
        rest, messages = process.communicate(timeout=60)
    assert (process.returncode, rest) == (0, "")
    assert "Objects live in memory" in messages
    assert "Traceback" not in messages


def test_sigterm_stops_it_while_a_client_is_connected_and_frees_the_port(serve):
    with started("serve", "--json") as process:
        port = urlsplit(json.loads(process.stdout.readline())["url"]).port
        with socket.create_connection(("127.0.0.1", port)):
            process.terminate()
            assert process.communicate(timeout=60) == (b"", b"")
    assert process.returncode == 0
    assert serve("--json", "--port", port)[0].json["url"] == f"http://127.0.0.1:{port}"


def test_buckets_exist_at_once_and_no_request_is_logged(serve):
    result, server = serve("--json", "--bucket=a", "--bucket=b", "--bucket=a")
    assert result.json["buckets"] == ["a", "b"]
    assert server.names("a") == server.names("b") == server.requests == []
    with pytest.raises(FileNotFoundError):
        server.names("bucket")


@pytest.mark.parametrize(
    ("words", "link", "said"),
    [
        ("", None, "as fast as this machine allows."),
        ("--cloud", Link(), "30 ms to the first byte, 100 MB/s a connection, 1,250 MB/s in all."),
        ("--cloud --latency 0", Link(latency=0), "to 0 ms to the first byte, 100 MB/s"),
        ("--latency 5ms", Link(0.005, float("inf"), float("inf")), "5 ms to the first byte."),
        ("--connection-rate 20MB/s --total-rate 1GB", Link(0, 20e6, 1e9), "20 MB/s a connection"),
    ],
)
def test_the_link(serve, words, link, said):
    result, server = serve(*words.split())
    assert (result.status, server.link) == (0, link)
    assert said in result.err


def test_a_proxy_is_bypassed(cli, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "inside")
    assert _serve._variables("url")["no_proxy"] == "inside,127.0.0.1"


def test_a_port_in_use(cli, server):
    port = urlsplit(server.url).port
    assert cli("serve", "--port", port).failure().startswith(f"port {port} is in use.")


@pytest.mark.parametrize(
    ("word", "status", "said"),
    [
        ("--latency=30", 2, "such as 30ms"),
        ("--latency=soon", 2, "such as 30ms"),
        ("--total-rate=0", 2, "at least 1"),
        ("--port=70000", 2, "65535"),
        ("--bucket=gs://a", 1, "Invalid bucket name"),
    ],
)
def test_bad_input(cli, word, status, said):
    result = cli("serve", word)
    assert said in result.failure(status)
    assert result.data == b""


def test_finished_uploads_do_not_pile_up(server, monkeypatch):
    monkeypatch.setattr(_call, "_MAX_RESULTS", 2)
    start = f"{server.url}/upload/storage/v1/b/bucket/o?uploadType=resumable&name=a"
    for _ in range(5):
        with urlopen(Request(start, b"{}")) as reply:
            urlopen(Request(reply.headers["Location"], b"data", method="PUT")).close()
    assert server.get("bucket", "a") == b"data"
    assert len(server._state.resumables) == 2
