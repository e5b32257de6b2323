"""Chooses the route that a write takes."""

import base64
import hashlib
import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from warmfs._util.pool import Task, start_shielded
from warmfs.errors import FileChangedError, TransientError
from warmfs.filesystems.gcs._changes import Observation, apply_once
from warmfs.filesystems.gcs._multipart import Multipart, send_intact
from warmfs.filesystems.gcs._resources import encode_crc, object_stat
from warmfs.filesystems.gcs._resumable import Session, SessionLostError
from warmfs.filesystems.gcs._target import Target
from warmfs.plugins import FileStat
from warmfs.plugins._http import Body, Response
from warmfs.plugins._parts import Part, PartWriter, Upload

T = TypeVar("T")

# How long a cancellation waits to learn the id of an upload that is being started.
_START_SECONDS = 5.0


class _ReportingUpload(Upload, Protocol):
    result: FileStat | None


class ObjectWriter(PartWriter):
    def __init__(self, upload: _ReportingUpload) -> None:
        super().__init__(upload, "crc32c")
        self._reporter = upload

    @property
    def result(self) -> FileStat | None:
        """After `commit`, the generation that it made.

        None before that, and where a reply was lost and someone else has written the file since.
        """
        return self._reporter.result


def put_object(target: Target, part: Part) -> FileStat | None:
    """Publish with one request, and return the new object unless it has already been replaced."""
    client = target.client
    resource = {**target.resource(), "crc32c": encode_crc(part.crc)}
    if target.attributes.md5:
        md5 = hashlib.md5(b"".join(part.pieces), usedforsecurity=False)
        resource["md5Hash"] = base64.b64encode(md5.digest()).decode()
    boundary = secrets.token_hex(16)
    head = (
        f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n"
        f"{json.dumps(resource)}\r\n"
        f"--{boundary}\r\nContent-Type: {resource['contentType']}\r\n\r\n"
    )
    body: Body = (head.encode(), *part.pieces, f"\r\n--{boundary}--".encode())
    framing = {"Content-Type": f'multipart/related; boundary="{boundary}"'}

    def send(generation: str | None, headers: Mapping[str, str]) -> Response:
        query = {**target.query(generation), "uploadType": "multipart"}
        return send_intact(
            client,
            target.path,
            lambda: client.send("POST", target.route, query, body, {**framing, **headers}),
        )

    expected = {**resource, "size": part.size}
    found: FileStat | None = None

    def is_done(seen: Observation) -> bool:
        nonlocal found
        if seen.resource and seen.shows(expected):
            found = object_stat(target.path, seen.resource)
        return found is not None

    response = apply_once(client, target.path, send, is_done, target.generation)
    return found if response is None else target.verify(response, part.size, part.crc)


class ObjectUpload:
    """The `Upload` that creates or replaces an object."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._route: Multipart | Session | None = None
        self._starting: Task[Any] | None = None
        self.result: FileStat | None = None

    def put(self, part: Part) -> None:
        if self._target.generation is None:
            self.result = put_object(self._target, part)
            return
        doubt: SessionLostError | None = None

        def attempt() -> None:
            """Writers that contend for a name can lose sessions again and again."""
            nonlocal doubt
            try:
                self._put_in_session(part)
            except SessionLostError as error:
                doubt = error if error.maybe_published else doubt
                raise TransientError(str(error)) from None
            except (FileExistsError, FileChangedError):
                if doubt:  # What is in the way may be this very write.
                    raise doubt from None
                raise

        self._target.client.retry.call(attempt)

    def _put_in_session(self, part: Part) -> None:
        self._route = session = Session(self._target)
        try:
            self._start(session.begin)
            self.result = session.finish(part.pieces, part.crc)
        except BaseException as error:
            # After a timeout, a cancellation would make the caller wait as long again.
            if not isinstance(error, TimeoutError):
                with suppress(OSError):
                    self.cancel()
            raise

    def begin(self) -> bool:
        # Each route is recorded before it begins, so that `cancel` finds it after an interrupt.
        self._route = multipart = Multipart(self._target)
        if self._start(multipart.begin):
            return True
        self._route = session = Session(self._target)
        self._start(session.begin)
        return False

    def _start(self, begin: Callable[[], T]) -> T:
        """Run `begin` shielded, so that an interrupt cannot lose the id in the store's reply."""
        self._starting = task = Task(begin)
        start_shielded("warmfs-gcs-start", task)
        return task.result()

    def put_part(self, part: Part) -> str:
        assert self._route is not None
        if isinstance(self._route, Multipart):
            return self._route.put_part(part)
        self._route.add(part.pieces)
        return ""

    def complete(self, receipts: Sequence[str], size: int, crc: int) -> None:
        assert self._route is not None
        if isinstance(self._route, Multipart):
            self.result = self._route.complete(receipts, size, crc)
        else:
            self.result = self._route.finish([], crc)

    def cancel(self) -> None:
        if self._starting and not self._starting.cancel():
            self._starting.wait(_START_SECONDS)
        if self._route is not None:
            self._route.cancel()
