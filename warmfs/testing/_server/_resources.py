"""How objects and buckets are described: as JSON resources, and as headers."""

import re
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from warmfs.testing._server._messages import Json, Refusal
from warmfs.testing._server._store import Bucket, Object

HEADER_FIELDS = {
    "Content-Type": "contentType",
    "Content-Encoding": "contentEncoding",
    "Content-Disposition": "contentDisposition",
    "Content-Language": "contentLanguage",
    "Cache-Control": "cacheControl",
    "x-goog-custom-time": "customTime",
    "x-goog-storage-class": "storageClass",
    "x-goog-encryption-kms-key-name": "kmsKeyName",
}
WRITABLE = (*HEADER_FIELDS.values(), "metadata", "temporaryHold", "eventBasedHold")
_CUSTOM = "x-goog-meta-"
_MAX_CUSTOM_BYTES = 8 * 1024


def writable(resource: Json) -> Json:
    """The fields of a client's resource that the service keeps."""
    fields = {key: resource[key] for key in WRITABLE if resource.get(key) is not None}
    custom = fields.pop("metadata", {})
    if not isinstance(custom, dict) or any(isinstance(v, dict | list) for v in custom.values()):
        raise Refusal(400, "metadata must map strings to strings.")
    if custom := {key: str(value) for key, value in custom.items() if value is not None}:
        fields["metadata"] = custom
    text = "".join(key + value for key, value in custom.items())
    if len(text.encode(errors="replace")) > _MAX_CUSTOM_BYTES:
        raise Refusal(400, f"Custom metadata may take at most {_MAX_CUSTOM_BYTES} bytes.")
    return fields


def fields_from_headers(headers: Mapping[str, str]) -> Json:
    resource: Json = {key: headers.get(name.lower()) for name, key in HEADER_FIELDS.items()}
    resource["metadata"] = {
        name.removeprefix(_CUSTOM): value
        for name, value in headers.items()
        if name.startswith(_CUSTOM)
    }
    return writable(resource)


def headers_from_fields(fields: Json, *, custom: bool) -> dict[str, str]:
    headers = {name: str(fields[key]) for name, key in HEADER_FIELDS.items() if key in fields}
    if custom:
        headers.update((_CUSTOM + key, value) for key, value in fields.get("metadata", {}).items())
    return {name: value for name, value in headers.items() if (name + value).isprintable()}


def timestamp(seconds: float) -> str:
    whole, milliseconds = divmod(int(seconds * 1000), 1000)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(whole))}.{milliseconds:03}Z"


def object_resource(item: Object, url: str) -> Json:
    path = f"storage/v1/b/{item.bucket}/o/{quote(item.name, safe='')}"
    hashes = item.content.hashes()
    resource = {
        "kind": "storage#object",
        "id": f"{item.bucket}/{item.name}/{item.generation}",
        "selfLink": f"{url}/{path}",
        "mediaLink": f"{url}/download/{path}?generation={item.generation}&alt=media",
        "name": item.name,
        "bucket": item.bucket,
        "generation": str(item.generation),
        "metageneration": str(item.metageneration),
        "storageClass": "STANDARD",
        "size": str(item.content.size),
        "md5Hash": hashes.get("md5"),
        "crc32c": hashes["crc32c"],
        "componentCount": item.components,
        "etag": item.etag,
        "timeCreated": timestamp(item.generation / 1e6),
        "updated": timestamp(item.updated),
        "timeDeleted": item.deleted and timestamp(item.deleted),
        **item.fields,
    }
    return {key: value for key, value in resource.items() if value is not None}


def bucket_resource(bucket: Bucket, url: str) -> Json:
    return {
        "kind": "storage#bucket",
        "id": bucket.name,
        "name": bucket.name,
        "selfLink": f"{url}/storage/v1/b/{bucket.name}",
        "projectNumber": "0",
        "metageneration": "1",
        "location": "US",
        "locationType": "multi-region",
        "storageClass": "STANDARD",
        "timeCreated": timestamp(bucket.created),
        "updated": timestamp(bucket.created),
        "versioning": {"enabled": bucket.versioning},
        "billing": {"requesterPays": bucket.requester_pays},
        **({"hierarchicalNamespace": {"enabled": True}} if bucket.hierarchical else {}),
    }


def select_fields(document: Json, selection: str | None) -> Json:
    """The partial response that a `fields` parameter such as "items(name,size),kind" asks for."""
    if not selection:
        return document
    root: Json = {}
    scopes, node = [root], root
    for token in re.findall(r"[(),]|[^(),/\s]+", selection):
        if token == "(":
            scopes.append(node)
        elif token == ")":
            scopes.pop()
        elif token != ",":
            node = node.setdefault(token, {})
            continue
        if not scopes:
            break
        node = scopes[-1]
    if len(scopes) != 1:
        raise Refusal(400, f"Invalid field selection {selection}")
    selected: Json = _prune(document, root)
    return selected


def _prune(value: Any, wanted: Json) -> Any:
    if isinstance(value, list):
        return [_prune(entry, wanted) for entry in value]
    if not isinstance(value, dict) or not wanted or "*" in wanted:
        return value
    return {key: _prune(value[key], inner) for key, inner in wanted.items() if key in value}
