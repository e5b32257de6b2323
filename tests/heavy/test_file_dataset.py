"""`warmfs.torch.FileDataset`."""

# ruff: noqa: F401, F811  # Tests take the imported fixtures as arguments.

import pickle
import sys

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from tests.heavy.consumers import confined_children
from tests.heavy.feeding import checked, numbered, overlapping, run_job
from tests.stores import store, stores
from tests.support import MIB, run_script
from warmfs.errors import PluginError
from warmfs.testing import Fault
from warmfs.torch import FileDataset
from warmfs.torch._files import shown

TREE = {"b/2.jpg": b"2", "a/1.jpg": b"1", "a/deep/3.jpg": b"3", "a/empty.txt": b"", "z.jpg": b"z"}


@pytest.fixture
def gcs(stores):
    return stores("gs")


def dataset_of(store, name="", transform=None, cls=FileDataset):
    return cls(store.url(name), transform, storage_options=store.options)


def names(store, dataset):
    return [url.partition(f"{store.top}/")[2] for url in dataset.urls]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("", sorted(TREE)),
        ("a", ["a/1.jpg", "a/deep/3.jpg", "a/empty.txt"]),
        ("*.jpg", ["z.jpg"]),
        ("*/*.jpg", ["a/1.jpg", "b/2.jpg"]),
        ("a*/**/*.jpg", ["a/1.jpg", "a/deep/3.jpg"]),
        ("a/1.jpg", ["a/1.jpg"]),
    ],
)
def test_a_folder_or_a_pattern_gives_its_files_in_order(store, source, expected):
    store.fill(TREE)
    dataset = dataset_of(store, source)
    assert names(store, dataset) == expected
    assert list(dataset) == list(zip(dataset.urls, map(TREE.get, expected), strict=True))


def test_names_are_taken_as_they_are(store):
    files = store.fill({f"[x]/{name}": name.encode() for name in ("a#1", "b?c", "d e%20", "é*")})
    dataset = dataset_of(store, "[x]")
    assert [sample.data for sample in dataset.__getitems__(range(4))] == list(files.values())


def test_a_list_is_sorted_and_makes_no_request(gcs):
    gcs.fill(TREE)
    urls = (gcs.url(name) for name in ("z.jpg", "a/1.jpg", "z.jpg"))
    dataset = FileDataset(urls, storage_options=gcs.options)
    assert (gcs.requests(), [sample.data for sample in dataset]) == ([], [b"1", b"z", b"z"])
    assert dataset[numpy.int64(0)] == dataset[torch.tensor(0)] == dataset[-3]
    assert dataset.urls[1:] == [gcs.url("z.jpg")] * 2


def test_one_file_needs_no_right_to_list_and_a_folder_does(gcs):
    gcs.fill(TREE)
    gcs.server.inject(Fault(kind="list", status=403))
    assert [sample.data for sample in dataset_of(gcs, "z.jpg")] == [b"z"]
    with pytest.raises(PermissionError):
        dataset_of(gcs, "a")


def test_messages_leave_out_the_secrets_of_a_web_address():
    assert shown("https://me:secret@host/a@b.jpg?sig=secret") == "https://host/a@b.jpg?sig=..."
    assert shown("gs://bucket/why?.jpg") == "gs://bucket/why?.jpg"


