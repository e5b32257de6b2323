"""Changes made by one request, and how to repeat one whose reply was lost."""

import errno
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from warmfs.errors import TransientError, changed, os_error
from warmfs.filesystems._http import Response
from warmfs.filesystems.gcs._client import Client
from warmfs.filesystems.gcs._options import FIXED_KEYS, Attributes
from warmfs.filesystems.gcs._resources import (
    APPEND_LOG,
    Resource,
    encode_crc,
    generation_of,
    header_time,
    object_route,
    parse_time,
)
from warmfs.plugins import FileStat, Retry

T = TypeVar("T")

ABSENT = "0"
"""The generation that an object has to a precondition when it does not exist."""

INHERITED = ("contentType", "metadata", *FIXED_KEYS.values())
"""The fields that a copy or an append keeps."""

# The Date header is rounded down to a second, and may come from another clock than the object's.
_CLOCK_SLACK_SECONDS = 2.0


class Sighting(NamedTuple):
    """An object as it is now, by the store's clock compared with when an operation began."""

    resource: Resource | None
    maybe_since: bool = True
    surely_since: bool = False

    @property
    def generation(self) -> str:
        return ABSENT if self.resource is None else str(self.resource["generation"])

    def shows(self, fields: Mapping[str, object]) -> bool:
        """Whether this can be the result of an operation that sets these fields."""
        found = self.resource
        return found is not None and self.maybe_since and fields.items() <= found.items()


def sight(client: Client, path: str, began: float) -> Sighting:
    """`began` is by `time.monotonic`."""
    elapsed_before = time.monotonic() - began
    response = client.look_up(path)
    if response.status == 404:
        return Sighting(None)
    resource = client.resource(response, path)
    resource["size"] = int(resource["size"])
    now = header_time(response, "date")
    if now is None or "timeCreated" not in resource:
        return Sighting(resource)
    age = (now - parse_time(resource["timeCreated"])).total_seconds()
    return Sighting(
        resource,
        maybe_since=age <= time.monotonic() - began + _CLOCK_SLACK_SECONDS,
        surely_since=-_CLOCK_SLACK_SECONDS < age < elapsed_before - _CLOCK_SLACK_SECONDS,
    )


def persist(retry: Retry, operation: Callable[[], T]) -> T:
    """Retry an operation that may take long by itself: the deadline runs from its first failure."""
    try:
        return operation()
    except TransientError as error:
        failures = [error]

    def again() -> T:
        if failures:
            raise failures.pop()
        return operation()

    return retry.call(again)


def apply_once(
    client: Client,
    path: str,
    send: Callable[[str | None, Mapping[str, str]], Response],
    is_done: Callable[[Sighting], bool],
    generation: str | None = None,
    lengthy: bool = False,
) -> Response | None:
    """Return the reply to `send`, or None if an attempt whose reply was lost turns out to count.

    `send` gets the generation to require and headers to add. After a failure the object is looked
    at first, and the next attempt may replace only what was seen. If someone else has surely
    written it meanwhile, theirs stands as the later change.
    """
    headers = {"X-Goog-Gcs-Idempotency-Token": secrets.token_hex(16)}
    began = time.monotonic()
    attempts = 0

    def look() -> Sighting | None:
        try:
            return sight(client, path, began) if attempts > 1 else None
        except PermissionError:
            return None  # Writers need no right to read.

    def attempt() -> Response | None:
        nonlocal attempts
        attempts += 1
        required = generation
        if seen := look():
            if is_done(seen) or (generation is None and seen.surely_since):
                return None
            required = generation or seen.generation
        response = send(required, headers)
        if response.status == 412:
            if required != generation:
                raise TransientError(f"{path!r} changed between two attempts")
            if (seen := look()) and is_done(seen):
                return None  # The lost attempt landed late.
        return response

    return persist(client.retry, attempt) if lengthy else client.retry.call(attempt)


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
        response = repeat(client, lambda: send(None, {}), own_work=404)
    if response is not None:
        client.check(response, path)


def repeat(client: Client, send: Callable[[], Response], own_work: int) -> Response | None:
    """Return the reply, or None if a later attempt gets the status that an earlier one causes."""
    attempts = 0

    def attempt() -> Response | None:
        nonlocal attempts
        attempts += 1
        response = send()
        return None if attempts > 1 and response.status == own_work else response

    return client.retry.call(attempt)


def delete_batch(client: Client, paths: Sequence[str]) -> dict[str, OSError]:
    """Delete up to 100 objects with one request. Return the error of each that remains."""
    failures: dict[str, OSError] = {}
    pending = {path: secrets.token_hex(16) for path in paths}

    def attempt() -> None:
        names = list(pending)
        replies = _send_batch(client, pending)
        for index, path in enumerate(names):
            try:
                if replies is None:
                    delete(client, path)
                else:
                    client.check(replies.get(index, Response(500, {})), path)
            except FileNotFoundError:
                pass
            except (TransientError, TimeoutError) as error:
                if replies is None:
                    raise
                last = error
                continue
            except OSError as error:
                failures[path] = error
            del pending[path]
        if pending:
            raise last

    try:
        client.retry.call(attempt)
    except TimeoutError as error:
        failures.update(dict.fromkeys(pending, error))
    return failures


