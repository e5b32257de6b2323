"""The example, run as a user runs it."""

# ruff: noqa: F401  # The imported fixture is used by name.

import re
import subprocess
import sys

import pytest

from tests.heavy.consumers import confined_children
from tests.support import ROOT


@pytest.mark.usefixtures("confined_children")
@pytest.mark.timeout(400)
def test_a_terminated_run_resumes_to_the_weights_of_an_unbroken_one():
    command = [sys.executable, ROOT / "examples/train_from_bucket.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (stopped,) = re.findall(r"terminated: saved after step (\d+)", done.stdout)
    assert 40 <= int(stopped) < 120
    assert f"resumed after step {stopped}\n" in done.stdout
    assert done.stdout.count("finished after step 120") == 2
    assert float(re.findall(r"loss (\S+)", done.stdout)[-1]) < 0.3
    assert done.stdout.endswith("768 pictures, of 768.\nThe weights are identical.\n")
