"""Arguments that loading and saving have in common."""

import os
from collections.abc import Mapping
from typing import Any

from warmfs._settings import parse_size

Url = str | os.PathLike[str]
Options = Mapping[str, Any] | None
"""Storage options."""


def parse_limit(name: str, value: int | str) -> int:
    """The bytes that the argument `name` allows."""
    try:
        size = parse_size(value)
    except ValueError as error:
        raise ValueError(f"{name}={value!r}: {error}") from None
    if not size:
        raise ValueError(f"{name} must be above 0")
    return size
