"""zarr, xarray and h5py read and write through warmfs."""

# ruff: noqa: F401, F811  # Tests take the imported fixtures as arguments.

import threading

import fsspec
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.storage import FsspecStore

import warmfs
from tests.heavy.consumers import bucket, cold_then_warm, downloaded, fresh_warmfs, stores
from tests.support import eventually
from warmfs.testing import Fault

VALUES = np.random.default_rng(0).random((400, 500))
DATASET = xr.Dataset({"v": (("x", "y"), VALUES)}, {"x": np.arange(400)}, {"title": "noise"})

on_gcs = pytest.mark.parametrize("bucket", ["gs"], indirect=True)


@pytest.mark.parametrize("shards", [None, (200, 500)])
def test_zarr(bucket, shards):
    url = bucket.url("a.zarr")
    for values in (VALUES + 1, VALUES):
        array = zarr.create_array(
            url, shape=(600, 500), chunks=(100, 250), shards=shards, dtype="f8", overwrite=True
        )
        array[:400] = values
    for found in cold_then_warm(bucket, lambda: zarr.open_array(url, mode="r")[:]):
        assert np.array_equal(found[:400], VALUES)
        assert not found[400:].any()  # Chunks that were never written hold the fill value.

    warmfs.clear_cache()
    assert np.array_equal(zarr.open_array(url, mode="r")[150:160, 7:9], VALUES[150:160, 7:9])


@pytest.mark.filterwarnings("error")
def test_zarr_groups_in_a_store_made_from_a_filesystem(bucket):
    fs = warmfs.filesystem(bucket.scheme, asynchronous=True, **bucket.options)
    root = zarr.open_group(FsspecStore(fs, path=bucket / "g"), mode="w")
    root.create_array("one/a", data=VALUES[:2])
    root.create_array("two/b", data=VALUES[:3])
    del root["one"]
    assert not [name for name in bucket.names() if "one" in name]

    root = zarr.open_group(bucket.fs.get_mapper(bucket / "g"), mode="r")
    assert sorted(name for name, _ in root.members(max_depth=None)) == ["two", "two/b"]
    assert np.array_equal(root["two/b"][:], VALUES[:3])


def test_zarr_does_not_take_a_refused_chunk_for_an_empty_one(bucket):
    zarr.create_array(bucket.url("a"), data=VALUES, chunks=(200, 500))
    warmfs.clear_cache()
    bucket.refuse(lambda method, name: name.endswith("c/1/0"))
    with pytest.raises(PermissionError):
        zarr.open_array(bucket.url("a"), mode="r")[:]


@on_gcs
def test_zarr_has_as_many_chunks_in_flight_as_it_asks_for(bucket):
    array = zarr.create_array(bucket.url("a"), data=VALUES[:64], chunks=(1, 500))
    warmfs.clear_cache()
    bucket.requests()
    bucket.server.inject(Fault(kind="download", hang=(release := threading.Event())))
    found = []
    with zarr.config.set({"async.concurrency": 64}):
        (reader := threading.Thread(target=lambda: found.append(array[:]))).start()
        try:
            eventually(lambda: len({request.name for request in bucket.server.requests}) == 64)
        finally:
            release.set()
            reader.join()
    assert np.array_equal(found[0], VALUES[:64])


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_xarray_with_zarr(bucket):
    url = bucket.url("d.zarr")
    DATASET.isel(x=slice(200)).chunk(x=100).to_zarr(url)
    DATASET.isel(x=slice(200, None)).chunk(x=100).to_zarr(url, append_dim="x")
    for found in cold_then_warm(bucket, lambda: xr.open_zarr(url).load()):
        xr.testing.assert_identical(found, DATASET)


def test_xarray_with_netcdf(bucket, tmp_path):
    DATASET.to_netcdf(tmp_path / "d.nc", engine="h5netcdf")
    bucket.fs.put_file(tmp_path / "d.nc", bucket / "d.nc")
    url = bucket.url("d.nc")
    for found in cold_then_warm(bucket, lambda: xr.load_dataset(url, engine="h5netcdf")):
        xr.testing.assert_identical(found, DATASET)


def test_h5py(bucket):
    url = bucket.url("a.h5")
    # HDF5 seeks as it writes, so the file is built on the local disk.
    with fsspec.open(f"simplecache::{url}", "wb") as file, h5py.File(file, "w") as h5:
        for index in range(4):
            h5.create_dataset(f"g/{index}", data=VALUES + index, chunks=(50, 500))

    def read():
        with warmfs.open(url) as file, h5py.File(file) as h5:
            return h5["g/2"][100:120]

    for found in cold_then_warm(bucket, read):
        assert np.array_equal(found, VALUES[100:120] + 2)
