"""Building blocks for a backend for a remote store. docs/plugins.md shows how they fit together.

It is a module of its own because it loads libcurl, which a plugin may have no use for.
"""

from warmfs.plugins._http import Response, Transport
from warmfs.plugins._parts import Part, PartWriter, Upload
from warmfs.plugins._renewing import RenewingToken
from warmfs.plugins._retry import repeat
from warmfs.plugins._shield import shielded

__all__ = [
    "Part",
    "PartWriter",
    "RenewingToken",
    "Response",
    "Transport",
    "Upload",
    "repeat",
    "shielded",
]
