"""Stat entries in the shared tier, where each is a JSON record that other processes can read."""

import json
from datetime import datetime
from typing import Any

from warmfs._core.bound_backend import BoundBackend
from warmfs._core.lookup.entry import StatEntry
from warmfs._core.runtime import runtime
from warmfs._util.reentry import entry_point, is_reentered
from warmfs.cache._shared import SharedTier
from warmfs.plugins import Checksum, FileStat

_DATETIME = "\0datetime"


def get(
    store: BoundBackend, shared: SharedTier, path: str, revision: str | None
) -> StatEntry | None:
    """The entry that any process with the same credentials has published, however old it is."""
    record = shared.get_record(_key(store.endpoint, store.identity, path, revision))
    return _decode(path, record) if record else None


def publish(
    store: BoundBackend, shared: SharedTier, path: str, revision: str | None, entry: StatEntry
) -> None:
    """Share a file's entry, unless this process has invalidated the path since it asked."""
    invalidated = runtime.invalidations.of_file(store.endpoint, path, siblings=False)[1]
    if not entry.stat.is_dir and invalidated < entry.asked:
        shared.set_record(_key(store.endpoint, store.identity, path, revision), _encode(entry))


@entry_point
def remove(store: BoundBackend, path: str, revision: str | None) -> None:
    """Let other processes see a change before their records expire.

    This process does not depend on the removal, since it checks records against its invalidations.
    """
    shared = runtime.caches.blocks.shared
    if shared is not None and not store.local and not is_reentered():
        for identity in {store.identity, *store.recent_identities}:
            for each in {None, revision}:
                shared.set_record(_key(store.endpoint, identity, path, each), None)


def _key(endpoint: str, identity: str, path: str, revision: str | None) -> str:
    return f"{endpoint}:{identity}:{revision or ''}\0{path}"


def _encode(entry: StatEntry) -> bytes:
    stat, asked = entry.stat, entry.asked
    fields = [stat.size, stat.version, stat.mtime_ns, stat.checksum]
    try:
        record = [asked, entry.opened, *fields, dict(stat.details), stat.partial]
        return json.dumps(record, default=_tag).encode()
    except TypeError:  # A backend's details are not JSON: others will have to ask for them.
        return json.dumps([asked, entry.opened, *fields, {}, True]).encode()


def _decode(path: str, record: bytes) -> StatEntry:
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
