"""Who serves gs:// and s3://. The real takeover distribution is installed in tests/heavy."""

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry

import warmfs
from tests.support import run_script
from warmfs.front import GCSTakeover, S3Takeover

NAMES = ("gs", "gcs", "s3", "s3a")


@pytest.mark.slow
def test_installing_importing_and_using_warmfs_leaves_gs_alone(server):
    server.put("bucket", "a", b"data")
    script = """
        import fsspec, warmfs
        from fsspec.registry import known_implementations as known
        assert warmfs.open("gs://bucket/a", token="anon").read() == b"data"
        assert fsspec.open("warmgs://bucket/a", token="anon").open().read() == b"data"
        print(*(known[name]["class"].split(".")[0] for name in ("gs", "gcs", "s3", "s3a")))
        print(fsspec.get_filesystem_class("gs").__module__.split(".")[0])
    """
    out = run_script(script, STORAGE_EMULATOR_HOST=server.url)
    assert out.split() == ["gcsfs", "gcsfs", "s3fs", "s3fs", "gcsfs"]


def test_register_serves_the_plain_schemes_even_after_gcsfs_was_used(server, gcs_options):
    before = fsspec.get_filesystem_class("gs")
    warmfs.register()
    warmfs.register()
    classes = [fsspec.get_filesystem_class(name) for name in NAMES]
    assert classes == [GCSTakeover, GCSTakeover, S3Takeover, S3Takeover]
    with fsspec.open("gs://bucket/a", "wb", **gcs_options) as file:
        file.write(b"data")
    assert server.get("bucket", "a") == b"data"
    assert warmfs.stats().bytes_written == 4
    assert fsspec.filesystem("gs", **gcs_options).unstrip_protocol("bucket/a") == "gs://bucket/a"
    warmfs.unregister()
    assert fsspec.get_filesystem_class("gs") is before
    assert not {GCSTakeover, S3Takeover} & {_registry.get(name) for name in NAMES}


def test_unregister_leaves_a_later_registration(monkeypatch):
    monkeypatch.setitem(_registry, "s3a", S3Takeover)  # So that the test puts the entry back.
    del _registry["s3a"]
    warmfs.register()
    fsspec.register_implementation("s3a", MemoryFileSystem, clobber=True)
    warmfs.unregister()
    assert fsspec.get_filesystem_class("s3a") is MemoryFileSystem


def test_a_registered_plugin_gets_its_scheme_before_any_filesystem_is_imported(tmp_path):
    (tmp_path / "a").write_text("data")
    script = """
        import sys, fsspec, warmfs
        from warmfs.filesystems.posix import plugin
        metadata = warmfs.plugins.PluginMetadata("disk", "1")
        warmfs.plugins.register(warmfs.plugins.Plugin(metadata, {"disk": plugin.schemes["file"]}))
        assert "warmfs.front._schemes" not in sys.modules
        with fsspec.open(f"warmdisk://{sys.argv[1]}/a", "r") as file:
            print(file.read())
    """
    assert run_script(script, tmp_path) == "data\n"
