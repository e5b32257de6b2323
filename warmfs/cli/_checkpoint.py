"""`warmfs checkpoint`."""

import math
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import click

from warmfs._stats import format_size
from warmfs.cli._options import Option, json_flag, storage_options
from warmfs.cli._output import counted, say, say_json, say_table
from warmfs.cli._places import places

if TYPE_CHECKING:
    from warmfs.checkpoint import Tensor


@click.command()
@click.argument("url")
@click.option("--match", metavar="PATTERN", help="List only the tensors whose names match.")
@click.option("--variant", metavar="NAME", help="In a folder, choose files such as fp16.")
@click.option("--verify", is_flag=True, help="Read every file and check every checksum.")
@json_flag
@storage_options
def checkpoint(
    url: str,
    match: str | None,
    variant: str | None,
    verify: bool,
    as_json: bool,
    options: Sequence[Option],
) -> None:
    """List a checkpoint's tensors, or verify it.

    URL is a safetensors, TensorFlow or PyTorch checkpoint, or a folder with one. Listing reads
    only the index.
    """
    from warmfs import checkpoint as formats
    from warmfs.checkpoint._reader import has_checksums

    if verify and match is not None:
        raise click.UsageError("--verify checks the whole checkpoint, and takes no --match")
    [place] = places([url], options)
    model = formats.open(url, variant=variant, storage_options=place.options)
    tensors = [each for name, each in model.items() if match is None or fnmatchcase(name, match)]
    if match is not None and not tensors:
        raise ValueError(f"none of the {counted(len(model), 'tensor')} matches {match!r}")
    if verify:
        model.verify(progress=sys.stderr.isatty())
    covered = verify and has_checksums(model)
    size = sum(each.nbytes for each in tensors)
    elements = sum(math.prod(each.shape) for each in tensors)
    if as_json:
        about = {"url": model.url, "format": model.format, "metadata": model.metadata}
        rows = [
            {"name": each.name, "dtype": each.type_name, "shape": each.shape, "bytes": each.nbytes}
            for each in tensors
        ]
        checks = {"verified": verify, "checksums": covered if verify else None}
        say_json(about | checks | {"bytes": size, "elements": elements, "tensors": rows})
        return
    if not verify:
        say_table([("name", "dtype", "shape", "size"), *map(_row, tensors)], "<<<>")
    say(
        f"{model.url}: {model.format}, {counted(len(tensors), 'tensor')}, "
        f"{counted(elements, 'element')}, {format_size(size)}"
    )
    if covered:
        say("Verified: every file is complete, and every checksum matches.")
    elif verify:
        say("Every file is complete, but not all have a checksum, so damage would go unseen.")


def _row(tensor: "Tensor") -> tuple[str, str, str, str]:
    return tensor.name, tensor.type_name, str(list(tensor.shape)), format_size(tensor.nbytes)
