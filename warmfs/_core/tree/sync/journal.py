"""Remembers which pairs of versions are equal, so that a later sync need not read them again.

Two contents of one path never share a version, so an entry never becomes false. The journal is
only a cache: an entry that is lost costs one comparison. That is why it needs no lock and no fsync.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress


class Journal:
    """A file with one key on each line. It holds no names. Threads may share it."""

    def __init__(self, subject: object, writable: bool = True) -> None:
        """`subject` names the two trees."""
        cache = os.environ.get("XDG_CACHE_HOME", "")
        cache = cache if os.path.isabs(cache) else os.path.expanduser("~/.cache")
        self._folder = os.path.join(cache, "warmfs", "sync")
        self._path = os.path.join(
            self._folder, hashlib.sha256(ascii(subject).encode()).hexdigest()[:32]
        )
        self._writable = writable and os.path.isabs(cache)  # A user may have no home.
        self.earlier: set[str] = set()
        """The keys that earlier runs left."""
        self._added: list[str] = []
        self.error: OSError | None = None
        """Why keys could not be saved."""
        with suppress(OSError), open(self._path, encoding="latin-1") as file:
            self.earlier = set(file.read().split())

    def add(self, key: str | None) -> None:
        """Save a key at once, so that a run that is killed keeps what it has learnt."""
        if key is not None and key not in self.earlier:
            self._added.append(key)
            self._save([key], os.O_APPEND)

    def compact(self, still_used: Iterable[str | None]) -> None:
        """Drop the earlier keys that are no longer used, once they are the majority."""
        kept = self.earlier.intersection(still_used)
        if len(self.earlier) > 2 * len(kept):
            self._save([*kept, *self._added], os.O_TRUNC)

    def _save(self, keys: list[str], flag: int) -> None:
        if not self._writable:
            return
        flags = os.O_WRONLY | os.O_CREAT | flag
        try:
            try:
                descriptor = os.open(self._path, flags, 0o600)
            except FileNotFoundError:
                os.makedirs(self._folder, 0o700, exist_ok=True)
                descriptor = os.open(self._path, flags, 0o600)
            try:
                # The newline comes first, so that a torn line cannot spoil the next one.
                os.write(descriptor, "".join(f"\n{key}" for key in keys).encode())
            finally:
                os.close(descriptor)
        except OSError as error:
            self._writable, self.error = False, error
