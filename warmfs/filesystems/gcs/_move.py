"""Moves of one object inside its bucket, by `moveTo`: atomic, and without copying bytes."""

import time

from warmfs.errors import changed
from warmfs.filesystems.gcs._changes import find_generation, observe
from warmfs.filesystems.gcs._replies import acknowledged
from warmfs.filesystems.gcs._resources import encode_crc, escape, object_route, split
from warmfs.filesystems.gcs._target import Target
from warmfs.plugins import FileStat
from warmfs.plugins.toolkit import repeat


def move_object(source: FileStat, target: Target) -> bool:
    """False if the store declines, so that nothing has moved. A copy will then tell why."""
    client, key = target.client, split(target.path)[1]
    route = f"{object_route(source.path)}/moveTo/o/{escape(key, target.path)}"
    # With the source's generation required, a repeat cannot move a file that came later.
    generation = find_generation(client, source.path, source.version)
    query = {"ifSourceGenerationMatch": generation, "ifGenerationMatch": target.generation}
    began = time.monotonic()
    response, in_doubt = repeat(client.retry, lambda: client.send("POST", route, query))
    if response.ok:
        acknowledged(client, client.resource(response, target.path), target.path)
        return True
    if not in_doubt:
        return False
    if client.retry.call(lambda: observe(client, source.path, began)).generation == generation:
        return False
    expected: dict[str, object] = {"size": source.size}
    if source.checksum:
        expected["crc32c"] = encode_crc(source.checksum.value)
    if client.retry.call(lambda: observe(client, target.path, began)).shows(expected):
        return True
    raise changed(source.path)
