"""A public model, downloaded once by its hub's own client and then served from the local server."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file

from tests import loopback
from tests.checkpoint.builders import assert_same
from warmfs import checkpoint

DOWNLOAD = """
from huggingface_hub import hf_hub_download
print(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"))
"""


def test_a_public_model_reads_as_with_safetensors(server, gcs_options):
    environment = loopback.ORIGINAL_ENVIRONMENT | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    output = subprocess.check_output([sys.executable, "-c", DOWNLOAD], env=environment, text=True)
    path = Path(output.splitlines()[-1])
    server.put("bucket", "minilm/model.safetensors", path.read_bytes())
    expected = load_file(path)

    reader = checkpoint.open("gs://bucket/minilm", storage_options=gcs_options)
    assert len(server.requests) <= 4
    assert reader.metadata == safe_open(path, "numpy").metadata()
    name = "embeddings.word_embeddings.weight"
    assert reader[name].shape == (30522, 384)
    assert np.array_equal(reader[name][1000:2000, ::3], expected[name][1000:2000, ::3])
    assert_same(reader.load(), expected)
    reader.verify()
    assert_same(checkpoint.load(path), expected)
