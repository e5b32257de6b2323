"""`warmfs.torch.ShardDataset`."""

# ruff: noqa: F401, F811  # Tests take the imported fixtures as arguments.

import copy
import io
import json
import sys
from itertools import islice

import numpy
import pyarrow.parquet
import pytest

import warmfs
from tests.heavy.consumers import confined_children
from tests.heavy.feeding import PRELUDE, jsonl_shards, lines, run_job, tar_of
from tests.stores import store, stores
from tests.support import MIB, content, eventually, finish, start_script
from warmfs.torch import ShardDataset

pytestmark = pytest.mark.usefixtures("confined_children")

LENGTHS = [3, 0, 5, 1, 4, 2, 6]
ALL = list(range(sum(LENGTHS)))


@pytest.fixture
def gcs(stores):
    return stores("gs")


def dataset_of(store, read=lines, epoch=0, **keywords):
    dataset = ShardDataset(store.url(""), read, storage_options=store.options, **keywords)
    if epoch is not None:
        dataset.set_epoch(epoch)
    return dataset


def test_without_shuffling_the_samples_come_in_order(store):
    store.fill(jsonl_shards(LENGTHS))
    dataset = dataset_of(store, epoch=None, shuffle=False)
    assert list(dataset) == list(dataset) == ALL


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
@pytest.mark.parametrize("buffer", [0, 3])
def test_each_sample_comes_once_and_each_epoch_differs(gcs, ranks, buffer):
    gcs.fill(jsonl_shards(LENGTHS))

    def samples(epoch, seed=0):
        common = {"epoch": epoch, "seed": seed, "shuffle_buffer": buffer, "num_replicas": ranks}
        return [each for rank in range(ranks) for each in dataset_of(gcs, rank=rank, **common)]

    orders = [samples(0), samples(1), samples(0, seed=1)]
    assert [sorted(order) for order in orders] == [ALL] * 3
    assert len(set(map(tuple, orders))) == 3
    assert samples(1) == orders[1]
    assert ([each for each in orders[0] if each >= 15] == ALL[15:]) == (buffer == 0)


def test_ranks_come_from_the_launcher_and_an_idle_one_is_reported(gcs, monkeypatch):
    gcs.fill(jsonl_shards([2, 2]))
    dataset = dataset_of(gcs, shuffle=False)
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("RANK", "1")
    assert list(dataset) == [2, 3]
    monkeypatch.setenv("RANK", "2")
    with pytest.warns(UserWarning, match="rank 2 gets no samples"):
        assert list(dataset) == []


def test_a_forgotten_set_epoch_is_reported(gcs):
    gcs.fill(jsonl_shards(LENGTHS))
    dataset = dataset_of(gcs, epoch=None)
    first = list(dataset)
    with pytest.warns(UserWarning, match="set_epoch"):
        assert list(dataset) == first


def test_a_copy_has_an_epoch_of_its_own(gcs):
    gcs.fill(jsonl_shards(LENGTHS))
    dataset = dataset_of(gcs)
    other = copy.deepcopy(dataset)
    other.set_epoch(1)
    assert list(dataset) == list(dataset_of(gcs)) != list(other) == list(dataset_of(gcs, epoch=1))


@pytest.mark.parametrize("shared", [False, True])
def test_the_next_shard_arrives_while_this_one_is_read(gcs, tmp_path, shared):
    warmfs.configure(max_bytes="128MiB", shared=shared, shared_dir=tmp_path / "shared")
    files = gcs.fill({str(shard): content(4 * MIB, shard) for shard in range(3)})
    samples = iter(dataset_of(gcs, lambda f: iter(lambda: f.read(MIB), b""), shuffle=False))
    first = list(islice(samples, 4))
    eventually(lambda: gcs.server.bytes_sent >= 8 * MIB)
    assert "top/2" not in {request.name for request in gcs.server.requests}
    assert b"".join([*first, *samples]) == b"".join(files.values())
    assert gcs.server.bytes_sent == 12 * MIB


