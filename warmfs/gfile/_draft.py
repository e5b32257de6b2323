"""What a file that is open in both directions will hold once it is closed."""

import io
import tempfile
from typing import TYPE_CHECKING

from warmfs.front._entry import ReadFile

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_IN_MEMORY_BYTES = 8 << 20


class Draft(io.RawIOBase):
    """The content that is appended to, if any, then a copy of what has been written.

    It only grows, so a buffered reader over it stays right.
    """

    def __init__(self, base: ReadFile | None) -> None:
        self._base = base
        self._base_size = self.size = base.size if base else 0
        self._added = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._position = 0

    def append(self, data: bytes | memoryview) -> None:
        self._added.seek(0, io.SEEK_END)
        self.size += self._added.write(data)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        if self._base and self._position < self._base_size:
            self._base.seek(self._position)
            count = self._base.readinto(buffer)
        else:
            self._added.seek(self._position - self._base_size)
            count = self._added.readinto(buffer)
        self._position += count
        return count

    def close(self) -> None:
        self._added.close()
        if self._base:
            self._base.close()
        super().close()
