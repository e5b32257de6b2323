"""The conformance suite, on the built-in backends."""

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

import warmfs.testing


def service_account(server):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return {
        "type": "service_account",
        "client_email": "robot@p.iam.gserviceaccount.com",
        "private_key": key.decode(),
        "token_uri": server.token_url,
    }


class TestBuiltIn(warmfs.testing.BackendConformance):
    @pytest.fixture
    def url(self, store, request):
        # Without versioning, moto deletes the object whatever version a request names.
        if store.scheme == "s3" and "revision" in request.node.name:
            store.keep_versions()
        yield f"{store.scheme}://{store.top}"
        assert (store.names(), store.unfinished()) == ([], [])

    @pytest.fixture
    def storage_options(self, store, request):
        if store.scheme == "gs" and "signed" in request.node.name:
            return store.options | {"token": service_account(store.server)}
        return store.options
