"""Checks that listings are current, complete and exact."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from warmfs.cli._check._findings import Check, Finding, failed, ok, skipped, warning
from warmfs.cli._check._scratch import ONE_REQUEST, TINY, Scratch, content
from warmfs.errors import FileChangedError
from warmfs.plugins import Capability, ListRequest

_PAGE_SIZE, _PAGED_FILES = 2, 7

# A careless store or proxy decodes, trims or folds these, and so takes one for another.
_AWKWARD_NAMES = (
    "a b", "a+b", "a%20b", "a%2Fb", "100%", "a#1", "a?x=1&y", "[ab]*", "<a>&amp;'\"", " edge ",
    "dot.", "case", "CASE", "\u00e9", "e\u0301", "日本🙂",
)  # fmt: skip


def _listing_is_current(scratch: Scratch) -> Finding:
    name = "listed"
    for change, size in (("new", 1), ("replaced", 2), ("deleted", None)):
        if size is None:
            scratch.delete(name)
        else:
            scratch.put(name, content(size))
        entry = scratch.listing(scratch.top).get(scratch / name)
        if (entry and entry.size) != size:
            return failed(
                f"a listing is out of date about a {change} file, so ls, glob and the cache can be"
            )
    return ok("a new, a replaced and a deleted file show at once")


def _paging(scratch: Scratch) -> Finding:
    scratch.make_directory(scratch / "pages")
    names = [f"pages/{number}" for number in range(_PAGED_FILES)]
    for name in names:
        scratch.put(name, content(1))
    expected = [scratch / name for name in names]
    counts = []
    for recursive in {False, Capability.RECURSIVE_LIST in scratch.capabilities}:
        request = ListRequest(scratch / "pages", recursive=recursive, limit=_PAGE_SIZE)
        pages = list(scratch.pages(request))
        found = [entry.path for page in pages for entry in page.entries if not entry.is_dir]
        if set(found) != set(expected):
            return failed(
                f"the pages hold {len(set(found))} names for {len(expected)} files, so ls, "
                "cp -r and sync can miss files"
            )
        if len(found) > len(expected):
            return warning("the pages repeat a name")
        counts.append(len(pages))
    if max(counts) == 1:
        return skipped(f"the store sends one page, although asked for {_PAGE_SIZE} names a page")
    return ok(f"{max(counts)} pages hold each of {len(expected)} files once")


def _listing_agrees_with_stat(scratch: Scratch) -> Finding:
    files = {f"agrees-{size}": content(size) for size in (0, TINY, ONE_REQUEST)}
    for name, data in files.items():
        scratch.put(name, data)
    listed = scratch.listing(scratch.top)
    for name, data in files.items():
        entry, stat = listed.get(scratch / name), scratch.stat(name)
        if entry is None or not entry.size == stat.size == len(data):
            return failed("a listing and stat differ on a file's size, so reads can be cut short")
        if entry.version != stat.version:
            # A recent local file has two spellings of its version, and either can be read.
            with suppress(FileChangedError):
                if scratch.read(name, 0, 1, entry.version).version == entry.version:
                    continue
            return failed(
                "a listing and stat differ on a file's version, so reads after a listing can "
                "raise FileChangedError"
            )
    return ok("sizes and versions are the same in both")


def _awkward_names(scratch: Scratch) -> Finding:
    scratch.make_directory(scratch / "names")
    stored, refused = {}, []
    for name in _AWKWARD_NAMES:
        try:
            scratch.put(f"names/{name}", data := content(TINY))
            stored[name] = data
        except TimeoutError:
            raise
        except OSError:
            refused.append(name)
    listed = scratch.listing(scratch / "names")
    wrong = [
        name
        for name, data in stored.items()
        if scratch / f"names/{name}" not in listed or not scratch.has_content(f"names/{name}", data)
    ]
    if wrong:
        return failed(f"such files get another name, or replace another file: {_spell(wrong)}")
    if refused:
        return warning(f"the store refuses these names, with an error: {_spell(refused)}")
    return ok(f"{len(stored)} names with spaces, %, # and Unicode stay exact")


def _spell(names: list[str]) -> str:
    return ", ".join(map(ascii, names))


def _if_it_lists(check: Callable[[Scratch], Finding], scratch: Scratch) -> Finding:
    return check(scratch) if scratch.store.can_list else skipped("the backend cannot list")


CHECKS = tuple(
    Check("listings", name, partial(_if_it_lists, check))
    for name, check in {
        "after a write": _listing_is_current,
        "paging": _paging,
        "agreement with stat": _listing_agrees_with_stat,
        "awkward names": _awkward_names,
    }.items()
)
