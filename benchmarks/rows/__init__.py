"""Every row of the benchmark, in groups."""

from benchmarks.model import Case, Row, Setting
from benchmarks.rows import backends, copies, models, shaped, training, unshaped, untuned

GROUPS = {
    "tls": unshaped.ROWS,
    "reads": shaped.READS,
    "wide": shaped.WIDE,
    "warm": shaped.WARM,
    "writes": shaped.WRITES,
    "tails": shaped.TAILS,
    "loading": shaped.LOADING,
    "training": training.ROWS,
    "formats": shaped.FORMATS,
    "checkpoints": shaped.CHECKPOINTS,
    "models": models.ROWS,
    "copies": copies.ROWS,
    "backends": backends.ROWS,
    "scale": [*shaped.SCALE, untuned.MILLION_NAMES],
    "untuned": untuned.ROWS,
}
BY_NAME = {row.name: row for group in GROUPS.values() for row in group}
SETTINGS = [*unshaped.SETTINGS, *shaped.SETTINGS, models.NARROW, copies.MINIO]
SETTINGS += backends.SETTINGS

# The sections of the published page, and the groups in each.
TOPICS = {
    "Over TLS, with no shaping": ["tls"],
    "Reading": ["reads", "wide", "warm", "tails"],
    "Writing and copying": ["writes", "copies"],
    "Training": ["loading", "training"],
    "Models": ["checkpoints", "models"],
    "Tables, arrays and awkward layouts": ["formats", "untuned"],
    "HTTP, Hugging Face and Azure": ["backends"],
    "Scale": ["scale"],
}

# The chart's panels: each kind of work, where it meets its strongest peers.
HEADLINES = {
    ("stream", shaped.PLAIN): "Stream 512 MiB (simulated GCS)",
    ("tls-cat", unshaped.QUIET): "Read 4,000 files of 100 kB (S3 over TLS)",
    ("tls-load", unshaped.QUIET): "Load 1 GiB of safetensors (S3 over TLS)",
    ("distributed-checkpoint", shaped.S3): "Load a distributed checkpoint (simulated S3)",
    ("train-files", shaped.S3): "An epoch over 4,000 files (simulated S3)",
    ("train-shards", shaped.S3): "An epoch over 16 tar shards (simulated S3)",
}


def case_for(row: Row, setting: Setting) -> Case | None:
    """On a simulated link for which it has no targets, a row borrows its entrants from another."""
    if setting in row.cases:
        return row.cases[setting]
    own, case = next(iter(row.cases.items()))
    if not own.server == setting.server == "simulated":
        return None
    if setting.store not in ("gcs", "s3") or row in backends.ROWS:
        alike = row.cases.get(Setting(setting.store))
        return alike and alike._replace(targets=())
    if setting.store == "s3":  # The server answers only S3's reads.
        return Case(shaped.ON_S3) if row in shaped.READS else None
    return case._replace(targets=())
