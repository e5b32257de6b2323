"""Parquet readers get about the bytes that they need, and later row groups before they ask."""

import io
import random
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import warmfs
from tests.support import KIB, MIB, eventually
from warmfs._core.read.parquet.footer import Footer
from warmfs._core.runtime import runtime

ROWS = 160_000
RANDOM = np.random.default_rng(0)
TABLE = pa.table({f"c{n}": RANDOM.random(ROWS) for n in range(12)})
COLUMNS = ["c2", "c8"]
PATH = "bucket/t.parquet"


def written(table, rows, **options):
    pq.write_table(table, out := io.BytesIO(), rows, **options)
    return out.getvalue()


@cache
def table_file(rows, dictionary=True):
    return written(TABLE, rows, use_dictionary=dictionary)


@pytest.fixture(params=[False, True], ids=["plain", "dictionary"])
def data(request, server):
    server.put("bucket", "t.parquet", data := table_file(8000, request.param))
    return data


def chunks(data):
    """By row group and column."""
    metadata, found = pq.read_metadata(io.BytesIO(data)), []
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        columns = [group.column(index) for index in range(group.num_columns)]
        starts = [each.dictionary_page_offset or each.data_page_offset for each in columns]
        found.append(
            [
                (at, at + each.total_compressed_size)
                for at, each in zip(starts, columns, strict=True)
            ]
        )
    return found


def footer_of(data):
    return data[-8 - int.from_bytes(data[-8:-4], "little") : -8]


def needed(data, columns, groups=slice(None)):
    indexes = [TABLE.column_names.index(name) for name in columns]
    return sum(group[n][1] - group[n][0] for group in chunks(data)[groups] for n in indexes)


def settle():
    eventually(lambda: not runtime.caches.blocks.table.loading.blocks)


def read(parquet, group):
    found = parquet.read_row_group(group, COLUMNS, use_threads=False)
    assert found == TABLE.select(COLUMNS).slice(group * 8000, 8000)


def with_pyarrow(fs, options, columns):
    return pq.read_table(PATH, columns=columns, filesystem=fs)


def with_duckdb(fs, options, columns):
    import duckdb

    config = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(config=config) as database:
        database.register_filesystem(fs)
        return pa.table(database.sql(f"select {','.join(columns)} from 'warmgs://{PATH}'"))


def with_dask(fs, options, columns):
    import dask.dataframe

    frame = dask.dataframe.read_parquet(f"warmgs://{PATH}", columns, storage_options=options)
    return pa.Table.from_pandas(frame.compute(), preserve_index=False)


@pytest.mark.parametrize("rows", [1000, 8192, 50_000, ROWS])
@pytest.mark.parametrize("reader", [with_pyarrow, with_duckdb, with_dask])
def test_one_column_moves_little_more_than_its_bytes(server, fs, gcs_options, reader, rows):
    server.put("bucket", "t.parquet", data := table_file(rows))
    assert reader(fs, gcs_options, ["c5"])["c5"] == TABLE["c5"]
    assert server.bytes_sent <= 1.3 * (needed(data, ["c5"]) + len(footer_of(data)))
    server.clear_log()
    assert reader(fs, gcs_options, ["c5"])["c5"] == TABLE["c5"]
    assert server.bytes_sent == 0
    runtime.caches.blocks.table.audit()


@pytest.mark.parametrize("name", ["t.parquet", "part-00000"])
@pytest.mark.parametrize("pre_buffer", [False, True])
def test_half_of_the_columns_are_no_stream(server, fs, name, pre_buffer):
    server.put("bucket", name, data := table_file(8192))
    columns = ["c0", "c1", "c2", "c3", "c7", "c9"]
    parquet = pq.ParquetFile(fs.open(f"bucket/{name}"), pre_buffer=pre_buffer)
    assert parquet.read(columns) == TABLE.select(columns)
    assert server.bytes_sent <= 1.3 * needed(data, columns)


def test_all_columns_read_one_by_one_share_requests(server, fs):
    server.put("bucket", "t.parquet", data := table_file(2000))
    parquet = pq.ParquetFile(fs.open(PATH), pre_buffer=False)
    groups = [parquet.read_row_group(group, use_threads=False) for group in range(80)]
    assert pa.concat_tables(groups) == TABLE
    assert len(server.requests) < 80 * 12 / 6
    assert server.bytes_sent <= 1.1 * len(data)


def test_after_two_row_groups_the_same_columns_of_the_next_arrive_unasked(server, fs, data):
    with fs.open(PATH) as file:
        parquet = pq.ParquetFile(file, pre_buffer=False)
        read(parquet, 0)
        read(parquet, 1)
        settle()
        warmfs.stats(reset=True)
        for group in range(2, 20):
            read(parquet, group)
            settle()
    assert warmfs.stats().waits == 0


