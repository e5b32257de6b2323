"""Writes are whole or nothing, and each declared capability works."""

import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from errno import ENOTEMPTY

import pytest

from warmfs.errors import FileChangedError, UnsupportedError
from warmfs.plugins import Capability, WriteRequest
from warmfs.testing._conformance._scratch import Scratch, content

_MIB = 1024 * 1024
# The larger is past the size at which object stores' writers turn to parts.
_SIZES = pytest.mark.parametrize("size", [300_000, 9 * _MIB], ids=["small", "large"])


class WriteTests:
    @_SIZES
    def test_only_the_close_publishes(self, scratch: Scratch, size: int) -> None:
        scratch.needs(Capability.WRITE)
        data, path = content(size), scratch.put("file", b"old")
        with scratch.fs.open(path, "wb") as file:
            for start in range(0, size, _MIB):
                piece = bytearray(data[start : start + _MIB])
                file.write(piece)
                piece[:] = bytes(len(piece))  # The buffer is the caller's again.
            file.flush()
            assert scratch.files() == {"file": b"old"}
        assert scratch.fs.cat_file(path) == data
        assert scratch.fs.find(scratch.path) == [path]

    @_SIZES
    def test_an_abort_leaves_what_was_there(self, scratch: Scratch, size: int) -> None:
        scratch.needs(Capability.WRITE)
        files = scratch.fill({"file": b"old"})
        modes = ["wb", "ab"] if Capability.APPEND in scratch.capabilities else ["wb"]
        for name, mode in [("new", "xb"), *(("file", mode) for mode in modes)]:
            file = scratch.fs.open(scratch / name, mode)
            file.write(content(size))
            file.discard()
        assert scratch.files() == files

    def test_abort_is_safe_at_any_point(self, scratch: Scratch) -> None:
        scratch.needs(Capability.WRITE)
        unused, used = (scratch.backend.open_writer(WriteRequest(scratch / n)) for n in "ab")
        unused.abort()
        unused.abort()
        used.write(memoryview(b"data"))
        used.commit()
        used.abort()
        assert scratch.files() == {"b": b"data"}

    def test_a_shorter_content_replaces_all(self, scratch: Scratch) -> None:
        scratch.needs(Capability.WRITE)
        for data in (b"a long content", b"short", b""):
            scratch.fs.pipe_file(scratch / "file", data)
            assert scratch.files() == {"file": data}

    @_SIZES
    def test_create_is_decided_at_the_commit(self, scratch: Scratch, size: int) -> None:
        scratch.needs(Capability.WRITE)
        slow = scratch.fs.open(scratch / "file", "xb")
        slow.write(content(size))
        scratch.fs.pipe_file(scratch / "file", b"first", "create")
        with pytest.raises(FileExistsError):
            slow.close()
        assert scratch.files() == {"file": b"first"}

    @_SIZES
    def test_if_version_is_decided_at_the_commit(self, scratch: Scratch, size: int) -> None:
        scratch.needs(Capability.CONDITIONAL_WRITE)
        fs, path = scratch.fs, scratch.put("file", b"old")
        version = fs.version(path)
        slow = fs.open(path, "wb", if_version=version)
        slow.write(content(size))
        fs.pipe_file(path, b"new", if_version=version)
        with pytest.raises(FileChangedError):
            slow.close()
        assert scratch.files() == {"file": b"new"}

    def test_if_version_needs_the_file(self, scratch: Scratch) -> None:
        scratch.needs(Capability.CONDITIONAL_WRITE)
        path = scratch.put("file", b"old")
        version = scratch.fs.version(path)
        scratch.fs.rm_file(path)
        with pytest.raises(FileChangedError):
            scratch.fs.pipe_file(path, b"new", if_version=version)
        assert scratch.files() == {}

    def test_an_append_lands_at_the_end_as_it_is_by_then(self, scratch: Scratch) -> None:
        scratch.needs(Capability.APPEND)
        path = scratch.put("file", b"1")
        with scratch.fs.open(path, "ab") as slow:
            slow.write(b"3")
            scratch.fs.pipe_file(path, b"2", "append")
        assert scratch.files() == {"file": b"123"}

    def test_racing_appenders_lose_nothing(self, scratch: Scratch) -> None:
        scratch.needs(Capability.APPEND)
        records = [b"%d;" % number for number in range(6)]
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda r: scratch.fs.pipe_file(scratch / "log", r, "append"), records))
        files = scratch.files()
        assert list(files) == ["log"]
        assert sorted(files["log"].split(b";")) == [b"", *(record[:-1] for record in records)]

    def test_a_file_survives_a_copy_onto_itself(self, scratch: Scratch) -> None:
        scratch.needs(Capability.WRITE)
        path = scratch.put("file", b"content")
        scratch.fs.copy(path, path)
        scratch.fs.mv(path, path)
        assert scratch.files() == {"file": b"content"}

    def test_what_is_not_declared_is_refused(self, scratch: Scratch) -> None:
        fs, path = scratch.fs, scratch.put("file", b"old")
        attempts = {
            Capability.WRITE: lambda: fs.rm_file(path),
            Capability.APPEND: lambda: fs.open(path, "ab"),
            Capability.CONDITIONAL_WRITE: lambda: fs.open(path, "wb", if_version="1"),
            Capability.REVISIONS: lambda: fs.open(path, version_id="1"),
            Capability.SIGN: lambda: fs.sign(path),
            Capability.METADATA: lambda: fs.setxattrs(path, a="b"),
        }
        for capability, attempt in attempts.items():
            if capability not in scratch.capabilities:
                with pytest.raises(UnsupportedError):
                    attempt()  # type: ignore[no-untyped-call]
        assert scratch.files() == {"file": b"old"}


