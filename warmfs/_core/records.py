"""An entry of the stat cache, and the record that stands for it in the shared tier."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from warmfs.plugins import Checksum, FileStat

_DATETIME = "\0datetime"


@dataclass(slots=True)
class StatEntry:
    stat: FileStat
    asked: float
    """When the store was asked, by the wall clock, which all processes share."""
    opened: bool = False
    """Learned in order to read the file, and not from a listing or a look at its metadata."""


def encode(entry: StatEntry) -> bytes:
    stat, asked = entry.stat, entry.asked
    fields = [stat.size, stat.version, stat.mtime_ns, stat.checksum]
    try:
        record = [asked, entry.opened, *fields, dict(stat.details), stat.partial]
        return json.dumps(record, default=_tag).encode()
    except TypeError:  # A backend's details are not JSON: others will have to ask for them.
        return json.dumps([asked, entry.opened, *fields, {}, True]).encode()


def decode(path: str, record: bytes) -> StatEntry:
    asked, opened, size, version, mtime_ns, checksum, details, partial = json.loads(
        record, object_hook=_untag
    )
    checksum = Checksum(*checksum) if checksum else None
    stat = FileStat(
        path, size, version, mtime_ns, checksum=checksum, details=details, partial=partial
    )
    return StatEntry(stat, asked, opened)


def _tag(value: object) -> dict[str, str]:
    if not isinstance(value, datetime):
        raise TypeError(type(value))
    return {_DATETIME: value.isoformat()}


def _untag(value: dict[str, Any]) -> Any:
    return datetime.fromisoformat(value[_DATETIME]) if _DATETIME in value else value
