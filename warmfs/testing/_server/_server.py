"""The server as a test sees it."""

import os
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

from warmfs.testing._server._call import State
from warmfs.testing._server._content import Content
from warmfs.testing._server._faults import Fault
from warmfs.testing._server._link import Link
from warmfs.testing._server._messages import Refusal, Request
from warmfs.testing._server._resources import WRITABLE, object_resource, writable
from warmfs.testing._server._service import Service
from warmfs.testing._server._store import Bucket, Target
from warmfs.testing._server._wire import Listener, listen


class GCSServer:
    """A strict stand-in for Google Cloud Storage on 127.0.0.1, with its objects in memory.

    It serves from its creation until `close`, or the end of a `with` block. `warmfs serve` runs it
    as a command.

        with GCSServer() as server:
            server.put("bucket", "key", b"data")
            server.inject(Fault(kind="download", status=503, times=1))
            fs = warmfs.filesystem("gs", token="anon", endpoint_url=server.url)
            assert fs.cat_file("bucket/key") == b"data"
            assert [request.status for request in server.requests] == [503, 206]

    `link` slows it to a network's pace, `tls` serves HTTPS (and needs trustme), and `page_size`
    caps listings. `port` is by default any free one. With `log=False`, `requests` stays empty, so
    that a long run does not fill the memory. The methods are thread-safe, and bypass the log, the
    faults and access control.

    Unlike the service, it allows bucket names of one character and by default any rate of writes,
    has no ACLs or encryption, checks no signature, and gives parts, and objects over 32 MiB, an
    MD5 only if their uploader sent one.
    """

    url: str
    """The endpoint, without a trailing slash."""
    token_url: str
    """An OAuth endpoint for service accounts and refresh tokens, to use as their `token_uri`."""
    ca_file: str | None
    """With `tls`, the path of the certificate that clients must trust."""

    def __init__(
        self,
        link: Link | None = None,
        tls: bool = False,
        page_size: int = 1000,
        *,
        port: int = 0,
        log: bool = True,
    ) -> None:
        if page_size < 1:
            raise ValueError(f"page_size must be at least 1, not {page_size}")
        with ExitStack() as on_error:
            sock = on_error.enter_context(listen(port))
            context, self.ca_file = _certify() if tls else (None, None)
            on_error.pop_all()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{sock.getsockname()[1]}"
        self.token_url = f"{self.url}/token"
        self._pid = os.getpid()
        self._state = State(self.url, page_size)
        self._store = self._state.store
        self._service = Service(self._state, log)
        self._listener = Listener(sock, self._service, link, context)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop every connection, hanging ones too, and refuse new ones."""
        self._listener.close()
        if self.ca_file and self._pid == os.getpid():
            with suppress(FileNotFoundError):
                os.unlink(self.ca_file)

    def create_bucket(
        self,
        name: str,
        versioning: bool = False,
        requester_pays: bool = False,
        *,
        hierarchical: bool = False,
        write_interval: float = 0.0,
    ) -> None:
        """Create a bucket, or change the settings of one that exists.

        A `hierarchical` bucket has folders, which uploads create and which outlive their objects.
        A write that comes within `write_interval` seconds of the last one to the same name gets
        a 429; the service's limit is 1.
        """
        if hierarchical and versioning:
            raise ValueError("a hierarchical bucket cannot have versioning")
        with _as_builtin_errors(), self._store.lock:
            bucket = self._store.buckets.get(name) or self._store.create_bucket(Bucket(name))
            if hierarchical != bucket.hierarchical and (bucket.names or bucket.folders):
                raise ValueError("only an empty bucket can change between flat and hierarchical")
            bucket.versioning, bucket.requester_pays = versioning, requester_pays
            bucket.hierarchical, bucket.write_interval = hierarchical, write_interval

    def put(self, /, bucket: str, name: str, data: bytes, **metadata: Any) -> int:
        """Write an object, creating the bucket if need be, and return its generation.

        `metadata` takes the JSON API's writable fields, spelled `contentEncoding` or
        `content_encoding`; custom metadata is the field `metadata`.
        """
        fields = {_camel_case(key): value for key, value in metadata.items()}
        if unknown := fields.keys() - WRITABLE:
            raise TypeError(f"objects have no field {min(unknown)!r}; choose from {WRITABLE}")
        return self._put(bucket, name, Content([memoryview(bytes(data))]), fields)

    def _put(self, bucket: str, name: str, content: Content, fields: dict[str, Any]) -> int:
        with _as_builtin_errors(), self._store.lock:
            if bucket not in self._store.buckets:
                self.create_bucket(bucket)
            target = Target(bucket, name, writable(fields), rate_limited=False)
            return self._store.write(target, content).generation

    def get(self, bucket: str, name: str, generation: int | None = None) -> bytes:
        """An object's stored bytes. Raises FileNotFoundError, as `stat` and `delete` do."""
        with _as_builtin_errors():
            return bytes(self._store.find(bucket, name, generation).content)

    def stat(self, bucket: str, name: str) -> dict[str, Any]:
        """An object's resource, as the JSON API gives it."""
        with _as_builtin_errors():
            return object_resource(self._store.find(bucket, name), self.url)

    def delete(self, bucket: str, name: str) -> None:
        """Delete an object. A bucket with versioning keeps its generation."""
        with _as_builtin_errors(), self._store.lock:
            self._store.delete(self._store.find(bucket, name))

    def names(self, bucket: str) -> list[str]:
        """The names of the live objects, sorted."""
        with _as_builtin_errors(), self._store.lock:
            found = self._store.bucket(bucket)
            return [name for name in found.names if found.live(name)]

    def folders(self, bucket: str) -> list[str]:
        """The names of a hierarchical bucket's folders, sorted. Each ends in "/"."""
        with _as_builtin_errors(), self._store.lock:
            return self._store.bucket(bucket).folders_in("")

    @property
    def open_uploads(self) -> list[tuple[str, str]]:
        """The bucket and name of each unfinished resumable or multipart upload."""
        with self._store.lock:
            targets = [s.target for s in self._state.resumables.values() if s.result is None]
            targets += [upload.target for upload in self._state.multiparts.values()]
        return [(target.bucket, target.name) for target in targets]

    @property
    def requests(self) -> list[Request]:
        """The requests since `clear_log`, in order of arrival. A batch is followed by its calls.

        Each has `kind`, `method`, `bucket`, `name`, `query`, `headers`, `range`, `token`, `status`,
        `bytes_sent` and `bytes_received`.
        """
        return self._service.log.copy()

    @property
    def bytes_sent(self) -> int:
        """How many bytes of objects the server has sent since `clear_log`."""
        return sum(r.bytes_sent for r in self.requests if r.kind == "download" and r.status < 300)

    def clear_log(self) -> None:
        """Empty `requests`, and so reset `bytes_sent`."""
        self._service.log.clear()

    def inject(self, fault: Fault) -> Fault:
        """Add a fault after those already injected, and return it."""
        self._service.faults.add(fault)
        return fault

    def clear_faults(self) -> None:
        """Remove every injected fault. A request that hangs already goes on hanging."""
        self._service.faults.clear()

    def grant(self, identity: str | None, bucket: str, *permissions: str) -> None:
        """Set what `identity` may do in `bucket` ("*" for all). The first grant ends open access.

        An identity is a bearer token, or a service account's email or a refresh token, which
        `token_url` exchanges for one; None is everyone. The permissions are "get", "list",
        "create" (which covers patching) and "delete" on objects and folders, and "admin" on buckets
        and their operations. Overwriting needs "delete". An unknown token gets 401, a missing
        permission 403.

        Objects that everyone may get are cached by URL, as their Cache-Control allows, and by
        default for an hour.
        """
        self._state.access.grant(identity, bucket, permissions)

    def expire_tokens(self, *tokens: str) -> None:
        """Answer 401 to these tokens, or by default to all that `token_url` has issued so far."""
        self._state.access.expire(tokens)


@contextmanager
def _as_builtin_errors() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise (FileNotFoundError if refusal.status == 404 else ValueError)(str(refusal)) from None


def _camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.title() for word in rest)


def _certify() -> tuple[ssl.SSLContext, str]:
    """A server's context with a new certificate, and the path of its authority's."""
    try:
        import trustme
    except ImportError as error:
        raise ImportError("tls=True needs trustme: pip install trustme") from error
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", "localhost").configure_cert(context)
    with tempfile.NamedTemporaryFile(prefix="warmfs-ca-", suffix=".pem", delete=False) as file:
        file.write(authority.cert_pem.bytes())
    return context, file.name
