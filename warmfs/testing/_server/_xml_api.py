"""The XML API's listing, uploads and multipart uploads. Its listing is also S3's ListObjectsV2."""

import secrets
from dataclasses import replace
from urllib.parse import quote
from xml.etree import ElementTree

from warmfs.testing._server._call import Call, Multipart
from warmfs.testing._server._content import Content, claimed_hashes
from warmfs.testing._server._downloads import version_headers
from warmfs.testing._server._messages import Refusal, Reply, integer, xml_elements, xml_reply
from warmfs.testing._server._resources import fields_from_headers, timestamp
from warmfs.testing._server._store import Conditions, Query

_MIN_PART_SIZE = 5 << 20
_MAX_PARTS = 10_000


def head_bucket(call: Call) -> Reply:
    call.require("list")
    call.state.store.bucket(call.request.bucket)
    return Reply(200)


def list_objects(call: Call) -> Reply:
    call.require("list")
    given, bucket = call.request.query, call.request.bucket
    after = given.get("start-after")
    query = Query(
        given.get("prefix", ""), given.get("delimiter", ""), f"{after}\0" if after else ""
    )
    size = call.page_size("max-keys")
    page = call.state.store.page(bucket, query, size, given.get("continuation-token"))
    encoded = given.get("encoding-type") == "url"

    def spell(name: str) -> str:
        return quote(name) if encoded else name

    inner = xml_elements(
        Name=bucket,
        Prefix=spell(query.prefix),
        KeyCount=len(page.objects) + len(page.prefixes),
        MaxKeys=size,
        IsTruncated="true" if page.token else "false",
        **({"NextContinuationToken": page.token} if page.token else {}),
        **({"EncodingType": "url"} if encoded else {}),
    )
    for item in page.objects:
        entry = xml_elements(
            Key=spell(item.name),
            LastModified=timestamp(item.generation // 1_000_000),
            ETag=item.xml_etag,
            Size=item.content.size,
            StorageClass="STANDARD",
        )
        inner += f"<Contents>{entry}</Contents>"
    for prefix in page.prefixes:
        inner += f"<CommonPrefixes>{xml_elements(Prefix=spell(prefix))}</CommonPrefixes>"
    return xml_reply("ListBucketResult", inner)


def _verified_body(call: Call) -> Content:
    if "x-goog-copy-source" in call.request.headers:
        raise Refusal(400, "This server does not simulate the XML API's copy.", "NotImplemented")
    content = call.received(call.body)
    if call.request.kind == "multipart_part":
        content.has_md5 = False  # Hashing every part would be slower than the link.
    content.verify(claimed_hashes(call.request.headers))
    return content


def upload(call: Call) -> Reply:
    target = call.target(fields_from_headers(call.request.headers))
    item = call.state.store.write(target, _verified_body(call))
    return Reply(200, {"ETag": item.xml_etag, **version_headers(item)})


def _refuse_preconditions(call: Call) -> None:
    headers = call.request.headers
    if call.conditions() != Conditions() or "if-match" in headers or "if-none-match" in headers:
        raise Refusal(400, "Multipart uploads do not support preconditions.", "NotImplemented")


def _require_length(call: Call) -> None:
    if not call.request.headers.keys() & {"content-length", "transfer-encoding"}:
        raise Refusal(411, "This request requires a Content-Length header.")


def start(call: Call) -> Reply:
    _refuse_preconditions(call)
    request, state = call.request, call.state
    _require_length(call)
    target = call.target(fields_from_headers(request.headers))
    upload_id = secrets.token_urlsafe(24)
    with state.store.lock:
        state.store.admit(target._replace(may_overwrite=True))
        state.multiparts[upload_id] = Multipart(target)
    inner = xml_elements(Bucket=request.bucket, Key=request.name, UploadId=upload_id)
    return xml_reply("InitiateMultipartUploadResult", inner)


def _upload(call: Call) -> Multipart:
    call.require("create")
    _refuse_preconditions(call)
    request = call.request
    found = call.state.multiparts.get(request.query["uploadId"])
    if not found or (found.target.bucket, found.target.name) != (request.bucket, request.name):
        raise Refusal(404, "The requested upload was not found.", "NoSuchUpload")
    return found


def put_part(call: Call) -> Reply:
    found = _upload(call)
    number = call.number("partNumber") or 0
    if not 1 <= number <= _MAX_PARTS:
        raise Refusal(400, f"partNumber must be from 1 to {_MAX_PARTS}.")
    content = _verified_body(call)
    # Equal data gives an equal ETag, so a part that arrives twice is harmless.
    etag = f'"{content.crc32c.encode().hex()}{content.size:016x}"'
    with call.state.store.lock:
        found.parts[number] = etag, content
    return Reply(200, {"ETag": etag, "x-goog-hash": content.hash_header()})


def complete(call: Call) -> Reply:
    """A repeat gets the first answer again, and writes nothing."""
    call.require("create")
    key, completed = (call.request.path, call.request.query["uploadId"]), call.state.completed
    with call.state.store.lock:
        if key not in completed:
            completed[key] = _assemble(call)
            call.state.forget_later(completed, key)
        return replace(completed[key], headers=dict(completed[key].headers))


def _assemble(call: Call) -> Reply:
    request, state = call.request, call.state
    found = _upload(call)
    content = Content.join(_listed_parts(bytes(call.body), found), composite=True)
    content.verify({"crc32c": claimed_hashes(request.headers).get("crc32c")})
    item = state.store.write(found.target, content)
    del state.multiparts[request.query["uploadId"]]
    inner = xml_elements(
        Location=state.url + request.path, Bucket=item.bucket, Key=item.name, ETag=item.xml_etag
    )
    reply = xml_reply("CompleteMultipartUploadResult", inner)
    reply.headers.update(version_headers(item), ETag=item.xml_etag)
    return reply


def _listed_parts(body: bytes, found: Multipart) -> list[Content]:
    try:
        listed = ElementTree.fromstring(body).findall("{*}Part")
    except ElementTree.ParseError:
        listed = []
    if not listed:
        raise Refusal(400, "The XML you provided does not list any parts.", "MalformedXML")
    parts: list[Content] = []
    previous = 0
    for element in listed:
        number = integer(element.findtext("{*}PartNumber"), "PartNumber")
        etag, content = found.parts.get(number, ("", None))
        if content is None or etag.strip('"') != element.findtext("{*}ETag", "").strip('"'):
            raise Refusal(400, f"Part {number} was not found with that ETag.", "InvalidPart")
        if number <= previous:
            raise Refusal(400, "The parts are not in ascending order.", "InvalidPartOrder")
        if parts and parts[-1].size < _MIN_PART_SIZE:
            raise Refusal(400, f"Part {previous} is smaller than 5 MiB.", "EntityTooSmall")
        parts.append(content)
        previous = number
    return parts


def abort(call: Call) -> Reply:
    _require_length(call)
    with call.state.store.lock:
        _upload(call)
        del call.state.multiparts[call.request.query["uploadId"]]
    return Reply(204)
