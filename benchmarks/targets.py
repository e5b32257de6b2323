"""The kinds of target that rows set, and the bounds that several rows share."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.model import Entrant, Result, Target
from benchmarks.runner import STALL_EVERY
from benchmarks.source import GIB, KIB, MIB

NOISE = 1.15
"""A row counts as no slower than the baseline up to this multiple of the baseline's time."""

# warmfs's default settings.
_BLOCK_SIZE = 256 * KIB
_MAX_BYTES = GIB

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


def verdicts(result: Result) -> list[Verdict]:
    case = result.row.cases.get(result.setting)
    targets = [*(case.targets if case else ()), *no_slower_than_baseline(result)]
    return [judge(target, result) for target in targets]


def _during(phase: str) -> str:
    return f" ({phase})" if phase else ""


def speed(peer: str, bound: float, phase: str = "") -> Target:
    def measure(result: Result) -> float:
        return result.sample(peer, phase).seconds / result.sample(phase=phase).seconds

    return Target(f"speed against {peer}{_during(phase)}", measure, ">=", bound)


def ahead_of(*peers: str, phase: str = "") -> list[Target]:
    return [speed(peer, 1, phase)._replace(relation=">") for peer in peers]


def peers_of(entrants: Sequence[Entrant]) -> list[str]:
    return [entrant.label for entrant in entrants if entrant.is_peer]


def within(factor: float, other: str, phase: str = "", ours: str = "warmfs") -> Target:
    """warmfs takes at most `factor` times as long as the entrant labelled `other`."""

    def measure(result: Result) -> float:
        return result.sample(ours, phase).seconds / result.sample(other, phase).seconds

    return Target(f"time against {other}{_during(phase)}", measure, "<=", factor)


def no_slower_than_baseline(result: Result) -> list[Target]:
    """One target for each phase of each of warmfs's entrants."""
    return [
        within(NOISE, label.replace("warmfs", "released", 1), phase, label)
        for label, outcome in result.outcomes.items()
        if label.startswith("warmfs")
        for phase in outcome.medians or [""]
    ]


def cpu_per_file(microseconds: float) -> Target:
    return Target("µs of CPU a file", lambda r: r.sample().cpu / r.count * 1e6, "<=", microseconds)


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
    return result.sample().requests / result.count


def _blocks_of_tensor_data(result: Result) -> float:
    return max(result.sample(phase="list").wire - result.overhead, 0) / _BLOCK_SIZE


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

    return Target("peak MiB at 10x (max_bytes + 64)", measure, "<=", _MAX_BYTES / MIB + 64)
