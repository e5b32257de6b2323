"""The classes of `tf.errors`, with their codes. Every one is an `OSError`."""

from typing import Any

__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "CancelledError",
    "DataLossError",
    "DeadlineExceededError",
    "FailedPreconditionError",
    "InternalError",
    "InvalidArgumentError",
    "NotFoundError",
    "OpError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "UnknownError",
]


class OpError(OSError):
    """The base of them all. It takes TensorFlow's arguments, so that callers can raise one too."""

    error_code = 2
    # On the class, so that they hide TensorFlow's properties in an error that is also its own.
    message = ""
    node_def: object = None
    op: object = None
    experimental_payloads: Any = None

    def __init__(self, node_def: object, op: object, message: str, *args: Any) -> None:
        OSError.__init__(self, message)
        self.node_def, self.op, self.message = node_def, op, message
        self.experimental_payloads = {}
        if type(self) is OpError and args:
            self.error_code = args[0]

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {"errno": self.errno, "strerror": self.strerror, "filename": self.filename}
        return type(self), (None, None, self.message), fields | vars(self)


class CancelledError(OpError):
    """Never raised by warmfs."""

    error_code = 1


class UnknownError(OpError):
    """A failure that no other class describes."""

    error_code = 2


class InvalidArgumentError(OpError, ValueError):
    """A bad mode, position, name or option."""

    error_code = 3


class DeadlineExceededError(OpError, TimeoutError):
    """The store went on failing, or stayed silent, until the `timeout`."""

    error_code = 4


class NotFoundError(OpError, FileNotFoundError):
    """The store said that nothing is there."""

    error_code = 5


class AlreadyExistsError(OpError, FileExistsError):
    """The target exists, and `overwrite` is false."""

    error_code = 6


class PermissionDeniedError(OpError, PermissionError):
    """The store refused, or the file is not open in that direction."""

    error_code = 7


class ResourceExhaustedError(OpError):
    """The disk, a quota or the table of open files is full."""

    error_code = 8


class FailedPreconditionError(OpError):
    """A directory where a file must be or the reverse, a file that changed, or a closed one."""

    error_code = 9


class AbortedError(OpError):
    """Never raised by warmfs."""

    error_code = 10


class OutOfRangeError(OpError):
    """A seek past the end."""

    error_code = 11


class UnimplementedError(OpError):
    """No plugin serves the scheme, or it does not offer the operation."""

    error_code = 12


class InternalError(OpError):
    """Never raised by warmfs."""

    error_code = 13


class UnavailableError(OpError):
    """The connection failed in a way that retrying cannot mend."""

    error_code = 14


class DataLossError(OpError):
    """The bytes do not match their checksum."""

    error_code = 15


class UnauthenticatedError(OpError):
    """Never raised by warmfs: bad credentials give `PermissionDeniedError`."""

    error_code = 16
