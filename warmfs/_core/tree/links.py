"""What a tree may hold besides files and directories: symbolic links, pipes, sockets and devices.

A link to a file is copied as that file. A link to a directory is entered only on request, and the
rest has no bytes to copy. Whatever a copy leaves out is reported as `Skipped`.
"""

import os
from collections.abc import Sequence
from stat import S_IFBLK, S_IFCHR, S_IFIFO, S_IFLNK, S_IFMT, S_IFSOCK
from typing import NamedTuple

from warmfs._core.storage import Storage
from warmfs._core.tree.paths import ancestors, join
from warmfs._util.spelling import warn_caller
from warmfs.plugins import FileStat

LINKED_DIRECTORY = "a link to a directory"

_SPECIAL = {
    S_IFLNK: "a broken link",  # Any other link is described as what it points to.
    S_IFIFO: "a named pipe",
    S_IFSOCK: "a socket",
    S_IFCHR: "a device",
    S_IFBLK: "a device",
}
_NAMED_IN_A_WARNING = 5


class Skipped(NamedTuple):
    """A path that was left out. `reason` completes the sentence "It is ..."."""

    path: str
    reason: str


def special_kind(storage: Storage, stat: FileStat) -> str | None:
    """What the entry is, if it is neither a file nor a directory, nor a link to one."""
    if stat.is_dir or not storage.has_os_paths:
        return None
    return _SPECIAL.get(S_IFMT(stat.details.get("mode", 0)))


def reason_to_skip(storage: Storage, stat: FileStat, follow_links: bool) -> str | None:
    """Why a copy leaves out an entry that it finds inside a tree, or None if it takes it."""
    if not (stat.is_dir and stat.is_link):
        return special_kind(storage, stat)
    if not follow_links:
        return LINKED_DIRECTORY
    if not storage.has_os_paths:
        return "a link that cannot be checked for loops"
    return "a link that forms a loop" if _forms_a_loop(stat.path) else None


def _forms_a_loop(link: str) -> bool:
    """Whether the link's destination is, or holds, a directory on the way to the link."""
    destination = join(os.path.realpath(link), "")
    return any(
        join(os.path.realpath(above or "/"), "").startswith(destination)
        for above in ancestors(link)
    )


def warn_skipped(skipped: Sequence[Skipped]) -> None:
    """One warning for a whole call, at the line of the user's program."""
    if not (skipped := sorted(set(skipped))):
        return
    named = [f"{path!r} ({reason})" for path, reason in skipped[:_NAMED_IN_A_WARNING]]
    message = f"not copied: {', '.join(named)}"
    if more := len(skipped) - len(named):
        message += f" and {more:,} more"
    if any(reason == LINKED_DIRECTORY for _, reason in skipped):
        message += "; follow_links=True copies what linked directories hold"
    warn_caller(message)
