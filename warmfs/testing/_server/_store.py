"""Buckets, generations, preconditions and listing: the service's rules, apart from HTTP."""

import base64
import heapq
import json
import re
import threading
import time
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

from warmfs.testing._server._content import Content
from warmfs.testing._server._messages import Json, Refusal, integer

_BUCKET_NAME = re.compile(r"[a-z0-9]([a-z0-9._-]{0,220}[a-z0-9])?")
_MAX_FOLDER_DEPTH = 50


@dataclass(frozen=True, slots=True)
class Object:
    """One generation of an object."""

    bucket: str
    name: str
    generation: int
    """Microseconds since the epoch at its creation."""
    content: Content
    fields: Json
    """What a client may set, by the JSON API's names."""
    updated: float
    metageneration: int = 1
    components: int | None = None
    deleted: float | None = None
    """When it stopped being the live generation."""

    @property
    def etag(self) -> str:
        """As the JSON API gives it."""
        return base64.b64encode(f"{self.generation}/{self.metageneration}".encode()).decode()

    @property
    def xml_etag(self) -> str:
        content = self.content
        return f'"{content.md5().hex()}"' if content.has_md5 else f'"{self.generation:032x}-1"'


PRECONDITION_FAILED = "At least one of the pre-conditions you specified did not hold."


class Conditions(NamedTuple):
    """Preconditions. A missing object has generation 0."""

    generation_match: int | None = None
    generation_not_match: int | None = None
    metageneration_match: int | None = None
    metageneration_not_match: int | None = None

    @classmethod
    def parse(cls, values: Mapping[str, object], prefix: str = "if") -> "Conditions":
        return cls(
            *[
                integer(values[key], key) if (key := prefix + suffix) in values else None
                for suffix in _CONDITION_SUFFIXES
            ]
        )

    def check(self, found: Object | None) -> None:
        generation, metageneration = (found.generation, found.metageneration) if found else (0, -1)
        if (
            self.generation_match not in (None, generation)
            or self.metageneration_match not in (None, metageneration)
            or (found is None and self.generation_not_match is not None)
        ):
            raise Refusal(412, PRECONDITION_FAILED)
        if self.generation_not_match == generation or self.metageneration_not_match == (
            metageneration
        ):
            raise Refusal(304, "Not Modified")


_CONDITION_SUFFIXES = (
    "GenerationMatch",
    "GenerationNotMatch",
    "MetagenerationMatch",
    "MetagenerationNotMatch",
)


class Target(NamedTuple):
    """Where a write goes, and on what terms."""

    bucket: str
    name: str
    fields: Json
    conditions: Conditions = Conditions()
    may_overwrite: bool = True
    rate_limited: bool = True


class Query(NamedTuple):
    """What to list."""

    prefix: str = ""
    delimiter: str = ""
    start: str = ""
    end: str = ""
    trailing_delimiter: bool = False
    versions: bool = False
    folders: bool = False
    """Include a hierarchical bucket's empty folders among the prefixes."""


class Page(NamedTuple):
    objects: list[Object]
    prefixes: list[str]
    token: str | None


