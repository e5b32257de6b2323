"""Many names in little memory."""

import operator
import zlib
from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import SupportsIndex, overload

from warmfs._core.tree.paths import common_path, parent


class PackedNames(Sequence[str]):
    """Sorted strings, in two buffers.

    Reading an item of a list writes to the item's reference count, so a forked worker ends up
    with its own copy of the whole list. These buffers are never written to.
    """

    def __init__(self, names: Iterable[str]) -> None:
        ordered = sorted(names)
        common = common_path(map(parent, [*ordered[:1], *ordered[-1:]]))
        self._folder = f"{common}/" if common else ""
        rests = [name[len(self._folder) :].encode(errors="surrogatepass") for name in ordered]
        self._text = b"".join(rests)
        self._offsets = array("Q", accumulate(map(len, rests), initial=0))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: SupportsIndex) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> list[str]: ...

    def __getitem__(self, index: SupportsIndex | slice) -> str | list[str]:
        count = len(self)
        if isinstance(index, slice):
            return [self[each] for each in range(count)[index]]
        at = operator.index(index)
        if not -count <= at < count:
            raise IndexError(f"index {at} is out of range for {count:,} files")
        at %= count
        rest = self._text[self._offsets[at] : self._offsets[at + 1]]
        return self._folder + rest.decode(errors="surrogatepass")

    def __repr__(self) -> str:
        return f"<{len(self):,} names>"

    def checksum(self) -> int:
        """The CRC of the names below their common folder, so that a copy elsewhere has the same."""
        return zlib.crc32(self._text)
