"""Judges the history of one file. No I/O, no clock.

A write takes effect at some moment between its call and its return. So a version can be current
from when its write began, and is surely gone once a later write has been acknowledged. Of two
overwrites, one is later if it began after the other had returned; the order of appends is the one
that the file shows at the end.

A read must fit a version that could be current during it, or up to `max_age` before it. That
allowance is not given for the reader's own writes, for absence, or for a write's condition.
"""

import math
import zlib
from functools import cached_property, partial

from tests.soak.content import content, stamp_at
from tests.soak.history import Piece, Read, Violation

_MAY_SHOW = ("acknowledged", "unknown", "in doubt", "interrupted")
_WRITES_SHOWN = 8


class Version:
    """One content, or with a `size` of None, absence. `later` are the writes that replace it."""

    def __init__(self, size, make, later, write=None):
        self.size, self._make, self.write = size, make, write
        self.born = write.began if write else -math.inf
        self.gone_for = {}
        """By process, when it was first told that a write of its own had replaced this."""
        for each in later:
            if each.outcome == "acknowledged":
                known = self.gone_for.get(each.process, math.inf)
                self.gone_for[each.process] = min(known, each.ended)
        self.gone = min(self.gone_for.values(), default=math.inf)

    @cached_property
    def data(self):
        return self._make()

    def possible(self, read, max_age):
        return (
            self.born <= read.ended
            and self.gone >= read.began - max_age
            and self.gone_for.get(read.process, math.inf) >= read.began
        )

    def fits(self, read):
        if self.size is None or not read.found:
            return self.size is None and not read.found
        return read.size in (None, self.size) and all(map(self.holds, read.pieces))

    def holds(self, piece):
        start, stop, _ = slice(piece.start, piece.stop).indices(self.size)
        if piece.line:
            stop = self.data.find(b"\n", start, stop) + 1 or stop
        if max(stop - start, 0) != piece.size:
            return False
        return zlib.crc32(memoryview(self.data)[start:stop]) == piece.crc


def check(first, last, writes, reads, max_age):
    """The violations in the history of a file that held `first`, and in the end `last`.

    None stands for absence. A file is either only appended to, or never.
    """
    if any(write.call == "append" for write in writes):
        order, violations = _order_of_appends(first, last, writes)
        if violations:
            return violations
        versions = _prefixes(first, last, order)
    else:
        versions, violations = _overwrites(first, writes), []
    judge = _Judge(versions, writes, max_age)
    violations += judge.ending(last)
    for read in reads:
        violations += judge.read(read)
    for write in writes:
        violations += judge.condition(write)
    return violations


def _size(data):
    return None if data is None else len(data)


def _version_of(write, later):
    size = None if write.call == "delete" else write.size
    return Version(size, partial(content, write.stamp, write.size), later, write)


def _overwrites(first, writes):
    return [Version(_size(first), lambda: first, writes)] + [
        _version_of(write, [each for each in writes if each.began > write.ended])
        for write in writes
        if write.outcome in _MAY_SHOW
    ]


def _prefixes(first, last, order):
    versions, size = [Version(_size(first), lambda: first, order)], len(first or b"")
    for count, write in enumerate(order, 1):
        size += write.size
        versions.append(Version(size, lambda size=size: last[:size], order[count:], write))
    return versions


def _order_of_appends(first, last, writes):
    by_stamp = {write.stamp: write for write in writes}
    order, violations = [], []
    data, offset = last or b"", len(first or b"")
    if not data.startswith(first or b""):
        return order, [Violation("lost write", f"an append to {writes[0].file} lost its start")]
    while offset < len(data):
        write = by_stamp.get(stamp_at(data, offset))
        if write is None or not data.startswith(content(write.stamp, write.size), offset):
            detail = f"{writes[0].file} holds no whole append at {offset} of {len(data)}: {write}"
            return order, [Violation("wrong bytes", detail)]
        if write.outcome not in _MAY_SHOW:
            violations.append(Violation(f"{write.outcome} write shows", str(write)))
        elif write in order:
            violations.append(Violation("applied twice", str(write)))
        elif any(earlier.began > write.ended for earlier in order):
            violations.append(Violation("out of order", str(write)))
        order.append(write)
        offset += write.size
    lost = [write for write in writes if write.outcome == "acknowledged" and write not in order]
    return order, violations + [Violation("lost write", str(write)) for write in lost]


