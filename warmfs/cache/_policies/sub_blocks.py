"""When a read should fetch sub-blocks, usually a sixteenth of a block each, and not whole blocks.

Moving a whole block adds a tenth to the time of a small cold read. That is repaid if the reader
comes back to the block, and wasted if its reads are scattered thinly over a large file.

An exact read, such as that of a Parquet column, gets sub-blocks of a size that suits its length.
"""

from collections.abc import Collection, Iterator, Mapping

_PER_BLOCK = 16
_MIN_SIZE = 4096
# A file gets at most one sub-block for this many of its blocks. A reader that turns out to want the
# whole file has then made an eighth more requests than it had to, and fetched one byte in 128
# twice.
_BLOCKS_PER_SUB_BLOCK = 8
_MIN_EXACT_SIZE = 1024
# An exact read spans at least this many sub-blocks. Rounding it out to whole ones adds one on
# average, so at most a sixth.
_MIN_PER_EXACT_READ = 6


def exact_sizes(block_size: int) -> list[int]:
    """The block size, and then ever smaller sizes of sub-blocks."""
    sizes = [block_size]
    while sizes[-1] // 4 >= _MIN_EXACT_SIZE:
        sizes.append(sizes[-1] // 4)
    return sizes


def split_exact(
    start: int, stop: int, cached: Mapping[int, Collection[int]]
) -> Iterator[tuple[int, int, int]]:
    """The start, stop and block size of each part of an exact read.

    `cached` has the indexes that are here, for each of `exact_sizes`. What is missing of a long
    read is one part, even if that fetches a few sub-blocks again.
    """
    while start < stop:
        for size, indexes in cached.items():
            end = start
            while end < stop and end // size in indexes:
                end += size - end % size
            if end > start:
                break
        else:
            fitting = (size for size in cached if size * _MIN_PER_EXACT_READ <= stop - start)
            size, end = max(fitting, default=min(cached)), stop
            for other, indexes in cached.items() if size < max(cached) else ():
                later = range(start // other + 1, -(-end // other)) if indexes else ()
                if other != size:
                    end = next((index * other for index in later if index in indexes), end)
        yield start, min(end, stop), size
        start = end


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
    """Whether the read from `start` to `stop` should use sub-blocks.

    `blocks` and `sub_blocks` are the indexes of those cached. `scattered` says that none of this
    reader's last reads had a neighbour.
    """
    size = sub_block_size(block_size)
    if stop - start > 2 * size:
        return False
    if start // block_size in blocks and (stop - 1) // block_size in blocks:
        return False
    if all(index in sub_blocks for index in range(start // size, -(-stop // size))):
        return True
    return scattered and len(sub_blocks) < file_size // block_size // _BLOCKS_PER_SUB_BLOCK
