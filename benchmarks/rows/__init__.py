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

HEADLINES = ["stream", "whole", "checkpoint", "small", "epochs", "load-safetensors"]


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
