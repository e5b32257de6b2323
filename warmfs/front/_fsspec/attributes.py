"""Descriptors for the attributes of filesystems and files."""

from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

T = TypeVar("T")


class Computed(Generic[T]):
    """Like a read-only property, but an instance attribute of the same name takes its place."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        return self if instance is None else self._compute(instance)  # type: ignore[return-value]


class Option:
    """A storage option as an attribute of a filesystem. A change applies from the next call on."""

    def __init__(self, default: object = None, alias: str | None = None) -> None:
        """`alias` is another name under which the option may have been given."""
        self._default, self._alias = default, alias

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, fs: Any, owner: type | None = None) -> Any:
        if fs is None:
            return self
        options = fs._options
        value = options.get(self._name)
        if value is None:
            value = options.get(self._alias)
        if value is None and isinstance(self._default, dict):
            value = options[self._name] = {}
        if isinstance(value, dict):
            fs._recheck_options()  # The caller may be about to change it in place.
        return self._default if value is None else value

    def __set__(self, fs: Any, value: object) -> None:
        replaced = {self._alias: None} if self._alias in fs._options else {}
        fs._change_options({self._name: value} | replaced)


def forwarded_option(name: str, default: object = None) -> property:
    """A storage option as an attribute of a helper object, whose filesystem is its `_fs`."""
    return property(
        lambda self: self._fs._options.get(name, default),
        lambda self, value: self._fs._change_options({name: value}),
    )


class Missing:
    """An attribute of gcsfs or s3fs that warmfs lacks. Using it says what to do instead."""

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> "Missing":
        return self if instance is None else self.__set__(instance, None)

    def __set__(self, instance: object, value: object) -> NoReturn:
        kind = type(instance).__name__
        raise AttributeError(f"{kind!r} object has no attribute {self._name!r}: {self._advice}")
