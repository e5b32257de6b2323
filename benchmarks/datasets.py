"""The objects that rows read. Each builder takes an `Uploader` and a scale, and returns `Data`."""

import io
import json
import pickle
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks import tensorflow_side
from benchmarks.job import WARM_UP, Data
from benchmarks.source import GIB, KIB, MIB, cut

if TYPE_CHECKING:
    from benchmarks.stores import Store

RECORD = 64 * KIB

# One layer: 20 MiB and 4 KiB. Stored in name order, so readers jump only between layers.
_LAYER = {
    **{f"attention.{name}": MIB for name in "koqv"},
    "mlp.down": 8 * MIB,
    "mlp.up": 8 * MIB,
    "norm": 4 * KIB,
}
_LAYERS = 24
_EMBEDDING = 32 * MIB
_TENSOR_ROW = 256  # Bytes: 64 float32 values.


@dataclass
class Uploader:
    """Puts a data set into a store. `tensorflow` is a Python that has it, if there is one."""

    store: "Store"
    tensorflow: str | None

    def put(self, name: str, data: Any) -> None:
        self.store.put(name, data)


def scaled(amount: float, scale: float, unit: int = 1) -> int:
    """`amount` times `scale`, as a positive multiple of `unit`."""
    return max(round(amount * scale / unit), 1) * unit


def packed(sizes: dict[str, int], name: str = "") -> Data:
    data = Data(0, name=name)
    for key, size in sizes.items():
        data.spans[key] = data.size, size
        data.size += size
    return data


def _files(uploader: Uploader, pattern: str, count: int, size: int) -> Data:
    data = packed({pattern.format(index): size for index in range(count)})
    for name, span in data.spans.items():
        uploader.put(name, cut(*span))
    return data


def _object(uploader: Uploader, data: Data) -> Data:
    uploader.store.put_stream(data.name, data.size)
    return data


