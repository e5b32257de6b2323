"""The main operations, each of which checks its own result, and the store that they run on."""

import os
import shutil
from functools import cached_property

import numpy as np
import safetensors.numpy

import warmfs
from tests.support import KIB, MIB, content
from warmfs._core.listing.loader import stream_pages
from warmfs._core.runtime import runtime
from warmfs._util.reentry import entry_point
from warmfs.cache import RamFileBlockCache
from warmfs.plugins import ListRequest

BLOCK, PART = 64 * KIB, 256 * KIB
SMALL, LARGE = content(3000, 1), content(9 * BLOCK + 100, 2)
PARTS = content(PART + 1000, 3)
TENSORS = {f"layer{n}": np.frombuffer(content(BLOCK + 8, n), np.uint8) for n in range(3)}
MANY = {f"many/{n}": content(500, n) for n in range(3)}
CHUNKS = [(start, start + 5000) for start in range(4, 4 * BLOCK, BLOCK)]


def parquet_file():
    """One column in four row groups. Its footer has only the fields that say where they lie."""

    def number(value):
        value *= 2
        return bytes([value & 127 | 128, value >> 7 & 127 | 128, value >> 14])

    groups = (b"\x19\x1c\x3c\x76%b\x26%b\0\0\0" % (number(b - a), number(a)) for a, b in CHUNKS)
    footer = b"\x49\x4c" + b"".join(groups) + b"\0"
    return content(5 * BLOCK, 4) + footer + len(footer).to_bytes(4, "little") + b"PAR1"


TABLE = parquet_file()


class Scene:
    """A store with a few files in it. Operations change only files of their own."""

    def __init__(self, store, shared, folder):
        self.store, self.folder = store, folder
        self.buffer = bytearray(len(LARGE))
        self.settings = {"block_size": BLOCK, "max_bytes": 8 * MIB, "shared": shared}
        warmfs.configure(shared_dir=str(folder / "shared"), **self.settings)
        model = safetensors.numpy.save(TENSORS)
        store.fill({"small": SMALL, "large": LARGE, "model.safetensors": model, **MANY})
        store.put("table", TABLE)
        (folder / "source").write_bytes(SMALL)
        self.fs = store.fs
        self.uncached = warmfs.filesystem(store.scheme, cache=False, **store.options)

    @cached_property
    def ram(self):
        return RamFileBlockCache(BLOCK, 4 * BLOCK, 60, lambda _, at, n: LARGE[at : at + n])

    def chill(self):
        """Empty the caches. `clear_cache` would take far longer over the shared folder."""
        warmfs.clear_cache()
        if tier := runtime.caches.blocks.shared:
            for pool in ("protected", "probationary"):
                shutil.rmtree(f"{tier.path}/v3/{pool}", ignore_errors=True)
            os.ftruncate(tier._quota.folder.usage_file, 0)


def read_small(scene):
    with scene.fs.open(scene.store / "small") as file:
        assert file.read() == SMALL


def read_large(scene):
    with scene.fs.open(scene.store / "large") as file:
        assert file.read() == LARGE


def read_again(scene):
    """From the cache, and then from the shared tier alone if there is one."""
    for _ in range(2):
        assert scene.fs.cat_file(scene.store / "large", 5, 2 * BLOCK) == LARGE[5 : 2 * BLOCK]
    warmfs.clear_cache()
    with scene.fs.open(scene.store / "large") as file:
        assert file.pread(BLOCK + 1, 10) == LARGE[BLOCK + 1 :][:10]


def read_into(scene):
    for fs in (scene.uncached, scene.fs):
        with fs.open(scene.store / "large") as file:
            assert file.readinto(scene.buffer) == len(LARGE) and scene.buffer == LARGE


def stream(scene):
    with scene.fs.open(scene.store / "large") as file:
        assert file.readline() + b"".join(iter(lambda: file.read(50_000), b"")) == LARGE


def pread(scene):
    with scene.fs.open(scene.store / "large") as file:
        for offset in (7 * BLOCK, 2 * BLOCK - 5, 5 * BLOCK, 7 * BLOCK + 50):
            assert file.pread(offset, 10) == LARGE[offset : offset + 10]


def cat_file(scene):
    assert scene.fs.cat_file(scene.store / "small") == SMALL
    assert scene.fs.cat_file(scene.store / "large") == LARGE


def cat_many(scene):
    assert list(scene.fs.cat([scene.store / name for name in MANY]).values()) == [*MANY.values()]


def cat_ranges(scene):
    starts, ends = [0, 3 * BLOCK, 8 * BLOCK], [10, 4 * BLOCK + 1, 9 * BLOCK]
    found = scene.fs.cat_ranges([scene.store / "large"] * 3, starts, ends, on_error="raise")
    assert found == [LARGE[start:end] for start, end in zip(starts, ends, strict=True)]


def iter_files(scene):
    urls, options = map(scene.store.url, MANY), scene.store.options
    found = warmfs.iter_files(urls, in_flight=2, storage_options=options)
    assert [data for _, data in found] == [*MANY.values()]


def cat_batch(scene):
    """The batch finishes a small file, and hands back the large and the missing one."""
    names = [*MANY, "large", "absent"]
    found = scene.fs.cat([scene.store / name for name in names], on_error="omit")
    assert list(found.values()) == [*MANY.values(), LARGE]


def prefetch(scene):
    url, options = scene.store.url("large"), scene.store.options
    assert warmfs.prefetch(url, storage_options=options).wait() == len(LARGE)
    warmfs.prefetch(url, storage_options=options).cancel()


