"""Checks a request's headers, and encodes them for libcurl."""

import re
from collections.abc import Mapping
from functools import lru_cache

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")


def header_lines(headers: Mapping[str, str]) -> bytes:
    """The lines for `Connection.start`."""
    values = "".join(headers.values())
    if "\n" in values or "\r" in values or "\0" in values:
        name = next(name for name, value in headers.items() if {"\n", "\r", "\0"} & set(value))
        raise ValueError(f"the value of the HTTP header {name!r} holds a line break")
    lines = [
        f"{name}: {value}\0" if (value := headers[name]).strip() else f"{name};\0"
        for name in _names_to_send(*headers)
    ]
    # A name without a value removes a header that libcurl would add.
    return f"Expect:\0{''.join(lines)}".encode()


@lru_cache(maxsize=256)
def _names_to_send(*names: str) -> list[str]:
    for name in names:
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError(f"{name!r} cannot be the name of an HTTP header")
    return [name for name in names if name.lower() != "expect"]
