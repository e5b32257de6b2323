"""What `import warmfs` loads, and what it leaves for later."""

import sys

import pytest

import warmfs
from tests.support import run_script


def test_importing_loads_no_library_beyond_fsspecs():
    script = """
        import sys, fsspec
        before = set(sys.modules)
        import warmfs
        print(*set(sys.modules) - before)
    """
    loaded = set(run_script(script).split())
    packages = {name.partition(".")[0] for name in loaded}
    assert packages - sys.stdlib_module_names == {"warmfs"}
    assert not packages & {"asyncio", "ssl", "multiprocessing"}
    assert not loaded & {"warmfs.cache", "warmfs.filesystems", "warmfs.front._schemes"}


def test_reading_a_local_file_loads_no_cloud_sdk():
    script = """
        import sys, warmfs
        assert warmfs.open("pyproject.toml").read(1)
        print(*sys.modules)
    """
    heavy = {"boto3", "botocore", "google.auth", "google.cloud.storage", "numpy", "pycurl"}
    assert not heavy & set(run_script(script).split())


@pytest.mark.slow
def test_every_public_name_can_be_had_first():
    script = """
        import sys
        for name in sys.argv[1:]:
            for module in [module for module in sys.modules if module.startswith("warmfs")]:
                del sys.modules[module]
            exec(f"from warmfs import {name}")
            print(name)
    """
    assert run_script(script, *warmfs.__all__).split() == warmfs.__all__
    assert set(warmfs.__all__) <= set(dir(warmfs))
    with pytest.raises(AttributeError, match="no attribute 'opne'"):
        warmfs.opne  # noqa: B018
