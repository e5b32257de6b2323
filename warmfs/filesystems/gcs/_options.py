"""gcsfs's storage options and write keywords, checked."""

import mimetypes
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from warmfs._settings import SETTINGS
from warmfs._util.spelling import suggestion, warn_caller
from warmfs.filesystems.gcs._principal import Principal, find_principal

# An unknown option is ignored with a warning, unless it sounds like these.
_SENSITIVE = re.compile(
    r"crypt|kms|csek|cmek|^sse|credential|token|secret|passw|imperson|auth|account|profile|"
    r"(^|_)(key|keyfile|cert|acl|user|scopes?|headers|client)(_|$)",
    re.IGNORECASE,
)

FIXED_KEYS = {
    "cache_control": "cacheControl",
    "content_disposition": "contentDisposition",
    "content_encoding": "contentEncoding",
    "content_language": "contentLanguage",
    "custom_time": "customTime",
}
# The filesystem takes some of these itself. They are here to be suggested for a misspelt name.
_STORAGE_OPTIONS = (
    "access", "anon", "asynchronous", "block_size", "ca_bundle", "cache", "cache_timeout",
    "cache_type", "consistency", "default_location", "endpoint_url", "kms_key_name",
    "listings_expiry_time", "project", "requester_pays", "requests_timeout", "session_kwargs",
    "skip_instance_cache", "timeout", "token", "use_listings_cache", "version_aware",
)  # fmt: skip
_WRITE_OPTIONS = (
    "acl", "consistency", "content_type", "fixed_key_metadata", "if_generation_match",
    "if_version", "kms_key_name", "metadata", *FIXED_KEYS,
)  # fmt: skip
# These tune machinery of gcsfs's that warmfs does not have, and change nothing that is stored.
_HARMLESS_STORAGE_OPTIONS = frozenset(
    {
        "check_connection", "check_credentials", "fast_lro_polling", "finalize_on_close",
        "max_mrd_pool_cache_queue_size", "memmove_max_workers", "mrd_pool_cache_size",
        "parallel_upload", "parallel_upload_segment_size", "parallel_upload_threshold",
        "retry_initial", "retry_maximum", "retry_multiplier", "retry_timeout", "secure_serialize",
    }
)  # fmt: skip
_HARMLESS_WRITE_OPTIONS = frozenset(
    {
        "chunk_size", "concurrency", "finalize_on_close", "flush_interval_bytes",
        "max_prefetch_size", "parallel_upload", "parallel_upload_segment_size",
        "parallel_upload_threshold", "poll_timeout", "timeout",
        "use_experimental_adaptive_prefetching",
    }
)  # fmt: skip
_CONSISTENCIES = ("none", "size", "crc32c", "md5")

# The JSON API's name for each predefined ACL, and the XML API's.
ACLS = {
    "authenticatedRead": "authenticated-read",
    "bucketOwnerFullControl": "bucket-owner-full-control",
    "bucketOwnerRead": "bucket-owner-read",
    "private": "private",
    "projectPrivate": "project-private",
    "publicRead": "public-read",
}


@dataclass(frozen=True)
class Options:
    endpoint: str
    principal: Principal
    project: str
    access: str
    requester_pays: bool | str
    default_location: str | None
    kms_key_name: str | None
    md5: bool
    ca_bundle: str | None
    proxy: str | None = field(repr=False)
    requests_timeout: float

    @property
    def scope(self) -> str:
        return f"https://www.googleapis.com/auth/devstorage.{self.access}"


