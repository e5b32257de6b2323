"""The LevelDB-style table that holds a TensorFlow checkpoint's index. No I/O.

A table is data blocks, an index block that points at them, and a footer that points at that.
"""

from collections.abc import Iterator

from warmfs._util.checksums import crc32c
from warmfs.checkpoint._errors import bad
from warmfs.checkpoint._layout import check_count, check_index_size

MAGIC = bytes.fromhex("57fb808b247547db")

_FOOTER_BYTES = 48
_TRAILER_BYTES = 5  # After each block: how it is compressed, then a checksum.
_MASK_DELTA = 0xA282EAD8


def mask(crc: int) -> int:
    """The form in which TensorFlow stores a CRC-32C."""
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def unmask(stored: int) -> int:
    rotated = (stored - _MASK_DELTA) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """The number at `at`, and the position after it. `IndexError` if it does not end."""
    value = shift = 0
    while shift < 70:
        byte = data[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
        shift += 7
    raise IndexError


def read_table(data: bytes, file: str) -> dict[bytes, bytes]:
    """Every key and its value, in order, with each block's checksum verified."""
    if len(data) < _FOOTER_BYTES or not data.endswith(MAGIC):
        raise bad(file, "it is truncated, or not the index of a TensorFlow checkpoint")
    try:
        return _Table(data, file).records()
    except IndexError:
        raise bad(file, "the index is damaged: a record runs out of its block") from None


class _Table:
    def __init__(self, data: bytes, file: str) -> None:
        self._data = data[:-_FOOTER_BYTES]
        self._footer = data[-_FOOTER_BYTES : -len(MAGIC)]
        self._file = file
        # Compression and shared key prefixes both let a small file unfold into a large one.
        self._block_bytes = 0
        self._key_bytes = 0

    def records(self) -> dict[bytes, bytes]:
        _, _, after_metaindex = _handle(self._footer, 0)
        offset, size, _ = _handle(self._footer, after_metaindex)
        records: dict[bytes, bytes] = {}
        end, last = 0, None
        for _, handle in self._scan(self._block(offset, size)):
            offset, size, _ = _handle(handle, 0)
            if offset < end:
                raise bad(self._file, "the index is damaged: its blocks overlap")
            end = offset + size + _TRAILER_BYTES
            for key, value in self._scan(self._block(offset, size)):
                if last is not None and key <= last:
                    raise bad(self._file, "the index is damaged: its keys are out of order")
                records[key], last = value, key
                check_count(len(records), self._file)
        return records

    def _block(self, offset: int, size: int) -> bytes:
        end = offset + size
        if end + _TRAILER_BYTES > len(self._data):
            raise bad(self._file, "the index is damaged: a block lies outside the file")
        stored = int.from_bytes(self._data[end + 1 : end + _TRAILER_BYTES], "little")
        if mask(crc32c(self._data[offset : end + 1])) != stored:
            raise bad(self._file, f"the index block at byte {offset:,} has a wrong checksum")
        block, compression = self._data[offset:end], self._data[end]
        if compression > 1:
            raise bad(self._file, f"the index uses the unknown compression {compression}")
        self._block_bytes += varint(block, 0)[0] if compression else size
        check_index_size(self._block_bytes, self._file)
        return self._decompress(block) if compression else block

    def _decompress(self, block: bytes) -> bytes:
        import cramjam  # Only files from before TensorFlow 1.2 need it.

        try:
            return bytes(cramjam.snappy.decompress_raw(block))
        except cramjam.DecompressionError as error:
            raise bad(self._file, f"the index is damaged: {error}") from None

    def _scan(self, block: bytes) -> Iterator[tuple[bytes, bytes]]:
        restarts = int.from_bytes(block[-4:], "little")
        end = len(block) - 4 * (restarts + 1)
        at, key = 0, b""
        while at < end:
            shared, at = varint(block, at)
            unshared, at = varint(block, at)
            length, at = varint(block, at)
            if shared > len(key) or at + unshared + length > end:
                raise IndexError
            self._key_bytes += shared + unshared
            check_index_size(self._key_bytes, self._file)
            key = key[:shared] + block[at : at + unshared]
            at += unshared + length
            yield key, block[at - length : at]
        if end < 0:
            raise IndexError


def _handle(data: bytes, at: int) -> tuple[int, int, int]:
    """A block's offset and size, and the position after them."""
    offset, at = varint(data, at)
    size, at = varint(data, at)
    return offset, size, at
