"""The conformance suite, on a mock of the Hugging Face Hub."""

import pytest

import warmfs.testing
from tests.hub import hub  # noqa: F401


class TestHub(warmfs.testing.BackendConformance):
    @pytest.fixture
    def url(self, hub):  # noqa: F811
        hub.commit("datasets/me/data", {})
        return "hf://datasets/me/data"

    @pytest.fixture
    def put_file(self, hub):  # noqa: F811
        def put(path, data):
            if "//" in path:
                raise OSError("git has no empty names")
            hub.commit("datasets/me/data", {path.removeprefix("datasets/me/data/"): data})
            warmfs.filesystem("hf").invalidate_cache()

        return put

    @pytest.fixture
    def limits(self):
        return ["no-doubled-slash"]