def load_checkpoint(scene):
    url, options = scene.store.url("model.safetensors"), scene.store.options
    found = warmfs.checkpoint.load(url, storage_options=options)
    assert all(np.array_equal(found[name], tensor) for name, tensor in TENSORS.items())


def info(scene):
    assert scene.fs.info(scene.store / "small")["size"] == len(SMALL)
    assert not scene.fs.exists(scene.store / "absent")


def ls(scene):
    assert scene.store.relative(scene.fs.ls(scene.store / "many", detail=False)) == [*MANY]
    assert scene.fs.cat_file(scene.store / "many/0") == MANY["many/0"]


def check_by_listing(scene):
    """What an open does once the stats of several cached files have expired."""
    store, check = scene.fs._store, entry_point(runtime.caches.versions.check)
    if store.backend._lists_in_order(scene.store / "small"):
        for name in ["large", *MANY]:
            found = check(store, scene.store / name, 5, 0)
        assert found.stat.size == 500
    assert scene.fs.cat_file(scene.store / "many/0") == MANY["many/0"]


def long_listing(scene):
    names = scene.fs._names
    pages = stream_pages(names.store, ListRequest(scene.store / "many", limit=1), ordered=True)
    assert sorted(scene.store.relative([s.path for page in pages for s in page])) == [*MANY]


def parquet_columns(scene):
    with scene.fs.open(scene.store / "table") as file:
        for start, stop in [(len(TABLE) - 8, len(TABLE)), *CHUNKS]:
            file.seek(start)
            assert file.read(stop - start) == TABLE[start:stop]


def write_small(scene):
    scene.fs.pipe_file(scene.store / "out", SMALL)
    assert scene.store.get("out") == SMALL


def write_parts(scene):
    with scene.fs.open(scene.store / "out", "wb") as file:
        file.write(PARTS)
    assert scene.store.get("out") == PARTS


def create(scene):
    scene.store.put("out", b"old")
    scene.fs.rm_file(scene.store / "out")
    scene.fs.pipe_file(scene.store / "out", SMALL, mode="create")
    assert scene.store.get("out") == SMALL


def append(scene):
    scene.store.put("out", b"old")
    with scene.fs.open(scene.store / "out", "ab") as file:
        file.write(b"new")
    assert scene.store.get("out") == b"oldnew"


def get(scene):
    scene.fs.get(scene.store / "large", str(scene.folder / "target"))
    assert (scene.folder / "target").read_bytes() == LARGE


def put(scene):
    scene.fs.put(str(scene.folder / "source"), scene.store / "out")
    assert scene.store.get("out") == SMALL


def copy(scene):
    scene.fs.copy(scene.store / "small", scene.store / "out")
    assert scene.store.get("out") == SMALL


def move(scene):
    scene.store.put("out", b"old")
    scene.fs.mv(scene.store / "out", scene.store / "moved")
    assert scene.store.get("moved") == b"old"


def rm_tree(scene):
    scene.store.fill({"tree/a": b"a", "tree/b/c": b"c"})
    scene.fs.invalidate_cache()
    scene.fs.rm(scene.store / "tree", recursive=True)
    assert not scene.fs.exists(scene.store / "tree")


def find(scene):
    assert scene.store.relative(scene.fs.find(scene.store / "many")) == [*MANY]
    assert scene.store.relative(scene.fs.glob(scene.store / "m*/[01]")) == [*MANY][:2]


def rm(scene):
    scene.store.put("out", b"old")
    scene.fs.rm(scene.store / "out")
    assert not scene.fs.exists(scene.store / "out")


def configure(scene):
    for size in (7 * MIB, 8 * MIB):
        assert warmfs.configure(max_bytes=size).max_bytes == size
    assert warmfs.stats().max_bytes in (7 * MIB, 8 * MIB)


def clear_cache(scene):
    read_small(scene)
    assert warmfs.shared_usage()[0] == str(scene.folder / "shared")
    warmfs.clear_cache(shared=True)


def ram_cache(scene):
    cache = scene.ram
    cache.flush()
    cache.validate_and_update_file_signature("f", 1)
    for start, size in ((5, 3 * BLOCK), (7 * BLOCK, 4 * BLOCK), (8 * BLOCK, 10)):
        assert cache.read("f", start, size) == LARGE[start : start + size]
    cache.remove_file("f")


READS = (
    read_small, read_large, read_again, read_into, stream, pread, cat_file, cat_many, cat_ranges,
    cat_batch, iter_files, prefetch, load_checkpoint, info, ls, find, check_by_listing,
    long_listing, parquet_columns,
)  # fmt: skip
WRITES = (write_small, write_parts, create, append, get, put, copy, move, rm, rm_tree)
OTHERS = (configure, clear_cache, ram_cache)


def save_and_look_around(scene):
    """What a signal handler or a finaliser does. It is never given two turns at once."""
    fs, store = scene.fs, scene.store
    with fs.open(store / "saved", "wb") as file:
        file.write(PARTS)
    assert fs.cat([store / "saved", store / "small"]) == {
        store / "saved": PARTS,
        store / "small": SMALL,
    }
    read_large(scene)
    assert store.relative(fs.ls(store / "many", detail=False)) == [*MANY]
    fs.rm_file(store / "saved")
    assert scene.ram.read("f", 5, BLOCK) == LARGE[5:][:BLOCK]
    assert warmfs.stats().bytes_written >= len(PARTS)
    warmfs.configure(stat_max_age=6)
    warmfs.clear_cache()
