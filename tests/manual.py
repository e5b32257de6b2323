"""Runs the Python examples of a page of the manual, in order, against local stores."""

import json
import re

from tests.checkpoint.builders import sharded_safetensors, weights
from tests.hub import Hub
from tests.s3_server import S3Server
from tests.support import ROOT, run_script

README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]

_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_HEAVY = re.compile(
    r"^(import|from) (torch|pandas|pyarrow|polars|duckdb|dask|zarr|xarray|h5py|datasets|lightning"
    r"|webdataset|upath|transformers)\b",
    re.MULTILINE,
)

_RUNNER = """
    import json, os, sys
    page, blocks, folder = sys.argv[1:]
    os.chdir(folder)
    sys.stderr, errors = sys.stdout, sys.stderr  # Progress bars and libraries' notices are fine.
    names = {"__name__": "__main__"}
    try:
        for line, code in json.loads(blocks):
            exec(compile("\\n" * line + code, page, "exec"), names)
    except BaseException:
        sys.stderr = errors
        raise
    print("ran", len(json.loads(blocks)))
"""

# The README's examples only read, so that they stay short. This is what they find in the bucket.
_README_DATA = """
import transformers, warmfs.transformers

files = {f"bucket/pets/{number}.jpg": b"picture" for number in range(40)}
warmfs.filesystem("gs").pipe(files | {"bucket/notes.txt": b"notes"})
config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)
warmfs.transformers.save_pretrained(transformers.GPT2LMHeadModel(config), "gs://bucket/my-model")
"""


def examples(page):
    """Each block, after the number of lines above it."""
    text = page.read_text()
    return [(text.count("\n", 0, found.start(1)), found[1]) for found in _BLOCK.finditer(text)]


def pages_with_examples(heavy):
    found = [page for page in PAGES if examples(page)]
    return [p for p in found if any(_HEAVY.search(code) for _, code in examples(p)) == heavy]


def run_examples(page, gcs_server, folder):
    blocks = [(0, _README_DATA)] * (page == README) + examples(page)
    with S3Server() as s3, Hub() as hub:
        hub.commit("owner/model", {"config.json": b"{}"} | sharded_safetensors(weights(0), 2))
        uses_hub = any("hf://" in code for _, code in blocks)
        s3.client.create_bucket(Bucket="bucket")
        try:
            output = run_script(
                _RUNNER,
                page,
                json.dumps(blocks),
                folder,
                STORAGE_EMULATOR_HOST=gcs_server.url,
                AWS_ENDPOINT_URL=s3.url,
                WARMFS_SHARED_DIR=folder / "shared",
                HF_HOME=folder / "hf",
                HF_ENDPOINT=hub.url,
                HF_TOKEN="",
                HF_HUB_OFFLINE=int(not uses_hub),
            )
        finally:  # moto's buckets outlive the server.
            for stored in s3.client.list_objects_v2(Bucket="bucket").get("Contents", []):
                s3.client.delete_object(Bucket="bucket", Key=stored["Key"])
    assert f"ran {len(blocks)}" in output.splitlines()
