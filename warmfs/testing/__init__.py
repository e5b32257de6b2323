"""Tools for testing: a strict local GCS server, and the conformance suite for backends."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warmfs.testing._conformance import BackendConformance
    from warmfs.testing._server import Fault, GCSServer, Link

__all__ = ["BackendConformance", "Fault", "GCSServer", "Link"]


def __getattr__(name: str) -> object:
    # The suite needs pytest, which users of the server alone may not have.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "_conformance" if name == "BackendConformance" else "_server"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
