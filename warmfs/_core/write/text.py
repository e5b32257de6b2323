"""Byte order marks, for text that is written to a file which cannot seek.

`io.TextIOWrapper` learns whether it is at the start of a file only if the file is seekable.
Otherwise it leaves out the mark of UTF-16 and UTF-32, and repeats that of "utf-8-sig" at every
append. So a write handle claims to be seekable to a wrapper that needs to know, and to nobody else.
"""

import io
from types import FrameType
from typing import Any


class TextWriter(io.TextIOWrapper):
    def __init__(self, file: Any, **options: Any) -> None:
        """This frame is what `needs_position` looks for. fsspec's wrapper has one like it."""
        # Text that waited in the wrapper would be missing from a `commit`.
        super().__init__(file, write_through=True, **options)


def needs_position(caller: FrameType | None) -> bool:
    """Whether `caller` is building a text wrapper whose encoding starts with a signature."""
    if caller is None or caller.f_code.co_name != "__init__":
        return False
    wrapper = caller.f_locals.get("self")
    encoding = wrapper.encoding if isinstance(wrapper, io.TextIOWrapper) else None
    return bool(encoding and "".encode(encoding))
