"""The attributes and methods that gcsfs's and s3fs's files have."""

import pickle

import pytest

import warmfs
from tests.stores import fresh_warmfs  # noqa: F401
from tests.support import MIB, content


@pytest.mark.parametrize("size", [0, 10, MIB, 9 * MIB])
@pytest.mark.parametrize("early", [True, False])
def test_gcs_metadata_set_on_an_open_file_is_stored(stores, size, early):
    store, data = stores("gs"), content(size)
    with store.fs.open(store / "f.txt", "wb", metadata={"gone": "1"}) as file:
        assert (file.content_type, file.metadata) == ("text/plain", {"gone": "1"})
        file.write(b"" if early else data)
        file.metadata = {"a": "1"}
        file.metadata["b"] = "2"
        file.content_type = "a/b"
        file.fixed_key_metadata["cache_control"] = "no-store"
        file.write(data if early else b"")
    stored = store.server.stat(store.bucket, "top/f.txt")
    assert stored["metadata"] == {"a": "1", "b": "2"}
    assert (stored["contentType"], stored["cacheControl"]) == ("a/b", "no-store")
    assert store.get("f.txt") == data
    assert ("patch" in store.requests()) == (size >= MIB and not early)


def test_a_key_and_a_condition_set_on_an_open_gcs_file(stores):
    store = stores("gs")
    with store.fs.open(store / "f", "wb") as file:
        file.kms_key_name = "k"
        file.write(b"1")
    assert any("k" in request.query.values() for request in store.server.requests)
    with pytest.raises(FileExistsError), store.fs.open(store / "f", "wb") as file:
        file.if_generation_match = 0
    assert store.get("f") == b"1"


def test_s3_parameters_set_on_an_open_file_are_sent(stores):
    store = stores("s3")
    with store.fs.open(store / "f", "wb", ContentType="a/b") as file:
        file.write(b"1")
        assert file.s3_additional_kwargs == {"ContentType": "a/b"}
        file.s3_additional_kwargs["ServerSideEncryption"] = "AES256"
        file.acl, file.metadata = "private", {"a": "1"}
    sent = store.server.log[-1].headers
    assert (sent["x-amz-server-side-encryption"], sent["x-amz-acl"]) == ("AES256", "private")
    assert (sent["content-type"], sent["x-amz-meta-a"]) == ("a/b", "1")
    with (
        pytest.raises(ValueError, match="ACL cannot be removed"),
        store.fs.open(store / "g", "wb", ACL="public-read") as file,
    ):
        file.s3_additional_kwargs.clear()
    assert store.names() == ["f"]


def test_protection_that_comes_too_late_fails_the_write(object_store):
    store = object_store
    with pytest.raises(ValueError, match="acl was changed"), store.fs.open(store / "f", "wb") as f:
        f.write(bytes(9 * MIB))
        f.acl = "private"
    assert store.names() == store.unfinished() == []


@pytest.mark.parametrize("mode, size", [("wb", 0), ("xb", 3), ("ab", 3), ("wb", 9 * MIB)])
def test_a_closed_writer_knows_its_version(object_store, mode, size):
    store, data = object_store, content(size)
    store.keep_versions()
    name = "generation" if store.scheme == "gs" else "version_id"
    with store.fs.open(store / "f", mode) as file:
        file.write(data)
        assert getattr(file, name) is None
    store.put("f", b"later")
    assert getattr(file, name)
    assert store.fs.cat_file(store / "f", **{name: getattr(file, name)}) == data


def test_a_writer_knows_its_place(object_store):
    store, fs = object_store, object_store.fs
    with fs.open(store / "f", "wb") as file:
        assert (file.fs, file.bucket, file.key) == (fs, store.bucket, "top/f")
        assert file.full_name == store.url("f")
        assert file.url().startswith(store.server.url)
        assert file.write(b"abc") == file.loc == 3


def test_a_dropped_writer_is_still_collected_at_once(object_store):
    with pytest.warns(UserWarning, match="never closed"):
        warmfs.open(object_store.url("f"), "wb", **object_store.options).write(b"1")
    assert object_store.names() == []


def test_fsspecs_keywords_and_loc(store):
    store.put("f", b"0123456789")
    with store.fs.open(store / "f") as file:
        assert file.seek(loc=-4, whence=2) == 6
        assert file.read(length=2) == b"67"
        file.loc = 1
        assert (file.read(1), file.loc) == (b"1", 2)


@pytest.mark.parametrize("separator", [b"\n", b"<end>"])
def test_readuntil_finds_a_separator_wherever_it_lies(store, separator):
    sizes = [0, 1, *range(8186, 8195), 70_000]
    records = [b"<" * size + separator for size in sizes] + [b"last", b""]
    store.put("f", b"".join(records))
    with store.fs.open(store / "f") as file:
        assert [file.readuntil(separator) for _ in records] == records


def test_a_reader_describes_its_version(object_store):
    store, fs, path = object_store, object_store.fs, object_store / "f"
    store.keep_versions()
    name = "generation" if store.scheme == "gs" else "version_id"
    with fs.open(path, "wb", metadata={"a": "1"}, content_type="a/b") as written:
        written.write(b"old")
    old, new = getattr(written, name), store.put("f", b"new")
    with fs.open(path, **{name: old}) as opened, fs.open(path) as latest:
        file = pickle.loads(pickle.dumps(opened))
        assert (getattr(file, name), getattr(latest, name)) == (old, new)
        assert (file.fs, file.bucket, file.key) == (fs, store.bucket, "top/f")
        assert old in file.url() and new not in latest.url()
        if store.scheme == "gs":
            assert (file.metadata, file.content_type, latest.metadata) == ({"a": "1"}, "a/b", {})
            return
        assert (file.metadata(), file.getxattr("a")) == ({"a": "1"}, "1")
        latest.setxattr(b="2")
        assert latest.metadata() == {"b": "2"}
        with pytest.raises(ValueError, match="kept version"):
            file.setxattr(b="3")


def test_an_append_that_is_given_metadata_is_not_delayed(stores):
    store = stores("gs")
    warmfs.configure(append_delay=600)
    try:
        with store.fs.open(store / "f", "ab") as file:
            file.write(b"1")
        assert store.names() == []
        with store.fs.open(store / "f", "ab") as file:
            file.write(b"2")
            file.metadata["a"] = "1"
        assert (store.get("f"), store.fs.metadata(store / "f")) == (b"12", {"a": "1"})
    finally:
        warmfs.configure(append_delay=0)
