"""What should be fast with default settings: later epochs, awkward Parquet, strides, listings."""

import io
import multiprocessing
import os
import time
from typing import Any

from benchmarks.child import Clock
from benchmarks.clients import connect
from benchmarks.datasets import Uploader, scaled
from benchmarks.job import BUCKET, Data, Job
from benchmarks.source import KIB, Claim, claim, cut

_STAT_MAX_AGE = 5
_COLUMN = "c5"


class _Files:
    """The data set that a new user writes. Each worker makes its own client."""

    def __init__(self, job: Job) -> None:
        self._job, self._names = job, list(job.data.spans)
        self._clients: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> Claim:
        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = connect(self._job)
        name = self._names[index]
        return claim(*self._job.data.spans[name], self._clients[os.getpid()].read(name))


def _fill(job: Job) -> None:
    client = connect(job)
    client.fs.cat([client.path(name) for name in job.data.spans])


def later_epochs(client: Any, job: Job, clock: Clock) -> list[Claim]:
    """The cache is filled off the clock, and then left until every version needs a check."""
    import warnings

    import torch.utils.data

    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(
        _Files(job), 32, True, num_workers=4, collate_fn=list, multiprocessing_context="fork"
    )
    if job.client != "local":
        # By another process, as after a first epoch. The workers' parent has read nothing.
        filler = multiprocessing.get_context("fork").Process(target=_fill, args=[job])
        filler.start()
        filler.join()
        time.sleep(_STAT_MAX_AGE)
    claims = []
    for phase in ("all stale", "next epoch"):
        with clock(phase):
            claims += [each for batch in loader for each in batch]
    return claims


def narrow_table(uploader: Uploader, scale: float, group: int) -> Data:
    """12 columns of 400,000 values, in pyarrow's default encoding. The payload is one column."""
    import numpy
    import pyarrow
    import pyarrow.parquet

    size = scaled(400_000, scale) * 8
    columns = {f"c{n}": numpy.frombuffer(cut(n * size, size), "int64") for n in range(12)}
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, row_group_size=group)
    uploader.put("narrow.parquet", file.getvalue())
    footer = pyarrow.parquet.read_metadata(file)
    index = list(columns).index(_COLUMN)
    chunks = (footer.row_group(n).column(index) for n in range(footer.num_row_groups))
    needed = footer.serialized_size + sum(chunk.total_compressed_size for chunk in chunks)
    return Data(needed, {_COLUMN: (index * size, size)}, "narrow.parquet")


def one_column(client: Any, job: Job, clock: Clock) -> list[Claim]:
    """By each library in turn. warmfs's cache is emptied in between."""
    import dask.dataframe
    import duckdb
    import pyarrow.dataset
    import pyarrow.parquet
    from fsspec.implementations.dirfs import DirFileSystem

    import warmfs

    class Bucket(DirFileSystem):
        protocol = "bench"  # DuckDB would open gs:// by itself.

    def with_pyarrow() -> Any:
        path = client.path(job.data.name)
        return pyarrow.parquet.read_table(path, columns=[_COLUMN], filesystem=client.fs)[_COLUMN]

    def with_duckdb() -> Any:
        return database.sql(f"select {_COLUMN} from 'bench://{job.data.name}'").df()[_COLUMN]

    def with_dask() -> Any:
        url, options = client.url(job.data.name), client.options
        return dask.dataframe.read_parquet(url, [_COLUMN], storage_options=options).compute()[
            _COLUMN
        ]

    database = duckdb.connect(
        config={"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    )
    database.register_filesystem(Bucket(BUCKET, client.fs))
    # These libraries import more at their first use, which must not be on the clock.
    pyarrow.parquet.write_table(pyarrow.table({"c": [1]}), tiny := f"{job.scratch}/tiny.parquet")
    dask.dataframe.read_parquet(tiny, ["c"]).compute()
    database.sql(f"select c from '{tiny}'").df()
    claims = []
    for phase, read in [("pyarrow", with_pyarrow), ("DuckDB", with_duckdb), ("Dask", with_dask)]:
        warmfs.clear_cache()
        client.fs.invalidate_cache()
        with clock(phase):
            values = read()
        claims.append(claim(*job.data.spans[_COLUMN], values.to_numpy()))
    return claims


def strides(client: Any, job: Job, clock: Clock) -> list[Claim]:
    size = 512 * KIB
    spans = [(start, size) for start in range(size, job.data.size, 2 * size)]
    with clock():
        pieces = client.read_ranges(job.data.name, spans)
        return [claim(*span, piece) for span, piece in zip(spans, pieces, strict=True)]


def _name(index: int) -> str:
    return f"names/{index:07}.jpg"


def _put_names(server: Any, count: int) -> None:
    """Runs in the server's process."""
    for index in range(count):
        server.put(BUCKET, _name(index), b"x")


def many_names(uploader: Uploader, scale: float) -> Data:
    count, store = scaled(1_000_000, scale), uploader.store
    store.server.run(_put_names, count)
    return Data(count, name="names")


def find_names(client: Any, job: Job, clock: Clock) -> list[Claim]:
    with clock():
        found = client.fs.find(client.path(job.data.name))
    if found != [client.path(_name(index)) for index in range(job.data.size)]:
        raise ValueError("the listing is wrong")
    return []
