"""Checks of what an upload leaves in the store: its checksum, its parts, and nothing if aborted."""

import logging
from contextlib import suppress
from functools import partial

from warmfs._util.checksums import CRCS
from warmfs.cli._check import _logs
from warmfs.cli._check._findings import Check, Finding, failed, ok, skipped, warning
from warmfs.cli._check._scratch import IN_PARTS, ONE_REQUEST, TINY, Scratch, content
from warmfs.errors import ChecksumError
from warmfs.plugins import Capability, Writer
from warmfs.plugins._parts import BUFFER_SIZE
from warmfs.plugins.toolkit import PartWriter


def _checksum(size: int, scratch: Scratch) -> Finding:
    if Capability.LOCAL in scratch.capabilities:
        return skipped("local files have no checksums")
    name, data = f"checksum-{size}", content(size)
    try:
        scratch.put(name, data)
    except ChecksumError:
        return failed("the store reports a checksum of other bytes, so such writes fail")
    checksum = scratch.stat(name).checksum
    if not scratch.has_content(name, data):
        return failed("the file comes back with other bytes than were written")
    if checksum is None:
        return warning("none that warmfs can use, so reads go unverified")
    algorithm = checksum.algorithm.upper()
    if CRCS[checksum.algorithm].extend(data, 0) != checksum.value:
        return failed(f"the store's {algorithm} is wrong, so a whole read raises ChecksumError")
    return ok(f"the store's {algorithm} is right, and verifies whole reads")


def _send_parts(writer: Writer, data: bytes) -> None:
    """Write, and return once the store has all the parts but the last."""
    writer.write(memoryview(data))
    if isinstance(writer, PartWriter):
        writer._wait_until_fewer_than(1)  # noqa: SLF001


def _parts_round_trip(scratch: Scratch) -> Finding:
    name, data = "parts", content(BUFFER_SIZE + IN_PARTS)
    scratch.put(name, data)
    if scratch.stat(name).size != len(data) or not scratch.has_content(name, data):
        return failed("a large file comes back with other bytes than were written")
    return ok("a large file comes back as it was written")


def _parts_are_invisible(scratch: Scratch) -> Finding:
    name = "unfinished"
    with scratch.writer(name) as writer:
        _send_parts(writer, content(IN_PARTS))
        shows = scratch.exists(scratch / name) or _is_listed(scratch, name)
        writer.commit()
    if shows:
        return failed("a file shows before its commit, so readers can see half of it")
    if not scratch.exists(scratch / name):
        return failed("a file does not show after its commit")
    return ok("a file shows only after its commit")


def _is_listed(scratch: Scratch, name: str) -> bool:
    with suppress(PermissionError):
        return scratch.store.can_list and scratch / name in scratch.listing(scratch.top)
    return False


def _abort_leaves_nothing(scratch: Scratch) -> Finding:
    name, old = "aborted", content(TINY)
    scratch.put(name, old)
    with _logs.collected("warmfs", logging.WARNING) as warnings, scratch.writer(name) as writer:
        _send_parts(writer, content(IN_PARTS))
        was_listed = _upload_is_listed(scratch, name)
    if not scratch.has_content(name, old):
        return failed("an aborted write changes the file, so a failed job can destroy it")
    if refusals := _logs.failed_cancellations(warnings):
        return failed(f"its parts stay, and may be charged for: {refusals[0]}")
    if was_listed is None:
        return ok("the old file stays")
    if not was_listed:
        return warning("the old file stays, but uploads cannot be listed to see if parts stay too")
    if _upload_is_listed(scratch, name):
        return failed("the store keeps the parts of an aborted upload, and may charge for them")
    return ok("the old file stays, and no upload is left")


def _upload_is_listed(scratch: Scratch, name: str) -> bool | None:
    """None if the backend has no such listing, and False also if the store refuses it."""
    try:
        uploads = scratch.unfinished_uploads()
    except TimeoutError:
        raise
    except OSError:
        return False
    return None if uploads is None else any(each.path == scratch / name for each in uploads)


CHECKS = (
    Check("checksums", "one request", partial(_checksum, ONE_REQUEST)),
    Check("checksums", "in parts", partial(_checksum, IN_PARTS)),
    Check("parts", "round trip", _parts_round_trip),
    Check("parts", "before the commit", _parts_are_invisible),
    Check("parts", "abort", _abort_leaves_nothing),
)
