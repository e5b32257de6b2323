"""pandas, pyarrow, polars, DuckDB, Dask and fsspec.parquet read and write through warmfs."""

# ruff: noqa: F401, F811  # Tests take the imported fixtures as arguments.

import io

import dask.dataframe as dd
import duckdb
import fsspec.parquet
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

import warmfs
from tests.heavy.consumers import bucket, cold_then_warm, downloaded, fresh_warmfs, stores

ROWS = 60_000
RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "id": np.arange(ROWS),
        "part": np.arange(ROWS) * 3 // ROWS,
        "a": RANDOM.integers(1 << 40, size=ROWS),
        "b": RANDOM.integers(1 << 40, size=ROWS),
    }
)


def assert_whole(*frames):
    for frame in frames:
        ordered = frame[FRAME.columns].astype("int64").sort_values("id", ignore_index=True)
        assert_frame_equal(ordered, FRAME)


@pytest.mark.parametrize(
    ("name", "kind", "writing", "reading"),
    [
        ("t.csv", "csv", {"index": False}, {}),
        ("t.csv.gz", "csv", {"index": False}, {}),
        ("t.csv.zip", "csv", {"index": False}, {}),
        ("t.jsonl", "json", {"orient": "records", "lines": True}, {"lines": True}),
        ("t.parquet", "parquet", {}, {}),
        ("t.feather", "feather", {}, {}),
        ("t.pickle", "pickle", {}, {}),
    ],
)
def test_pandas(bucket, tmp_path, name, kind, writing, reading):
    read = getattr(pd, f"read_{kind}")
    getattr(FRAME, f"to_{kind}")(bucket.url(name), **writing)
    (tmp_path / name).write_bytes(bucket.get(name))
    assert_whole(read(tmp_path / name, **reading))
    assert_whole(*cold_then_warm(bucket, lambda: read(bucket.url(name), **reading)))


def test_pandas_appends_and_partitions(bucket):
    FRAME[:100].to_csv(bucket.url("t.csv"), index=False)
    FRAME[100:].to_csv(bucket.url("t.csv"), index=False, header=False, mode="a")
    assert bucket.get("t.csv").decode() == FRAME.to_csv(index=False)

    FRAME.to_parquet(bucket.url("t"), partition_cols=["part"])
    assert_whole(*cold_then_warm(bucket, lambda: pd.read_parquet(bucket.url("t"))))
    with pytest.raises(FileNotFoundError):
        pd.read_parquet(bucket.url("absent.parquet"))


def test_pandas_with_plain_urls_after_register(bucket):
    warmfs.register()
    url = f"{bucket.scheme}://{bucket.top}"
    FRAME.to_csv(f"{url}/t.csv")
    # Without `storage_options`, pandas would give a Parquet URL to pyarrow's own client.
    FRAME.to_parquet(f"{url}/t.parquet", storage_options={})
    assert_whole(*cold_then_warm(bucket, lambda: pd.read_csv(f"{url}/t.csv")))
    assert_whole(
        *cold_then_warm(bucket, lambda: pd.read_parquet(f"{url}/t.parquet", storage_options={}))
    )


def test_pyarrow_datasets(bucket):
    fs, options = bucket.fs, {"format": "parquet", "partitioning": ["part"]}
    for frame in (FRAME[::2], FRAME):
        ds.write_dataset(
            pa.table(frame[FRAME.columns].reset_index(drop=True)),
            bucket / "t",
            filesystem=fs,
            partitioning_flavor="hive",
            existing_data_behavior="delete_matching",
            **options,
        )
    assert bucket.names() == [f"t/part={part}/part-0.parquet" for part in range(3)]

    def read(**choice):
        dataset = ds.dataset(bucket / "t", filesystem=fs, partitioning="hive")
        return dataset.to_table(**choice).to_pandas()

    assert_whole(*cold_then_warm(bucket, read))
    chosen = read(columns=["a"], filter=ds.field("part") == 1)
    assert chosen.a.tolist() == FRAME.a[FRAME.part == 1].tolist()


def test_pyarrow_with_a_url(bucket):
    url = f"fsspec+{bucket.url('t.parquet')}"
    pq.write_table(pa.table(FRAME), url)
    assert_whole(*cold_then_warm(bucket, lambda: pq.read_table(url).to_pandas()))


def test_polars(bucket):
    with warmfs.open(bucket.url("t/0.parquet"), "wb") as file:
        pl.from_pandas(FRAME).write_parquet(file)
    with warmfs.open(bucket.url("t.csv"), "wb") as file:
        pl.from_pandas(FRAME).write_csv(file)

    def scan():
        dataset = ds.dataset(bucket / "t", filesystem=bucket.fs)
        return pl.scan_pyarrow_dataset(dataset).filter(pl.col("id") >= 0).collect().to_pandas()

    assert_whole(*cold_then_warm(bucket, scan))
    for name, read in {"t/0.parquet": pl.read_parquet, "t.csv": pl.read_csv}.items():
        with warmfs.open(bucket.url(name)) as file:
            assert_whole(read(file).to_pandas())


def test_duckdb(bucket):
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(config=offline) as db:
        db.register_filesystem(bucket.fs)
        db.register("frame", FRAME)
        # Without the last option DuckDB lists the empty directory, which no object store has.
        options = "FORMAT parquet, PARTITION_BY (part), OVERWRITE_OR_IGNORE"
        db.sql(f"COPY frame TO '{bucket.url('t')}' ({options})")
        # The second replaces a file, which DuckDB does by renaming.
        db.sql(f"COPY (FROM frame LIMIT 5) TO '{bucket.url('t.csv')}'")
        db.sql(f"COPY frame TO '{bucket.url('t.csv')}'")
        assert bucket.names() == ["t.csv", *(f"t/part={n}/data_0.parquet" for n in range(3))]
        for source in ("t/*/*.parquet", "t.csv"):
            query = f"FROM '{bucket.url(source)}'"
            assert_whole(*cold_then_warm(bucket, lambda query=query: db.sql(query).df()))


def test_dask(bucket):
    frame = dd.from_pandas(FRAME, npartitions=3)
    for _ in range(2):
        frame.to_parquet(bucket.url("t"), overwrite=True)
    frame.to_csv(bucket.url("c/*.csv"), index=False)
    assert len(bucket.names()) == 6
    assert_whole(*cold_then_warm(bucket, lambda: dd.read_parquet(bucket.url("t")).compute()))
    pattern = bucket.url("c/*.csv")
    assert_whole(*cold_then_warm(bucket, lambda: dd.read_csv(pattern, blocksize="200kB").compute()))


def test_dask_sees_a_replaced_file(bucket):
    for frame in (FRAME[:10], FRAME[10:20]):
        frame.to_parquet(bucket.url("t.parquet"))
        assert dd.read_parquet(bucket.url("t.parquet")).id.sum().compute() == frame.id.sum()


def test_fsspec_parquet_fetches_only_the_chosen_column(bucket):
    wide = pa.table({name: np.random.default_rng(1).random(200_000) for name in "abcdef"})
    pq.write_table(wide, buffer := io.BytesIO(), use_dictionary=False)
    bucket.put("t.parquet", buffer.getvalue())

    url = bucket.url("t.parquet")
    with fsspec.parquet.open_parquet_file(url, columns=["b"], engine="pyarrow") as file:
        assert pq.read_table(file, columns=["b"]) == wide.select(["b"])
    assert downloaded(bucket) < buffer.tell() / 2
