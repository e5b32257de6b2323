"""When a small read should fetch sub-blocks, a sixteenth of a block each, and not its whole block.

Moving a whole block adds a tenth to the time of a small cold read. That is repaid if the reader
comes back to the block, and wasted if its reads are scattered thinly over a large file.
"""

from collections.abc import Collection

_PER_BLOCK = 16
_MIN_SIZE = 4096
# A reader that turns out to want the whole file has then made one request in eight more than it
# had to, and fetched one byte in 128 twice.
_BLOCKS_PER_SUB_BLOCK = 8


def sub_block_size(block_size: int) -> int:
    """0 if blocks are too small to be worth dividing."""
    size = block_size // _PER_BLOCK
    return size if size >= _MIN_SIZE else 0


def prefers_sub_blocks(
    start: int,
    stop: int,
    file_size: int,
    block_size: int,
    blocks: Collection[int],
    sub_blocks: Collection[int],
    scattered: bool,
) -> bool:
    """`blocks` and `sub_blocks` are the indexes of those cached.

    `scattered` says that each of this reader's last reads stood alone.
    """
    size = sub_block_size(block_size)
    if stop - start > 2 * size:
        return False
    if start // block_size in blocks and (stop - 1) // block_size in blocks:
        return False
    if all(index in sub_blocks for index in range(start // size, -(-stop // size))):
        return True
    return scattered and len(sub_blocks) < file_size // block_size // _BLOCKS_PER_SUB_BLOCK
