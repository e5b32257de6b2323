"""The kinds of target that rows set."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.model import Entrant, Result, Target
from benchmarks.runner import STALL_EVERY
from benchmarks.source import MIB
from warmfs import _settings

_DEFAULTS = _settings.load({}, {})
_RELATIONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


class Verdict(NamedTuple):
    target: Target
    value: float | None
    """None if an entrant that it needs did not run."""
    met: bool | None


def judge(target: Target, result: Result) -> Verdict:
    try:
        value = target.measure(result)
    except (KeyError, ZeroDivisionError):
        return Verdict(target, None, None)
    return Verdict(target, value, _RELATIONS[target.relation](value, target.bound))


def _during(phase: str) -> str:
    return f" ({phase})" if phase else ""


def speed(peer: str, bound: float, phase: str = "") -> Target:
    def measure(result: Result) -> float:
        return result.sample(peer, phase).seconds / result.sample(phase=phase).seconds

    return Target(f"speed against {peer}{_during(phase)}", measure, ">=", bound)


def ahead_of(*peers: str, phase: str = "") -> list[Target]:
    return [speed(peer, 1, phase)._replace(relation=">") for peer in peers]


def peers_of(entrants: Sequence[Entrant]) -> list[str]:
    return [entrant.label for entrant in entrants if entrant.client != "warmfs"]


def less_cpu_than(*peers: str) -> list[Target]:
    def target(peer: str) -> Target:
        return Target(f"CPU against {peer}", lambda r: r.sample().cpu / r.sample(peer).cpu, "<", 1)

    return [target(peer) for peer in peers]


def link_share(bound: float) -> Target:
    def measure(result: Result) -> float:
        return result.size / result.sample().seconds / result.setting.link.total_rate

    return Target("share of the link", measure, ">=", bound)


def _wire(result: Result) -> float:
    """Over all phases."""
    phases = result.outcomes["warmfs"].medians or [""]
    return sum(result.sample(phase=phase).wire for phase in phases)


WIRE_ONCE = Target("wire bytes per byte of data", lambda r: _wire(r) / r.size, "<=", 1.05)


def wire_mib(bound: float) -> Target:
    return Target("MiB on the wire", lambda result: _wire(result) / MIB, "<=", bound)


def wire_against(peer: str) -> Target:
    return Target(f"wire bytes against {peer}", lambda r: _wire(r) / r.sample(peer).wire, "<=", 1)


def requests(bound: int, phase: str) -> Target:
    return Target(f"requests ({phase})", lambda r: r.sample(phase=phase).requests, "<=", bound)


def _requests_per_file(result: Result) -> float:
    return result.sample().requests / len(result.data.spans if result.data else ())


def _blocks_of_tensor_data(result: Result) -> float:
    overhead = result.data.overhead if result.data else 0
    return max(result.sample(phase="list").wire - overhead, 0) / _DEFAULTS.block_size


def _loss_per_stall(result: Result) -> float:
    stalled = result.sample("warmfs stalled")
    return (stalled.seconds - result.sample().seconds) / (stalled.requests // STALL_EVERY)


REQUEST_A_FILE = Target("requests a file", _requests_per_file, "<=", 1)
INDEX_ONLY = Target("blocks of tensor data (list)", _blocks_of_tensor_data, "<=", 1)
LOSS_PER_STALL = Target("seconds lost a stall", _loss_per_stall, "<=", 2)
LEAN_LOAD = Target(
    "peak memory per byte of tensors", lambda r: r.sample().memory / r.size, "<=", 1.15
)


def growth(bound: float, phase: str = "") -> Target:
    def measure(result: Result) -> float:
        return (
            result.sample("warmfs 10x", phase).seconds / result.sample("warmfs 1x", phase).seconds
        )

    return Target(f"time at 10x against 1x{_during(phase)}", measure, "<=", bound)


def within_budget(phase: str = "") -> Target:
    def measure(result: Result) -> float:
        return result.sample("warmfs 10x", phase).memory / MIB

    return Target("peak MiB at 10x (max_bytes + 64)", measure, "<=", _DEFAULTS.max_bytes / MIB + 64)
