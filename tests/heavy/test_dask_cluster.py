"""A Dask cluster of worker processes, which get the filesystem by pickle."""

# ruff: noqa: F401, F811  # Tests take the imported fixtures as arguments.

import io

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import warmfs
from tests.heavy.consumers import confined_children, downloaded, stores

pytestmark = pytest.mark.timeout(400)

FRAME = pd.DataFrame({"a": np.random.default_rng(0).integers(1 << 40, size=400_000)})


@pytest.fixture
def client(confined_children, tmp_path):
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            local_directory=tmp_path / "dask",
            memory_limit=None,
        ) as cluster,
        Client(cluster, timeout=120) as client,
    ):
        yield client


def counters(client, store):
    """Each worker's, since the last call."""
    found = client.run(warmfs.stats, reset=True).values()
    return [stats.backends[store.scheme] for stats in found if store.scheme in stats.backends]


def test_workers_share_downloads_and_report_their_counters(stores, client, tmp_path):
    shared = {"shared": True, "shared_dir": tmp_path / "shared"}
    client.run(warmfs.configure, **shared)
    warmfs.configure(**shared)  # This process reads a footer, to plan the work.
    for store in (stores("gs"), stores("s3")):
        files = {f"t/{n}.parquet": FRAME[n::4].to_parquet(index=False) for n in range(4)}
        size = sum(map(len, store.fill(files).values()))

        # The endpoint is in no environment variable, so only the pickle can tell the workers.
        frame = dd.read_parquet(store / "t", filesystem=store.fs)
        assert frame.a.sum().compute() == FRAME.a.sum()
        by_workers = sum(each.bytes_fetched for each in counters(client, store))
        by_client = warmfs.stats().backends[store.scheme].bytes_fetched
        assert by_workers > by_client
        assert by_workers + by_client == downloaded(store) == size

        tables = client.run(pd.read_parquet, store / "t", filesystem=store.fs)
        assert [table.a.sum() for table in tables.values()] == [FRAME.a.sum()] * 2
        assert [each.bytes_served >= size for each in counters(client, store)] == [True, True]
        assert downloaded(store) == size

        frame.to_parquet(store.url("out"), storage_options=store.options, write_index=False)
        written = [data for name, data in store.files().items() if name.startswith("out/")]
        assert sum(pd.read_parquet(io.BytesIO(data)).a.sum() for data in written) == FRAME.a.sum()
        assert sum(each.bytes_written for each in counters(client, store)) == sum(map(len, written))
