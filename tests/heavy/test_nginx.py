"""http:// against nginx."""

import itertools
import os
import shutil
from urllib.parse import unquote

import fsspec
import pandas as pd
import pytest

import warmfs
import warmfs.testing
from tests.backends.everywhere import DATA, Everywhere, Remote
from tests.daemons import running
from tests.s3_daemons import free_port
from tests.support import MIB

CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    client_body_temp_path temporary;
    proxy_temp_path temporary;
    fastcgi_temp_path temporary;
    scgi_temp_path temporary;
    uwsgi_temp_path temporary;
    log_format sent '$status $body_bytes_sent $uri';
    access_log requests sent;
    gzip on;
    gzip_types *;
    server {
        listen 127.0.0.1:PORT;
        root files;
        location /plain/ { try_files $uri =404; }
        location /dated/ { try_files $uri =404; etag off; }
        location /whole/ { try_files $uri =404; max_ranges 0; }
        location /made/ { try_files $uri =404; ssi on; ssi_types *; }
        location /index/ { autoindex on; }
        location /moved/ { rewrite ^/moved/(.*) /plain/$1 redirect; }
    }
}
"""


class Nginx:
    """It takes its validators from a file's size and second, so each write gets another."""

    def __init__(self, folder, port):
        self.folder, self.url = folder, f"http://127.0.0.1:{port}"
        self._clock = itertools.count(1_700_000_000)

    def put(self, name, data):
        path = self.folder / "files" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        os.utime(path, (next(self._clock),) * 2)
        return f"{self.url}/{name}"

    def requests(self, top):
        """The status and the bytes of each request below `top`."""
        # nginx logs a request after its reply, but in order.
        assert not warmfs.filesystem("http").exists(f"{self.url}/plain/barrier")
        lines = (self.folder / "requests").read_text(errors="replace").splitlines()
        fields = (line.split(" ", 2) for line in lines)
        return [(int(status), int(sent)) for status, sent, path in fields if f"/{top}/" in path]


@pytest.fixture(scope="module")
def nginx(tmp_path_factory):
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not program:
        pytest.skip("nginx is not installed")
    folder, port = tmp_path_factory.mktemp("nginx"), free_port()
    (folder / "nginx.conf").write_text(CONFIG.replace("PORT", str(port)))
    with running([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"], port, folder):
        yield Nginx(folder, port)


class TestConformance(warmfs.testing.BackendConformance):
    @pytest.fixture(params=["plain", "dated", "whole", "made"])
    def url(self, nginx, request):
        return f"{nginx.url}/{request.param}"

    @pytest.fixture
    def put_file(self, nginx):
        return lambda path, data: nginx.put(unquote(path.partition("/")[2]), data)


class TestEverywhere(Everywhere):
    @pytest.fixture(params=["plain", "moved"])
    def remote(self, nginx, tmp_path, request):
        top = tmp_path.name
        return Remote(
            f"{nginx.url}/{request.param}/{top}",
            {},
            lambda name, data: nginx.put(f"plain/{top}/{name}", data),
            lambda: sum(sent for status, sent in nginx.requests(top) if status < 300),
            may_list=False,
        )


@pytest.mark.parametrize("location", ["whole", "made"])
def test_without_ranges_it_is_asked_once(nginx, location):
    with warmfs.open(nginx.put(f"{location}/{location}-once/f", DATA)) as file:
        assert file.pread(5 * MIB, 9) + file.read() == DATA[5 * MIB :][:9] + DATA
    assert [status for status, _ in nginx.requests(f"{location}-once")] == [200]


def test_pandas_reads_some_columns_of_a_table(nginx):
    table = pd.DataFrame({"a": range(1000), "b": [DATA[n * 5000 :][:5000] for n in range(1000)]})
    url = nginx.put("plain/table/t.parquet", table.to_parquet())
    assert pd.read_parquet(f"warm{url}?key=1", columns=["a"]).equals(table[["a"]])
    assert sum(sent for _, sent in nginx.requests("table")) < MIB


def test_an_index_page_is_no_directory(nginx):
    nginx.put("index/d/f", b"data")
    with pytest.raises(warmfs.errors.UnsupportedError, match="cannot list"):
        fsspec.filesystem("warmhttp").ls(f"{nginx.url}/index/d/")
