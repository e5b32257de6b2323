"""Writes that wait for a commit."""

import contextlib
import gzip
import multiprocessing

import fsspec
import pytest

from tests.stores import fresh_warmfs  # noqa: F401
from tests.support import MIB, in_threads


class Boom(Exception):
    pass


@pytest.mark.parametrize("size", [3, 9 * MIB])
def test_without_autocommit_only_commit_publishes(store, size):
    files = store.fill({"kept": b"old", "replaced": b"old"})
    kept, replaced = (store.fs.open(store / name, "wb", autocommit=False) for name in files)
    for file in (kept, replaced):
        with file:
            file.write(bytes(size))
    assert store.files() == files
    kept.discard()
    replaced.commit()
    replaced.commit()
    replaced.discard()
    with pytest.raises(ValueError, match="discarded"):
        kept.commit()
    assert (store.files(), store.unfinished()) == ({"kept": b"old", "replaced": bytes(size)}, [])


def test_a_commit_includes_buffered_text_and_the_compressors_end(store):
    file = store.fs.open(store / "f", "w", autocommit=False, compression="gzip")
    file.write("text")
    file.buffer.commit()
    assert gzip.decompress(store.get("f")) == b"text"


def test_a_file_that_is_never_committed_warns(store):
    with store.fs.open(store / "f", "wb", autocommit=False) as file:
        file.write(b"new")
    with pytest.warns(UserWarning, match="never committed"):
        del file
    assert (store.names(), store.unfinished()) == ([], [])


@pytest.mark.parametrize("fails", [False, True])
def test_a_transaction_holds_back_every_kind_of_write(store, tmp_path, fails):
    fs, before = store.fs, store.fill({"log": b"1", "source": b"s"})
    (tmp_path / "local").write_bytes(b"l")
    with contextlib.suppress(Boom), fs.transaction:
        with fsspec.open(store.url("text"), "w", **store.options) as file:
            file.write("t")
        fs.pipe({store / "a": b"a", store / "b": b"b"})
        fs.pipe_file(store / "log", b"2", "append")
        fs.touch(store / "empty")
        fs.put(tmp_path / "local", store / "put")
        fs.copy([store / "source"] * 2, [store / "c", store / "d"])
        assert store.files() == before
        if fails:
            raise Boom
    new = {"text": b"t", "a": b"a", "b": b"b", "log": b"12", "empty": b"", "put": b"l"}
    after = before if fails else before | new | {"c": b"s", "d": b"s"}
    assert (store.files(), store.unfinished()) == (after, [])
    fs.pipe_file(store / "later", b"at once")
    assert store.get("later") == b"at once"


def test_a_transaction_belongs_to_its_thread(store):
    fs = store.fs

    def other(_):
        fs.pipe_file(store / "plain", b"1")
        with fs.transaction:
            fs.pipe_file(store / "theirs", b"2")

    with pytest.raises(Boom), fs.transaction:
        fs.pipe_file(store / "mine", b"3")
        in_threads(1, other)
        assert store.names() == ["plain", "theirs"]
        raise Boom
    assert store.names() == ["plain", "theirs"]


def test_a_nested_block_joins_the_outer(store):
    fs = store.fs
    with fs.transaction:
        with fs.transaction:
            fs.pipe_file(store / "inner", b"1")
        fs.pipe_file(store / "outer", b"2")
        assert store.names() == []
    assert store.names() == ["inner", "outer"]


def test_start_and_end_transaction(store):
    fs = store.fs
    fs.start_transaction()
    with fs.transaction:
        fs.pipe_file(store / "f", b"1")
    assert store.names() == []
    fs.end_transaction()
    assert store.names() == ["f"]


def test_a_file_left_open_fails_the_whole_transaction(store):
    fs = store.fs
    with pytest.raises(OSError, match="still open"), fs.transaction:
        fs.pipe_file(store / "complete", b"1")
        fs.open(store / "open", "wb").write(b"2")
    assert (store.names(), store.unfinished()) == ([], [])


def test_a_dropped_text_file_fails_the_whole_transaction(store):
    fs = store.fs
    with pytest.raises(OSError, match="still open"), fs.transaction:
        fs.pipe_file(store / "complete", b"1")
        fs.open(store / "dropped", "w").write("2")
    assert (store.names(), store.unfinished()) == ([], [])


def test_a_failure_that_was_caught_leaves_the_other_files_in(store):
    fs = store.fs
    with fs.transaction:
        with contextlib.suppress(Boom), fs.open(store / "failed", "wb"):
            raise Boom
        fs.pipe_file(store / "complete", b"1")
    assert store.names() == ["complete"]


def test_a_failed_commit_discards_the_files_after_it(store):
    fs = store.fs
    with pytest.raises(FileExistsError), fs.transaction:
        for name in "abc":
            fs.pipe_file(store / name, b"ours", "create")
        store.put("b", b"theirs")
    assert (store.files(), store.unfinished()) == ({"a": b"ours", "b": b"theirs"}, [])


def test_moves_and_deletes_do_not_wait(store):
    store.fill({"a": b"1", "b": b"2"})
    with pytest.raises(Boom), store.fs.transaction:
        store.fs.mv(store / "a", store / "moved")
        store.fs.rm(store / "b")
        raise Boom
    assert store.files() == {"moved": b"1"}


def test_a_started_transaction_may_be_ended_by_with(store):
    with store.fs.start_transaction():
        store.fs.pipe_file(store / "a", b"1")
        assert store.files() == {}
    store.fs.pipe_file(store / "b", b"2")
    assert store.files() == {"a": b"1", "b": b"2"}


def test_a_failed_inner_block_loses_its_own_files_only(store):
    with store.fs.transaction:
        store.fs.pipe_file(store / "a", b"1")
        with pytest.raises(Boom), store.fs.transaction:
            store.fs.pipe_file(store / "b", b"half")
            raise Boom
    assert (store.files(), store.unfinished()) == ({"a": b"1"}, [])


def test_a_forked_child_writes_outside_the_transaction(store):
    fs = store.fs
    with fs.transaction:
        fs.pipe_file(store / "parent", b"1")
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=fs.pipe_file, args=(store / "child", b"2"))
        child.start()
        child.join()
        assert store.files() == {"child": b"2"}
    assert store.files() == {"child": b"2", "parent": b"1"}
