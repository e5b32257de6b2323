"""Warnings about names that are probably misspelt."""

import sys
import warnings
from collections.abc import Iterable
from types import FrameType

_OUR_PACKAGES = ("warmfs", "fsspec")


def suggestion(name: str, known: Iterable[str], ignoring: str = "", similarity: float = 0.6) -> str:
    """A sentence to append that names the nearest of `known`, or "" if none is near.

    The prefix `ignoring` is left out of the comparison. `similarity` is the least that counts as
    near, from 0 to 1.
    """
    import difflib

    by_lower_case = {each.removeprefix(ignoring).lower(): each for each in known}
    given = name.removeprefix(ignoring).lower()
    nearest = difflib.get_close_matches(given, by_lower_case, 1, similarity)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def warn_caller(message: str) -> None:
    """Warn at the line of the user's program that led here."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _OUR_PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
