"""The errors that warmfs adds to Python's own. Every storage error is an `OSError`."""

import copy
import errno
import io
import os
from collections.abc import Sequence
from typing import Any

__all__ = [
    "ChecksumError",
    "DeleteError",
    "FileChangedError",
    "PluginError",
    "TransientError",
    "UnsupportedError",
    "WriteDeniedError",
]


class FileChangedError(OSError):
    """The version being read, or the one a conditional write expected, is gone. Reopen the file."""


class ChecksumError(OSError):
    """The bytes do not match the checksum that was stored with them."""


class WriteDeniedError(OSError):
    """The store refused a write.

    Not a `PermissionError`: Lightning swallows those while saving, and would train on without
    checkpoints.
    """


class UnsupportedError(io.UnsupportedOperation, NotImplementedError):
    """The backend does not offer this operation or option."""


class TransientError(OSError):
    """Raised by a backend for a failure that may be gone at the next attempt.

    Callers never see it: warmfs retries, and raises `TimeoutError` at the deadline.
    `throttled` says that the store asked for less traffic (429, 503). `status` is the HTTP
    status, if the failure is one. `retry_after` is how many seconds the store asks to wait.
    """

    def __init__(
        self,
        message: str,
        throttled: bool = False,
        *,
        status: int | None = None,
        retry_after: float = 0.0,
    ) -> None:
        super().__init__(message)
        self.throttled = throttled
        self.status = status
        self.retry_after = retry_after
        # Not public. The built-in transport clears it if no byte of the request left this
        # process, as when a connection is refused: such a request cannot have taken effect.
        self.sent = True


class DeleteError(OSError):
    """A delete of several paths left some behind.

    `failures` holds each such path with its error. `undeleted_files` and `undeleted_dirs` count
    them.
    """

    def __init__(
        self, files: int, directories: int, failures: Sequence[tuple[str, OSError]]
    ) -> None:
        path, cause = failures[0]
        super().__init__(
            f"could not remove {files} file(s) and {directories} directory(ies); "
            f"the first was {path!r}: {cause}"
        )
        self.undeleted_files = files
        self.undeleted_dirs = directories
        self.failures = list(failures)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.undeleted_files, self.undeleted_dirs, self.failures)


class PluginError(ValueError):
    """A plugin was refused, or no plugin serves a scheme."""


def os_error(code: int, path: str) -> OSError:
    """The built-in error for an `errno` code, worded as the operating system words it."""
    return OSError(code, os.strerror(code), path)


def not_found(path: str) -> OSError:
    return os_error(errno.ENOENT, path)


def changed(path: str) -> FileChangedError:
    return FileChangedError(f"{path!r} changed while it was in use; open it again")


def own_copy(error: BaseException) -> BaseException:
    """A copy of an error that several threads raise, so that their tracebacks stay apart."""
    try:
        duplicate = copy.copy(error)
    except Exception:
        return error
    if duplicate.args != error.args:
        return error
    duplicate.__cause__ = error.__cause__
    return duplicate.with_traceback(error.__traceback__)
