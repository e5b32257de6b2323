"""The rules that real clients never break, and so never show."""

import gzip
from xml.etree import ElementTree

import pytest

from warmfs.testing import Fault

MEDIA = "/download/storage/v1/b/data/o/key?alt=media"
UPLOAD = "/upload/storage/v1/b/data/o?name=key&uploadType="
UNIT = 256 * 1024
WRONG_CRC = "crc32c=AAAAAQ=="


@pytest.mark.parametrize("target", [MEDIA, "/storage/v1/b/data/o/key?alt=media", "/data/key"])
@pytest.mark.parametrize(
    ("wanted", "status", "content_range", "body"),
    [
        ("2-4", 206, "bytes 2-4/10", b"234"),
        ("8-", 206, "bytes 8-9/10", b"89"),
        ("8-99", 206, "bytes 8-9/10", b"89"),
        ("-3", 206, "bytes 7-9/10", b"789"),
        ("-99", 206, "bytes 0-9/10", b"0123456789"),
        ("4-2", 200, None, b"0123456789"),
    ],
)
def test_ranges(server, ask, target, wanted, status, content_range, body):
    generation = server.put("data", "key", b"0123456789")
    answer = ask("GET", target, Range=f"bytes={wanted}")
    assert (answer.status, answer.headers["Content-Range"], answer.body) == (
        status,
        content_range,
        body,
    )
    assert answer.headers["x-goog-generation"] == str(generation)
    assert answer.headers["x-goog-stored-content-length"] == "10"
    hashes = "crc32c=KAwGng==,md5=eB5eJF1ptWaXm4bijSPyxw=="
    is_json_range = status == 206 and "alt=media" in target
    assert answer.headers["x-goog-hash"] == (None if is_json_range else hashes)


@pytest.mark.parametrize(
    ("data", "wanted"), [(b"abc", "3-"), (b"abc", "-0"), (b"", "0-0"), (b"", "-1")]
)
def test_unsatisfiable_ranges(server, ask, data, wanted):
    server.put("data", "key", data)
    assert ask("GET", MEDIA, Range=f"bytes={wanted}").status == 416
    assert server.bytes_sent == 0


def test_transcoding_ignores_the_range(server, ask):
    stored = gzip.compress(b"text" * 100)
    server.put("data", "key", stored, content_encoding="gzip")
    answer = ask("GET", MEDIA, Range="bytes=0-3")
    assert (answer.status, answer.body) == (200, b"text" * 100)
    assert answer.headers["Content-Length"] is answer.headers["Content-Encoding"] is None
    assert answer.headers["x-goog-stored-content-encoding"] == "gzip"
    server.put("data", "key", stored, content_encoding="gzip", cache_control="no-transform")
    assert ask("GET", MEDIA, Range="bytes=0-3").body == stored[:4]


def test_a_slash_in_a_name_must_be_encoded(server, ask):
    server.put("data", "a/b", b"")
    assert [ask("GET", f"/storage/v1/b/data/o/{name}").status for name in ("a%2Fb", "a/b")] == [
        200,
        404,
    ]


def test_partial_responses(server, ask):
    server.put("data", "a", b"x")
    server.put("data", "b", b"x")
    answer = ask("GET", "/storage/v1/b/data/o?maxResults=1&fields=items(name,size),kind")
    assert answer.json() == {"kind": "storage#objects", "items": [{"name": "a", "size": "1"}]}


def test_storage_layout(ask):
    assert ask("GET", "/storage/v1/b/data/storageLayout").json()["bucket"] == "data"
    assert ask("GET", "/storage/v1/b/missing/storageLayout").status == 404


@pytest.mark.parametrize(
    ("method", "target", "body"),
    [
        ("GET", "/storage/v1/b/data/o?pageToken=nonsense", None),
        ("GET", "/storage/v1/b/data/o/key?generation=x", None),
        ("GET", "/storage/v1/b/data/o/%ff", None),
        ("POST", UPLOAD + "resumable", "{"),
        ("POST", UPLOAD + "multipart", "no boundary"),
        ("POST", "/storage/v1/b/data/o/key/compose", {"sourceObjects": []}),
    ],
)
def test_malformed_requests_get_400(ask, capfd, method, target, body):
    assert ask(method, target, body).status == 400
    assert capfd.readouterr().err == ""


def test_uploads_with_a_wrong_checksum_store_nothing(server, ask):
    assert ask("POST", UPLOAD + "media", b"abc", x_goog_hash=WRONG_CRC).status == 400
    session = ask("POST", UPLOAD + "resumable", {"md5Hash": "eB5eJF1ptWaXm4bijSPyxw=="})
    assert ask("PUT", session.headers["Location"], b"abc").status == 400
    session = ask("POST", UPLOAD + "resumable")
    assert ask("PUT", session.headers["Location"], b"abc", x_goog_hash=WRONG_CRC).status == 400
    assert (server.names("data"), server.open_uploads) == ([], [])


