"""Contents that say where they came from.

A content is a row of cells, "<cell number>:<stamp of the write>", in lines of uneven length. So any
two cells of it tell which write made them, and from which offset.
"""

import random

CELL = 18
_DIGITS = 12
STAMP_BITS = 4 * _DIGITS

# Cell numbers repeat after this many. It is prime, so no block or request size divides it.
_PERIOD = 32_749
_BLANKS = bytes(range(128, 128 + _DIGITS))
_ENDINGS = random.Random(0).choices([b" ", b"\n"], [5, 1], k=_PERIOD)
_TEMPLATE = b"".join(b"%04x:%b%b" % (n, _BLANKS, end) for n, end in enumerate(_ENDINGS))


def content(stamp, size):
    blank = _TEMPLATE * (size // len(_TEMPLATE) + 1)
    return blank[:size].translate(bytes.maketrans(_BLANKS, b"%012x" % stamp))


def stamp_at(data, offset):
    """The stamp of the content that begins at `offset`, or None if none does."""
    cell = data[offset : offset + CELL]
    try:
        return int(cell[5:-1], 16) if len(cell) == CELL and cell.startswith(b"0000:") else None
    except ValueError:
        return None
