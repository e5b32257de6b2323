"""The errors of reading a checkpoint, and how they are worded."""

from warmfs.errors import ChecksumError


class CheckpointError(OSError, ValueError):
    """A file is not a checkpoint, is damaged, or holds something that cannot be returned."""

    __module__ = "warmfs.checkpoint"


def describe(file: str, problem: str, tensor: str | None = None) -> str:
    """Word an error. Names come from files, so they are quoted and kept short."""
    return f"{file!r}: {'' if tensor is None else f'tensor {brief(tensor)}: '}{problem}"


def bad(file: str, problem: str, tensor: str | None = None) -> CheckpointError:
    return CheckpointError(describe(file, problem, tensor))


def wrong_checksum(file: str, tensor: str) -> ChecksumError:
    problem = "its checksum is wrong; the file is damaged, or belongs to another save"
    return ChecksumError(describe(file, problem, tensor))


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 200 else text[:200] + "..."
