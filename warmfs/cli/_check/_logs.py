"""Reads warmfs's own log, which alone tells some of what a store has answered."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

_STATUS = re.compile(r": (\d{3}) in \S+ ms$")


class _Collector(logging.Handler):
    def __init__(self, level: int) -> None:
        super().__init__(level)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextmanager
def collected(name: str, level: int) -> Iterator[list[str]]:
    """The messages of a logger, from any thread. Python then no longer prints its warnings."""
    logger, collector = logging.getLogger(name), _Collector(level)
    before = logger.level
    logger.setLevel(min(level, logger.getEffectiveLevel()))
    logger.addHandler(collector)
    try:
        yield collector.messages
    finally:
        logger.removeHandler(collector)
        logger.setLevel(before)


def statuses(messages: list[str]) -> list[int]:
    """The HTTP statuses in messages of `warmfs.requests`."""
    return [int(found[1]) for found in map(_STATUS.search, messages) if found]


def failed_cancellations(messages: list[str]) -> list[str]:
    """`Writer.abort` raises nothing, and logs a warning if the store keeps the upload."""
    return [message for message in messages if message.startswith("could not cancel")]