def test_a_reader_of_one_column_is_not_sent_the_others(gcs):
    dice, columns = numpy.random.default_rng(0), []
    for shard in range(3):
        table = pyarrow.table({f"c{n}": dice.random(200_000) for n in range(12)})
        pyarrow.parquet.write_table(table, file := io.BytesIO(), use_dictionary=False)
        gcs.put(f"{shard}.parquet", file.getvalue())
        columns.append(table["c5"])

    def read(file):
        yield pyarrow.parquet.ParquetFile(file).read(["c5"])["c5"]

    assert list(dataset_of(gcs, read, shuffle=False)) == columns
    assert gcs.server.bytes_sent < 3 * 3 * MIB  # A column has 1.5 MiB, and a shard 18.


def test_an_error_keeps_its_type_and_names_its_shard(gcs):
    gcs.fill(jsonl_shards([1, 1, 1]) | {"01.jsonl": b"{"})
    dataset = dataset_of(gcs, shuffle=False)
    with pytest.raises(json.JSONDecodeError, match="the shard '.*01.jsonl'"):
        list(dataset)
    gcs.fs.rm(gcs / "01.jsonl")
    with pytest.raises(FileNotFoundError, match="the shard '.*01.jsonl'"):
        list(dataset)
    with pytest.raises(TypeError, match="must yield samples, but returned bytes"):
        list(dataset_of(gcs, lambda file: file.read()))


@pytest.mark.parametrize(
    "keywords",
    [
        {"rank": 1},
        {"rank": 2, "num_replicas": 2},
        {"shuffle_buffer": -1},
        {"shuffle_buffer": 2, "shuffle": False},
    ],
)
def test_bad_arguments(keywords):
    with pytest.raises(ValueError, match=next(iter(keywords))):
        ShardDataset(["a"], lines, **keywords)


def state_after(dataset, count):
    samples = iter(dataset)
    return list(islice(samples, count)), json.loads(json.dumps(dataset.state_dict()))


def test_resuming_opens_no_shard_that_is_done(gcs):
    gcs.fill(jsonl_shards(LENGTHS))
    _, state = state_after(dataset_of(gcs, shuffle=False), 10)
    dataset = dataset_of(gcs, shuffle=False)
    dataset.load_state_dict(state)
    warmfs.clear_cache()
    gcs.requests()
    assert list(dataset) == ALL[10:]
    assert min(request.name for request in gcs.server.requests) == "top/04.jsonl"
    assert list(dataset) == ALL


def test_a_state_brings_its_epoch_unless_another_is_set(gcs):
    gcs.fill(jsonl_shards(LENGTHS))
    first, state = state_after(dataset_of(gcs, epoch=3), 5)
    dataset = dataset_of(gcs, epoch=None)
    dataset.load_state_dict(state)
    assert first + list(dataset) == list(dataset_of(gcs, epoch=3))
    dataset.load_state_dict(state)
    dataset.set_epoch(4)
    with pytest.warns(UserWarning, match="from epoch 3, but set_epoch chose 4"):
        assert list(dataset) == list(dataset_of(gcs, epoch=4))


def test_a_state_that_no_longer_fits_is_refused(gcs):
    gcs.fill(jsonl_shards([4, 4]))
    _, state = state_after(dataset_of(gcs), 3)
    with pytest.raises(ValueError, match="num_replicas=1, and now it is 2"):
        dataset_of(gcs, rank=0, num_replicas=2).load_state_dict(state)
    with pytest.raises(ValueError, match="not the state of a ShardDataset"):
        dataset_of(gcs).load_state_dict({"yielded": 3})

    dataset = dataset_of(gcs, lambda file: islice(file, 2))
    dataset.load_state_dict(state)
    with pytest.raises(ValueError, match="after sample 3, but read gave 2"):
        list(dataset)

    gcs.fs.pipe({gcs / name: data for name, data in jsonl_shards([5, 5]).items()})
    dataset = dataset_of(gcs)
    dataset.load_state_dict(state)
    with pytest.raises(ValueError, match="had 8 bytes"):
        list(dataset)

    gcs.fs.mv(gcs / "01.jsonl", gcs / "other.jsonl")
    with pytest.raises(ValueError, match="checksum_of_names"):
        dataset_of(gcs).load_state_dict(state)


