"""The command in a process of its own."""

import signal
import subprocess
import sys
from contextlib import contextmanager

from tests.support import ROOT


def _default_signals():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job inherits it ignored.


@contextmanager
def started(*words, server=None, **streams):
    options = ["-otoken=anon", f"-oendpoint_url={server.url}"] if server else []
    with subprocess.Popen(
        [sys.executable, "-m", "warmfs", *map(str, words), *options],
        cwd=ROOT,
        preexec_fn=_default_signals,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
