"""botocore, set up from the user's options: credentials, endpoints and operations."""

import errno
import inspect
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn
from urllib.parse import urlsplit

import botocore.session
from botocore import UNSIGNED, exceptions, xform_name
from botocore.config import Config
from botocore.credentials import Credentials, ReadOnlyCredentials
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError
from botocore.utils import parse_timestamp

from warmfs._util.fork import reset_after_fork
from warmfs.errors import TransientError
from warmfs.filesystems._http import Response, Transport
from warmfs.filesystems.s3 import _identity, _replies, _wire
from warmfs.filesystems.s3._credentials import KeySource, use_keys
from warmfs.filesystems.s3._errors import EXPIRED, NO_BUCKET, RefusalError
from warmfs.filesystems.s3._identity import Principal
from warmfs.filesystems.s3._minio import Overlaps
from warmfs.filesystems.s3._objects import split
from warmfs.filesystems.s3._options import Keys, Options, Params
from warmfs.filesystems.s3._replies import BadReplyError
from warmfs.filesystems.s3._shield import shielded
from warmfs.plugins import Retry

# Every region's own endpoint, but not a private link's, which may have a policy of its own.
_AWS_HOST = re.compile(r"s3[a-z0-9.-]*\.amazonaws\.com(\.cn)?")
_R2_HOST = ".r2.cloudflarestorage.com"
# What botocore's parsers raise for a field that has the wrong form.
_PARSE_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    ResponseParserError,
    RuntimeError,
    TypeError,
    ValueError,
)
# Each request is signed with the keys of that moment. A client that was given none would search
# for them as it is built, over the network.
_PLACEHOLDER_KEYS = {"aws_access_key_id": "unused", "aws_secret_access_key": "unused"}

# Reading botocore's models is most of the cost of a client, so sessions share them.
_loader = lru_cache(maxsize=4)(create_loader)


@dataclass(slots=True)
class _Attempt:
    """What the event handlers need to know of the call that they are part of."""

    operation: str
    keys: ReadOnlyCredentials | None
    work: int = 0
    only_prepare: bool = False
    answered: bool = False


class _Thread(threading.local):
    attempt: _Attempt | None = None


class _PreparedError(Exception):
    """Carries a request out of botocore instead of sending it."""


