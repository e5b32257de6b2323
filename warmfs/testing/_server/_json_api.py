"""The JSON API's calls on objects and buckets, other than those that carry data."""

import zlib
from urllib.parse import unquote

from warmfs.testing._server._call import Call
from warmfs.testing._server._content import Content
from warmfs.testing._server._messages import Json, Refusal, Reply, integer, json_object, json_reply
from warmfs.testing._server._resources import (
    bucket_resource,
    object_resource,
    select_fields,
    writable,
)
from warmfs.testing._server._store import Bucket, Conditions, Object, Query

_MAX_COMPOSE_SOURCES = 32
_MAX_COMPONENT_COUNT = 2**31 - 1


def answer(call: Call, document: Json) -> Reply:
    return json_reply(select_fields(document, call.request.query.get("fields")))


def describe(call: Call, item: Object) -> Reply:
    return answer(call, object_resource(item, call.state.url))


def stat(call: Call) -> Reply:
    return describe(call, call.find("get"))


def delete(call: Call) -> Reply:
    with call.state.store.lock:
        call.state.store.delete(call.find("delete"), for_good="generation" in call.request.query)
    return Reply(204)


def patch(call: Call) -> Reply:
    """PATCH merges, and null removes; PUT replaces."""
    changes = json_object(call.body)
    with call.state.store.lock:
        item = call.find("create")
        old = item.fields if call.request.method == "PATCH" else {}
        if isinstance(changes.get("metadata"), dict):
            changes["metadata"] = old.get("metadata", {}) | changes["metadata"]
        item = call.state.store.update(item, writable(old | changes))
    return describe(call, item)


def list_objects(call: Call) -> Reply:
    call.require("list")
    given = call.request.query
    if given.get("matchGlob"):
        raise Refusal(400, "This server does not simulate matchGlob.")
    query = Query(
        given.get("prefix", ""),
        given.get("delimiter", ""),
        given.get("startOffset", ""),
        given.get("endOffset", ""),
        call.flag("includeTrailingDelimiter"),
        call.flag("versions"),
        call.flag("includeFoldersAsPrefixes"),
    )
    if query.folders and query.delimiter != "/":
        raise Refusal(400, "includeFoldersAsPrefixes needs the delimiter /.")
    size = call.page_size("maxResults")
    page = call.state.store.page(call.request.bucket, query, size, given.get("pageToken"))
    document = {
        "kind": "storage#objects",
        "nextPageToken": page.token,
        "prefixes": page.prefixes,
        "items": [object_resource(item, call.state.url) for item in page.objects],
    }
    return answer(call, {key: value for key, value in document.items() if value})


def compose(call: Call) -> Reply:
    body, store = json_object(call.body), call.state.store
    destination, wanted = body.get("destination") or {}, body.get("sourceObjects") or []
    if not 1 <= len(wanted) <= _MAX_COMPOSE_SOURCES:
        message = f"The number of source components provided ({len(wanted)}) must be from 1 to 32."
        raise Refusal(400, message)
    call.require("get")
    if body.get("deleteSourceObjects"):
        call.require("delete")
    target = call.target(writable(destination))
    with store.lock:
        sources = [_component(call, source) for source in wanted]
        if len({source.fields.get("storageClass", "STANDARD") for source in sources}) > 1:
            raise Refusal(400, "The source objects must have the same storage class.")
        content = Content.join((source.content for source in sources), composite=True)
        content.verify({"crc32c": destination.get("crc32c")})
        count = min(sum(source.components or 1 for source in sources), _MAX_COMPONENT_COUNT)
        item = store.write(target, content, count)
        if body.get("deleteSourceObjects"):
            for source in sources:
                if store.bucket(source.bucket).live(source.name) is source:
                    store.delete(source)
    return describe(call, item)


def _component(call: Call, source: Json) -> Object:
    generation = source.get("generation")
    item = call.state.store.find(
        call.request.bucket,
        source.get("name", ""),
        None if generation is None else integer(generation, "generation"),
    )
    Conditions.parse(source.get("objectPreconditions") or {}).check(item)
    return item


def copy(call: Call) -> Reply:
    with call.state.store.lock:
        item = _write_copy(call, _source(call, call.number("sourceGeneration")))
    return describe(call, item)


def move(call: Call) -> Reply:
    call.require("delete")
    with call.state.store.lock:
        source = _source(call, None)
        if source.name == call.request.name:
            raise Refusal(400, "The source and destination must have different names.")
        item = _write_copy(call, source)
        call.state.store.delete(source)
    return describe(call, item)


