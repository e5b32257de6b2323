"""What a check is, and what it can find."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from warmfs.cli._check._scratch import Scratch


class Finding(NamedTuple):
    verdict: Literal["ok", "warning", "failed", "skipped", "error"]
    """With "failed", data can be lost or wrong. With "warning", the store lacks something that
    warmfs makes up for or reports. With "error", the check could not be finished."""
    detail: str
    """What was seen, and what that means for the user."""


ok = partial(Finding, "ok")
warning = partial(Finding, "warning")
failed = partial(Finding, "failed")
skipped = partial(Finding, "skipped")


class Check(NamedTuple):
    group: str
    name: str
    run: Callable[[Scratch], Finding]
    """It works on names of its own, so that one check's failure does not spoil another."""
