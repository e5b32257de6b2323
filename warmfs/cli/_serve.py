"""`warmfs serve`: the local GCS server, for trying scripts and commands without an account."""

import errno
import math
import shlex
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import click

from warmfs.cli._options import Size, json_flag
from warmfs.cli._output import describe_link, say, say_json
from warmfs.cli._signals import Stopped

if TYPE_CHECKING:
    from warmfs.testing import GCSServer, Link

# No client waits longer for a first byte, so a larger number was meant as milliseconds.
_MAX_LATENCY_SECONDS = 10


class _Rate(Size):
    """Bytes a second, with or without a final "/s"."""

    name = "rate"

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> int:
        return super().convert(str(value).removesuffix("/s"), param, ctx)


def _latency(text: str) -> float:
    from warmfs._settings import parse_seconds

    with suppress(ValueError):
        if (seconds := parse_seconds(text)) <= _MAX_LATENCY_SECONDS:
            return seconds
    raise click.BadParameter(
        f"{text!r}: expected a time such as 30ms, up to {_MAX_LATENCY_SECONDS}s"
    )


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="By default any free one."
)
@click.option(
    "--bucket",
    "buckets",
    metavar="NAME",
    multiple=True,
    default=["bucket"],
    show_default=True,
    help="A bucket that exists from the start. Repeatable.",
)
@click.option("--cloud", is_flag=True, help="Slow the link to a cloud's pace, as the demo does.")
@click.option("--latency", type=_latency, metavar="TIME", help="To the first byte, such as 30ms.")
@click.option("--connection-rate", type=_Rate(least=1024), help="Of one connection, as 100MB/s.")
@click.option("--total-rate", type=_Rate(least=1024), help="Of all connections, as 1GB/s.")
@json_flag
def serve(
    port: int, buckets: Sequence[str], cloud: bool, as_json: bool, **limits: float | None
) -> None:
    """Run a simulated GCS on this machine, until Ctrl-C.

    It listens on 127.0.0.1, needs no account, and keeps its objects in memory. It prints the
    variables that point warmfs and gcsfs at it.
    """
    link = _link(cloud, {name: value for name, value in limits.items() if value is not None})
    buckets = list(dict.fromkeys(buckets))
    with _start(link, port) as server:
        for name in buckets:
            server.create_bucket(name)
        with suppress(Stopped):  # A signal is the normal way for a server to end.
            _announce(server.url, buckets, link, as_json)
            threading.Event().wait()


def _link(cloud: bool, limits: dict[str, float]) -> "Link | None":
    from warmfs.testing import Link

    if not (cloud or limits):
        return None
    return replace(Link() if cloud else Link(0, math.inf, math.inf), **limits)


def _start(link: "Link | None", port: int) -> "GCSServer":
    from warmfs.testing import GCSServer

    try:
        return GCSServer(link, port=port, log=False)
    except OSError as error:
        reason = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used: {error}"
        raise click.ClickException(
            f"port {port} {reason}. Give another --port, or none for any free one"
        ) from error


def _announce(url: str, buckets: Sequence[str], link: "Link | None", as_json: bool) -> None:
    """Only the variables go to standard output, so that a script can evaluate it."""
    variables = _variables(url)
    if as_json:
        limits = {k: v for k, v in asdict(link).items() if v != math.inf} if link else {}
        say_json({"url": url, "buckets": buckets, "link": limits, "environment": variables})
        return
    names = ", ".join(f"gs://{name}" for name in buckets)
    pace = f"slowed to {describe_link(link)}" if link else "as fast as this machine allows"
    click.echo(
        f"Serving {names} at {url}, {pace}.\n"
        "Objects live in memory, and are lost when the server stops. Ctrl-C stops it.\n"
        "To use it from another shell, paste:\n",
        err=True,
    )
    say(*(f"export {name}={shlex.quote(value)}" for name, value in variables.items()))


def _variables(url: str) -> dict[str, str]:
    from urllib.request import getproxies

    variables = {
        "STORAGE_EMULATOR_HOST": url,
        # Even with an emulator, gcsfs would look for credentials and ask Google about the bucket.
        "FSSPEC_GS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }
    proxies = getproxies()
    direct = [host.strip() for host in proxies.get("no", "").split(",") if host.strip()]
    if proxies.keys() & {"http", "all"} and not {"127.0.0.1", "*"}.intersection(direct):
        # A proxy cannot reach this machine's loopback.
        variables["no_proxy"] = ",".join([*direct, "127.0.0.1"])
    return variables
