import http.client
import json
from typing import NamedTuple

import pytest
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

from warmfs.testing import GCSServer


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


@pytest.fixture
def server():
    with GCSServer() as server:
        server.create_bucket("data")
        yield server


@pytest.fixture
def client(server):
    client = storage.Client(
        "p", AnonymousCredentials(), client_options={"api_endpoint": server.url}
    )
    yield client
    client.close()


@pytest.fixture
def bucket(client):
    return client.bucket("data")


@pytest.fixture
def connection(server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=20)
    yield connection
    connection.close()


@pytest.fixture
def ask(server, connection):
    """One request, exactly as written, for what the real clients hide or refuse to send."""

    def ask(method, target, body=None, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        body = json.dumps(body) if isinstance(body, dict) else body
        try:
            connection.request(method, target.removeprefix(server.url), body, headers)
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())
        except (OSError, http.client.HTTPException):
            connection.close()
            raise

    return ask