@dataclass
class Bucket:
    name: str
    versioning: bool = False
    requester_pays: bool = False
    hierarchical: bool = False
    write_interval: float = 0.0
    """The fewest seconds between two writes to one name."""
    created: float = field(default_factory=time.time)
    generations: dict[str, list[Object]] = field(default_factory=dict)
    """Oldest first, never empty. Only the last can be live."""
    names: list[str] = field(default_factory=list)
    """The keys of `generations`, sorted. Code points sort as their UTF-8 does."""
    folders: dict[str, float] = field(default_factory=dict)
    """When each folder of a hierarchical bucket was created, by its name, which ends in "/"."""

    def live(self, name: str) -> Object | None:
        history = self.generations.get(name)
        return history[-1] if history and history[-1].deleted is None else None

    def names_in(self, folder: str) -> list[str]:
        """The names of the objects at any depth in a folder, its own marker included."""
        # "0" is the character after "/".
        return self.names[
            bisect_left(self.names, folder) : bisect_left(self.names, f"{folder[:-1]}0")
        ]

    def folders_in(self, prefix: str) -> list[str]:
        return sorted(name for name in self.folders if name.startswith(prefix))

    def add_folders(self, name: str) -> None:
        """Create each folder that a "/" in `name` stands for."""
        if name.count("/") > _MAX_FOLDER_DEPTH:
            raise Refusal(400, f"Folders can be nested at most {_MAX_FOLDER_DEPTH} deep.")
        for folder in folders_above(name):
            self.folders.setdefault(folder, time.time())

    def rename_folder(self, source: str, target: str) -> None:
        """Only names change: the objects keep their generations."""
        for old in self.folders_in(source):
            self.folders[target + old[len(source) :]] = self.folders.pop(old)
        for old in self.names_in(source):
            new = target + old[len(source) :]
            self.generations[new] = [replace(item, name=new) for item in self.generations.pop(old)]
        self.names[:] = sorted(self.generations)

    def entries(self, query: Query, position: tuple[str, int]) -> Iterator[Object | str]:
        """Objects and common prefixes in order, from a name and generation on."""
        found = self._object_entries(query, position)
        if not (query.folders and self.folders):
            return found
        folders = [
            name
            for name in self.folders_in(query.prefix)
            if name.count("/", len(query.prefix)) == 1
            and name >= max(query.start, position[0])
            and not (query.end and name >= query.end)
        ]
        merged = heapq.merge(found, folders, key=_position)
        return (next(equal) for _, equal in groupby(merged, key=_position))

    def _object_entries(self, query: Query, position: tuple[str, int]) -> Iterator[Object | str]:
        index = bisect_left(self.names, max(query.prefix, query.start, position[0]))
        while index < len(self.names):
            name = self.names[index]
            index += 1
            if not name.startswith(query.prefix) or (query.end and name >= query.end):
                return
            history = self.generations[name]
            if not query.versions:
                history = history[-1:] if history[-1].deleted is None else []
            cut = name.find(query.delimiter, len(query.prefix)) if query.delimiter else -1
            folder = name[: cut + len(query.delimiter)] if cut >= 0 else None
            if folder is None or (folder == name and query.trailing_delimiter):
                yield from (item for item in history if (name, item.generation) >= position)
            if folder is not None and history:
                yield folder
                size = len(folder)
                index = bisect_left(self.names, True, index, key=lambda n: n[:size] > name[:size])


def folders_above(name: str) -> list[str]:
    return [name[: index + 1] for index, character in enumerate(name) if character == "/"]


def check_name(name: str) -> None:
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        size = 0
    if (
        not 1 <= size <= 1024
        or "\r" in name
        or "\n" in name
        or name in (".", "..")
        or name.startswith(".well-known/acme-challenge/")
    ):
        raise Refusal(400, f"The specified object name is not valid: {name!r}")


