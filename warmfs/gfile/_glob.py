"""TensorFlow's patterns, which are C's `fnmatch`. Python's has no escapes and no "[^a]"."""

import os
import re
from collections.abc import Iterable
from functools import partial

from warmfs._core.tree.namespace import bulk
from warmfs._core.tree.paths import join
from warmfs.gfile._paths import Located, Path, locate, text
from warmfs.gfile._translate import translated

_IN_FLIGHT = 32

_SPECIAL = re.compile(r"[*?[\\]")
_MEMBER = r"\[:[a-z]+:\]|\\.|[^\]\\]"
_TOKEN = re.compile(rf"\[(?P<negated>[!^]?+)(?P<set>(?:\]|{_MEMBER})(?>{_MEMBER})*+)\]|\\?.", re.S)
_SET_ITEM = re.compile(r"\[:([a-z]+):\]|\\?(.)(?:-\\?(.))?", re.S)
_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t-\r",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}


@translated
def glob(pattern: Path | Iterable[Path]) -> list[str]:
    """The paths that match a pattern, sorted, or those of each pattern in turn.

    `*`, `?`, `[a-z]` and `[^a]` match within one name, a leading dot included, so `**` is `*`.
    A backslash makes the next character literal.
    """
    patterns = [pattern] if isinstance(pattern, str | bytes | os.PathLike) else pattern
    return [path for each in patterns for path in _matches(text(each))]


def _matches(pattern: str) -> list[str]:
    special = _SPECIAL.search(pattern)
    if not special:
        return [pattern] if pattern and locate(pattern).find() else []
    cut = pattern.rfind("/", 0, special.start()) + 1
    spelled = pattern[:cut] or "./"
    top = locate(spelled)
    parts = pattern[cut:].rstrip("/").split("/")
    # One level at a time, so that only the directories that match are listed.
    found = [""]
    for depth, part in enumerate(parts, 1):
        last = depth == len(parts)
        if _SPECIAL.search(part) or last:
            step = partial(_step, top, part, last)
            levels = map(step, found) if len(found) == 1 else bulk.map(step, found, _IN_FLIGHT)
            found = [name for level in levels for name in level]
        else:
            found = [f"{below}{part}/" for below in found]
    return sorted({spelled + name for name in found})


def _step(top: Located, part: str, last: bool, below: str) -> list[str]:
    """What matches `part` in the directory `below`. Unless `last`, directories, ending in "/"."""
    special = _SPECIAL.search(part)
    try:
        if not special:
            return [below + part] if Located(top.fs, join(top.path, below + part)).find() else []
        directory = Located(top.fs, join(top.path, below[:-1]) if below else top.path)
        children = directory.children(part[: special.start()])
    except (FileNotFoundError, NotADirectoryError):
        return []
    except PermissionError:
        if below and top.is_local:  # As in a shell, "lost+found" does not spoil "/mnt/*/data".
            return []
        raise
    matches = compile_name(part).fullmatch
    return [
        below + name + ("" if last else "/")
        for name, entry in children
        if (last or entry.is_dir) and matches(name)
    ]


def compile_name(pattern: str) -> re.Pattern[str]:
    """The expression for the pattern of one name."""
    runs = [""]
    for token in _TOKEN.finditer(pattern):
        if token[0] == "*":
            runs.append("")
        elif token["set"]:
            runs[-1] += _set(token["set"], bool(token["negated"]))
        else:
            runs[-1] += {"?": ".", "\\": "(?!)"}.get(token[0]) or re.escape(token[0][-1])
    first, *rest = runs
    # Each run between two stars takes its earliest match, with no backtracking. That loses no
    # match, and keeps the time linear.
    middle = "".join(f"(?>.*?{run})" for run in rest[:-1])
    return re.compile(first + middle + (f".*{rest[-1]}" if rest else ""), re.S)


def _set(members: str, negated: bool) -> str:
    ranges = ""
    for name, low, high in _SET_ITEM.findall(members):
        if name:
            if name not in _CLASSES:
                return "(?!)"
            ranges += _CLASSES[name]
        elif low <= (high or low):
            ranges += f"{re.escape(low)}-{re.escape(high)}" if high else re.escape(low)
    if not ranges:
        return "." if negated else "(?!)"
    return f"[{'^' * negated}{ranges}]"
