"""Keeps signal handlers and Ctrl-C out of code that cannot survive them.

Python runs signal handlers on the main thread, between any two bytecodes. A vendor's SDK is not
written for that. A handler that needs the store would find the SDK's modules half imported, or wait
forever for the lock of a credential refresh, and a `KeyboardInterrupt` can leave that lock held.
"""

import sys
from collections.abc import Callable
from typing import TypeVar

from warmfs._util.fork import watch_callers_thread_end
from warmfs._util.pool import Task, start_shielded, start_thread
from warmfs.errors import TransientError

T = TypeVar("T")


def shielded(job: Callable[[], T], timeout: float | None = None) -> T:
    """Return `job()`, computed on a thread that handles no signals.

    An interrupt reaches the caller at once, while the job runs on to its end. After `timeout`
    seconds the caller gets a `TransientError`, and the job runs on in that case too.
    """
    watch_callers_thread_end()  # The job may run right here.
    task = Task(job)
    if timeout is None:
        start_shielded("warmfs-shielded", task)
    elif sys.is_finalizing() or not start_thread("warmfs-shielded", task.run):
        task.run()
    elif not task.wait(timeout):
        raise TransientError(f"no answer came in {timeout:g} s")
    return task.result()
