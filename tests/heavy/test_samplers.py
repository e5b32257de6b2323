"""`warmfs.torch.HostSampler` and `warmfs.torch.prefetching`."""

# ruff: noqa: F401, F811  # Tests take the imported fixtures as arguments.

import json
import multiprocessing
from collections import Counter
from itertools import islice

import pytest
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import warmfs
from tests.heavy.consumers import confined_children
from tests.heavy.feeding import OwnDataset, checked, flat, numbered, overlapping, run_job
from tests.stores import stores
from tests.support import MIB, content, eventually
from warmfs.torch import FileDataset, HostSampler, prefetching

pytestmark = pytest.mark.usefixtures("confined_children")


@pytest.fixture
def gcs(stores):
    return stores("gs")


def indices(size, epoch, ranks, **keywords):
    """Each rank's."""
    samplers = [
        HostSampler(range(size), rank=r, num_replicas=ranks, **keywords) for r in range(ranks)
    ]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    assert {len(list(sampler)) for sampler in samplers} == {len(samplers[0])}
    return [list(sampler) for sampler in samplers]


@pytest.mark.parametrize("size", [0, 1, 5, 6, 100, 101])
@pytest.mark.parametrize("per_host", [1, 2, 4, 6])
@pytest.mark.parametrize("options", [{}, {"exchange": 0.3}, {"shuffle": False}])
def test_the_ranks_cover_the_data_with_the_fewest_repeats(size, per_host, options):
    padded = Counter(flat(indices(size, 1, 6, ranks_per_host=per_host, **options)))
    assert (sorted(padded), padded.total()) == (list(range(size)), -(-size // 6) * 6)
    cut = flat(indices(size, 1, 6, ranks_per_host=per_host, drop_last=True, **options))
    assert len(set(cut)) == len(cut) == size // 6 * 6


def test_a_machine_keeps_its_part_and_its_ranks_reshuffle_it():
    first, second = (indices(1000, epoch, 4, ranks_per_host=2) for epoch in (0, 1))
    assert sorted(first[0] + first[1]) == sorted(second[0] + second[1])
    assert 100 < len(set(first[0]) & set(second[0])) < 150
    assert 200 < sum(index < 500 for index in first[0] + first[1]) < 300  # Names may be by class.
    assert indices(1000, 0, 4, ranks_per_host=2, seed=1) not in (first, second)


@pytest.mark.parametrize("exchange", [0.1, 1])
def test_a_fraction_moves_for_one_epoch(exchange):
    home = set(indices(10_000, 0, 2)[0])
    visitors = [set(indices(10_000, epoch, 2, exchange=exchange)[0]) - home for epoch in (1, 50)]
    assert [len(each) for each in visitors] == [pytest.approx(2500 * exchange, rel=0.15)] * 2
    assert visitors[0] != visitors[1]


def test_torchrun_names_the_machines_which_may_differ(monkeypatch):
    def of_rank(rank, local, local_ranks, epoch):
        place = {
            "RANK": rank,
            "WORLD_SIZE": 3,
            "LOCAL_RANK": local,
            "LOCAL_WORLD_SIZE": local_ranks,
        }
        for name, value in place.items():
            monkeypatch.setenv(name, str(value))
        sampler = HostSampler(range(90))
        sampler.set_epoch(epoch)
        return set(sampler)

    first, second = (
        [of_rank(0, 0, 1, epoch), of_rank(1, 0, 2, epoch), of_rank(2, 1, 2, epoch)]
        for epoch in (0, 1)
    )
    assert set.union(*first) == set.union(*second) == set(range(90))
    assert (first[0] == second[0], first[1] == second[1]) == (True, False)
    with pytest.raises(ValueError, match="RANK='3' and WORLD_SIZE='3'"):
        of_rank(3, 0, 1, 0)


@pytest.mark.parametrize(
    "keywords",
    [{"exchange": 10}, {"exchange": 0.1, "shuffle": False}, {"ranks_per_host": 0}, {"rank": 0}],
)
def test_bad_arguments(keywords):
    with pytest.raises(ValueError, match=next(iter(keywords))):
        HostSampler(range(4), **keywords)


def test_a_forgotten_set_epoch_is_reported():
    sampler = HostSampler(range(9))
    first = list(sampler)
    with pytest.warns(UserWarning, match="set_epoch"):
        assert list(sampler) == first
    assert isinstance(sampler, DistributedSampler)


def test_a_state_is_loaded_by_hand():
    sampler = HostSampler(range(9))
    sampler.set_epoch(2)
    order = list(sampler)
    assert list(islice(sampler, 4)) == order[:4]
    state = json.loads(json.dumps(sampler.state_dict()))

    fresh = HostSampler(range(9))
    fresh.load_state_dict(state)
    assert (fresh.epoch, list(DataLoader(range(9), None, sampler=fresh))) == (2, order[4:])
    fresh.load_state_dict(state)
    fresh.set_epoch(3)
    with pytest.warns(UserWarning, match="from epoch 2, but set_epoch chose 3"):
        assert sorted(fresh) == list(range(9))
    with pytest.raises(ValueError, match="samples=9, and now it is 10"):
        HostSampler(range(10)).load_state_dict(state)


def test_two_machines_that_each_hold_60_percent_download_under_5_later(gcs, tmp_path):
    size = sum(map(len, gcs.fill(numbered(400, 100_000)).values()))
    dataset = FileDataset(gcs.url(""), checked, storage_options=gcs.options)

    def downloaded(make_sampler, name):
        shares = []
        for epoch in range(3):
            gcs.requests()
            for rank in range(2):
                folder = tmp_path / f"{name}{rank}"
                warmfs.configure(shared=True, shared_dir=folder, max_bytes=int(0.6 * size))
                sampler = make_sampler(dataset, rank=rank, num_replicas=2)
                sampler.set_epoch(epoch)
                assert sum(map(len, DataLoader(dataset, 32, sampler=sampler))) == 200
            shares.append(gcs.server.bytes_sent / size)
        return shares

    first, *later = downloaded(HostSampler, "host")
    assert (first, max(later) < 0.05) == (1, True), later
    assert min(downloaded(DistributedSampler, "global")) > 0.3


def test_statefuldataloader_resumes_after_any_batch(gcs):
    gcs.fill(numbered(20))
    script = """
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import RandomSampler, StatefulDistributedSampler

    dataset = OwnDataset(url, 20, options)
    ranks = {"rank": 1, "num_replicas": 2}
    inner = {
        "host": lambda: HostSampler(dataset, exchange=0.5, **ranks),
        "theirs": lambda: StatefulDistributedSampler(dataset, **ranks),
        "stateless": lambda: torch.utils.data.DistributedSampler(dataset, **ranks),
        "random": lambda: RandomSampler(range(10), generator=torch.Generator().manual_seed(0)),
    }

    def run(kind, wrap, batch_size=4, **workers):
        def make():
            sampler = inner[kind]()
            if wrap:
                sampler = prefetching(sampler, dataset.url_of, storage_options=options)
            return StatefulDataLoader(dataset, batch_size, sampler=sampler, **workers), sampler

        return check_resuming(make, 1 if kind in ("random", "theirs") else 2)

    plain = run("host", False)
    assert run("host", True) == plain
    for wrap in (False, True):
        assert run("host", wrap, None) == flat(plain)
        assert run("host", wrap, num_workers=2, persistent_workers=wrap) == plain
    for kind in ("theirs", "stateless", "random"):
        run(kind, True)
    print(json.dumps(plain))
    """
    expected = [indices(20, epoch, 2, exchange=0.5)[1] for epoch in (0, 1)]
    assert flat(run_job(script, gcs)) == flat(expected)


@pytest.fixture
def no_children(monkeypatch):
    """`prefetching` would take a child that another test has left for a loader's worker."""
    monkeypatch.setattr(multiprocessing, "active_children", list)


def own_dataset(gcs, count, size=1000):
    gcs.fill(numbered(count, size))
    return OwnDataset(gcs.url(""), count, gcs.options)


def downloads(gcs):
    return [request.name for request in gcs.server.requests if request.kind == "download"]


def test_prefetching_stays_a_bounded_way_ahead_in_the_samplers_order(gcs, no_children):
    dataset, order = own_dataset(gcs, 200), range(199, -1, -1)
    sampler = prefetching(order, dataset.url_of, storage_options=gcs.options)
    items = iter(sampler)
    assert (len(sampler), downloads(gcs)) == (200, [])
    assert dataset[next(items)] == 199
    eventually(lambda: len(downloads(gcs)) >= 9)
    assert dataset[next(items)] == 198
    eventually(lambda: len(downloads(gcs)) >= 100)
    assert min(downloads(gcs)) >= "top/0070.bin"
    assert [dataset[index] for index in items] == list(order[2:])
    assert 200 <= len(downloads(gcs)) <= 200 + warmfs.stats().hedges  # A busy machine causes some.


def test_prefetching_keeps_the_hits_of_an_epoch_larger_than_the_cache(gcs, no_children):
    warmfs.configure(max_bytes=10 * MIB)
    dataset = own_dataset(gcs, 200, 100_000)
    sampler = prefetching(HostSampler(dataset), dataset.url_of, storage_options=gcs.options)
    for epoch in range(3):
        gcs.requests()
        sampler.set_epoch(epoch)
        assert sorted(dataset[index] for index in sampler) == list(range(200))
    assert len(downloads(gcs)) < 0.65 * 200


def test_prefetching_takes_batches_slices_lists_and_nothing(gcs, no_children):
    files = gcs.fill({name: content(8 * MIB) for name in "ab"} | {"c": b"c"})
    targets = [None, [gcs.url("c"), (gcs.url("a"), 4 * MIB, 7 * MIB)], (gcs.url("b"), -MIB, None)]
    batches = BatchSampler(range(3), 2, drop_last=False)
    sampler = prefetching(batches, targets.__getitem__, storage_options=gcs.options)
    assert list(sampler) == [[0, 1], [2]]
    eventually(lambda: gcs.server.bytes_sent == 4 * MIB + 1)
    assert gcs.fs.cat_file(gcs / "a", 4 * MIB, 7 * MIB) == files["a"][4 * MIB : 7 * MIB]
    assert gcs.fs.cat_file(gcs / "b", -MIB) == files["b"][-MIB:]
    assert gcs.server.bytes_sent == 4 * MIB + 1


def test_prefetching_leaves_a_missing_file_to_its_reader(gcs, no_children):
    dataset = own_dataset(gcs, 3)
    items = iter(prefetching([0, 7, 2], dataset.url_of, storage_options=gcs.options))
    assert dataset[next(items)] == 0
    with pytest.raises(FileNotFoundError, match="0007"):
        dataset[next(items)]
    assert dataset[next(items)] == 2
    with pytest.raises(TypeError, match="not by int"):
        list(prefetching([0], lambda index: index))


@pytest.mark.parametrize(("method", "shared"), [("fork", 0), ("spawn", 0), ("fork", 1)])
def test_prefetching_serves_workers_with_or_without_the_shared_tier(gcs, tmp_path, method, shared):
    gcs.fill(numbered(32))
    barrier = overlapping(gcs.server, 8)
    script = """
    dataset = OwnDataset(url, 32, options)
    sampler = prefetching(range(32), dataset.url_of, storage_options=options)
    workers = {"num_workers": 1, "multiprocessing_context": arguments[0]}
    print(torch.cat(list(DataLoader(dataset, 8, sampler=sampler, **workers))).tolist())
    """
    environment = {"WARMFS_SHARED": shared, "WARMFS_SHARED_DIR": tmp_path / "shared"}
    assert run_job(script, gcs, method, **environment) == list(range(32))
    assert (len(downloads(gcs)), barrier.broken) == (32, False)
