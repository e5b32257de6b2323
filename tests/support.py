"""Helpers that tests of several areas share."""

import os
import random
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import warmfs
from warmfs._core.endpoint import endpoints
from warmfs._core.runtime import runtime
from warmfs.front import WarmFileSystem

KIB, MIB = 1 << 10, 1 << 20
ROOT = Path(__file__).parent.parent

# From 3.12, Python warns at any fork of a process that has threads. The tests do that on purpose.
_MAY_FORK = ["-W", "ignore:This process:DeprecationWarning"]


def content(size, seed=0):
    return random.Random(seed).randbytes(size)


def reset_warmfs():
    """As in a new process. A later server may get the port, and so the endpoint, of an earlier."""
    warmfs.unregister()
    runtime.reset()
    endpoints.clear()
    classes = [WarmFileSystem]
    while classes:
        cls = classes.pop()
        cls.clear_instance_cache()
        classes += cls.__subclasses__()


def eventually(condition, seconds=20):
    """Wait for something that another thread or process is about to do."""
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.005)


def in_threads(count, work):
    """The results of `work(index)`, started together on `count` threads. Errors are raised."""
    barrier, results, errors = threading.Barrier(count), [None] * count, []

    def run(index):
        barrier.wait()
        try:
            results[index] = work(index)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(i,), daemon=True) for i in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return results


def start_script(source, *arguments, **environment):
    """A new Python process, confined to loopback like this one."""
    prelude = (
        "from tests import loopback; import sys; sys.addaudithook(loopback.refuse_other_hosts)"
    )
    return subprocess.Popen(
        [
            sys.executable,
            *_MAY_FORK,
            "-c",
            f"{prelude}\n{textwrap.dedent(source)}",
            *map(str, arguments),
        ],
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """The output of a process that must end well and silently."""
    try:
        out, err = process.communicate(timeout=120)
    finally:
        process.kill()
    assert (process.returncode, err) == (0, ""), err
    return out


def run_script(source, *arguments, **environment):
    return finish(start_script(source, *arguments, **environment))
