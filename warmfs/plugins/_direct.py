"""A private extension of `Sink`, through which the transport fills buffers in place."""

from collections.abc import Callable
from typing import Protocol

from warmfs._util.target import Target
from warmfs.plugins._backend import Sink


class DirectSink(Sink, Protocol):
    """A sink with a buffer to fill. A wrapper must forward all of these members, or none."""

    @property
    def target(self) -> Target | None:
        """The buffer for the body, available after `begin`. If there is one, `write` is not called.

        It must have reached `request.start`, and must extend to the end of the range or the file.
        Closing it ends the read quietly.
        """

    def received(self, count: int) -> None:
        """This request has brought `count` more bytes for `target`. Exceptions pass through.

        That includes bytes which the target dropped, because of a gap or a hedge. It is called
        about every 0.1 s, and at the end.
        """

    def on_cancel(self, wake: Callable[[], object] | None) -> None:
        """Register `wake`, or with None, unregister it.

        Any thread may call `wake`, even late. It never blocks, and makes the request look at
        `wanted` at once, also while it waits for a connection.
        """
