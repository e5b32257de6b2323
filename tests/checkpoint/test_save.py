"""`save` writes what safetensors reads, and replaces a checkpoint whole or not at all."""

import json
import re
import threading

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import warmfs
from tests.checkpoint.builders import assert_same, sharded_safetensors, weights
from tests.s3_server import S3Server
from tests.support import eventually, finish, run_script, start_script
from warmfs import checkpoint
from warmfs.errors import FileChangedError
from warmfs.testing import Fault

OLD, NEW = weights(1, 3, (16, 16)), weights(2, 3, (16, 16))
SIZES = {"single": "5GB", "sharded": 1024}
INDEX = "model.safetensors.index.json"
both = pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)


def stored(server):
    """The folder's names, without the random part of a shard's."""
    return [re.sub("-[0-9a-f]{12}-", "-", name[4:]) for name in server.names("bucket")]


def files_of(size):
    shards = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    return ["model.safetensors"] if size == "5GB" else [*shards, INDEX]


@pytest.mark.slow
def test_safetensors_reads_every_type_and_layout(tmp_path):
    grid = np.arange(24).reshape(2, 3, 4)
    kinds = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64"
    tensors = {kind: grid.astype(kind) for kind in kinds.split()} | {
        "odd": np.ones(3, "uint8"),
        "scalar": np.array(1.5),
        "numpy scalar": np.float32(2),
        "empty": np.zeros((0, 3), "float32"),
        "transposed": grid.T,
        "big-endian": grid.astype(">f4"),
        '名前 "\n': grid[:, ::2],
        "large rows": np.broadcast_to(np.arange(1 << 22, dtype="float64"), (2, 1 << 22)),
    }
    checkpoint.save(tensors, tmp_path / "new" / "w.safetensors", metadata={"step": "7"})
    path = tmp_path / "new" / "w.safetensors"
    native = {n: np.array(a, a.dtype.newbyteorder("=")) for n, a in tensors.items()}
    assert_same(load_file(path), native)
    assert safe_open(path, "numpy").metadata() == {"step": "7"}
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for name, field in json.loads(data[8:start]).items():
        assert (
            name not in tensors or (start + field["data_offsets"][0]) % tensors[name].itemsize == 0
        )


def test_narrow_floats_and_unread_tensors_are_saved(bucket):
    tensors = {n: np.arange(6).astype(getattr(ml_dtypes, n)) for n in ("bfloat16", "float8_e5m2")}
    checkpoint.save(tensors, bucket.url)
    checkpoint.save(checkpoint.open(bucket.url), f"{bucket.url}/copy")
    assert_same(checkpoint.load(f"{bucket.url}/copy"), tensors)


def test_shards_stay_within_their_size_and_the_index_names_them(tmp_path):
    tensors = OLD | {"large": np.ones(2000, "float32"), "last": np.ones(1, "int8")}
    checkpoint.save(tensors, tmp_path, max_shard_size="2KiB", metadata={"step": "7"})
    index = json.loads((tmp_path / INDEX).read_text())
    assert index["metadata"] == {"total_size": sum(array.nbytes for array in tensors.values())}
    shards = [load_file(tmp_path / name) for name in sorted(set(index["weight_map"].values()))]
    assert list(map(sorted, shards)) == [["layer0", "layer1"], ["layer2"], ["large"], ["last"]]
    assert_same(checkpoint.load(tmp_path), tensors)
    assert checkpoint.open(tmp_path).metadata["step"] == "7"


def test_a_file_that_had_to_be_sharded_loads_by_its_name(store):
    url = f"{store.url}/best.safetensors"
    checkpoint.save(OLD, url)
    checkpoint.save(NEW, url, max_shard_size=1024)
    assert_same(checkpoint.load(url), NEW)


@pytest.mark.slow
def test_on_s3():
    with S3Server() as s3:
        s3.client.create_bucket(Bucket="models")
        for tensors, size in ((OLD, 1024), (NEW, 1024), (OLD, "5GB"), (NEW, 1024)):
            options = {"storage_options": s3.options}
            checkpoint.save(tensors, "s3://models/run", max_shard_size=size, **options)
            assert_same(checkpoint.load("s3://models/run", **options), tensors)
            assert s3.client.list_objects_v2(Bucket="models")["KeyCount"] == len(files_of(size))


