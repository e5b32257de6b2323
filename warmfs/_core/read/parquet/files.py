"""Recognises Parquet files, and turns their readers' reads into exact ones with read-ahead."""

import logging
from functools import partial

from warmfs._core.read.parquet.columns import ColumnReadAhead, Scan
from warmfs._core.read.parquet.footer import MAGIC, TAIL, Footer
from warmfs._core.read.version import Version
from warmfs._core.runtime import runtime
from warmfs.cache._source import Priority
from warmfs.cache._stream import Stream

MIN_SIZE = 256 * 1024
"""A smaller file arrives whole with the request that opens it, at the default block size."""

_SUFFIXES = (".parquet", ".parq", ".pq")
# Most footers fit, so that one request brings the footer's length and the footer.
_FIRST_TAIL = 64 * 1024
_MAX_FOOTER = 16 * 1024 * 1024
_KEPT_SECONDS = 60.0

_log = logging.getLogger("warmfs.parquet")


class _File:
    """What the handles of one version have found out."""

    def __init__(self, footer_length: int) -> None:
        self.footer_length = footer_length
        self.first_read: tuple[int, int] | None = None
        self.columns: ColumnReadAhead | None = None
        self.given_up = footer_length > _MAX_FOOTER


class ParquetReads:
    """Follows the reads of one handle.

    An exact read fetches only the bytes around its range, and not whole blocks. A read is exact if
    it follows a seek in a file that is named like Parquet, or whose footer has been read. A read
    from the first byte suggests a copy, so the handle then goes back to ordinary reads.
    """

    __slots__ = ("_file", "_scan", "_version", "exact")

    def __init__(self, version: Version) -> None:
        self._version = version
        self._file: _File | None = None
        self._scan: Scan | None = None
        self.exact: Version | None = None
        """What to read from, if the read that was last announced is exact."""

    def before_read(self, start: int, stop: int, stream: Stream) -> None:
        """Announce a read after a seek, or any read while `exact` is set."""
        version = self._version
        self._file = file = self._file or _shared_state(version)
        if not (file or version.stat.path.endswith(_SUFFIXES)) or not version.store.blocks.enabled:
            return
        self.exact = exact = self.exact or version.exactly()
        size, prefetch = version.size, partial(version.store.blocks.prefetch, exact, stream=stream)
        if file is None:
            if stop >= size > start:
                prefetch([(min(start, size - _FIRST_TAIL), size)], Priority.UPCOMING)
            return
        footer_start = size - TAIL - file.footer_length
        if file.given_up or stop > footer_start:
            return
        if file.first_read is None:  # One read is no pattern, and should not pay for the parsing.
            file.first_read = (start, stop)
            return
        # Request this read's bytes now, so that they wait neither for parsing nor for read-ahead.
        prefetch([(start, stop)], Priority.UPCOMING)
        self._scan = scan = self._scan or Scan()
        try:
            if file.columns is None:
                file.columns = ColumnReadAhead(Footer(exact.read(footer_start, file.footer_length)))
                file.columns.observe(scan, *file.first_read, len)
            file.columns.observe(scan, start, stop, partial(prefetch, priority=Priority.READ_AHEAD))
        except (ValueError, IndexError, RecursionError) as error:
            _log.debug("no column read-ahead for %r: %s", version.stat.path, error)
            file.given_up = True

    def after_tail(self, tail: bytes) -> None:
        """The file's last `TAIL` bytes have just been read, after a seek."""
        version, files = self._version, runtime.caches.parquet_files
        if self._file or not version.store.blocks.enabled:
            return
        length = int.from_bytes(tail[:4], "little")
        if tail[4:] == MAGIC and length <= version.size - TAIL:
            self._file = _File(length)
            entry = files.begin(version.key, _KEPT_SECONDS)
            entry.weight = min(length, _MAX_FOOTER)
            files.put(entry, self._file)


def for_ranges(version: Version) -> Version:
    """What to read from, for a caller that names all its ranges at once."""
    named = version.stat.path.endswith(_SUFFIXES)
    return (
        version.exactly()
        if version.size > MIN_SIZE and (named or _shared_state(version))
        else version
    )


def _shared_state(version: Version) -> _File | None:
    entry = runtime.caches.parquet_files.get(version.key, _KEPT_SECONDS)
    return entry.value if entry else None
