"""`iter_tensors` and `load_into` on NumPy arrays, and the division of a download among ranks."""

import os
import threading
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save

import warmfs
from tests.checkpoint.builders import assert_same, every_format, sharded_safetensors, weights
from tests.support import KIB, MIB, eventually
from warmfs import checkpoint
from warmfs.checkpoint._division import TRANSFER_BYTES, divide, merged
from warmfs.errors import ChecksumError, FileChangedError
from warmfs.testing import Fault

TENSORS = weights(1, 12)
BLOCK = 256 * KIB


def is_past(offset):
    return lambda request: int(request.headers["range"][6:].partition("-")[0]) >= offset


def blank():
    return {name: np.zeros_like(array) for name, array in TENSORS.items()}


@every_format
@pytest.mark.parametrize("max_bytes", [1, "3MiB", "2GiB"])
def test_every_tensor_comes_once_and_stays_valid(store, make, max_bytes):
    pairs = list(checkpoint.iter_tensors(store.put(make(TENSORS)), max_bytes=max_bytes))
    assert len(pairs) == len(TENSORS)
    assert_same(dict(pairs), TENSORS)


def test_names_and_slices_are_selected_as_for_load(bucket, server):
    url = bucket.put(sharded_safetensors(TENSORS, 3))
    found = dict(checkpoint.iter_tensors(url, {"layer3": np.s_[10:20], "layer0": ...}))
    assert_same(found, {"layer0": TENSORS["layer0"], "layer3": TENSORS["layer3"][10:20]})
    assert server.bytes_sent < MIB + 2 * BLOCK


