"""Descriptors that a `KeyboardInterrupt` cannot leak.

Python raises one when a function starts or a call returns. So `number = os.open(...)` can lose its
result, and a `finally` block or an `__exit__` can be cut short before it has done anything.
"""

import os
from collections.abc import Callable
from contextlib import suppress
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
