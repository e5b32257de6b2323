"""Many deletes in one request."""

import re
import secrets
import uuid
from collections.abc import Mapping, Sequence

from warmfs.errors import TransientError
from warmfs.filesystems.gcs._changes import delete, unconflicted
from warmfs.filesystems.gcs._client import Client
from warmfs.filesystems.gcs._resources import object_route
from warmfs.plugins._http import Response


def delete_batch(client: Client, paths: Sequence[str]) -> dict[str, OSError]:
    """Delete up to 100 objects with one request. Return the error of each that remains."""
    failures: dict[str, OSError] = {}
    pending = {path: str(uuid.uuid4()) for path in paths}
    renewed = False

    def attempt() -> None:
        nonlocal renewed
        names = list(pending)
        used = client.authorizer.headers(client.idle_timeout)
        replies = _send_batch(client, pending)
        # Each call is authorised on its own, so an expired token shows inside a 200.
        rejected = any(reply.status == 401 for reply in (replies or {}).values())
        if rejected and not renewed and client.authorizer.replace(used, client.idle_timeout):
            renewed = True
            replies = _send_batch(client, pending)
        for index, path in enumerate(names):
            try:
                if replies is None:
                    delete(client, path)
                else:
                    client.check(unconflicted(replies.get(index, Response(500, {})), path), path)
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
        index = re.search(rb"(?im)^content-id:.*delete\+(\d{1,3})\b", part)
        status = re.search(rb"(?m)^HTTP/1\.[01] (\d{3})", part)
        if index and status:
            content = re.split(rb"\r?\n\r?\n", part[status.end() :], maxsplit=1)[-1]
            replies[int(index[1])] = Response(int(status[1]), {}, content)
    return replies or None
