"""Calls that use gcsfs's or s3fs's argument order, or their names for arguments."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fsspec.utils import isfilelike

from warmfs.front._fsspec.keywords import name_arguments

C = TypeVar("C", bound=type)

# Tells `url(path, expires)` from gcsfs's `url(path, generation)`. No signed URL lasts this many
# seconds, and a generation, which counts microseconds since 1970, is always larger.
_LONGEST_EXPIRY = 10**9


def _is_switch(value: object) -> bool:
    return not isinstance(value, str | int) or value in (0, 1)


# By the name of one of our parameters: whether a value other than None can be meant for it.
_FITS: dict[str, Callable[[Any], bool]] = {
    "callback": lambda value: hasattr(value, "set_size"),
    "create_parents": _is_switch,
    "expires": lambda value: not isinstance(value, str) and value < _LONGEST_EXPIRY,
    "filelist": lambda value: not isinstance(value, str),
    "marker": _is_switch,
    "maxdepth": lambda value: not isinstance(value, bool | str),
    "mode": lambda value: isinstance(value, str),
    "on_error": lambda value: isinstance(value, str),
    "outfile": isfilelike,
    "prefix": lambda value: isinstance(value, str),
    "refresh": _is_switch,
}


def also_called_as(**signatures: str) -> Callable[[C], C]:
    """Let the methods of a class be called with other signatures too.

    Each is given as the other library's parameters, in order. "data=value" says that its `data` is
    our `value`. Positional arguments keep our meaning unless their number or types rule it out.
    """

    def decorate(cls: C) -> C:
        for name, signature in signatures.items():
            setattr(cls, name, _adapt(cls, name, signature.split()))
        return cls

    return decorate


def _adapt(cls: Any, name: str, parameters: list[str]) -> Callable[..., Any]:
    method, inherited = getattr(cls, name), name not in vars(cls)
    theirs = [each.rpartition("=")[2] for each in parameters]
    renamed = dict(each.split("=") for each in parameters if "=" in each)
    own = inspect.signature(method).parameters.values()
    ours = [each.name for each in own if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]

    @functools.wraps(method)
    def adapted(self: object, /, *args: Any, **kwargs: Any) -> Any:
        if renamed and kwargs:
            kwargs = _rename(name, kwargs, renamed)
        if len(args) > 1 and not _fit(ours, args):
            args, kwargs = args[:1], name_arguments(name, theirs[1:], args[1:], kwargs)
        if inherited:
            return getattr(super(cls, self), name)(*args, **kwargs)
        return method(self, *args, **kwargs)

    # Tests compare these with the other library.
    order = [each.partition("=")[0] for each in parameters]
    vars(adapted).update(other_order=order, other_names=renamed)
    return adapted


def _fit(names: list[str], args: tuple[Any, ...]) -> bool:
    return len(args) <= len(names) and all(
        value is None or name not in _FITS or _FITS[name](value)
        for name, value in zip(names, args, strict=False)
    )


def _rename(callee: str, keywords: Mapping[str, Any], renamed: Mapping[str, str]) -> dict[str, Any]:
    for theirs, ours in renamed.items():
        if theirs in keywords and ours in keywords:
            raise TypeError(f"{callee}() takes either {theirs} or {ours}, not both")
    return {renamed.get(name, name): value for name, value in keywords.items()}
