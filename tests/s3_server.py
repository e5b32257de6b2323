"""moto's S3 on 127.0.0.1, with a request log, scripted faults and checks that moto leaves out.

    with S3Server() as server:
        server.client.create_bucket(Bucket="bucket")
        server.fail("GET", status=503, times=2)
        warmfs.open("s3://bucket/key", **server.options).read()
        assert len(server.log) == 3

moto keeps its buckets in the process, so servers that run at once share them.
"""

import base64
import gzip
import hashlib
import io
import re
import socket
import threading
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from urllib.parse import parse_qsl, unquote

import boto3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response

SETUP_KEY = "setup"
CUSTOMER_KEY = "x-amz-server-side-encryption-customer-key-md5"
AUTHORIZATION = re.compile(
    r"Credential=(.*?)/\d+/(.*?)/(.*?)/.*SignedHeaders=(.*?), ?Signature=(.*)"
)


@dataclass
class Seen:
    """One request. `path` is "bucket/key", and header names are in lower case."""

    method: str
    path: str
    query: dict
    headers: dict
    key: str | None
    """The access key that signed it."""
    status: int | None = None
    sent: int = 0
    """Bytes in the reply's body."""


@dataclass
class Fault:
    """What happens to the next `times` requests that match."""

    method: str | None = None
    path: str | None = None
    when: Callable[[Seen], bool] = lambda seen: True
    times: float = 1
    status: int | None = None
    """Answer with this error, and `code`, instead of serving the request."""
    code: str = "InternalError"
    lose_reply: bool = False
    """Close the connection instead of answering. Unless `status` is set, the request is served."""
    cut_after: int | None = None
    """Close the connection after this many bytes of the body."""
    ignore_range: bool = False
    before: Callable[[], object] = lambda: None
    after: Callable[[], object] = lambda: None
    """These two run around the serving of the request, and may make requests themselves."""
    edit: Callable[[Response], object] = lambda response: None
    edit_upload: Callable[[bytes], bytes] = lambda body: body


def error(status, code, headers=()):
    body = f"<Error><Code>{code}</Code><Message>refused by the test server</Message></Error>"
    return Response(body, status, dict(headers), content_type="application/xml")


class Quiet(WSGIRequestHandler):
    def log(self, *args):
        pass

    def send_response(self, code, message=None):
        self.send_response_only(code, message)  # Without a Server header of its own.


@cache
def moto():
    return create_backend_app("s3")