@pytest.mark.parametrize("before", SIZES.values(), ids=SIZES)
@both
def test_a_reader_finds_one_whole_checkpoint_before_every_request(bucket, server, before, size):
    """What a reader finds at a moment is what a kill at that moment would leave."""
    checkpoint.save(OLD, bucket.url, max_shard_size=before)
    moments = []

    def look(_):
        moments.append({n: server.get("bucket", n) for n in server.names("bucket")})

    server.inject(Fault(before=look))
    checkpoint.save(NEW, bucket.url, max_shard_size=size)
    server.clear_faults()
    look(None)
    assert stored(server) == files_of(size)
    found = []
    for number, files in enumerate(moments):
        url = bucket.put({f"{number}/{name}": data for name, data in files.items()})
        loaded = checkpoint.load(f"{url}/{number}/run")
        found.append(np.array_equal(loaded["layer0"], NEW["layer0"]))
        assert_same(loaded, NEW if found[-1] else OLD)
    assert found == sorted(found) and found[-1] and not found[0]


@pytest.mark.parametrize("before", SIZES.values(), ids=SIZES)
@both
def test_a_save_that_fails_at_any_request_leaves_one_whole_checkpoint(bucket, server, before, size):
    checkpoint.save(OLD, bucket.url, max_shard_size=before)
    server.clear_log()
    checkpoint.save(NEW, bucket.url, max_shard_size=size)
    failures = 0
    for turn in range(len(server.requests)):
        url = f"{bucket.url}/{turn}"
        checkpoint.save(OLD, url, max_shard_size=before)
        server.inject(Fault(skip=turn, times=1, status=400))
        try:
            checkpoint.save(NEW, url, max_shard_size=size)
            expected = NEW
        except OSError:
            expected, failures = OLD, failures + 1
        server.clear_faults()
        assert_same(checkpoint.load(url), expected)
    assert failures


def test_a_failed_save_removes_its_shards(bucket, server):
    checkpoint.save(OLD, bucket.url, max_shard_size=1024)
    names = server.names("bucket")
    server.inject(Fault(kind="upload", skip=2, status=400))
    with pytest.raises(OSError):
        checkpoint.save(NEW, bucket.url, max_shard_size=1024)
    assert server.names("bucket") == names


def test_a_lost_reply_to_the_index_is_not_taken_for_another_save(bucket, server):
    checkpoint.save(OLD, bucket.url, max_shard_size=1024)
    lost = server.inject(Fault(kind="upload_chunk", lose_reply=True, times=1))
    checkpoint.save(NEW, bucket.url, max_shard_size=1024)
    assert lost.fired and stored(server) == files_of(1024)
    assert_same(checkpoint.load(bucket.url), NEW)


SAVE = """
    from tests.checkpoint.builders import weights
    from warmfs import checkpoint
    checkpoint.{}(weights(3, 3, (16, 16)), "gs://bucket/run", max_shard_size=1024)
"""


@pytest.mark.slow
def test_the_next_save_removes_what_a_killed_one_left_and_nothing_else(bucket, server):
    others = {"model.fp16-00001-of-00002.safetensors": b"", "model-card.md": b""}
    bucket.put(sharded_safetensors(OLD, 2) | others)
    stuck = server.inject(Fault(kind="upload", skip=2, times=1, hang=threading.Event(), status=500))
    with start_script(SAVE.format("save")) as saver:
        eventually(lambda: stuck.fired, 60)
        saver.kill()
    assert len(stored(server)) == 7
    assert_same(checkpoint.load(bucket.url), OLD)
    checkpoint.save(NEW, bucket.url, max_shard_size=1024)
    assert sorted(stored(server)) == sorted([*files_of(1024), *others])


@pytest.mark.slow
def test_of_two_saves_at_once_the_slower_fails_and_the_other_is_whole(bucket, server):
    checkpoint.save(OLD, bucket.url, max_shard_size=1024)
    release = threading.Event()
    stuck = server.inject(Fault(kind="upload", skip=2, times=1, hang=release))
    slower = start_script(SAVE.format("save"))
    eventually(lambda: stuck.fired, 60)
    checkpoint.save(NEW, bucket.url, max_shard_size=1024)
    release.set()
    with pytest.raises(AssertionError, match="FileChangedError: another save"):
        finish(slower)
    assert stored(server) == files_of(1024)
    assert_same(checkpoint.load(bucket.url), NEW)