class _Judge:
    def __init__(self, versions, writes, max_age):
        self._versions, self._writes, self._max_age = versions, writes, max_age
        self._replaced = {}
        """For each version, the conditional write that replaced it."""

    def ending(self, last):
        file = self._writes[0].file if self._writes else None
        pieces = () if last is None else (Piece.of(last),)
        read = Read(file, 0, "the store itself", math.inf, math.inf, last is not None, None, pieces)
        if self._matches(read, 0):
            return []
        rule, detail = self._explain(read)
        return [
            Violation("lost write" if rule in ("stale read", "false absence") else rule, detail)
        ]

    def read(self, read):
        violations = []
        # A listing may be cached, and so may lack a new file. No other absence may be.
        max_age = self._max_age if read.found or read.call == "ls" else 0
        if read.found is not None and not self._matches(read, max_age):
            rule, detail = self._explain(read)
            violations.append(Violation(rule, detail + self._writes_before(read.ended)))
        if read.changed_at is not None and not self._changed(read, read.changed_at):
            violations.append(Violation("false change", str(read)))
        return violations

    def condition(self, write):
        """Whether the store was right to accept or to refuse."""
        seen = Read(write.file, write.process, write.call, write.began, write.ended)
        if write.outcome == "refused":
            if write.call == "replace":
                right = self._changed(write.base, write.ended)
            else:
                right = self._matches(seen._replace(found=write.call == "create"), 0)
            return [] if right else [Violation("false refusal", str(write))]
        if write.outcome != "acknowledged" or write.call not in ("create", "replace"):
            return []
        if write.base:
            seen = seen._replace(size=write.base.size, pieces=write.base.pieces)
        bases = self._matches(seen._replace(found=write.call == "replace"), 0)
        if not bases:
            return [Violation("condition ignored", str(write))]
        # Until a write has returned, a retry of it may bring its content back.
        if len(bases) == 1 and (not bases[0].write or bases[0].write.ended < write.began):
            rival = self._replaced.setdefault(bases[0], write)
            if rival is not write:
                return [Violation("condition ignored", f"both {rival} and {write}")]
        return []

    def _matches(self, read, max_age):
        return [each for each in self._versions if each.possible(read, max_age) and each.fits(read)]

    def _changed(self, read, by):
        return any(
            write.outcome in _MAY_SHOW
            and write.began <= by
            and write.ended >= read.began - (write.process != read.process) * self._max_age
            for write in self._writes
        )

    def _writes_before(self, moment):
        writes = sorted((w for w in self._writes if w.began <= moment), key=lambda w: w.began)
        return "".join(
            f"\n  {w.began:.4f} to {w.ended:.4f}: {w.call} {w.stamp:012x} of {w.size} bytes "
            f"in process {w.process}, {w.outcome}"
            for w in writes[-_WRITES_SHOWN:]
        )

    def _explain(self, read):
        if not read.found:
            gone = [each.gone for each in self._versions if each.size is None]
            since = max((moment for moment in gone if moment < read.began), default=-math.inf)
            return Violation("false absence", f"{read}, {read.began - since:.3f} s after it came")
        fitting = [each for each in self._versions if each.fits(read)]
        if old := [each for each in fitting if each.born <= read.ended]:
            version = max(old, key=lambda each: each.gone)
            own = version.gone_for.get(read.process, math.inf) < read.began
            return Violation(
                "stale read",
                f"{read} shows {version.write or 'the first content'}, replaced "
                f"{read.began - version.gone:.3f} s before{', also by the reader' if own else ''}",
            )
        for write in self._writes:
            during = write.began <= read.ended
            if during and write.outcome not in _MAY_SHOW and _version_of(write, []).fits(read):
                return Violation(f"{write.outcome} write shows", f"{read} shows {write}")
        return Violation("wrong bytes", f"{read} is no version that the file had by then")