@dataclass
class S3Server:
    """Requests through `client` are for setting up: they meet no fault and stay out of `log`."""

    secrets: dict = field(default_factory=lambda: {"testing": "testing"})
    """By access key. Signatures are checked against these."""
    allow: Callable[[Seen], bool] = lambda seen: True
    """False gives 403."""
    regions: dict = field(default_factory=dict)
    """By bucket. A request signed for another region is turned away."""
    name: str | None = None
    """The Server header."""
    like_ceph: bool = False
    """Behave as Ceph 16 does; see `as_ceph_sees` and `as_ceph_answers`."""
    ignored_headers: Sequence[str] = ()
    """Accept these request headers, in lower case, and do as if they had not been sent."""
    inflates: bool = False
    """As Cloudflare R2, decompress a gzip-encoded object unless the request accepts gzip."""
    ssl_context: object = None
    log: list = field(default_factory=list)
    faults: list = field(default_factory=list)

    def __enter__(self):
        self._lock = threading.RLock()  # moto's conditions are not atomic without one.
        self._customer_keys = {}
        self._completed = set()
        self._server = make_server(
            "127.0.0.1", 0, self._serve, True, request_handler=Quiet, ssl_context=self.ssl_context
        )
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True)
        self._thread.start()
        self.url = f"{'https' if self.ssl_context else 'http'}://127.0.0.1:{self._server.port}"
        self.options = {"endpoint_url": self.url, "key": "testing", "secret": "testing"}
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=self.url,
            aws_access_key_id=SETUP_KEY,
            aws_secret_access_key=SETUP_KEY,
            verify=False,
            config=Config(retries={"total_max_attempts": 1}),
        )
        return self

    def __exit__(self, *exception):
        self.client.close()
        self._server.shutdown()
        self._thread.join()
        for account in list(s3_backends.values()):
            for backend in list(account.values()):
                backend.reset()

    def fail(self, method=None, path=None, **fault):
        """Script a `Fault`, and return it."""
        self.faults.append(scripted := Fault(method, path, **fault))
        return scripted

    def put(self, path, data, **params):
        bucket, key = path.split("/", 1)
        return self.client.put_object(Bucket=bucket, Key=key, Body=data, **params)

    def get(self, path, **params):
        bucket, key = path.split("/", 1)
        return self.client.get_object(Bucket=bucket, Key=key, **params)["Body"].read()

    def uploads(self, bucket):
        """The multipart uploads that are neither completed nor aborted."""
        return self.client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])

    def _serve(self, environ, start_response):
        request = Request(environ)
        path, _, query = environ["RAW_URI"].partition("?")
        headers = {name.lower(): value for name, value in request.headers}
        signed = AUTHORIZATION.search(headers.get("authorization", ""))
        seen = Seen(
            request.method,
            unquote(path)[1:],
            dict(parse_qsl(query, keep_blank_values=True)),
            headers,
            signed and signed[1],
        )
        fault = Fault() if seen.key == SETUP_KEY else self._record(seen)
        body = fault.edit_upload(request.get_data())
        environ.pop("HTTP_TRANSFER_ENCODING", None)
        environ.update({"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))})
        if fault.ignore_range:
            environ.pop("HTTP_RANGE", None)

        fault.before()
        if fault.status:
            response = error(fault.status, fault.code)
        else:
            with self._lock:
                response = self._check_access(seen, signed, environ["RAW_URI"]) or self._answer(
                    seen, environ, body
                )
        fault.after()
        if self.name:
            response.headers["Server"] = self.name
        fault.edit(response)

        data = b"" if seen.method == "HEAD" else response.get_data()[: fault.cut_after]
        seen.status, seen.sent = response.status_code, len(data)
        if fault.lose_reply:
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        start_response(response.status, response.headers.to_wsgi_list())
        return [data]

    def _answer(self, seen, environ, body):
        seen = without_headers(seen, environ, self.ignored_headers)
        like_ceph = self.like_ceph and seen.key != SETUP_KEY
        if like_ceph:
            seen = as_ceph_sees(seen, environ)
        inflate = self.inflates and seen.key != SETUP_KEY and must_inflate(seen)
        if inflate:
            environ.pop("HTTP_RANGE", None)
        response = (
            check_digests(seen, body)
            or self._check_conditions(seen)
            or self._through_moto(seen, environ)
        )
        if like_ceph:
            as_ceph_answers(seen, response)
        return inflated(seen, response) if inflate and response.status_code == 200 else response

    def _record(self, seen):
        with self._lock:
            self.log.append(seen)
            for fault in self.faults:
                matches = fault.method in (None, seen.method) and fault.path in (None, seen.path)
                if fault.times > 0 and matches and fault.when(seen):
                    fault.times -= 1
                    return fault
        return Fault()

    def _check_access(self, seen, signed, target):
        if seen.key == SETUP_KEY:
            return None
        if signed:
            key, region, service, names, signature = signed.groups()
            expected = self.regions.get(seen.path.split("/")[0], region)
            if region != expected:
                return error(301, "PermanentRedirect", {"x-amz-bucket-region": expected})
            if key not in self.secrets:
                return error(403, "InvalidAccessKeyId")
            names = names.split(";")
            if any(name.startswith("x-amz-") and name not in names for name in seen.headers):
                return error(403, "AccessDenied")
            headers = {name: seen.headers.get(name, "") for name in names}
            request = AWSRequest(seen.method, self.url + target, headers)
            request.context["timestamp"] = seen.headers["x-amz-date"]
            signer = S3SigV4Auth(Credentials(key, self.secrets[key]), service, region)
            text = signer.string_to_sign(request, signer.canonical_request(request))
            if signer.signature(text, request) != signature:
                return error(403, "SignatureDoesNotMatch")
        return None if self.allow(seen) else error(403, "AccessDenied")

    def _check_conditions(self, seen):
        headers = seen.headers
        if seen.query.get("uploadId") in self._completed:
            return error(404, "NoSuchUpload")
        completes = seen.method == "POST" and "uploadId" in seen.query
        if (completes or seen.method == "PUT") and "if-match" in headers:
            return mismatch(seen.path, {}, headers["if-match"])
        if seen.method in ("GET", "HEAD") and not seen.query.keys() & {"uploadId", "tagging"}:
            return self._check_customer_key(seen.path, headers.get(CUSTOMER_KEY))
        if source := headers.get("x-amz-copy-source"):
            path, _, query = source.lstrip("/").partition("?")
            key = headers.get(CUSTOMER_KEY.replace("x-amz-", "x-amz-copy-source-"))
            etag = headers.get("x-amz-copy-source-if-match")
            return self._check_customer_key(unquote(path), key) or (
                etag and mismatch(unquote(path), dict(parse_qsl(query)), etag)
            )
        return None

    def _check_customer_key(self, path, given):
        if (needed := self._customer_keys.get(path)) in (None, given):
            return None
        return error(403, "AccessDenied") if given and needed else error(400, "InvalidRequest")

    def _through_moto(self, seen, environ):
        response = Response.from_app(moto(), environ, buffered=True)
        if response.status_code == 416:  # S3 gives neither the size nor the ETag in headers.
            return error(416, "InvalidRange")
        completes = seen.method == "POST" and "uploadId" in seen.query
        if response.status_code < 300:
            if completes:
                self._completed.add(seen.query["uploadId"])
            if completes or (seen.method in ("PUT", "DELETE") and not seen.query):
                self._customer_keys[seen.path] = seen.headers.get(CUSTOMER_KEY)
            if "uploads" in seen.query and seen.method == "POST":
                for name in ("x-amz-checksum-algorithm", "x-amz-checksum-type"):
                    if name in seen.headers:
                        response.headers[name] = seen.headers[name]
            if "partNumber" in seen.query and "x-amz-checksum-crc32" in seen.headers:
                response.headers["x-amz-checksum-crc32"] = seen.headers["x-amz-checksum-crc32"]
        return response


def without_headers(seen, environ, prefixes):
    headers = {n: v for n, v in seen.headers.items() if not n.startswith(tuple(prefixes))}
    for name in seen.headers.keys() - headers.keys():
        del environ["HTTP_" + name.upper().replace("-", "_")]
    return replace(seen, headers=headers)


def as_ceph_sees(seen, environ):
    """Ceph 16 ignores CRCs, and every condition of a copy or of a multipart upload.

    It loses the tags of both. It compares the `If-Match` of a PUT with an ETag that has no quotes.
    """
    ignored = ["x-amz-checksum-", "x-amz-sdk-checksum-", "x-amz-copy-source-if-"]
    if "uploadId" in seen.query or "x-amz-copy-source" in seen.headers:
        ignored += ["if-match", "if-none-match"]
    if "uploads" in seen.query or "x-amz-copy-source" in seen.headers:
        ignored += ["x-amz-tagging"]
    headers = without_headers(seen, environ, ignored).headers
    if headers.get("x-amz-metadata-directive") == "REPLACE":
        environ["HTTP_X_AMZ_TAGGING_DIRECTIVE"] = "REPLACE"
    if seen.method == "PUT" and "if-match" in headers:
        headers["if-match"] = environ["HTTP_IF_MATCH"] = f'"{headers["if-match"]}"'
    return replace(seen, headers=headers)


def as_ceph_answers(seen, response):
    """The ETag of a copy has no quotes, and that of a completed upload is empty."""
    if response.status_code == 200 and "x-amz-copy-source" in seen.headers:
        unquoted = rb"<ETag>(?:\"|&quot;|&#34;)(.*?)(?:\"|&quot;|&#34;)</ETag>"
        response.set_data(re.sub(unquoted, rb"<ETag>\1</ETag>", response.get_data()))
    elif response.status_code == 200 and seen.method == "POST" and "uploadId" in seen.query:
        response.set_data(re.sub(rb"<ETag>.*?</ETag>", b"<ETag></ETag>", response.get_data()))


def must_inflate(seen):
    reads = seen.method in ("GET", "HEAD") and "/" in seen.path and "tagging" not in seen.query
    found = reads and find(seen.path)
    is_gzip = found and found.metadata.get("Content-Encoding") == "gzip"
    return is_gzip and "gzip" not in seen.headers.get("accept-encoding", "")


def inflated(seen, response):
    response.set_data(gzip.decompress(response.get_data()) if seen.method == "GET" else b"")
    response.headers["ETag"] = "W/" + response.headers["ETag"]
    for name in ("Content-Length", "Content-Encoding", "x-amz-checksum-crc32"):
        response.headers.remove(name)
    return response


def find(path, version=None):
    bucket, key = path.split("/", 1)
    backend = s3_backends["123456789012"]["aws"]
    return bucket in backend.buckets and backend.get_object(bucket, key, version)


def mismatch(path, query, etag):
    found = find(path, query.get("versionId"))
    if not found:
        return error(404, "NoSuchKey")
    return None if found.etag == etag else error(412, "PreconditionFailed")


def check_digests(seen, body):
    digests = {"content-md5": lambda: hashlib.md5(body).digest()}
    if "uploadId" not in seen.query or seen.method == "PUT":  # A completion's is of the object.
        digests["x-amz-checksum-crc32"] = lambda: zlib.crc32(body).to_bytes(4)
    for name, digest in digests.items():
        if name in seen.headers and base64.b64decode(seen.headers[name]) != digest():
            return error(400, "BadDigest")
    return None
