"""Gives an error TensorFlow's class, and lets it keep Python's and warmfs's."""

import errno
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from warmfs import errors as ours
from warmfs.gfile import errors
from warmfs.gfile.errors import OpError

P = ParamSpec("P")
R = TypeVar("R")

# The first match wins. An error stays an instance of the class on the left.
_BY_CLASS: tuple[tuple[type[Exception], type[OpError]], ...] = (
    (ours.FileChangedError, errors.FailedPreconditionError),
    (ours.ChecksumError, errors.DataLossError),
    (ours.WriteDeniedError, errors.PermissionDeniedError),
    (ours.UnsupportedError, errors.UnimplementedError),
    (ours.PluginError, errors.UnimplementedError),
    (FileNotFoundError, errors.NotFoundError),
    (FileExistsError, errors.AlreadyExistsError),
    (PermissionError, errors.PermissionDeniedError),
    (IsADirectoryError, errors.FailedPreconditionError),
    (NotADirectoryError, errors.FailedPreconditionError),
    (TimeoutError, errors.DeadlineExceededError),
    (ConnectionError, errors.UnavailableError),
    (ValueError, errors.InvalidArgumentError),
)
_BY_NUMBER: dict[int | None, type[OpError]] = {
    **dict.fromkeys([errno.EINVAL, errno.ENAMETOOLONG], errors.InvalidArgumentError),
    **dict.fromkeys([errno.ENOTEMPTY, errno.EBUSY, errno.ETXTBSY], errors.FailedPreconditionError),
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EMFILE], errors.ResourceExhaustedError),
    **dict.fromkeys([errno.ENFILE, errno.ENOMEM, errno.EMLINK], errors.ResourceExhaustedError),
    errno.EFBIG: errors.OutOfRangeError,
    errno.EROFS: errors.PermissionDeniedError,
}


def make(kind: type[OpError], message: str, also: type[Exception] = OSError) -> OpError:
    """A new error. If the program has imported TensorFlow, `tf.errors` catches it too."""
    theirs = getattr(
        sys.modules.get("tensorflow.python.framework.errors_impl"), kind.__name__, None
    )
    bases: tuple[Any, ...] = (kind, also, theirs if isinstance(theirs, type) else OSError)
    return _combined_class(*bases)(None, None, message)


@cache
def _combined_class(kind: Any, also: Any, theirs: Any) -> type[OpError]:
    more = tuple(base for base in (also, theirs) if not issubclass(kind, base))

    def reduce(self: OpError) -> tuple[Any, ...]:
        return make, (kind, self.message, also), OpError.__reduce__(self)[2]

    fields = {"__module__": kind.__module__, "__reduce__": reduce}
    return type(kind.__name__, (kind, *more), fields) if more else kind


def translate(error: OSError | ValueError) -> OpError:
    if isinstance(error, OpError):
        return error
    cause = error.failures[0][1] if isinstance(error, ours.DeleteError) else error
    number = getattr(cause, "errno", None)
    also, kind = next(
        (row for row in _BY_CLASS if isinstance(cause, row[0])),
        (OSError, _BY_NUMBER.get(number, errors.UnknownError)),
    )
    return _with_os_fields(error, make(kind, str(error), also), number)


def recast(error: OSError, kind: type[OpError]) -> OpError:
    """As `translate`, to the class `kind` instead of the usual one."""
    return _with_os_fields(error, make(kind, str(error)), error.errno)


def _with_os_fields(old: Exception, new: OpError, number: int | None) -> OpError:
    new.errno = number
    new.strerror, new.filename = getattr(old, "strerror", None), getattr(old, "filename", None)
    return new


def translated(function: Callable[P, R]) -> Callable[P, R]:
    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except (OpError, UnicodeError):
            raise
        except (OSError, ValueError) as error:
            raise translate(error) from error

    return call
