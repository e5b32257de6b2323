"""Copies inside the store, by `rewrite`, which may take many calls."""

import errno
from collections.abc import Mapping

from warmfs.errors import TransientError, changed
from warmfs.filesystems.gcs._changes import (
    Observation,
    apply_once,
    find_generation,
    inherited,
)
from warmfs.filesystems.gcs._replies import acknowledged, found_object, not_acknowledged
from warmfs.filesystems.gcs._resources import Resource, encode_crc, is_text, object_route
from warmfs.filesystems.gcs._target import Target
from warmfs.plugins import FileStat
from warmfs.plugins._http import Response
from warmfs.plugins._retry import may_have_landed

# The most that one call may copy, a multiple of 1 MiB. Between locations or storage classes, the
# store sends nothing while it copies, and without a limit that could outlast the idle timeout.
_STEP_BYTES = 256 * 1024 * 1024
_MAX_EXPIRIES = 3
_MAX_RESTARTS = 32


class Copy:
    """One copy of an object. `run` repeats `rewrite` until the store says that it is done."""

    def __init__(self, source: FileStat, revision: str | None, target: Target) -> None:
        self._source = source
        self._target = target
        self._client = target.client
        self._generation = revision or find_generation(self._client, source.path, source.version)
        self._fields: Resource = {}
        # Every call that continues a rewrite has to repeat the parameters of the first.
        self._query: dict[str, str | None] = {}
        self._token: str | None = None
        self._unanswered = False
        self._expiries = self._restarts = 0
        self._tokens: set[str] = set()
        self._copied = 0
        self._advanced = self._client.retry.clock()

    def run(self) -> None:
        client, target = self._client, self._target
        if target.attributes.fields:
            # With any field given, the store copies none of the source's.
            self._fields = inherited(self._look_at_source(), target.attributes)
        while response := apply_once(
            client, target.path, self._step, self._is_done, target.generation
        ):
            if response.status == 404:
                # Raises if the source is gone. If not, the target's bucket is missing.
                self._look_at_source()
            target.check(response)
            progress = client.resource(response, target.path)
            if progress.get("done") is True:
                acknowledged(client, progress.get("resource"), target.path)
                return
            self._token = self._next_token(progress)

    def _next_token(self, progress: Resource) -> str:
        """The token for the next call. Raises if the copy has stopped making progress."""
        path, retry, token = self._target.path, self._client.retry, progress.get("rewriteToken")
        if not is_text(token):
            raise not_acknowledged(self._client, path)
        count = str(progress.get("totalBytesRewritten"))[:20]
        copied = min(int(count), self._source.size) if count.isdecimal() else 0
        if copied > self._copied:
            self._copied, self._advanced = copied, retry.clock()
        elif token in self._tokens:
            message = "the store repeated a rewrite token, so the copy would never end"
            raise OSError(errno.EPROTO, message, path)
        elif retry.clock() - self._advanced > retry.deadline:
            raise TimeoutError(f"the copy to {path!r} made no progress for {retry.deadline:g} s")
        self._tokens.add(token)
        return token

    def _step(self, generation: str | None, headers: Mapping[str, str]) -> Response:
        path, attributes = self._target.path, self._target.attributes
        if self._token is None:
            self._tokens, self._copied, self._advanced = set(), 0, self._client.retry.clock()
            self._query = {
                "sourceGeneration": self._generation,
                "ifGenerationMatch": generation,
                "destinationPredefinedAcl": attributes.acl,
                "destinationKmsKeyName": attributes.kms_key_name,
                "maxBytesRewrittenPerCall": str(_STEP_BYTES),
            }
        route = f"{object_route(self._source.path)}/rewriteTo"
        route += object_route(path).removeprefix("/storage/v1")
        query = {**self._query, "rewriteToken": self._token}
        work = min(self._source.size, _STEP_BYTES)
        try:
            response = self._client.send("POST", route, query, self._fields, headers, work)
        except TransientError as error:
            self._unanswered |= may_have_landed(error)
            raise
        repeated, self._unanswered = self._unanswered, False
        if self._token is None or response.ok:
            return response
        self._expiries += response.status == 410
        if self._expiries > _MAX_EXPIRIES or self._restarts >= _MAX_RESTARTS:
            raise OSError(errno.EIO, "the store keeps dropping the copy", path)
        if repeated or response.status in (410, 412):
            self._token = None
            self._restarts += 1
            raise TransientError(f"the copy to {path!r} has to start again")
        return response

    def _is_done(self, seen: Observation) -> bool:
        source = self._source
        if source.checksum is None or seen.generation == self._generation:
            return False
        return seen.shows({"size": source.size, "crc32c": encode_crc(source.checksum.value)})

    def _look_at_source(self) -> Resource:
        client, path = self._client, self._source.path
        response = client.retry.call(lambda: client.look_up(path, self._generation))
        if response.status == 404:
            raise changed(path)
        return found_object(client, response, path)
