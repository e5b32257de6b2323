"""A listed object's `details`, in less than half the memory of a dict.

A listing may hold millions of objects, and most of what the store says of each is either the same
for all, or follows from its name and generation.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from warmfs.filesystems.gcs._resources import Resource, parse_time

_TIMES = {"mtime": "updated", "ctime": "timeCreated"}


class _Pattern(NamedTuple):
    """Text that holds an object's name, and perhaps its generation after that."""

    head: str
    spell: Callable[[str], str]
    middle: str
    tail: str | None
    """What follows the generation, or None if there is no generation."""

    def fill(self, name: str, generation: str) -> str:
        start = f"{self.head}{self.spell(name)}{self.middle}"
        return start if self.tail is None else f"{start}{generation}{self.tail}"


class _Layout(NamedTuple):
    """What the objects of a page have in common."""

    indexes: dict[str, int]
    """Every key, with its place among an object's own values, or -1."""
    shared: dict[str, Any]
    patterns: dict[str, _Pattern]


class ListedDetails(Mapping[str, Any]):
    __slots__ = ("_layout", "_path", "_values")

    def __init__(self, layout: _Layout, path: str, values: tuple[Any, ...]) -> None:
        self._layout = layout
        self._path = path
        self._values = values

    def __getitem__(self, key: str) -> Any:
        layout = self._layout
        if (index := layout.indexes[key]) >= 0:
            return self._values[index]
        if key in layout.patterns:
            return layout.patterns[key].fill(self._path.partition("/")[2], self["generation"])
        return parse_time(self[_TIMES[key]]) if key in _TIMES else layout.shared[key]

    def __contains__(self, key: object) -> bool:
        return key in self._layout.indexes

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.indexes)

    def __len__(self) -> int:
        return len(self._layout.indexes)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Packer:
    """Packs the details of the objects of one page."""

    _SHARED = ("kind", "bucket", "storageClass", "contentType", "metageneration")

    def __init__(self) -> None:
        self._layouts: dict[tuple[Any, ...], tuple[_Layout, list[str]]] = {}

    def pack(self, path: str, details: Resource) -> Mapping[str, Any]:
        """A mapping that equals `details`, which is returned itself if it fits no pattern."""
        name, generation = path.partition("/")[2], details["generation"]
        shape = (*details, *[str(details.get(key)) for key in self._SHARED])
        if shape not in self._layouts:
            self._layouts[shape] = self._lay_out(name, details)
        layout, own = self._layouts[shape]
        for key, pattern in layout.patterns.items():
            if pattern.fill(name, generation) != details[key]:
                return details
        equal: dict[str, str] = {}  # An object's several times are usually the same.
        values = [details[key] for key in own]
        values = [equal.setdefault(v, v) if type(v) is str else v for v in values]
        return ListedDetails(layout, path, tuple(values))

    def _lay_out(self, name: str, details: Resource) -> tuple[_Layout, list[str]]:
        shared = {key: details[key] for key in self._SHARED if key in details}
        generation, bucket = details["generation"], details.get("bucket")
        candidates = {
            "id": _Pattern(f"{bucket}/", str, "/", ""),
            "selfLink": _Pattern(_link_head(details.get("selfLink")), _escape, "", None),
            "mediaLink": _Pattern(
                _link_head(details.get("mediaLink")), _escape, "?generation=", "&alt=media"
            ),
        }
        patterns = {
            key: pattern
            for key, pattern in candidates.items()
            if pattern.fill(name, generation) == details.get(key)
        }
        derived = {*shared, *patterns, *(key for key in _TIMES if details.get(_TIMES[key]))}
        own = [key for key in details if key not in derived]
        indexes = dict.fromkeys(details, -1) | {key: index for index, key in enumerate(own)}
        return _Layout(indexes, shared, patterns), own


def _link_head(link: object) -> str:
    return f"{str(link).rpartition('/')[0]}/"


def _escape(name: str) -> str:
    return quote(name, safe="")
