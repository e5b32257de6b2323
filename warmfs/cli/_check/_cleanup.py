"""Removes what the checks have made, and finds out what is left."""

import errno
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from warmfs.cli._check._scratch import Remnant, Scratch
from warmfs.cli._errors import explain

Kind = Literal["file", "folder", "unfinished upload", "old version"]


class Leftover(NamedTuple):
    kind: Kind
    reason: str


@dataclass
class Cleanup:
    """Outside the scratch directory, it removes only the empty folders that the checks caused."""

    scratch: Scratch
    left: list[Leftover] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What it could not look for."""
    _timeout: TimeoutError | None = None

    def run(self, failed_cancellations: list[str]) -> None:
        """`failed_cancellations` tell of unfinished uploads, where the store cannot list those."""
        scratch = self.scratch
        if scratch.files:
            if not self._remove_remnants("unfinished upload", scratch.unfinished_uploads):
                self.left += [Leftover("unfinished upload", each) for each in failed_cancellations]
            self._remove_files()
            self._remove_remnants("old version", scratch.kept_versions)
        for path in reversed(scratch.directories):
            # In an object store, there are none before the first file, and seldom any after it.
            if scratch.has_real_directories or (scratch.files and not self._timeout):
                self._try("folder", partial(self._remove_directory, path))

    def _remove_files(self) -> None:
        tried = set(self.scratch.files)
        deleted = {path for path in sorted(tried) if self._try("file", partial(self._delete, path))}
        # The store may have kept a file, or have stored one under another name.
        for path in self._listed_files():
            if path in deleted or path not in tried:
                self._try("file", partial(self._delete_and_confirm, path))

    def _listed_files(self) -> list[str]:
        scratch, files = self.scratch, []
        waiting = [scratch.top] if scratch.store.can_list and not self._timeout else []
        with suppress(Exception):  # The checks of listings have reported it.
            while waiting:
                directory = waiting.pop()
                for path, entry in scratch.listing(directory).items():
                    if not (scratch.holds(path) and path.startswith(f"{directory}/")):
                        continue
                    if entry.is_dir and not entry.is_link:
                        waiting.append(path)
                        if path not in scratch.directories:
                            scratch.directories.append(path)
                    else:
                        files.append(path)
        return files

    def _delete(self, path: str) -> None:
        try:
            self.scratch.store.call(self.scratch.backend.delete, path)
        except FileNotFoundError:
            pass
        except TimeoutError:
            raise
        except OSError:
            if self._may_exist(path):
                raise

    def _may_exist(self, path: str) -> bool:
        try:
            return self.scratch.exists(path)
        except OSError as error:
            return error.errno != errno.EINVAL  # That is for a name that the store does not allow.

    def _delete_and_confirm(self, path: str) -> None:
        self._delete(path)
        if self.scratch.exists(path):
            raise OSError("the store keeps it after a delete")

    def _remove_directory(self, path: str) -> None:
        try:
            if self.scratch.has_real_directories or self._is_folder(path):
                self.scratch.place.fs.rmdir(path)
        except OSError as error:
            # Files in it have been reported, or are someone else's.
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise

    def _is_folder(self, path: str) -> bool:
        """Whether an object store still shows a directory, as one with real folders does."""
        with suppress(PermissionError):
            return bool(self.scratch.place.fs.isdir(path))
        return False

    def _remove_remnants(self, kind: Kind, find: Callable[[], Iterable[Remnant] | None]) -> bool:
        """Returns whether they could be listed."""
        try:
            if self._timeout or (found := find()) is None:
                return False
            inside = [each for each in found if self.scratch.holds(each.path)]
            removed = [each for each in inside if self._try(kind, each.remove)]
            if inside and removed == inside:
                kept = [each for each in find() or () if self.scratch.holds(each.path)]
                self.left += [Leftover(kind, "the store keeps it after a delete")] * len(kept)
        except Exception as error:
            self.notes.append(f"could not look for {kind}s: {explain(error)}")
            return False
        return True

    def _try(self, kind: Kind, remove: Callable[[], object]) -> bool:
        """After one timeout it sends no more requests, since each would take as long."""
        error: Exception | None = self._timeout
        if error is None:
            try:
                remove()
                return True
            except Exception as raised:
                error = raised
                self._timeout = raised if isinstance(raised, TimeoutError) else None
        self.left.append(Leftover(kind, explain(error)))
        return False
