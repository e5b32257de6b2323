"""botocore, set up from the user's options: credentials, endpoints and operations."""

import errno
import inspect
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NoReturn
from urllib.parse import urlsplit

import botocore.session
from botocore import UNSIGNED, exceptions, xform_name
from botocore.config import Config
from botocore.credentials import Credentials, ReadOnlyCredentials, RefreshableCredentials
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError
from botocore.utils import parse_timestamp

from warmfs._util.fork import reset_after_fork
from warmfs.errors import TransientError
from warmfs.filesystems._http import Transport
from warmfs.filesystems.s3 import _identity, _wire
from warmfs.filesystems.s3._errors import EXPIRED, RefusalError
from warmfs.filesystems.s3._identity import Principal
from warmfs.filesystems.s3._minio import Overlaps
from warmfs.filesystems.s3._objects import split
from warmfs.filesystems.s3._options import Keys, Options, Params
from warmfs.plugins import Retry

# Every region's own endpoint, but not a private link's, which may have a policy of its own.
_AWS_HOST = re.compile(r"s3[a-z0-9.-]*\.amazonaws\.com(\.cn)?")
_R2_HOST = ".r2.cloudflarestorage.com"
_UNREACHABLE = (exceptions.ConnectionError, exceptions.HTTPClientError)
# botocore reports an outage of these as it does a helper program's refusal.
_METADATA_PROVIDERS = ("container-role", "iam-role")
# These send their 200 before they have done the work. Only the body tells of success.
_ANSWER_EARLY = ("CompleteMultipartUpload", "CopyObject", "UploadPartCopy")

# Reading botocore's models is most of the cost of a client, so sessions share them.
_loader = lru_cache(maxsize=4)(create_loader)


class _PreparedError(Exception):
    """Carries a request out of botocore instead of sending it."""


