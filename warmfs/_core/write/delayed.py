"""The writer for an append that is sent after its close: see `_core/appends.py`."""

from dataclasses import dataclass

from warmfs._core.appends import delayed_appends
from warmfs._core.store import Store
from warmfs._observing.counting import Wait
from warmfs._settings import MIB
from warmfs._util.reentry import entry_point
from warmfs.plugins import Writer, WriteRequest

MAX_DELAYED_BYTES = 8 * MIB
"""A larger append gains nothing from being joined to others, so it is uploaded as usual."""


@dataclass(frozen=True)
class _Target:
    """A file, and the credentials to append to it with. Calling it makes one durable append."""

    store: Store
    request: WriteRequest

    def open_writer(self) -> Writer:
        backend = self.store.backend
        return backend.retry.call(lambda: backend.open_writer(self.request))

    def __call__(self, data: bytes) -> None:
        with self.store.changing(self.request.path):
            self.store.waiting(self._append, data, kind=Wait.WRITE)

    @entry_point
    def _append(self, data: bytes) -> None:
        writer = self.open_writer()
        try:
            writer.write(memoryview(data))
            writer.commit()
        except BaseException:
            writer.abort()
            raise


class DelayedWriter(Writer):
    def __init__(self, store: Store, request: WriteRequest, delay: float) -> None:
        """Raises if earlier appends to the file have failed."""
        self._key, self._timeout = (store.endpoint, request.path), store.backend.retry.deadline
        self._target, self._delay = _Target(store, request), delay
        self._held = bytearray()
        self.direct: Writer | None = None
        """The backend's writer, once the append has grown too large to wait."""
        delayed_appends.raise_failure(self._key)

    def write(self, data: memoryview) -> None:
        if self.direct is None:
            if len(self._held) + data.nbytes <= MAX_DELAYED_BYTES:
                self._held += data
                return
            self.direct = self._target.open_writer()
            held, self._held = self._held, bytearray()
            self.direct.write(memoryview(held))
        self.direct.write(data)

    def commit(self) -> None:
        if self.direct:
            self.direct.commit()
        else:
            data = bytes(self._held)
            delayed_appends.add(self._key, self._target, data, self._delay, self._timeout)

    def abort(self) -> None:
        self._held = bytearray()
        if self.direct:
            self.direct.abort()