class Client:
    """Building one touches no network: credentials that need it are fetched at the first call."""

    def __init__(self, options: Options, retry: Callable[[], Retry]) -> None:
        self.options = options
        self._retry = retry
        self._presigners: dict[str, Any] = {}  # By region.
        self._client_kwargs = dict(options.client_kwargs)
        self._after_fork()
        try:
            self._session = _open_session(options)
            self._config = self._configure()
            self._anonymous = options.anon or self._setting("signature_version") is UNSIGNED
            self.principal = self._find_principal()
            self._client = self._create()
        except (exceptions.BotoCoreError, TypeError) as error:
            raise ValueError(f"bad S3 options: {error}") from None
        self._keys = None if self._anonymous else self._open_key_source()
        host = _wire.host_of(self._client.meta.endpoint_url)
        self.is_aws = bool(_AWS_HOST.fullmatch(host))
        self.equal_parts = options.fixed_upload_size or host.endswith(_R2_HOST)
        self.overlaps = Overlaps()
        self.endpoint = self._name_endpoint()
        self.url = _without_password(self._client.meta.endpoint_url)
        self.region: str = self._client.meta.region_name
        self.transport = self._open_transport()
        self.sends_crc = self._setting("request_checksum_calculation") != "when_required"
        """Cleared once the store has refused a CRC. Uploads then carry an MD5."""
        self.asks_crc = self._setting("response_checksum_validation") != "when_required"
        self.checks_crc = False
        """Set once the store has repeated a CRC that it was sent. Ceph 16 ignores them."""
        self.quotes_if_match = True
        """Whether the last `If-Match` that the store accepted was in quotes."""
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()  # Held to create a client, and never on the main thread.
        self._thread = _Thread()
        self._official: Any = None  # Its connections are the parent's.

    @property
    def retry(self) -> Retry:
        return self._retry()

    @property
    def copies_faithfully(self) -> bool:
        """Whether the store is known to enforce `CopySourceIfMatch`, and never to lose tags."""
        return self.is_aws or self.overlaps.is_minio

    def credentials(self) -> ReadOnlyCredentials | None:
        """Current keys, refreshed if they are about to expire. None when anonymous."""
        return self._keys.current() if self._keys else None

    def error(self, refusal: RefusalError, path: str) -> OSError:
        """The error for a refusal of this thread's latest request."""
        error: OSError
        if refusal.code in EXPIRED and self._keys and self._keys.renew():
            error = TransientError(f"{refusal.code}: {path!r}")
        elif refusal.code == NO_BUCKET:
            message = f"No such bucket {split(path)[0]!r} at {self.url}"
            error = FileNotFoundError(errno.ENOENT, message, path)
        else:
            return refusal.error(path)
        error.__cause__ = refusal
        return error

    def explain(self, path: str, shared: Mapping[str, Any] = {}, **params: Any) -> NoReturn:
        """Raise the reason for a HEAD's 400, which only the reply to a GET can hold."""
        try:
            self.call("GetObject", path, shared, **params, Range="bytes=0-0")
        except OSError as error:
            if RefusalError.behind(error).status != 416:
                raise
        raise TransientError(f"the store refused a HEAD of {path!r}, but not a GET")

    def call(
        self,
        operation: str,
        path: str,
        shared: Mapping[str, Any] = {},
        work: int = 0,
        **params: Any,
    ) -> Any:
        """One attempt at an operation on `path`. Of `shared`, it gets the parameters it takes.

        `work` is how many bytes the store has to copy or assemble.
        """
        return self._run(_Attempt(operation, self.credentials(), work), path, shared, params)

    def prepare(self, operation: str, path: str, **params: Any) -> tuple[str, dict[str, str]]:
        """The URL and signed headers that `call` would send."""
        try:
            self._run(_Attempt(operation, self.credentials(), only_prepare=True), path, {}, params)
        except _PreparedError as prepared:
            return prepared.args[0].url, _wire.headers_of(prepared.args[0])
        raise OSError(errno.EIO, "A handler in the botocore session answered for the store", path)

    def presign(
        self, method: str, path: str, seconds: int, region: str | None, params: Params
    ) -> str:
        """With a `region`, the URL is signed for it with Signature Version 4."""
        client = self._client
        if region:
            client = self._presigners.get(region) or shielded(lambda: self._presigner(region))
        bucket, key = split(path)
        with self._attempting(_Attempt(method, self.credentials()), path):
            params = {**params, "Bucket": bucket, "Key": key}
            return str(client.generate_presigned_url(method, params, seconds))

    def official(self) -> Any:
        """A client with boto3's own connections, retries and errors."""
        return self._official or shielded(self._create_official)

    def _run(self, attempt: _Attempt, path: str, shared: Mapping[str, Any], params: Params) -> Any:
        method = getattr(self._client, xform_name(attempt.operation))
        with self._attempting(attempt, path):
            reply = method(**{**self._params(attempt.operation, path, shared), **params})
            if "Body" in reply:
                reply["Body"] = reply["Body"].read()
        return reply

    @contextmanager
    def _attempting(self, attempt: _Attempt, path: str) -> Iterator[None]:
        """Show `attempt` to the event handlers, and turn botocore's errors into warmfs's."""
        thread = self._thread
        interrupted = thread.attempt  # A signal handler may run in the middle of another call.
        try:
            thread.attempt = attempt
            yield
        except exceptions.ClientError as error:
            raise self.error(_refusal(attempt.operation, error), path)  # noqa: B904 - it has a cause.
        except RefusalError as refusal:
            raise self.error(refusal, path)  # noqa: B904
        except exceptions.ParamValidationError as error:
            # It quotes values, and one may be an encryption key.
            reason = re.sub(r", value: .*, type:", ", type:", str(error), flags=re.DOTALL)
            raise ValueError(f"{path!r}: {reason}") from None
        except (exceptions.FlexibleChecksumError, exceptions.IncompleteReadError) as error:
            raise TransientError(f"damaged reply for {path!r}: {type(error).__name__}") from None
        except exceptions.BotoCoreError as error:
            raise OSError(errno.EIO, str(error), path) from None
        except BadReplyError as error:
            raise self._bad_reply(attempt, path, str(error)) from None
        except _PARSE_ERRORS as error:
            if not attempt.answered or isinstance(error, OSError):
                raise
            reason = f"it has a malformed field ({type(error).__name__})"
            raise self._bad_reply(attempt, path, reason) from None
        finally:
            if thread.attempt is attempt:
                thread.attempt = interrupted

    def _bad_reply(self, attempt: _Attempt, path: str, reason: str) -> OSError:
        message = f"The reply of {self.url} to {attempt.operation} is not S3's: {reason}"
        return OSError(errno.EPROTO, message, path)

    def _params(self, operation: str, path: str, shared: Mapping[str, Any]) -> Params:
        taken = self._client.meta.service_model.operation_model(operation).input_shape.members
        bucket, key = split(path)
        params = {**self.options.params, **shared, "Bucket": bucket, "Key": key}
        # Only an upload knows whether the store takes checksums.
        params.pop("ChecksumAlgorithm", None)
        return {n: v for n, v in params.items() if n in taken and v is not None}

    def _setting(self, name: str) -> Any:
        return self.options.config_kwargs.get(name) or self._session.get_config_variable(name)

    def _configure(self) -> Config:
        given = self.options.config_kwargs
        ours: Params = {
            # One attempt, so that warmfs's own retries and their deadline are the only ones.
            "retries": {"mode": "standard", "total_max_attempts": 1},
            # Checksums are ours to send and to check. A body that has one needs no SHA-256.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            "s3": {"payload_signing_enabled": False, **(given.get("s3") or {})},
        }
        return Config(**{**given, **ours})

    def _find_principal(self) -> Principal:
        options, session = self.options, self._session
        if self._anonymous:
            return Principal("anonymous")
        if options.keys:
            return _identity.of_keys(options.keys)
        if options.session is not None:
            found = getattr(session, "_credentials", None)
            if type(found) is Credentials:
                return _identity.of_keys(Keys(found.access_key, found.secret_key, found.token))
            return Principal(os.urandom(16).hex())  # Its providers can be anything: share nothing.
        profile = session.get_config_variable("profile") or "default"
        named = options.profile is not None
        return _identity.find_principal(session.full_config, profile, named, os.environ)

    def _open_key_source(self) -> KeySource:
        options = self.options
        # Keys that appear in the environment before the first call would not be the principal's.
        ignores_environment = not _identity.environment_keys(os.environ)

        def restrict(session: Any) -> Any:
            if ignores_environment:
                session.get_component("credential_provider").remove("env")
            return session

        if self.principal.keys:
            fixed = Credentials(*self.principal.keys)
            return KeySource(lambda: fixed, None, fixed)
        if options.session is not None:
            return KeySource(self._session.get_credentials, None)
        return KeySource(
            restrict(self._session).get_credentials,
            lambda: restrict(_open_session(options)).get_credentials(),
        )

    def _create(self, region: str | None = None, **config: Any) -> Any:
        kwargs = {**self._client_kwargs, **_PLACEHOLDER_KEYS}
        if region:
            kwargs["region_name"] = region
        if self._anonymous:
            config["signature_version"] = UNSIGNED
        merged = self._config.merge(Config(**config))
        client = self._session.create_client("s3", config=merged, **kwargs)
        client.meta.events.register("before-sign.s3", self._use_keys)
        for operation in ("DeleteObjects", "PutObjectTagging"):
            client.meta.events.register(f"before-sign.s3.{operation}", _add_content_md5)
        client.meta.events.register_last("before-send.s3", self._send)
        return client

    def _presigner(self, region: str) -> Any:
        """Left alone, botocore presigns in the retired version 2, and for the global host.

        That host does not serve the buckets of regions that were opened after 2019.
        """
        s3 = dict(self._client.meta.config.s3 or {})
        is_chosen = "endpoint_url" in self._client_kwargs or s3.get("addressing_style") == "path"
        if not is_chosen:
            s3["addressing_style"] = "virtual"
        with self._lock:
            if region not in self._presigners:
                self._presigners[region] = self._create(region, signature_version="s3v4", s3=s3)
            return self._presigners[region]

    def _create_official(self) -> Any:
        import boto3

        with self._lock:
            if self._official is not None:
                return self._official
            # boto3 changes the botocore session that it wraps, so it gets one of its own.
            session: Any = self.options.session or boto3.Session(
                botocore_session=_open_session(self.options)
            )
            create = getattr(session, "client", None) or session.create_client
            config = dict(self.options.config_kwargs)
            if self._anonymous:
                config["signature_version"] = UNSIGNED
            kwargs = {**self._client_kwargs, **_PLACEHOLDER_KEYS, "region_name": self.region}
            client = create("s3", config=Config(**config), **kwargs)
            if self._keys:
                client.meta.events.register("before-sign.s3", self._keys.sign_with_current)
            self._official = client
            return client

    def _name_endpoint(self) -> str:
        meta = self._client.meta
        if self.is_aws:
            return f"s3:{meta.partition}"
        self._client_kwargs["endpoint_url"] = meta.endpoint_url  # The environment may change.
        return _without_password(meta.endpoint_url)

    def _open_transport(self) -> Transport:
        verify = self._client_kwargs.get("verify")
        if verify is None:
            verify = self._setting("ca_bundle") or True
        certificate = self.options.config_kwargs.get("client_cert")
        return Transport(
            verify if isinstance(verify, bool) else os.fspath(verify),
            self.options.config_kwargs.get("proxies"),
            (certificate, None) if isinstance(certificate, str) else certificate,
            all_proxy=False,
        )

    def _use_keys(self, request: Any, **_: Any) -> None:
        attempt = self._thread.attempt
        if attempt and attempt.keys:
            use_keys(request, attempt.keys)

    def _send(self, request: Any, event_name: str, **_: Any) -> Any:
        attempt = self._thread.attempt
        assert attempt is not None
        # One call can send others first: a CreateSession, or a HeadBucket after a redirect.
        operation = event_name.rpartition(".")[2]
        if attempt.only_prepare and operation == attempt.operation:
            raise _PreparedError(request)
        work = attempt.work if operation in _replies.ANSWER_EARLY else None
        reply = _wire.send(self.transport, request, self.retry.deadline, work)
        if operation in ("GetObject", "HeadObject") and _is_inflated(reply):
            request.headers["Accept-Encoding"] = "gzip"  # Unsigned, since GCS rewrites it.
            reply = _wire.send(self.transport, request, self.retry.deadline, work)
            if _is_inflated(reply):
                raise BadReplyError(_replies.INFLATED)
        attempt.answered = True
        self.overlaps.notice(reply.headers)
        _replies.check(operation, request.method, _plain(reply))
        return reply


