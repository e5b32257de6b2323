"""The files that each store holds, and the sizes that they take."""

KIB, MIB = 1 << 10, 1 << 20

FOLDER = "files"

STILL = {
    f"{FOLDER}/still-{size}": size for size in (100, 4 * KIB, 21_001, 70_000, 150_000, 600_000)
}
"""Never written, so any `FileChangedError` is false. The last is larger than the cache."""

CHANGING = [f"{FOLDER}/changing-{number}" for number in range(8)]
"""Overwritten and deleted: the first ones all the time, the last ones seldom."""
WRITE_WEIGHTS = [16, 12, 8, 4, 2, 1, 0.5, 0.25]

LOGS = [f"{FOLDER}/log-{number}" for number in range(2)]
"""Only appended to. Each round begins without them, so that appenders also race to create one."""

LARGE = f"{FOLDER}/large.safetensors"
LARGE_SIZE = 9 * MIB
"""Enough to be uploaded in parts, and to be read in several requests that bypass the cache."""

SAVED = f"{FOLDER}/saved.safetensors"
"""What signal handlers save."""

CHECKPOINTS = {LARGE: LARGE_SIZE, SAVED: 300_000}
"""Only overwritten, always at this size. Every content of such a size is a checkpoint."""

ALL = [*STILL, *CHANGING, *LOGS, *CHECKPOINTS]

# Few, so that a size seldom tells two versions apart.
SIZES = [0, 700, 4 * KIB, 4 * KIB + 1, 12_000, 12_000, 32 * KIB, 32 * KIB, 90_000, 90_000, 270_000]
APPEND_SIZES = [40, 40, 300, 300, 1000, 5000]