def test_a_request_body_may_be_chunked(server, ask):
    assert ask("POST", UPLOAD + "media", iter([b"ab", b"cd"])).status == 200
    assert server.get("data", "key") == b"abcd"


def test_resumable_session(server, ask):
    uri = ask("POST", UPLOAD + "resumable").headers["Location"]

    def put(content_range, body=b""):
        answer = ask("PUT", uri, body, Content_Range=f"bytes {content_range}")
        return answer.status, answer.headers["Range"]

    assert put("*/*") == (308, None)
    assert put("0-9/*", bytes(10)) == (400, None)
    assert put(f"0-{UNIT}/*", b"a" * (UNIT + 1)) == (308, f"bytes=0-{UNIT - 1}")
    assert put(f"{UNIT + 1}-{UNIT + 1}/{UNIT + 2}", b"x") == (400, None)
    assert put(f"0-{2 * UNIT - 1}/*", b"b" * 2 * UNIT) == (308, f"bytes=0-{2 * UNIT - 1}")
    assert put(f"*/{2 * UNIT}") == put("*/*") == (200, None)
    assert server.get("data", "key") == b"a" * UNIT + b"b" * UNIT


def test_a_resumable_upload_checks_its_precondition_at_the_end_too(server, ask):
    uri = ask("POST", UPLOAD + "resumable&ifGenerationMatch=0").headers["Location"]
    server.put("data", "key", b"first")
    assert ask("PUT", uri, b"second").status == 412
    assert server.get("data", "key") == b"first"


def test_cancelling_a_resumable_upload(server, ask):
    uri = ask("POST", UPLOAD + "resumable").headers["Location"]
    assert ask("DELETE", uri).status == 499
    assert ask("PUT", uri, b"late").status == 404
    assert (server.names("data"), server.open_uploads) == ([], [])


def xml_text(answer, tag):
    return ElementTree.fromstring(answer.body).findtext(f"{{*}}{tag}")


def test_multipart_upload_rules(server, ask):
    refused = ask("POST", "/data/key?uploads", x_goog_if_generation_match="0")
    assert (refused.status, xml_text(refused, "Code")) == (400, "NotImplemented")
    upload = "/data/key?uploadId=" + xml_text(ask("POST", "/data/key?uploads"), "UploadId")
    parts = {1: b"small", 2: bytes(5 << 20), 3: b"last"}
    etags = {n: ask("PUT", f"{upload}&partNumber={n}", parts[n]).headers["ETag"] for n in parts}
    damaged = ask("PUT", f"{upload}&partNumber=4", b"x", x_goog_hash=WRONG_CRC)
    assert xml_text(damaged, "Code") == "BadDigest"

    def complete(*numbers):
        listed = "".join(
            f"<Part><PartNumber>{n}</PartNumber><ETag>{etags.get(n)}</ETag></Part>" for n in numbers
        )
        answer = ask("POST", upload, f"<CompleteMultipartUpload>{listed}</CompleteMultipartUpload>")
        return xml_text(answer, "Code")

    assert complete(1, 2) == "EntityTooSmall"
    assert complete(2, 1) == "InvalidPartOrder"
    assert complete(2, 4) == "InvalidPart"
    assert (server.names("data"), server.open_uploads) == ([], [("data", "key")])
    assert complete(2, 3) is None
    assert server.get("data", "key") == parts[2] + parts[3]
    server.put("data", "key", b"newer")
    assert complete(2, 3) is None
    assert server.get("data", "key") == b"newer"
    assert xml_text(ask("PUT", f"{upload}&partNumber=1", b"late"), "Code") == "NoSuchUpload"


def test_an_abort_must_state_its_length(server, ask):
    upload = "/data/key?uploadId=" + xml_text(ask("POST", "/data/key?uploads"), "UploadId")
    assert [ask("DELETE", upload, body).status for body in (None, b"")] == [411, 204]


def test_custom_metadata_is_limited(server, ask):
    server.put("data", "key", b"")
    changes = [{"metadata": {"k": "v" * size}} for size in (8191, 8192)]
    assert [ask("PATCH", "/storage/v1/b/data/o/key", each).status for each in changes] == [200, 400]


def test_multipart_uploads_can_be_refused(server, ask):
    server.inject(Fault(kind="multipart_start", status=501))
    assert xml_text(ask("POST", "/data/key?uploads"), "Code") == "NotImplemented"
    assert server.open_uploads == []