def test_one_file_that_is_saved_just_before_shards_take_over_leaves_a_checkpoint(bucket, server):
    checkpoint.save(OLD, bucket.url)
    server.inject(Fault(kind="delete", times=1, before=lambda _: checkpoint.save(OLD, bucket.url)))
    checkpoint.save(NEW, bucket.url, max_shard_size=1024)
    assert_same(checkpoint.load(bucket.url), NEW)


def test_the_right_to_create_is_enough_for_one_file(bucket, server):
    server.grant("dropbox", "bucket", "create")
    checkpoint.save(NEW, bucket.url, storage_options={"token": "dropbox"})
    assert stored(server) == ["model.safetensors"]


@pytest.mark.parametrize(
    ("tensors", "keywords", "message"),
    [
        ([np.ones(1)], {}, "expected a mapping"),
        ({"epoch": 3}, {}, "'epoch' is a int"),
        ({"model": OLD}, {}, "'model' is a dict"),
        ({1: np.ones(1)}, {}, "must be a string"),
        ({"__metadata__": np.ones(1)}, {}, "reserves"),
        ({"w": np.ones(1, "complex128")}, {}, "complex128, which safetensors cannot hold"),
        ({"w": np.array(["text"])}, {}, "cannot hold"),
        (NEW, {"metadata": {"step": 7}}, "strings to strings"),
        (NEW, {"max_shard_size": "large"}, "max_shard_size='large'"),
        (NEW, {"url": "gs://bucket/model.pt"}, "would mislead"),
        (NEW, {"url": "gs://model.safetensors"}, "names a bucket"),
    ],
)
@pytest.mark.parametrize("save", [checkpoint.save, checkpoint.save_async])
def test_bad_input_is_refused_before_any_request(bucket, server, save, tensors, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        save(tensors, **{"url": bucket.url} | keywords)
    assert not server.requests


@both
def test_an_async_save_keeps_its_snapshot_and_its_turn(bucket, server, size):
    release = threading.Event()
    stuck = server.inject(Fault(kind="upload", times=1, hang=release))
    tensors = {name: array.copy() for name, array in OLD.items()}
    first = checkpoint.save_async(tensors, bucket.url, max_shard_size=size)
    for name in tensors:
        tensors[name][...] = NEW[name]
    eventually(lambda: stuck.fired)
    second = checkpoint.save_async(tensors, f"warm{bucket.url}/", max_shard_size=size)
    elsewhere = checkpoint.save_async(tensors, "gs://bucket/other")
    tensors["layer0"][...] = 0
    assert elsewhere.result() is None and not (first.done() or second.done())
    release.set()
    assert (first.result(), second.result()) == (None, None)
    assert_same(checkpoint.load(bucket.url), NEW)


def test_a_plain_save_waits_for_an_earlier_async_one(bucket, server):
    server.inject(Fault(kind="upload", times=1, hang=0.3))
    earlier = checkpoint.save_async(OLD, bucket.url)
    checkpoint.save(NEW, bucket.url)
    earlier.result()
    assert_same(checkpoint.load(bucket.url), NEW)


def test_a_save_from_inside_another_call_does_not_wait_and_still_wins(bucket, server):
    release = threading.Event()
    stuck = server.inject(Fault(kind="upload", times=1, hang=release))
    earlier = checkpoint.save_async(OLD, bucket.url, max_shard_size=1024)
    eventually(lambda: stuck.fired)
    warmfs._util.reentry.entry_point(checkpoint.save)(NEW, bucket.url)
    release.set()
    assert isinstance(earlier.exception(), FileChangedError)
    assert stored(server) == ["model.safetensors"]
    assert_same(checkpoint.load(bucket.url), NEW)


def test_a_failed_async_save_is_in_its_future_and_in_the_log(bucket, server, caplog):
    server.inject(Fault(kind="upload", status=400))
    assert isinstance(checkpoint.save_async(NEW, bucket.url).exception(), OSError)
    assert "the save to 'gs://bucket/run' failed" in caplog.text


@pytest.mark.slow
def test_the_program_waits_for_an_async_save_before_it_exits(bucket, server):
    server.inject(Fault(kind="upload", times=1, hang=0.5))
    run_script(SAVE.format("save_async"))
    assert_same(checkpoint.load(bucket.url), weights(3, 3, (16, 16)))
