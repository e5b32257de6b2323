import json
import os
from typing import NamedTuple

import pytest

from warmfs._core.runtime import runtime
from warmfs.cli._main import run


class Result(NamedTuple):
    status: int
    data: bytes
    err: str

    @property
    def lines(self):
        assert (self.status, self.err) == (0, "")
        return self.data.decode().splitlines()

    @property
    def json(self):
        [line] = self.lines
        return json.loads(line)

    def failure(self, status=1):
        """The one line of a command that failed."""
        [line] = self.err.splitlines()
        assert self.status == status
        assert line.startswith("warmfs: ")
        return line.removeprefix("warmfs: ")


@pytest.fixture
def cli(capfdbinary, tmp_path, monkeypatch):
    """Runs a command in this process, with fresh caches and the options of `stores`."""
    monkeypatch.setenv("WARMFS_SHARED_DIR", str(tmp_path / "shared"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", os.environ["no_proxy"])  # The demo changes it.

    def call(*arguments, stores=()):
        options = [
            f"-o{store.scheme}:{key}={json.dumps(value)}"
            for store in stores
            for key, value in store.options.items()
        ]
        runtime.reset()
        capfdbinary.readouterr()
        try:
            status = run([*map(str, arguments), *options])
        finally:
            runtime.reset()
        out, err = capfdbinary.readouterr()
        return Result(status, out, err.decode())

    return call
