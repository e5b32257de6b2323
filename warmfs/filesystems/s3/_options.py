"""s3fs's options, checked and put into botocore's terms."""

import difflib
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from warmfs.errors import UnsupportedError
from warmfs.plugins import WriteRequest

Params = dict[str, Any]
"""Parameters of S3 operations, under botocore's names."""

CONTENT_PARAMS = (
    "CacheControl",
    "ContentDisposition",
    "ContentEncoding",
    "ContentLanguage",
    "ContentType",
    "Expires",
    "Metadata",
)
CUSTOMER_KEY_PARAMS = ("SSECustomerAlgorithm", "SSECustomerKey", "SSECustomerKeyMD5")
ENCRYPTION_PARAMS = ("ServerSideEncryption", "SSEKMSKeyId", "BucketKeyEnabled")
_PARAMS = frozenset(
    {
        *CONTENT_PARAMS,
        *CUSTOMER_KEY_PARAMS,
        *(f"CopySource{name}" for name in CUSTOMER_KEY_PARAMS),
        *ENCRYPTION_PARAMS,
        "ACL",
        "BypassGovernanceRetention",
        "ChecksumAlgorithm",
        "CopySourceIfMatch",
        "CopySourceIfModifiedSince",
        "CopySourceIfNoneMatch",
        "CopySourceIfUnmodifiedSince",
        "ExpectedBucketOwner",
        "ExpectedSourceBucketOwner",
        "MFA",
        "MetadataDirective",
        "RequestPayer",
        "SSEKMSEncryptionContext",
        "StorageClass",
        "Tagging",
        "TaggingDirective",
        "WebsiteRedirectLocation",
    }
)
_PARAM_FAMILIES = ("Grant", "ObjectLock")
_CONDITIONS = ("IfMatch", "IfNoneMatch")
_CHECKSUMS = ("CRC32", "CRC32C", "CRC64NVME")
_ALIASES = {
    "acl": "ACL",
    "cache_control": "CacheControl",
    "content_disposition": "ContentDisposition",
    "content_encoding": "ContentEncoding",
    "content_language": "ContentLanguage",
    "content_type": "ContentType",
    "metadata": "Metadata",
}
# Unknown names that seem to set the identity, the endpoint or the encryption. Ignoring one would be
# unsafe, so they are refused.
_NEVER_IGNORED = re.compile(
    r"^(sse|aws_)|encrypt|kms|credential|^(anon|key|secret|token|profile|username|password|session"
    r"|client_kwargs|endpoint_url|WriteOffsetBytes)$",
    re.IGNORECASE,
)
# These tune s3fs's own transfers.
_IGNORED = {"cache_regions", "max_concurrency"}
_IGNORED_CONFIG = {"connector_args", "http_session_cls"}
_CLIENT_KWARGS = {
    "api_version",
    "aws_account_id",
    "endpoint_url",
    "region_name",
    "use_ssl",
    "verify",
}
_OPTIONS = (
    *("anon", "key", "secret", "token", "profile", "session", "endpoint_url", "use_ssl", "acl"),
    *("client_kwargs", "config_kwargs", "s3_additional_kwargs", "requester_pays", "timeout"),
    *("version_aware", "fixed_upload_size", "local_expiry_check", "cache_timeout"),
)


class Keys(NamedTuple):
    key: str
    secret: str
    token: str | None = None

    def __repr__(self) -> str:
        return "Keys(...)"


@dataclass(frozen=True, repr=False)
class Options:
    anon: bool = False
    keys: Keys | None = None
    profile: str | None = None
    session: Any = None
    client_kwargs: Mapping[str, Any] = field(default_factory=dict)
    config_kwargs: Mapping[str, Any] = field(default_factory=dict)
    params: Mapping[str, Any] = field(default_factory=dict)
    """Parameters that are sent with every operation that takes them."""
    conditions: Mapping[str, Any] = field(default_factory=dict)
    """`IfMatch` and `IfNoneMatch`, for every write."""
    fixed_upload_size: bool = False
    local_expiry_check: bool = False


def parse_options(given: Mapping[str, Any]) -> Options:
    """Raise `ValueError` for what cannot be honoured."""
    left = {name: value for name, value in given.items() if value is not None}
    client = {k: v for k, v in dict(left.pop("client_kwargs", {})).items() if v is not None}
    config = dict(getattr(client.pop("config", None), "_user_provided_options", {}))
    config.update(left.pop("config_kwargs", {}))
    if config.get("proxies_config"):
        raise ValueError("S3's proxies_config is unsupported")
    if endpoint := left.pop("endpoint_url", None):
        client["endpoint_url"] = endpoint
    client.setdefault("use_ssl", _flag(left, "use_ssl", True))
    anon = _flag(left, "anon")
    keys = _keys(left, client)
    shared: Params = {
        n: left.pop(n) for n in ("s3_additional_kwargs", "requester_pays", "acl") if n in left
    }
    options = Options(
        anon=anon,
        keys=None if anon else keys,
        profile=left.pop("profile", None),
        session=left.pop("session", None),
        client_kwargs=client,
        config_kwargs={name: config[name] for name in config.keys() - _IGNORED_CONFIG},
        params={name: value for name, value in parse_params(shared).items() if value is not None},
        conditions={name: value for name, value in _flatten(shared).items() if name in _CONDITIONS},
        fixed_upload_size=_flag(left, "fixed_upload_size"),
        local_expiry_check=_flag(left, "local_expiry_check"),
    )
    if unknown := [*left.keys() - _IGNORED, *client.keys() - _CLIENT_KWARGS]:
        names = [f"{name!r}{_suggestion(name, _OPTIONS)}" for name in sorted(unknown)]
        raise ValueError(f"S3 has no option {', '.join(names)}")
    if options.session is not None and options.profile:
        raise ValueError("give S3 either a session or a profile, not both")
    return options


