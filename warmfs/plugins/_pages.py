"""Follows a listing from page to page, and notices when it would never end."""

import errno
from collections import Counter
from collections.abc import Callable, Iterator

from warmfs.plugins._backend import FileStat, Page

# A store that is short of time may send an empty page and ask for the same token again.
_MAX_EMPTY_REPEATS = 16


def all_entries(fetch: Callable[[str | None], Page], path: str) -> Iterator[FileStat]:
    for page in all_pages(fetch, path):
        yield from page.entries


def all_pages(fetch: Callable[[str | None], Page], path: str) -> Iterator[Page]:
    """Yield each page. `fetch` is called with None, and then with each next token."""
    token: str | None = None
    seen: Counter[str] = Counter()
    while True:
        page = fetch(token)
        token = page.next_token
        if token is not None:
            if seen[token] > (0 if page.entries else _MAX_EMPTY_REPEATS):
                message = "the store repeated a page token, so the listing would never end"
                raise OSError(errno.EPROTO, message, path)
            seen[token] += 1
        yield page
        if token is None:
            return
