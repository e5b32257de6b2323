"""Judges what is not in a file's history: traffic, litter and growth. No I/O."""

from collections import Counter
from statistics import median

from tests.soak.history import Violation

# Pools of threads and connections swell and shrink with the load, and the allocator with them.
ALLOWANCES = {"MiB resident": 24, "Python allocations": 40_000, "threads": 24, "descriptors": 24}
# It takes twelve rounds for each process to have made large transfers on every backend. Until a
# run's first third covers them, a rise is no leak.
MIN_ROUNDS = 3 * 12


def check_fetched_once(file, size, fetched):
    """`fetched` bytes left the store while many readers each read all `size` of them."""
    if fetched == size:
        return []
    return [Violation("single-flight", f"{fetched} bytes were fetched of {file}, which has {size}")]


def check_copy_uncached(who, cached):
    """`cached` is what a copy added to the process's cache, and to the shared tier."""
    if not any(cached):
        return []
    return [Violation("copy cached", f"a copy by {who} added {cached} bytes to the two tiers")]


def check_litter(backend, uploads, strays, writes):
    """A write that was killed may leave one upload and one temporary file. No other may."""
    killed = [w for w in writes if w.file[0] == backend and w.outcome == "unknown"]
    violations = []
    if len(strays) > len(killed):
        violations.append(Violation("litter", f"temporary files on {backend}: {strays}"))
    # An append's upload may go to a temporary name.
    unexplained = Counter(uploads) - Counter(w.file[1] for w in killed)
    if unexplained.total() > sum(w.call == "append" for w in killed):
        given_up = [w for w in writes if w.file[1] in unexplained and w.outcome != "acknowledged"]
        detail = [f"open uploads on {backend}: {list(unexplained)}", *map(str, given_up)]
        violations.append(Violation("litter", "\n  ".join(detail)))
    return violations


def trend(values):
    """The peak of a run's first third, and the median of its last."""
    third = -(-len(values) // 3)
    return max(values[:third]), median(values[-third:])


def check_flat(who, samples):
    """`samples` holds the gauges of one process, after each round."""
    violations = []
    for gauge, allowance in ALLOWANCES.items() if len(samples) >= MIN_ROUNDS else ():
        early, late = trend([sample[gauge] for sample in samples])
        if late > early + allowance:
            violations.append(Violation("growth", f"{who}: {gauge} went from {early} to {late}"))
    return violations
