"""The process-wide settings: their defaults, their spellings and the environment."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from warmfs._util.memory import usable_memory
from warmfs._util.spelling import suggestion, warn_caller

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


@dataclass(frozen=True)
class Settings:
    """The settings in force, as `configure` returns them. Sizes are bytes, and times seconds."""

    max_bytes: int
    """The size of the block cache, or with `shared` of the machine's. 0 turns caching off."""
    block_size: int = 256 * KIB
    """The unit of caching. 0 turns caching off."""
    max_staleness: float = 0.0
    """The age at which a block is dropped, or 0 for never.

    Blocks belong to one version of a file, so it is `stat_max_age` that bounds staleness.
    """
    stat_max_age: float = 5.0
    """The staleness bound: how long a stat or a listing is used before the store is asked again."""
    stat_max_entries: int = 100_000
    """The most stats that are cached, and separately the most listed names. 0 is no limit."""
    eviction: Literal["admission", "lru"] = "admission"
    """How a full cache chooses blocks. `"admission"` keeps part of a data set that does not fit."""
    shared: bool = False
    """Whether the processes of this machine share one cache."""
    shared_dir: str | None = None
    """The local folder of the shared cache, or None for the default."""
    publish_unclosed: bool = False
    """Whether a file that is never closed is published when it is collected, or at exit."""
    append_delay: float = 0.0
    """How long a closed append may wait to be sent with others. 0 sends each at its close."""


_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?)(b?)|b|bytes?)?", re.ASCII)
_DURATION = re.compile(r"(.*?)\s*(ms|s|sec|m|min|h)?")
_SECONDS = {None: 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_SWITCHES = {"1": True, "true": True, "yes": True, "on": True}
_SWITCHES |= {"0": False, "false": False, "no": False, "off": False}


def _text(value: object) -> str:
    return str(value).strip().lower()


def parse_size(value: object) -> int:
    """Bytes. "2GB" counts in thousands; "2GiB" and, as in Docker and dd, "2G" in 1024s."""
    match = _SIZE.fullmatch(_text(value).replace("_", ""))
    if not match:
        raise ValueError("expected a size such as 2GiB, 512M or 1000000")
    number, prefix, binary, byte = match.groups()
    base = 1000 if byte and not binary else 1024
    size: Fraction = Fraction(number) * (base ** ("kmgt".index(prefix) + 1) if prefix else 1)
    if not prefix and size.denominator != 1:
        raise ValueError("a fraction of a byte: add a unit, as in 1.5GiB")
    return int(size)


def parse_seconds(value: object) -> float:
    match = _DURATION.fullmatch(_text(value))
    try:
        seconds = float(match[1]) * _SECONDS[match[2]] if match else math.nan
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError("expected a time such as 5, 500ms, 10min or inf")
    return seconds


def _block_size(value: object) -> int:
    size = parse_size(value)
    # A bare number meant as megabytes would turn each read into thousands of blocks.
    if 0 < size < KIB:
        raise ValueError("expected at least 1KiB, or 0 to turn caching off")
    return size


def _count(value: object) -> int:
    if not re.fullmatch(r"[0-9][0-9_]*|[0-9]{1,3}(,[0-9]{3})+", _text(value)):
        raise ValueError("expected a whole number, or 0 for no limit")
    return int(re.sub("[_,]", "", _text(value)))


def parse_switch(value: object) -> bool:
    if _text(value) not in _SWITCHES:
        raise ValueError("expected 1, 0, true or false")
    return _SWITCHES[_text(value)]


def _eviction(value: object) -> str:
    if _text(value) not in ("admission", "lru"):
        raise ValueError('expected "admission" or "lru"')
    return _text(value)


def parse_folder(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "://" in str(value):
        raise ValueError("expected the path of a local folder")
    return str(os.path.abspath(os.path.expanduser(value)))


def _megabytes(value: object) -> int:
    return _count(value) * MIB


_Parser = Callable[[object], Any]

_PARSERS: dict[str, _Parser] = {
    "max_bytes": parse_size,
    "block_size": _block_size,
    "max_staleness": parse_seconds,
    "stat_max_age": parse_seconds,
    "stat_max_entries": _count,
    "eviction": _eviction,
    "shared": parse_switch,
    "shared_dir": parse_folder,
    "publish_unclosed": parse_switch,
    "append_delay": parse_seconds,
}

_TENSORFLOW: dict[str, tuple[str, _Parser]] = {
    "max_bytes": ("GCS_READ_CACHE_MAX_SIZE_MB", _megabytes),
    "block_size": ("GCS_READ_CACHE_BLOCK_SIZE_MB", _megabytes),
    "max_staleness": ("GCS_READ_CACHE_MAX_STALENESS", parse_seconds),
    "stat_max_age": ("GCS_STAT_CACHE_MAX_AGE", parse_seconds),
    "stat_max_entries": ("GCS_STAT_CACHE_MAX_ENTRIES", _count),
}


def variable(name: str) -> str:
    return f"WARMFS_{name.upper()}"


SETTINGS = tuple(_PARSERS)
STATS_VARIABLE, STATS_DIR_VARIABLE = "WARMFS_STATS", "WARMFS_STATS_DIR"
VARIABLES = (*map(variable, SETTINGS), "WARMFS_PURE_PYTHON", STATS_VARIABLE, STATS_DIR_VARIABLE)
"""Every `WARMFS_` variable. One that is read elsewhere must be added here, or it is warned of."""


def _warn_of_unknown(environment: Mapping[str, str]) -> None:
    prefix = variable("")
    for name in sorted(name for name in environment if name.startswith(prefix)):
        if name not in VARIABLES and environment[name].strip():
            # The prefix is left out, since it would make every name look near to every other.
            advice = suggestion(name, VARIABLES, ignoring=prefix)
            advice = advice or f" The variables are {', '.join(VARIABLES)}."
            warn_caller(f"{name} is not a variable of warmfs, and is ignored.{advice}")


def parse(label: str, parser: _Parser, value: object) -> Any:
    """`parser(value)`, with the setting's name in the error."""
    try:
        return parser(value)
    except ValueError as error:
        raise ValueError(f"{label}={value!r}: {error}") from None


def load(chosen: Mapping[str, object], environment: Mapping[str, str]) -> Settings:
    """Each setting from `chosen`, else our variable, else TensorFlow's, else its default."""
    if unknown := sorted(chosen.keys() - _PARSERS.keys()):
        raise TypeError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(_PARSERS)}")
    _warn_of_unknown(environment)
    values = {}
    for name, parser in _PARSERS.items():
        if chosen.get(name) is not None:
            values[name] = parse(name, parser, chosen[name])
            continue
        for label, read in ((variable(name), parser), _TENSORFLOW.get(name, ("", parser))):
            if environment.get(label, "").strip():
                values[name] = parse(label, read, environment[label])
                break
    if "max_bytes" not in values:
        values["max_bytes"] = min(GIB, usable_memory() // 8)
    return Settings(**values)
