"""What a handler is given: one request, and the state of the service."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from warmfs.testing._server._access import Access
from warmfs.testing._server._content import Content
from warmfs.testing._server._edge import EdgeCache
from warmfs.testing._server._faults import Fault, with_flipped_bit
from warmfs.testing._server._messages import Json, Refusal, Reply, Request, integer
from warmfs.testing._server._store import Conditions, Object, Store, Target

# A client that lost a reply asks again within seconds, so older results can be forgotten.
_MAX_RESULTS = 10_000


@dataclass
class Resumable:
    target: Target
    claimed: dict[str, str | None]
    size: int | None
    chunks: list[Content] = field(default_factory=list)
    result: Json | None = None
    """The object's resource, once the upload has finished."""


@dataclass
class Multipart:
    target: Target
    parts: dict[int, tuple[str, Content]] = field(default_factory=dict)
    """The ETag and bytes of each part, by number."""


@dataclass
class State:
    url: str
    page_size: int
    store: Store = field(default_factory=Store)
    access: Access = field(default_factory=Access)
    edge: EdgeCache = field(default_factory=EdgeCache)
    # Uploads by their id, guarded by the store's lock.
    resumables: dict[str, Resumable] = field(default_factory=dict)
    multiparts: dict[str, Multipart] = field(default_factory=dict)
    completed: dict[tuple[str, str], Reply] = field(default_factory=dict)
    """The answer to each finished multipart upload, by its path and id."""
    operations: dict[str, Json] = field(default_factory=dict)
    """The long-running operations, by name."""
    _results: deque[tuple[dict[Any, Any], object]] = field(default_factory=deque)

    def forget_later(self, table: dict[Any, Any], key: object) -> None:
        """Drop a finished call's entry from `table` once many more have finished. Hold the lock."""
        self._results.append((table, key))
        if len(self._results) > _MAX_RESULTS:
            oldest_table, oldest_key = self._results.popleft()
            del oldest_table[oldest_key]


@dataclass(slots=True)
class Call:
    state: State
    request: Request
    body: memoryview
    fault: Fault

    def require(self, permission: str, bucket: str | None = None) -> None:
        """Refuse a caller who lacks `permission` on the bucket, or does not offer to pay."""
        request = self.request
        bucket = bucket or request.bucket
        self.state.access.require(request, bucket, permission)
        found = self.state.store.buckets.get(bucket)
        payer = request.query.get("userProject") or request.headers.get("x-goog-user-project")
        if found and found.requester_pays and not payer:
            message = "Bucket is a requester pays bucket but no user project provided."
            raise Refusal(400, message, "UserProjectMissing")

    def number(self, parameter: str) -> int | None:
        value = self.request.query.get(parameter)
        return None if value is None else integer(value, parameter)

    def flag(self, parameter: str) -> bool:
        value = self.request.query.get(parameter, "false").lower()
        if value not in ("true", "false"):
            raise Refusal(400, f"Invalid boolean value for {parameter}: {value!r}")
        return value == "true"

    def conditions(self) -> Conditions:
        if self.request.api == "json":
            return Conditions.parse(self.request.query)
        headers = self.request.headers
        names = {
            "ifGenerationMatch": "x-goog-if-generation-match",
            "ifMetagenerationMatch": "x-goog-if-metageneration-match",
        }
        return Conditions.parse({key: headers[h] for key, h in names.items() if h in headers})

    def find(self, permission: str) -> Object:
        """The object that the request names, if it meets the request's preconditions."""
        self.require(permission)
        request, state = self.request, self.state
        cacheable = (
            request.method == "GET"
            and state.access.is_public(request.bucket)
            and not state.store.bucket(request.bucket).requester_pays
        )
        if cacheable and (cached := state.edge.get(request)):
            return cached
        item = state.store.find(request.bucket, request.name, self.number("generation"))
        self.conditions().check(item)
        if cacheable:
            state.edge.put(request, item)
        return item

    def target(self, fields: Json) -> Target:
        """The write that the request asks for."""
        self.require("create")
        request = self.request
        may_overwrite = self.state.access.allows(request, request.bucket, "delete")
        if key := request.query.get("kmsKeyName") or request.query.get("destinationKmsKeyName"):
            fields = {**fields, "kmsKeyName": key}
        return Target(request.bucket, request.name, fields, self.conditions(), may_overwrite)

    def received(self, data: memoryview) -> Content:
        """Uploaded data, as the network delivered it."""
        return Content(with_flipped_bit([data]) if self.fault.flip_bit else [data])

    def page_size(self, parameter: str) -> int:
        sizes = (self.state.page_size, self.number(parameter) or None, self.fault.page_size)
        return min(size for size in sizes if size is not None)
