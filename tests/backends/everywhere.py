"""What a user does with any remote backend. A subclass defines the fixture `remote`."""

import json
import os
import pickle
import subprocess
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import fsspec
import pytest

import warmfs
from tests.checkpoint.builders import (
    FIXTURES,
    assert_same,
    fixture_files,
    sharded_safetensors,
    weights,
)
from tests.support import KIB, MIB, content, finish, in_threads, run_script, start_script

DATA = content(6 * MIB + 123)


class Remote(NamedTuple):
    top: str
    """The URL of an empty directory."""
    options: dict
    put: Callable
    """Stores bytes under a name in it."""
    sent: Callable
    """How many bytes of files the server has sent."""
    may_list: bool = True

    def stock(self, files):
        for name, data in files.items():
            self.put(name, data)
        return [f"{self.top}/{name}" for name in files]

    def command(self, *arguments, status=0):
        options = [f"-o{key}={json.dumps(value)}" for key, value in self.options.items()]
        done = subprocess.run(
            [sys.executable, "-m", "warmfs", *map(str, arguments), *options], capture_output=True
        )
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout


class Everywhere:
    def test_threads_and_handles_fetch_each_byte_once(self, remote):
        [url] = remote.stock({"f": DATA})

        def read(index):
            with warmfs.open(url, **remote.options) as file:
                assert file.read(10) == DATA[:10]
                assert file.pread(index * MIB, KIB) == DATA[index * MIB :][:KIB]
                return file.read()

        assert in_threads(6, read) == [DATA[10:]] * 6
        with fsspec.open(f"warm{url}", **remote.options) as file:
            assert file.read() == DATA
        assert remote.sent() == len(DATA)

    def test_a_handle_survives_pickling_and_fork(self, remote, tmp_path):
        [url] = remote.stock({"f": DATA})
        file = warmfs.open(url, **remote.options)
        file.seek(5 * MIB)
        (tmp_path / "handle").write_bytes(pickle.dumps(file))
        script = """
            import os, pickle, sys, zlib
            file = pickle.load(open(sys.argv[1], "rb"))
            file.pread(0, 10)
            if not os.fork():
                print(zlib.crc32(file.read()), flush=True)
                os._exit(0)
            os.wait()
        """
        assert int(run_script(script, tmp_path / "handle")) == zlib.crc32(DATA[5 * MIB :])

    def test_processes_share_one_download(self, remote, tmp_path):
        [url] = remote.stock({"f": DATA})
        script = """
            import json, sys, warmfs, zlib
            print(zlib.crc32(warmfs.open(sys.argv[1], **json.loads(sys.argv[2])).read()))
        """
        shared = {"WARMFS_SHARED": 1, "WARMFS_SHARED_DIR": tmp_path / "shared"}
        readers = [start_script(script, url, json.dumps(remote.options), **shared) for _ in "ab"]
        assert [int(finish(reader)) for reader in readers] == [zlib.crc32(DATA)] * 2
        assert len(DATA) <= remote.sent() <= len(DATA) + 2  # A stat may read a byte.

    def test_a_signal_handler_can_read_what_is_being_read(self, remote):
        [url] = remote.stock({"f": DATA})
        script = """
            import json, signal, sys, warmfs, zlib
            fs, found = warmfs.open(sys.argv[1], **json.loads(sys.argv[2])).fs, []
            warmfs.clear_cache()
            signal.signal(signal.SIGALRM, lambda *_: found.append(fs.cat_file(sys.argv[1])))
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            data = fs.cat_file(sys.argv[1])
            while not found:
                pass
            print(zlib.crc32(data), zlib.crc32(found[0]))
        """
        found = run_script(script, url, json.dumps(remote.options))
        assert found.split() == [str(zlib.crc32(DATA))] * 2

    def test_a_folder_of_shards_loads(self, remote):
        tensors = weights(1)
        remote.stock({f"m/{name}": data for name, data in sharded_safetensors(tensors, 2).items()})
        for url in ("m", "m/", "m/model.safetensors.index.json"):
            found = warmfs.checkpoint.load(f"{remote.top}/{url}", storage_options=remote.options)
            assert_same(found, tensors)
        with pytest.raises(FileNotFoundError, match="no such checkpoint"):
            warmfs.checkpoint.load(f"{remote.top}/missing", storage_options=remote.options)

    def test_a_tensorflow_checkpoint_loads(self, remote):
        files, _ = fixture_files("sharded")
        remote.stock({f"tf/{name}": data for name, data in files.items()})
        local = warmfs.checkpoint.list_variables(FIXTURES / "sharded")
        found = warmfs.checkpoint.load(f"{remote.top}/tf", storage_options=remote.options)
        assert sorted(found) == [name for name, _ in local]

    def test_many_files_come_in_order(self, remote):
        files = {f"d/{n:02}": content(1000 + n, n) for n in range(40)}
        urls = remote.stock(files)
        found = warmfs.iter_files(urls, storage_options=remote.options)
        assert [data for _, data in found] == list(files.values())
        assert remote.sent() == sum(map(len, files.values()))

    def test_a_local_copy(self, remote):
        [url] = remote.stock({"d/f.bin": DATA})
        with warmfs.local_path(url, storage_options=remote.options) as path:
            assert (Path(path).name, Path(path).read_bytes()) == ("f.bin", DATA)

    def test_the_command_line(self, remote, tmp_path):
        [url, _] = remote.stock({"d/f.bin": DATA, "d/g": b"g"})
        assert remote.command("cat", "--range=-5:", url) == DATA[-5:]
        assert json.loads(remote.command("stat", "--json", url))["size"] == len(DATA)
        remote.command("cp", url, tmp_path)
        assert (tmp_path / "f.bin").read_bytes() == DATA
        assert url.encode() + b"x: " in remote.command("cat", url + "x", status=1)
        if remote.may_list:
            remote.command("sync", f"{remote.top}/d", tmp_path / "copy")
            assert sorted(os.listdir(tmp_path / "copy")) == ["f.bin", "g"]
        else:
            assert b"cannot list" in remote.command("ls", f"{remote.top}/d", status=1)