def rewrite(call: Call) -> Reply:
    """The token holds the source's generation, the progress, and a digest of the other fields."""
    query = dict(call.request.query)
    token = query.pop("rewriteToken", None)
    digest = zlib.crc32(repr((call.request.path, sorted(query.items()))).encode())
    generation, done = call.number("sourceGeneration"), 0
    if token:
        numbers = [integer(number, "rewriteToken") for number in token.split("-")]
        if len(numbers) != 3 or numbers[2] != digest:
            raise Refusal(400, "The request differs from the one that began this rewrite.")
        generation, done, _ = numbers
    step = call.number("maxBytesRewrittenPerCall")
    if step and step % (1 << 20):
        raise Refusal(400, "maxBytesRewrittenPerCall must be a multiple of 1048576.")

    with call.state.store.lock:
        source = _source(call, generation)
        size = source.content.size
        done = min(done + (call.fault.rewrite_step or step or size), size)
        document = {
            "kind": "storage#rewriteResponse",
            "totalBytesRewritten": str(done),
            "objectSize": str(size),
            "done": done == size,
        }
        if done < size:
            call.state.store.admit(call.target({}))
            return answer(call, document | {"rewriteToken": f"{source.generation}-{done}-{digest}"})
        item = _write_copy(call, source)
    return answer(call, document | {"resource": object_resource(item, call.state.url)})


def _source(call: Call, generation: int | None) -> Object:
    # The path begins /storage/v1/b/BUCKET/o/NAME/.
    bucket, _, name = map(unquote, call.request.path.split("/")[4:7])
    call.require("get", bucket)
    source = call.state.store.find(bucket, name, generation)
    Conditions.parse(call.request.query, "ifSource").check(source)
    return source


def _write_copy(call: Call, source: Object) -> Object:
    """Fields in the request replace all of the source's."""
    target = call.target(writable(json_object(call.body)) or source.fields)
    return call.state.store.write(target, source.content, source.components)


def list_buckets(call: Call) -> Reply:
    _require_project(call)
    query = call.request.query
    with call.state.store.lock:
        buckets = [
            bucket
            for name, bucket in sorted(call.state.store.buckets.items())
            if name.startswith(query.get("prefix", "")) and name >= query.get("pageToken", "")
        ]
    size = call.page_size("maxResults")
    document: Json = {"kind": "storage#buckets"}
    if buckets[:size]:
        document["items"] = [bucket_resource(bucket, call.state.url) for bucket in buckets[:size]]
    if buckets[size:]:
        document["nextPageToken"] = buckets[size].name
    return answer(call, document)


def insert_bucket(call: Call) -> Reply:
    _require_project(call)
    body = json_object(call.body)
    bucket = Bucket(
        str(body.get("name", "")),
        versioning=bool((body.get("versioning") or {}).get("enabled")),
        requester_pays=bool((body.get("billing") or {}).get("requesterPays")),
        hierarchical=bool((body.get("hierarchicalNamespace") or {}).get("enabled")),
    )
    uniform = (body.get("iamConfiguration") or {}).get("uniformBucketLevelAccess") or {}
    if bucket.hierarchical and not uniform.get("enabled"):
        raise Refusal(400, "A hierarchical bucket needs uniform bucket-level access.")
    call.request.bucket = bucket.name
    return answer(call, bucket_resource(call.state.store.create_bucket(bucket), call.state.url))


def _require_project(call: Call) -> None:
    call.require("admin", "*")
    if not call.request.query.get("project"):
        raise Refusal(400, "Required parameter: project")


def get_bucket(call: Call) -> Reply:
    call.require("admin")
    bucket = call.state.store.bucket(call.request.bucket)
    return answer(call, bucket_resource(bucket, call.state.url))


def delete_bucket(call: Call) -> Reply:
    call.require("admin")
    call.state.store.delete_bucket(call.request.bucket)
    return Reply(204)


def storage_layout(call: Call) -> Reply:
    call.require("list")
    bucket = call.state.store.bucket(call.request.bucket)
    layout = {
        "kind": "storage#storageLayout",
        "bucket": bucket.name,
        "location": "US",
        "locationType": "multi-region",
        "hierarchicalNamespace": {"enabled": bucket.hierarchical},
    }
    return answer(call, layout)


def issue_token(call: Call) -> Reply:
    return call.state.access.issue(bytes(call.body))
