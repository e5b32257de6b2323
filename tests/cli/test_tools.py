"""warm, cache, checkpoint, plugins, bench and demo; options and errors."""

import shutil
from importlib.metadata import EntryPoint

import numpy as np
import pytest
import safetensors.numpy

import warmfs
from tests.support import KIB, MIB, ROOT, content
from warmfs.cli import _bench
from warmfs.cli._options import _StorageOption, nested
from warmfs.plugins import _registry
from warmfs.testing import Fault
from warmfs.testing._server import _seeded


@pytest.fixture
def gs(cli, server):
    return lambda *words: cli(*words, "-otoken=anon", f"-oendpoint_url={server.url}")


def test_warm_serves_a_job_and_clear_undoes_it(cli, gs, server, fs):
    files = {f"train/{n}": content(size, n) for n, size in enumerate([0, 10, MIB, 5 * MIB])}
    for name, data in (files | {"other": b"x"}).items():
        server.put("bucket", name, data)
    total = sum(map(len, files.values()))
    first = gs("warm", "--json", "gs://bucket/train", "gs://bucket/train/1").json
    assert first["files"] == 4
    assert first["bytes"] == first["cached_bytes"] == total <= first["fetched_bytes"]
    server.clear_log()
    assert cli("cache", "size", "--json").json["bytes"] >= total
    again = gs("warm", "gs://bucket/train/*").lines
    assert "downloaded 0 B" in again[0]
    assert again[1] == "Run the job with WARMFS_SHARED=1"

    warmfs.configure(shared=True)
    assert {name: fs.cat_file(f"bucket/{name}") for name in files} == files
    assert server.bytes_sent == 0

    assert cli("cache", "clear", "--json").json["freed_bytes"] >= total
    assert cli("cache", "size").lines[0].startswith("0 B in ")


def test_warm_says_what_does_not_fit_and_shrinks_no_cache(cli, gs, server):
    for n in range(4):
        server.put("bucket", f"d/{n}", content(4 * MIB, n))
    result = gs("warm", "--max-bytes", "8M", "gs://bucket/d")
    assert result.data.startswith(b"5.8 MiB of 16.0 MiB")
    assert result.failure(0).endswith("--max-bytes 22MiB")
    assert "would shrink it" in gs("warm", "--max-bytes", "1M", "gs://bucket/d").failure()
    assert (
        gs("warm", "--json", "--max-bytes=22MiB", "gs://bucket/d").json["cached_bytes"] == 16 * MIB
    )
    assert "caching is off" in gs("warm", "--max-bytes", "0", "gs://bucket/d").failure()


@pytest.mark.slow
@pytest.mark.parametrize(("count", "size"), [(200, 1), (1, 49 * MIB)])
def test_the_size_that_warm_asks_for_is_enough(gs, server, fs, count, size):
    for n in range(count):
        server.put("bucket", f"d/{n}", b"x" * size)
    advice = gs("warm", "--max-bytes", "1M", "gs://bucket/d").failure(0).split()[-1]
    assert gs("warm", "--json", "--max-bytes", advice, "gs://bucket/d").json["files"] == count
    warmfs.configure(shared=True, max_bytes=advice)
    server.clear_log()
    assert set(fs.cat([f"bucket/d/{n}" for n in range(count)]).values()) == {b"x" * size}
    assert server.bytes_sent == 0


def test_warm_fails_if_a_file_does(gs, server):
    for name in "ab":
        server.put("bucket", f"d/{name}", b"data")
    server.inject(Fault(when=lambda request: request.name == "d/a", status=403))
    result = gs("warm", "gs://bucket/d")
    assert "d/a" in result.failure()
    assert result.data.startswith(b"4 B of 8 B")


def test_checkpoint(cli, gs, server, tmp_path):
    tensors = {"w\x1b": np.ones((1000, 1024), "float32"), "head.b": np.ones(3, "int8")}
    data = safetensors.numpy.save(tensors, metadata={"step": "7"})
    server.put("bucket", "m/model.safetensors", data)
    lines = gs("checkpoint", "gs://bucket/m").lines
    assert r"w\x1b   float32  [1000, 1024]  3.9 MiB" in lines
    assert lines[-1].endswith("safetensors, 2 tensors, 1,024,003 elements, 3.9 MiB")
    assert server.bytes_sent <= 256 * KIB
    found = gs("checkpoint", "--json", "--match", "head.*", "gs://bucket/m").json
    assert found["tensors"] == [{"name": "head.b", "dtype": "int8", "shape": [3], "bytes": 3}]
    assert (found["metadata"], found["verified"]) == ({"step": "7"}, False)
    assert gs("checkpoint", "--verify", "gs://bucket/m").lines[1].startswith("Verified")

    server.put("bucket", "m/model.fp16.safetensors", data)
    half = gs("checkpoint", "--json", "--variant", "fp16", "gs://bucket/m").json
    assert half["url"] == "gs://bucket/m/model.fp16.safetensors"

    local = tmp_path / "model.safetensors"
    local.write_bytes(data)
    assert "damage would go unseen" in cli("checkpoint", "--verify", local).lines[1]
    local.write_bytes(data[:-1])
    assert "model.safetensors" in cli("checkpoint", "--verify", local).failure()