def _plain(reply: Any) -> Response:
    return Response(reply.status_code, dict(reply.headers), reply.content)


def _is_inflated(reply: Any) -> bool:
    return _replies.is_inflated(reply.status_code, reply.headers)


def _without_password(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{_wire.host_of(url)}{parts.path.rstrip('/')}"


def _open_session(options: Options) -> Any:
    if options.session is not None:
        session = getattr(options.session, "_session", options.session)  # boto3 wraps botocore's.
        if not isinstance(session, botocore.session.Session) or inspect.iscoroutinefunction(
            session.get_credentials
        ):
            raise ValueError("S3's session must be boto3's or botocore's, not an asynchronous one")
        return session
    session = botocore.session.Session(profile=options.profile)
    session.register_component("data_loader", _loader(session.get_config_variable("data_path")))
    session.get_component("response_parser_factory").set_parser_defaults(
        timestamp_parser=_parse_timestamp
    )
    return session


def _parse_timestamp(text: Any) -> datetime:
    """botocore's own parser takes most of the time of a listing."""
    try:
        if text.endswith("Z"):
            return datetime.fromisoformat(text)
    except (AttributeError, ValueError):
        pass
    return parse_timestamp(text)


def _add_content_md5(request: Any, **_: Any) -> None:
    """Stores older than S3's CRCs insist on this."""
    if "Content-MD5" not in request.headers:
        request.headers["Content-MD5"] = _wire.content_md5([request.body])


def _refusal(operation: str, error: exceptions.ClientError) -> RefusalError:
    refusal = RefusalError.of_parsed(error.response)
    if (operation, refusal.status) == ("HeadBucket", 404):  # It has no body to say so.
        return RefusalError(404, NO_BUCKET)
    return refusal
