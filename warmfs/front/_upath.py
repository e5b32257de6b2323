"""universal-pathlib's classes for warmfs's own schemes. Only its entry points import this."""

from importlib.metadata import entry_points

import fsspec
from upath import UPath
from upath._flavour import WrappedFileSystemFlavour
from upath.implementations.cloud import CloudPath

_BUCKET_SCHEMES = [
    entry.name
    for entry in entry_points(group="universal_pathlib.implementations")
    if entry.value == f"{__name__}:WarmBucketPath"
]


class WarmBucketPath(CloudPath):
    __slots__ = ()


class WarmLocalPath(UPath):
    __slots__ = ()


def _teach_syntax() -> None:
    """UPath looks a scheme's syntax up by name, and offers no public way to add one."""
    for trait in ("netloc_is_anchor", "supports_empty_parts"):
        WrappedFileSystemFlavour.protocol_config[trait].update(_BUCKET_SCHEMES)
    for scheme in (*_BUCKET_SCHEMES, "warmfile"):
        fsspec.get_filesystem_class(scheme)  # UPath sees only the classes that fsspec has loaded.
    WrappedFileSystemFlavour.from_protocol.cache_clear()


_teach_syntax()
