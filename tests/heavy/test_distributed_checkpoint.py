"""`StorageReader` and `StorageWriter` keep to the format of torch's own."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import warmfs
from tests.heavy.ranks import Ranks
from tests.support import KIB, MIB
from warmfs.testing import Fault
from warmfs.torch import StorageReader, StorageWriter

URL = "gs://bucket/run"

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def state(seed):
    torch.manual_seed(seed)
    square = torch.randn(8, 8)
    return {
        "model": {
            "large": torch.randn(2001, 1024),
            **{f"layer{n}": torch.randn(8, 8) for n in range(40)},
            "transposed": torch.randn(8, 8).T,
            "view": square[2:4],
            "narrow": torch.randn(5, 3).bfloat16(),
        },
        "scalar": torch.tensor(seed),
        "flags": torch.randn(9) > 0,
        "empty": torch.zeros(0, 3),
        "step": seed,
        "notes": {"name": f"run {seed}"},
    }


def assert_equal(found, expected):
    assert found["notes"] == expected["notes"]
    others = [{k: v for k, v in each.items() if k != "notes"} for each in (found, expected)]
    torch.testing.assert_close(*others, rtol=0, atol=0)


def loaded(reader):
    dcp.load(found := state(99), storage_reader=reader)
    return found


@pytest.fixture
def reader(gcs_options):
    return StorageReader(URL, storage_options=gcs_options)


@pytest.fixture
def writer(gcs_options):
    return StorageWriter(URL, storage_options=gcs_options)


def test_torch_reads_what_the_writer_wrote(writer, gcs_options):
    dcp.save(state(1), storage_writer=writer)
    with warmfs.local_path(URL, storage_options=gcs_options) as path:
        assert_equal(loaded(dcp.FileSystemReader(path)), state(1))


def test_the_reader_reads_what_torch_wrote_in_few_requests(tmp_path, fs, server, reader):
    dcp.save(state(1), checkpoint_id=tmp_path / "run")
    assert_equal(loaded(StorageReader(tmp_path / "run")), state(1))
    fs.put(f"{tmp_path}/run/", "bucket/run", recursive=True)
    server.clear_log()
    assert_equal(loaded(reader), state(1))
    assert len(server.requests) < 20


@pytest.mark.parametrize("keywords", [{}, {"use_collectives": False}])
def test_a_second_save_replaces_the_first_and_its_files(server, reader, writer, keywords):
    dcp.save(state(1), storage_writer=writer, **keywords)
    assert_equal(loaded(reader), state(1))
    dcp.async_save(state(2), storage_writer=writer, **keywords).result()
    assert_equal(loaded(reader), state(2))
    assert len(server.names("bucket")) == 2


def test_a_planner_may_cache_its_plans(server, reader, writer):
    for seed in (1, 2):
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        dcp.save(state(seed), storage_writer=writer, planner=planner)
        assert_equal(loaded(reader), state(seed))
    assert len(server.names("bucket")) == 2


def test_a_save_that_an_older_one_would_hide_is_refused(reader, writer):
    dcp.save(state(1), storage_writer=writer)
    with pytest.raises((dcp.CheckpointException, FileExistsError), match="with collectives"):
        dcp.save(state(2), storage_writer=writer, use_collectives=False)
    assert_equal(loaded(reader), state(1))


def test_checkpoint_id_names_another_place(reader, writer):
    dcp.save(state(1), storage_writer=writer, checkpoint_id=f"{URL}2")
    dcp.load(found := state(9), storage_reader=reader, checkpoint_id=f"{URL}2")
    assert_equal(found, state(1))
    assert StorageReader.validate_checkpoint_id(URL)
    assert not StorageWriter.validate_checkpoint_id("nothing://bucket")


@pytest.mark.parametrize("kind", ["upload", "upload_chunk"], ids=["data", "metadata"])
def test_a_failed_save_leaves_the_old_checkpoint(server, reader, writer, kind):
    dcp.save(state(1), storage_writer=writer)
    server.inject(Fault(kind=kind, status=400))
    with pytest.raises(dcp.CheckpointException):
        dcp.save(state(2), storage_writer=writer)
    assert_equal(loaded(reader), state(1))


def test_damage_and_absence_are_named(tmp_path):
    with pytest.raises(dcp.CheckpointException, match="FileNotFoundError|metadata is None"):
        loaded(StorageReader(tmp_path))
    dcp.save(state(1), storage_writer=StorageWriter(tmp_path))
    [path] = tmp_path.glob("*.distcp")
    data = bytearray(path.read_bytes())
    data[4 * MIB] ^= 1
    path.write_bytes(data)
    with pytest.raises(dcp.CheckpointException, match="ChecksumError.*'model.large'"):
        loaded(StorageReader(tmp_path))
    path.write_bytes(data[:MIB])
    with pytest.raises(dcp.CheckpointException, match="truncated"):
        loaded(StorageReader(tmp_path))


def sharded(seed, axis):
    mesh, whole = init_device_mesh("cpu", (dist.get_world_size(),)), state(seed)
    for name, tensor in whole["model"].items():
        whole["model"][name] = distribute_tensor(tensor, mesh, [Shard(axis)], src_data_rank=None)
    return whole


def save_shards(rank, options, axis):
    dcp.save(sharded(1, axis), storage_writer=StorageWriter(URL, storage_options=options))


def load_shards(rank, options, axis):
    dcp.load(found := sharded(9, axis), storage_reader=StorageReader(URL, storage_options=options))
    found["model"] = {name: tensor.full_tensor() for name, tensor in found["model"].items()}
    assert_equal(found, state(1))


def test_resharding(tmp_path, server, gcs_options, reader, writer):
    with Ranks(2, tmp_path) as ranks:
        ranks.join().run(save_shards, gcs_options, 0)
        assert_equal(loaded(reader), state(1))
        for axis in (0, 1):
            ranks.run(load_shards, gcs_options, axis)
        dcp.save(state(1), storage_writer=writer)
        assert len(server.names("bucket")) == 2
        server.clear_log()
        ranks.run(load_shards, gcs_options, 0)
        assert server.bytes_sent < 8 * MIB + 6 * 256 * KIB  # Each rank has read only its half.
