"""What a copy does with links and special files, and the content type that an upload gets."""

import os
import socket

import pytest

import warmfs


@pytest.fixture
def tree(stores, monkeypatch):
    local = stores("file")
    local.fill({"data/README": b"r", "nvme/train/0.jpg": b"0", "nvme/train/deep/1.jpg": b"1"})
    monkeypatch.chdir(local.top)
    os.symlink("../nvme/train", "data/train")
    os.symlink("README", "data/alias")
    return local


def test_put_warns_of_a_linked_directory(tree, store):
    with pytest.warns(UserWarning, match=r"data/train' \(a link to a dir.*follow_links") as seen:
        store.fs.put("data", store / "out", recursive=True)
    assert [warning.filename for warning in seen] == [__file__]
    assert store.files() == {"out/README": b"r", "out/alias": b"r"}
    assert not store.fs.exists(store / "out/train")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("source", ["data", "data/*", "data/**", ["data"]])
def test_put_follows_links_on_request(tree, store, source):
    target = [store / "out"] if isinstance(source, list) else store / "out"
    store.fs.put(source, target, recursive=True, follow_links=True)
    assert store.names() == ["out/README", "out/alias", "out/train/0.jpg", "out/train/deep/1.jpg"]


@pytest.mark.filterwarnings("error")
def test_links_that_are_named_or_out_of_reach_need_no_warning(tree, stores):
    gcs = stores("gs")
    gcs.fs.put("data/train", gcs / "named", recursive=True)
    gcs.fs.put("data/*", gcs / "flat/")
    gcs.fs.put("data", gcs / "one", recursive=True, maxdepth=1)
    gcs.fs.put("data", gcs / "two", recursive=True, maxdepth=2, follow_links=True)
    found = [name for name in gcs.names() if name.endswith("jpg")]
    assert found == ["named/0.jpg", "named/deep/1.jpg", "two/train/0.jpg"]


def test_loops_end(tree, stores):
    gcs = stores("gs")
    loops = {"data/self": ".", "data/up": "..", "data/root": "/", "nvme/train/back": "../../data"}
    for link, destination in loops.items():
        os.symlink(destination, link)
    with pytest.warns(UserWarning, match=r"(.*forms a loop){4}"):
        gcs.fs.put("data/", gcs.top, recursive=True, follow_links=True)
    assert gcs.names() == ["README", "alias", "train/0.jpg", "train/deep/1.jpg"]


def test_what_has_no_bytes_is_skipped_unless_it_is_named(tree, store):
    os.unlink("data/train")
    os.symlink("nowhere", "data/a")
    os.symlink("b", "data/b")
    os.mkfifo("data/c")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("data/d")
    with pytest.warns(UserWarning, match="a broken link.*a broken link.*a named pipe.*a socket"):
        store.fs.put("data/", store.top, recursive=True)
    for name in "abcd":
        with pytest.raises(OSError, match=f"data/{name}"):
            store.fs.put(f"data/{name}", store / name)
    assert store.names() == ["README", "alias"]


def test_a_name_that_is_not_utf8_is_refused_before_any_upload(stores, object_store):
    local = stores("file")
    local.fill({"a": b"a", os.fsdecode(b"z\xff"): b"z"})
    with pytest.raises(ValueError, match=r"z\\udcff.*not UTF-8"):
        object_store.fs.put(local.top, object_store / "out", recursive=True)
    assert object_store.names() == []


@pytest.mark.parametrize(
    ("name", "key", "options", "expected"),
    [
        ("page.html", "plain", {}, "text/html"),
        ("page.html", "page.txt", {}, "text/html"),
        ("tmp1234", "table.json", {}, "application/json"),
        ("blob.bin", "table.json", {}, "application/json"),
        ("page.html", "given", {"content_type": "a/b"}, "a/b"),
    ],
)
def test_put_guesses_the_type_from_the_local_name(
    stores, object_store, name, key, options, expected
):
    local, fs = stores("file"), object_store.fs
    local.put(name, b"x")
    for put in (fs.put, fs.put_file):
        put(local / name, object_store / key, **options)
        info = fs.info(object_store / key)
        assert info.get("contentType", info.get("ContentType")) == expected
        fs.rm(object_store / key)


def test_a_filesystems_own_type_beats_the_guess(stores):
    local, s3 = stores("file"), stores("s3")
    local.put("page.html", b"x")
    fs = warmfs.filesystem("s3", **s3.options, s3_additional_kwargs={"ContentType": "a/b"})
    fs.put(local / "page.html", s3 / "plain")
    assert fs.info(s3 / "plain")["ContentType"] == "a/b"


def test_a_skipped_match_does_not_move_the_others(tree, stores):
    gcs = stores("gs")
    tree.put("data/test/2.jpg", b"2")
    with pytest.warns(UserWarning, match="data/train"):
        gcs.fs.put("data/t*", gcs.top, recursive=True)
    assert gcs.names() == ["test/2.jpg"]
