"""universal-pathlib, and fsspec's chained URLs, on top of warmfs."""

# ruff: noqa: F401, F811  # Tests take the imported fixtures as arguments.

import gc
import io
import pickle
import zipfile

import fsspec
import pandas as pd
import pytest
from upath import UPath

import warmfs
from tests.heavy.consumers import bucket, cold_then_warm, downloaded, fresh_warmfs, stores
from tests.support import MIB, content, run_script


def exercise(top):
    (top / "d/e").mkdir(parents=True, exist_ok=True)
    (top / "d/a #1.txt").write_text("one")
    (top / "d/e/b.txt").write_bytes(b"two")
    (top / "d/empty").touch()
    assert sorted(path.name for path in (top / "d").iterdir()) == ["a #1.txt", "e", "empty"]
    assert sorted(top.rglob("*.txt")) == [top / "d/a #1.txt", top / "d/e/b.txt"]
    assert (top / "d/e").is_dir() and not (top / "d/z").exists()
    assert (top / "d/e/b.txt").stat().st_size == 3
    assert (top / "d/e/b.txt").stat().st_mtime > 1e9
    assert (top / "d/e/b.txt").relative_to(top).parts == ("d", "e", "b.txt")
    moved = (top / "d/e/b.txt").rename(top / "d/c.txt")
    assert pickle.loads(pickle.dumps(moved)).read_text() == "two"
    (top / "d/empty").unlink()


@pytest.mark.filterwarnings("error")
def test_upath_in_a_bucket(bucket):
    top = UPath(bucket.url(""))
    exercise(top)
    assert bucket.files() == {"d/a #1.txt": b"one", "d/c.txt": b"two"}
    assert str(top / "d") == bucket.url("d")
    assert (top / "d").parts == (f"{bucket.bucket}/", "top", "d")


@pytest.mark.filterwarnings("error")
def test_upath_on_local_files(tmp_path):
    exercise(UPath(f"warmfile://{tmp_path}"))
    assert (tmp_path / "d/c.txt").read_text() == "two"


def test_upath_in_a_process_that_never_imported_warmfs(bucket):
    bucket.put("a", b"data")
    script = """
        import sys
        from upath import UPath
        path = UPath(sys.argv[1])
        print(path.parent, path.read_text())
    """
    assert run_script(script, bucket.url("a")).split() == [bucket.url("")[:-1], "data"]


def test_upath_after_register(bucket):
    warmfs.register()
    exercise(UPath(f"{bucket.scheme}://{bucket.top}"))
    assert bucket.files() == {"d/a #1.txt": b"one", "d/c.txt": b"two"}


def test_a_member_of_a_zip_is_read_without_the_rest(bucket):
    members = {f"{n}.bin": content(MIB // 8 if n == 2 else MIB, n) for n in range(5)}
    with warmfs.open(bucket.url("a.zip"), "wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    assert zipfile.ZipFile(io.BytesIO(bucket.get("a.zip"))).read("4.bin") == members["4.bin"]

    bucket.requests()
    with fsspec.open(f"zip://2.bin::{bucket.url('a.zip')}") as file:
        assert file.read() == members["2.bin"]
    assert downloaded(bucket) < 2 * MIB
    with fsspec.open_files(f"zip://*.bin::{bucket.url('a.zip')}") as files:
        assert [file.read() for file in files] == list(members.values())


def test_a_zip_that_only_the_garbage_collector_closes(bucket):
    def write(url):
        with fsspec.open(f"zip://a::{url}", "wb", zip={"mode": "w"}) as file:
            file.write(b"data")

    with pytest.warns(UserWarning, match="never closed, so nothing was written"):
        write(bucket.url("a.zip"))
        gc.collect()
    assert bucket.names() == []

    write(f"simplecache::{bucket.url('a.zip')}")
    gc.collect()
    assert zipfile.ZipFile(io.BytesIO(bucket.get("a.zip"))).read("a") == b"data"


@pytest.mark.parametrize("kind", ["filecache", "blockcache"])
def test_a_disk_cache_in_a_chain(bucket, tmp_path, kind):
    bucket.put("t.csv", b"a\n1\n2\n")
    options = {kind: {"cache_storage": str(tmp_path)}}

    def read():
        warmfs.clear_cache()
        return pd.read_csv(f"{kind}::{bucket.url('t.csv')}", storage_options=options).a.tolist()

    assert cold_then_warm(bucket, read) == ([1, 2], [1, 2])


def test_simplecache_outlives_warmfss_own_cache(bucket, tmp_path):
    frame = pd.DataFrame({"a": range(1000)})
    url = f"simplecache::{bucket.url('t.csv.zip')}"
    options = {"simplecache": {"cache_storage": str(tmp_path)}}
    zipped = {"method": "zip", "archive_name": "t.csv"}
    frame.to_csv(url, index=False, compression=zipped, storage_options=options)
    for _ in range(2):
        warmfs.clear_cache()
        bucket.requests()
        assert pd.read_csv(f"zip://t.csv::{url}", storage_options=options).equals(frame)
    assert downloaded(bucket) == 0
    with open(fsspec.open_local(url, **options), "rb") as file:
        assert file.read() == bucket.get("t.csv.zip")
