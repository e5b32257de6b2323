"""One run of all the checks, from making the scratch directory to removing it."""

import logging

from warmfs.cli._check import _conditions, _listings, _logs, _pinning, _uploads
from warmfs.cli._check._cleanup import Cleanup
from warmfs.cli._check._findings import Check, Finding, skipped
from warmfs.cli._check._scratch import Cancelled, Scratch
from warmfs.cli._errors import explain
from warmfs.cli._output import Advance

CHECKS = (*_pinning.CHECKS, *_conditions.CHECKS, *_uploads.CHECKS, *_listings.CHECKS)
# Each takes the whole `timeout`. One may be about its check, but two in a row are about the store.
_MAX_TIMEOUTS = 2

_log = logging.getLogger("warmfs.check")


class Run:
    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        self.findings: dict[Check, Finding] = {}
        self.refusal: Exception | None = None
        """Why not even one file could be written."""
        self.cleanup = Cleanup(scratch)
        self.warnings: list[str] = []
        """What warmfs has logged, which may quote the store."""

    def execute(self, advance: Advance) -> None:
        with _logs.collected("warmfs", logging.WARNING) as logged:
            try:
                self.scratch.create()
                self.scratch.put("first", b"warmfs check")
                self._check_all(advance)
            except Cancelled:
                pass
            except Exception as error:
                _log.debug("could not start", exc_info=True)
                self.refusal = error
            finally:
                uncancelled = _logs.failed_cancellations(logged)
                self.cleanup.run(uncancelled)
        self.warnings = [each for each in dict.fromkeys(logged) if each not in uncancelled]

    def _check_all(self, advance: Advance) -> None:
        timeouts = 0
        for check in CHECKS:
            if timeouts == _MAX_TIMEOUTS:
                self.findings[check] = skipped("the store has stopped answering")
                continue
            try:
                self.findings[check] = check.run(self.scratch)
                timeouts = 0
            except Exception as error:
                _log.debug("%s, %s", check.group, check.name, exc_info=True)
                self.findings[check] = Finding("error", explain(error))
                timeouts = timeouts + 1 if isinstance(error, TimeoutError) else 0
            advance(1)