def test_row_groups_that_threads_read_out_of_order_are_followed(server, fs, data):
    with fs.open(PATH) as file:
        parquet = pq.ParquetFile(file, pre_buffer=False)
        for group in (0, 4, 1):
            read(parquet, group)
        settle()
        warmfs.stats(reset=True)
        for group in (5, 6, 7, 8, 9, 3, 10, 11, 12, 13, 14, 15, 2, 17, 16, 19, 18):
            read(parquet, group)
            settle()
    assert warmfs.stats().waits == 0


def test_a_filters_row_groups_out_of_order_bring_no_others(server, fs, data):
    parquet = pq.ParquetFile(fs.open(PATH), pre_buffer=False)
    server.clear_log()
    for group in (0, 6, 3, 12, 9, 18, 15):
        read(parquet, group)
    settle()
    assert server.bytes_sent <= 1.35 * needed(data, COLUMNS, slice(0, 20, 3))


@pytest.mark.parametrize("groups", [slice(5, 6), slice(5, 13), slice(0, 20, 2), slice(1, 20, 3)])
def test_a_share_of_the_row_groups_brings_few_others(server, fs, data, groups):
    parquet = pq.ParquetFile(fs.open(PATH), pre_buffer=False)
    server.clear_log()
    for group in range(20)[groups]:
        read(parquet, group)
    settle()
    assert server.bytes_sent <= 1.35 * needed(data, COLUMNS, groups)


def test_ranges_that_are_named_together_are_fetched_exactly(server, fs, data):
    starts, stops = zip(*(group[5] for group in chunks(data)), strict=True)
    found = fs.cat_ranges([PATH] * 20, starts, stops)
    assert found == [data[start:stop] for start, stop in zip(starts, stops, strict=True)]
    assert server.bytes_sent <= 1.2 * needed(data, ["c5"])


def test_a_copy_of_a_parquet_file_is_a_stream(server, fs, data):
    with fs.open(PATH) as file:
        pq.read_metadata(file)
        file.seek(0)
        assert b"".join(iter(lambda: file.read(64 * KIB), b"")) == data
    assert len(server.requests) < 25


def test_any_reads_of_a_parquet_file_give_its_bytes(fs, data):
    rng = random.Random(0)
    with fs.open(PATH) as file:
        pq.read_metadata(file)
        for _ in range(300):
            start = file.seek(rng.choice([file.tell(), rng.randrange(len(data))]))
            size = rng.randrange(rng.choice([100, 20 * KIB, 300 * KIB, 2 * MIB]))
            assert file.read(size) == data[start : start + size]
    runtime.caches.blocks.table.audit()


def test_a_handle_never_mixes_versions(server, fs, data):
    parquet = pq.ParquetFile(fs.open(PATH), pre_buffer=False)
    read(parquet, 3)
    server.put("bucket", "t.parquet", bytes(len(data)))
    read(parquet, 3)
    with pytest.raises(warmfs.FileChangedError):
        read(parquet, 9)


def test_a_footer_that_cannot_be_parsed_costs_nothing(server, fs, data):
    length = len(footer_of(data))
    damaged = data[: -8 - length] + b"\xff" * length + data[-8:]
    server.put("bucket", "t.parquet", damaged)
    with fs.open(PATH) as file:
        file.seek(-8, 2)
        assert file.read() == data[-8:]
        server.clear_log()
        for place in (MIB, 3 * MIB, 5 * MIB, 7 * MIB):
            file.seek(place)
            assert file.read(64 * KIB) == damaged[place : place + 64 * KIB]
    assert server.bytes_sent == 4 * 64 * KIB


def test_the_footer_is_read_as_pyarrow_reads_it():
    count = range(5000)
    columns = {f"flag{n}": [each % 3 == 0 for each in count] for n in range(20)}
    columns["text"] = [None if each % 7 else "x" * (each % 50) for each in count]
    columns["nested"] = [{"a": [each] * (each % 3), "b": each / 3} for each in count]
    sorting = [pq.SortingColumn(0, descending=True)]
    data = written(pa.table(columns), 300, write_page_index=True, sorting_columns=sorting)
    footer = Footer(footer_of(data))
    assert [footer.chunks(group) for group in range(footer.count)] == chunks(data)


def test_a_damaged_footer_raises_only_what_is_expected():
    good, rng, refused = footer_of(table_file(50_000)), random.Random(0), 0
    for _ in range(500):
        damaged = bytearray(good[: rng.choice([len(good), rng.randrange(1, len(good))])])
        for _ in range(3):
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            Footer(bytes(damaged)).group_at(1 << 60, 10_000)
        except (ValueError, IndexError, RecursionError):
            refused += 1
    assert refused > 100