class Store:
    """Every method is atomic. Hold `lock` to make several so."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # Guards the buckets and everything in them.
        self.buckets: dict[str, Bucket] = {}
        self._generation = 0

    def create_bucket(self, bucket: Bucket) -> Bucket:
        if not _BUCKET_NAME.fullmatch(bucket.name):
            raise Refusal(400, f"Invalid bucket name: {bucket.name!r}")
        if bucket.hierarchical and bucket.versioning:
            raise Refusal(400, "A hierarchical bucket does not support versioning.")
        with self.lock:
            if self.buckets.setdefault(bucket.name, bucket) is not bucket:
                raise Refusal(409, f"You already own the bucket {bucket.name}.")
        return bucket

    def delete_bucket(self, name: str) -> None:
        with self.lock:
            if self.bucket(name).names or self.bucket(name).folders:
                raise Refusal(409, "The bucket you tried to delete is not empty.")
            del self.buckets[name]

    def bucket(self, name: str) -> Bucket:
        try:
            return self.buckets[name]
        except KeyError:
            raise Refusal(404, "The specified bucket does not exist.", "NoSuchBucket") from None

    def find(self, bucket: str, name: str, generation: int | None = None) -> Object:
        """That generation, or by default the live one."""
        with self.lock:
            for item in reversed(self.bucket(bucket).generations.get(name, ())):
                if item.generation == generation or (generation is None and item.deleted is None):
                    return item
        raise Refusal(404, f"No such object: {bucket}/{name}")

    def admit(self, target: Target) -> None:
        """Refuse a write that could not be made now."""
        check_name(target.name)
        with self.lock:
            live = self.bucket(target.bucket).live(target.name)
        target.conditions.check(live)
        if live and not target.may_overwrite:
            raise Refusal(403, "The caller does not have storage.objects.delete access.")

    def write(self, target: Target, content: Content, components: int | None = None) -> Object:
        with self.lock:
            self.admit(target)
            bucket = self.bucket(target.bucket)
            live = bucket.live(target.name)
            interval = bucket.write_interval if target.rate_limited else 0.0
            if live and 0 <= time.time() - live.generation / 1e6 < interval:
                path = f"{bucket.name}/{target.name}"
                raise Refusal(429, f"The object {path} exceeded the rate limit for mutations.")
            if bucket.hierarchical:
                bucket.add_folders(target.name)
            self._generation = generation = max(self._generation + 1, time.time_ns() // 1000)
            now = generation / 1e6
            item = Object(
                bucket.name, target.name, generation, content, target.fields, now, 1, components
            )
            if target.name not in bucket.generations:
                insort(bucket.names, target.name)
            history = bucket.generations.setdefault(target.name, [])
            if live:
                history[-1:] = [replace(history[-1], deleted=now)] if bucket.versioning else []
            history.append(item)
            return item

    def update(self, item: Object, fields: Json) -> Object:
        """Replace the fields of `item`, which was found under the same hold of the lock."""
        updated = replace(
            item, fields=fields, metageneration=item.metageneration + 1, updated=time.time()
        )
        history = self.bucket(item.bucket).generations[item.name]
        history[history.index(item)] = updated
        return updated

    def delete(self, item: Object, *, for_good: bool = False) -> None:
        """Delete `item`, which was found under the same hold of the lock."""
        bucket = self.bucket(item.bucket)
        history = bucket.generations[item.name]
        if bucket.versioning and not for_good:
            history[history.index(item)] = replace(item, deleted=time.time())
            return
        history.remove(item)
        if not history:
            del bucket.generations[item.name]
            del bucket.names[bisect_left(bucket.names, item.name)]

    def page(self, bucket: str, query: Query, size: int, token: str | None) -> Page:
        """At most `size` objects and prefixes. The cost does not depend on the bucket's size."""
        position = _read_token(token) if token else ("", 0)
        objects: list[Object] = []
        prefixes: list[str] = []
        with self.lock:
            for entry in self.bucket(bucket).entries(query, position):
                if len(objects) + len(prefixes) >= size:
                    return Page(objects, prefixes, _token_at(entry))
                if isinstance(entry, str):
                    prefixes.append(entry)
                else:
                    objects.append(entry)
        return Page(objects, prefixes, None)


def _position(entry: Object | str) -> tuple[str, int]:
    # A prefix comes after every generation of the object of the same name.
    return (entry, 1 << 63) if isinstance(entry, str) else (entry.name, entry.generation)


def _token_at(entry: Object | str) -> str:
    return base64.b64encode(json.dumps(_position(entry)).encode()).decode()


def _read_token(token: str) -> tuple[str, int]:
    try:
        name, generation = json.loads(base64.b64decode(token, validate=True))
        return str(name), int(generation)
    except (ValueError, TypeError):
        raise Refusal(400, "Invalid page token.") from None
