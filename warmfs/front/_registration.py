"""warmfs's names in fsspec's registry. `import warmfs` runs this, so it imports no filesystem."""

from typing import Any

import fsspec
from fsspec.registry import _registry, known_implementations

from warmfs.plugins._registry import registry

_displaced: dict[str, tuple[Any, Any]] = {}
"""By protocol: the class that fsspec had loaded, if any, and the one that took its place."""


def register() -> None:
    """Make fsspec use warmfs for gs://, gcs://, s3:// and s3a:// in this process and its forks.

    Spawned processes start afresh: install warmfs-takeover to reach those too.
    """
    from warmfs.front._schemes import GCSTakeover, S3Takeover

    for cls in (GCSTakeover, S3Takeover):
        for name in cls.protocol:
            if not name.startswith("warm") and _registry.get(name) is not cls:
                _displaced[name] = _registry.get(name), cls
                fsspec.register_implementation(name, cls, clobber=True)


def unregister() -> None:
    """Undo `register`, except where someone else has registered a class since."""
    while _displaced:
        name, (previous, ours) = _displaced.popitem()
        if _registry.get(name) is ours:
            del _registry[name]
            if previous:
                _registry[name] = previous


def _announce(scheme: str, served: bool) -> None:
    name = f"warm{scheme}"
    ours = known_implementations.get(name, {}).get("class", "warmfs.front:")
    if not ours.startswith("warmfs.front:"):
        return  # An entry point names the class.
    _registry.pop(name, None)
    known_implementations.pop(name, None)
    if served:
        fsspec.register_implementation(name, f"warmfs.front:{name}")


registry.watch(_announce)
for _scheme in registry.known_schemes():
    if f"warm{_scheme}" not in known_implementations:
        _announce(_scheme, True)
