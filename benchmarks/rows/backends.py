"""Large reads through the backends other than GCS and S3, on the default link."""

from benchmarks import datasets
from benchmarks import targets as t
from benchmarks.model import Case, Entrant, Row, Setting
from benchmarks.workloads import files

_PEERS = {
    Setting("http"): ("fsspec-http", "fsspec-http-tuned"),
    Setting("hf"): ("fsspec-hf", "fsspec-hf-tuned"),
    Setting("azure"): ("adlfs", "adlfs-tuned"),
}
SETTINGS = list(_PEERS)

_CASES = {
    setting: Case(
        [Entrant(client) for client in ("warmfs", *peers)],
        [t.link_share(0.75), *(t.speed(peer, 3) for peer in peers), t.WIRE_ONCE],
    )
    for setting, peers in _PEERS.items()
}

ROWS = [
    Row("backend-stream", "512 MiB in 1 MiB reads", datasets.large, files.stream, _CASES),
    Row("backend-whole", "cat_file of 512 MiB", datasets.large, files.whole, _CASES),
]
