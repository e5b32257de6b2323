"""Copying with a command, whose start is on the clock. The data is one file or one tree."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.child import Clock
from benchmarks.job import ACCESS_KEY, BUCKET, REGION, SECRET_KEY, Job, Missing
from benchmarks.source import MIB, Checker, Claim, pieces

_WARMFS = [sys.executable, "-m", "warmfs"]
_REMOTE = f"s3://{BUCKET}"


def upload(_: None, job: Job, clock: Clock, verb: str = "cp") -> list[Claim]:
    for name, span in job.data.spans.items():
        Path(job.scratch, name).parent.mkdir(parents=True, exist_ok=True)
        with Path(job.scratch, name).open("wb") as file:
            file.writelines(pieces(*span))
    _copy(job, clock, verb, job.scratch, _REMOTE)
    return [Claim(*span, None, stored_as=name) for name, span in job.data.spans.items()]


def download(_: None, job: Job, clock: Clock, verb: str = "cp") -> list[Claim]:
    _copy(job, clock, verb, _REMOTE, job.scratch)
    claims = []
    for name, (start, size) in job.data.spans.items():
        checker = Checker(start)
        with Path(job.scratch, name).open("rb") as file:
            while chunk := file.read(min(size, MIB)):
                checker.feed(chunk)
        claims.append(checker.claim(size))
    return claims


def _copy(job: Job, clock: Clock, verb: str, source: str, target: str) -> None:
    top, slash, _ = next(iter(job.data.spans)).partition("/")
    source, target = f"{source}/{top}{slash}", f"{target}/{top}{slash}"
    if job.client == "s5cmd":
        pattern = source + "*" if slash and source.startswith(_REMOTE) else source
        command = [str(job.tool), "--endpoint-url", job.url, "--log=error", verb, pattern, target]
    else:
        if subprocess.run([*_WARMFS, verb, "--help"], capture_output=True).returncode == 2:
            raise Missing(f"it has no {verb} command")
        options = ["-o", f"endpoint_url={job.url}", *(["-r"] if slash and verb == "cp" else [])]
        command = [*_WARMFS, verb, *options, source, target]
    keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
    environment = os.environ | keys | {"AWS_REGION": REGION}
    with clock():
        subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, check=True)
