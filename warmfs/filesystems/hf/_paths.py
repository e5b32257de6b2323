"""The paths of huggingface_hub's filesystem: `[type/]owner/name[@revision][/file]`. No I/O."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from warmfs.errors import UnsupportedError

_PATH = re.compile(
    r"""
    (?P<top>
        (?:(?P<kind>models|datasets|spaces|kernels|buckets)/)?+
        (?P<repository>[^/@]+/[^/@]+)
        (?:@(?P<revision>refs/convert/[\w-]+(?![^/])|refs/pr/[0-9]+(?![^/])|[^/]+))?
    )
    (?:/(?P<name>.*))?
    """,
    re.VERBOSE | re.DOTALL,
)


class HubPath(NamedTuple):
    top: str
    """The repository and its revision, as the user spelled them."""
    kind: str
    repository: str
    revision: str
    name: str
    """The path inside the repository."""

    @property
    def path(self) -> str:
        return f"{self.top}/{self.name}" if self.name else self.top

    def download_route(self, commit: str) -> str:
        kind = "" if self.kind == "model" else f"/{self.kind}s"
        return f"{kind}/{quote(self.repository)}/resolve/{commit}/{quote(self.name)}"


def parse(path: str) -> HubPath:
    found = _PATH.fullmatch(path)
    if not found:
        raise UnsupportedError(
            f"{path!r} names no repository: write hf://owner/model or hf://datasets/owner/name"
        )
    kind = (found["kind"] or "models").removesuffix("s")
    if kind in ("kernel", "bucket"):
        raise UnsupportedError(f"{path!r}: hf:// reads models, datasets and spaces, not {kind}s")
    revision = unquote(found["revision"] or "main")
    return HubPath(found["top"], kind, found["repository"], revision, found["name"] or "")
