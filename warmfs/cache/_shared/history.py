"""When the blocks that were refused admission were last fetched, by any process.

A fixed hash table in the usage file. It takes no lock: a lost update only delays one admission.
"""

import os
import struct

from warmfs.cache._policies.admission import Uses

HISTORY_FRACTION = 256
"""The table takes this fraction of the budget: room for 40 times the blocks that fit."""

_ENTRY = struct.Struct("Qqq")  # A file's number, and its two times.
_WAYS = 4
_BUCKET = _WAYS * _ENTRY.size
_MIN_BUCKETS = 1024


class History:
    def __init__(self, descriptor: int, offset: int, max_bytes: int) -> None:
        self._descriptor = descriptor
        self._offset = offset
        self._buckets = max(max_bytes // HISTORY_FRACTION // _BUCKET, _MIN_BUCKETS)

    def get(self, number: int) -> Uses:
        return self._find(number)[1]

    def set(self, number: int, uses: Uses) -> None:
        os.pwrite(self._descriptor, _ENTRY.pack(number, *uses), self._find(number)[0])

    def _find(self, number: int) -> tuple[int, Uses]:
        """The offset and content of a number's entry. If it has none, the offset to overwrite."""
        start = self._offset + number % self._buckets * _BUCKET
        bucket = os.pread(self._descriptor, _BUCKET, start).ljust(_BUCKET, b"\0")
        entries = list(_ENTRY.iter_unpack(bucket))
        for way, (owner, *times) in enumerate(entries):
            if owner == number:
                return start + way * _ENTRY.size, Uses(*times)
        oldest = min(range(_WAYS), key=lambda way: entries[way][1])
        return start + oldest * _ENTRY.size, Uses()
