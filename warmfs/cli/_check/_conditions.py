"""Checks that the store itself refuses a conditional write that a rival has overtaken."""

from dataclasses import dataclass
from typing import Literal

from warmfs.cli._check._findings import Check, Finding, failed, ok, skipped, warning
from warmfs.cli._check._scratch import IN_PARTS, TINY, Scratch, content
from warmfs.errors import FileChangedError, UnsupportedError
from warmfs.plugins import Capability

_RivalTime = Literal["never", "open", "commit"]
"""The rival's change lands just before this step of the write."""


@dataclass(frozen=True)
class _Condition:
    """A conditional write of one size, and a rival's change that must make it fail."""

    name: str
    size: int
    mode: Literal["overwrite", "create"]
    rival_deletes: bool = False

    def __call__(self, scratch: Scratch) -> Finding:
        if self.mode != "create" and Capability.CONDITIONAL_WRITE not in scratch.capabilities:
            return skipped("the backend has no if_version")
        subject = 'mode "x"' if self.mode == "create" else "if_version"
        try:
            if not self._is_accepted(scratch, "never"):
                return failed(f"the store refuses {subject} even when nothing is in the way")
            stops_early_rival = not self._is_accepted(scratch, "open")
            if stops_early_rival and not self._is_accepted(scratch, "commit"):
                return ok("the store enforces it")
        except UnsupportedError:
            return warning(f"the store refuses it, so {subject} raises UnsupportedError")
        except _FalseOutcomeError:
            return failed(f"what {subject} reports is not what the store has done")
        if not stops_early_rival:
            cause, extent = "ignores the condition", ""
        elif scratch.backend_looks_first:
            cause = f"ignores {'If-None-Match' if self.mode == 'create' else 'If-Match'}"
            extent = " warmfs looks first, which catches all but a race."
        else:
            cause, extent = "checks the condition only when a write starts", ""
        loss = "undo another's delete" if self.rival_deletes else "overwrite another's write"
        return failed(
            f"the store {cause}, so {subject} can {loss} without an error.{extent} "
            "Do not build a lock on it"
        )

    def _is_accepted(self, scratch: Scratch, rival_time: _RivalTime) -> bool:
        name = f"{self.name}-{rival_time}"
        ours, theirs, version = content(self.size), content(TINY), None
        if self.mode != "create":
            scratch.put(name, content(TINY))
            version = scratch.stat(name).version

        def rival() -> None:
            if self.rival_deletes:
                scratch.delete(name)
            else:
                scratch.put(name, theirs)

        def rival_stands() -> bool:
            if self.rival_deletes:
                return not scratch.exists(scratch / name)
            return scratch.has_content(name, theirs)

        if rival_time == "open":
            rival()
        try:
            with scratch.writer(name, self.mode, version) as writer:
                writer.write(memoryview(ours))
                if rival_time == "commit":
                    scratch.commit_after(rival, writer)
                else:
                    writer.commit()
        except (FileExistsError, FileChangedError):
            if rival_time != "never" and not rival_stands():
                raise _FalseOutcomeError from None
            return False
        if scratch.read(name, 0, 100).data != ours[:100]:
            raise _FalseOutcomeError
        return True


class _FalseOutcomeError(Exception):
    """A write was refused and took effect, or was accepted and took none."""


CHECKS = tuple(
    Check("conditions", name, condition)
    for name, condition in {
        "create, one request": _Condition("create", TINY, "create"),
        "create, in parts": _Condition("create-parts", IN_PARTS, "create"),
        "if_version, one request": _Condition("replace", TINY, "overwrite"),
        "if_version, in parts": _Condition("replace-parts", IN_PARTS, "overwrite"),
        "if_version, deleted file": _Condition("deleted", TINY, "overwrite", rival_deletes=True),
    }.items()
)
