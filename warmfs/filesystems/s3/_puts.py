"""Makes a run of similar PUTs from one pattern, since botocore takes most of a small one's CPU."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

from warmfs._util.memo import Memo
from warmfs.filesystems.s3._options import Params
from warmfs.filesystems.s3._patterns import PROBE_KEY, UNSIGNED_PAYLOAD, Pattern, pattern_of
from warmfs.plugins._http import Response

Request = tuple[str, dict[str, str]]

_CRCS = {f"Checksum{n}": f"x-amz-checksum-{n.lower()}" for n in ("CRC32", "CRC32C", "CRC64NVME")}
# The parameters that differ from one file to the next, and their headers.
_VARYING = {"ContentType": "content-type", "ContentMD5": "content-md5", **_CRCS}
_REPLY_FIELDS = {"ETag": "etag", "VersionId": "x-amz-version-id", **_CRCS}


class PutPatterns:
    """Keeps the pattern of the latest kind of PUT for each bucket.

    It takes no lock: threads that race can at worst discard each other's pattern.
    """

    def __init__(self, prepare: Callable[..., Request]) -> None:
        """`prepare` is `Client.prepare`."""
        self._prepare = prepare
        self._kinds: Memo[str, tuple[Params, Pattern | None]] = Memo()
        self._unsuitable: Memo[str, bool] = Memo()

    def request(self, credentials: Any, params: Params) -> Request | None:
        """What botocore would send for these parameters, or None if no pattern fits."""
        known, pattern = self._kinds.get(params["Bucket"], (None, None))
        constant, headers = _split(params)
        if pattern is None or constant != known or not params["Key"]:
            return None
        return pattern.request(credentials, "PUT", params["Key"], "", headers, UNSIGNED_PAYLOAD)

    def learn(self, params: Params) -> None:
        """Note a PUT that botocore has sent, so that it now knows the bucket's region.

        The second PUT in a row with the same constant parameters creates a pattern.
        """
        bucket, pattern = params["Bucket"], None
        constant, varying = _split(params)
        if constant == self._kinds.get(bucket, (None, None))[0] and bucket not in self._unsuitable:
            probe = {name: value for name, value in params.items() if name not in ("Key", "Body")}
            with suppress(OSError):  # The PUT itself has succeeded.
                url, headers = self._prepare("PutObject", f"{bucket}/{PROBE_KEY}", **probe)
                if headers.get("x-amz-content-sha256", UNSIGNED_PAYLOAD) == UNSIGNED_PAYLOAD:
                    pattern = pattern_of(url, {n: headers[n] for n in headers if n not in varying})
                if pattern is None:
                    self._unsuitable[bucket] = True
        self._kinds[bucket] = deepcopy(constant), pattern


def parse_reply(reply: Response) -> Params:
    """The fields of botocore's answer that warmfs reads."""
    return {field: reply.headers[n] for field, n in _REPLY_FIELDS.items() if n in reply.headers}


def _split(params: Params) -> tuple[Params, dict[str, str]]:
    """The constant parameters, and the headers of the others. An odd value is left to botocore."""
    constant, headers = {}, {}
    for name, value in params.items():
        if name in _VARYING and isinstance(value, str) and value.isascii() and value.isprintable():
            headers[_VARYING[name]] = value
        elif name not in ("Key", "Body"):
            constant[name] = value
    return constant, headers
