"""Loads the C extension, and says whether requests run on it or on pycurl's callbacks."""

import os
import sys
from functools import cache
from importlib import import_module

SWITCH = "WARMFS_PURE_PYTHON"


def _import() -> str | None:
    if os.environ.get(SWITCH, "").strip().lower() not in ("", "0", "false", "no", "off"):
        return f"{SWITCH} is set"
    try:
        import_module("warmfs._util._native")
    except ModuleNotFoundError:
        return "it was not built; reinstall warmfs with a C compiler and Python's headers at hand"
    except ImportError as error:
        return f"it cannot be loaded: {error}"
    return None


IMPORT_PROBLEM = _import()
"""Why `warmfs._util._native` must not be used, or None."""


@cache
def transport_problem() -> str | None:
    """Why requests cannot run on the C extension, or None. This imports pycurl."""
    if IMPORT_PROBLEM:
        return IMPORT_PROBLEM
    import pycurl

    from warmfs._util import _native

    # pycurl is a package around its extension module, or in older releases that module itself.
    library = sys.modules.get("pycurl._pycurl", pycurl).__file__ or ""
    # A libcurl with several TLS libraries lists them all, and its choice is not known yet.
    tls = pycurl.version_info()[5] or ""
    try:
        _native.load_libcurl(os.fsencode(library), tls.startswith("OpenSSL/") and " " not in tls)
    except OSError as error:
        return f"it cannot reach pycurl's libcurl: {error}"
    return None


def transport_name() -> str:
    return "pycurl" if transport_problem() else "native"


def describe_transport() -> str:
    problem = transport_problem()
    return f"pycurl callbacks (no C extension: {problem})" if problem else "native (C extension)"
