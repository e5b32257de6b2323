"""The patterns of `--exclude`. Nothing here does I/O."""

import re
from collections.abc import Iterable

from warmfs._core.tree.paths import ancestors, compile_glob


class Exclusions:
    """Patterns as in .gitignore, without negation, matched against names below the top.

    A pattern with no slash matches at any depth, and any other from the top. One that ends with a
    slash matches only directories. All that an excluded directory holds is excluded.
    """

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._patterns: list[tuple[re.Pattern[str], bool]] = []
        for given in patterns:
            pattern = given.rstrip("/")
            anchored = "/" in pattern
            pattern = pattern.removeprefix("./").lstrip("/")
            if not {"", ".", ".."}.isdisjoint(pattern.split("/")):
                raise ValueError(f"the pattern {given!r} cannot match a name below the source")
            regex = compile_glob(pattern if anchored else f"**/{pattern}")
            self._patterns.append((regex, given.endswith("/")))

    def covers(self, name: str, is_dir: bool) -> bool:
        return any(
            ((is_dir or not only_directories) and regex.fullmatch(name))
            or any(map(regex.fullmatch, ancestors(name)))
            for regex, only_directories in self._patterns
        )