def _send_batch(client: Client, tokens: Mapping[str, str]) -> dict[int, Response] | None:
    """The replies by position, or None if the objects have to be deleted one by one."""
    boundary = secrets.token_hex(16)
    try:
        calls = [
            f"--{boundary}\r\nContent-Type: application/http\r\n"
            f"Content-ID: <delete+{index}>\r\n\r\n"
            f"DELETE {client.target(object_route(path), {})} HTTP/1.1\r\n"
            f"X-Goog-Gcs-Idempotency-Token: {token}\r\n\r\n\r\n"
            for index, (path, token) in enumerate(tokens.items())
        ]
    except FileNotFoundError:
        return None
    body = f"{''.join(calls)}--{boundary}--\r\n".encode()
    headers = {"Content-Type": f"multipart/mixed; boundary={boundary}"}
    response = client.send("POST", "/batch/storage/v1", {"userProject": None}, body, headers)
    divider = re.search(r'boundary="?([^";]+)', response.headers.get("content-type", ""))
    if not response.ok or divider is None:
        return None
    replies = {}
    for part in response.body.split(b"--" + divider[1].encode()):
        index = re.search(rb"(?im)^content-id:.*delete\+(\d+)", part)
        status = re.search(rb"(?m)^HTTP/1\.[01] (\d{3})", part)
        if index and status:
            content = re.split(rb"\r?\n\r?\n", part[status.end() :], maxsplit=1)[-1]
            replies[int(index[1])] = Response(int(status[1]), {}, content)
    return replies or None


def find_generation(client: Client, path: str, version: str) -> str:
    """The generation that a version stands for, or `FileChangedError` if there can be none."""
    generation = generation_of(version)
    if generation is None:
        response = client.retry.call(lambda: client.look_up(path))
        found = {} if response.status == 404 else client.resource(response, path)
        generation = str(found["generation"]) if int(found.get("size", -1)) == 0 else ""
    if not generation.isdecimal():
        raise changed(path)
    return generation


def copy(
    client: Client,
    source: FileStat,
    revision: str | None,
    path: str,
    attributes: Attributes,
    generation: str | None,
) -> None:
    route = f"{object_route(source.path)}/rewriteTo{object_route(path).removeprefix('/storage/v1')}"
    pinned = revision or find_generation(client, source.path, source.version)
    fields: Resource = {}
    if attributes.fields:
        # With any field given, the store copies none of the source's.
        found = client.look_up(source.path, pinned)
        if found.status == 404:
            raise changed(source.path)
        fields = inherited(client.resource(found, source.path), attributes)

    def send(required: str | None, headers: Mapping[str, str]) -> Response:
        query = {
            "sourceGeneration": pinned,
            "ifGenerationMatch": required,
            "destinationPredefinedAcl": attributes.acl,
            "destinationKmsKeyName": attributes.kms_key_name,
        }
        response = client.send("POST", route, query, fields, headers)
        while response.ok and not (progress := client.resource(response, path)).get("done"):
            query["rewriteToken"] = progress["rewriteToken"]
            response, repeated = _resume(client, lambda: client.send("POST", route, query, fields))
            if repeated and not response.ok:
                raise TransientError(f"the copy to {path!r} may have ended unseen")
        return response

    expected: Resource = {"size": source.size}
    if source.checksum is not None:
        expected["crc32c"] = encode_crc(source.checksum.value)

    def is_done(seen: Sighting) -> bool:
        return source.checksum is not None and seen.shows(expected) and seen.generation != pinned

    response = apply_once(client, path, send, is_done, generation, lengthy=True)
    if response is not None:
        # The other thing that can be missing is the target's bucket.
        if response.status == 404 and client.look_up(source.path, pinned).status == 404:
            raise changed(source.path)
        check_write(client, response, path, generation)


def _resume(client: Client, send: Callable[[], Response]) -> tuple[Response, bool]:
    """The reply, and whether it took more than one attempt."""
    try:
        return send(), False
    except TransientError:
        return client.retry.call(send), True


def inherited(resource: Resource, attributes: Attributes) -> Resource:
    """The fields of a new object that takes after `resource`, except where the user says."""
    fields = {name: resource[name] for name in INHERITED if name in resource}
    metadata = {**(resource.get("metadata") or {}), **attributes.fields.get("metadata", {})}
    metadata.pop(APPEND_LOG, None)
    return {**fields, **attributes.fields, "metadata": metadata}
