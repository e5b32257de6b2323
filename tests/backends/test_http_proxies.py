import selectors
import socket
import socketserver
import threading
from contextlib import suppress

import pytest
from botocore.utils import get_environ_proxies
from requests.utils import get_environ_proxies as requests_proxies
from requests.utils import select_proxy

from warmfs.errors import TransientError
from warmfs.plugins._http import Transport
from warmfs.plugins._http.proxies import find_proxy
from warmfs.testing import GCSServer

PROXY = "http://127.0.0.1:9"


@pytest.fixture
def environment(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return monkeypatch.setenv


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "ALL_PROXY"])
@pytest.mark.parametrize(
    "no_proxy", ["", "*", "a.test", ".a.test", "b.a.test:9000", "b.a.test:1", "x, 127.0.0.1:9000"]
)
def test_proxies_are_chosen_as_the_official_clients_do(environment, variable, no_proxy):
    environment(variable, PROXY)
    environment("NO_PROXY", no_proxy)
    for origin in ("https://b.a.test:9000", "http://c.test", "https://127.0.0.1:9000"):
        scheme = origin.partition(":")[0]
        assert find_proxy(origin, {}, False) == get_environ_proxies(origin).get(scheme), origin
        if "127" not in origin:  # For an address, requests does not look at the port.
            assert find_proxy(origin, {}, True) == select_proxy(origin, requests_proxies(origin))


def test_networks_and_explicit_proxies(environment):
    environment("https_proxy", "proxy.test:3128")
    environment("no_proxy", "10.0.0.0/8,::1,nonsense/")
    origins = ["https://10.1.2.3", "https://[::1]:9000", "https://11.1.2.3"]
    assert [find_proxy(o, {}, True) for o in origins] == [None, None, "http://proxy.test:3128"]
    assert find_proxy(origins[0], {"https": PROXY}, True) == PROXY


class Proxy(socketserver.StreamRequestHandler):
    def handle(self):
        method, address, _ = self.rfile.readline().decode().split()
        while self.rfile.readline().strip():
            pass
        self.server.methods.append(method)
        self.wfile.write(b"HTTP/1.1 %d X\r\nContent-Length: 0\r\n\r\n" % self.server.status)
        if self.server.status == 200:
            port = int(address.rpartition(":")[2])
            with socket.create_connection(("127.0.0.1", port)) as store, suppress(OSError):
                other = {store: self.connection, self.connection: store}
                selector = selectors.PollSelector()
                for each in other:
                    selector.register(each, selectors.EVENT_READ)
                while data := (ready := selector.select()[0][0].fileobj).recv(65536):
                    other[ready].sendall(data)


@pytest.fixture
def proxy():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.daemon_threads, proxy.methods = True, []
        proxy.url = f"http://me:hunter2@127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        yield proxy
        proxy.shutdown()


def test_a_tunnel_is_used_unless_no_proxy_names_the_port(pool, proxy, environment):
    proxy.status = 200
    environment("HTTPS_PROXY", proxy.url)
    with GCSServer(tls=True) as server:
        server.put("b", "k", b"data")
        for no_proxy in (server.url.removeprefix("https://"), "127.0.0.1:1"):
            assert proxy.methods == []
            environment("NO_PROXY", no_proxy)
            reply = Transport(server.ca_file).request("GET", f"{server.url}/b/k", {}, deadline=5)
            assert (reply.body, reply.headers["content-length"]) == (b"data", "4")
    assert proxy.methods == ["CONNECT"]


@pytest.mark.parametrize(("scheme", "status"), [("http", 407), ("https", 407), ("https", 403)])
def test_a_proxys_refusal_fails_at_once(pool, proxy, scheme, status):
    proxy.status = status
    with pytest.raises(OSError, match=f"the proxy refused with HTTP {status}") as caught:
        Transport(True, {scheme: proxy.url}).request(
            "GET", f"{scheme}://127.0.0.1:9", {}, deadline=5
        )
    assert type(caught.value) is OSError and "hunter2" not in str(caught.value)


def test_a_proxys_passing_failure_is_an_unsent_request(pool, proxy):
    proxy.status = 503
    with pytest.raises(TransientError) as caught:
        Transport(True, {"https": proxy.url}).request("PUT", "https://127.0.0.1:9", {}, deadline=5)
    assert not caught.value.sent
