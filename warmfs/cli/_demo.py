"""`warmfs demo`: cold and warm reads from a simulated store, with no account."""

import json
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

import warmfs
from warmfs._stats import format_size
from warmfs.cli._options import Size
from warmfs.cli._output import describe_link, rate, say, say_table

if TYPE_CHECKING:
    from warmfs.testing import GCSServer
    from warmfs.testing._server import ServerProcess

_MIB = 1 << 20
_READ = 8 * _MIB
_TENSORS = 32
_COLUMNS = 1024
_BUCKET, _OBJECT, _MODEL = "demo", "shard.bin", "model.safetensors"

Options = dict[str, Any]


@click.command()
@click.option(
    "--size",
    type=Size(least=_MIB),
    default="256MiB",
    show_default=True,
    help="Of the object and of the checkpoint. The demo needs about four times as much memory.",
)
def demo(size: int) -> None:
    """See the cache at work on a simulated store.

    Needs no account and no network: it starts the bundled GCS server on this machine.
    """
    from warmfs._util.memory import usable_memory
    from warmfs.testing._server import Link, ServerProcess

    if 4 * size > usable_memory():
        raise click.ClickException(
            f"the demo needs {format_size(4 * size)} of memory: give a smaller --size"
        )
    os.environ["no_proxy"] = "127.0.0.1"  # A proxy could not reach this machine's loopback.
    warmfs.configure(
        max_bytes=2 * size + 256 * _MIB,
        block_size=warmfs.Settings.block_size,
        max_staleness=0,
        shared=False,
    )
    link = Link()
    say(
        "The store is simulated: a GCS server on this machine, slowed to a cloud's pace",
        f"({describe_link(link)}).",
    )
    with ServerProcess(link) as server:
        options = {"token": "anon", "endpoint_url": server.url}
        _read_object(server, options, size)
        server.delete(_BUCKET, _OBJECT)
        warmfs.clear_cache()
        _load_checkpoint(server, options, size)
    say("", "To measure a real bucket: warmfs bench gs://BUCKET/PREFIX")


def _read_object(server: "ServerProcess", options: Options, size: int) -> None:
    from warmfs.testing._server._seeded import is_seeded

    url = f"gs://{_BUCKET}/{_OBJECT}"
    say("", f"Reading {url} ({format_size(size)}), {format_size(min(size, _READ))} at a time")
    server.put_seeded(_BUCKET, _OBJECT, size)
    fs = warmfs.filesystem("gs", **options)
    fs.info(_BUCKET)  # Loads the HTTP client, which a process does once.
    content = bytearray(size)

    def read() -> None:
        with fs.open(url, "rb") as file, memoryview(content) as view:
            for start in range(0, size, _READ):
                file.readinto(view[start : start + _READ])

    def check(_: None) -> bool:
        right = is_seeded(content, 0, 0)
        for start in range(0, size, _READ):  # Wiped, so that the next read has to fill it again.
            content[start : start + _READ] = bytes(min(_READ, size - start))
        return right

    warmfs.stats(reset=True)
    _cold_then_warm(server, size, read, check)
    say("", *(f"  {line}" for line in str(warmfs.stats()).splitlines()))


def _load_checkpoint(server: "ServerProcess", options: Options, size: int) -> None:
    from warmfs.testing._server._seeded import is_seeded

    try:
        from warmfs import checkpoint
    except ImportError as error:
        say("", f"The demo's checkpoint is left out, since {error}")
        return
    url = f"gs://{_BUCKET}/{_MODEL}"
    rows = size // (_TENSORS * _COLUMNS * 2)
    each = rows * _COLUMNS * 2
    say("", f"Loading {url} ({_TENSORS} tensors, {format_size(each * _TENSORS)})")
    server.run(_put_checkpoint, rows)

    def check(tensors: dict[str, Any]) -> bool:
        return tensors.keys() == set(map(_tensor_name, range(_TENSORS))) and all(
            is_seeded(tensors[_tensor_name(index)].tobytes(), 1, index * each)
            and tensors[_tensor_name(index)].nbytes == each
            for index in range(_TENSORS)
        )

    _cold_then_warm(
        server,
        each * _TENSORS,
        lambda: checkpoint.load(url, cache=True, storage_options=options),
        check,
    )


def _cold_then_warm(
    server: "ServerProcess", size: int, work: Callable[[], Any], check: Callable[[Any], bool]
) -> None:
    """Time `work` twice. Its result is checked off the clock, and the server counts the traffic."""
    rows = [("", "time", "speed", "requests", "downloaded")]
    for name in ("cold, from the store", "warm, from the cache"):
        server.clear_log()
        start = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - start
        traffic = server.counters()
        if not check(result):
            raise click.ClickException(f"the bytes differ from those stored ({name})")
        del result
        requests, downloaded = str(traffic.requests), format_size(traffic.bytes_sent)
        rows.append((name, f"{seconds:.3f} s", rate(size, seconds), requests, downloaded))
    say_table(rows, "<>>>>", indent="  ")
    say("  Every byte matched, both times.")


def _tensor_name(index: int) -> str:
    return f"layers.{index}.weight"


def _put_checkpoint(server: "GCSServer", rows: int) -> None:
    """Runs in the server's process, so that the bytes need not cross a pipe."""
    from warmfs.testing._server._content import Content
    from warmfs.testing._server._seeded import seeded_bytes

    each = rows * _COLUMNS * 2
    index = {
        _tensor_name(n): {
            "dtype": "BF16",
            "shape": [rows, _COLUMNS],
            "data_offsets": [n * each, (n + 1) * each],
        }
        for n in range(_TENSORS)
    }
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    start = memoryview(len(header).to_bytes(8, "little") + header)
    content = Content([start, seeded_bytes(1, each * _TENSORS)])
    content.hashes()  # Now, not while the load is timed.
    # The server's public `put` would copy the content.
    server._put(_BUCKET, _MODEL, content, {})  # noqa: SLF001
