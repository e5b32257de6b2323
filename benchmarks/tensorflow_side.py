"""Runs in the Python that has TensorFlow, which may have nothing else. It sees local paths only."""

import pickle
import sys
from pathlib import Path


def command(python: str, action: str, prefix: str) -> list[str]:
    root = str(Path(__file__).parent.parent)
    program = (
        f"import sys; sys.path.append(sys.argv[1]); import {__name__} as m; m.{action}(sys.argv[2])"
    )
    return [python, "-c", program, root, prefix]


def write(prefix: str) -> None:
    """Save a bundle of the shapes and bytes, by name, that are pickled on standard input."""
    import numpy
    import tensorflow as tf

    tensors = pickle.load(sys.stdin.buffer)
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=[
            numpy.frombuffer(raw, "float32").reshape(shape) for shape, raw in tensors.values()
        ],
    )


def read(prefix: str) -> None:
    """Say when ready; on a line of input, load the bundle; on another, hand over its bytes."""
    import tensorflow as tf

    from benchmarks.meter import Meter

    def answer(value: object) -> None:
        pickle.dump(value, sys.stdout.buffer)
        sys.stdout.buffer.flush()

    load_checkpoint = tf.train.load_checkpoint
    answer("ready")
    sys.stdin.readline()
    meter = Meter()
    reader = load_checkpoint(prefix)
    tensors = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    answer(meter.read())
    sys.stdin.readline()
    answer({name: tensor.tobytes() for name, tensor in tensors.items()})