def test_statefuldataloader_resumes_after_any_batch(gcs):
    gcs.fill(jsonl_shards(LENGTHS))
    script = """
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make():
        dataset = ShardDataset(url, lines, shuffle_buffer=3, storage_options=options)
        workers = {"num_workers": count, "persistent_workers": persistent}
        return StatefulDataLoader(dataset, 4, **workers), dataset

    runs = []
    for count, persistent in [(0, False), (2, False), (2, True)]:
        runs.append(flat(check_resuming(make)))
    print(json.dumps(runs))
    """
    _, fresh, persistent = runs = run_job(script, gcs)
    for run in runs:
        assert sorted(run[:21]) == sorted(run[21:]) == ALL
        assert run[:21] != run[21:]
    assert fresh == persistent


def test_webdataset_under_spawn_with_a_resume(gcs):
    for shard in range(4):
        keys = [f"{number:02}" for number in range(5 * shard, 5 * shard + 5)]
        members = {f"{key}.{kind}": f"{kind}{key}".encode() for key in keys for kind in ("a", "b")}
        gcs.put(f"{shard}.tar", tar_of(members))
    script = """
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make():
        dataset = ShardDataset(url, webdataset_samples, storage_options=options)
        workers = {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True}
        return StatefulDataLoader(dataset, None, **workers), dataset

    def texts(samples):
        return [" ".join([s["__key__"], s["a"].decode(), s["b"].decode()]) for s in samples]

    loader, dataset = make()
    samples = iter(loader)
    epochs = [texts(next(samples) for _ in range(7))]
    state = loader.state_dict()
    loader, dataset = make()
    loader.load_state_dict(state)
    epochs[0] += texts(loader)
    dataset.set_epoch(1)
    print(json.dumps([*epochs, texts(loader)]))
    """
    first, second = run_job(script, gcs)
    assert sorted(first) == sorted(second) == [f"{n:02} a{n:02} b{n:02}" for n in range(20)]
    assert first != second


def test_uneven_ranks_end_together_under_join(gcs, tmp_path):
    """The dataset is made before the process group, and its workers are not part of that."""
    gcs.fill(jsonl_shards([2, 9, 5]))
    script = """
    dataset = ShardDataset(url, lines, shuffle=False, storage_options=options)
    rank, rendezvous = int(arguments[0]), arguments[1]
    torch.distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
    loader = DataLoader(dataset, 2, num_workers=1, multiprocessing_context=["fork", "spawn"][rank])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.01), []
    with model.join():
        for batch in loader:
            optimizer.zero_grad()
            model(batch.float()[:, None]).sum().backward()
            optimizer.step()
            seen += batch.tolist()
    print(json.dumps([seen, model.module.weight.item()]))
    torch.distributed.destroy_process_group()
    """
    interface = "lo" if sys.platform == "linux" else "lo0"
    common = {"GLOO_SOCKET_IFNAME": interface, "PYTHONWARNINGS": "ignore"}
    rendezvous = f"file://{tmp_path}/ranks"
    ranks = [
        start_script(PRELUDE + script, *gcs.arguments(""), rank, rendezvous, **common)
        for rank in range(2)
    ]
    try:
        (first, weight), (second, other_weight) = (json.loads(finish(rank)) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert (first, second) == ([0, 1, *range(11, 16)], list(range(2, 11)))
    assert weight == other_weight
