"""The JSON API's calls on the folders of a hierarchical bucket."""

import secrets
from urllib.parse import quote, unquote

from warmfs.testing._server._call import Call
from warmfs.testing._server._json_api import answer
from warmfs.testing._server._messages import Json, Refusal, Reply, json_object
from warmfs.testing._server._resources import timestamp
from warmfs.testing._server._store import Bucket, folders_above


def get(call: Call) -> Reply:
    with call.state.store.lock:
        bucket = _bucket(call, "get")
        return answer(call, _resource(call, bucket, _existing(bucket, call.request.name)))


def insert(call: Call) -> Reply:
    name = _folder_name(str(json_object(call.body).get("name", "")))
    call.request.name = name
    with call.state.store.lock:
        bucket = _bucket(call, "create")
        _check_vacant(bucket, name, needs_parent=not call.flag("recursive"))
        bucket.add_folders(name)
        return answer(call, _resource(call, bucket, name))


def delete(call: Call) -> Reply:
    with call.state.store.lock:
        bucket = _bucket(call, "delete")
        name = _existing(bucket, call.request.name)
        if bucket.names_in(name) or len(bucket.folders_in(name)) > 1:
            raise Refusal(409, "The folder you tried to delete is not empty.")
        del bucket.folders[name]
    return Reply(204)


def list_folders(call: Call) -> Reply:
    """Every folder at or below the prefix, or with a delimiter, down to one level below it."""
    query = call.request.query
    prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
    if prefix[-1:] not in ("", "/") or delimiter not in ("", "/"):
        raise Refusal(400, "A prefix must end with /, which is also the only delimiter.")
    start = max(query.get("startOffset", ""), query.get("pageToken", ""))
    size = call.page_size("pageSize")
    with call.state.store.lock:
        bucket = _bucket(call, "list")
        names = [
            name
            for name in bucket.folders_in(prefix)
            if name >= start
            and not (query.get("endOffset") and name >= query["endOffset"])
            and not (delimiter and name.count("/", len(prefix)) > 1)
        ]
        document: Json = {"kind": "storage#folders"}
        if names[:size]:
            document["items"] = [_resource(call, bucket, name) for name in names[:size]]
    if names[size:]:
        document["nextPageToken"] = names[size]
    return answer(call, document)


def rename(call: Call) -> Reply:
    """The folder moves at once, but only a later look at the operation shows it done."""
    call.require("delete")
    target = _folder_name(call.request.name)
    with call.state.store.lock:
        bucket = _bucket(call, "create")
        # The path begins /storage/v1/b/BUCKET/folders/NAME/.
        source = _existing(bucket, unquote(call.request.path.split("/")[6]))
        if target.startswith(source):
            raise Refusal(400, "A folder cannot be moved into itself.")
        _check_vacant(bucket, target, needs_parent=True)
        bucket.rename_folder(source, target)
        name = f"projects/_/buckets/{bucket.name}/operations/{secrets.token_urlsafe(24)}"
        operation = {"kind": "storage#operation", "name": name}
        result = _resource(call, bucket, target)
        call.state.operations[name] = operation | {"done": True, "response": result}
        call.state.forget_later(call.state.operations, name)
    return answer(call, operation | {"done": False})


def get_operation(call: Call) -> Reply:
    call.require("admin")
    name = f"projects/_/buckets/{call.request.bucket}/operations/{call.request.name}"
    if name not in call.state.operations:
        raise Refusal(404, "The operation does not exist.")
    return answer(call, call.state.operations[name])


def _bucket(call: Call, permission: str) -> Bucket:
    call.require(permission)
    bucket = call.state.store.bucket(call.request.bucket)
    if not bucket.hierarchical:
        raise Refusal(409, "The bucket does not support hierarchical namespace.")
    return bucket


def _folder_name(name: str) -> str:
    if not name:
        raise Refusal(400, "Required: the folder's name.")
    return name if name.endswith("/") else f"{name}/"


def _existing(bucket: Bucket, name: str) -> str:
    if (name := _folder_name(name)) not in bucket.folders:
        raise Refusal(404, "The folder does not exist.")
    return name


def _check_vacant(bucket: Bucket, name: str, needs_parent: bool) -> None:
    if name in bucket.folders:
        raise Refusal(409, "The folder you tried to create already exists.")
    if needs_parent and not all(above in bucket.folders for above in folders_above(name[:-1])):
        raise Refusal(400, "The parent folder does not exist.")


def _resource(call: Call, bucket: Bucket, name: str) -> Json:
    created = timestamp(bucket.folders[name])
    return {
        "kind": "storage#folder",
        "id": f"{bucket.name}/{name}",
        "selfLink": f"{call.state.url}/storage/v1/b/{bucket.name}/folders/{quote(name, safe='')}",
        "name": name,
        "bucket": bucket.name,
        "metageneration": "1",
        "createTime": created,
        "updateTime": created,
    }
