"""Seeded random cases, against NumPy as the model."""

import math
import random
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.numpy import save

from tests.checkpoint import fuzz
from tests.checkpoint.builders import TF_DTYPES, assert_same, bundle
from warmfs import checkpoint
from warmfs.checkpoint import _fetch, _ranges
from warmfs.checkpoint._tf_bundle import parse_index

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)
shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6)


def tiling(draw, box, depth=3):
    axes = [axis for axis, (_, length) in enumerate(box) if length > 1]
    if not depth or not axes or not draw(st.integers(0, 3)):
        return [box]
    axis = draw(st.sampled_from(axes))
    start, length = box[axis]
    cut = draw(st.integers(1, length - 1))
    halves = [(start + cut, length - cut), (start, cut)]
    return [b for h in halves for b in tiling(draw, [*box[:axis], h, *box[axis + 1 :]], depth - 1)]


@pytest.mark.slow
@seeded
@given(st.data(), shapes, st.sampled_from(list(TF_DTYPES)), st.booleans())
def test_any_slice_of_any_layout_equals_numpys(data, shape, dtype, is_tensorflow):
    draw = data.draw
    size = math.prod(shape) * np.dtype(dtype).itemsize
    array = np.frombuffer(random.Random(size).randbytes(size), dtype).reshape(shape)
    if is_tensorflow:
        boxes = {"w": tiling(draw, [(0, length) for length in shape])}
        files = bundle({"w": array}, draw(st.integers(1, 3)), boxes, draw(st.booleans()))
    else:
        files = {"model.safetensors": save({"w": array})}
    index = draw(arrays.basic_indices(shape, allow_newaxis=True))
    # Tiny limits make small tensors take the paths of large ones.
    span, gap = draw(st.sampled_from([(16, 0), (64, 8), (2**20, 0), (2**20, 2**20)]))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(_ranges, MAX_RANGE_BYTES=span, MAX_GAP_BYTES=gap),
        mock.patch.multiple(_fetch, MAX_RANGE_BYTES=span, _MAX_SCRATCH_BYTES=4 * span),
    ):
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        assert_same(checkpoint.load(folder, {"w": index}), {"w": np.asarray(array[index])})
        assert_same(checkpoint.load(folder), {"w": array})
        checkpoint.open(folder).verify()


@pytest.mark.slow
@seeded
@given(st.data(), shapes)
def test_a_selection_from_memory_equals_numpys(data, shape):
    array = np.arange(math.prod(shape)).reshape(shape)
    index = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    assert_same({"w": _ranges.select(index, shape).take(array)}, {"w": np.asarray(array[index])})


@pytest.mark.slow
@seeded
@given(st.data(), arrays.array_shapes(max_dims=3, max_side=4))
def test_slices_are_accepted_exactly_when_they_tile(data, shape):
    boxes = tiling(data.draw, [(0, length) for length in shape])
    # Moving one box keeps the total volume right.
    boxes[0] = [
        (data.draw(st.integers(0, side - length)), length)
        for (_, length), side in zip(boxes[0], shape, strict=True)
    ]
    cover = np.zeros(shape, "uint8")
    for box in boxes:
        cover[tuple(slice(start, start + length) for start, length in box)] += 1
    index = bundle({"w": cover}, boxes={"w": boxes})["model.index"]
    if (cover == 1).all():
        assert parse_index(index, "model").entries["w"].shape == shape
    else:
        with pytest.raises(checkpoint.CheckpointError, match="overlap|twice"):
            parse_index(index, "model")


@pytest.mark.parametrize("target", fuzz.TARGETS, ids=lambda target: target.__name__)
def test_mutated_files_give_clear_errors(target):
    chance, seeds, refused = random.Random(0), fuzz.TARGETS[target](), 0
    for _ in range(1000):
        data = bytearray(chance.choice(seeds))
        for _ in range(chance.randint(1, 3)):
            at, source = chance.randrange(len(data) + 1), chance.randrange(len(data) + 1)
            new = chance.choice([chance.randbytes(1), b"\xff", b"", data[source : source + 6]])
            data[at : at + chance.choice([0, 1, len(new)])] = new
        try:
            target(bytes(data))
        except fuzz.CLEAR_ERRORS:
            refused += 1
    assert refused > 100
