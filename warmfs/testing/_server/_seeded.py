"""Large test data that is quick to make and to check, from a seed."""

import random

from warmfs.testing._server._content import allocate

# The data repeats with this period. It is prime, so no block or request size divides it, and data
# from a wrong offset does not compare equal.
SEED_PERIOD = 1_048_573


def seeded_bytes(seed: int, size: int) -> memoryview:
    """What `ServerProcess.put_seeded` stores."""
    period = random.Random(seed).randbytes(min(size, SEED_PERIOD))
    data = allocate(size)
    for start in range(0, size, SEED_PERIOD):
        data[start : start + SEED_PERIOD] = period[: size - start]
    return data


def is_seeded(data: bytes | bytearray, seed: int, offset: int) -> bool:
    """Whether `data` is what `seeded_bytes` holds at `offset`."""
    twice = seeded_bytes(seed, 2 * SEED_PERIOD)
    period = twice[offset % SEED_PERIOD :][:SEED_PERIOD]
    starts = range(0, len(data), SEED_PERIOD)
    return all(data.startswith(period[: len(data) - start], start) for start in starts)
