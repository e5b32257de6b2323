"""S3's operations: botocore builds and parses them, and warmfs sends them and checks the reply."""

import errno
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from botocore import exceptions, xform_name
from botocore.credentials import ReadOnlyCredentials
from botocore.parsers import ResponseParserError

from warmfs.errors import TransientError
from warmfs.filesystems.s3 import _replies, _wire
from warmfs.filesystems.s3._credentials import use_keys
from warmfs.filesystems.s3._errors import EXPIRED, NO_BUCKET, RefusalError
from warmfs.filesystems.s3._minio import OverlapGuard
from warmfs.filesystems.s3._objects import split
from warmfs.filesystems.s3._options import Options, Params
from warmfs.filesystems.s3._patterns import may_be_elsewhere
from warmfs.filesystems.s3._puts import PutPatterns, parse_reply
from warmfs.filesystems.s3._replies import BadReplyError
from warmfs.filesystems.s3._session import Session
from warmfs.plugins import Retry
from warmfs.plugins._http import Response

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
    """Runs S3's operations.

    Building one touches no network: credentials that need it are fetched at the first call.
    """

    def __init__(self, options: Options, retry: Callable[[], Retry]) -> None:
        self.options = options
        self._retry = retry
        self._thread = _Thread()
        self._puts = PutPatterns(self.prepare)
        self.session = session = Session(options, self._attach)
        self._client, self._keys = session.client, session.keys
        self.url, self.is_aws = session.url, session.is_aws
        self.equal_parts = options.fixed_upload_size or _wire.host_of(self.url).endswith(_R2_HOST)
        self.overlaps = OverlapGuard(self._call_with_retries)
        self.transport = session.open_transport()
        self.sends_crc = session.setting("request_checksum_calculation") != "when_required"
        """Cleared once the store has refused a CRC. Uploads then carry an MD5."""
        self.asks_crc = session.setting("response_checksum_validation") != "when_required"
        self.checks_crc = False
        """Set once the store has repeated a CRC that it was sent. Ceph 16 ignores them."""
        self.quotes_if_match = True
        """Whether the last `If-Match` that the store accepted was in quotes."""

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
        """The exception for an error response to this thread's latest request."""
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
        """Make one attempt at an operation on `path`.

        It gets all of `params`, and those of `shared` that the operation takes.

        `work` is how many bytes the store has to copy or assemble.
        """
        attempt = _Attempt(operation, self.credentials(), work)
        # The user's own session may have handlers that must see every request.
        if operation == "PutObject" and self.options.session is None:
            return self._put(attempt, path, {**self._params(operation, path, shared), **params})
        return self._run(attempt, path, shared, params)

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
        client = self.session.presigner(region) if region else self._client
        bucket, key = split(path)
        with self._attempting(_Attempt(method, self.credentials()), path):
            params = {**params, "Bucket": bucket, "Key": key}
            return str(client.generate_presigned_url(method, params, seconds))

    def _call_with_retries(self, operation: str, path: str, **params: Any) -> Any:
        return self.retry.call(lambda: self.call(operation, path, **params))

    def _put(self, attempt: _Attempt, path: str, params: Params) -> Any:
        if request := self._puts.request(attempt.keys, params):
            body, deadline = params["Body"].pieces, self.retry.deadline
            reply = self.transport.request("PUT", *request, body, deadline=deadline)
            if not may_be_elsewhere(reply):
                self.overlaps.notice(reply.headers)
                with self._attempting(attempt, path):
                    _replies.check("PutObject", "PUT", reply)
                    if not reply.ok:
                        raise RefusalError.of_reply(reply)
                return parse_reply(reply)
        parsed = self._run(attempt, path, {}, params)
        self._puts.learn(params)
        return parsed

    def _run(self, attempt: _Attempt, path: str, shared: Mapping[str, Any], params: Params) -> Any:
        method = getattr(self._client, xform_name(attempt.operation))
        params = {**self._params(attempt.operation, path, shared), **params}
        with self._attempting(attempt, path):
            # A call passes None to cancel a parameter that the filesystem sets.
            reply = method(**{name: value for name, value in params.items() if value is not None})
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
        return {n: v for n, v in params.items() if n in taken}

    def _attach(self, events: Any) -> None:
        events.register("before-sign.s3", self._use_keys)
        events.register_last("before-send.s3", self._send)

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
        if operation in ("GetObject", "HeadObject") and _is_transcoded(reply, False):
            request.headers["Accept-Encoding"] = "gzip"  # Unsigned, since GCS rewrites it.
            reply = _wire.send(self.transport, request, self.retry.deadline, work)
            if _is_transcoded(reply, True):
                raise BadReplyError(_replies.INFLATED)
        attempt.answered = True
        self.overlaps.notice(reply.headers)
        _replies.check(operation, request.method, _plain(reply))
        return reply


def _plain(reply: Any) -> Response:
    return Response(reply.status_code, dict(reply.headers), reply.content)


def _is_transcoded(reply: Any, accepts_gzip: bool) -> bool:
    return _replies.is_transcoded(reply.status_code, reply.headers, accepts_gzip)


def _refusal(operation: str, error: exceptions.ClientError) -> RefusalError:
    refusal = RefusalError.of_parsed(error.response)
    # A HEAD's reply has no body, and so no error code.
    if (operation, refusal.status) == ("HeadBucket", 404):
        return RefusalError(404, NO_BUCKET)
    return refusal
