"""Fills many buffers from open files at once, as loading a checkpoint does."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from itertools import groupby
from typing import NamedTuple

from warmfs._core.read.slices import requested_ahead
from warmfs._core.read.version import Version
from warmfs.cache._gather import Span
from warmfs.cache._verify import Verifier
from warmfs.front._reader import ReadFile


class Piece(NamedTuple):
    """`out`, a flat writable view of bytes, is to hold what `file` has from `offset`."""

    file: ReadFile
    offset: int
    out: memoryview


def read_pieces(
    pieces: Sequence[Piece], *, keep: bool = False, on_done: Callable[[int], object] | None = None
) -> None:
    """Fill every piece, with parallel requests straight into the buffers.

    Cached blocks are used, but only `keep` adds any to this process's cache. `on_done` gets each
    piece's index once it is filled, on this thread. A file that is read from end to end is checked
    against the store's checksum. After a return or an error, nothing writes to the buffers.
    """
    versions: dict[str, Version] = {}
    spans = []
    for index, (file, offset, out) in enumerate(pieces):
        if offset < 0 or offset + len(out) > file.size:
            raise ValueError(f"bytes {offset} to {offset + len(out)} lie outside {file.path!r}")
        if out:
            version = versions.setdefault(file._version.key, file._version)
            spans.append(Span(version, offset, out, index))
        elif on_done:
            on_done(index)
    rank = {key: position for position, key in enumerate(versions)}
    spans.sort(key=lambda span: (rank[span.source.key], span.start))
    ends = {span.tag: span.stop for span in spans}
    verifiers = {
        key: _verifier(versions[key], list(group))
        for key, group in groupby(spans, lambda span: span.source.key)
    }
    for blocks, group in groupby(spans, lambda span: versions[span.source.key].store.blocks):
        fill = _through_cache if keep and blocks.enabled and not blocks.shared else blocks.gather
        with closing(fill(list(group))) as done:
            for span in done:
                if verifier := verifiers[span.source.key]:
                    verifier.feed(span.start, span.out)
                if on_done and span.stop == ends[span.tag]:
                    on_done(span.tag)


def _verifier(version: Version, spans: list[Span]) -> Verifier | None:
    """One that has been fed the header, if the spans cover all the rest of the file."""
    reached = header = spans[0].start
    for span in spans:
        if span.start > reached:
            return None
        reached = max(reached, span.stop)
    blocks = version.store.blocks
    cached = all(
        blocks.has(version, at) for at in range(0, header, blocks.block_size or header + 1)
    )
    verifier = version.verifier() if reached == version.size and cached else None
    if verifier:
        blocks.read(version, 0, header, None, verifier)
    return verifier


def _through_cache(spans: Sequence[Span]) -> Generator[Span, None, None]:
    for _, group in groupby(spans, lambda span: span.source.key):
        by_range: dict[tuple[int, int], list[Span]] = {}
        for span in group:
            by_range.setdefault((span.start, span.stop), []).append(span)
        version = span.source
        assert isinstance(version, Version)
        for bounds in requested_ahead(version, by_range):
            for span in by_range[bounds]:
                version.store.blocks.read_into(version, span.start, span.out)
                yield span
