"""Checks that a read gives the bytes of one version."""

import logging
from contextlib import suppress

from warmfs.cli._check import _logs
from warmfs.cli._check._findings import Check, Finding, failed, ok, warning
from warmfs.cli._check._scratch import TINY, Scratch, content
from warmfs.errors import FileChangedError

# Even without a cache a handle buffers 1 MiB, and the second read has to reach the store.
_BEYOND_BUFFER = 2 * 1024 * 1024


def _handle_keeps_its_version(scratch: Scratch) -> Finding:
    name, old, new = "handle", content(_BEYOND_BUFFER), content(_BEYOND_BUFFER)
    scratch.put(name, old)
    with scratch.place.fs.open(scratch / name, "rb") as file:
        if file.read(TINY) != old[:TINY]:
            return failed("a read gives other bytes than were written")
        scratch.put(name, new)
        with suppress(FileChangedError):
            file.seek(-TINY, 2)
            if file.read(TINY) != old[-TINY:]:
                return failed("an open file gives bytes of two versions if it is replaced")
    if not scratch.has_content(name, new):
        return failed("a replaced file still gives its old bytes, so reads can be stale")
    return ok("an open file never mixes two versions")


def _pinned_read(scratch: Scratch) -> Finding:
    name, old = "pinned", content(TINY)
    scratch.put(name, old)
    version = scratch.stat(name).version
    try:
        if scratch.read(name, 100, 200, version).data != old[100:200]:
            return failed("a read of a range gives the wrong bytes")
    except FileChangedError:
        return failed("the store refuses a read of the current version, so large reads fail")
    scratch.put(name, content(TINY))
    if scratch.stat(name).version == version:
        return failed("a file keeps its version when it is replaced, so the cache can be stale")
    # The backend raises the same error whether the store has refused, or has sent another version.
    with _logs.collected("warmfs.requests", logging.DEBUG) as requests:
        try:
            received = scratch.read(name, 100, 200, version)
        except FileChangedError:
            if not {200, 206}.intersection(_logs.statuses(requests)):
                return ok("a read of a replaced version is refused")
        else:
            if received.data == old[100:200]:
                return ok("a read of a replaced version gives that version")
            if received.version == version:
                return failed("new bytes are served as the old version, so reads can mix the two")
    return warning(
        "the store ignores the version that a read asks for. Reads stay right, since warmfs "
        "compares the version of each reply"
    )


CHECKS = (
    Check("pinning", "open file", _handle_keeps_its_version),
    Check("pinning", "pinned read", _pinned_read),
)
