"""Runs a plugin's file, and decides which exceptions mean that a plugin has failed to load."""

import hashlib
import importlib.util
import inspect
import os
import signal
import sys
import traceback
from importlib.machinery import SourceFileLoader
from itertools import pairwise
from types import FrameType

from warmfs.errors import PluginError
from warmfs.plugins._plugin import Plugin


def run_file(path: str) -> Plugin:
    """Run a Python file as a new module, and return the `plugin` that it defines."""
    name = "_warmfs_plugin_" + hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, path))
    assert spec is not None
    # Dataclasses and pickle look a class's module up by name.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Compiled afresh, since cached bytecode misses an edit made within the same second.
        with open(path, "rb") as file:
            exec(compile(file.read(), path, "exec"), vars(module))
        plugin = getattr(module, "plugin", None)
        if not isinstance(plugin, Plugin):
            raise PluginError("the file must define `plugin`, a warmfs.plugins.Plugin")
    except (Exception, SystemExit) as error:
        sys.modules.pop(name, None)
        if not is_failure_of(path, error):
            raise
        raise load_error(path, error) from error
    return plugin


def is_failure_of(source: str, error: BaseException) -> bool:
    """Whether the plugin from `source` raised `error`, and not a signal handler that ran meanwhile.

    A plugin that calls `sys.exit` on import is broken, and must not end the program. But a handler
    that calls it means to end the program, so its exception has to pass through.
    """
    if isinstance(error, SystemExit) and source.startswith("warmfs."):
        return False  # The built-in plugins never exit.
    return not any(_is_handler(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


def load_error(source: str, cause: BaseException) -> PluginError:
    if isinstance(cause, PluginError):
        error = PluginError(f"{source}: {cause}")
    else:
        error = PluginError(f"{source} failed to load: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def _is_handler(frame: FrameType) -> bool:
    """Whether the frame is that of a signal handler.

    Python does not mark such frames. A handler is called with a signal number and a frame, but it
    may have deleted those arguments, so the installed handlers are checked as well.
    """
    names, varargs, _, values = inspect.getargvalues(frame)
    rest = values.get(varargs or "")
    arguments = [*map(values.get, names), *(rest if isinstance(rest, tuple) else ())]
    for first, second in pairwise(arguments):
        if isinstance(first, int) and isinstance(second, FrameType):
            return True
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(getattr(handler, "__code__", None) is frame.f_code for handler in handlers)
