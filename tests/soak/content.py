"""Contents that say where they came from.

A content is a row of cells, "<cell number>:<stamp of the write>", in lines of uneven length. So any
two cells of it tell which write made them, and from which offset. A checkpoint has a safetensors
header in place of its first cells.
"""

import json
import random
from itertools import pairwise

from tests.soak.files import CHECKPOINTS

CELL = 18
_DIGITS = 12
STAMP_BITS = 4 * _DIGITS

# Cell numbers repeat after this many. It is prime, so no block or request size divides it.
_PERIOD = 32_749
_BLANKS = bytes(range(128, 128 + _DIGITS))
_ENDINGS = random.Random(0).choices([b" ", b"\n"], [5, 1], k=_PERIOD)
_TEMPLATE = b"".join(b"%04x:%b%b" % (n, _BLANKS, end) for n, end in enumerate(_ENDINGS))
_HEADER_SIZE = 512


def content(stamp, size):
    period = _TEMPLATE[:size].translate(bytes.maketrans(_BLANKS, b"%012x" % stamp))
    whole, rest = divmod(size, len(_TEMPLATE))
    periods = [period] * whole + [period[:rest]]
    if size in CHECKPOINTS.values():
        periods[0] = _header(size) + periods[0][_HEADER_SIZE:]
    return b"".join(periods)


def tensors(size):
    """Where each tensor lies in a checkpoint of this size."""
    edges = [_HEADER_SIZE, 5001, size // 3, size // 3 + 100, size]
    return {f"layer{number}": bounds for number, bounds in enumerate(pairwise(edges))}


def _header(size):
    index = {
        name: {
            "dtype": "U8",
            "shape": [stop - start],
            "data_offsets": [start - _HEADER_SIZE, stop - _HEADER_SIZE],
        }
        for name, (start, stop) in tensors(size).items()
    }
    text = json.dumps(index).encode().ljust(_HEADER_SIZE - 8)
    return len(text).to_bytes(8, "little") + text


def stamp_at(data, offset):
    """The stamp of the content that begins at `offset`, or None if none does."""
    cell = data[offset : offset + CELL]
    try:
        return int(cell[5:-1], 16) if len(cell) == CELL and cell.startswith(b"0000:") else None
    except ValueError:
        return None
