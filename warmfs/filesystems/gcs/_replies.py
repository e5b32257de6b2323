"""Tells the store's own replies from those of a proxy, a login page or a broken server."""

import errno
import json

from warmfs.filesystems.gcs._client import Client, Query, uncached
from warmfs.filesystems.gcs._resources import Resource, object_stat, split
from warmfs.plugins._http import Response


def found_object(client: Client, response: Response, path: str) -> Resource:
    """The description of an object in a reply, with well-formed fields and `size` as a number."""
    resource = client.resource(response, path)
    return {**resource, "size": object_stat(path, resource).size}


def acknowledged(client: Client, resource: object, path: str, name: str | None = None) -> Resource:
    """Return `resource` if it describes what was to be made, by default the object at `path`.

    Anyone can answer 200, but only the store describes what was asked for.
    """
    if not isinstance(resource, dict) or resource.get("name") != (name or split(path)[1]):
        raise not_acknowledged(client, path)
    return resource


def check_deleted(client: Client, response: Response, route: str, query: Query, path: str) -> None:
    """The store answers a DELETE with 204. Emulators say 200, so a look has to confirm that."""
    client.check(response, path)
    if response.status == 204:
        return
    try:
        json.loads(response.body or b"null")
    except (ValueError, RecursionError):
        raise not_acknowledged(client, path) from None
    if client.retry.call(lambda: client.send("GET", route, {**query, **uncached()})).status != 404:
        raise not_acknowledged(client, path)


def not_acknowledged(client: Client, path: str) -> OSError:
    message = (
        f"the change may not have been made: the reply from {client.options.endpoint} is not "
        "Cloud Storage's acknowledgement"
    )
    return OSError(errno.EPROTO, message, path)