def parse_options(given: Mapping[str, Any]) -> Options:
    rest = {name: value for name, value in given.items() if value is not None}
    emulator = os.environ.get("STORAGE_EMULATOR_HOST", "")
    if emulator == "default":
        emulator = ""
    elif emulator and "://" not in emulator:
        emulator = f"http://{emulator}"
    universe = os.environ.get("GOOGLE_CLOUD_UNIVERSE_DOMAIN") or "googleapis.com"
    custom = rest.pop("endpoint_url", "") or emulator
    endpoint = _endpoint(custom or f"https://storage.{universe}")

    token = rest.pop("token", None)
    if rest.pop("anon", False):
        if token not in (None, "anon"):
            raise ValueError("anon=True contradicts token")
        token = "anon"
    principal = find_principal(token, emulated=bool(emulator))
    home = principal.value.get("universe_domain") if principal.kind == "info" else None
    if home and not custom and str(home).lower() != universe.lower():
        # A token that is good in one universe must not be shown to another.
        raise ValueError(
            f"the token belongs to the universe {home!r}, not {universe!r}: "
            "set GOOGLE_CLOUD_UNIVERSE_DOMAIN"
        )
    mutual = os.environ.get("GOOGLE_API_USE_CLIENT_CERTIFICATE", "").lower() == "true"
    if mutual and principal.kind != "anonymous":
        raise ValueError("mutual TLS (GOOGLE_API_USE_CLIENT_CERTIFICATE) is unsupported")

    access = rest.pop("access", "full_control")
    if access not in ("read_only", "read_write", "full_control"):
        raise ValueError("access must be 'read_only', 'read_write' or 'full_control'")
    ca_bundle = os.fspath(rest.pop("ca_bundle", "")) or None
    if ca_bundle and not os.path.exists(ca_bundle):
        raise ValueError(f"ca_bundle does not exist: {ca_bundle!r}")
    session = {name: value for name, value in rest.pop("session_kwargs", {}).items() if value}
    session.pop("trust_env", None)  # The environment's proxies always apply.
    timeout = rest.pop("requests_timeout", session.pop("timeout", None))
    timeout = getattr(timeout, "total", timeout) or float("inf")  # aiohttp's ClientTimeout.
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise ValueError("requests_timeout must be a positive number of seconds")
    options = Options(
        endpoint=endpoint,
        principal=principal,
        project=rest.pop("project", "") or os.environ.get("GCSFS_DEFAULT_PROJECT", ""),
        access=access,
        requester_pays=rest.pop("requester_pays", False),
        default_location=rest.pop("default_location", None),
        kms_key_name=rest.pop("kms_key_name", None),
        md5=_wants_md5(rest.pop("consistency", "none")),
        ca_bundle=ca_bundle,
        proxy=str(session.pop("proxy", "")) or None,
        requests_timeout=timeout,
    )
    if rest.pop("rcu_rapid_write", False):
        warn_caller("rcu_rapid_write is ignored: objects get the bucket's default storage class")
    _report(rest.keys() - _HARMLESS_STORAGE_OPTIONS, "storage option", _STORAGE_OPTIONS)
    _report([f"session_kwargs_{name}" for name in session], "storage option", ())
    return options


def _endpoint(url: str) -> str:
    """One spelling, since instances share what they know by this name."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.username:
        raise ValueError("endpoint_url must be an http or https URL with no user name or query")
    host = parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")
    return f"{parts.scheme}://{host}{parts.path.rstrip('/').removesuffix('/storage/v1')}"


def _report(names: Iterable[str], kind: str, known: Collection[str]) -> None:
    """Refuse or warn of each of `names` that is not `known`."""
    unknown = sorted(name for name in names if name not in known)
    for name in filter(_SENSITIVE.search, unknown):
        message = f"the option {name!r} is unsupported for Google Cloud Storage."
        raise ValueError(message + suggestion(name, known))
    for name in unknown:
        advice = suggestion(name, known)
        if name in SETTINGS:
            advice = f" It is a setting of the whole process: use warmfs.configure({name}=...)."
        warn_caller(f"{name!r} is not a {kind} of Google Cloud Storage, and is ignored.{advice}")


def _wants_md5(consistency: object) -> bool:
    """Every other level of gcsfs's is met by the CRC32C that checks each upload."""
    if consistency not in _CONSISTENCIES:
        warn_caller(f"consistency={consistency!r} is ignored: choose from {_CONSISTENCIES}")
    return consistency == "md5"


@dataclass(frozen=True)
class Attributes:
    """What a write sets besides the bytes."""

    fields: dict[str, Any]
    """Of the JSON API's object resource."""
    acl: str | None = None
    kms_key_name: str | None = None
    md5: bool = False
    """The object must get an MD5, and the store must check it."""

    @classmethod
    def parse(cls, options: Mapping[str, Any], defaults: Options | None) -> "Attributes":
        given = {name: value for name, value in options.items() if value is not None}
        _report(given.keys() - _HARMLESS_WRITE_OPTIONS, "write option", _WRITE_OPTIONS)
        for name in given.get("fixed_key_metadata", {}).keys() - FIXED_KEYS.keys():
            advice = suggestion(str(name), FIXED_KEYS)
            warn_caller(f"{name!r} is not a key of fixed_key_metadata, and is ignored.{advice}")
        fixed = {**given, **given.get("fixed_key_metadata", {})}
        fields = {FIXED_KEYS[name]: value for name, value in fixed.items() if name in FIXED_KEYS}
        if given.get("content_type"):
            fields["contentType"] = given["content_type"]
        for name, value in fields.items():
            if value is not None and not (isinstance(value, str) and value.isprintable()):
                raise ValueError(f"{name} must be one line of text, not {value!r}")
        if given.get("metadata"):
            fields["metadata"] = {str(k): str(v) for k, v in given["metadata"].items()}
        acl = given.get("acl")
        if acl is not None:
            spelled = str(acl).replace("-", "").lower()
            acl = next((name for name in ACLS if name.lower() == spelled), None)
            if acl is None:
                raise ValueError(f"acl must be one of {', '.join(ACLS)}")
        key, md5 = (defaults.kms_key_name, defaults.md5) if defaults else (None, False)
        if "consistency" in given:
            md5 = _wants_md5(given["consistency"])
        return cls(fields, acl, given.get("kms_key_name", key), md5)

    def typed(self, key: str) -> "Attributes":
        """With a content type guessed from the name, if none was given."""
        guess = mimetypes.guess_type("/" + key.rpartition("/")[2])[0] or "application/octet-stream"
        return replace(self, fields={"contentType": guess, **self.fields})
