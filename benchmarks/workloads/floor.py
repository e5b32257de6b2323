"""The same bytes by a bare libcurl loop, which are checked after the clock stops."""

from typing import Any

from benchmarks.child import Clock
from benchmarks.job import Job
from benchmarks.source import Claim, claim
from benchmarks.workloads.checkpoints import tensor_claims, tensor_views


def one_object(client: Any, job: Job, clock: Clock) -> list[Claim]:
    fetch = client.plan_object(job.data.name, job.data.size)
    with clock():
        data = fetch()
    return [claim(0, job.data.size, data)]


def safetensors_file(client: Any, job: Job, clock: Clock) -> list[Claim]:
    fetch = client.plan_object(job.data.name, job.data.size + job.data.overhead)
    with clock():
        data = fetch()
    return tensor_claims(job, tensor_views(data))


def many_files(client: Any, job: Job, clock: Clock) -> list[Claim]:
    fetch = client.plan_files([(name, size) for name, (_, size) in job.data.spans.items()])
    with clock():
        data = fetch()
    return [claim(0, job.data.size, data)]
