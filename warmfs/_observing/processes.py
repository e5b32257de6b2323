"""Which processes run, and who started whom, as Linux's /proc tells it."""

import os
from contextlib import suppress
from typing import NamedTuple

from warmfs._util.descriptor import with_open

_LONGEST_READ = 4096


class Process(NamedTuple):
    pid: int
    started: int
    """In clock ticks since the boot. It tells this process from a later one with its id."""

    def is_running(self) -> bool:
        return find(self.pid) == self

    def command(self) -> str:
        """The program and its script. The arguments are left out, since they may be secrets."""
        with suppress(OSError):
            program, *words = os.fsdecode(_read(self.pid, "cmdline")).split("\0")
            if "-c" in words[:3]:
                return f"{os.path.basename(program)} -c"
            script = next((word for word in words if not word.startswith("-")), "")
            return f"{os.path.basename(program)} {os.path.basename(script)}".strip()
        return ""


def _read(pid: int, name: str) -> bytes:
    path = f"/proc/{pid}/{name}"
    return with_open(path, os.O_RDONLY, None, lambda file: os.read(file, _LONGEST_READ))


def _look_up(pid: int) -> tuple[Process, int] | None:
    """A running process, and its parent's id."""
    try:
        fields = _read(pid, "stat").rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    if not fields or fields[0] in (b"Z", b"X"):
        return None
    return Process(pid, int(fields[19])), int(fields[1])


def find(pid: int) -> Process | None:
    found = _look_up(pid)
    return found[0] if found else None


def lineage() -> list[Process]:
    """This process, and then those above it that run the same Python, from the nearest on.

    Those are the ones that may ask about their job. A shell is not, and outlives many.
    """
    python, pid, found = os.readlink("/proc/self/exe"), os.getpid(), []
    while entry := _look_up(pid):
        with suppress(OSError):  # It is another user's.
            if os.readlink(f"/proc/{pid}/exe") == python:
                found.append(entry[0])
        pid = entry[1]
    return found


def namespace() -> int:
    """Equal for processes to which an id means the same, unlike those of two containers."""
    return os.stat("/proc/self/ns/pid").st_ino
