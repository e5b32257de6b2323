"""Reading the same columns from one row group after another, as pyarrow does it."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import warmfs
from tests.support import KIB, eventually

BLOCK, GROUPS, ROWS = 16 * KIB, 20, 8000
RANDOM = np.random.default_rng(0)
TABLE = pa.table({f"c{n}": RANDOM.random(GROUPS * ROWS) for n in range(12)})
COLUMNS = ["c2", "c8"]


@pytest.fixture(params=[False, True], ids=["plain", "dictionary"])
def data(request, server):
    warmfs.configure(block_size=BLOCK)
    pq.write_table(TABLE, out := io.BytesIO(), ROWS, use_dictionary=request.param)
    server.put("bucket", "t.parquet", out.getvalue())
    return out.getvalue()


def blocks(start, stop):
    return list(range(start // BLOCK, -(-stop // BLOCK)))


def needed(data, groups):
    """The blocks that hold the chosen columns of these row groups."""
    metadata, found = pq.read_metadata(io.BytesIO(data)), set()
    for group in groups:
        for name in COLUMNS:
            chunk = metadata.row_group(group).column(TABLE.column_names.index(name))
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            found.update(blocks(start, start + chunk.total_compressed_size))
    return found


def fetched(server):
    return [block for request in server.requests if request.span for block in blocks(*request.span)]


def read(parquet, group):
    found = parquet.read_row_group(group, COLUMNS, use_threads=False)
    assert found == TABLE.select(COLUMNS).slice(group * ROWS, ROWS)


def test_after_two_row_groups_the_same_columns_of_the_rest_arrive_unasked(server, fs, data):
    with fs.open("bucket/t.parquet") as file:
        parquet = pq.ParquetFile(file, pre_buffer=False)
        opening = set(fetched(server))
        server.clear_log()
        read(parquet, 0)
        read(parquet, 1)
        wanted = needed(data, range(GROUPS)) - opening
        eventually(lambda: set(fetched(server)) >= wanted)
        for group in range(2, GROUPS):
            read(parquet, group)

    assert sorted(fetched(server)) == sorted(wanted)
    assert len(server.requests) == GROUPS * len(COLUMNS)
    assert server.bytes_sent < len(data) / 4


def test_one_row_group_is_no_pattern(server, fs, data):
    with fs.open("bucket/t.parquet") as file:
        parquet = pq.ParquetFile(file, pre_buffer=False)
        server.clear_log()
        read(parquet, 5)
        assert warmfs.stats().read_ahead_bytes == 0
    assert sorted(fetched(server)) == sorted(needed(data, [5]))
    assert len(server.requests) == len(COLUMNS)


def test_a_footer_that_cannot_be_parsed_costs_nothing(server, fs, data):
    damaged = data[:-2000] + bytes(range(249)) * 8 + data[-8:]
    server.put("bucket", "t.parquet", damaged)
    places = [block * BLOCK for block in (100, 300, 500, 700)]
    with fs.open("bucket/t.parquet") as file:
        file.seek(-8, 2)
        assert file.read() == data[-8:]
        for place in places:
            file.seek(place)
            assert file.read(BLOCK) == damaged[place : place + BLOCK]
    assert [block for block in fetched(server) if 50 < block < 800] == [100, 300, 500, 700]
