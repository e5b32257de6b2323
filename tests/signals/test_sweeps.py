"""The main operations, with a Ctrl-C or a re-entrant call at each place in them.

A seeded sample of the places is tried. `SWEEP=all` tries every place, `SWEEP=callers` tries each
again for every line that calls its function, and a number draws another sample.
"""

import os
import sys
from functools import partial

import pytest

from tests.signals.operations import OTHERS, READS, WRITES, Scene
from tests.signals.sweep import Places, sweep_interrupts, sweep_reentry

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the audit reads /proc"),
    pytest.mark.timeout(0),  # Each round sets an alarm of its own.
]

SWEEP = os.environ.get("SWEEP", "0")
SWEEPS = {
    "interrupt": sweep_interrupts,
    "handler": sweep_reentry,
    "finaliser": partial(sweep_reentry, finalisers=True),
}
# The sample has one place in so many. A round costs more with a handler's work in it, and on moto.
STRIDES = {"interrupt": 20, "handler": 100, "finaliser": 100}
COSTS = {"file": 1, "gs": 1, "s3": 4}


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["private", "shared"])
@pytest.mark.parametrize("scheme", COSTS)
@pytest.mark.parametrize("kind", SWEEPS)
def test_sweep(kind, scheme, tier, stores, tmp_path):
    stride = 1 if SWEEP in ("all", "callers") else STRIDES[kind] * COSTS[scheme]
    places = Places(stride, (SWEEP, kind, scheme, tier), callers=SWEEP == "callers")
    scene, problems = Scene(stores(scheme), tier == "shared", tmp_path), []
    for operation in READS + WRITES + OTHERS:
        problems += SWEEPS[kind](scene, operation, places)
    print(f"{kind} {scheme} {tier}: {places.count} places")
    assert not problems, "\n".join(problems)
    assert places.count
