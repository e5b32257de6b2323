"""The scripts in examples/, run as a user runs them, print what their guides say."""

# ruff: noqa: F401, F811  # Tests take the imported fixtures as arguments.

import io
import os
import re
import socket
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from PIL import Image

from tests.heavy.consumers import bucket, confined_children, fresh_warmfs, stores
from tests.support import ROOT

pytestmark = [pytest.mark.usefixtures("confined_children"), pytest.mark.timeout(600)]


def run(script, *arguments):
    command = [sys.executable, ROOT / "examples" / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_in(bucket, script):
    """Return the output and the new files, after checking that the script kept to its folder."""
    bucket.put("notes.txt", b"mine")
    notice, output = run(script, bucket.url("").removeprefix("warm")).split("\n", 1)
    (folder,) = re.findall(r"warmfs-example-\w+", notice)
    files = bucket.files()
    assert files.pop("notes.txt") == b"mine"
    assert all(name.startswith(f"{folder}/") for name in files)
    return output, {name.removeprefix(f"{folder}/"): data for name, data in files.items()}


def shown_in(guide):
    page = (ROOT / "docs/guides" / guide).read_text()
    return re.search(r"^```text\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)[1]


def without_numbers(text):
    return re.sub(r"\d[\d.]*", "N", text)


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


def test_switch_from_gcsfs():
    assert run("switch_from_gcsfs.py") == shown_in("switch-from-gcsfs.md")


def test_switch_from_gcsfs_in_your_bucket(bucket):
    output, files = run_in(bucket, "switch_from_gcsfs.py")
    assert output == shown_in("switch-from-gcsfs.md").replace("gs://", f"{bucket.scheme}://")
    assert files == {"notes.txt": b"second"}


@pytest.mark.parametrize("url", ["bucket/prefix", "gs://", ""])
def test_a_url_without_a_bucket_is_refused(url):
    with pytest.raises(AssertionError, match="expected gs://BUCKET/PREFIX"):
        run("switch_from_gcsfs.py", url)


def test_load_save_resume():
    output = run("load_save_resume.py")
    assert without_numbers(output) == without_numbers(shown_in("load-save-resume.md"))
    assert "step 15: killed\nStarted again:\n  resumed after step 10\n" in output
    unbroken, interrupted = losses(output)[:3], losses(output)[3:]
    assert interrupted == unbroken
    assert unbroken[-1] < unbroken[0] / 2


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_load_save_resume_in_your_bucket(bucket):
    _, files = run_in(bucket, "load_save_resume.py")
    base, unbroken, resumed = (
        safetensors.torch.load(files[f"{folder}/model.safetensors"])
        for folder in ("base", "unbroken/model", "resumed/model")
    )
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert not any(torch.equal(resumed[name], base[name]) for name in base)


def test_train_from_bucket():
    output = run("train_from_bucket.py")
    (stopped,) = re.findall(r"terminated: saved after step (\d+)", output)
    assert 40 <= int(stopped) < 120
    assert f"resumed after step {stopped}\n" in output
    assert output.count("finished after step 120") == 2
    assert losses(output)[-1] < 0.3
    uploaded, read, downloaded = map(float, re.findall(r"([\d.]+) MB", output))
    assert read > 9 * uploaded
    assert uploaded <= downloaded < 1.2 * uploaded
    assert output.endswith("The weights are identical.\n")


@pytest.mark.parametrize("bucket", ["gs"], indirect=True)
def test_train_from_your_bucket(bucket):
    _, files = run_in(bucket, "train_from_bucket.py")
    downloads = [r.name for r in bucket.server.requests if r.kind == "download"]
    assert sum(name.endswith(".jpg") for name in downloads) == 768
    unbroken, resumed = (torch.load(io.BytesIO(files[n])) for n in ("unbroken.pt", "resumed.pt"))
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)


@pytest.mark.parametrize("bucket", ["gs"], indirect=True)
def test_train_from_bucket_saves_when_torchrun_is_terminated(bucket, tmp_path):
    for number in range(64):
        Image.new("RGB", (8, 8), (number % 2 * 255, 0, 0)).save(jpeg := io.BytesIO(), "JPEG")
        bucket.put(f"pictures/{number % 2}/{number}.jpg", jpeg.getvalue())
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    command += [ROOT / "examples/train_from_bucket.py", "--epochs=100000"]
    command += ["--data", bucket.url("pictures"), "--checkpoint", bucket.url("state.pt")]
    settings = {"WARMFS_SHARED": "1", "WARMFS_SHARED_DIR": str(tmp_path / "cache")}
    environment = os.environ | settings | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as torchrun:
        try:
            assert "step 40:" in torchrun.stdout.readline()
        finally:
            torchrun.terminate()
        (stopped,) = re.findall(r"terminated: saved after step (\d+)", torchrun.stdout.read())
    assert torch.load(io.BytesIO(bucket.get("state.pt")))["step"] == int(stopped) >= 40
