"""Paths and glob patterns, as text. Nothing here does I/O.

A path is normalised: it has no scheme, and no trailing slash unless it is the root "/".
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from warmfs.plugins import FileStat

_WILDCARD = re.compile(r"[*?\[]")
_TOKEN = re.compile(r"\[(?P<negated>!?+)(?P<members>\]?+[^\]]*)\]|.", re.S)
_MEMBER = re.compile(r"(.)(?:-(.))?", re.S)


class Location(NamedTuple):
    """What a user's path or URL says, once it is parsed."""

    path: str
    revision: str | None
    """The kept version that was asked for."""
    slash: bool
    """It ended with a slash, so only a directory will do."""
    literal: str
    """`path` before a revision was split off. Use it for a directory, which has no revisions."""

    @classmethod
    def of(cls, path: str, slash: bool = False) -> "Location":
        """A normalised path, taken literally."""
        return cls(path, None, slash, path)


def join(directory: str, name: str) -> str:
    return directory + name if directory in ("", "/") else f"{directory}/{name}"


def below(directory: str, path: str) -> str:
    """`path` relative to `directory`, which must contain it."""
    return path[len(join(directory, "")) :]


def parent(path: str) -> str:
    """Empty for a path at the top level, whatever the store calls its root."""
    return path.rpartition("/")[0]


def basename(path: str) -> str:
    return path.rpartition("/")[2]


def ancestors(path: str) -> list[str]:
    return [path[:index] for index, character in enumerate(path) if character == "/"]


def object_key(stat: FileStat) -> str:
    """The path, with a slash after it for a directory. An object store sorts its listings by it."""
    return stat.path + "/" if stat.is_dir else stat.path


def common_path(paths: Iterable[str]) -> str:
    """The leading names that all the paths share. Unlike `posixpath`, this keeps "a//b" as is."""
    shared = []
    for names in zip(*(path.split("/") for path in paths), strict=False):
        if len(set(names)) > 1:
            break
        shared.append(names[0])
    return "/".join(shared)


def fold(path: str) -> str:
    """Equal for paths that differ only in case or Unicode form. Some disks treat those as one."""
    return unicodedata.normalize("NFD", path).casefold()


def has_wildcard(path: str) -> bool:
    return _WILDCARD.search(path) is not None


def literal_prefix(pattern: str) -> str:
    """The text before the first wildcard."""
    return _WILDCARD.split(pattern, maxsplit=1)[0]


def compile_glob(pattern: str) -> re.Pattern[str]:
    """An expression to `fullmatch` paths with, by fsspec's rules.

    `*`, `?`, `[a-z]` and `[!a]` match within one name, a leading dot included. `**` stands for any
    number of directories, and at the end for anything.
    """
    *directories, last = pattern.split("/")
    parts = ["(?:.+/)?" if name == "**" else _translate(name) + "/" for name in directories]
    parts.append(".*" if last == "**" else _translate(last))
    return re.compile("".join(parts), re.S)


def _translate(name: str) -> str:
    if name == "*":
        return "[^/]+"  # Not the empty name in "a//b", nor the one after a directory's slash.
    if "**" in name:
        raise ValueError("Invalid pattern: '**' can only be an entire path component")
    return "".join(map(_translate_token, _TOKEN.finditer(name)))


def _translate_token(token: re.Match[str]) -> str:
    if token["members"] is None:
        return {"*": "[^/]*", "?": "[^/]"}.get(token[0]) or re.escape(token[0])
    ranges = "".join(
        f"{re.escape(low)}-{re.escape(high or low)}"
        for low, high in _MEMBER.findall(token["members"])
        if low <= (high or low)
    )
    if token["negated"]:
        return f"[^/{ranges}]"
    return f"(?!/)[{ranges}]" if ranges else "(?!)"


def common_prefix(names: Sequence[str]) -> str:
    """The characters that all `names` start with. Python 3.15 deprecates `os.path.commonprefix`."""
    first, last = min(names), max(names)
    differences = (index for index, character in enumerate(first) if character != last[index])
    return first[: next(differences, len(first))]
