"""Keeps signal handlers and Ctrl-C out of code that cannot survive them.

Python runs signal handlers on the main thread, between any two bytecodes. botocore is not written
for that. A handler that needs S3 would find its modules half imported, or wait forever for the lock
of a credential refresh, and a `KeyboardInterrupt` can leave that lock held.
"""

from collections.abc import Callable
from typing import TypeVar

from warmfs._util.pool import Task, start_shielded

T = TypeVar("T")


def shielded(job: Callable[[], T]) -> T:
    """Return `job()`, computed on a thread that handles no signals.

    An interrupt reaches the caller at once, and the job runs on to its end.
    """
    task = Task(job)
    start_shielded("warmfs-s3-setup", task)
    return task.result()
