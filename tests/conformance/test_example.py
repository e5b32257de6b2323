"""The example plugin, installed as its own distribution."""

import os
import shutil
import subprocess
import sys

import pytest

import warmfs
from tests.support import ROOT, run_script, start_script

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/warmfs-sqlite"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    top = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, top / "source")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", top / "site", source]
    result = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert result.returncode == 0, result.stderr
    return top / "site"


def test_it_is_discovered_and_gets_the_cache(site, tmp_path):
    script = """
    import fsspec, pickle, warmfs
    assert "warmfs_sqlite" not in sys.modules
    with fsspec.open("warmsqlite://d/f", "wb", database=sys.argv[1]) as file:
        file.write(data := bytes(range(256)) * 4000)
    fs = pickle.loads(pickle.dumps(warmfs.filesystem("sqlite", database=sys.argv[1])))
    for _ in range(3):
        assert fs.cat_file("d/f") == data
    print(warmfs.stats().bytes_fetched, *fs.glob("**/f"), *warmfs.plugins.schemes())
    print(sys.modules["warmfs_sqlite"].__file__)
    """
    out = run_script(script, tmp_path / "files.db", PYTHONPATH=site).splitlines()
    schemes = " ".join(sorted([*warmfs.plugins.schemes(), "sqlite"]))
    assert out == [f"1024000 d/f {schemes}", str(site / "warmfs_sqlite.py")]


def test_it_passes_the_suite_and_skips_only_what_it_does_not_declare(site, tmp_path):
    module = shutil.copy(EXAMPLE / "test_sqlite.py", tmp_path)
    arguments = [module, "-c", os.devnull, "--rootdir", tmp_path, "-q", "-rs"]
    script = "import pytest; sys.exit(pytest.main(sys.argv[1:]))"
    process = start_script(script, *arguments, PYTHONPATH=site)
    lines = process.communicate(timeout=170)[0].splitlines()
    assert process.returncode == 0, lines
    skipped = {line.split(": ")[-1].split()[0] for line in lines if line.startswith("SKIPPED")}
    assert skipped == {
        *("APPEND", "MARKERS", "RECURSIVE_LIST", "REVISIONS", "COPY", "RENAME"),
        *("DELETE_MANY", "SIGN", "METADATA"),
    }
    assert int(lines[-1].split()[0]) > 100
