"""fsspec's own suite."""

import pytest
from fsspec.tests import abstract

pytestmark = pytest.mark.slow


class TestAbstract(
    abstract.AbstractCopyTests,
    abstract.AbstractGetTests,
    abstract.AbstractPutTests,
    abstract.AbstractPipeTests,
    abstract.AbstractOpenTests,
    abstract.AbstractFixtures,
):
    @pytest.fixture
    def fs(self, store):
        if store.scheme == "file":  # As fsspec runs the suite on its own local filesystem.
            return type(store.fs)(auto_mkdir=True)
        return store.fs

    @pytest.fixture
    def fs_path(self, store):
        return store.top

    @pytest.fixture
    def supports_empty_directories(self, store, request):
        # A bucket keeps none, but a process sees those that it has made, as these two tests do.
        return store.scheme == "file" or "directory_to_new_directory" in request.node.name
