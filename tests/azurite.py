"""Azurite, Microsoft's emulator of Azure Storage, on 127.0.0.1, and a relay in front of it."""

import base64
import http.client
import json
import shutil
import time
from contextlib import contextmanager

import pytest

from tests.daemons import running
from tests.s3_daemons import free_port
from tests.web import Server

# The account and the key that every Azurite has, from its documentation.
ACCOUNT = "devstoreaccount1"
KEY = "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="


def connection_string(url, secret=f"AccountKey={KEY}"):
    return f"AccountName={ACCOUNT};{secret};BlobEndpoint={url}/{ACCOUNT}"


@contextmanager
def azurite(folder, *options):
    """Yields its port."""
    if not (program := shutil.which("azurite-blob")):
        pytest.skip("Azurite is not installed: `make test-all` installs it")
    port = free_port()
    command = [program, "--blobHost=127.0.0.1", f"--blobPort={port}", "--disableTelemetry"]
    command += ["--inMemoryPersistence", "--silent", "--skipApiVersionCheck", *options]
    with running(command, port, folder):
        yield port


def access_token(seconds=3600):
    """Azurite checks a token's claims, and not its signature."""
    now = int(time.time())
    claims = {"aud": "https://storage.azure.com", "iss": "https://sts.windows.net/tenant/"}
    claims |= {"iat": now - 60, "nbf": now - 60, "exp": now + seconds, "oid": "me", "tid": "tenant"}
    parts = [json.dumps(part).encode() for part in ({"alg": "HS256", "typ": "JWT"}, claims)]
    return ".".join(base64.urlsafe_b64encode(p).decode().rstrip("=") for p in [*parts, b"signed"])


class Relay(Server):
    def __init__(self, port):
        super().__init__()
        self._port = port

    def answer(self, seen):
        connection = http.client.HTTPConnection("127.0.0.1", self._port)
        # Azurite checks a copy's source by a request to itself, which must name the same host.
        headers = {
            name: value.replace(self.host, f"127.0.0.1:{self._port}")
            for name, value in seen.headers.items()
        }
        try:
            connection.request(seen.method, seen.target, seen.body, headers)
            reply = connection.getresponse()
            own = ("connection", "date", "keep-alive", "server", "transfer-encoding")
            headers = {k.title(): v for k, v in reply.getheaders() if k.lower() not in own}
            return reply.status, headers, reply.read()
        finally:
            connection.close()

    def lose_reply(self, matches, meanwhile=lambda: None):
        """The first request that matches is served, and then its connection is closed."""

        def hook(seen):
            if matches(seen):
                self.hook = lambda seen: None
                self.answer(seen)
                meanwhile()
                raise ConnectionError

        self.hook = hook

    @property
    def sent(self):
        return sum(seen.sent for seen in self.log if seen.status == 206)
