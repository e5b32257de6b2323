"""A `*.index.json`, which says what shard holds each tensor. No I/O."""

import posixpath
from typing import Any

from warmfs.checkpoint._errors import bad, brief
from warmfs.checkpoint._layout import MAX_SHARDS, check_count
from warmfs.checkpoint._text import decode, json_object


def parse_shard_index(data: bytes, file: str) -> tuple[dict[str, str], dict[str, Any]]:
    """Each tensor's shard, as a path below the index's folder; and the metadata."""
    fields = json_object(decode(data, file), file, "the index")
    weight_map, metadata = fields.get("weight_map"), fields.get("metadata") or {}
    if not isinstance(weight_map, dict):
        raise bad(file, 'unknown format: it is JSON, but has no "weight_map" object')
    if not isinstance(metadata, dict):
        raise bad(file, '"metadata" is not a JSON object')
    check_count(len(weight_map), file)
    paths: dict[str, str] = {}
    for name, shard in weight_map.items():
        if not isinstance(shard, str) or not shard or not shard.isprintable():
            raise bad(file, f"{brief(shard)} is not a shard's name", name)
        if shard not in paths:
            paths[shard] = posixpath.normpath(shard)
            steps = shard.replace("\\", "/").split("/")
            if ".." in steps or not steps[0] or steps[0].endswith(":") or paths[shard] == ".":
                raise bad(file, f"the shard {brief(shard)} is outside the index's folder", name)
    if len(paths) > MAX_SHARDS:
        raise bad(file, f"it names {len(paths):,} shards, and the limit is {MAX_SHARDS:,}")
    return {name: paths[shard] for name, shard in weight_map.items()}, metadata
