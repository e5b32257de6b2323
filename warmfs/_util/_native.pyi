"""The C extension, built from csrc/. Import it through `warmfs._util.extension`."""

from collections.abc import Callable

from warmfs._util import pure_target
from warmfs._util.pure_target import Bytes

Target = pure_target.Target

def copy_into(out: bytearray | memoryview, data: Bytes, /) -> None: ...
def new_bytes(size: int, fill: Callable[[memoryview], int], /) -> bytes: ...
def prefer_huge_pages(buffer: bytearray | memoryview, /) -> None: ...
def load_libcurl(library: bytes, uses_openssl: bool, /) -> None:
    """Use the libcurl that this loaded library is linked to, or raise `OSError`."""

def load_authorities(bundle: bytes, /) -> object | None:
    """Parse a CA bundle, for many connections to share. None if that is not possible."""

def advance_any(connections: tuple[object, ...], enough: int, seconds: float, /) -> None:
    """`Connection.advance` for up to 256 GETs at once, until any of them is done.

    One whose body is longer than `enough` fails. `wake` on the first of them ends the step.
    """

def stop_other_threads() -> None:
    """Wait up to 1 s for other threads to leave libcurl, and block them if they come back."""

class Connection:
    """See `warmfs.plugins._http.connection.Connection`."""

    done: bool
    sent: bool
    code: int
    error: str
    proxy_status: int
    travelled: int
    head: bytes
    held: int
    socket: int

    def __new__(
        cls, options: tuple[tuple[int, int | bytes | None], ...], authorities: object | None, /
    ) -> Connection: ...
    def start(
        self,
        method: str,
        url: bytes,
        headers: bytes,
        body: tuple[Bytes, ...] | None,
        connect_timeout: float,
        /,
    ) -> None: ...
    def advance(self, enough: int, seconds: float, /) -> None: ...
    def take(self) -> bytes: ...
    def receive(self, target: Target, offset: int, seconds: float, /) -> int: ...
    def wake(self) -> None: ...
    def close(self) -> None: ...