@pytest.mark.parametrize(("max_bytes", "ahead"), [(4 * MIB, 4), (MIB // 2, 1)])
def test_the_download_runs_max_bytes_ahead_and_no_further(bucket, server, max_bytes, ahead):
    url = bucket.put({"model.safetensors": save(TENSORS)})
    for taken, _ in enumerate(checkpoint.iter_tensors(url, max_bytes=max_bytes)):
        allowed = min(taken + ahead, len(TENSORS)) * MIB
        eventually(lambda allowed=allowed: server.bytes_sent >= allowed)
        assert server.bytes_sent < allowed + BLOCK


@pytest.mark.slow
def test_the_first_tensor_does_not_wait_for_the_last_and_a_close_cancels(bucket, server):
    url = bucket.put({"model.safetensors": save(weights(1, 40))})
    release = threading.Event()
    stuck = server.inject(Fault(kind="download", when=is_past(10 * MIB), hang=release))
    tensors = checkpoint.iter_tensors(url)
    assert next(tensors)[0] == "layer0"
    eventually(lambda: stuck.fired)
    tensors.close()
    # The connections are dropped while the server still hangs.
    scheduler = warmfs.filesystem("gs")._storage.store.scheduler
    eventually(lambda: not (scheduler._waiting._busy or scheduler._ahead._busy))
    assert warmfs.stats().bytes_fetched < 12 * MIB
    release.set()


@pytest.mark.parametrize("way", ["iter", "into", "cast"])
def test_damage_in_any_batch_raises(bucket, server, way):
    url = bucket.put({"model.safetensors": save(TENSORS)})
    server.inject(Fault(kind="download", when=is_past(MIB), flip_bit=True, times=1))
    with pytest.raises(ChecksumError):
        if way == "iter":
            list(checkpoint.iter_tensors(url, max_bytes="2MiB"))
        else:
            dtype = "float64" if way == "cast" else "float32"
            checkpoint.load_into({n: a.astype(dtype) for n, a in blank().items()}, url)
    assert_same(dict(checkpoint.iter_tensors(url, max_bytes="2MiB")), TENSORS)


def test_a_save_during_the_iteration_raises(bucket):
    tensors = checkpoint.iter_tensors(bucket.put(sharded_safetensors(TENSORS, 2)), max_bytes=1)
    next(tensors)
    bucket.put(sharded_safetensors(weights(2, 12), 2))
    with pytest.raises(FileChangedError):
        list(tensors)


def test_bad_arguments_raise_at_the_call(bucket):
    url = bucket.put({"model.safetensors": save(TENSORS)})
    with pytest.raises(FileNotFoundError):
        checkpoint.iter_tensors(f"{url}/none")
    with pytest.raises(KeyError, match="nothing"):
        checkpoint.iter_tensors(url, ["nothing"])
    for size in (0, -1, "plenty"):
        with pytest.raises(ValueError, match="max_bytes"):
            checkpoint.iter_tensors(url, max_bytes=size)
    with pytest.raises(ValueError, match="device= gives torch tensors"):
        checkpoint.load(url, framework="numpy", device="cpu")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_no_hang(bucket):
    url = bucket.put({"model.safetensors": save(TENSORS)})
    tensors = checkpoint.iter_tensors(url, max_bytes="4MiB")
    found = dict([next(tensors)])
    if not (child := os.fork()):
        try:
            list(tensors)
        except RuntimeError:
            os._exit(7)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert_same(found | dict(tensors), TENSORS)


@pytest.mark.parametrize(("max_bytes", "warns"), [("8MiB", True), ("32MiB", False)])
def test_a_shared_tier_too_small_for_the_model_warns(bucket, tmp_path, max_bytes, warns):
    warmfs.configure(shared=True, shared_dir=tmp_path / "shared", max_bytes=max_bytes)
    url = bucket.put({"model.safetensors": save(TENSORS)})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(checkpoint.load(url), TENSORS)
    assert ["too small for the 12 MiB" in str(w.message) for w in caught] == [True] * warns


@every_format
def test_arrays_are_filled_in_place_whatever_their_type_and_order(store, make):
    targets = blank()
    targets["layer1"] = np.zeros((256, 1024), "float64")
    targets["layer2"] = np.zeros((1024, 256), "float32").T
    arrays = dict(targets)
    assert checkpoint.load_into(targets, store.put(make(TENSORS))) == ([], [])
    for name, array in arrays.items():
        assert targets[name] is array and np.array_equal(array, TENSORS[name])


def test_names_and_shapes_are_checked_before_anything_changes(bucket):
    url = bucket.put({"model.safetensors": save(TENSORS)})
    targets = blank() | {"extra": {"inner": [np.zeros(3)]}}
    del targets["layer5"]
    with pytest.raises(RuntimeError, match=r"(?s)Missing .*'extra.inner.0'.*Unexpected .*'layer5'"):
        checkpoint.load_into(targets, url)
    with pytest.raises(RuntimeError, match=r"size mismatch for 'layer9'.*\[256, 1024\].*\[3\]"):
        checkpoint.load_into(targets | {"layer9": np.zeros(3)}, url, strict=False)
    frozen = np.broadcast_to(np.float32(0), (256, 1024))
    with pytest.raises(ValueError, match="'layer9' is read-only"):
        checkpoint.load_into(targets | {"layer9": frozen}, url, strict=False)
    assert not targets["layer0"].any()
    report = checkpoint.load_into(targets, url, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["extra.inner.0"], ["layer5"])
    assert np.array_equal(targets["layer0"], TENSORS["layer0"])


UNIT = TRANSFER_BYTES // 3
ranges = st.tuples(st.sampled_from("ab"), st.integers(0, 30), st.integers(0, 12))


@given(st.lists(st.lists(ranges, max_size=5), min_size=1, max_size=5))
def test_a_division_downloads_each_byte_once_and_gives_each_rank_its_own(ranks):
    wanted = [merged((f, at * UNIT, (at + n) * UNIT) for f, at, n in rank) for rank in ranks]
    transfers = [transfer for transfers in divide(wanted) for transfer in transfers]
    union = merged(transfer[:3] for transfer in transfers)
    total = sum(stop - start for spans in union.values() for start, stop in spans)
    assert sum(t.stop - t.start for t in transfers) == total
    assert all(t.sender in t.ranks and 0 < t.stop - t.start <= TRANSFER_BYTES for t in transfers)
    for rank, files in enumerate(wanted):
        received = merged(t[:3] for t in transfers if rank in t.ranks)
        assert received == {file: spans for file, spans in files.items() if spans}


def test_ranks_that_want_the_same_download_equal_shares():
    transfers = [t for ts in divide([{"a": [(100, 100 + 64 * MIB)]}] * 4) for t in ts]
    shares = [sum(t.stop - t.start for t in transfers if t.sender == rank) for rank in range(4)]
    assert shares == [16 * MIB] * 4