def test_verify_finds_a_changed_bit(cli, tmp_path):
    folder = shutil.copytree(ROOT / "tests/checkpoint/fixtures/sharded", tmp_path / "sharded")
    assert cli("checkpoint", "--verify", "--json", folder).json["checksums"] is True
    shard = folder / "ckpt-1.data-00002-of-00003"
    data = shard.read_bytes()
    shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert "checksum" in cli("checkpoint", "--verify", folder).failure()


def test_plugins_says_why_one_failed(cli, monkeypatch):
    broken = EntryPoint("broken", "no_such_module:plugin", "warmfs.plugins")
    registry = _registry.Registry(lambda: [*_registry._installed(), broken])
    monkeypatch.setattr(_registry, "registry", registry)
    found = {each["schemes"][0]: each for each in cli("plugins", "--json").json["plugins"]}
    assert "rename" in found["file"]["capabilities"]["file"]
    assert found["gs"]["abi"]["reader"] == {"abi": 1, "api": 1}
    assert "No module named 'no_such_module'" in found["broken"]["error"]
    lines = cli("plugins").lines
    assert "No module named 'no_such_module'" in lines[-1]
    assert any(line.startswith("  versions      filesystem ABI 1, API 2; ") for line in lines)


@pytest.mark.parametrize(("choice", "label"), [("auto", "gcsfs"), ("uncached", "uncached")])
def test_bench_only_reads(gs, server, choice, label):
    server.put("bucket", "d/big", content(3 * MIB))
    for n in range(3):
        server.put("bucket", f"d/small/{n}", content(1000, n))
    found = gs("bench", "--json", "--limit=2M", f"--baseline={choice}", "gs://bucket/d").json
    assert found["baseline"] == label
    sizes = {each["name"]: each["bytes"] for each in found["workloads"]}
    assert sizes == {"stream": 2 * MIB, "random": 8 * 4096, "files": 3000}
    assert {request.method for request in server.requests} <= {"GET", "HEAD"}


def test_bench_compares_the_bytes_and_leaves_the_shared_cache(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("WARMFS_SHARED", "1")
    (file := tmp_path / "file").write_bytes(b"data")
    assert cli("warm", "--json", file).json["cached_bytes"] == 4
    assert cli("bench", file).lines[1].startswith("stream 4 B")
    assert cli("cache", "size", "--json").json["bytes"] > 0

    class Wrong:
        def open(self, path, mode):
            return open(__file__, mode)

    monkeypatch.setattr(_bench, "_baseline", lambda *_: ("wrong", Wrong()))
    assert "the bytes differ" in cli("bench", file).failure()


@pytest.mark.slow
def test_demo(cli, monkeypatch):
    monkeypatch.setenv("WARMFS_MAX_BYTES", "0")
    monkeypatch.setenv("WARMFS_STAT_MAX_AGE", "inf")
    lines = cli("demo", "--size", "3M").lines
    assert lines[0].startswith("The store is simulated")
    assert [line.endswith("3.0 MiB") for line in lines if "cold," in line] == [True, True]
    warm = [line.split()[-3:] for line in lines if "warm," in line]
    assert warm == [["0", "0", "B"], ["1", "0", "B"]]  # Opening a checkpoint asks the store.


@pytest.mark.slow
def test_the_demo_notices_wrong_bytes(cli, monkeypatch):
    check = _seeded.is_seeded
    monkeypatch.setattr(_seeded, "is_seeded", lambda data, *rest: check(data[:-1] + b"\0", *rest))
    assert "the bytes differ" in cli("demo", "--size", "2M").failure()


def test_option_values():
    texts = ["anon=True", "timeout=5", "secret=123", "a.b=x=y", "a.c.d=[1]", "p=007", 'q="5"', "r="]
    assert nested(_StorageOption().convert(text, None, None) for text in texts) == {
        "anon": True,
        "timeout": 5,
        "secret": "123",
        "a": {"b": "x=y", "c": {"d": [1]}},
        "p": "007",
        "q": "5",
        "r": "",
    }


def test_an_option_never_goes_to_two_kinds_of_store(gs, server):
    assert "gs:token or s3:token" in gs("cp", "gs://bucket/a", "s3://bucket/a").failure(2)
    assert server.requests == []


@pytest.mark.parametrize(
    ("words", "status", "problem"),
    [
        ("lss", 2, "No such command"),
        ("ls", 2, "'warmfs ls --help'"),
        ("cp one", 2, "SOURCE"),
        ("cache", 2, "'warmfs cache --help'"),
        ("ls . -o hunter2", 2, "expected KEY=VALUE"),
        ("ls . -o colour=red", 1, "no option 'colour'"),
        ("ls nothing://x", 1, "the known schemes are"),
        ("demo --size 1", 2, "at least 1.0 MiB"),
        ("demo --size 1000T", 1, "smaller --size"),
    ],
)
def test_errors_are_one_line(cli, words, status, problem):
    line = cli(*words.split()).failure(status)
    assert problem in line
    assert "hunter2" not in line


def test_a_bad_setting_is_named(cli, monkeypatch):
    monkeypatch.setenv("WARMFS_MAX_BYTES", "lots")
    assert "WARMFS_MAX_BYTES='lots'" in cli("cache", "size").failure()
