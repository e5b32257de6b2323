"""The runner's end of a client's process."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from benchmarks.job import OURS, Job, Missing
from benchmarks.tools import ROOT

# A client that hangs must cost its own line, not the rest of the run.
_DEADLINE_SECONDS = 400


class RunFailed(Exception):
    pass


class Child:
    def __init__(self, process: "subprocess.Popen[bytes]", errors: IO[str]) -> None:
        assert process.stdin and process.stdout
        self.pid = process.pid
        self._process, self._errors = process, errors
        self._input, self._output = process.stdin, process.stdout

    @classmethod
    @contextmanager
    def start(cls, job: Job) -> Iterator["Child"]:
        # The chosen copy of warmfs comes first on the path, for the commands that it starts too.
        folders = [job.tool if job.client in OURS else None, str(ROOT), os.getenv("PYTHONPATH")]
        paths = {"PYTHONPATH": os.pathsep.join(filter(None, folders)), "PYTHONSAFEPATH": "1"}
        command = [sys.executable, "-m", "benchmarks.child"]
        pipe = subprocess.PIPE
        with (
            tempfile.TemporaryFile("w+", errors="replace") as errors,
            subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=errors, env=os.environ | paths
            ) as process,
        ):
            watchdog = threading.Timer(_DEADLINE_SECONDS, process.kill)
            watchdog.daemon = True
            watchdog.start()
            try:
                child = cls(process, errors)
                child.say(pickle.dumps(job))
                yield child
                process.wait()
            finally:
                watchdog.cancel()
                process.kill()

    def say(self, message: bytes) -> None:
        with suppress(BrokenPipeError):  # `hear` says why.
            self._input.write(message)
            self._input.flush()

    def hear(self) -> Any:
        try:
            message = pickle.load(self._output)
        except EOFError:
            status = self._process.wait()
            self._errors.seek(0)
            text = self._errors.read().strip()
            print(text, file=sys.stderr)
            reason = text.splitlines()[-1] if text and status > 0 else f"exit status {status}"
            raise RunFailed(reason) from None
        if message[0] == "missing":
            raise Missing(message[1])
        return message
