"""Ranks of a real gloo group divide a download, and fail together."""

import os
import socket
import subprocess

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.numpy import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import warmfs
from tests.checkpoint.builders import assert_same, every_format, sharded_safetensors
from tests.heavy.ranks import Ranks, relay
from tests.support import KIB, MIB
from warmfs import checkpoint
from warmfs.cache._policies.ranges import BULK_REQUEST
from warmfs.errors import ChecksumError, FileChangedError
from warmfs.testing import Fault

URL = "gs://bucket/run"
BLOCK = 256 * KIB


def tensors(seed=0):
    """About 50 MiB: some larger than a transfer, and many that share one."""
    random = np.random.default_rng(seed)
    shapes = [(2501, 1024), (3, 5), (4099, 1000), *[(130, 500)] * 30, (1024, 4096), (1, 7)]
    return {f"w{n:02}": random.random(shape, np.float32) for n, shape in enumerate(shapes)}


SIZE = sum(array.nbytes for array in tensors().values())


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(4, tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks.join()


@pytest.fixture
def put(server):
    def put(files):
        for name, data in files.items():
            server.put("bucket", f"run/{name}", data)

    return put


@pytest.fixture
def model(put):
    put({"model.safetensors": save(tensors())})


def load(rank, options, way="load"):
    keywords = {"group": dist.group.WORLD, "storage_options": options}
    if way == "load":
        found = checkpoint.load(URL, **keywords)
    elif way == "iter":
        found = {}
        for name, array in checkpoint.iter_tensors(URL, max_bytes=(rank + 3) * MIB, **keywords):
            found[name] = array
            dist.barrier()  # The caller's own collectives stay in step.
    else:
        dtype = "float64" if rank == 1 else "float32"
        targets = {name: np.zeros(array.shape, dtype) for name, array in tensors().items()}
        checkpoint.load_into(targets, URL, **keywords)
        found = {name: array.astype("float32") for name, array in targets.items()}
    assert_same(found, tensors())
    return warmfs.stats().bytes_fetched, warmfs.stats().hedges


@every_format
@pytest.mark.parametrize("way", ["load", "iter", "into"])
def test_the_store_sends_each_byte_once(ranks, server, gcs_options, put, make, way):
    put(files := make(tensors()))
    shares, hedges = zip(*ranks.run(load, gcs_options, way), strict=True)
    repeated = sum(hedges) * BULK_REQUEST  # A busy machine causes some hedges.
    assert server.bytes_sent <= SIZE + 4 * BLOCK * len(files) + repeated
    assert way == "iter" or max(shares) < 0.4 * SIZE + repeated


def load_own_names(rank, options, iterate):
    everything = tensors()
    indices = [
        {"w00": ..., "w02": np.s_[:3000], "w10": ...},
        {"w00": np.s_[:, :512], "w02": np.s_[2000:], "w33": ...},
        {"w02": ..., "w01": ...},
        {},
    ][rank]
    read = checkpoint.iter_tensors if iterate else checkpoint.load
    more = {"max_bytes": "20MiB"} if iterate else {}
    found = dict(read(URL, indices, group=dist.group.WORLD, storage_options=options, **more))
    assert_same(found, {name: everything[name][index] for name, index in indices.items()})


@pytest.mark.parametrize("iterate", [False, True])
def test_ranks_may_want_different_tensors_and_slices(ranks, server, gcs_options, model, iterate):
    ranks.run(load_own_names, gcs_options, iterate)
    wanted = sum(tensors()[name].nbytes for name in ("w00", "w01", "w02", "w10", "w33"))
    assert server.bytes_sent <= wanted + 4 * BLOCK


def load_in_pairs(rank, options):
    pair = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]
    assert_same(checkpoint.load(URL, group=pair, storage_options=options), tensors())


def test_a_subgroup(ranks, server, gcs_options, model):
    ranks.run(load_in_pairs, gcs_options)
    assert 2 * SIZE <= server.bytes_sent <= 2 * SIZE + 4 * BLOCK


def load_shards(rank, options, shape, placements, together):
    mesh, expected = init_device_mesh("cpu", shape), tensors()
    targets = {
        name: distribute_tensor(torch.zeros(array.shape), mesh, placements, src_data_rank=None)
        for name, array in expected.items()
    }
    group = dist.group.WORLD if together else None
    tied = {"tied": targets["w01"].detach()}  # Some ranks have no row of it.
    checkpoint.load_into(targets | tied, URL, group=group, storage_options=options)
    assert_same({name: target.full_tensor().numpy() for name, target in targets.items()}, expected)


@pytest.mark.parametrize(
    ("shape", "placements", "together"),
    [
        ((4,), [Shard(0)], False),
        ((4,), [Shard(1)], True),
        ((2, 2), [Replicate(), Shard(0)], True),
        ((2, 2), [Shard(0), Shard(1)], True),
    ],
)
def test_a_dtensor_reads_its_own_shard(
    ranks, server, gcs_options, model, shape, placements, together
):
    ranks.run(load_shards, gcs_options, shape, placements, together)
    assert server.bytes_sent <= SIZE + 4 * BLOCK


def load_as(rank, options):
    return load(rank, options | {"token": f"rank{rank}"})


def test_each_rank_proves_its_own_right_to_read(ranks, server, gcs_options, model):
    for rank in range(4):
        server.grant(f"rank{rank}", "bucket", "list", *["get"] * (rank != 2))
    errors = ranks.attempt(load_as, gcs_options)
    assert all(isinstance(error, PermissionError) for error in errors)
    assert "on rank 2" in errors[0].__notes__[0]
    assert server.bytes_sent <= 4 * BLOCK