def test_local_paths_and_linked_folders(tmp_path, monkeypatch):
    for name in ("data/cat/1", "elsewhere/2"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "data/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/cat/up").symlink_to(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    expected = [f"{tmp_path}/data/cat/1", f"{tmp_path}/data/dog/2"]
    for source in ("data", tmp_path / "data", "data/*/?", [tmp_path / "data/dog/2", expected[0]]):
        assert [sample.url for sample in FileDataset(source)] == expected


def test_it_lists_once_and_asks_once_for_each_file(gcs):
    gcs.fill(numbered(40))
    dataset = pickle.loads(pickle.dumps(dataset_of(gcs, transform=checked)))
    assert torch.cat(list(DataLoader(dataset, 16))).tolist() == list(range(40))
    assert gcs.requests() == ["list"] + ["download"] * 40


def test_a_batch_is_fetched_in_parallel(gcs):
    files = gcs.fill(numbered(17))
    dataset = dataset_of(gcs)
    dataset.__getitems__([0, 1])
    barrier = overlapping(gcs.server, 15)
    (batch,) = DataLoader(Subset(dataset, range(17)), 17)
    assert (batch.url, batch.data) == (tuple(dataset.urls), tuple(files.values()))
    assert not barrier.broken


def test_a_subclass_keeps_its_own_items(gcs):
    class Labelled(FileDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) + 100

    gcs.fill(numbered(4))
    (batch,) = DataLoader(dataset_of(gcs, "", checked, Labelled), 4)
    assert (batch.tolist(), gcs.requests().count("download")) == ([100, 101, 102, 103], 4)


@pytest.mark.parametrize("batch_size", [None, 4])
def test_an_error_keeps_its_type_and_names_its_file(gcs, batch_size):
    gcs.fill(numbered(4))
    dataset = dataset_of(gcs, transform=lambda sample: 1 / (checked(sample) - 2))
    with pytest.raises(ZeroDivisionError, match="while loading '.*0002.bin'"):
        list(DataLoader(dataset, batch_size))
    gcs.fs.rm(gcs / "0001.bin")
    with pytest.raises(FileNotFoundError, match="while loading '.*0001.bin'"):
        list(DataLoader(dataset, batch_size))


@pytest.mark.parametrize("source", ["none", "none/", "*.png", "none/*", "z.jpg/", "{0..3}.tar"])
def test_a_source_without_files_is_an_error(store, source):
    store.fill(TREE)
    with pytest.raises(FileNotFoundError, match="braces" if "{" in source else "No file in"):
        dataset_of(store, source)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ([[]], ValueError),
        ([""], ValueError),
        ([[1]], TypeError),
        ([b"folder"], TypeError),
        ([["nonsense://a"]], PluginError),
        ([["a"], "transform"], TypeError),
    ],
)
def test_bad_arguments(arguments, error):
    with pytest.raises(error):
        FileDataset(*arguments)


WORKERS = """
    dataset = FileDataset(url, checked, storage_options=options)
    loader = DataLoader(dataset, 8, True, num_workers=2, multiprocessing_context=arguments[0])
    epochs = [sorted(torch.cat(list(loader)).tolist()) for _ in range(int(arguments[1]))]
    print(json.dumps(epochs))
"""


@pytest.mark.usefixtures("confined_children")
@pytest.mark.parametrize(
    ("scheme", "method", "epochs"), [("gs", "fork", 3), ("gs", "spawn", 1), ("s3", "fork", 2)]
)
def test_workers_download_each_file_once(stores, tmp_path, scheme, method, epochs):
    store = stores(scheme)
    store.fill(numbered(50))
    shared = {"WARMFS_SHARED": 1, "WARMFS_SHARED_DIR": tmp_path / "shared"}
    assert run_job(WORKERS, store, method, epochs, **shared) == [list(range(50))] * epochs
    assert store.requests().count("download") == 50


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_forked_worker_does_not_copy_a_million_names():
    script = """
        import os, pickle, sys
        from warmfs.torch._names import PackedNames

        assert "torch.distributed.checkpoint" not in sys.modules  # Workers would wait for it.

        def private():
            with open("/proc/self/smaps_rollup") as file:
                return int(file.read().split("Private_Dirty:")[1].split()[0]) * 1024

        names = PackedNames(f"gs://bucket/train/n{n % 1000:08}/{n:08}.JPEG" for n in range(10**6))
        if os.fork() == 0:
            before = private()
            print(sum(map(len, names)), private() - before, len(pickle.dumps(names)), flush=True)
            os._exit(0)
        os.wait()
    """
    characters, copied, pickled = map(int, run_script(script).split())
    assert characters == 41 * 10**6
    assert copied < 2 * MIB
    assert pickled < 32 * 10**6
