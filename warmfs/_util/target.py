"""Buffers that a download fills in place, and ways to allocate and copy large ones cheaply.

They come from the C extension if it is there. `pure_target` states the contracts.
"""

from typing import TYPE_CHECKING

from warmfs._util.extension import IMPORT_PROBLEM

if TYPE_CHECKING or IMPORT_PROBLEM:
    from warmfs._util.pure_target import Target, copy_into, new_bytes, prefer_huge_pages
else:
    from warmfs._util import _native

    Target, copy_into = _native.Target, _native.copy_into
    new_bytes, prefer_huge_pages = _native.new_bytes, _native.prefer_huge_pages

__all__ = ["Target", "copy_into", "new_bytes", "prefer_huge_pages"]