class OptionalTests:
    def test_an_empty_directory(self, scratch: Scratch) -> None:
        kind = Capability.DIRECTORIES if scratch.real_directories else Capability.MARKERS
        scratch.needs(Capability.WRITE | kind)
        fs, path = scratch.fs, scratch / "directory"
        fs.mkdir(path, marker=True)
        with pytest.raises(FileExistsError):
            fs.mkdir(path, marker=True)
        assert (fs.isdir(path), fs.isfile(path), fs.ls(path)) == (True, False, [])
        assert (fs.ls(scratch.path), scratch.files()) == ([path], {})
        child = scratch.put("directory/child", b"")
        with pytest.raises(OSError) as raised:
            fs.rmdir(path)
        assert raised.value.errno == ENOTEMPTY
        fs.rm_file(child)
        fs.rmdir(path)
        assert not fs.exists(path)

    def test_a_copy_is_of_one_version(self, scratch: Scratch) -> None:
        scratch.needs(Capability.COPY)
        old = scratch.stat(scratch.put("file", b"old"))
        scratch.put("file", b"new")
        expected = {"file": b"new"}
        with suppress(FileChangedError):
            scratch.fs._store.call(scratch.backend.copy, old, WriteRequest(scratch / "copy"))
            expected["copy"] = b"old"  # The store keeps old versions.
        assert scratch.files() == expected

    def test_a_copy_can_insist_on_a_new_name(self, scratch: Scratch) -> None:
        scratch.needs(Capability.WRITE)
        files = scratch.fill({"a": b"1", "b": b"2"})
        with pytest.raises(FileExistsError):
            scratch.fs.cp_file(scratch / "a", scratch / "b", mode="create")
        scratch.fs.cp_file(scratch / "a", scratch / "c", mode="create")
        assert scratch.files() == files | {"c": b"1"}

    def test_rename(self, scratch: Scratch) -> None:
        scratch.needs(Capability.RENAME)
        scratch.fill({"a": b"1", "b": b"2"})
        scratch.fs._store.call(scratch.backend.rename, scratch / "a", scratch / "b")
        with pytest.raises(FileNotFoundError):
            scratch.fs._store.call(scratch.backend.rename, scratch / "a", scratch / "b")
        assert scratch.files() == {"b": b"1"}

    def test_delete_many(self, scratch: Scratch) -> None:
        scratch.needs(Capability.DELETE_MANY)
        scratch.fill({"a": b"1", "b": b"2", "ab": b"3"})
        paths = [scratch / name for name in ("a", "missing", "b")]
        assert not scratch.fs._store.call(scratch.backend.delete_many, paths)
        assert scratch.files() == {"ab": b"3"}

    def test_metadata(self, scratch: Scratch) -> None:
        scratch.needs(Capability.METADATA)
        fs, path = scratch.fs, scratch.put("file", b"content")
        fs.setxattrs(path, kept="1", changed="2", removed="3")
        fs.setxattrs(path, changed="4", removed=None)
        assert fs.metadata(path) == {"kept": "1", "changed": "4"}
        with pytest.raises(FileNotFoundError):
            fs.setxattrs(scratch / "missing", a="1")
        assert scratch.files() == {"file": b"content"}

    def test_a_revision_is_never_ignored(self, scratch: Scratch) -> None:
        """The store need not keep old versions for this."""
        scratch.needs(Capability.REVISIONS)
        path, never = scratch.put("file", b"content"), "12345"
        assert scratch.backend.split_revision(path) == (path, None)
        with pytest.raises(OSError):
            scratch.stat(path, never)
        with pytest.raises(OSError):
            scratch.read(path, 0, 7, revision=never)
        if scratch.writable:
            with suppress(OSError):
                scratch.backend.delete(path, never)
        assert scratch.files() == {"file": b"content"}

    def test_a_signed_url(self, scratch: Scratch) -> None:
        scratch.needs(Capability.SIGN)
        url = scratch.fs.sign(scratch.put("a b#c", b"content"), expiration=60)
        with urllib.request.urlopen(url, timeout=60) as reply:
            assert reply.read() == b"content"
