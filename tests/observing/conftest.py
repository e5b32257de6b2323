import json
import os
import textwrap

import pytest

from tests.observing.jobs import paths
from tests.support import content, finish, start_script

_PRELUDE = """
import warnings; warnings.filterwarnings("ignore", ".* is multi-threaded, use of fork")
from tests.observing.jobs import *
"""


class Jobs:
    """Runs scripts that have the names of `jobs.py`, with a folder of records to themselves."""

    def __init__(self, server, folder):
        self.server, self.folder = server, folder / f"warmfs-stats-{os.geteuid()}"
        self.environment = {
            "STORE": server.url,
            "WARMFS_STATS_DIR": folder,
            "WARMFS_SHARED_DIR": folder / "shared",
        }

    def fill(self, count, size=1000):
        for number, path in enumerate(paths(count)):
            self.server.put(*path.split("/"), content(size, number))

    def start(self, source, **environment):
        return start_script(_PRELUDE + textwrap.dedent(source), **self.environment | environment)

    def run(self, source, **environment):
        """What the script has reported."""
        return list(map(json.loads, finish(self.start(source, **environment)).splitlines()))

    def records(self):
        return sorted(self.folder.iterdir())


@pytest.fixture
def jobs(server, tmp_path):
    return Jobs(server, tmp_path)
