"""Descriptors that a `KeyboardInterrupt` cannot leak.

Python raises one when a function starts or a call returns. So `number = os.open(...)` can lose its
result, and a `finally` block or an `__exit__` can be cut short before it has done anything.

The code here chains built-ins with `map`, so that two steps, such as opening a file and storing its
number, happen inside one call of C code, where no interrupt can come between them.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import starmap
from typing import TypeVar

T = TypeVar("T")


class Descriptor:
    """Create it first, and open it inside the code that `clean_up_after` guards."""

    def __init__(self) -> None:
        self._open: list[int] = []

    @property
    def number(self) -> int:
        """-1 unless it is open."""
        return next(iter(self._open), -1)

    def open(self, path: str, flags: int, mode: int = 0o777) -> int:
        self._open.extend(map(os.open, [path], [flags], [mode]))  # One call opens it and stores it.
        return self.number

    def close(self) -> None:
        """May be called again."""
        with suppress(IndexError, OSError):
            next(map(os.close, starmap(self._open.pop, [()])))  # One call forgets it and closes it.


def with_open(path: str, flags: int, directory: int | None, work: Callable[[int], T]) -> T:
    """Call `work` with a descriptor of `path`, which is relative to `directory`, and close that.

    A file that it creates is private.
    """
    opened: list[int] = []
    try:
        opened.extend(map(partial(os.open, path, flags, dir_fd=directory), [0o600]))
        return work(opened[0])
    finally:
        if opened:
            os.close(opened[0])


class _SelfClosing(int):
    # This binds `os.close` without Python code, in which a `KeyboardInterrupt` would be lost.
    __del__ = property(partial(partial, os.close))


def open_until_garbage(path: str, flags: int, directory: int | None) -> int:
    """A descriptor that is closed when this very object is freed, and must not be closed before."""
    return next(map(_SelfClosing, map(partial(os.open, path, flags, dir_fd=directory), [0o600])))


def clean_up_after(work: Callable[[], T], clean_up: Callable[[], object]) -> T:
    """As `try` and `finally`, but a `clean_up` that is interrupted runs again."""
    try:
        try:
            return work()
        finally:
            clean_up()
    except BaseException:
        clean_up()
        raise
