"""TensorFlow's `checkpoint` state file, which names a folder's current checkpoint. No I/O."""

import posixpath
import re
from contextlib import suppress

from google.protobuf import text_format

from warmfs.checkpoint._errors import bad, brief
from warmfs.checkpoint._text import decode
from warmfs.checkpoint._tf_messages import StateMessage
from warmfs.errors import PluginError
from warmfs.front._entry import canonical_scheme

MAX_STATE_BYTES = 16 << 20

_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z][\w+.-]*:[/\\]")


def parse_state(data: bytes, file: str) -> str:
    """The current prefix, as it was recorded."""
    state = StateMessage()
    try:
        text_format.MergeLines(
            re.split("\r\n?|\n", decode(data, file)), state, allow_unknown_field=True
        )
        prefix: str = state.model_checkpoint_path.decode()
    except (text_format.ParseError, UnicodeError, RecursionError) as error:
        raise bad(file, f"it is not a checkpoint state file: {brief(str(error))}") from None
    if not prefix or "\0" in prefix:
        raise bad(file, "it names no checkpoint in model_checkpoint_path")
    return prefix


def candidates(recorded: str, folder: str) -> list[str]:
    """Where the prefix may be now, best first. `folder` is the state file's URL or local path.

    TensorFlow often records an absolute path, which still points at the original after the folder
    is copied. So the folder's own checkpoint of that name goes ahead of one elsewhere. A path is
    never followed into another kind of store.
    """
    scheme, path = _split(folder)
    beside = posixpath.join(path, re.split(r"[/\\]", recorded)[-1])
    if _ABSOLUTE.match(recorded):
        recorded_scheme, named = _split(recorded)
        if recorded_scheme != scheme or not (scheme or named.startswith("/")):
            named = beside
    else:
        named = posixpath.join(path, recorded.replace("\\", "/"))
    if {".", ".."} & set(named.split("/")):
        named = posixpath.normpath(named)
    inside = named.startswith(path.rstrip("/") + "/")
    found = [named, beside] if inside else [beside, named]
    start = folder[: len(folder) - len(path)]
    return [start + prefix for prefix in dict.fromkeys(found) if not prefix.startswith("..")]


def _split(url: str) -> tuple[str, str]:
    """The kind of store, "" for local, and the path within it."""
    match = re.match(r"(?:warm)?([A-Za-z][\w+.-]*)://", url)
    if not match:
        return "", url
    scheme = match[1]
    with suppress(PluginError):  # TensorFlow has schemes that no plugin serves.
        scheme = canonical_scheme(scheme)
    return "" if scheme == "file" else scheme, url[match.end() :]
