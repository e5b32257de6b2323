"""Real processes in a gloo group, which run the functions that a test sends them."""

import os
import pickle
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import timedelta

from tests.support import ROOT


class Ranks:
    """Importing torch takes seconds, so the same processes serve many tests."""

    def __init__(self, count, folder, prefix=()):
        self._meeting = f"file://{folder}/meeting"
        command = [*prefix, sys.executable, "-m", "tests.heavy.ranks"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        self.processes = [
            subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) for _ in range(count)
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            with suppress(BrokenPipeError), process:
                process.kill()

    def join(self):
        self.run(_join, self._meeting, len(self.processes))
        return self

    def attempt(self, function, *arguments):
        """Each rank's result or error of `function(rank, *arguments)`. None if it has died."""
        for rank, process in enumerate(self.processes):
            pickle.dump((function, (rank, *arguments)), process.stdin)
            process.stdin.flush()
        return [pickle.load(p.stdout) if p.stdout.peek() else None for p in self.processes]

    def run(self, function, *arguments):
        results = self.attempt(function, *arguments)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results


def _join(rank, meeting, count):
    import torch.distributed as dist

    # Far longer than a test may take, so that a rank that hangs fails it.
    dist.init_process_group("gloo", meeting, timedelta(hours=1), count, rank)


def relay(listener, connect):
    """Pass each connection that `listener` accepts on to a socket from `connect`."""

    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def accept():
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], connect()
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=copy, args=pair, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def _serve():
    import traceback

    from tests import loopback
    from tests.support import reset_warmfs

    sys.addaudithook(loopback.refuse_other_hosts)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek():
        function, arguments = pickle.load(sys.stdin.buffer)
        reset_warmfs()
        try:
            result = function(*arguments)
        except BaseException as error:
            traceback.print_exc()
            result = error if isinstance(error, Exception) else RuntimeError(str(error))
        pickle.dump(result, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
