"""Changes made by one request, and how to repeat one whose reply was lost."""

import errno
import time
import uuid
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from warmfs.errors import TransientError, changed, os_error
from warmfs.filesystems.gcs._client import Client
from warmfs.filesystems.gcs._options import FIXED_KEYS, Attributes
from warmfs.filesystems.gcs._replies import check_deleted, found_object
from warmfs.filesystems.gcs._resources import (
    APPEND_LOG,
    Resource,
    generation_of,
    object_route,
    parse_time,
)
from warmfs.plugins._http import Response
from warmfs.plugins._retry import may_have_landed
from warmfs.plugins.toolkit import repeat

ABSENT = "0"
"""In a precondition, the generation that means "the object does not exist"."""

INHERITED = ("contentType", "metadata", *FIXED_KEYS.values())
"""The fields that a copy or an append keeps."""

# The Date header is rounded down to a second, and may come from another clock than the object's.
_CLOCK_SLACK_SECONDS = 2.0


class Observation(NamedTuple):
    """An object's current state, and whether it was created after an operation began."""

    resource: Resource | None
    """None if there is no object."""
    maybe_since: bool = True
    """It may have been created since, given how far the clocks can differ."""
    surely_since: bool = False
    """It was certainly created since."""

    @property
    def generation(self) -> str:
        return ABSENT if self.resource is None else str(self.resource["generation"])

    def shows(self, fields: Mapping[str, object]) -> bool:
        """Whether this can be the result of an operation that sets these fields."""
        found = self.resource
        return found is not None and self.maybe_since and fields.items() <= found.items()


def observe(client: Client, path: str, began: float) -> Observation:
    """Look the object up. `began` is when the operation began, by `time.monotonic`."""
    elapsed_before = time.monotonic() - began
    response = client.look_up(path)
    if response.status == 404:
        return Observation(None)
    resource = found_object(client, response, path)
    if not resource.get("timeCreated"):
        return Observation(resource)
    now = response.date("date") or datetime.now(UTC)
    age = (now - parse_time(resource["timeCreated"])).total_seconds()
    return Observation(
        resource,
        maybe_since=age <= time.monotonic() - began + _CLOCK_SLACK_SECONDS,
        surely_since=-_CLOCK_SLACK_SECONDS < age < elapsed_before - _CLOCK_SLACK_SECONDS,
    )


def apply_once(
    client: Client,
    path: str,
    send: Callable[[str | None, Mapping[str, str]], Response],
    is_done: Callable[[Observation], bool],
    generation: str | None = None,
) -> Response | None:
    """Return the reply to `send`, or None if an attempt whose reply was lost has taken effect.

    `send` gets the generation to require and headers to add. After a failure the object is looked
    at first, and the next attempt may replace only what was seen. If someone else has surely
    written it meanwhile, theirs stands as the later change. A 429, a 409 and a request that was
    never sent have changed nothing, so after those alone the request is simply repeated.
    """
    headers = {"X-Goog-Gcs-Idempotency-Token": str(uuid.uuid4())}
    began = time.monotonic()
    in_doubt = False

    def look() -> Observation | None:
        try:
            return observe(client, path, began) if in_doubt else None
        except PermissionError:
            return None  # Writers need no right to read.

    def attempt() -> Response | None:
        nonlocal in_doubt
        required = generation
        if seen := look():
            if is_done(seen) or (generation is None and seen.surely_since):
                return None
            required = generation or seen.generation
        try:
            response = send(required, headers)
        except TransientError as error:
            in_doubt |= may_have_landed(error)
            raise
        if unconflicted(response, path).status == 412:
            if required != generation:
                raise TransientError(f"{path!r} changed between two attempts")
            if (seen := look()) and is_done(seen):
                return None  # The lost attempt landed late.
        return response

    return client.retry.call(attempt)


def unconflicted(response: Response, path: str) -> Response:
    """A 409 to a change of an object means that it collided with another, and may be repeated."""
    if response.status == 409:
        raise TransientError(f"another change to {path!r} came in between")
    return response


def check_write(client: Client, response: Response, path: str, generation: str | None) -> None:
    if response.status == 412 and generation == ABSENT:
        raise os_error(errno.EEXIST, path)
    if response.status == 412 and generation is None:
        response = response._replace(status=400)  # A policy of the bucket's, not a race.
    client.check(response, path)


def delete(client: Client, path: str, revision: str | None = None) -> None:
    def send(generation: str | None, headers: Mapping[str, str]) -> Response:
        query = {"generation": revision, "ifGenerationMatch": generation}
        return client.send("DELETE", object_route(path), query, None, headers)

    if revision is None:
        response = apply_once(client, path, send, lambda seen: seen.resource is None)
    else:
        reply, in_doubt = repeat(client.retry, lambda: send(None, {}))
        response = None if in_doubt and reply.status == 404 else reply
    if response is not None:
        check_deleted(client, response, object_route(path), {"generation": revision}, path)


def delete_container(client: Client, route: str, path: str) -> None:
    """Delete an empty bucket or folder."""
    response, in_doubt = repeat(client.retry, lambda: client.send("DELETE", route))
    if response.status == 409:
        raise os_error(errno.ENOTEMPTY, path)
    if not (in_doubt and response.status == 404):
        check_deleted(client, response, route, {}, path)


def find_generation(client: Client, path: str, version: str) -> str:
    """The generation that a version stands for, or `FileChangedError` if there can be none."""
    generation = generation_of(version)
    if generation is None:
        response = client.retry.call(lambda: client.look_up(path))
        found = {} if response.status == 404 else found_object(client, response, path)
        generation = str(found["generation"]) if found.get("size") == 0 else ""
    if not generation.isdecimal():
        raise changed(path)
    return generation


def inherited(resource: Resource, attributes: Attributes) -> Resource:
    """The fields of a new object that takes after `resource`, except where the user says."""
    fields = {name: resource[name] for name in INHERITED if name in resource}
    metadata = {**(resource.get("metadata") or {}), **attributes.fields.get("metadata", {})}
    metadata.pop(APPEND_LOG, None)
    return {**fields, **attributes.fields, "metadata": metadata}
