"""Lets objects that hold locks or threads start afresh in a forked child."""

import os
import weakref
from typing import Protocol


class _Resettable(Protocol):
    def _after_fork(self) -> None:
        """Replace locks and forget work in flight: its threads do not exist in the child."""


# Keyed by id, since some members are unhashable or compare by value.
_members: "weakref.WeakValueDictionary[int, _Resettable]" = weakref.WeakValueDictionary()


def reset_after_fork(member: _Resettable) -> None:
    """Call `member._after_fork()` in every forked child, for as long as `member` lives."""
    _members[id(member)] = member


def _reset_members() -> None:
    for member in list(_members.values()):
        member._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_members)
