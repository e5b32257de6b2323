"""`warmfs plugins`."""

import textwrap
from dataclasses import asdict
from typing import Any

import click

from warmfs.cli._options import json_flag
from warmfs.cli._output import say, say_json, say_table
from warmfs.plugins import PluginStatus, abi, describe

_WIDTH = 62  # What an 80-column terminal leaves beside the labels.


@click.command()
@json_flag
def plugins(as_json: bool) -> None:
    """List the plugins, and why any failed to load."""
    statuses = describe()
    if as_json:
        say_json({"abi": _numbers(abi.CURRENT), "plugins": list(map(_document, statuses))})
        return
    say(f"This warmfs has {_versions(abi.CURRENT)}.")
    for status in statuses:
        metadata = status.metadata
        say("", f"{metadata.name} {metadata.version}" if metadata else f"{status.source} (failed)")
        say_table(_rows(status), "<<", indent="  ")


def _rows(status: PluginStatus) -> list[tuple[str, str]]:
    rows = [("schemes", ", ".join(status.schemes) or "none: other plugins have taken them over")]
    if status.metadata and status.versions:
        rows += [("source", status.source), ("versions", _versions(status.versions))]
        offers = _capabilities(status)
        alike = len(set(map(tuple, offers.values()))) == 1
        for scheme, names in list(offers.items())[: 1 if alike else None]:
            label = "capabilities" if alike else f"{scheme} capabilities"
            first, *more = textwrap.wrap(", ".join(["read", *names]), _WIDTH)
            rows += [(label, first), *(("", line) for line in more)]
        rows += [("author", status.metadata.author), ("bug reports", status.metadata.bug_reports)]
    rows.append(("error", status.error or ""))
    return [(label, str(value)) for label, value in rows if value]


def _document(status: PluginStatus) -> dict[str, Any]:
    about = asdict(status.metadata or abi.PluginMetadata("", ""))
    return {name: value or None for name, value in about.items()} | {
        "source": status.source,
        "schemes": status.schemes,
        "abi": status.versions and _numbers(status.versions),
        "capabilities": _capabilities(status),
        "error": status.error,
    }


def _capabilities(status: PluginStatus) -> dict[str, list[str]]:
    return {
        scheme: [str(each.name).lower() for each in offered]
        for scheme, offered in status.capabilities.items()
    }


def _numbers(versions: abi.Versions) -> dict[str, dict[str, int]]:
    return {
        group: abi.Version(*getattr(versions, group))._asdict() for group in abi.CURRENT._fields
    }


def _versions(versions: abi.Versions) -> str:
    words = {g: f"ABI {n['abi']}, API {n['api']}" for g, n in _numbers(versions).items()}
    if len(set(words.values())) == 1:
        return words["filesystem"]
    return "; ".join(f"{group} {text}" for group, text in words.items())
