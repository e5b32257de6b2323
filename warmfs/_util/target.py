"""Buffers that a download fills in place, and ways to allocate and copy large ones cheaply."""

from warmfs._util.pure_target import Target, copy_into, new_bytes, prefer_huge_pages

__all__ = ["Target", "copy_into", "new_bytes", "prefer_huge_pages"]