def _flag(options: dict[str, Any], name: str, default: bool = False) -> bool:
    value = options.pop(name, default)
    if not isinstance(value, str):
        return bool(value)
    # fsspec passes environment variables and configuration files on as text.
    if value.lower() not in ("true", "1", "false", "0", ""):
        raise ValueError(f"S3's {name} must be true or false")
    return value.lower() in ("true", "1")


def _keys(options: dict[str, Any], client: dict[str, Any]) -> Keys | None:
    found = []
    for name, alias, botocore_name in (
        ("key", "username", "aws_access_key_id"),
        ("secret", "password", "aws_secret_access_key"),
        ("token", "token", "aws_session_token"),
    ):
        values = options.pop(name, None), options.pop(alias, None), client.pop(botocore_name, None)
        if values[0] and values[1]:
            raise ValueError(f"give S3 either {name} or {alias}, not both")
        found.append(next(filter(None, values), None))
        if not isinstance(found[-1], str | None):
            raise ValueError(f"S3's {name} must be a string")
    key, secret, token = found
    if key and secret:
        return Keys(key, secret, token)
    if key or secret or token:
        raise ValueError("S3's key and secret go together, and a token needs both")
    return None


def _flatten(options: Mapping[str, Any]) -> Params:
    flat = {**(options.get("s3_additional_kwargs") or {}), **options}
    return {name: value for name, value in flat.items() if value is not None and value != ""}


def parse_params(options: Mapping[str, Any]) -> Params:
    """The S3 parameters among the keywords of one call. None cancels the filesystem's value.

    Libraries pass on keywords that are meant for other filesystems. So an unknown one is dropped,
    with a warning only if it looks like one of S3's.
    """
    params: Params = {}
    flat = _flatten(options)
    if "requester_pays" in flat:
        params["RequestPayer"] = "requester" if _flag(flat, "requester_pays") else None
    for given, value in flat.items():
        name = _ALIASES.get(given, given)
        if name in _PARAMS or name.startswith(_PARAM_FAMILIES):
            if name != "ACL" or value:  # s3fs spells "no ACL" as False.
                params[name] = value
        elif _NEVER_IGNORED.search(name):
            raise UnsupportedError(f"S3 cannot honour the option {name!r} here")
        elif name not in (*_CONDITIONS, "s3_additional_kwargs"):
            _warn_if_meant_for_s3(name)
    if str(params.get("ChecksumAlgorithm", "CRC32")).upper() not in _CHECKSUMS:
        raise UnsupportedError(f"S3's ChecksumAlgorithm can be only {', '.join(_CHECKSUMS)}")
    for side in ("", "CopySource"):
        if f"{side}SSECustomerKey" in params:
            params.setdefault(f"{side}SSECustomerAlgorithm", "AES256")
    if "Metadata" in params:
        check_metadata(params["Metadata"])
    return params


def _warn_if_meant_for_s3(name: str) -> None:
    if name.startswith("Checksum") or name in ("ContentLength", "ContentMD5"):
        advice = ": warmfs sends a length and a checksum of its own"
    else:
        advice = _suggestion(name, (*_PARAMS, *_CONDITIONS, *_ALIASES, "requester_pays"))
    if advice or name[:1].isupper():
        warnings.warn(f"S3's option {name!r} has no effect{advice}", stacklevel=2)


@lru_cache(maxsize=64)
def _suggestion(name: str, known: tuple[str, ...]) -> str:
    """Names the known option that `name` is a misspelling of, if there is one."""
    spellings = {option.lower().replace("_", ""): option for option in known}
    close = difflib.get_close_matches(name.lower().replace("_", ""), spellings, 1, cutoff=0.85)
    return f" (did you mean {spellings[close[0]]!r}?)" if close else ""


def check_metadata(metadata: Any) -> None:
    """Metadata travels in headers. Refuse at the open what would otherwise fail the close."""
    if not isinstance(metadata, Mapping):
        raise ValueError("S3 metadata must be a mapping of strings")
    for name, value in metadata.items():
        if not (isinstance(name, str) and re.fullmatch(r"[!#$%&'*+.^`|~\w-]+", name, re.ASCII)):
            raise ValueError(f"{name!r} cannot be the name of S3 metadata")
        if not (isinstance(value, str) and value.isascii() and value.isprintable()):
            raise ValueError(f"the S3 metadata {name!r} must be a string of printable ASCII")


def with_conditions(request: WriteRequest, shared: Mapping[str, Any]) -> WriteRequest:
    """Make the request carry conditions that were given in S3's own spelling.

    `shared` are the filesystem's, which apply to a write that has none of its own.
    """
    given = {n: v for n, v in _flatten(request.options).items() if n in _CONDITIONS}
    if not given and request.if_version is None and request.mode != "create":
        given = dict(shared)
    if "IfNoneMatch" in given:
        if given["IfNoneMatch"] != "*":
            raise UnsupportedError("S3's IfNoneMatch can be only '*'")
        request = replace(request, mode="create")
    if "IfMatch" in given:
        if request.mode == "create":
            raise ValueError("a file that must be new cannot also have a version")
        request = replace(request, if_version=given["IfMatch"])
    return request