class Client:
    """Building one touches no network: credentials that need it are fetched at the first call."""

    def __init__(self, options: Options, retry: Callable[[], Retry]) -> None:
        self.options = options
        self._retry = retry
        self._credentials: Any = None
        self._failure: tuple[float, OSError] | None = None
        self._presigners: dict[str, Any] = {}  # By region.
        self._client_kwargs = dict(options.client_kwargs)
        self._after_fork()
        try:
            self._session = _open_session(options)
            self._config = self._configure()
            self._anonymous = options.anon or self._setting("signature_version") is UNSIGNED
            self.principal = self._find_principal()
            if self.principal.keys:
                self._credentials = Credentials(*self.principal.keys)
                self._client = self._create()
            else:
                self._client = self._create(signature_version=UNSIGNED)  # Until `_connect`.
        except (exceptions.BotoCoreError, TypeError) as error:
            raise ValueError(f"bad S3 options: {error}") from None
        self._ready = self._anonymous or self._credentials is not None
        if not (self._ready or options.session or _identity.environment_keys(os.environ)):
            # Keys that appear there before the first call would not be the principal's.
            self._session.get_component("credential_provider").remove("env")
        host = _wire.host_of(self._client.meta.endpoint_url)
        self.is_aws = bool(_AWS_HOST.fullmatch(host))
        self.equal_parts = options.fixed_upload_size or host.endswith(_R2_HOST)
        self.overlaps = Overlaps()
        self.endpoint = self._name_endpoint()
        self.region: str = self._client.meta.region_name
        self.transport = self._open_transport()
        self.sends_crc = self._setting("request_checksum_calculation") != "when_required"
        """Cleared once the store has refused a CRC. Uploads then carry an MD5."""
        self.asks_crc = self._setting("response_checksum_validation") != "when_required"
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()  # Held to find credentials and to create clients.
        self._local = threading.local()
        # The child keeps its parent's credentials, so that a hundred workers don't each ask anew.
        if hasattr(self._credentials, "_refresh_lock"):
            self._credentials._refresh_lock = threading.Lock()

    @property
    def retry(self) -> Retry:
        return self._retry()

    def credentials(self) -> ReadOnlyCredentials | None:
        """Current keys, refreshed if they are about to expire. None when anonymous."""
        if not self._ready:
            self._connect()
        if self._anonymous:
            return None
        try:
            frozen: ReadOnlyCredentials = self._credentials.get_frozen_credentials()
        except Exception as error:
            raise _credential_error(error) from None
        self._local.keys = frozen
        return frozen

    def error(self, refusal: RefusalError, path: str) -> OSError:
        """The error for a refusal of this thread's latest request."""
        if refusal.code in EXPIRED and self._renew():
            error = TransientError(f"{refusal.code}: {path!r}")
            error.__cause__ = refusal
            return error
        return refusal.error(path)

    def explain(self, path: str, shared: Mapping[str, Any] = {}, **params: Any) -> NoReturn:
        """Raise the reason for a HEAD's 400, which only the reply to a GET can hold."""
        try:
            self.call("GetObject", path, shared, **params, Range="bytes=0-0")
        except OSError as error:
            if RefusalError.behind(error).status != 416:
                raise
        raise TransientError(f"the store refused a HEAD of {path!r}, but not a GET")

    def _renew(self) -> bool:
        """Whether there are newer keys. botocore itself believes only their stated expiry."""
        refused = getattr(self._local, "keys", None)
        if isinstance(self._credentials, RefreshableCredentials) and self.credentials() == refused:
            self._credentials._expiry_time = datetime.now(UTC)  # type: ignore[attr-defined]
        return self.credentials() != refused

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
        self.credentials()
        self._local.work = work
        with _translating(path, self.error):
            reply = getattr(self._client, xform_name(operation))(
                **self._params(operation, path, shared), **params
            )
            if "Body" in reply:
                reply["Body"] = reply["Body"].read()
        return reply

    def prepare(self, operation: str, path: str, **params: Any) -> tuple[str, dict[str, str]]:
        """The URL and signed headers that `call` would send."""
        self.credentials()  # Fetching these may take a call of its own, which must really be sent.
        self._local.preparing = operation
        try:
            self.call(operation, path, **params)
        except _PreparedError as prepared:
            return prepared.args[0].url, _wire.headers_of(prepared.args[0])
        finally:
            self._local.preparing = None
        raise OSError(errno.EIO, "A handler in the botocore session answered for the store", path)

    def presign(
        self, method: str, path: str, seconds: int, region: str | None, params: Params
    ) -> str:
        """With a `region`, the URL is signed for it with Signature Version 4."""
        self.credentials()
        client = self._client
        if region:
            # Left alone, botocore presigns for its own region, and in the retired version 2.
            with self._lock:
                if region not in self._presigners:
                    self._presigners[region] = self._create(region, signature_version="s3v4")
                client = self._presigners[region]
        bucket, key = split(path)
        with _translating(path, self.error):
            params = {**params, "Bucket": bucket, "Key": key}
            return str(client.generate_presigned_url(method, params, seconds))

    def _params(self, operation: str, path: str, shared: Mapping[str, Any]) -> Params:
        taken = self._client.meta.service_model.operation_model(operation).input_shape.members
        bucket, key = split(path)
        params = {**self.options.params, **shared, "Bucket": bucket, "Key": key}
        # Only an upload knows whether the store takes checksums.
        return {n: v for n, v in params.items() if n in taken and n != "ChecksumAlgorithm"}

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

    def _create(self, region: str | None = None, **config: Any) -> Any:
        kwargs = dict(self._client_kwargs)
        if region:
            kwargs["region_name"] = region
        if keys := self.principal.keys:
            kwargs.update(
                aws_access_key_id=keys.key,
                aws_secret_access_key=keys.secret,
                aws_session_token=keys.token,
            )
        merged = self._config.merge(Config(**config))
        client = self._session.create_client("s3", config=merged, **kwargs)
        client.meta.events.register_last("before-send.s3", self._send)
        client.meta.events.register("before-sign.s3.DeleteObjects", _add_content_md5)
        return client

    def _connect(self) -> None:
        asked = time.monotonic()
        with self._lock:
            if self._ready:
                return
            # A search can take seconds to fail, so those who waited for it share its outcome.
            if self._failure and self._failure[0] > asked:
                raise self._failure[1]
            try:
                self._credentials = self._session.get_credentials()
                if self._credentials is None:
                    raise exceptions.NoCredentialsError
                self._credentials.get_frozen_credentials()
                self._client = self._create()
            except Exception as error:
                self._failure = time.monotonic(), _credential_error(error)
                raise self._failure[1] from None
            self._ready = True

    def _name_endpoint(self) -> str:
        meta = self._client.meta
        if self.is_aws:
            return f"s3:{meta.partition}"
        self._client_kwargs["endpoint_url"] = meta.endpoint_url  # The environment may change.
        parts = urlsplit(meta.endpoint_url)
        return f"{parts.scheme}://{_wire.host_of(meta.endpoint_url)}{parts.path.rstrip('/')}"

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

    def _send(self, request: Any, event_name: str, **_: Any) -> Any:
        # By name, since signing for a directory bucket first sends a CreateSession.
        operation = event_name.rpartition(".")[2]
        if operation == getattr(self._local, "preparing", None):
            raise _PreparedError(request)
        work = self._local.work if operation in _ANSWER_EARLY else None
        reply = _wire.send(self.transport, request, self.retry.deadline, work)
        self.overlaps.notice(reply.headers)
        if operation in _ANSWER_EARLY and reply.status_code == 200 and not reply.content:
            raise TransientError(f"the reply to {operation} was empty")
        return reply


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


def _refusal(error: exceptions.ClientError) -> RefusalError:
    given = error.response.get("Error", {})
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return RefusalError(status, given.get("Code") or "", given.get("Message") or "")


@contextmanager
def _translating(path: str, translate: Callable[[RefusalError, str], OSError]) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        raise translate(_refusal(error), path)  # noqa: B904 - its cause is the refusal.
    except exceptions.ParamValidationError as error:
        # It quotes values, and one may be an encryption key.
        reason = re.sub(r", value: .*, type:", ", type:", str(error), flags=re.DOTALL)
        raise ValueError(f"{path!r}: {reason}") from None
    except (
        ResponseParserError,
        exceptions.FlexibleChecksumError,
        exceptions.IncompleteReadError,
    ) as error:
        raise TransientError(f"damaged reply for {path!r}: {type(error).__name__}") from None
    except exceptions.BotoCoreError as error:
        raise OSError(errno.EIO, str(error), path) from None


def _credential_error(error: Exception) -> OSError:
    """Never `FileNotFoundError`, though the cause may be a missing token file."""
    if isinstance(error, exceptions.NoCredentialsError):
        return PermissionError(
            errno.EACCES,
            "No AWS credentials were found; give key and secret or a profile, "
            "or anon=True for a public bucket",
        )
    message = f"Could not get AWS credentials: {error}"
    if isinstance(error, exceptions.ClientError):
        may_pass = isinstance(_refusal(error).error(""), TransientError)
    elif isinstance(error, exceptions.CredentialRetrievalError):
        may_pass = error.kwargs.get("provider") in _METADATA_PROVIDERS
    else:
        may_pass = isinstance(error, _UNREACHABLE)
    return TransientError(message) if may_pass else PermissionError(errno.EACCES, message)