@pytest.mark.parametrize("way", ["load", "iter", "into"])
@pytest.mark.parametrize(
    ("effect", "kind"), [({"status": 403}, PermissionError), ({"flip_bit": True}, ChecksumError)]
)
def test_one_bad_request_raises_on_all(ranks, server, gcs_options, model, way, effect, kind):
    def is_late(request):
        return int(request.headers["range"][6:].partition("-")[0]) > 30 * MIB

    server.inject(Fault(kind="download", when=is_late, times=1, **effect))
    assert [type(error) for error in ranks.attempt(load, gcs_options, way)] == [kind] * 4
    ranks.run(load, gcs_options, way)  # The group is still in step.


def load_after_a_save(rank, options):
    def is_wanted(name):
        if name == "w00":  # The checkpoint is open now.
            if rank == 0:
                checkpoint.save(tensors(1), URL, storage_options=options)
            if rank < 3:
                dist.barrier()
        return True

    if rank == 3:
        dist.barrier()
    checkpoint.load(URL, is_wanted, group=dist.group.WORLD, storage_options=options)


def test_ranks_that_opened_different_saves_all_raise(ranks, gcs_options, model):
    errors = ranks.attempt(load_after_a_save, gcs_options)
    assert [type(error) for error in errors] == [FileChangedError] * 4


def go_wrong_on_one_rank(rank, options, mistake):
    keywords, is_wrong = {"group": dist.group.WORLD, "storage_options": options}, rank == 1
    if mistake == "name":
        checkpoint.load(URL, ["nothing" if is_wrong else "w00"], **keywords)
    elif mistake == "url":
        checkpoint.load(f"{URL}/other" if is_wrong else URL, **keywords)
    elif mistake == "shape":
        target = np.zeros((3, 5 + is_wrong), "float32")
        try:
            checkpoint.load_into({"w01": target}, URL, strict=False, **keywords)
        finally:
            assert not target.any()
    else:
        iterator = checkpoint.iter_tensors(URL, max_bytes=MIB, **keywords)
        for _ in range(mistake if is_wrong else 100):
            next(iterator)
        iterator.close()
        raise RuntimeError("it closed its iterator")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("name", "no tensor 'nothing'"),
        ("url", "but rank 1 opened 'bucket/run/other/model.safetensors'"),
        ("shape", "size mismatch"),
        (0, "it closed its iterator"),
        (5, "it closed its iterator"),
    ],
)
def test_a_mistake_on_one_rank_raises_on_all(ranks, gcs_options, model, put, mistake, message):
    put({"other/model.safetensors": save({"w": np.ones(1)})})
    for error in ranks.attempt(go_wrong_on_one_rank, gcs_options, mistake):
        assert message in str(error)
    ranks.run(load, gcs_options)


def test_what_is_not_a_group_is_refused():
    with pytest.raises(TypeError, match="group must be a process group"):
        checkpoint.load(URL, group=True)


def die_in_the_middle(rank, options):
    keywords = {"group": dist.group.WORLD, "storage_options": options}
    for name, _ in checkpoint.iter_tensors(URL, max_bytes=MIB, **keywords):
        if rank and name == "w05":
            os._exit(1)


def test_a_rank_that_dies_raises_on_the_other(tmp_path, gcs_options, model):
    with Ranks(2, tmp_path) as pair:
        error, nothing = pair.join().attempt(die_in_the_middle, gcs_options)
    assert isinstance(error, RuntimeError) and nothing is None


def connect(family, address):
    sock = socket.socket(family)
    sock.connect(address)
    return sock


def set_up_machine(rank, port, store):
    """Its only link leads to the other rank. The store comes in through a Unix socket."""
    os.environ["GLOO_SOCKET_IFNAME"] = link = f"link{rank}"
    for command in (
        f"addr add 10.9.9.{rank + 1}/24 dev {link}",
        f"link set {link} up",
        "link set lo up",
    ):
        subprocess.run(["ip", *command.split()], check=True)
    relay(socket.create_server(("127.0.0.1", port)), lambda: connect(socket.AF_UNIX, store))


def pid_of(rank):
    return os.getpid()


def bytes_received(rank):
    with open("/proc/self/net/dev") as table:
        return next(int(line.split()[1]) for line in table if f"link{rank}" in line)


def test_across_network_namespaces(tmp_path, server, gcs_options, put):
    probe = "unshare --net ip link add link0 type veth peer name link1"
    if subprocess.run(probe, shell=True, capture_output=True).returncode:
        pytest.skip("it takes root and iproute2")
    put(sharded_safetensors(tensors(), 2))
    port, store = int(server.url.rpartition(":")[2]), str(tmp_path / "store")
    listener = socket.create_server(store, family=socket.AF_UNIX)
    with listener, Ranks(2, tmp_path, ["unshare", "--net"]) as machines:
        relay(listener, lambda: connect(socket.AF_INET, ("127.0.0.1", port)))
        first, second = machines.run(pid_of)
        cable = f"ip link add link0 netns {first} type veth peer name link1 netns {second}"
        subprocess.run(cable.split(), check=True)
        machines.run(set_up_machine, port, store)
        machines.join().run(load, gcs_options)
        assert min(machines.run(bytes_received)) > 0.4 * SIZE
    assert server.bytes_sent <= SIZE + 6 * BLOCK