def warm_up(uploader: Uploader) -> None:
    """One tensor, so that a checkpoint's reader can warm up on it as well as a file's."""
    header = json.dumps({"x": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).ljust(64)
    uploader.put(WARM_UP, len(header).to_bytes(8, "little") + header.encode() + bytes(4))


def nothing(uploader: Uploader, scale: float) -> Data:
    return Data(scaled(512 * MIB, scale, MIB), name="written")


def large(uploader: Uploader, scale: float) -> Data:
    return _object(uploader, Data(scaled(512 * MIB, scale, MIB), name="large"))


def medium(uploader: Uploader, scale: float) -> Data:
    return large(uploader, scale / 4)


def gibibyte(uploader: Uploader, scale: float) -> Data:
    return large(uploader, scale * 2)


def two_gibibytes(uploader: Uploader, scale: float) -> Data:
    return large(uploader, scale * 4)


def gibibyte_to_write(uploader: Uploader, scale: float) -> Data:
    return nothing(uploader, scale * 2)


def file_to_upload(uploader: Uploader, scale: float) -> Data:
    return packed({"large": scaled(GIB, scale, MIB)})


def file_to_download(uploader: Uploader, scale: float) -> Data:
    return _files(uploader, "large", 1, scaled(GIB, scale, MIB))


def tree_to_upload(uploader: Uploader, scale: float) -> Data:
    return packed({f"tree/{n // 100:02}/{n:04}": 10_000 for n in range(scaled(5000, scale))})


def tree_to_download(uploader: Uploader, scale: float) -> Data:
    data = tree_to_upload(uploader, scale)
    for name, span in data.spans.items():
        uploader.put(name, cut(*span))
    return data


def many_small_files(uploader: Uploader, scale: float) -> Data:
    return small_files(uploader, scale * 4)


def small_files(uploader: Uploader, scale: float) -> Data:
    return _files(uploader, "small/{:06}", scaled(1000, scale), 100_000)


def tiny_files(uploader: Uploader, scale: float) -> Data:
    return _files(uploader, "tiny/{:06}", scaled(10_000, scale), 1000)


def shards(uploader: Uploader, scale: float) -> Data:
    return _files(uploader, "shards/{}", 8, scaled(16 * MIB, scale, RECORD))


def _layers(count: int, scale: float) -> dict[str, int]:
    return {
        f"layers.{layer}.{name}": scaled(size, scale, _TENSOR_ROW)
        for layer in range(count)
        for name, size in _LAYER.items()
    }


def raw_tensors(uploader: Uploader, scale: float) -> Data:
    return _object(uploader, packed(_layers(_LAYERS, scale), "tensors"))


def model_layout(name: str, scale: float, finer: int = 1) -> Data:
    """512 MiB of tensors; with `finer`, in that many times the layers."""
    embedding = {"embedding": scaled(_EMBEDDING, scale, _TENSOR_ROW)}
    return packed(embedding | _layers(_LAYERS * finer, scale / finer), name)


def _arrays(data: Data) -> dict[str, Any]:
    import numpy

    return {
        name: numpy.frombuffer(cut(*span), "float32").reshape(-1, _TENSOR_ROW // 4)
        for name, span in data.spans.items()
    }


def safetensors_model(uploader: Uploader, scale: float, finer: int = 1) -> Data:
    import safetensors.numpy

    data = model_layout("model.safetensors", scale, finer)
    stored = safetensors.numpy.save(_arrays(data))
    uploader.put(data.name, stored)
    data.overhead = len(stored) - data.size
    return data


def gibibyte_model(uploader: Uploader, scale: float) -> Data:
    return safetensors_model(uploader, scale * 2)


def tensorflow_model(uploader: Uploader, scale: float, finer: int = 1) -> Data:
    assert uploader.tensorflow
    data = model_layout("bundle/model", scale, finer)
    tensors = {name: (array.shape, array.tobytes()) for name, array in _arrays(data).items()}
    with tempfile.TemporaryDirectory() as folder:
        command = tensorflow_side.command(uploader.tensorflow, "write", f"{folder}/model")
        done = subprocess.run(command, input=pickle.dumps(tensors), stderr=subprocess.PIPE)
        if done.returncode:
            raise RuntimeError(f"TensorFlow could not write the bundle:\n{done.stderr.decode()}")
        files = list(Path(folder).iterdir())
        for file in files:
            uploader.put(f"bundle/{file.name}", file.read_bytes())
        data.overhead = sum(file.stat().st_size for file in files) - data.size
    return data


def torch_model(uploader: Uploader, scale: float) -> Data:
    import torch

    data = model_layout("model.pt", scale)
    file = io.BytesIO()
    torch.save({name: torch.from_numpy(array) for name, array in _arrays(data).items()}, file)
    uploader.put(data.name, file.getvalue())
    return data


def parquet_table(uploader: Uploader, scale: float) -> Data:
    """20 columns of 8-byte values that do not compress, in 16 row groups: 244 MiB."""
    import numpy
    import pyarrow
    import pyarrow.parquet

    group = scaled(100_000, scale)
    data = packed({f"c{index}": 16 * group * 8 for index in range(20)}, "table.parquet")
    columns = {name: numpy.frombuffer(cut(*span), "int64") for name, span in data.spans.items()}
    file = io.BytesIO()
    pyarrow.parquet.write_table(
        pyarrow.table(columns), file, row_group_size=group, use_dictionary=False
    )
    uploader.put(data.name, file.getvalue())
    return data


def zarr_array(uploader: Uploader, scale: float) -> Data:
    import numpy
    import zarr

    chunk = 16 * KIB
    data = Data(scaled(1000, scale) * chunk, name="array.zarr")
    objects: dict[str, Any] = {}
    array = zarr.create_array(objects, shape=(data.size,), chunks=(chunk,), dtype="uint8")
    array[:] = numpy.frombuffer(cut(0, data.size), "uint8")
    for key, buffer in objects.items():
        uploader.put(f"{data.name}/{key}", buffer.to_bytes())
    return data
