"""A fuzz target for each parser. Each may raise a clear error, and nothing else.

    pip install atheris && python -m tests.checkpoint.fuzz TARGET -max_total_time=60

test_properties.py runs the same targets on seeded mutations, without atheris.
"""

import io
import math
import posixpath
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from tests.checkpoint import builders
from warmfs.checkpoint import (
    CheckpointError,
    _safetensors,
    _shard_index,
    _tf_bundle,
    _tf_objects,
    _tf_state,
    _tf_table,
    _torch_archive,
)
from warmfs.checkpoint._layout import Entry, Part
from warmfs.checkpoint._types import DTYPES
from warmfs.errors import ChecksumError

CLEAR_ERRORS = (CheckpointError, ChecksumError)


def check_layout(layout):
    """What the loader relies on."""
    for entry in layout.entries.values():
        assert sum(math.prod(part.shape) for part in entry.parts) == math.prod(entry.shape)
        assert all(part.offset >= 0 and part.size >= 0 for part in entry.parts)
        dtype = DTYPES.get(entry.type_name)
        if dtype is not None:
            np.broadcast_to(np.empty((), dtype), entry.shape)
            assert dtype.hasobject or entry.nbytes == math.prod(entry.shape) * dtype.itemsize


def safetensors(data):
    size = _safetensors.header_size(data[:8], len(data), "f")
    layout = _safetensors.parse_header(data[8 : 8 + size], len(data), "f")
    check_layout(layout)
    assert all(
        8 + size <= e.parts[0].offset <= len(data) - e.nbytes for e in layout.entries.values()
    )


def safetensors_header(data):
    """A mutation may change the JSON's length here."""
    safetensors(builders.raw_safetensors(data, bytes(16)))


def shard_index(data):
    for shard in _shard_index.parse_shard_index(data, "f")[0].values():
        assert posixpath.normpath(posixpath.join("/top", shard)).startswith("/top/")


def tf_table(data):
    keys = list(_tf_table.read_table(data, "f"))
    assert keys == sorted(keys)


def tf_block(data):
    """The checksums are made to fit, so that mutations reach what lies behind them."""
    index = builders.table_of_blocks([data[1:]], data[0] & 1 if data else 0)
    check_layout(_tf_bundle.parse_index(index, "f"))


def tf_objects(data):
    if len(data) >= 2:
        shape, size = (data[1] % 8,), len(data) - 2
        entry = Entry("variant" if data[0] & 1 else "string", shape, size, ())
        part = Part("f", 0, size, shape, None, ("crc32c", 0))
        assert _tf_objects.decode_objects(memoryview(data)[2:], "t", entry, part).shape == shape


def tf_state(data):
    for prefix in _tf_state.candidates(_tf_state.parse_state(data, "f"), "gs://bucket/run"):
        assert prefix.startswith("gs://")


def torch_archive(data):
    if archive := _torch_archive.read_archive(io.BytesIO(data), "f"):
        for record in archive.records.values():
            assert 0 <= record.offset <= len(data) - record.size


def _indexes():
    names = ("dtypes", "objects", "sliced", "sharded", "partitioned")
    files = [file for name in names for file in builders.fixture_files(name)[0].items()]
    return [data for name, data in files if name.endswith(".index")]


def _blocks():
    blocks = [builders.block(_tf_table.read_table(data, "f").items()) for data in _indexes()]
    packed = bytes(builders.cramjam.snappy.compress_raw(blocks[1]))
    return [b"\0" + block for block in blocks] + [b"\1" + packed]


_HEADER = (
    b'{"__metadata__":{"k":"v"},"a":{"dtype":"F32","shape":[1,2],"data_offsets":[0,8]},'
    b'"b":{"dtype":"F4","shape":[16],"data_offsets":[8,16]},'
    b'"c":{"dtype":"BF16","shape":[0,9],"data_offsets":[16,16]}}'
)

TARGETS = {  # Each with its seeds.
    safetensors: lambda: [builders.raw_safetensors(_HEADER, bytes(16))],
    safetensors_header: lambda: [_HEADER],
    shard_index: lambda: [b'{"metadata":{"n":1},"weight_map":{"a":"./x/a.st","b":"b..st"}}'],
    tf_table: _indexes,
    tf_block: _blocks,
    tf_objects: lambda: [bytes.fromhex("0002 0200 78270b34 6162"), b"\1\1\2ab\0\0\0\0"],
    tf_state: lambda: [
        builders.fixture_files("objects")[0]["checkpoint"],
        b'model_checkpoint_path: "gs://b/../\\303\\251"\r\nnew { x: [1] }',
    ],
    torch_archive: lambda: [(builders.FIXTURES / "tiny.pt").read_bytes()],
}


def run(target, data):
    with suppress(*CLEAR_ERRORS):
        target(data)


def main():
    import atheris

    [target] = [target for target in TARGETS if target.__name__ == sys.argv[1]]
    for name, module in list(sys.modules.items()):
        if name.startswith("warmfs.checkpoint.") or module is zipfile:
            _instrument(atheris, module, name)
    with tempfile.TemporaryDirectory() as corpus:
        for at, seed in enumerate(TARGETS[target]()):
            Path(corpus, str(at)).write_bytes(seed)
        atheris.Setup([sys.argv[0], *sys.argv[2:], corpus], lambda data: run(target, data))
        atheris.Fuzz()


def _instrument(atheris, namespace, module_name):
    for value in list(vars(namespace).values()):
        if getattr(value, "__module__", None) == module_name:
            if isinstance(value, type):
                _instrument(atheris, value, module_name)
            elif hasattr(value, "__code__"):
                atheris.instrument_func(value)


if __name__ == "__main__":
    main()
