"""The class that a plugin's author inherits from."""

import uuid
from collections.abc import Collection, Iterator
from typing import Any

import pytest

from warmfs.front._entry import resolve
from warmfs.testing._conformance._kinds import KindTests
from warmfs.testing._conformance._names import NameTests
from warmfs.testing._conformance._reads import ReadTests
from warmfs.testing._conformance._scratch import PutFile, Scratch
from warmfs.testing._conformance._writes import OptionalTests, WriteTests


class BackendConformance(KindTests, ReadTests, NameTests, WriteTests, OptionalTests):
    """Tests that a backend keeps its contracts.

    Inherit from this in a pytest module, and define the fixture `url`:

        class TestMine(BackendConformance):
            @pytest.fixture
            def url(self):
                return "mine://bucket/tests"

    Each test works in a new directory `warmfs-conformance-<random>` below that URL, touches
    nothing else, and removes it. A test is skipped only for what the capabilities rule out.
    """

    @pytest.fixture
    def url(self) -> str:
        """Where the suite may create its directories."""
        raise NotImplementedError("define the fixture `url` in your subclass")

    @pytest.fixture
    def storage_options(self) -> dict[str, Any]:
        """The backend's options."""
        return {}

    @pytest.fixture
    def put_file(self) -> PutFile | None:
        """For a read-only backend, a function `put_file(path, data)` that stores a file.

        It creates or replaces the file, and creates its parents. Removing the files is up to you.
        """
        return None

    @pytest.fixture
    def limits(self) -> Collection[str]:
        """The kinds of name that the store cannot hold.

        They are "no-doubled-slash" for "a//b", "no-backslash", and "no-file-beside-directory" for
        "p" together with "p/q". Their tests then check that a refusal loses nothing.
        """
        return ()

    @pytest.fixture
    def scratch(
        self,
        url: str,
        storage_options: dict[str, Any],
        put_file: PutFile | None,
        limits: Collection[str],
    ) -> Iterator[Scratch]:
        """One test's directory."""
        # No answer may come from the stat cache, or it could hide the backend's.
        fs, top = resolve(url, {**storage_options, "cache_timeout": 0})
        place = Scratch(fs, top, f"warmfs-conformance-{uuid.uuid4().hex}", put_file, limits)
        yield place
        place.remove()
