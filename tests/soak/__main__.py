"""The soak's command line and its report. The exit status is 1 after any violation."""

import argparse
import sys
import time
from collections import Counter

from tests import loopback
from tests.soak import limits
from tests.soak.conductor import soak
from tests.soak.sabotage import SABOTAGES
from tests.soak.stores import STORES

_PROGRESS_SECONDS = 20
_SHOWN_PER_RULE = 3


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number above zero, not {text}")
    return int(text)


def backend_list(text):
    names = list(dict.fromkeys(text.split(",")))
    if not set(names) <= STORES.keys():
        raise argparse.ArgumentTypeError(f"expected some of {','.join(STORES)}, not {text!r}")
    return names


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.soak", description="Use warmfs under faults, and check it all."
    )
    add = parser.add_argument
    add("--operations", type=count, default=1_000_000, help="default: a million")
    add("--seed", type=int, default=0)
    add("--backends", type=backend_list, default=list(STORES), help=f"default: {','.join(STORES)}")
    add("--seconds", type=count, default=3600, help="fail if it takes longer; default: an hour")
    add("--break", dest="sabotage", choices=SABOTAGES, help="break warmfs, to see the soak fail")
    add("--keep-going", action="store_true", help="go on after a round with violations")
    return parser.parse_args()


def print_table(title, columns):
    print(f"\n{title:<22}" + "".join(f"{name:>11}" for name in [*columns, "all"]))
    totals = sum(columns.values(), Counter())
    for row in sorted(totals):
        cells = [*(column[row] for column in columns.values()), totals[row]]
        print(f"  {row:<20}" + "".join(f"{cell:>11,}" for cell in cells))


def report(result, seed, seconds):
    calls = {name: each + Counter(total=each.total()) for name, each in result.calls.items()}
    print_table("operations", dict(sorted(calls.items())))
    print_table("outcomes", dict(sorted(result.outcomes.items())))
    print_table("faults injected", {name: each for name, each in result.faults.items() if each})
    print("\n" + ", ".join(f"{name} {number:,}" for name, number in result.events.items()))
    print("\npeak of the first third -> median of the last")
    for name, samples in result.gauges.items():
        trends = {gauge: limits.trend([each[gauge] for each in samples]) for gauge in samples[0]}
        print(f"  {name}: " + ", ".join(f"{g} {a:,} -> {b:,.0f}" for g, (a, b) in trends.items()))
    rules = Counter()
    for rule, detail in result.violations:
        rules[rule] += 1
        if rules[rule] <= _SHOWN_PER_RULE:
            print(f"\n{rule}: {detail}")
    verdict = "FAILED: " + ", ".join(f"{r} ({n})" for r, n in rules.items()) if rules else "passed"
    print(f"\n{result.operations:,} operations in {seconds:.0f} s with seed {seed}: {verdict}")


def main():
    arguments = parse_arguments()
    loopback.enforce()
    began = shown = time.monotonic()

    def show_progress(result):
        nonlocal shown
        if time.monotonic() - shown > _PROGRESS_SECONDS:
            shown = time.monotonic()
            done = f"{result.operations:,} operations, {len(result.violations)} violations"
            print(f"{shown - began:.0f} s: {done}", flush=True)

    result = soak(**vars(arguments), on_round=show_progress)
    report(result, arguments.seed, time.monotonic() - began)
    return 1 if result.violations else 0


if __name__ == "__main__":
    sys.exit(main())
