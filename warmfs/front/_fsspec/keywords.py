"""The keywords that fsspec, gcsfs and s3fs accept in a call, in the engine's terms."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, get_args

from warmfs._core.storage import Mode, WriteOptions
from warmfs._util.spelling import suggestion, warn_caller
from warmfs.errors import UnsupportedError

CONDITIONS = ("if_version", "if_generation_match")
REVISION_OPTIONS = ("generation", "version_id")

# These size buffers that warmfs manages itself, or steer fsspec's own copy loop.
_IGNORED = ("cache_type", "cache_options", "block_size", "size", "batch_size", "chunksize")
# These decide who is asking. They belong to the filesystem, because the cache is keyed by them.
_IDENTITY_WORDS = ("encryption_key", "ssecustomer", "token", "credential", "user_project")
# A program that gives one of these counts on it: conditions, and who owns or pays.
_RELIED_ON = re.compile(
    r"If[A-Z]\w+|if_\w+|VersionId|Range|ExpectedBucketOwner|RequestPayer|requester_pays|headers"
    r"|revision"
)
# A misspelling of one of these would silently change the result, so it gets a warning.
_MEANINGFUL = (
    *CONDITIONS, *REVISION_OPTIONS, "detail", "max_items", "max_results", "maxdepth", "on_error",
    "prefix", "recursive", "refresh", "requester_pays", "versions", "withdirs",
)  # fmt: skip


def name_arguments(
    callee: str, names: Sequence[str], args: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """All the arguments of a call as keywords. `names` are those of the positional ones."""
    if len(args) > len(names):
        raise TypeError(f"{callee}() takes at most {len(names)} positional arguments")
    named = dict(zip(names, args, strict=False))
    if twice := named.keys() & keywords.keys():
        raise TypeError(f"{callee}() got multiple values for argument {min(twice)!r}")
    return {**named, **keywords}


def check_call_options(options: Mapping[str, Any]) -> None:
    """Check the keywords that a call which writes nothing does not use.

    Most are ignored, since libraries pass on whatever they get. This refuses those that are unsafe
    to ignore, and warns of those that were meant to change the result.
    """
    for name, value in options.items():
        if value is None:
            continue
        if any(word in name.lower() for word in _IDENTITY_WORDS):
            raise ValueError(f"{name} is not supported for one call: give it to the filesystem")
        if name in CONDITIONS:
            raise UnsupportedError(f"{name} is supported only by open and by writes")
        if name == "s3_additional_kwargs":
            check_call_options(value)
        if value and (warning := _warning_about(name)):
            warn_caller(warning)


@lru_cache(256)
def _warning_about(name: str) -> str:
    if _RELIED_ON.fullmatch(name):
        return f"{name} is ignored by this call"
    if name not in _MEANINGFUL and (hint := suggestion(name, _MEANINGFUL, similarity=0.85)):
        return f"{name!r} is not a keyword of this call, and is ignored.{hint}"
    return ""


def pop_read_condition(options: dict[str, Any]) -> str | None:
    """Take out the version that a read insists on, and check the keywords that remain."""
    version, generation = (options.pop(name, None) for name in CONDITIONS)
    check_call_options(options)
    expected = version or generation
    return None if expected is None else str(expected)


def write_options(mode: Any, keywords: Mapping[str, Any]) -> WriteOptions:
    """`mode` is "overwrite", "create" or "append". Unknown keywords are left to the backend."""
    if mode not in get_args(Mode):
        raise ValueError(f"mode must be one of {', '.join(get_args(Mode))}, not {mode!r}")
    rest = {k: v for k, v in keywords.items() if k not in _IGNORED and k not in REVISION_OPTIONS}
    version, generation = (rest.pop(name, None) for name in CONDITIONS)
    if rest.get("preserve_etag"):
        warn_caller("preserve_etag is ignored: a copy of a multipart upload gets another ETag")
    if generation is not None and int(generation) == 0:  # GCS's way to say "only if it is new".
        mode = "create"
    elif generation is not None:
        version = generation
    return WriteOptions(mode, None if version is None else str(version), rest)
